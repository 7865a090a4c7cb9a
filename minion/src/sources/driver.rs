//! The settings of a type's driver.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

/// The program that runs functions on a type's resources.
#[derive(Debug, Clone)]
pub(crate) struct DriverSettings {
    pub(crate) program: String,
    pub(crate) arguments: Vec<String>,
    /// Where it runs.
    pub(crate) folder: PathBuf,
    /// All that it has, if the operator has listed them.
    pub(crate) functions: Option<Vec<String>>,
    /// How long a request may be the oldest that has no answer.
    pub(crate) timeout: Duration,
    /// The most requests that are unanswered at a time.
    pub(crate) concurrency: NonZeroU16,
}
