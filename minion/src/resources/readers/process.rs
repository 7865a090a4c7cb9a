//! Helpers for the child processes of sources, drivers and ssh: cleanup and exit messages.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};

use nix::sys::signal::Signal;

/// How many trailing bytes of standard error an error message includes.
const TAIL_BYTES: usize = 1024;

/// Builds a process that joins the group of `leader` and kills the group when its own input closes,
/// which happens however the minion exits. A parent-death signal would not reach the leader's
/// children.
pub(crate) fn reaper(leader: u32) -> Command {
    let mut reaper = Command::new("/bin/sh");
    reaper
        .args(["-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"])
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(leader as i32);
    reaper
}

pub(crate) fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal().map(Signal::try_from)) {
        (Some(code), _) => format!("it exited with status {code}"),
        (None, Some(Ok(signal))) => format!("it was killed by {signal}"),
        (None, _) => format!("it ended with {status}"),
    }
}

/// The end of a program's standard error.
#[derive(Default)]
pub(crate) struct StderrTail(Vec<u8>);

impl StderrTail {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.0.trim_ascii().is_empty()
    }

    /// Returns `message` followed by the end of standard error, if there is any.
    pub(crate) fn append_to(&self, message: String) -> String {
        match String::from_utf8_lossy(&self.0).trim() {
            "" => message,
            tail => format!("{message}; its standard error ends with {tail:?}"),
        }
    }
}
