//! Support for daemons: the runtime, signals, resource limits and blocking work.

mod flags;
mod reloader;
mod systemd;

use std::any::Any;
use std::panic::Location;

use anyhow::{Context, Result, ensure};
pub use flags::DaemonFlags;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use reloader::Reloader;
pub use systemd::Systemd;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The file descriptors that a daemon needs for its files, child processes and first connections.
const MIN_OPEN_FILES: u64 = 128;

/// Advice for an error about the limit on open files.
pub const OPEN_FILES_HINT: &str = "raise LimitNOFILE in the systemd unit, or `ulimit -n`";

/// Runs a daemon on a runtime with this many I/O threads. Returns without waiting for unfinished
/// tasks: everything that was acknowledged is already on disk.
pub fn run<T>(threads: usize, daemon: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = match threads {
        1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    };
    let runtime = runtime.context("cannot start the I/O threads")?;
    let outcome = runtime.block_on(daemon);
    runtime.shutdown_background();
    crate::logging::flush();
    outcome
}

/// Handlers for SIGTERM, SIGINT and SIGHUP. A signal that arrives while nobody waits is not lost.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    /// Waits for SIGTERM or SIGINT.
    pub async fn stop(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    /// Waits for SIGTERM or SIGINT, and calls `reload` for each SIGHUP until then.
    pub async fn reload_until_stop(&mut self, mut reload: impl AsyncFnMut()) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                _ = self.hang_up.recv() => reload().await,
            }
        }
    }
}

/// Raises the limit on open files to the hard limit, since each connection needs a descriptor.
pub fn raise_open_file_limit() -> Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
        .context("cannot raise the limit on open files")?;
    open_file_limit()
}

/// The limit on open files. Fails if it is too low for a daemon.
pub fn open_file_limit() -> Result<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(
        limit >= MIN_OPEN_FILES,
        "the limit on open files is {limit}, and the daemon needs {MIN_OPEN_FILES} or more; \
         {OPEN_FILES_HINT}"
    );
    Ok(limit)
}

type Erased = Box<dyn Any + Send>;

/// Runs disk or CPU work off the I/O threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let outcome = run_blocking(Box::new(|| Box::new(work()))).await;
    *outcome.downcast().expect("it is what `work` returned")
}

/// Not generic, since tokio generates about 15 KB of code per task type.
async fn run_blocking(work: Box<dyn FnOnce() -> Erased + Send>) -> Erased {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task.
        Err(_) => std::future::pending().await,
    }
}

/// Deduplicates the warnings of a retry loop.
#[derive(Debug, Default)]
pub struct WarnOnce(Option<String>);

impl WarnOnce {
    /// Logs a warning, or a debug line if the text is the same as last time.
    #[track_caller]
    pub fn warn(&mut self, text: String) {
        if self.0.as_ref() == Some(&text) {
            tracing::debug!("{text}");
        } else {
            tracing::warn!(origin = %Location::caller(), "{text}");
            self.0 = Some(text);
        }
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }
}
