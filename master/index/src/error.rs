//! The ways in which reading the index can fail.

use std::path::PathBuf;

use brine_matchers::MatchError;

pub(crate) type Result<T, E = IndexError> = std::result::Result<T, E>;

/// The variants are boxed, because the innermost loops of a query return this.
#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    #[error(transparent)]
    Damaged(Box<Damaged>),
    /// The target is at fault, so every master would fail in the same way.
    #[error(transparent)]
    Match(Box<MatchError>),
    #[error(transparent)]
    Other(anyhow::Error),
}

/// A read of the index failed, or returned corrupt data.
#[derive(Debug, thiserror::Error)]
#[error("the index is damaged, and is being rebuilt: {}: {why}", .path.display())]
pub struct Damaged {
    pub(crate) path: PathBuf,
    pub(crate) why: String,
}

/// An error that may go away once damaged segments are rebuilt.
pub trait IsDamaged {
    fn is_damaged(&self) -> bool;
}

impl IsDamaged for IndexError {
    fn is_damaged(&self) -> bool {
        matches!(self, Self::Damaged(_))
    }
}

impl From<MatchError> for IndexError {
    fn from(error: MatchError) -> Self {
        Self::Match(error.into())
    }
}

impl From<std::str::Utf8Error> for IndexError {
    fn from(error: std::str::Utf8Error) -> Self {
        Self::Other(error.into())
    }
}
