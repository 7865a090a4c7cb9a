//! Runs that the minion starts itself: the schedule, `startup_states` and `brine-call`.
//!
//! Their returns have a separate return queue, so that they cannot crowd out job returns. It has
//! one FIFO for each master that the minion has seen, and a cluster counts as one master.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_runtime::config::Paths;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_runtime::secrets;
use brine_runtime::storage::Format;
use brine_transport::{Address, Backoff, Sender};
use brine_wire::minion::jobs::{
    Jid, JobMeta, LocalRunReport, PartId, ReturnBatch, ReturnContent, Returns,
};
use brine_wire::value::{Map, Value, text};
use brine_wire::{Call, MasterIdentity, StoreId, ToMaster};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::returns::{ExpiryPolicy, ReturnQueue, ReturnSettings};
use super::{Job, JobGate};
use crate::client::{CallOrigin, Masters};
use crate::exec::{self, CallContext};

const FORMAT: Format = Format::SCHEDULE_MASTERS;

/// The queue that any connected master may drain. Used under failover, and before any master is
/// known.
const ANY_MASTER: StoreId = StoreId([0; _]);

/// A run is sent as one message, so its definition and its return must fit these limits.
pub(crate) const MAX_LOCAL_RUN_BYTES: usize = 512 << 10;
pub(super) const RETURN_BYTES: usize = 6 << 20;

/// A call to run locally, and how to report it.
#[derive(Debug, Clone)]
pub(crate) struct LocalRun {
    pub(crate) call: Call,
    pub(crate) name: Option<String>,
    pub(crate) metadata: Option<Map>,
    /// The maximum number of concurrent runs with this name.
    pub(crate) maxrunning: usize,
    pub(crate) is_listed: bool,
    pub(crate) sends_return: bool,
}

#[derive(Clone)]
pub(crate) struct LocalRuns {
    returns: ReturnQueue,
    state: Arc<Mutex<State>>,
    gate: watch::Receiver<JobGate>,
    /// The file that stores `queue_ids`. Locked while it is written.
    file: Arc<tokio::sync::Mutex<PathBuf>>,
}

#[derive(Default)]
struct State {
    /// The running jobs, each with whether it is listed.
    running: Vec<(Arc<Job>, bool)>,
    last_jid: u64,
    /// For each address, the queue of the master that it last connected to.
    queue_ids: BTreeMap<String, StoreId>,
    /// Ensures that only one session sends from a queue at a time.
    send_locks: HashMap<StoreId, Arc<tokio::sync::Mutex<()>>>,
    warn_once: WarnOnce,
}

impl State {
    fn next_jid(&mut self) -> Jid {
        self.last_jid = Timestamp::now().0.max(self.last_jid + 1);
        Jid(self.last_jid)
    }
}

impl LocalRuns {
    pub(super) fn open(
        settings: ReturnSettings,
        paths: &Paths,
        gate: watch::Receiver<JobGate>,
    ) -> Result<Self> {
        let dir = paths.data.join("schedule");
        let returns = ReturnQueue::open(dir.join("returns"), settings, ExpiryPolicy::Discard)?;
        let file = dir.join("masters");
        let queue_ids = FORMAT.load(&file).unwrap_or_else(|error| {
            tracing::warn!(
                "scheduled returns go only to masters that connect from now on: {error:#}"
            );
            None
        });
        let state = State { queue_ids: queue_ids.unwrap_or_default(), ..State::default() };
        Ok(Self { returns, gate, state: Arc::new(state.into()), file: Arc::new(file.into()) })
    }

    /// Starts a run and returns true, unless `maxrunning` runs of its name are in progress or the
    /// daemon is stopping.
    pub(crate) fn start(&self, local_run: &LocalRun, ctx: &CallContext) -> bool {
        let mut state = self.state();
        let same_name = state.running.iter().filter(|(job, _)| job.schedule == local_run.name);
        if same_name.count() >= local_run.maxrunning || self.gate.borrow().is_paused {
            return false;
        }
        let job = Arc::new(Job {
            jid: state.next_jid(),
            schedule: local_run.name.clone(),
            call: local_run.call.clone().into(),
            meta: JobMeta {
                tgt: ctx.settings.id.to_string(),
                tgt_type: "glob".into(),
                user: "root".into(),
                dedup: None,
            },
            killed: Default::default(),
        });
        state.running.push((job.clone(), local_run.is_listed));
        tokio::spawn(self.clone().run(
            job,
            local_run.clone(),
            ctx.for_origin(CallOrigin::Schedule),
        ));
        true
    }

    /// Queues the report of a run that has ended in another process.
    pub(super) async fn add(&self, run: LocalRunReport, masters: &Masters) {
        let jid = self.state().next_jid();
        self.queue(jid, run, masters).await;
    }

    /// Delivers returns over this session until the result is dropped.
    pub(crate) fn attach(
        &self,
        address: &Address,
        master: &MasterIdentity,
        sender: &Sender<ToMaster>,
    ) -> JoinSet<()> {
        let queue_id = master.bootstrap_id.map_or(master.store, |cluster| StoreId(cluster.0));
        if self.state().queue_ids.insert(address.to_string(), queue_id) != Some(queue_id) {
            tokio::spawn(self.clone().save_queue_ids());
        }
        JoinSet::from_iter(
            [ANY_MASTER, queue_id]
                .map(|queue_id| self.clone().deliver(queue_id, master.store, sender.clone())),
        )
    }

    pub(super) fn running(&self, only_listed: bool) -> Vec<Arc<Job>> {
        let state = self.state();
        state
            .running
            .iter()
            .filter(|(_, is_listed)| *is_listed || !only_listed)
            .map(|(job, _)| job.clone())
            .collect()
    }

    pub(super) async fn save_returns(&self) {
        self.returns.save(Duration::ZERO).await;
    }

    async fn run(self, job: Arc<Job>, local_run: LocalRun, ctx: CallContext) {
        let masters = ctx.settings.masters.clone();
        let outcome = tokio::select! {
            why = job.killed() => Return::failure(why),
            outcome = exec::run(local_run.call.clone(), ctx.in_job(job.jid, &job.meta)) => outcome,
        };
        if local_run.sends_return {
            self.queue(job.jid, build_report(local_run, outcome), &masters).await;
        } else if outcome.retcode != 0 {
            tracing::warn!("the scheduled run {} failed with retcode {}", job.jid, outcome.retcode);
        }
        self.state().running.retain(|(running, _)| running.jid != job.jid);
    }

    async fn queue(&self, jid: Jid, run: LocalRunReport, masters: &Masters) {
        let known = |address: &Address| self.state().queue_ids.get(&address.to_string()).copied();
        let mut queue_ids = BTreeSet::from_iter(masters.addresses.iter().filter_map(known));
        if queue_ids.is_empty() || masters.uses_failover() {
            queue_ids = [ANY_MASTER].into();
        }
        let mut rejection = None;
        for queue_id in queue_ids {
            if let Some(why) = self.returns.rejection_reason(queue_id, run.json.len()) {
                rejection = Some(why);
                continue;
            }
            let batch = ReturnBatch {
                part: PartId(jid, 0),
                content: ReturnContent::LocalRun(run.clone().into()),
            };
            self.returns.push(queue_id, None, batch).await;
        }
        match rejection {
            Some(why) => self
                .state()
                .warn_once
                .warn(format!("a master will not get the return of a scheduled run: {why}")),
            None => self.state().warn_once.clear(),
        }
    }

    async fn deliver(self, queue_id: StoreId, origin: StoreId, sender: Sender<ToMaster>) {
        let send_lock = self.state().send_locks.entry(queue_id).or_default().clone();
        let (mut backoff, mut warn_once) = (Backoff::default(), WarnOnce::default());
        loop {
            self.returns.wait_for(queue_id, None).await;
            let sending = send_lock.lock().await;
            let (numbers, batches) = self.returns.next_batches(queue_id, None).await;
            if batches.is_empty() {
                continue;
            }
            match sender.call(Returns { origin, batches, only_copy: false }).await {
                Ok(_) => {
                    self.returns.remove(queue_id, &numbers);
                    backoff = Backoff::default();
                }
                Err(why) => {
                    drop(sending);
                    warn_once.warn(format!("will resend scheduled returns: {why}"));
                    tokio::time::sleep(backoff.next_wait()).await;
                }
            }
        }
    }

    async fn save_queue_ids(self) {
        let file = self.file.lock().await;
        let (path, queue_ids) = (file.clone(), self.state().queue_ids.clone());
        if let Err(error) = blocking(move || FORMAT.save(&path, &queue_ids)).await {
            tracing::warn!("cannot record which masters get scheduled returns: {error:#}");
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }
}

fn build_report(local_run: LocalRun, outcome: Return) -> LocalRunReport {
    // The schedule can come from the pillar, so it may contain secrets.
    let LocalRun { mut call, mut name, mut metadata, .. } = local_run;
    secrets::mask_call(&mut call);
    name.iter_mut().for_each(secrets::mask_text);
    metadata.iter_mut().flatten().for_each(|(_, value)| _ = secrets::mask(value));
    let (mut retcode, mut json) = (outcome.retcode, text::encode(&outcome.value));
    if json.len() > RETURN_BYTES {
        let why = format!(
            "ERROR: the function ran, but its return has {} bytes, and the limit for a scheduled run is 6 MiB",
            json.len()
        );
        (retcode, json) = (1, Value::from(why).to_string());
    }
    LocalRunReport { call, schedule: name, metadata, retcode, json: json.into_bytes() }
}
