//! How a service that is stopping finishes its jobs, and how the next one waits for that.
//!
//! Beside the claim on the data there are two locks. The old process holds `leaving` from SIGTERM
//! on, and a new one that finds it so holds `successor` while it waits.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::config::Seconds;
use brine_common::service::{Signals, Systemd};
use brine_common::settings;
use brine_common::stored::{self, InUse, try_lock};
use tokio::time::{sleep, timeout};

use super::{Minion, StandIn};
use crate::functions::spare_commands;

const LEAVING: &str = "leaving";
const SUCCESSOR: &str = "successor";

/// How long SIGTERM waits for the jobs that are running.
const GRACE: Duration = Duration::from_secs(3);

/// How long the last returns have to be made, and then to reach their masters.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// How long a claim is tried without a sign that its holder is leaving, as when that was just killed.
const CLAIM_PATIENCE: Duration = Duration::from_millis(300);

const LOOK: Duration = Duration::from_millis(10);

const CUT_OFF: &str = "ERROR: the minion's service was stopped before the job had ended; a command \
                       that it was running was left to finish";

settings! {
    pub(crate) struct StopSettings {
        /// With --finish-jobs, for how many seconds running jobs go on after the service is stopped.
        finish_jobs_timeout: Seconds = Seconds::new(900),
    }
}

/// Claims the data, and waits for that if the service which has it is stopping.
pub(super) async fn claim(data: &Path, systemd: &Systemd) -> Result<File> {
    let (began, mut next_in_line) = (Instant::now(), None);
    loop {
        let refusal = match stored::claim(data, "brine-minion") {
            Err(error) if error.is::<InUse>() => error,
            claim => return claim,
        };
        if next_in_line.is_none() && is_leaving(data) {
            next_in_line = try_lock(&data.join(SUCCESSOR))?;
            // One of those jobs may be waiting for systemd to hear this.
            next_in_line
                .iter()
                .for_each(|_| systemd.ready("waiting for the last service's jobs to end"));
        }
        if next_in_line.is_none() && began.elapsed() > CLAIM_PATIENCE {
            return Err(refusal);
        }
        sleep(LOOK).await;
    }
}

/// Returns once every job has a return. Keep the result until the claim on the data is given up.
pub(super) async fn finish_jobs(
    minion: &Minion,
    stand_in: Option<StandIn>,
    signals: &mut Signals,
) -> Option<File> {
    let Minion { jobs, links, config, .. } = minion;
    jobs.shut_gate(true);
    let path = config.paths.data.join(LEAVING);
    // A new service that looks at the lock holds it for a moment.
    let leaving = wait_for(LAST_WORDS, || try_lock(&path).ok()?).await;
    if !wait_until(GRACE, || jobs.is_idle()).await
        && leaving.is_some()
        && stand_in.is_some_and(|stand_in| stand_in.dismiss().is_ok())
    {
        tokio::select! {
            _ = timeout(config.stop.finish_jobs_timeout.0, stay_behind(minion)) => {}
            () = second_stop(signals) => {}
        }
        jobs.shut_gate(true);
    }
    for job in jobs.unfinished() {
        tracing::warn!("job {}, {}, is cut off", job.jid, job.call.function);
        spare_commands();
        job.end_with(CUT_OFF);
    }
    wait_until(LAST_WORDS, || jobs.is_idle()).await;
    wait_until(LAST_WORDS, || !jobs.has_returns() || links.connected().is_empty()).await;
    leaving
}

/// Waits for the jobs that are running. While a new service waits for them too, this one goes on
/// taking jobs in its place, so that the minion is never out of reach.
async fn stay_behind(Minion { jobs, config, .. }: &Minion) {
    let first = jobs.unfinished();
    for job in &first {
        tracing::info!("job {}, {}, finishes in the background", job.jid, job.call.function);
    }
    let (began, successor) = (Instant::now(), config.paths.data.join(SUCCESSOR));
    while !jobs.is_idle() {
        let is_first = |job| first.iter().any(|it| Arc::ptr_eq(it, job));
        let is_long = began.elapsed() > GRACE && jobs.unfinished().iter().any(is_first);
        jobs.shut_gate(!(is_long && is_held(&successor)));
        sleep(5 * LOOK).await;
    }
}

/// Whoever signals every process of the service reaches this one twice, and that counts as once.
async fn second_stop(signals: &mut Signals) {
    while timeout(LOOK, signals.stop()).await.is_ok() {}
    signals.stop().await;
}

/// Whether a service that was told to stop is still there.
pub(crate) fn is_leaving(data: &Path) -> bool {
    is_held(&data.join(LEAVING))
}

fn is_held(path: &Path) -> bool {
    matches!(try_lock(path), Ok(None))
}

async fn wait_until(limit: Duration, holds: impl Fn() -> bool) -> bool {
    wait_for(limit, || holds().then_some(())).await.is_some()
}

async fn wait_for<T>(limit: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        match look() {
            None if began.elapsed() < limit => sleep(LOOK).await,
            found => return found,
        }
    }
}
