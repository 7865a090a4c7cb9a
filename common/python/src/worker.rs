//! One worker process, and the exchange of messages with it.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use brine_runtime::process::{describe_exit, reaper};
use brine_wire::minion::jobs::RETURN_BYTES;
use brine_wire::value::{Map, Value, json, text};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, Uid};

use crate::error::{Error, Failure};
use crate::output::{self, Output};
use crate::store::Lease;

/// How often a wait checks for cancellation, in milliseconds.
const TICK: u8 = 20;

/// A call from Python has two values, its positional and its keyword arguments.
const MESSAGE_BYTES: usize = 2 * RETURN_BYTES + (1 << 20);

/// How long a worker has to exit once its socket has closed, or to print its stack.
const EXIT_TIMEOUT: Duration = Duration::from_millis(200);

/// What ends a wait for the worker.
#[derive(Clone, Copy)]
pub(crate) struct Patience<'a> {
    pub(crate) check_cancelled: &'a dyn Fn() -> anyhow::Result<()>,
    /// When the wait began, and how long it may last.
    pub(crate) limit: Option<(Instant, Duration)>,
}

impl Patience<'_> {
    pub(crate) fn at_most(length: Duration) -> Self {
        Self { check_cancelled: &|| Ok(()), limit: Some((Instant::now(), length)) }
    }
}

/// It is killed when dropped. After an error it cannot be used again.
#[derive(Debug)]
pub(crate) struct Worker {
    process: Option<Child>,
    /// During a session, the leader of its process group. It kills the group if this process dies.
    reaper: Option<Child>,
    socket: UnixStream,
    /// The start of a message.
    received: Vec<u8>,
    /// Its standard output and error, until they close.
    pipe: Option<PipeReader>,
    output: Output,
    /// The worker's own files.
    files: Lease,
    /// The files of the session's tree.
    root: Option<PathBuf>,
}

impl Worker {
    /// `salt_root` is where an installed Salt may write.
    pub(crate) fn spawn(python: &Path, files: Lease, salt_root: &Path) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let (pipe, printed) = io::pipe()?;
        // A relative entry of PYTHONPATH then finds nothing that a user has written.
        let process = Command::new(python)
            .current_dir(&files.path)
            .arg("-u")
            .args((!has_own_home()).then_some("-s"))
            .arg(files.path.join("worker/main.py"))
            .arg(salt_root)
            .stdin(OwnedFd::from(theirs))
            .stdout(printed.try_clone()?)
            .stderr(printed)
            .process_group(0)
            .spawn()?;
        let (reaper, received, output, root) = Default::default();
        let (process, pipe) = (Some(process), Some(pipe));
        Ok(Self { process, reaper, socket, received, pipe, output, files, root })
    }

    /// Starts a session, and returns the settings that its first request must carry.
    pub(crate) fn begin(&mut self, root: Option<&Path>) -> io::Result<Value> {
        let group = self.reaper.insert(reaper(Pid::from_raw(0)).spawn()?).id();
        self.root = root.map(Path::to_owned);
        let directory = std::env::current_dir().unwrap_or_else(|_| "/".into());
        Ok(json!({
            "root": root.map(Path::to_string_lossy),
            "group": group,
            "log_level": output::log_level(),
            "directory": directory.to_string_lossy(),
        }))
    }

    /// Ends the session without waiting, and leaves running the programs that it started. The
    /// worker then replies, or exits if it is unfit for another session.
    pub(crate) fn end(&mut self) -> io::Result<()> {
        if let Some(mut reaper) = self.reaper.take() {
            reaper.kill()?;
            // Waiting closes its input, but the signal is already pending.
            reap(reaper);
        }
        self.socket.write_all(b"{\"request\":\"end\"}\n")
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| matches!(process.try_wait(), Ok(None)))
    }

    /// The last line that it printed.
    pub(crate) fn last_line(&self) -> Option<&str> {
        self.output.last_line()
    }

    /// Sends a message, if there is one, and returns the next that is not a log record.
    pub(crate) fn exchange(
        &mut self,
        sent: Option<&Map>,
        patience: Patience,
    ) -> Result<Map, Error> {
        let line = sent.map(|message| text::encode_map(message) + "\n").unwrap_or_default();
        let (mut unsent, mut searched) = (line.as_bytes(), 0);
        loop {
            while let Some(end) = self.received[searched..].iter().position(|byte| *byte == b'\n') {
                let message = text::decode_map(&self.received[..searched + end]);
                self.received = self.received.split_off(searched + end + 1);
                searched = 0;
                let message =
                    message.ok_or_else(|| self.failed("Python sent a damaged message"))?;
                let Some(record) = message.get("log").and_then(Value::as_str) else {
                    self.output.forget();
                    return Ok(message);
                };
                let level = message.get("level").and_then(Value::as_u64);
                output::log(level.unwrap_or_default(), record.to_owned());
            }
            searched = self.received.len();
            if searched > MESSAGE_BYTES {
                return Err(self.failed("Python sent a message that is too large"));
            }
            self.check(patience)?;
            if !matches!(self.transfer(&mut unsent), Ok(true)) {
                return Err(self.ended());
            }
        }
    }

    /// Waits up to a tick, and moves the bytes that are ready. `false` if the worker is gone.
    fn transfer(&mut self, unsent: &mut &[u8]) -> io::Result<bool> {
        if !unsent.is_empty() {
            match self.socket.write(unsent) {
                Ok(length) => *unsent = &unsent[length..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        let mut events = PollFlags::POLLIN;
        events.set(PollFlags::POLLOUT, !unsent.is_empty());
        if !self.wait(Some(events))? {
            // A process that it forked may keep the socket open.
            return Ok(self.is_running());
        }
        // The limit lets a flood be cancelled.
        match (&self.socket).take(1 << 20).read_to_end(&mut self.received) {
            Ok(length) => Ok(length > 0),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Waits up to a tick for output or for these events of the socket, and logs the output.
    /// Returns whether the socket is ready, or without `events` whether there was output.
    fn wait(&mut self, events: Option<PollFlags>) -> io::Result<bool> {
        let socket = events.map(|events| PollFd::new(self.socket.as_fd(), events));
        let pipe = self.pipe.as_ref().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN));
        let mut polled = Vec::from_iter(socket.into_iter().chain(pipe));
        match poll(&mut polled, TICK) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let [first, last] = [polled.first(), polled.last()]
            .map(|descriptor| descriptor.is_some_and(|it| it.any() != Some(false)));
        if let Some(pipe) = self.pipe.as_mut().filter(|_| last) {
            let mut block = vec![0; 64 << 10];
            match pipe.read(&mut block)? {
                0 => self.pipe = None,
                length => self.output.push(&block[..length]),
            }
        }
        Ok(first)
    }

    fn check(&mut self, patience: Patience) -> Result<(), Error> {
        if let Err(error) = (patience.check_cancelled)() {
            let failure = self.interrupt("Python was stopped".into());
            output::log(output::WARNING, failure.to_string());
            return Err(Error::Cancelled(error));
        }
        match patience.limit {
            Some((began, length)) if began.elapsed() > length => {
                let message = format!("Python did not finish within {} s", length.as_secs_f64());
                Err(Error::Failed(self.interrupt(message)))
            }
            _ => Ok(()),
        }
    }

    /// Makes the worker print where it is.
    fn interrupt(&mut self, message: String) -> Failure {
        if self.reaper.is_some()
            && self.is_running()
            && let Some(process) = &self.process
        {
            let _ = kill(pid(process), Signal::SIGUSR2);
            let (began, mut has_printed) = (Instant::now(), false);
            while began.elapsed() < EXIT_TIMEOUT {
                match self.wait(None) {
                    Ok(true) => has_printed = true,
                    Ok(false) if !has_printed => {}
                    _ => break,
                }
            }
        }
        self.failure(message)
    }

    fn ended(&mut self) -> Error {
        let began = Instant::now();
        while (matches!(self.wait(None), Ok(true)) || self.is_running())
            && began.elapsed() < EXIT_TIMEOUT
        {}
        match self.process.as_mut().and_then(|process| process.try_wait().ok()?) {
            Some(status) => self.failed(&format!("Python ended: {}", describe_exit(status))),
            None => self.failed("Python closed its connection to Brine"),
        }
    }

    fn failed(&mut self, message: &str) -> Error {
        Error::Failed(self.failure(message.into()))
    }

    fn failure(&mut self, message: String) -> Failure {
        self.output.end_line();
        self.output.failure(message, self.root.as_deref(), &self.files.path.join("worker"))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            reap(process);
        }
        if let Some(reaper) = self.reaper.take() {
            let _ = killpg(pid(&reaper), Signal::SIGKILL);
            reap(reaper);
        }
    }
}

/// After `sudo -E`, HOME is another user's. Python would run the `.pth` files in their `.local`.
fn has_own_home() -> bool {
    let home = std::env::home_dir().and_then(|home| home.metadata().ok());
    home.is_some_and(|home| home.uid() == Uid::effective().as_raw())
}

fn pid(process: &Child) -> Pid {
    Pid::from_raw(process.id() as i32)
}

/// Waits on another thread, since a process that is stuck on a dead mount may never exit.
fn reap(mut process: Child) {
    if matches!(process.try_wait(), Ok(None)) {
        let _ = thread::Builder::new().spawn(move || process.wait());
    }
}
