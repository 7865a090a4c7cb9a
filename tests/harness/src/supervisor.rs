//! Cleans up after the demo and the benchmark, however they exit.
//!
//! The program runs itself as a child, which does the work. The parent only waits, so the work
//! needs no signal handling.

use std::process::{Child, Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, wait, waitpid};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

use crate::spawn_tied;

const WORKER: &str = "BRINE_SUPERVISED";

/// Runs `work` with its own temporary directory. When it ends, or on SIGINT, SIGTERM or SIGHUP,
/// kills all its descendants and removes the directory.
pub fn run(work: impl FnOnce() -> Result<()>) -> ExitCode {
    let outcome = match env::var_os(WORKER) {
        Some(_) => work().map(|()| ExitCode::SUCCESS),
        None => brine_runtime::daemon::run(1, supervise()),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

async fn supervise() -> Result<ExitCode> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let scratch = tempfile::Builder::new().prefix("brine-").tempdir();
    let scratch = scratch.context("cannot create a temporary directory; set TMPDIR")?;
    let mut worker = Command::new(env::current_exe()?);
    worker.args(env::args_os().skip(1)).env(WORKER, "1").env("TMPDIR", scratch.path());
    let by_signal = |signal| Ok(ExitCode::from(128 + signal as u8));
    let code = tokio::select! {
        biased;
        _ = interrupt.recv() => by_signal(Signal::SIGINT),
        _ = terminate.recv() => by_signal(Signal::SIGTERM),
        _ = hangup.recv() => by_signal(Signal::SIGHUP),
        code = wait_for_worker(spawn_tied(worker)) => code,
    };
    kill_descendants()?;
    scratch.close().context("cannot remove the temporary directory")?;
    code
}

/// Also reaps orphans, of which a long run leaves thousands.
async fn wait_for_worker(worker: Child) -> Result<ExitCode> {
    let mut child_ended = signal(SignalKind::child())?;
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG))? {
            WaitStatus::StillAlive => _ = child_ended.recv().await,
            ended if ended.pid() != Some(Pid::from_raw(worker.id() as i32)) => {}
            WaitStatus::Exited(_, 0) => return Ok(ExitCode::SUCCESS),
            _ => return Ok(ExitCode::FAILURE),
        }
    }
}

/// As a subreaper, this process adopts the children of each one that it kills, so the loop reaches
/// them all.
fn kill_descendants() -> Result<()> {
    let parentage = format!("\nPPid:\t{}\n", std::process::id());
    loop {
        for entry in fs::read_dir("/proc")?.flatten() {
            if let Ok(pid) = entry.file_name().to_string_lossy().parse()
                && let Ok(status) = fs::read(entry.path().join("status"))
                && String::from_utf8_lossy(&status).contains(&parentage)
            {
                let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
        if wait() == Err(nix::Error::ECHILD) {
            return Ok(());
        }
    }
}
