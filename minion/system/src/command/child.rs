//! A command's child process. It runs in its own session, so that its descendants can be killed
//! with it.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_runtime::daemon::blocking;
use brine_wire::minion::jobs::RETURN_BYTES;
use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Pid, Uid, getppid, setgid, setgroups, setsid, setuid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::Receiver;
use tokio::time::{sleep, timeout};

/// How long to keep reading output from processes that outlive the command.
const OUTPUT_GRACE: Duration = Duration::from_millis(250);

static LEAVE_RUNNING: AtomicBool = AtomicBool::new(false);

/// From now on, a dropped command is left running instead of killed. It may be dpkg, or the command
/// that restarts the daemon.
pub fn leave_commands_running() {
    LEAVE_RUNNING.store(true, Ordering::Relaxed);
}

/// Settings that the child applies to itself between fork and exec.
#[derive(Default)]
pub(super) struct PreExec {
    pub(super) identity: Option<Identity>,
    pub(super) umask: Option<Mode>,
    /// This process's id, if the command should be killed when the spawning thread exits.
    pub(super) parent: Option<Pid>,
}

pub(super) struct Identity {
    pub(super) uid: Uid,
    pub(super) gid: Gid,
    pub(super) groups: Vec<Gid>,
}

/// A running command. Dropping it before the command exits kills the process group.
pub(super) struct Child {
    pub(super) pid: u32,
    process: tokio::process::Child,
    input: String,
    /// Standard output and standard error.
    streams: [Stream; 2],
}

pub(super) struct ChildOutput {
    /// The exit status, or the negated signal number. `None` on timeout.
    pub(super) status: Option<i32>,
    pub(super) output: [Vec<u8>; 2],
}

#[derive(Default)]
struct Stream {
    /// `None` once the pipe has closed.
    pipe: Option<Receiver>,
    bytes: Vec<u8>,
}

impl Child {
    /// Spawns the command. Blocks until exec has completed.
    pub(super) fn start(
        mut command: Command,
        setup: PreExec,
        input: Option<String>,
        merge_stderr: bool,
    ) -> Result<Self> {
        let (output, stdout_writer) = Stream::open()?;
        let (stderr, stderr_writer) = if merge_stderr {
            (Stream::default(), stdout_writer.try_clone()?)
        } else {
            Stream::open()?
        };
        command.stdin(if input.is_some() { Stdio::piped() } else { Stdio::null() });
        command.stdout(stdout_writer).stderr(stderr_writer);
        let (pid, process) = spawn(command, setup)?;
        Ok(Self { pid, process, input: input.unwrap_or_default(), streams: [output, stderr] })
    }

    pub(super) async fn finish(mut self, limit: Option<Duration>) -> Result<ChildOutput> {
        let (stdin, input) = (self.process.stdin.take(), std::mem::take(&mut self.input));
        let feed = async move {
            if let Some(mut stdin) = stdin {
                // A command need not read its input.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
            Ok(())
        };
        let pump_io = async {
            tokio::try_join!(read(&mut self.streams), feed)?;
            std::future::pending().await
        };
        let status = tokio::select! {
            biased;
            status = self.process.wait() => Some(status.context("cannot wait for the command")?),
            () = sleep(limit.unwrap_or_default()), if limit.is_some() => None,
            failure = pump_io => return failure,
        };
        self.kill();
        timeout(OUTPUT_GRACE, read(&mut self.streams)).await.unwrap_or(Ok(()))?;
        let [output, stderr] = std::mem::take(&mut self.streams);
        for pipe in [output.pipe, stderr.pipe].into_iter().flatten() {
            if let Err(error) = blocking(move || drain_in_background(pipe)).await {
                tracing::warn!(
                    "cannot drain the output of a command's background process: {error:#}"
                );
            }
        }
        let status = status.and_then(|status| status.code().or(status.signal().map(|n| -n)));
        Ok(ChildOutput { status, output: [output.bytes, stderr.bytes] })
    }

    /// Kills the process group. Does nothing once the child has been reaped, as its pid may then be
    /// reused.
    fn kill(&self) {
        if let Some(pid) = self.process.id() {
            let _ = killpg(Pid::from_raw(pid as i32), Signal::SIGKILL);
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !LEAVE_RUNNING.load(Ordering::Relaxed) {
            return self.kill();
        }
        let pipes = self.streams.iter_mut().filter_map(|stream| stream.pipe.take());
        pipes.for_each(|pipe| _ = drain_in_background(pipe));
    }
}

/// Spawns a background command and returns its pid.
pub(super) fn detach(mut command: Command, setup: PreExec) -> Result<u32> {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    Ok(spawn(command, setup)?.0)
}

impl Stream {
    fn open() -> Result<(Self, io::PipeWriter)> {
        let (reader, writer) = io::pipe().context("cannot make a pipe for the command")?;
        let pipe = Some(Receiver::from_owned_fd(reader.into())?);
        Ok((Self { pipe, bytes: Vec::new() }, writer))
    }
}

/// Reads until both streams close. Cancel safe.
async fn read([output, stderr]: &mut [Stream; 2]) -> Result<()> {
    while output.pipe.is_some() || stderr.pipe.is_some() {
        tokio::select! {
            read = read_some(output) => read,
            read = read_some(stderr) => read,
        }
        .context("cannot read the command's output")?;
        ensure!(
            output.bytes.len() + stderr.bytes.len() <= RETURN_BYTES,
            "the command was stopped, since its output passed the limit of 64 MiB on a return; \
             send the output to a file"
        );
    }
    Ok(())
}

async fn read_some(stream: &mut Stream) -> io::Result<()> {
    let Some(pipe) = &mut stream.pipe else { return std::future::pending().await };
    stream.bytes.reserve(16 << 10);
    if pipe.read_buf(&mut stream.bytes).await? == 0 {
        stream.pipe = None;
    }
    Ok(())
}

/// Hands the pipe to a `cat` that discards its data. A background process that writes to a closed
/// pipe is killed by SIGPIPE, so it needs a reader that can outlive this process.
fn drain_in_background(pipe: Receiver) -> Result<()> {
    let mut cat =
        Command::new(super::search_path::which("cat".as_ref()).context("there is no `cat`")?);
    cat.stdin(pipe.into_blocking_fd()?).stdout(Stdio::null()).stderr(Stdio::null());
    cat.current_dir("/");
    spawn(cat, PreExec::default()).map(drop)
}

/// Spawns the command. Tokio reaps the child if its handle is dropped.
fn spawn(mut command: Command, setup: PreExec) -> Result<(u32, tokio::process::Child)> {
    let program = command.get_program().to_owned();
    let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let descriptors = descriptors.try_into().unwrap_or(i32::MAX);
    // SAFETY: `apply` makes only system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(move || setup.apply(descriptors)) };
    let process = tokio::process::Command::from(command).spawn();
    let process = process.with_context(|| format!("cannot run {program:?}"))?;
    Ok((process.id().context("the command has no pid")?, process))
}

impl PreExec {
    /// Runs between fork and exec.
    fn apply(&self, descriptors: i32) -> io::Result<()> {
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
        if let Some(parent) = self.parent {
            set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(Errno::ESRCH.into());
            }
        }
        Ok(())
    }
}
