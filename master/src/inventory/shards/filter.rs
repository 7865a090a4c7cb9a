//! The serialized form of a query's filter, as sent to chunk owners.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use brine_matchers::{IdScope, Nodegroups, PillarMatches, Target, TargetSpec, Term, Test};
use brine_wire::codec;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A target with all the context needed to evaluate it, so that the owner's own settings and keys
/// do not affect the result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct QuerySpec {
    /// All of these must match.
    specs: Vec<TargetSpec>,
    nodegroups: Nodegroups,
    /// The literal ids that match only a minion, never a resource.
    minions: BTreeSet<String>,
    /// The results of the target's pillar terms, for the minions whose grains the owners hold.
    #[serde(default)]
    #[serde(rename = "verdicts")]
    pillar_matches: Arc<PillarMatches>,
}

impl QuerySpec {
    /// `target` is `specs` parsed, with its minion ids reserved.
    pub(crate) fn new(specs: &[TargetSpec], nodegroups: &Nodegroups, target: &Target) -> Self {
        let ids = target.terms().into_iter().filter_map(|term| match &term.test {
            Test::Ids(ids) => Some(ids),
            _ => None,
        });
        let reserved = ids.flatten().filter(|(_, id_scope)| **id_scope == IdScope::MinionOnly);
        let minions = reserved.map(|(id, _)| id.clone()).collect();
        Self {
            specs: specs.to_vec(),
            nodegroups: nodegroups.clone(),
            minions,
            pillar_matches: Arc::default(),
        }
    }

    /// Adds the pillar results, which owners need when they match minions as well as resources.
    pub(crate) fn with_pillar_matches_of(mut self, target: &Target) -> Self {
        if let Some(pillar_matches) = target.pillar_matches() {
            self.pillar_matches = pillar_matches.clone();
        }
        self
    }

    fn parse(&self) -> Result<Target> {
        let parts = self.specs.iter().map(|spec| Target::parse(spec, &self.nodegroups));
        let mut target = Target::And(parts.collect::<Result<_, _>>()?);
        target.reserve_minion_ids(&|id| self.minions.contains(id));
        target.resolve_pillar(&self.pillar_matches);
        Ok(target)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Filter {
    Target(QuerySpec),
    /// One term of a target, by its index from the left.
    Term(QuerySpec, usize),
    Ids(Vec<String>),
    Not(Box<Filter>),
    And(Vec<Filter>),
}

impl Filter {
    /// The most ids to send in one filter. This many fit in a message even at the maximum length.
    pub(crate) const MAX_IDS: usize = 10_000;

    pub(super) fn encode(&self) -> ByteBuf {
        codec::encode(self).into()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Target> {
        codec::decode::<Self>(bytes)?.into_target()
    }

    fn into_target(self) -> Result<Target> {
        Ok(match self {
            Self::Target(spec) => spec.parse()?,
            Self::Term(spec, index) => {
                let target = spec.parse()?;
                let term = target.terms().into_iter().nth(index);
                Target::Term(term.context("the target has no such term")?.clone())
            }
            Self::Ids(ids) => {
                let test = Test::Ids(ids.into_iter().map(|id| (id, IdScope::Any)).collect());
                Target::Term(Term { text: String::new(), test })
            }
            Self::Not(inner) => Target::Not(inner.into_target()?.into()),
            Self::And(parts) => {
                Target::And(parts.into_iter().map(Self::into_target).collect::<Result<_>>()?)
            }
        })
    }
}
