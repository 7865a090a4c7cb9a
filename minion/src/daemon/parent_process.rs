//! `--finish-jobs`: a parent process that represents the daemon to systemd.
//!
//! `systemctl restart` waits for the unit's main process to exit, while a job that runs it waits
//! for `systemctl`. To avoid the deadlock, jobs run in a child, and the main process can exit
//! first.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};

const FORWARDED_SIGNALS: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];
const RELEASE_SIGNAL: Signal = Signal::SIGUSR1;

/// The daemon's handle to its parent process. Until the parent is released, neither outlives the
/// other.
pub(crate) struct ParentProcess(Pid);

impl ParentProcess {
    /// Forks, and returns in the child. This process stays behind as the parent.
    ///
    /// # Safety
    ///
    /// The process must have no other thread.
    pub(crate) unsafe fn fork_daemon() -> Result<Self> {
        let awaited = SigSet::from_iter(
            FORWARDED_SIGNALS.into_iter().chain([RELEASE_SIGNAL, Signal::SIGCHLD]),
        );
        awaited.thread_block()?;
        let parent = getpid();
        // SAFETY: with one thread, the child may do all that the parent could.
        let forked = unsafe { fork() }.context("cannot start the daemon")?;
        if let ForkResult::Parent { child } = forked {
            std::process::exit(supervise(child, awaited)?);
        }
        set_pdeathsig(Signal::SIGKILL)?;
        anyhow::ensure!(getppid() == parent, "the daemon was killed as it started");
        awaited.thread_unblock()?;
        Ok(Self(parent))
    }

    /// Makes the parent exit with status 0. Call this on the main thread, which has the
    /// parent-death signal set.
    pub(super) fn release(self) -> Result<()> {
        set_pdeathsig(None)?;
        Ok(kill(self.0, RELEASE_SIGNAL)?)
    }
}

/// Forwards signals to the daemon until it exits or releases this process. Returns the exit status.
fn supervise(daemon: Pid, awaited: SigSet) -> Result<i32> {
    loop {
        match awaited.wait()? {
            RELEASE_SIGNAL => return Ok(0),
            Signal::SIGCHLD => match waitpid(daemon, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(_, status) => return Ok(status),
                WaitStatus::Signaled(_, signal, _) => return Ok(128 + signal as i32),
                _ => {}
            },
            signal => kill(daemon, signal)?,
        }
    }
}
