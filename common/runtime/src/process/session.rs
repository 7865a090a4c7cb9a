//! Starts a child in a session of its own, with no terminal and nothing inherited by accident.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Pid, Uid, getpid, getppid, setgid, setgroups, setsid, setuid};

/// Settings that the child applies to itself between fork and exec.
#[derive(Default)]
pub struct Session {
    pub identity: Option<Identity>,
    pub umask: Option<Mode>,
    /// Kills the child when the thread that spawned it exits.
    pub dies_with_parent: bool,
}

pub struct Identity {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

impl Session {
    pub(super) fn prepare(self, command: &mut Command) -> io::Result<()> {
        let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let (descriptors, parent) = (descriptors.try_into().unwrap_or(i32::MAX), getpid());
        // SAFETY: `apply` makes only system calls. It neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || self.apply(descriptors, parent)) };
        Ok(())
    }

    /// Runs between fork and exec.
    fn apply(&self, descriptors: i32, parent: Pid) -> io::Result<()> {
        setsid()?;
        for signal in Signal::iterator() {
            // SAFETY: no handler is installed. It fails harmlessly for SIGKILL and SIGSTOP.
            unsafe { libc::signal(signal as i32, libc::SIG_DFL) };
        }
        SigSet::empty().thread_set_mask()?;
        // Set CLOEXEC instead of closing, since one descriptor reports a failed exec.
        // SAFETY: these calls take no pointers, and change only a flag of each descriptor.
        unsafe {
            if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
                for descriptor in 3..descriptors {
                    libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
                }
            }
        }
        if let Some(mask) = self.umask {
            umask(mask);
        }
        if let Some(Identity { uid, gid, groups }) = &self.identity {
            setgroups(groups)?;
            setgid(*gid)?;
            setuid(*uid)?;
        }
        // This comes last, because changing the user clears the parent-death signal.
        if self.dies_with_parent {
            set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(Errno::ESRCH.into());
            }
        }
        Ok(())
    }
}
