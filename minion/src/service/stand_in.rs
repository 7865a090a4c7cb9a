//! `--finish-jobs`: a process that does nothing but stand for the service.
//!
//! `systemctl restart` waits for the service's process to end, and a job that runs it waits for
//! `systemctl`. So the process that systemd knows is not the one that runs jobs, and can end first.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};

const PASSED_ON: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];
const DISMISSAL: Signal = Signal::SIGUSR1;

/// The service's hold on its stand-in. Until that is dismissed, neither outlives the other.
pub(crate) struct StandIn(Pid);

impl StandIn {
    /// Leaves this process behind as the stand-in, and returns in a new one.
    ///
    /// # Safety
    ///
    /// The process must have no other thread.
    pub(crate) unsafe fn leave() -> Result<Self> {
        let awaited = SigSet::from_iter(PASSED_ON.into_iter().chain([DISMISSAL, Signal::SIGCHLD]));
        awaited.thread_block()?;
        let stand_in = getpid();
        // SAFETY: with one thread, the child may do all that the parent could.
        let forked = unsafe { fork() }.context("cannot start the service")?;
        if let ForkResult::Parent { child } = forked {
            std::process::exit(stand_for(child, awaited)?);
        }
        set_pdeathsig(Signal::SIGKILL)?;
        anyhow::ensure!(getppid() == stand_in, "the service was killed as it started");
        awaited.thread_unblock()?;
        Ok(Self(stand_in))
    }

    /// Has it end with status 0. Call this on the first thread, which is the one that is tied to it.
    pub(super) fn dismiss(self) -> Result<()> {
        set_pdeathsig(None)?;
        Ok(kill(self.0, DISMISSAL)?)
    }
}

/// Returns the exit status.
fn stand_for(service: Pid, awaited: SigSet) -> Result<i32> {
    loop {
        match awaited.wait()? {
            DISMISSAL => return Ok(0),
            Signal::SIGCHLD => match waitpid(service, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(_, status) => return Ok(status),
                WaitStatus::Signaled(_, signal, _) => return Ok(128 + signal as i32),
                _ => {}
            },
            signal => kill(service, signal)?,
        }
    }
}
