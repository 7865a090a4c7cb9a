//! A running child process, whose group is killed when it is dropped.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};

use super::Session;

/// How a child is separated from this process.
pub enum Isolation {
    /// A process group of its own.
    Group,
    /// A process group of its own, which is killed however this process ends, and also after the
    /// child itself has exited.
    SupervisedGroup,
    Session(Session),
}

pub struct Child {
    /// Each is set if the command piped it.
    pub stdin: Option<ChildStdin>,
    pub stdout: Option<ChildStdout>,
    pub stderr: Option<ChildStderr>,
    process: tokio::process::Child,
    group: Pid,
    /// A member of the group, which also keeps the group's id from being reused.
    reaper: Option<tokio::process::Child>,
    pub(super) kills_on_drop: bool,
}

impl Child {
    /// Blocks until exec has completed.
    pub fn spawn(mut command: Command, isolation: Isolation) -> io::Result<Self> {
        let is_supervised = matches!(isolation, Isolation::SupervisedGroup);
        match isolation {
            Isolation::Group | Isolation::SupervisedGroup => _ = command.process_group(0),
            Isolation::Session(session) => session.prepare(&mut command)?,
        }
        let mut process = tokio::process::Command::from(command).spawn()?;
        let mut child = Self {
            stdin: process.stdin.take(),
            stdout: process.stdout.take(),
            stderr: process.stderr.take(),
            group: Pid::from_raw(process.id().expect("it has not been waited for") as i32),
            process,
            reaper: None,
            kills_on_drop: true,
        };
        if is_supervised {
            child.reaper = Some(tokio::process::Command::from(reaper(child.group)).spawn()?);
        }
        Ok(child)
    }

    pub fn pid(&self) -> u32 {
        self.group.as_raw() as u32
    }

    /// Cancel safe.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.process.wait().await
    }

    /// Kills the process group, unless it has ended and its id may have been reused.
    pub fn kill(&self) {
        if self.process.id().is_some() || self.reaper.is_some() {
            let _ = killpg(self.group, Signal::SIGKILL);
        }
    }

    /// Leaves the child running, and returns its pid. Tokio reaps it.
    pub fn detach(mut self) -> u32 {
        self.kills_on_drop = false;
        self.pid()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.kills_on_drop {
            self.kill();
        }
    }
}

/// Builds a process that joins `group` and kills it when its own input closes,
/// which happens however this process exits. A parent-death signal would not reach the leader's
/// children. With the group 0 it leads a new one.
pub fn reaper(group: Pid) -> Command {
    let mut reaper = Command::new("/bin/sh");
    reaper
        .args(["-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"])
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(group.as_raw());
    reaper
}
