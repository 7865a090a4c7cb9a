//! What a query asks of each record, in the form in which it travels to the owners.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use brine_common::target::{Nodegroups, Reach, Target, TargetSpec, Term, Test, Verdicts};
use brine_wire::codec;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A target with all that gives it its meaning, so that an owner's own settings and keys have no say.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Wording {
    /// All of these must match.
    specs: Vec<TargetSpec>,
    nodegroups: Nodegroups,
    /// The literal ids that stand for a minion alone.
    minions: BTreeSet<String>,
    /// What its pillar terms say of the minions whose grains the owners hold.
    #[serde(default)]
    verdicts: Arc<Verdicts>,
}

impl Wording {
    /// `target` is what the specs parse to, with its minions' ids reserved.
    pub(crate) fn new(specs: &[TargetSpec], nodegroups: &Nodegroups, target: &Target) -> Self {
        let ids = target.terms().into_iter().filter_map(|term| match &term.test {
            Test::Ids(ids) => Some(ids),
            _ => None,
        });
        let reserved = ids.flatten().filter(|(_, reach)| **reach == Reach::MinionOnly);
        let minions = reserved.map(|(id, _)| id.clone()).collect();
        Self {
            specs: specs.to_vec(),
            nodegroups: nodegroups.clone(),
            minions,
            verdicts: Arc::default(),
        }
    }

    /// For owners that judge minions, and not only resources.
    pub(crate) fn with_verdicts_of(mut self, target: &Target) -> Self {
        if let Some(verdicts) = target.verdicts() {
            self.verdicts = verdicts.clone();
        }
        self
    }

    fn parse(&self) -> Result<Target> {
        let parts = self.specs.iter().map(|spec| Target::parse(spec, &self.nodegroups));
        let mut target = Target::And(parts.collect::<Result<_, _>>()?);
        target.reserve_minion_ids(&|id| self.minions.contains(id));
        target.settle_pillar(&self.verdicts);
        Ok(target)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Filter {
    Target(Wording),
    /// One term of a target, counted from the left.
    Term(Wording, usize),
    Ids(Vec<String>),
    Not(Box<Filter>),
    And(Vec<Filter>),
}

impl Filter {
    /// The most ids that are worth sending in one filter. Even the longest fit a message.
    pub(crate) const IDS: usize = 10_000;

    pub(super) fn encode(&self) -> ByteBuf {
        codec::encode(self).into()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Target> {
        codec::decode::<Self>(bytes)?.into_target()
    }

    fn into_target(self) -> Result<Target> {
        Ok(match self {
            Self::Target(wording) => wording.parse()?,
            Self::Term(wording, place) => {
                let target = wording.parse()?;
                let term = target.terms().into_iter().nth(place);
                Target::Term(term.context("the target has no such term")?.clone())
            }
            Self::Ids(ids) => {
                let test = Test::Ids(ids.into_iter().map(|id| (id, Reach::Any)).collect());
                Target::Term(Term { text: String::new(), test })
            }
            Self::Not(inner) => Target::Not(inner.into_target()?.into()),
            Self::And(parts) => {
                Target::And(parts.into_iter().map(Self::into_target).collect::<Result<_>>()?)
            }
        })
    }
}
