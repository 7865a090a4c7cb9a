//! Looks up jobs, whichever cluster member ran them.

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::NotFound;
use brine_wire::StoreId;
use brine_wire::minion::jobs::Jid;
use brine_wire::peer::banks::Name;

use super::results::{ReadMode, Results};
use super::store::{JobState, group};
use super::{JobHeader, Jobs, relay};
use crate::cluster::banks::Pin;

/// A job and the current status of each of its targets.
pub(crate) struct CachedJob {
    pub(crate) header: JobHeader,
    pub(crate) results: Results,
    /// The job is open on an unreachable master, so only its returns are known to be current.
    pub(crate) is_stalled: bool,
}

impl Jobs {
    /// One page of job headers starting at `from`, oldest first, and the start of the next page.
    pub(crate) async fn headers(
        &self,
        from: Name,
    ) -> Result<(Vec<(Jid, JobHeader)>, Option<Name>)> {
        self.wait_for_runners().await;
        self.store.headers(from).await
    }

    /// The jobs that are running or queued, oldest first.
    pub(crate) async fn open_jobs(&self) -> Result<Vec<Jid>> {
        self.open_jobs_of(|origin| !relay::has_left_cluster(origin, &self.cluster)).await
    }

    /// A member's jobs that still have unstarted targets. Reactions other than batches are
    /// excluded, because every member starts those itself.
    pub(crate) async fn unstarted_jobs_of(&self, member: StoreId) -> Result<Vec<Jid>> {
        let mut jobs = Vec::new();
        for jid in self.open_jobs_of(|origin| origin == member).await? {
            let CachedJob { header, results, .. } = self.look_up(jid).await?;
            let is_only_here = header.meta.reaction().is_none() || header.batch.is_some();
            if is_only_here && blocking(|| results.has_unstarted()).await? {
                jobs.push(jid);
            }
        }
        Ok(jobs)
    }

    async fn open_jobs_of(&self, origin_matches: impl Fn(StoreId) -> bool) -> Result<Vec<Jid>> {
        let open = self.open_states().await?.into_iter();
        Ok(open.filter(|(_, it)| origin_matches(it.origin)).map(|(jid, _)| jid).collect())
    }

    pub(super) async fn open_states(&self) -> Result<Vec<(Jid, JobState)>> {
        let (mut open, mut next) = (Vec::new(), Some(Name::new()));
        while let Some(from) = next {
            let jobs;
            (jobs, next) = self.store.job_states(from).await?;
            open.extend(jobs.into_iter().filter(|(_, it)| it.is_open));
        }
        Ok(open)
    }

    /// Users' requests go through a [`JobViewer`](super::JobViewer).
    pub(super) async fn look_up(&self, jid: Jid) -> Result<CachedJob> {
        let mut found = self.find(jid).await?;
        if found.as_ref().is_none_or(|(.., job_state)| job_state.is_running_runner) {
            self.wait_for_runners().await;
            found = self.find(jid).await?;
        }
        let (pin, header, JobState { origin, is_open, .. }) =
            found.ok_or_else(|| NotFound(no_such_job(jid)))?;
        let is_orphan = relay::has_left_cluster(origin, &self.cluster);
        let is_stalled =
            is_open && !is_orphan && !self.cluster.with_view(|view| view.is_reachable(origin));
        let results =
            Results::new(self.store.clone(), (jid, pin), &header, ReadMode::Final { is_orphan });
        Ok(CachedJob { header, results, is_stalled })
    }

    /// Fetches the job to this master, where it stays until the pin is dropped.
    pub(super) async fn find(&self, jid: Jid) -> Result<Option<(Pin, JobHeader, JobState)>> {
        let (fetched, store) = (self.store.0.fetch_group(&group(jid)).await, self.store.clone());
        let read = move || (store.0.pin_for_read(&group(jid)), store.read(|view| view.job(jid)));
        let (pin, job) = blocking(read).await;
        let job = job?;
        // This master's copy of its own job is complete, even if other members are unreachable.
        if job.as_ref().is_none_or(|(_, job_state)| job_state.origin != self.store_id) {
            drop(fetched?);
        }
        Ok(job.map(|(header, job_state)| (pin, header, job_state)))
    }
}

pub(crate) fn no_such_job(jid: Jid) -> String {
    format!(
        "there is no job {jid}; jobs are kept for keep_jobs_seconds, within job_cache_max_bytes"
    )
}
