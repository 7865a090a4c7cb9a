//! Jobs on the minion: claiming parts from a master, running them, and sending back their returns.

pub(crate) mod call_report;
mod delivery;
mod execution;
mod functions;
mod local_runs;
mod power;
mod reaction_store;
mod reactions;
mod returns;
mod routes;
mod unwritten_keys;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::config::Paths;
use brine_runtime::key_file::minion_key_path;
use brine_runtime::locked::Locked;
use brine_transport::Sender;
use brine_wire::minion::jobs::{Jid, JobContext, JobDispatch, JobMeta, KILLED, PartId};
use brine_wire::{BootstrapId, Call, MasterIdentity, StoreId, ToMaster};
use tokio::sync::watch;

use crate::client::CallOrigin;
use crate::exec::CallContext;
use crate::resources::Backends;
use crate::resources::inventory::Inventories;
use execution::Execution;
use reactions::Reactions;
use returns::{ExpiryPolicy, ReturnQueue};
use routes::Routes;

pub(crate) use functions::register_functions;
pub(crate) use local_runs::{LocalRun, LocalRuns, MAX_LOCAL_RUN_BYTES};
pub(crate) use returns::ReturnSettings;

/// How long a job is remembered after its last part ends, so that a faulty master cannot make a
/// part run twice.
const JOB_RETENTION: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(crate) struct Jobs {
    /// Keyed by job id and by the store id of the origin, the only master that gets the returns.
    tracked: Arc<Mutex<HashMap<(StoreId, Jid), TrackedJob>>>,
    pub(crate) local_runs: LocalRuns,
    returns: ReturnQueue,
    routes: Routes,
    reactions: Reactions,
    gate: watch::Sender<JobGate>,
    inventories: Inventories,
    backends: Backends,
}

#[derive(Default)]
struct JobGate {
    /// Set while the daemon is stopping, so that no job starts.
    is_paused: bool,
    /// The number of claims awaiting a reply.
    claims_in_flight: usize,
}

/// A job's description and kill signal.
pub(crate) struct Job {
    pub(crate) jid: Jid,
    pub(crate) call: Arc<Call>,
    /// The schedule entry's name, for a scheduled run.
    pub(crate) schedule: Option<String>,
    pub(crate) meta: JobMeta,
    /// Set to the failure message when the job is killed.
    killed: watch::Sender<Option<&'static str>>,
}

struct TrackedJob {
    job: Arc<Job>,
    started: roaring::RoaringBitmap,
    running: Vec<u32>,
    last_active: Instant,
}

impl Jobs {
    pub(crate) fn open(
        settings: ReturnSettings,
        paths: &Paths,
        inventories: Inventories,
        backends: Backends,
    ) -> Result<Self> {
        let returns =
            ReturnQueue::open(paths.data.join("returns"), settings.clone(), ExpiryPolicy::Report)?;
        let store = paths.data.join("reactions.redb");
        let key_created = minion_key_path(&paths.pki).metadata().and_then(|it| it.modified());
        let key_created = key_created.ok().filter(|time| time.elapsed().is_ok());
        let installed_at =
            key_created.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        let reactions = Reactions::start(store, installed_at.unwrap_or_default());
        let gate = watch::Sender::default();
        Ok(Self {
            tracked: Arc::default(),
            local_runs: LocalRuns::open(settings, paths, gate.subscribe())?,
            returns,
            routes: Routes::default(),
            reactions,
            gate,
            inventories,
            backends,
        })
    }

    /// The jobs that have a part running.
    pub(crate) fn running(&self) -> Vec<Arc<Job>> {
        let mut jobs = [self.running_for_masters(), self.local_runs.running(true)].concat();
        jobs.sort_by_key(|job| job.jid);
        jobs
    }

    /// Like [`running`](Self::running), but includes unlisted scheduled runs.
    pub(crate) fn unfinished(&self) -> Vec<Arc<Job>> {
        [self.running_for_masters(), self.local_runs.running(false)].concat()
    }

    /// While paused, no job is claimed and no scheduled run starts.
    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.gate.send_if_modified(|gate| {
            std::mem::replace(&mut gate.is_paused, is_paused) != is_paused
        });
    }

    /// Whether no job is running and no claim is in flight.
    pub(crate) fn is_idle(&self) -> bool {
        self.gate.borrow().claims_in_flight == 0 && self.unfinished().is_empty()
    }

    /// Whether any job's return is queued.
    pub(crate) fn has_returns(&self) -> bool {
        !self.returns.origins().is_empty()
    }

    fn running_for_masters(&self) -> Vec<Arc<Job>> {
        let all = self.tracked();
        all.values().filter(|it| !it.running.is_empty()).map(|it| it.job.clone()).collect()
    }

    /// Whether a job from `origin` is running or has a queued return.
    pub(crate) fn has_pending_for(&self, origin: StoreId) -> bool {
        !self.held_parts(origin).is_empty()
    }

    /// Writes undelivered returns to disk, for the next start.
    pub(crate) async fn save_returns(&self) {
        self.returns.save(Duration::ZERO).await;
        self.local_runs.save_returns().await;
    }

    /// Uses this session to claim jobs and deliver returns, until the result is dropped.
    pub(crate) fn attach(
        &self,
        ctx: &CallContext,
        master: &MasterIdentity,
        sender: &Sender<ToMaster>,
    ) -> impl Sized + use<> {
        let registration = self.routes.register(master, sender);
        self.notify_jobs_available(ctx, master.store, master);
        for (origin, cluster) in self.returns.origins() {
            self.ensure_tasks(ctx, origin, cluster, None);
        }
        registration
    }

    /// Handles a notice, received from the master `via`, that `origin` has jobs to claim.
    pub(crate) fn notify_jobs_available(
        &self,
        ctx: &CallContext,
        origin: StoreId,
        via: &MasterIdentity,
    ) {
        self.ensure_tasks(ctx, origin, via.bootstrap_id, Some(via.store));
    }

    fn ensure_tasks(
        &self,
        ctx: &CallContext,
        origin: StoreId,
        cluster: Option<BootstrapId>,
        via: Option<StoreId>,
    ) {
        if let Some(jobs_available) = self.routes.notify_jobs_available(origin, cluster, via) {
            tokio::spawn(delivery::claim(self.clone(), ctx.clone(), origin, jobs_available));
            tokio::spawn(delivery::deliver(self.clone(), origin));
        }
    }

    /// Returns the origin's parts that are running or have queued returns. A part's returns are
    /// queued before it stops counting as running, so checking in this order misses none.
    fn held_parts(&self, origin: StoreId) -> Vec<PartId> {
        let mut parts = Vec::new();
        for (&(_, jid), tracked) in self.tracked().iter().filter(|((store, _), _)| *store == origin)
        {
            parts.extend(tracked.running.iter().map(|&number| PartId(jid, number)));
        }
        parts.extend(self.returns.parts(origin));
        parts.dedup();
        parts
    }

    fn start(
        &self,
        JobDispatch { jid, mut call, meta, parts, context, .. }: JobDispatch,
        ctx: &CallContext,
        origin: StoreId,
        sender: &Sender<ToMaster>,
    ) {
        if let Some(JobContext { function, .. }) = &context {
            call.function = function.clone();
        }
        let mut all = self.tracked();
        // All jobs of one reaction share a single run, so killing any of them stops it.
        let key = |meta: &JobMeta| meta.dedup.map(|dedup| dedup.key);
        let is_same_reaction = |tracked: &&TrackedJob| key(&tracked.job.meta) == key(&meta);
        let same_reaction = meta.dedup.and_then(|_| all.values().find(is_same_reaction));
        let killed =
            same_reaction.map(|same_reaction| same_reaction.job.killed.clone()).unwrap_or_default();
        let tracked = all.entry((origin, jid)).or_insert_with(|| {
            tracing::debug!("job {jid} of {} runs {}", meta.user, call.function);
            let job = Arc::new(Job { jid, call: Arc::new(call), schedule: None, meta, killed });
            TrackedJob {
                job,
                started: Default::default(),
                running: Vec::new(),
                last_active: Instant::now(),
            }
        });
        for part in parts {
            let (jobs, number) = (self.clone(), part.number);
            // A member that has got a job back asks again, and the job's key gives it the outcome.
            let may_repeat = tracked.job.meta.dedup.is_some() && !tracked.running.contains(&number);
            if !tracked.started.insert(number) && !may_repeat {
                continue;
            }
            tracked.running.push(number);
            let execution = Execution {
                jobs: self.clone(),
                ctx: ctx
                    .for_origin(CallOrigin::Job(sender.clone()))
                    .in_run(PartId(jid, number), context.as_ref()),
                job: tracked.job.clone(),
                origin,
                number,
            };
            tokio::spawn(async move {
                execution.run(part).await;
                jobs.end(origin, PartId(jid, number));
            });
        }
    }

    fn end(&self, origin: StoreId, PartId(jid, number): PartId) {
        let mut all = self.tracked();
        if let Some(tracked) = all.get_mut(&(origin, jid)) {
            tracked.running.retain(|&running| running != number);
            tracked.last_active = Instant::now();
        }
        all.retain(|_, tracked| {
            !tracked.running.is_empty() || tracked.last_active.elapsed() < JOB_RETENTION
        });
    }

    fn tracked(&self) -> MutexGuard<'_, HashMap<(StoreId, Jid), TrackedJob>> {
        self.tracked.locked()
    }
}

impl Job {
    /// Stops the running parts, and any that arrive later.
    pub(crate) fn kill(&self) {
        self.kill_with(KILLED);
    }

    /// Like [`kill`](Self::kill), with a custom failure message.
    pub(crate) fn kill_with(&self, why: &'static str) {
        self.killed.send_replace(Some(why));
    }

    async fn killed(&self) -> String {
        let mut killed = self.killed.subscribe();
        let why = killed.wait_for(Option::is_some).await.map(|why| *why);
        why.ok().flatten().unwrap_or_default().into()
    }
}
