//! The ways in which a query can fail.

use std::time::Duration;

use brine_index::{IndexError, IsDamaged};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The statement is at fault, so every master would fail in the same way.
    #[error("{0}")]
    Query(String),
    #[error("the query exceeded its time limit of {} s", .0.as_secs_f64())]
    Time(Duration),
    #[error("the query exceeded its memory limit of {} MiB", *.0 as f64 / f64::from(1 << 20))]
    Memory(u64),
    #[error("the query was cancelled")]
    Cancelled,
    #[error(transparent)]
    Index(#[from] IndexError),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl IsDamaged for Error {
    fn is_damaged(&self) -> bool {
        matches!(self, Self::Index(error) if error.is_damaged())
    }
}

/// Returns an [`Error::Query`].
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Error::Query(format!($($message)*)))
    };
}
pub(crate) use refuse;
