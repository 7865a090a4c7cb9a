//! Jobs, from a resolved target to the job cache.
//!
//! `plan` splits the targets into parts. The `dispatcher` drives each job's `schedule` and appends
//! `report`s to a log in the `store`. Clients read `results` from that log at their own pace, so a
//! job never waits for a client and continues without one. `relay` serves minions that are
//! connected to other cluster members, and `takeover` moves a batch or a `keyed` job to another.

mod budget;
mod cache;
mod calls;
mod cancel;
mod chunk_groups;
mod dispatcher;
mod eviction;
mod follow;
mod idempotency;
mod jids;
mod job;
mod job_events;
mod keyed;
mod listing;
mod local_runs;
mod open_reactions;
mod plan;
mod reaction;
mod recent_keys;
mod relay;
mod report;
mod request;
mod resource_states;
mod results;
mod runner_jobs;
mod schedule;
#[cfg(test)]
mod schedule_tests;
mod store;
mod subset;
mod takeover;
mod targets;
mod visibility;
mod wakeups;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::ReplySink;
use brine_runtime::keyed_semaphore::KeyedSemaphore;
use brine_runtime::settings;
use brine_runtime::worker::Worker;
use brine_wire::StoreId;
use brine_wire::minion::jobs::Jid;
pub(crate) use cache::{CachedJob, no_such_job};
pub(crate) use calls::{RECEIVE_PIECE, shown_arguments};
pub(crate) use cancel::{CancelledJob, Ticket};
use dispatcher::{Command, Dispatcher, JobDeps};
use eviction::Eviction;
pub(crate) use idempotency::IdempotencyKey;
use jids::Jids;
pub(crate) use keyed::{JobKey, KeyedJob};
pub(crate) use listing::{JobList, JobOutcome, JobQuery, ListedJob};
pub(crate) use open_reactions::OpenReactions;
use plan::Plan;
pub(crate) use plan::{BatchSize, JobRequest};
pub(crate) use reaction::ReactionJob;
pub(crate) use recent_keys::RecentKeys;

pub(crate) use report::{JobHeader, JobOptions, NoReturn};
pub(crate) use request::{NoTargets, Progress};
pub(crate) use resource_states::TopFiles;
use results::ReadMode;
pub(crate) use results::{Outcome, Results, TargetStatus, parse_return};
pub(crate) use runner_jobs::{RunnerJob, has_secret_answer};
pub(crate) use store::{group, jid as jid_of};
pub(crate) use targets::{JobTarget, ResolvedTargets, TargetsRequest};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
pub(crate) use visibility::{JobViewer, Sight, listed_target};
use wakeups::Wakeups;

use crate::audit::Audit;
use crate::cluster::banks::{Bank, Pin};
use crate::cluster::membership::{Cluster, SyncDigest};
use crate::cluster::ownership::Ownership;
use crate::events::EventLog;
use crate::minions::keys::Epochs;
use crate::minions::sessions::Connections;
use store::Store;

/// The maximum size of a job's function, arguments and target, so that a dispatch fits in one
/// message.
const MAX_CALL_BYTES: usize = 3 << 20;

settings! {
    pub(crate) struct JobSettings {
        /// How many seconds a finished job stays in the job cache. 0 means forever.
        keep_jobs_seconds: u32 = 86_400,
        /// The maximum size of the job cache, which is lowered if the disk is filling up. Beyond
        /// it, the oldest jobs of the largest user are removed.
        job_cache_max_bytes: u64 = 8 << 30,
    }
}

impl JobSettings {
    pub(crate) fn retention(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.keep_jobs_seconds.into()))
            .filter(|retention| !retention.is_zero())
    }
}

#[derive(Clone)]
pub(crate) struct Jobs {
    store_id: StoreId,
    worker: Worker<Command>,
    permits: Arc<relay::ClaimPermits>,
    /// One permit for each idempotency key.
    key_locks: Arc<KeyedSemaphore<[u8; 32]>>,
    store: Store,
    cluster: Cluster,
    ownership: Ownership,
    sync_digest: SyncDigest,
    connections: Connections,
    epochs: Epochs,
    events: EventLog,
    audit: Audit,
    jids: Jids,
    wakeups: Wakeups,
    eviction: Eviction,
    open_reactions: watch::Sender<OpenReactions>,
    top_files: TopFiles,
}

impl Jobs {
    /// Starts the dispatcher. Jobs that were open at shutdown are resumed, or closed if the data
    /// was restored.
    pub(crate) fn open(
        bank: &Bank,
        settings: &JobSettings,
        (connections, epochs, sync_digest): (&Connections, Epochs, &SyncDigest),
        (events, audit): (&EventLog, &Audit),
        (cluster, ownership): (&Cluster, &Ownership),
        top_files: TopFiles,
        is_restored: bool,
    ) -> Result<Self> {
        let (store, store_id) = (Store(bank.clone()), cluster.with_view(|view| view.store));
        let open_reactions = watch::Sender::default();
        let eviction = Eviction::new(store.clone(), settings.job_cache_max_bytes);
        let jids = Jids::new(cluster);
        let (needs_quorum, quorum_needed) = watch::channel(false);
        let deps = JobDeps {
            ownership: ownership.clone(),
            needs_quorum,
            store_id,
            jids: jids.clone(),
            connections: connections.clone(),
            epochs: epochs.clone(),
            events: events.clone(),
            runtime: tokio::runtime::Handle::current(),
            open_reactions: open_reactions.clone(),
            eviction: eviction.clone(),
        };
        let wakeups = Wakeups::default();
        let mut dispatcher = Dispatcher::new(
            store.clone(),
            deps,
            settings.retention(),
            wakeups.clone(),
            is_restored,
        )?;
        let jobs = Self {
            worker: Worker::spawn("jobs", dispatcher::TICK, move |group| dispatcher.handle(group))?,
            store_id,
            permits: Arc::default(),
            key_locks: KeyedSemaphore::new(1).into(),
            store,
            cluster: cluster.clone(),
            ownership: ownership.clone(),
            sync_digest: sync_digest.clone(),
            connections: connections.clone(),
            epochs,
            events: events.clone(),
            audit: audit.clone(),
            jids,
            wakeups,
            open_reactions,
            eviction,
            top_files,
        };
        tokio::spawn(jobs.eviction.clone().run(cluster.clone()));
        tokio::spawn(jobs.clone().poll_cancellations());
        tokio::spawn(jobs.clone().confirm_terms(quorum_needed));
        tokio::spawn(jobs.clone().watch_members());
        Ok(jobs)
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.eviction.problem()
    }

    pub(crate) async fn wait_for_reaction_capacity(&self) {
        let _ = self.open_reactions.subscribe().wait_for(OpenReactions::has_room).await;
    }

    pub(crate) fn open_reactions(&self) -> watch::Receiver<OpenReactions> {
        self.open_reactions.subscribe()
    }

    /// Submits a job. Jobs start in call order, and the future completes once the job is durable.
    fn submit(&self, plan: Plan) -> impl Future<Output = Result<(Jid, Pin)>> + use<> {
        self.submit_as(self.new_jid(), plan)
    }

    /// Records the plan's entry in the audit log, and only then starts the job. If that fails, the
    /// error is an [`Unwritable`](crate::audit::Unwritable).
    fn submit_as(
        &self,
        jid: Jid,
        mut plan: Plan,
    ) -> impl Future<Output = Result<(Jid, Pin)>> + use<> {
        let ((reply, stored), (refuse, refused)) = (oneshot::channel(), oneshot::channel());
        if plan.term.is_some() {
            plan.header.meta.dedup.get_or_insert(JobKey { jid, creator: self.store_id }.dedup());
        }
        let (worker, entry) = (self.worker.clone(), plan.entry.take());
        let submit = Command::Submit(jid, plan.into(), reply);
        match entry {
            Some(entry) => self.audit.record_then(entry.jid(jid), move |outcome| match outcome {
                Ok(()) => worker.send(submit),
                Err(error) => drop(refuse.send(error)),
            }),
            None => {
                worker.send(submit);
                drop(refuse);
            }
        }
        async move {
            if let Ok(error) = refused.await {
                return Err(anyhow::Error::new(error).context("the master cannot store jobs"));
            }
            stored.await?.map_err(|why| anyhow!(why))
        }
    }

    pub(crate) fn new_jid(&self) -> Jid {
        self.jids.next()
    }

    /// Sends each target's first outcome as it arrives.
    async fn stream_outcomes(
        &self,
        job: (Jid, Pin),
        header: JobHeader,
        sink: &ReplySink,
    ) -> Result<()> {
        let jid = job.0;
        let mut results = Results::new(self.store.clone(), job, &header, ReadMode::Live);
        while !results.is_complete() {
            let written = self.wakeups.next_write(jid);
            let page;
            (page, results) = blocking(move || (results.next_page(), results)).await;
            match page? {
                outcomes if !outcomes.is_empty() => sink.send(Progress::Outcomes(outcomes)).await?,
                _ if self.ownership.is_superseded(jid, self.ownership.first()) => break,
                _ => timeout(follow::POLL_INTERVAL, written).await.unwrap_or(()),
            }
        }
        // Any outcomes that are left come from the member that has taken the job over.
        let mut follower = self.follow(jid, results);
        while let Some(outcomes) = follower.next_page().await? {
            sink.send(Progress::Outcomes(outcomes)).await?;
        }
        Ok(())
    }
}
