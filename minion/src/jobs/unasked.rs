//! The runs that no master asked for: those of the schedule, and `startup_states`.
//!
//! Their returns wait in a queue of their own, so that they crowd out no job's. It has a line for
//! each master that the minion has known, and a cluster counts as one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use brine_common::clock::Timestamp;
use brine_common::locked::Locked;
use brine_common::service::{Complaint, blocking};
use brine_common::stored::Format;
use brine_common::transport::{Address, Backoff, Sender};
use brine_wire::jobs::{About, Content, Jid, Parcel, PartId, Returns, UnaskedRun};
use brine_wire::value::{Map, Value, text};
use brine_wire::{Call, MasterIdentity, StoreId, ToMaster};
use tokio::task::JoinSet;

use super::Job;
use super::returns::{Expired, ReturnQueue};
use crate::config::Config;
use crate::functions::{self, Host, Origin, Return};
use crate::secrets;
use crate::service::Minion;

const FORMAT: Format = Format::SCHEDULE_MASTERS;

/// The line that whichever master is connected takes: under failover, and before any is known.
const ANY: StoreId = StoreId([0; _]);

/// A run travels as one message, which these two must fit.
pub(crate) const ASSIGNMENT_BYTES: usize = 512 << 10;
const RETURN_BYTES: usize = 6 << 20;

/// What to run, and what becomes of it.
#[derive(Debug, Clone)]
pub(crate) struct Assignment {
    pub(crate) call: Call,
    pub(crate) name: Option<String>,
    pub(crate) metadata: Option<Map>,
    /// The most runs of this name at a time.
    pub(crate) maxrunning: usize,
    pub(crate) is_listed: bool,
    pub(crate) is_returned: bool,
}

#[derive(Clone)]
pub(crate) struct Unasked {
    returns: ReturnQueue,
    state: Arc<Mutex<State>>,
    /// Where `lines` is kept. It is held while that is written.
    file: Arc<tokio::sync::Mutex<PathBuf>>,
}

#[derive(Default)]
struct State {
    /// Each with whether it is listed.
    running: Vec<(Arc<Job>, bool)>,
    last_jid: u64,
    /// The line of the master that each address last led to.
    lines: BTreeMap<String, StoreId>,
    /// A line is sent by one session at a time.
    turns: HashMap<StoreId, Arc<tokio::sync::Mutex<()>>>,
    complaint: Complaint,
}

impl Unasked {
    pub(super) fn open(config: &Config) -> Result<Self> {
        let dir = config.paths.data.join("schedule");
        let returns =
            ReturnQueue::open(dir.join("returns"), config.returns.clone(), Expired::Forgotten)?;
        let file = dir.join("masters");
        let lines = FORMAT.load(&file).unwrap_or_else(|error| {
            tracing::warn!(
                "scheduled returns go only to masters that connect from now on: {error:#}"
            );
            None
        });
        let state = State { lines: lines.unwrap_or_default(), ..State::default() };
        Ok(Self { returns, state: Arc::new(state.into()), file: Arc::new(file.into()) })
    }

    /// Starts a run, unless `maxrunning` of its name are under way or the service is stopping.
    pub(crate) fn start(&self, assignment: &Assignment, minion: &Minion) -> bool {
        let mut state = self.state();
        let namesakes = state.running.iter().filter(|(job, _)| job.schedule == assignment.name);
        if namesakes.count() >= assignment.maxrunning || minion.jobs.gate.borrow().is_shut {
            return false;
        }
        state.last_jid = Timestamp::now().0.max(state.last_jid + 1);
        let job = Arc::new(Job {
            jid: Jid(state.last_jid),
            schedule: assignment.name.clone(),
            call: assignment.call.clone().into(),
            about: About {
                tgt: minion.config.id.to_string(),
                tgt_type: "glob".into(),
                user: "root".into(),
                once: None,
            },
            killed: Default::default(),
        });
        state.running.push((job.clone(), assignment.is_listed));
        tokio::spawn(self.clone().run(job, assignment.clone(), minion.clone()));
        true
    }

    /// Sends returns by this session until the result is dropped.
    pub(crate) fn attach(
        &self,
        address: &Address,
        master: &MasterIdentity,
        sender: &Sender<ToMaster>,
    ) -> JoinSet<()> {
        let line = master.founding.map_or(master.store, |cluster| StoreId(cluster.0));
        if self.state().lines.insert(address.to_string(), line) != Some(line) {
            tokio::spawn(self.clone().save_lines());
        }
        JoinSet::from_iter(
            [ANY, line].map(|line| self.clone().deliver(line, master.store, sender.clone())),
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

    async fn run(self, job: Arc<Job>, assignment: Assignment, minion: Minion) {
        let host = Host::service(minion.clone(), Origin::Schedule);
        let outcome = tokio::select! {
            why = job.killed() => Return::failure(why),
            outcome = functions::run(assignment.call.clone(), host.in_job(job.jid)) => outcome,
        };
        if assignment.is_returned {
            self.queue(job.jid, record(assignment, outcome), &minion.config).await;
        } else if outcome.retcode != 0 {
            tracing::warn!("the scheduled run {} failed with retcode {}", job.jid, outcome.retcode);
        }
        self.state().running.retain(|(running, _)| running.jid != job.jid);
    }

    async fn queue(&self, jid: Jid, run: UnaskedRun, config: &Config) {
        let known = |address: &Address| self.state().lines.get(&address.to_string()).copied();
        let mut lines = BTreeSet::from_iter(config.masters.addresses.iter().filter_map(known));
        if lines.is_empty() || config.masters.one_at_a_time() {
            lines = [ANY].into();
        }
        let mut refusal = None;
        for line in lines {
            if let Some(why) = self.returns.refusal(line, run.json.len()) {
                refusal = Some(why);
                continue;
            }
            let parcel =
                Parcel { part: PartId(jid, 0), content: Content::Unasked(run.clone().into()) };
            self.returns.push(line, None, parcel).await;
        }
        match refusal {
            Some(why) => self
                .state()
                .complaint
                .warn(format!("a master will not hear of a scheduled run: {why}")),
            None => self.state().complaint.clear(),
        }
    }

    async fn deliver(self, line: StoreId, asker: StoreId, sender: Sender<ToMaster>) {
        let turn = self.state().turns.entry(line).or_default().clone();
        let (mut backoff, mut complaint) = (Backoff::default(), Complaint::default());
        loop {
            self.returns.wait_for(line, None).await;
            let sending = turn.lock().await;
            let (numbers, parcels) = self.returns.next(line, None).await;
            if parcels.is_empty() {
                continue;
            }
            match sender.call(Returns { asker, parcels, only_copy: false }).await {
                Ok(_) => {
                    self.returns.remove(line, &numbers);
                    backoff = Backoff::default();
                }
                Err(why) => {
                    drop(sending);
                    complaint.warn(format!("scheduled returns are sent again: {why}"));
                    tokio::time::sleep(backoff.next_wait()).await;
                }
            }
        }
    }

    async fn save_lines(self) {
        let file = self.file.lock().await;
        let (path, lines) = (file.clone(), self.state().lines.clone());
        if let Err(error) = blocking(move || FORMAT.save(&path, &lines)).await {
            tracing::warn!("cannot note which masters get scheduled returns: {error:#}");
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }
}

fn record(assignment: Assignment, outcome: Return) -> UnaskedRun {
    // A schedule can come from the pillar.
    let Assignment { mut call, mut name, mut metadata, .. } = assignment;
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
    UnaskedRun { call, schedule: name, metadata, retcode, json: json.into_bytes() }
}
