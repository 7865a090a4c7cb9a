//! Runs a program to its end, with limits, and collects its output.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::libc::EIO;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::{Child, Isolation, Session, terminal, which};
use crate::daemon::blocking;

/// How long to keep reading output from processes that outlive the command.
const OUTPUT_GRACE: Duration = Duration::from_millis(250);

static LEAVE_RUNNING: AtomicBool = AtomicBool::new(false);

/// From now on, a dropped command is left running instead of killed. It may be dpkg, or the command
/// that restarts the daemon.
pub fn leave_commands_running() {
    LEAVE_RUNNING.store(true, Ordering::Relaxed);
}

#[derive(Default)]
pub struct Limits {
    /// The program is killed after this long.
    pub timeout: Option<Duration>,
    /// The program is killed when it has written nothing for this long.
    pub stall_timeout: Option<Duration>,
    /// The limit on both streams together.
    pub max_bytes: usize,
    /// If set, only this many bytes at the end of standard error are kept.
    pub stderr_tail: Option<usize>,
    /// The program has not finished until its descendants have closed its output, so the limits
    /// kill them too. Otherwise they are left running.
    pub includes_descendants: bool,
}

pub struct Output {
    /// `None` on timeout.
    pub status: Option<ExitStatus>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("cannot run {program:?}")]
    Spawn { program: std::ffi::OsString, source: io::Error },
    #[error("cannot read the command's output")]
    Io(#[from] io::Error),
    #[error("the command wrote nothing for too long")]
    Stalled,
    #[error("the command wrote too much")]
    TooMuchOutput,
}

/// A running program whose output is collected. Dropping it kills the process group.
pub struct Capture {
    child: Child,
    input: String,
    /// Standard output and standard error.
    streams: [Stream; 2],
}

#[derive(Default)]
struct Stream {
    /// `None` once the pipe has closed.
    pipe: Option<Receiver>,
    bytes: Vec<u8>,
}

impl Capture {
    /// Spawns the command. Blocks until exec has completed.
    pub fn start(
        command: Command,
        isolation: Isolation,
        input: Option<String>,
        merge_stderr: bool,
    ) -> Result<Self, CaptureError> {
        Self::spawn(command, isolation, input, merge_stderr, Stream::pipe)
    }

    /// Like [`start`](Self::start), but the command writes to terminals, which end lines with CRLF.
    pub fn start_on_terminals(
        command: Command,
        isolation: Isolation,
        input: Option<String>,
        merge_stderr: bool,
    ) -> Result<Self, CaptureError> {
        Self::spawn(command, isolation, input, merge_stderr, Stream::terminal)
    }

    fn spawn(
        mut command: Command,
        isolation: Isolation,
        input: Option<String>,
        merge_stderr: bool,
        open: fn() -> io::Result<(Stream, OwnedFd)>,
    ) -> Result<Self, CaptureError> {
        let program = command.get_program().to_owned();
        let start = || {
            let (stdout, stdout_writer) = open()?;
            let (stderr, stderr_writer) = if merge_stderr {
                (Stream::default(), stdout_writer.try_clone()?)
            } else {
                open()?
            };
            command.stdin(if input.is_some() { Stdio::piped() } else { Stdio::null() });
            command.stdout(stdout_writer).stderr(stderr_writer);
            let child = Child::spawn(command, isolation)?;
            Ok(Self { child, input: input.unwrap_or_default(), streams: [stdout, stderr] })
        };
        start().map_err(|source| CaptureError::Spawn { program, source })
    }

    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    pub async fn finish(mut self, limits: &Limits) -> Result<Output, CaptureError> {
        let (stdin, input) = (self.child.stdin.take(), std::mem::take(&mut self.input));
        let feed = async move {
            if let Some(mut stdin) = stdin {
                // A command need not read its input.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
            Ok(())
        };
        let is_read = Notify::new();
        let pump_io = async {
            tokio::try_join!(read(&mut self.streams, limits), feed)?;
            is_read.notify_one();
            expire(limits.stall_timeout).await;
            Err(CaptureError::Stalled)
        };
        let exit = async {
            // Once the child is reaped, its group can no longer be killed.
            if limits.includes_descendants {
                is_read.notified().await;
            }
            self.child.wait().await
        };
        let status = tokio::select! {
            biased;
            status = exit => Some(status?),
            () = expire(limits.timeout) => None,
            failure = pump_io => return failure,
        };
        self.child.kill();
        timeout(OUTPUT_GRACE, read(&mut self.streams, limits)).await.unwrap_or(Ok(()))?;
        let [stdout, stderr] = std::mem::take(&mut self.streams);
        for pipe in [stdout.pipe, stderr.pipe].into_iter().flatten() {
            if let Err(error) = blocking(move || drain_in_background(pipe)).await {
                tracing::warn!(
                    "cannot drain the output of a command's background process: {error}"
                );
            }
        }
        Ok(Output { status, stdout: stdout.bytes, stderr: stderr.bytes })
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if LEAVE_RUNNING.load(Ordering::Relaxed) {
            self.child.kills_on_drop = false;
            let pipes = self.streams.iter_mut().filter_map(|stream| stream.pipe.take());
            pipes.for_each(|pipe| _ = drain_in_background(pipe));
        }
    }
}

/// Runs a [`Capture`] from code that is not async, and may have no runtime.
pub fn run_blocking(
    command: Command,
    input: String,
    limits: &Limits,
) -> Result<Output, CaptureError> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let session = Session { dies_with_parent: true, ..Session::default() };
            Capture::start(command, Isolation::Session(session), Some(input), false)?
                .finish(limits)
                .await
        })
    };
    // On a thread of its own, since a runtime cannot be started inside another.
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, run)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Stream {
    fn pipe() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        let pipe = Some(Receiver::from_owned_fd(reader.into())?);
        Ok((Self { pipe, bytes: Vec::new() }, writer.into()))
    }

    fn terminal() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = terminal::open()?;
        let pipe = Some(Receiver::from_owned_fd_unchecked(reader)?);
        Ok((Self { pipe, bytes: Vec::new() }, writer))
    }

    async fn read_some(&mut self) -> io::Result<()> {
        let Some(pipe) = &mut self.pipe else { return std::future::pending().await };
        self.bytes.reserve(16 << 10);
        match pipe.read_buf(&mut self.bytes).await {
            Ok(0) => self.pipe = None,
            Ok(_) => {}
            // This is how a terminal reports that its last writer has closed it.
            Err(error) if error.raw_os_error() == Some(EIO) => self.pipe = None,
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Reads until both streams close. Cancel safe.
async fn read([stdout, stderr]: &mut [Stream; 2], limits: &Limits) -> Result<(), CaptureError> {
    while stdout.pipe.is_some() || stderr.pipe.is_some() {
        tokio::select! {
            read = stdout.read_some() => read?,
            read = stderr.read_some() => read?,
            () = expire(limits.stall_timeout) => return Err(CaptureError::Stalled),
        }
        if let Some(tail) = limits.stderr_tail {
            stderr.bytes.drain(..stderr.bytes.len().saturating_sub(tail));
        }
        if stdout.bytes.len() + stderr.bytes.len() > limits.max_bytes {
            return Err(CaptureError::TooMuchOutput);
        }
    }
    Ok(())
}

async fn expire(limit: Option<Duration>) {
    match limit {
        Some(limit) => sleep(limit).await,
        None => std::future::pending().await,
    }
}

/// Hands the pipe to a `cat` that discards its data. A background process that writes to a closed
/// pipe is killed by SIGPIPE, so it needs a reader that can outlive this process.
fn drain_in_background(pipe: Receiver) -> io::Result<()> {
    let mut cat = Command::new(which("cat".as_ref()).ok_or(io::ErrorKind::NotFound)?);
    cat.stdin(pipe.into_blocking_fd()?).stdout(Stdio::null()).stderr(Stdio::null());
    cat.current_dir("/");
    Child::spawn(cat, Isolation::Session(Session::default()))?.detach();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, limits: &Limits) -> Result<Output, CaptureError> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]);
        run_blocking(command, "input".into(), limits)
    }

    #[test]
    fn each_limit_stops_the_program_and_is_told_apart() {
        let limits = || Limits { max_bytes: 100, ..Limits::default() };
        let tail = Limits { stderr_tail: Some(4), ..limits() };
        let output = shell("cat; seq 999 >&2; exit 3", &tail).unwrap();
        assert_eq!(output.status.unwrap().code(), Some(3));
        assert_eq!((&*output.stdout, &*output.stderr), (&b"input"[..], &b"999\n"[..]));

        assert!(matches!(shell("yes", &limits()), Err(CaptureError::TooMuchOutput)));
        let soon = Some(Duration::from_millis(10));
        let stall = Limits { stall_timeout: soon, ..limits() };
        assert!(matches!(shell("sleep 600", &stall), Err(CaptureError::Stalled)));
        let whole_group = Limits { includes_descendants: true, ..stall };
        assert!(matches!(shell("sleep 600 &", &whole_group), Err(CaptureError::Stalled)));
        assert!(
            shell("sleep 600", &Limits { timeout: soon, ..limits() }).unwrap().status.is_none()
        );
    }
}
