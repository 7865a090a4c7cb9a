//! The settings of a type's driver.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

/// The program that runs functions on a type's resources.
#[derive(Debug, Clone)]
pub(crate) struct DriverSettings {
    pub(crate) program: String,
    pub(crate) arguments: Vec<String>,
    /// The working directory.
    pub(crate) dir: PathBuf,
    /// Every function that the driver supports, if the operator has listed them.
    pub(crate) functions: Option<Vec<String>>,
    /// How long the oldest unanswered request may wait, counted from when it became the oldest.
    pub(crate) timeout: Duration,
    /// The maximum number of requests in flight.
    pub(crate) concurrency: NonZeroU16,
}
