//! The thread that runs all open jobs. It handles submissions, claims and returns in groups and
//! commits each group once. Only then does it reply, notify minions and publish events.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::WarnOnce;
use brine_transport::Responder;
use brine_wire::minion::jobs::{
    Claim, Jid, JobDispatch, PartId, ReturnAck, ReturnBatch, ReturnContent, Returns,
};
use brine_wire::peer::relay::RelayClaim;
use brine_wire::{Epoch, InstanceId, MinionId, StoreId};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::budget::cache_full_return;
use super::cancel::{CancelledJob, Ticket, job_to_kill};
use super::eviction::Eviction;
use super::jids::Jids;
use super::job::Job;
use super::job_events::{self, PendingEvent};
use super::local_runs::LocalRuns;
use super::plan::Plan;
use super::relay::copy_writes;
use super::report::{Report, is_within_limit};
use super::runner_jobs::{self, Update};
use super::schedule::Presence;
use super::store::{Store, Write, group};
use super::wakeups::Wakeups;
use crate::cluster::banks::{Copies, Pin, Receipt};
use crate::cluster::ownership::{Owner, Ownership};
use crate::events::EventLog;
use crate::metrics;
use crate::minions::keys::Epochs;
use crate::minions::sessions::Connections;

pub(super) const TICK: Duration = Duration::from_millis(100);

/// How long a new job or a return waits to be replicated to a second master before it is
/// acknowledged anyway.
pub(super) const REPLICATION_TIMEOUT: Duration = Duration::from_secs(1);

/// No more parts are added to a claim's reply once it reaches this size.
const MAX_DISPATCH_BYTES: usize = 1 << 20;

/// The maximum length kept of a minion's reason for losing a part.
const MAX_REASON_BYTES: usize = 500;

/// How many tickets to remember that were cancelled before their jobs were submitted.
const MAX_EARLY_INTERRUPTS: usize = 1000;

pub(super) enum Command {
    Submit(Jid, Box<Plan>, SubmitReply),
    /// Writes a runner's job, and then publishes its events.
    Store(Box<Update>, oneshot::Sender<Result<(), String>>),
    Claim(RelayClaim, Claimant),
    Returns(MinionIdentity, Vec<ReturnBatch>, Responder),
    Cancel(Jid, CancelReply),
    Interrupt(Ticket, CancelReply),
    ListCancellable(oneshot::Sender<Vec<Jid>>),
    /// Unpauses the jobs that were open at startup.
    Resume,
    /// Goes on with another member's job.
    Adopt(Jid, Owner, oneshot::Sender<Result<(), String>>),
    /// Whether a quorum has just told this member of every takeover.
    Quorum(bool),
}

type CancelReply = oneshot::Sender<Result<CancelledJob, String>>;

/// Receives the jid and a pin, which keeps the job's results on this master until they are read.
type SubmitReply = oneshot::Sender<Result<(Jid, Pin), String>>;

/// Where to send the reply to a claim.
pub(super) enum Claimant {
    Minion(Responder),
    Peer(Responder),
}

impl Claimant {
    fn send(self, dispatches: Result<Option<Vec<JobDispatch>>>) {
        match self {
            Self::Minion(to) => to.finish::<Claim>(dispatches.map(Option::unwrap_or_default)),
            Self::Peer(to) => to.finish::<RelayClaim>(dispatches),
        }
    }
}

/// Each dispatch with the numbers of its parts. `None` if even the first part did not fit in the
/// reply.
type ClaimedParts = Option<Vec<(JobDispatch, Vec<u32>)>>;

/// The minion that sent a request, and its key epoch.
pub(super) type MinionIdentity = (MinionId, Epoch);

/// A reply to send once the group is committed.
enum Reply {
    Dispatches(Result<ClaimedParts, String>, Claimant),
    Acknowledgement(Acknowledgement),
}

enum Acknowledgement {
    Submitted((Jid, Pin), SubmitReply),
    Stored(Responder),
    Updated(oneshot::Sender<Result<(), String>>),
    Cancelled(CancelledJob, CancelReply),
}

impl Acknowledgement {
    fn send(self, outcome: Result<(), String>) {
        match self {
            Self::Submitted(job, reply) => drop(reply.send(outcome.map(|()| job))),
            Self::Stored(responder) => {
                responder.finish::<Returns>(outcome.map(|()| ReturnAck::Stored))
            }
            Self::Updated(reply) => drop(reply.send(outcome)),
            Self::Cancelled(job, reply) => drop(reply.send(outcome.map(|()| job))),
        }
    }
}

/// Handles to the other components that the dispatcher uses.
pub(super) struct JobDeps {
    pub(super) store_id: StoreId,
    pub(super) jids: Jids,
    pub(super) connections: Connections,
    pub(super) epochs: Epochs,
    pub(super) events: EventLog,
    pub(super) runtime: Handle,
    pub(super) open_reactions: watch::Sender<super::OpenReactions>,
    pub(super) eviction: Eviction,
    pub(super) ownership: Ownership,
    /// Whether an open job can be taken over.
    pub(super) needs_quorum: watch::Sender<bool>,
}

pub(super) struct Dispatcher {
    store: Store,
    deps: JobDeps,
    retention: Option<Duration>,
    wakeups: Wakeups,
    /// The open jobs. During a group it also holds closed jobs that received a late return.
    jobs: BTreeMap<Jid, Job>,
    /// Closed jobs that stay pinned on this master because a late return may arrive, with the time
    /// each closed.
    awaiting_late_returns: BTreeMap<Jid, (Pin, Timestamp)>,
    /// Cleared after a failed write: memory is then ahead of the disk, and must be reloaded.
    is_loaded: bool,
    /// Jobs loaded from disk stay paused until [`Command::Resume`].
    is_resumed: bool,
    early_interrupts: VecDeque<Ticket>,
    /// The tickets of the latest jobs that other members have taken over.
    moved: VecDeque<(Ticket, Jid)>,
    /// The total size of the open jobs' large returns.
    open_bytes: u64,
    /// The instance and number of each minion daemon's latest claim.
    last_claims: HashMap<MinionId, (InstanceId, u64)>,
    last_tick: Instant,
    local_runs: LocalRuns,
    /// The writes of runners' jobs in this group.
    updates: Vec<Update>,
    to_notify: Vec<MinionId>,
    pending_events: Vec<PendingEvent>,
    warning: WarnOnce,
}

impl Dispatcher {
    pub(super) fn new(
        store: Store,
        deps: JobDeps,
        retention: Option<Duration>,
        wakeups: Wakeups,
        is_restored: bool,
    ) -> Result<Self> {
        let now = Instant::now();
        let (jobs, to_notify, pending_events, warning) = Default::default();
        let mut dispatcher = Self {
            store,
            deps,
            retention,
            wakeups,
            jobs,
            is_loaded: false,
            is_resumed: false,
            early_interrupts: VecDeque::new(),
            moved: VecDeque::new(),
            open_bytes: 0,
            last_claims: HashMap::new(),
            last_tick: now,
            local_runs: LocalRuns::default(),
            updates: Vec::new(),
            awaiting_late_returns: BTreeMap::new(),
            to_notify,
            pending_events,
            warning,
        };
        dispatcher.load(now, is_restored)?;
        if is_restored {
            dispatcher.commit(now)?;
        }
        Ok(dispatcher)
    }

    pub(super) fn handle(&mut self, commands: Vec<Command>) {
        let now = Instant::now();
        let mut outcome = self.load(now, false);
        self.open_bytes = self.jobs.values().map(|job| job.budget.bytes()).sum();
        let replies: Vec<_> = commands
            .into_iter()
            .filter_map(|command| self.apply(command, now, &mut outcome))
            .collect();
        let outcome = outcome.and_then(|()| self.commit(now)).map_err(|error| {
            (self.is_loaded, self.to_notify, self.pending_events) = Default::default();
            let why = format!("the master cannot store jobs: {error:#}");
            self.warning.warn(why.clone());
            why
        });
        self.send_replies(replies, outcome);
        let (jobs, connections) = (&self.jobs, &self.deps.connections);
        let has_work =
            |minion: &MinionId| jobs.values().any(|job| job.schedule.has_work_for(minion));
        self.to_notify.extend(connections.take_rerouted().into_iter().filter(has_work));
        self.to_notify.sort_unstable();
        self.to_notify.dedup();
        connections.notify_jobs(self.deps.store_id, self.to_notify.drain(..));
        let header_of = |jid| self.jobs.get(&jid).map(|job| &job.header);
        for event in self.pending_events.drain(..) {
            if let Err(error) = event.publish(header_of, &self.store, &self.deps.events) {
                tracing::warn!("cannot fire a job's event: {error:#}");
            }
        }
        for (jid, job) in self.jobs.extract_if(.., |_, job| job.has_moved) {
            tracing::info!("another master has taken over job {jid}");
            self.moved.truncate(MAX_EARLY_INTERRUPTS);
            job.ticket.into_iter().for_each(|ticket| self.moved.push_front((ticket, jid)));
        }
        for (jid, job) in self.jobs.extract_if(.., |_, job| job.schedule.is_finished()) {
            match job.schedule.has_lost() {
                true => self
                    .awaiting_late_returns
                    .insert(jid, (self.store.0.pin_for_read(&group(jid)), Timestamp::now())),
                false => self.awaiting_late_returns.remove(&jid),
            };
        }
        let needs_quorum = self.jobs.values().any(|job| job.owner(self.deps.store_id).is_some());
        self.deps.needs_quorum.send_if_modified(|it| std::mem::replace(it, needs_quorum) != *it);
        metrics::JOBS_OPEN.set(self.jobs.len() as u64);
        let open = super::OpenReactions::from_jobs(self.jobs.values());
        self.deps.open_reactions.send_if_modified(|known| std::mem::replace(known, open) != *known);
    }

    fn load(&mut self, now: Instant, is_restored: bool) -> Result<()> {
        if self.is_loaded {
            return Ok(());
        }
        let (store_id, mut jobs) = (self.deps.store_id, BTreeMap::new());
        self.updates.clear();
        let stored = self.store.read(|view| view.jobs())?;
        self.local_runs = LocalRuns::from_stored(&stored);
        for (jid, job_state) in
            stored.into_iter().filter(|(_, job_state)| job_state.origin == store_id)
        {
            self.deps.jids.advance_to(jid);
            if job_state.is_running_runner
                && !job_state.is_stored_run
                && !self.deps.jids.is_of_this_process(jid)
            {
                self.updates.push(runner_jobs::interrupted(jid, job_state, &self.store));
            } else if job_state.is_open {
                jobs.extend(
                    Job::load(jid, store_id, &self.store, (now, is_restored))?.map(|it| (jid, it)),
                );
            } else if job_state.awaits_late_return {
                self.awaiting_late_returns
                    .insert(jid, (self.store.0.pin_for_read(&group(jid)), job_state.updated_at));
            }
        }
        for (jid, job) in &mut jobs {
            job.schedule.set_paused(!self.is_resumed);
            job.ticket = self.jobs.get(jid).and_then(|before| before.ticket);
        }
        self.jobs = jobs;
        self.is_loaded = true;
        Ok(())
    }

    fn apply(&mut self, command: Command, now: Instant, outcome: &mut Result<()>) -> Option<Reply> {
        let acknowledgement = match command {
            Command::Submit(jid, plan, reply) => {
                if plan.ticket.is_some_and(|ticket| self.early_interrupts.contains(&ticket)) {
                    let _ = reply.send(Err("the job was cancelled before it started".into()));
                    return None;
                }
                Acknowledgement::Submitted(self.submit(jid, *plan, now), reply)
            }
            Command::Store(update, reply) => {
                self.updates.push(*update);
                Acknowledgement::Updated(reply)
            }
            Command::Claim(claim, claimant) => {
                return Some(Reply::Dispatches(self.claim(&claim, now), claimant));
            }
            Command::Returns(sender, batches, responder) => {
                if let Err(error) = batches
                    .into_iter()
                    .try_for_each(|batch| self.handle_returns(&sender, batch, now))
                {
                    *outcome = Err(error);
                }
                Acknowledgement::Stored(responder)
            }
            Command::Cancel(jid, reply) => Acknowledgement::Cancelled(self.cancel(jid), reply),
            Command::Interrupt(ticket, reply) => {
                Acknowledgement::Cancelled(self.interrupt(ticket), reply)
            }
            Command::ListCancellable(reply) => {
                let jobs = self.jobs.values().filter(|job| !job.schedule.is_stopped());
                let _ = reply.send(jobs.map(|job| job.jid).collect());
                return None;
            }
            Command::Resume => {
                self.is_resumed = true;
                self.jobs.values_mut().for_each(|job| job.schedule.set_paused(false));
                return None;
            }
            Command::Adopt(jid, owner, reply) => {
                match Job::adopt((jid, owner), &self.store, now, &mut self.pending_events) {
                    Ok(job) => self.jobs.extend(job.map(|job| (jid, job))),
                    Err(error) => *outcome = Err(error),
                }
                Acknowledgement::Updated(reply)
            }
            Command::Quorum(has_quorum) => {
                self.handle_quorum(has_quorum, now);
                return None;
            }
        };
        Some(Reply::Acknowledgement(acknowledgement))
    }

    /// Timeouts of a job that has a term to confirm apply only here. A member that is cut off would
    /// otherwise give up on the minions that it can no longer reach.
    fn handle_quorum(&mut self, has_quorum: bool, now: Instant) {
        for job in self.jobs.values_mut() {
            let Some(owner) = job.owner(self.deps.store_id) else { continue };
            job.has_moved = self.deps.ownership.is_superseded(job.jid, owner);
            if job.has_moved {
                job.schedule.hold();
            } else if has_quorum {
                job.confirm(now);
                job.schedule.handle_tick(now, |minion, epoch| self.deps.presence(minion, epoch));
            } else {
                job.handle_no_quorum(now);
            }
        }
    }

    fn submit(&mut self, jid: Jid, plan: Plan, now: Instant) -> (Jid, Pin) {
        if let Some(killed) = job_to_kill(&plan.header.call) {
            self.cancel(killed);
        }
        metrics::JOBS.inc();
        self.pending_events.push(job_events::new_job(jid, &plan));
        let mut job = Job::from_plan(jid, plan, &self.store, now);
        job.schedule.handle_tick(now, |minion, epoch| self.deps.presence(minion, epoch));
        self.jobs.insert(job.jid, job);
        (jid, self.store.0.pin_for_read(&group(jid)))
    }

    fn cancel(&mut self, jid: Jid) -> CancelledJob {
        self.jobs.get_mut(&jid).map(|job| (jid, job.cancel()))
    }

    fn interrupt(&mut self, ticket: Ticket) -> CancelledJob {
        if let Some(job) = self.jobs.values().find(|job| job.ticket == Some(ticket)) {
            return self.cancel(job.jid);
        }
        if let Some((_, jid)) = self.moved.iter().find(|(moved, _)| *moved == ticket) {
            return Some((*jid, 0));
        }
        self.early_interrupts.truncate(MAX_EARLY_INTERRUPTS);
        self.early_interrupts.push_front(ticket);
        None
    }

    /// Handles a claim. It implies which parts the minion does not hold, so an out-of-order claim
    /// is rejected.
    fn claim(&mut self, claim: &RelayClaim, now: Instant) -> Result<ClaimedParts, String> {
        let RelayClaim { minion, epoch, instance, claim: Claim { number, holding, .. }, max_bytes } =
            claim;
        if self.deps.connections.instance(minion) != Some(*instance) {
            return Err("this is not the daemon that runs the minion's jobs".into());
        }
        let last = self.last_claims.entry(minion.clone()).or_insert((*instance, *number));
        if last.0 == *instance && last.1 > *number {
            return Err("a later claim has superseded this one".into());
        }
        *last = (*instance, *number);

        let (mut dispatches, mut bytes, mut is_truncated) = (Vec::new(), 0, false);
        for Job { jid, header, schedule, dispatch_bytes, part_bytes, .. } in self.jobs.values_mut()
        {
            let holding: HashSet<_> =
                holding.iter().filter(|part| part.0 == *jid).map(|part| part.1).collect();
            let mut overhead = *dispatch_bytes;
            let fits = |number: u32| {
                is_truncated |= bytes >= MAX_DISPATCH_BYTES;
                bytes += std::mem::take(&mut overhead) + part_bytes[number as usize] as usize;
                is_truncated |= max_bytes.is_some_and(|room| bytes > room as usize);
                !is_truncated
            };
            let numbers = schedule.handle_claim((minion, *epoch, *instance), &holding, fits, now);
            if !numbers.is_empty() {
                let ((call, context), meta) = (header.dispatched(), header.dispatched_meta());
                let valid_ms = header.options.timeout.as_millis() as u64;
                dispatches.push((
                    JobDispatch { jid: *jid, call, meta, valid_ms, parts: Vec::new(), context },
                    numbers,
                ));
            }
        }
        if is_truncated && dispatches.is_empty() {
            return Ok(None);
        }
        self.to_notify.extend(is_truncated.then(|| minion.clone()));
        Ok(Some(dispatches))
    }

    /// Records a batch of returns. Ignores anything not expected from this minion, such as a
    /// duplicate or another minion's part.
    fn handle_returns(
        &mut self,
        (minion, epoch): &MinionIdentity,
        ReturnBatch { part, content }: ReturnBatch,
        now: Instant,
    ) -> Result<()> {
        let PartId(jid, number) = part;
        let limit = self.deps.eviction.limit();
        if let ReturnContent::LocalRun(mut run) = content {
            if let Some(key) = self.local_runs.admit(minion, jid, &run) {
                if run.json.len() as u64 > limit / 2 {
                    (run.retcode, run.json) = cache_full_return(limit);
                }
                let (job, sender) =
                    ((self.deps.jids.next(), self.deps.store_id, key), (minion, *epoch));
                self.pending_events.push(self.local_runs.record(job, sender, *run, &self.store));
            }
            return Ok(());
        }
        let job = match self.jobs.entry(jid) {
            Entry::Occupied(job) => job.into_mut(),
            Entry::Vacant(closed) => {
                match Job::load(jid, self.deps.store_id, &self.store, (now, false))? {
                    Some(job) if !job.header.is_runner() => closed.insert(job),
                    Some(_) => return Ok(()),
                    None => {
                        let job = self.store.read(|view| view.job(jid))?;
                        // Another member has taken the job over, and may no longer reach the minion.
                        if job.is_some_and(|(_, job_state)| job_state.tenure.is_some()) {
                            let batch = ReturnBatch { part, content };
                            let writes = copy_writes(batch, (minion, *epoch), &self.store)?;
                            self.updates.push(Update { writes, ..Update::default() });
                        }
                        return Ok(());
                    }
                }
            }
        };
        let expects = |job: &Job, index| job.schedule.expects(minion, *epoch, number, index);
        let other_jobs = self.open_bytes.saturating_sub(job.budget.bytes());
        match content {
            _ if !expects(job, None) => {}
            ReturnContent::Returns(mut returns) => {
                returns.retain_mut(|target_return| {
                    let is_new = expects(job, Some(target_return.index))
                        && is_within_limit(target_return.pieces, &target_return.json);
                    if is_new {
                        job.fit_return((minion, number), target_return, (limit, other_jobs));
                        [&metrics::RETURNS, &metrics::RETURNS_FAILED]
                            [usize::from(target_return.retcode != 0)]
                        .inc();
                        job.handle_return(number, target_return, now);
                    }
                    is_new
                });
                if !returns.is_empty() {
                    self.pending_events.push(job_events::returns(part, &returns));
                    Report::of_returns(number, returns).for_each(|report| job.report(report));
                }
            }
            ReturnContent::Piece { index, number: piece, json } => {
                if is_within_limit(piece, &json) && expects(job, Some(index)) {
                    job.handle_piece((minion, number, index), (piece, json), (limit, other_jobs));
                }
            }
            ReturnContent::LocalRun(_) => {}
            ReturnContent::Unsupported => job.handle_unsupported(number, now),
            ReturnContent::Lost(why) => job.schedule.mark_lost(
                number,
                now,
                &why[..why.floor_char_boundary(MAX_REASON_BYTES)],
            ),
        }
        self.open_bytes = other_jobs + job.budget.bytes();
        Ok(())
    }

    fn commit(&mut self, now: Instant) -> Result<Option<Receipt>> {
        let is_tick = now >= self.last_tick + TICK;
        if is_tick {
            self.last_tick = now;
            let (time, retention) = (Timestamp::now(), self.retention.unwrap_or(Duration::MAX));
            self.awaiting_late_returns.retain(|_, (_, closed)| time.since(*closed) < retention);
        }
        let (mut writes, mut pins) = self.local_runs.take_unsaved();
        for update in self.updates.drain(..) {
            writes.extend(update.writes);
            pins.extend(update.pin);
            self.pending_events.extend(update.event);
        }
        for job in self.jobs.values_mut() {
            if is_tick && job.term_to_confirm(self.deps.store_id).is_none() {
                job.schedule.handle_tick(now, |minion, epoch| self.deps.presence(minion, epoch));
            }
            job.flush(
                (self.deps.store_id, now),
                &mut writes,
                &mut self.to_notify,
                &mut self.pending_events,
            );
        }
        if writes.is_empty() {
            return Ok(None);
        }
        let mut written = Vec::from_iter(writes.iter().filter_map(Write::job_with_news));
        written.dedup();
        let receipt = self.store.write(writes)?;
        self.warning.clear();
        written.into_iter().for_each(|jid| self.wakeups.wake(jid));
        Ok(Some(receipt))
    }

    fn send_replies(&self, replies: Vec<Reply>, outcome: Result<Option<Receipt>, String>) {
        let (stored, mut acknowledgements) =
            (outcome.as_ref().map(drop).map_err(String::clone), Vec::new());
        let mut unconfirmed = Vec::new();
        for reply in replies {
            match reply {
                Reply::Acknowledgement(acknowledgement) => acknowledgements.push(acknowledgement),
                Reply::Dispatches(claimed, claimant) => {
                    let dispatches = stored.clone().and(claimed).map_err(anyhow::Error::msg);
                    let dispatches = dispatches
                        .and_then(|claimed| claimed.map(|it| self.load_parts(it)).transpose());
                    let terms =
                        dispatches.iter().flatten().flatten().filter_map(|it: &JobDispatch| {
                            Some((
                                it.jid,
                                self.jobs.get(&it.jid)?.term_to_confirm(self.deps.store_id)?,
                            ))
                        });
                    let terms = Vec::from_iter(terms);
                    match terms.is_empty() {
                        true => claimant.send(dispatches),
                        false => unconfirmed.push((terms, dispatches, claimant)),
                    }
                }
            }
        }
        if acknowledgements.is_empty() && unconfirmed.is_empty() {
            return;
        }
        let (bank, ownership) = (self.store.0.clone(), self.deps.ownership.clone());
        self.deps.runtime.spawn(async move {
            if let Ok(Some(receipt)) = outcome {
                bank.wait_replicated(&receipt, Copies::One, REPLICATION_TIMEOUT).await;
            }
            acknowledgements.into_iter().for_each(|it| it.send(stored.clone()));
            // A successor must find every claim that was answered. A minion repeats a failed claim.
            let has_quorum = !unconfirmed.is_empty() && ownership.catch_up().await.is_ok();
            for (terms, dispatches, claimant) in unconfirmed {
                let has_moved = terms.iter().any(|&(jid, it)| ownership.is_superseded(jid, it));
                claimant.send(match has_quorum && !has_moved {
                    true => dispatches,
                    false => Err(anyhow!("another master may have taken the job over")),
                });
            }
        });
    }

    fn load_parts(&self, dispatches: Vec<(JobDispatch, Vec<u32>)>) -> Result<Vec<JobDispatch>> {
        self.store.read(|view| {
            let fill = |(dispatch, numbers): (JobDispatch, Vec<u32>)| {
                let parts = numbers
                    .into_iter()
                    .map(|number| Ok(view.part(PartId(dispatch.jid, number))?.part));
                Ok(JobDispatch { parts: parts.collect::<Result<_>>()?, ..dispatch })
            };
            dispatches.into_iter().map(fill).collect()
        })
    }
}

impl JobDeps {
    fn presence(&self, minion: &MinionId, epoch: Epoch) -> Presence {
        match self.connections.instance(minion) {
            _ if self.epochs.of(minion) != Some(epoch) => Presence::Revoked,
            Some(_) => Presence::Connected,
            None => Presence::Disconnected,
        }
    }
}
