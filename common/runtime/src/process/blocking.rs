//! A child process whose output is read as a stream, on a thread that may block.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, ChildStdout, Command, ExitStatus, Stdio};
use std::thread;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::StderrTail;
use super::child::reaper;

/// A running program. Its process group is killed when it is dropped, or if this process dies.
pub struct BlockingChild {
    child: Child,
    /// The [`reaper`] process. It is waited for last, so the group's id is not reused.
    reaper: Child,
    stdout: Option<ChildStdout>,
    stderr: Option<ChildStderr>,
    tail: StderrTail,
}

impl BlockingChild {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn()?;
        let reaper = reaper(Pid::from_raw(child.id() as i32)).spawn().map_err(|error| {
            kill_group(&mut child);
            io::Error::other(format!("/bin/sh, which supervises it, cannot be started: {error}"))
        })?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        Ok(Self { child, reaper, stdout, stderr, tail: StderrTail::default() })
    }

    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()
    }

    pub fn has_closed_stdout(&self) -> bool {
        self.stdout.is_none()
    }

    /// Reads the output that arrives within a short wait, which may be none.
    pub fn poll_read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The pipes close just before the exit status is available, and there is no descriptor to
        // poll for that.
        let [has_output, _] = self.wait_for_pipes(if self.stdout.is_some() { 50 } else { 2 })?;
        let Some(stdout) = self.stdout.as_mut().filter(|_| has_output) else { return Ok(0) };
        let length = stdout.read(buffer)?;
        if length == 0 {
            self.stdout = None;
        }
        Ok(length)
    }

    /// Stops reading the output, and returns the end of standard error.
    pub fn stderr_tail(&mut self) -> &StderrTail {
        // Bounded: a few reads drain the pipe, and a process that never stops writing cannot block
        // this.
        self.stdout = None;
        for _ in 0..64 {
            if !matches!(self.wait_for_pipes(0), Ok([_, true])) {
                break;
            }
        }
        &self.tail
    }

    /// Polls both pipes for up to `millis`, and buffers standard error. Returns whether standard
    /// output and standard error were ready.
    fn wait_for_pipes(&mut self, millis: u8) -> io::Result<[bool; 2]> {
        let stdout = self.stdout.as_ref().map(AsRawFd::as_raw_fd);
        let ready = readable([stdout, self.stderr.as_ref().map(AsRawFd::as_raw_fd)], millis)?;
        if let Some(stderr) = self.stderr.as_mut().filter(|_| ready[1]) {
            let mut block = [0; 16 << 10];
            match stderr.read(&mut block)? {
                0 => self.stderr = None,
                len => self.tail.push(&block[..len]),
            }
        }
        Ok(ready)
    }
}

impl Drop for BlockingChild {
    fn drop(&mut self) {
        kill_group(&mut self.child);
        let _ = self.reaper.wait();
    }
}

/// Waits up to `millis` for any of `pipes` to become readable or close. Returns which did.
fn readable(pipes: [Option<RawFd>; 2], millis: u8) -> io::Result<[bool; 2]> {
    let mut polled =
        pipes.map(|pipe| libc::pollfd { fd: pipe.unwrap_or(-1), events: libc::POLLIN, revents: 0 });
    // SAFETY: `polled` has two entries and outlives the call, which skips a negative descriptor.
    match Errno::result(unsafe { libc::poll(polled.as_mut_ptr(), 2, millis.into()) }) {
        Ok(_) | Err(Errno::EINTR) => Ok(polled.map(|pipe| pipe.revents != 0)),
        Err(error) => Err(error.into()),
    }
}

/// Kills the process group of `leader`, and reaps the leader.
fn kill_group(leader: &mut Child) {
    let group = Pid::from_raw(leader.id() as i32);
    let _ = killpg(group, Signal::SIGKILL);
    if matches!(leader.try_wait(), Ok(None)) {
        // Reap on another thread: a process stuck on a dead mount, or run by `sudo`, may take
        // arbitrarily long to exit.
        thread::spawn(move || nix::sys::wait::waitpid(group, None));
    }
}
