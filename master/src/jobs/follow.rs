//! Follows a job's outcomes from its start, on any member and at any time.

use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::NotFound;
use brine_wire::minion::jobs::Jid;
use tokio::time::{sleep, timeout};

use super::results::{Outcome, ReadMode, Results};
use super::store::JobState;
use super::{Jobs, no_such_job, relay};

/// How often another member's job is fetched again.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Yields the returns as they arrive, and once the job has ended the targets that have none.
pub(crate) struct Follower {
    jobs: Jobs,
    jid: Jid,
    /// `None` once every outcome has been yielded.
    results: Option<Results>,
    has_ended: bool,
}

impl Jobs {
    /// `results` must not have been read yet.
    pub(crate) fn follow(&self, jid: Jid, mut results: Results) -> Follower {
        results.restart(ReadMode::Returns);
        Follower { jobs: self.clone(), jid, results: Some(results), has_ended: false }
    }
}

impl Follower {
    /// `None` once each target has had its outcome.
    pub(crate) async fn next_page(&mut self) -> Result<Option<Vec<Outcome>>> {
        let jid = self.jid;
        while let Some(mut results) = self.results.take().filter(|it| !it.is_complete()) {
            let written = self.jobs.wakeups.next_write(jid);
            let store = self.jobs.store.clone();
            let read = move || {
                let page = results.next_page()?;
                anyhow::Ok((page, store.read(|view| view.job(jid))?, results))
            };
            let (page, job, mut results) = blocking(read).await?;
            if !page.is_empty() {
                self.results = Some(results);
                return Ok(Some(page));
            } else if self.has_ended {
                break;
            }
            let (_, state) = job.ok_or_else(|| NotFound(no_such_job(jid)))?;
            let JobState { origin, is_open, is_running_runner, tenure, .. } = state;
            let is_orphan = relay::has_left_cluster(origin, &self.jobs.cluster);
            self.has_ended = is_orphan || !(is_open || is_running_runner);
            if self.has_ended {
                results.restart(ReadMode::Final { is_orphan });
            }
            if origin != self.jobs.store_id || self.jobs.has_moved(jid, &state) {
                // Rows arrive in any order, so the job's end may have come before its last return.
                sleep(if self.has_ended { Duration::ZERO } else { POLL_INTERVAL }).await;
                let found = self.jobs.find(jid).await;
                // A job that can be taken over outlasts the fault that makes it unreadable.
                if self.has_ended || tenure.is_none() {
                    found?;
                }
            } else if !self.has_ended {
                let _ = timeout(POLL_INTERVAL, written).await;
            }
            self.results = Some(results);
        }
        Ok(None)
    }
}
