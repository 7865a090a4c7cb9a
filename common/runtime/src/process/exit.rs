//! Describes how a child process ended, for error messages.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;

/// How many trailing bytes of standard error an error message includes.
const TAIL_BYTES: usize = 1024;

pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal().map(Signal::try_from)) {
        (Some(code), _) => format!("it exited with status {code}"),
        (None, Some(Ok(signal))) => format!("it was killed by {signal}"),
        (None, _) => format!("it ended with {status}"),
    }
}

/// The end of a program's standard error.
#[derive(Default)]
pub struct StderrTail(Vec<u8>);

impl StderrTail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    pub fn is_blank(&self) -> bool {
        self.0.trim_ascii().is_empty()
    }

    /// Returns `message` followed by the end of standard error, if there is any.
    pub fn append_to(&self, message: String) -> String {
        match String::from_utf8_lossy(&self.0).trim() {
            "" => message,
            tail => format!("{message}; its standard error ends with {tail:?}"),
        }
    }
}
