//! What it takes to be a long-running process.

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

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

/// Catches SIGTERM and SIGINT from now on. The future ends when one has come.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Takes all the descriptors that the system allows, since each connection needs one.
pub fn raise_open_file_limit() -> Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
        .context("cannot raise the limit on open files")?;
    Ok(hard)
}

/// Runs disk or CPU work off the I/O threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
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
    pub fn warn(&mut self, text: String) {
        if self.0.as_ref() == Some(&text) {
            tracing::debug!("{text}");
        } else {
            tracing::warn!("{text}");
            self.0 = Some(text);
        }
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }
}
