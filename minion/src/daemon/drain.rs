//! Graceful shutdown: a stopping daemon drains its jobs, and the next daemon waits for it.
//!
//! There are two lock files besides the data directory's lock. The old process holds
//! [`DRAINING_LOCK`] from SIGTERM onwards. A new process that finds it locked holds
//! [`SUCCESSOR_LOCK`] while it waits.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::config::Seconds;
use brine_runtime::daemon::{Signals, Systemd};
use brine_runtime::process::leave_commands_running;
use brine_runtime::settings;
use brine_runtime::storage::{self, LockError, try_lock};
use tokio::time::{sleep, timeout};

use super::minion::Minion;
use super::parent_process::ParentProcess;
use crate::client::{DRAINING_LOCK, is_draining, is_locked};

const SUCCESSOR_LOCK: &str = "successor";

/// How long to wait for running jobs after SIGTERM.
const GRACE: Duration = Duration::from_secs(3);

/// How long to wait for the final returns to be produced, and again for their delivery.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// How long to retry the data directory's lock when its holder is not draining. It may have just
/// been killed.
const LOCK_TIMEOUT: Duration = Duration::from_millis(300);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

const INTERRUPTED: &str = "ERROR: the minion's daemon was stopped before the job had ended; a command \
                       that it was running was left to finish";

settings! {
    pub(super) struct StopSettings {
        /// With --finish-jobs, for how many seconds running jobs may continue after the daemon is
        /// stopped.
        finish_jobs_timeout: Seconds = Seconds::new(900),
    }
}

/// Locks the data directory, waiting if the daemon that holds it is draining.
pub(super) async fn lock_data_dir(data: &Path, systemd: &Systemd) -> Result<File> {
    let (began, mut successor_lock) = (Instant::now(), None);
    loop {
        let in_use = match storage::lock(data, "brine-minion") {
            Err(error @ LockError::InUse { .. }) => anyhow::Error::from(error),
            Err(LockError::Other(error)) => return Err(error),
            Ok(lock) => return Ok(lock),
        };
        if successor_lock.is_none() && is_draining(data) {
            successor_lock = try_lock(&data.join(SUCCESSOR_LOCK))?;
            // Report readiness now, since one of the draining jobs may be waiting for systemd.
            successor_lock
                .iter()
                .for_each(|_| systemd.ready("waiting for the previous daemon's jobs to end"));
        }
        if successor_lock.is_none() && began.elapsed() > LOCK_TIMEOUT {
            return Err(in_use);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns once every job has a return. Keep the returned lock until the data directory is
/// unlocked.
pub(super) async fn finish_jobs(
    minion: &Minion,
    settings: &StopSettings,
    parent: Option<ParentProcess>,
    signals: &mut Signals,
) -> Option<File> {
    let Minion { jobs, links, ctx, .. } = minion;
    jobs.set_paused(true);
    let path = ctx.settings.paths.data.join(DRAINING_LOCK);
    // Retry, because a new daemon briefly holds the lock when it tests it.
    let drain_lock = wait_for(FLUSH_TIMEOUT, || try_lock(&path).ok()?).await;
    if !wait_until(GRACE, || jobs.is_idle()).await
        && drain_lock.is_some()
        && parent.is_some_and(|parent| parent.release().is_ok())
    {
        tokio::select! {
            _ = timeout(settings.finish_jobs_timeout.0, drain_in_background(minion)) => {}
            () = second_stop(signals) => {}
        }
        jobs.set_paused(true);
    }
    for job in jobs.unfinished() {
        tracing::warn!("job {}, {}, is interrupted", job.jid, job.call.function);
        leave_commands_running();
        job.kill_with(INTERRUPTED);
    }
    wait_until(FLUSH_TIMEOUT, || jobs.is_idle()).await;
    wait_until(FLUSH_TIMEOUT, || !jobs.has_returns() || links.connected().is_empty()).await;
    drain_lock
}

/// Waits for the running jobs. While a new daemon is waiting for them too, this one keeps accepting
/// jobs in its place, so that the minion stays reachable.
async fn drain_in_background(Minion { jobs, ctx, .. }: &Minion) {
    let initial_jobs = jobs.unfinished();
    for job in &initial_jobs {
        tracing::info!("job {}, {}, finishes in the background", job.jid, job.call.function);
    }
    let (began, successor) = (Instant::now(), ctx.settings.paths.data.join(SUCCESSOR_LOCK));
    while !jobs.is_idle() {
        let is_initial = |job| initial_jobs.iter().any(|it| Arc::ptr_eq(it, job));
        let is_long = began.elapsed() > GRACE && jobs.unfinished().iter().any(is_initial);
        jobs.set_paused(!(is_long && is_locked(&successor)));
        sleep(5 * POLL_INTERVAL).await;
    }
}

/// Waits for a second stop signal. Signalling the whole unit delivers the first one twice, so an
/// immediate repeat is ignored.
async fn second_stop(signals: &mut Signals) {
    while timeout(POLL_INTERVAL, signals.stop()).await.is_ok() {}
    signals.stop().await;
}

async fn wait_until(limit: Duration, condition: impl Fn() -> bool) -> bool {
    wait_for(limit, || condition().then_some(())).await.is_some()
}

async fn wait_for<T>(limit: Duration, poll: impl Fn() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        match poll() {
            None if began.elapsed() < limit => sleep(POLL_INTERVAL).await,
            found => return found,
        }
    }
}
