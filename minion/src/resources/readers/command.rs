//! Reads a source from a command's output. The read succeeds only if the command does.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Child, ChildStderr, ChildStdout, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use brine_wire::minion::register::removes_most;
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::error::ReadError;
use super::process::{StderrTail, describe_exit, reaper};
use super::records::{Content, EMPTY_HINT, Emit, ParseOptions};

/// How long to wait, after invalid output, for the command to exit with an error of its own.
const EXIT_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub(crate) struct Command {
    pub(crate) program: String,
    pub(crate) arguments: Vec<String>,
    pub(crate) dir: PathBuf,
    pub(crate) timeout: Duration,
}

impl Command {
    /// Runs the command and emits its records, then kills its process group. `previous` is the
    /// record count of the last successful read.
    ///
    /// A pipeline exits with the status of its last stage, so status 0 alone does not prove
    /// success.
    pub(crate) fn read(
        &self,
        layout: &ParseOptions,
        previous: u64,
        emit: &mut Emit<'_>,
    ) -> Result<(), ReadError> {
        let (mut running, mut count) = (RunningCommand::start(self)?, 0);
        let content = layout.read(&mut running, None, &mut |id, packed, line_number| {
            count += 1;
            emit(id, packed, line_number)
        });
        let why = match content {
            Err(error @ (ReadError::AtLine(..) | ReadError::Message(_))) => {
                return Err(running.wait_for_failure().unwrap_or(error));
            }
            Err(error) => return Err(error),
            Ok(Content::Blank) => format!("it printed nothing; {EMPTY_HINT}"),
            Ok(_)
                if (count == 0 || removes_most(previous, count))
                    && !running.stderr_tail().is_blank() =>
            {
                format!(
                    "it gave {count} records in place of {previous} and wrote to standard error, as a \
                 pipeline does when a stage fails; if the records are right, redirect its messages"
                )
            }
            Ok(_) => return Ok(()),
        };
        Err(ReadError::Message(running.stderr_tail().append_to(why)))
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.program)?;
        self.arguments.iter().try_for_each(|word| {
            let is_plain = !word.is_empty() && !word.contains(|c: char| c == ' ' || c.is_control());
            if is_plain { write!(f, " {word}") } else { write!(f, " {word:?}") }
        })
    }
}

/// A reader of the command's output, which returns an error instead of EOF if the command fails.
struct RunningCommand {
    child: Child,
    /// Kills the process group if the minion dies. It is waited for last, so the group's id is not
    /// reused.
    reaper: Child,
    stdout: Option<ChildStdout>,
    stderr: Option<ChildStderr>,
    tail: StderrTail,
    status: Option<ExitStatus>,
    started: Instant,
    timeout: Duration,
}

impl RunningCommand {
    fn start(command: &Command) -> Result<Self, ReadError> {
        let mut child = process::Command::new(&command.program)
            .args(&command.arguments)
            .current_dir(&command.dir)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .map_err(|error| ReadError::Message(format!("it cannot be started: {error}")))?;
        let reaper = reaper(child.id()).spawn().map_err(|error| {
            kill_group(&mut child);
            ReadError::Message(format!("/bin/sh, which supervises it, cannot be started: {error}"))
        })?;
        Ok(Self {
            stdout: child.stdout.take(),
            stderr: child.stderr.take(),
            child,
            reaper,
            tail: StderrTail::default(),
            status: None,
            started: Instant::now(),
            timeout: command.timeout,
        })
    }

    /// Waits briefly for the command to fail, since that error is more useful than the parse error
    /// that it caused.
    fn wait_for_failure(&mut self) -> Option<ReadError> {
        self.timeout = self.timeout.min(self.started.elapsed() + EXIT_GRACE);
        let drained = io::copy(self, &mut io::sink());
        drained.err().filter(|error| error.kind() != ErrorKind::TimedOut).map(ReadError::Io)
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

    fn error(&mut self, kind: ErrorKind, what: String) -> io::Error {
        io::Error::new(kind, self.stderr_tail().append_to(what))
    }

    /// Stops reading the output, and returns the end of standard error.
    fn stderr_tail(&mut self) -> &StderrTail {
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
}

impl Read for RunningCommand {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.status.is_none() {
                self.status = self.child.try_wait()?;
            }
            match self.status {
                Some(status) if !status.success() => {
                    return Err(self.error(ErrorKind::Other, describe_exit(status)));
                }
                Some(_) if self.stdout.is_none() => return Ok(0),
                _ if self.started.elapsed() >= self.timeout => {
                    let limit = self.timeout.as_secs_f64();
                    let what = match self.status {
                        Some(_) => format!(
                            "it exited, but after {limit} s a process that it started still held its output open; wait for that one, or redirect its output"
                        ),
                        None => {
                            format!("it was stopped after {limit} s; `timeout` raises that limit")
                        }
                    };
                    return Err(self.error(ErrorKind::TimedOut, what));
                }
                _ => {}
            }
            // The pipes close just before the exit status is available, and there is no descriptor
            // to poll for that.
            let [has_output, _] =
                self.wait_for_pipes(if self.stdout.is_some() { 50 } else { 2 })?;
            match &mut self.stdout {
                Some(stdout) if has_output => match stdout.read(buffer)? {
                    0 => self.stdout = None,
                    len => return Ok(len),
                },
                _ => {}
            }
        }
    }
}

impl Drop for RunningCommand {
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
