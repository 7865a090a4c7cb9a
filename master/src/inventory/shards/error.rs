//! The ways in which a query of the inventories can fail, on this master or on the chunks' owners.

use std::collections::BTreeSet;
use std::fmt;

use brine_index::{IndexError, IsDamaged};
use brine_matchers::MatchError;
use brine_wire::{ChunkHash, MemberId, Scope};

pub(crate) type QueryResult<T> = Result<T, QueryError>;

/// There is no conversion from `anyhow::Error`, so that `?` cannot hide an error that is retried.
#[derive(Debug, thiserror::Error)]
pub(crate) enum QueryError {
    #[error(transparent)]
    Index(#[from] IndexError),
    #[error(transparent)]
    Unavailable(Box<ChunksUnavailable>),
    /// Never retried.
    #[error(transparent)]
    Other(anyhow::Error),
}

impl QueryError {
    pub(super) fn other(error: impl Into<anyhow::Error>) -> Self {
        Self::Other(error.into())
    }
}

impl From<MatchError> for QueryError {
    fn from(error: MatchError) -> Self {
        Self::Index(error.into())
    }
}

impl IsDamaged for QueryError {
    fn is_damaged(&self) -> bool {
        matches!(self, Self::Index(error) if error.is_damaged())
    }
}

/// The error for chunks that no reachable member could answer for.
#[derive(Debug, thiserror::Error)]
pub(crate) struct ChunksUnavailable {
    /// The scope of the first such chunk.
    pub(super) scope: Scope,
    pub(super) chunks: Vec<ChunkHash>,
    /// Their unreachable owners.
    pub(super) unreachable: BTreeSet<MemberId>,
    /// Whether some chunk has no reachable owner.
    pub(super) has_no_reachable_owner: bool,
    pub(super) member_error: Option<String>,
}

impl fmt::Display for ChunksUnavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the answer would be incomplete: part of {} cannot be read", self.scope)?;
        let unreachable = Vec::from_iter(self.unreachable.iter().map(MemberId::as_str)).join(", ");
        match &self.member_error {
            Some(member_error) => write!(f, "; {member_error}"),
            None if unreachable.is_empty() => {
                f.write_str("; no reachable master has it, until the minion sends it again")
            }
            None => write!(f, "; these owners are unreachable: {unreachable}"),
        }
    }
}
