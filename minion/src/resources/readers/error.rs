//! Errors from reading a source, and helpers that quote user data in them.

use std::time::Duration;
use std::{fmt, io};

use brine_wire::RecordError;

/// The line on which a record starts, counted from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LineNumber(pub u64);

impl fmt::Display for LineNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}", self.0)
    }
}

/// Where a record is: a line of text, a row of a sheet, or a place among an expression's results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Location {
    unit: &'static str,
    /// Counted from 1.
    pub(crate) number: u64,
}

impl Location {
    pub(crate) fn line(number: u64) -> Self {
        Self { unit: "line", number }
    }

    pub(crate) fn row(number: u64) -> Self {
        Self { unit: "row", number }
    }

    pub(crate) fn record(number: u64) -> Self {
        Self { unit: "record", number }
    }

    /// Another location in the same source.
    pub(crate) fn with_number(self, number: u64) -> Self {
        Self { number, ..self }
    }
}

impl From<LineNumber> for Location {
    fn from(LineNumber(number): LineNumber) -> Self {
        Self::line(number)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.unit, self.number)
    }
}

/// An error from the consumer of records, which aborts the read.
#[derive(Debug)]
pub(crate) enum SinkError {
    /// This record cannot be registered.
    Record(RecordError),
    /// A failure that is unrelated to the record.
    Other(anyhow::Error),
}

/// A failed read. The records emitted before it must be discarded.
#[derive(Debug, thiserror::Error)]
#[error("{name}: {kind}")]
pub(crate) struct SourceError {
    pub(crate) name: String,
    pub(crate) kind: ReadError,
}

impl SourceError {
    /// Whether the file changed while it was being read, so that it should be read again.
    pub(crate) fn is_changed(&self) -> bool {
        matches!(self.kind, ReadError::Changed)
    }

    /// Whether the file is still open for writing, or a package manager is running.
    pub(crate) fn has_open_writer(&self) -> bool {
        matches!(self.kind, ReadError::OpenForWriting | ReadError::InTransaction)
    }

    /// How long the source's server has asked not to be read.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        if let ReadError::RetryAfter(wait, _) = self.kind { Some(wait) } else { None }
    }

    /// Whether a line is invalid, so that reading the same text would fail again.
    pub(crate) fn is_bad_line(&self) -> bool {
        matches!(self.kind, ReadError::AtLine(..) | ReadError::At(..))
    }
}

/// A [`SourceError`] without the name of its source.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("{0}: {1}")]
    AtLine(LineNumber, String),
    #[error("{0}: {1}")]
    At(Location, String),
    #[error("{0}")]
    Message(String),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it changed while it was being read")]
    Changed,
    #[error("it is still open for writing, and is read once its writer has closed it")]
    OpenForWriting,
    #[error("a package manager is running, and the packages are read once it has ended")]
    InTransaction,
    #[error("{1}, and asks for a pause with Retry-After")]
    RetryAfter(Duration, String),
    #[error("{0:#}")]
    Aborted(anyhow::Error),
}

/// Truncates and escapes user text for an error message.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// Quotes the first 20 names for an error message.
pub(crate) fn quoted_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names = names.into_iter();
    let mut shown: Vec<_> = names.by_ref().take(20).map(quoted).collect();
    shown.extend(names.next().map(|_| "...".to_owned()));
    if shown.is_empty() { "none".to_owned() } else { shown.join(", ") }
}
