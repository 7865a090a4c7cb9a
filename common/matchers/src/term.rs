//! Terms: the single tests that a target combines.

use std::collections::BTreeMap;
use std::sync::Arc;

use brine_wire::ResourceType;

use super::budget::Budget;
use super::error::SpanError;
use super::{Entity, GrainTest, MatchError, Names, Pattern, PillarMatches, Subnet};

/// One test, with the text that it was parsed from.
#[derive(Debug, Clone)]
pub struct Term {
    pub text: String,
    pub test: Test,
}

/// The condition that a term tests.
#[derive(Debug, Clone)]
pub enum Test {
    /// Exact ids: a list, or a glob without wildcards.
    Ids(BTreeMap<String, IdScope>),
    /// A glob or a regex on the id.
    Id(Pattern),
    Grain(GrainTest),
    /// `I@` or `J@`, by the rules for grains.
    Pillar(GrainTest),
    /// A pillar term that was evaluated in advance, with its index among the target's pillar terms.
    PillarResult(Arc<PillarMatches>, usize),
    Subnet(Subnet),
    /// `T@type`, or `T@type:id`.
    Type(ResourceType, Option<String>),
    /// `M@glob`, on the id of the managing minion.
    Manager(Pattern),
    /// The result of an SQL query. No text parses into this.
    Names(Arc<Names>),
}

/// Which entities an exact id can match.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdScope {
    Any,
    MinionOnly,
}

impl IdScope {
    pub fn includes(self, rtype: &ResourceType) -> bool {
        self == Self::Any || rtype.is_minion()
    }
}

impl Test {
    pub(super) fn glob(text: &str, budget: &mut Budget) -> Result<Self, SpanError> {
        let pattern = Pattern::glob_within(text, budget)?;
        Ok(match pattern.literal() {
            Some(id) => Self::Ids([(id.to_owned(), IdScope::Any)].into()),
            None => Self::Id(pattern),
        })
    }

    pub(super) fn list(text: &str) -> Self {
        Self::Ids(text.split(',').map(|id| (id.to_owned(), IdScope::Any)).collect())
    }

    pub(super) fn regex(text: &str, budget: &mut Budget) -> Result<Self, SpanError> {
        Ok(Self::Id(Pattern::regex(text, budget)?))
    }

    pub(super) fn of_type(text: &str) -> Result<Self, SpanError> {
        let (name, id) = text.split_once(':').map_or((text, None), |(name, id)| (name, Some(id)));
        let rtype = name
            .parse()
            .map_err(|why| SpanError::new(0..name.len(), format!("this is not a type: {why}")))?;
        if id == Some("") {
            return Err(SpanError::new(name.len()..text.len(), "an id must follow the colon"));
        }
        Ok(Self::Type(rtype, id.map(str::to_owned)))
    }

    pub(super) fn matches(&self, entity: &Entity<'_>) -> Result<Option<bool>, MatchError> {
        Ok(match self {
            Self::Ids(_) | Self::Type(..) | Self::Names(_) => {
                Some(self.names(entity.id, entity.rtype))
            }
            Self::Id(pattern) => Some(pattern.matches(entity.id)?),
            Self::Manager(pattern) => Some(pattern.matches(entity.minion.as_str())?),
            Self::Grain(test) => entity.grains.map(|grains| test.matches(grains)).transpose()?,
            Self::Pillar(test) => match entity.pillar {
                Some(pillar) => Some(test.matches(pillar)?),
                None => (!entity.rtype.is_minion()).then_some(false),
            },
            Self::PillarResult(..) if !entity.rtype.is_minion() => Some(false),
            Self::PillarResult(pillar_matches, index) => pillar_matches.get(entity.minion, *index),
            Self::Subnet(subnet) => entity.grains.map(|grains| subnet.matches(grains)),
        })
    }

    pub(super) fn names(&self, id: &str, rtype: &ResourceType) -> bool {
        match self {
            Self::Ids(ids) => ids.get(id).is_some_and(|id_scope| id_scope.includes(rtype)),
            Self::Type(wanted, only) => {
                wanted == rtype && only.as_ref().is_none_or(|only| only == id)
            }
            Self::Names(names) => names.contains(rtype, id),
            _ => false,
        }
    }
}
