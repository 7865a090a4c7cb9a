//! The ways in which a request to Python can fail.

use std::fmt;

use serde::Deserialize;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Python has no such function, so nothing has run. Brine's own function applies, if it has one.
    #[error("'{name}' is not available{}", reason.as_ref().map_or(".".into(), |it| format!(": {it}")))]
    Absent {
        name: String,
        /// Why a module that might have it did not load: its `__virtual__` refused, its import
        /// failed, or there is no usable Python.
        reason: Option<String>,
    },
    /// The code raised an exception, returned something that is not data, or ended its worker.
    #[error("{0}")]
    Failed(Failure),
    /// The error of [`Host::check_cancelled`](crate::Host::check_cancelled).
    #[error(transparent)]
    Cancelled(anyhow::Error),
    /// No worker could be started.
    #[error("{0}")]
    Unavailable(String),
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Failure {
    /// The class of the exception, such as `CommandExecutionError`, if there was one.
    pub exception: Option<String>,
    pub message: String,
    /// The innermost place in the tree's own code, such as `_modules/x.py, line 3`.
    pub place: Option<String>,
    /// As Python prints it, without the worker's frames and the last line. It may be empty.
    pub traceback: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for prefix in [&self.place, &self.exception].into_iter().flatten() {
            write!(f, "{prefix}: ")?;
        }
        f.write_str(&self.message)?;
        match self.traceback.trim_end() {
            "" => Ok(()),
            traceback => write!(f, "\n{traceback}"),
        }
    }
}
