//! What it takes to be a long-running process.

mod flags;
mod reloads;
mod systemd;

use std::any::Any;
use std::panic::Location;

use anyhow::{Context, Result, ensure};
pub use flags::{Chapter, ServiceFlags};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use reloads::Reloads;
pub use systemd::Systemd;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// A service needs this many descriptors for its files, its programs and its first connections.
const FEWEST_OPEN_FILES: u64 = 128;

/// What to do about a limit on open files that is too low.
pub const MORE_OPEN_FILES: &str = "raise LimitNOFILE in the systemd unit, or `ulimit -n`";

/// Runs a service on a runtime with this many I/O threads, and returns without waiting for the
/// work that it leaves behind: all that was acknowledged is on disk already.
pub fn run<T>(threads: usize, service: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = match threads {
        1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    };
    let runtime = runtime.context("cannot start the I/O threads")?;
    let outcome = runtime.block_on(service);
    runtime.shutdown_background();
    crate::logging::flush();
    outcome
}

/// One thread's panic must not leave a process that looks alive and has lost a part.
pub(crate) fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

/// SIGTERM, SIGINT and SIGHUP. One that comes while nobody waits is kept.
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

    /// The same, and calls `reload` for each SIGHUP until then.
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

/// Takes all the descriptors that the system allows, since each connection needs one.
pub fn raise_open_file_limit() -> Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
        .context("cannot raise the limit on open files")?;
    open_file_limit()
}

/// It fails if that is too low for a service.
pub fn open_file_limit() -> Result<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(
        limit >= FEWEST_OPEN_FILES,
        "the limit on open files is {limit}, and a service needs {FEWEST_OPEN_FILES} or more; \
         {MORE_OPEN_FILES}"
    );
    Ok(limit)
}

type Erased = Box<dyn Any + Send>;

/// Runs disk or CPU work off the I/O threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let outcome = run_blocking(Box::new(|| Box::new(work()))).await;
    *outcome.downcast().expect("it is what `work` returned")
}

/// Not generic, since tokio's machinery for a task is some 15 KB of code for each type of work.
async fn run_blocking(work: Box<dyn FnOnce() -> Erased + Send>) -> Erased {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task.
        Err(_) => std::future::pending().await,
    }
}

/// Remembers the last complaint of a loop that retries, so that it is logged once.
#[derive(Debug, Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    /// Logs a warning, unless it is the same as the last.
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
