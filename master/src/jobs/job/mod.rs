//! A job in memory: its schedule, built from a plan or loaded from the store, and its pending
//! writes.

mod transfer;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_wire::minion::jobs::{Jid, KILLED, PIECE_BYTES, PartId, TargetReturn};
use brine_wire::minion::reactions::MAX_EVENT_AGE;
use brine_wire::{MinionId, ResourceType, StoreId, codec};
use roaring::RoaringBitmap;

use self::transfer::Confirmation;
use super::budget::{Budget, cache_full_return};
use super::cancel::Ticket;
use super::job_events::PendingEvent;
use super::plan::Plan;
use super::report::{JobHeader, NoReturn, PartStatus, PlannedPart, Report};
use super::schedule::{Effects, Phase, Schedule, ScheduleOptions};
use super::store::{JobState, ReportCursor, Store, Tenure, View, Write, group};
use super::subset::Spares;
use crate::cluster::banks::{Pin, size_on_disk};

/// How long minions get to reconnect to a restarted master, in addition to the job's timeout.
const RECONNECT_GRACE: Duration = Duration::from_secs(15);

/// A job delayed for longer than this by master downtime starts no further targets, unless it was
/// queued for longer. Nobody expects yesterday's command to start now.
const MAX_DOWNTIME: Duration = Duration::from_secs(300);

const RESTORED_REASON: &str =
    "the master was restored from a backup that does not show how far it got";

pub(super) struct Job {
    pub(super) jid: Jid,
    pub(super) header: JobHeader,
    pub(super) schedule: Schedule,
    /// The size of a dispatch, excluding its parts.
    pub(super) dispatch_bytes: usize,
    /// The size that each part adds to a dispatch.
    pub(super) part_bytes: Vec<u32>,
    /// The length of the job's report log.
    report_count: u32,
    /// The parts whose targets fail, instead of being skipped, if they do not have the function.
    named: RoaringBitmap,
    /// The resource type of each part whose targets might not run the function.
    uncertain: HashMap<u32, ResourceType>,
    /// How many targets of the uncertain parts have run the function.
    confirmed: u64,
    spares: Spares,
    pub(super) ticket: Option<Ticket>,
    is_cancelled: bool,
    /// The job's state must be written even if there are no other writes.
    is_dirty: bool,
    pub(super) budget: Budget,
    /// The (part, target) of each return that had a piece dropped for lack of space.
    incomplete: HashSet<(u32, u32)>,
    unsaved: Vec<Write>,
    /// Present if another member may take the job over.
    tenure: Option<Tenure>,
    confirmation: Confirmation,
    /// When it was last written while it could go on.
    written_at: Instant,
    /// Another member has taken it over, so it is dropped once its writes are stored.
    pub(super) has_moved: bool,
    _pin: Pin,
}

impl Job {
    pub(super) fn from_plan(
        jid: Jid,
        Plan { header, parts, spares, ticket, idempotency, term, .. }: Plan,
        store: &Store,
        now: Instant,
    ) -> Self {
        let queued_until = header.options.queue.map(|queue| now + queue);
        let mut job = Self::new(
            (jid, store.0.pin_for_write(&group(jid))),
            header,
            (term.map(Tenure::of_term), queued_until),
        );
        job.unsaved.push(Write::JobHeader(jid, codec::encode(&job.header)));
        job.unsaved.extend(idempotency.into_iter().flat_map(|key| key.started(jid)));
        (job.spares, job.ticket) = (spares, ticket);
        let mut failed = false;
        for (planned, part_status) in parts {
            let phase = if part_status.is_some() { Phase::Done } else { Phase::Waiting };
            job.add(&planned, (phase, RoaringBitmap::new()), now);
            if let Some(part_status) = part_status {
                failed |= planned.named || part_status != PartStatus::Unsupported;
                job.report(Report::Status(planned.part.number, part_status));
            }
            if term > Some(0) {
                // An earlier owner may have written a claim that it could not confirm.
                job.unsaved.push(Write::Claim(PartId(jid, planned.part.number), None));
            }
            job.unsaved.push(Write::Part(jid, planned));
        }
        if failed {
            job.schedule.handle_failure();
        }
        job
    }

    /// Loads a job. Returns `None` if it belongs to another master or is no longer stored here.
    /// After a restore, unfinished parts are marked lost, because they may have run since the
    /// backup.
    pub(super) fn load(
        jid: Jid,
        store_id: StoreId,
        store: &Store,
        (now, is_restored): (Instant, bool),
    ) -> Result<Option<Self>> {
        let pin = store.0.pin_for_write(&group(jid));
        store.read(|view| {
            let job = view.job(jid)?.filter(|(_, job_state)| job_state.origin == store_id);
            job.map(|job| Self::resume((jid, pin), job, view, (now, is_restored))).transpose()
        })
    }

    fn resume(
        (jid, pin): (Jid, Pin),
        (header, job_state): (JobHeader, JobState),
        view: View<'_>,
        (now, is_restored): (Instant, bool),
    ) -> Result<Self> {
        // Treat a reaction as new, like the reactions to events that were still unread at shutdown.
        let age = match Timestamp::now().since(Timestamp(jid.0)) {
            age if header.meta.reaction().is_some() && age < MAX_EVENT_AGE => Duration::ZERO,
            age => age,
        };
        let queued_until = header.options.queue.map(|queue| now + queue.saturating_sub(age));
        let mut job = Self::new((jid, pin), header, (job_state.tenure, queued_until));

        let (mut states, mut failed) = (HashMap::<u32, (Phase, RoaringBitmap)>::new(), false);
        let mut confirmed = HashMap::<u32, u64>::new();
        let fresh = || (Phase::Waiting, RoaringBitmap::new());
        view.reports(jid, (&mut ReportCursor::default(), false), |report| {
            job.report_count += 1;
            match report {
                Report::Returns(number, returns) => {
                    failed |= returns.iter().any(|target_return| target_return.retcode != 0);
                    let confirming =
                        returns.iter().filter(|target_return| job.ran_function(target_return));
                    *confirmed.entry(number).or_default() += confirming.count() as u64;
                    states
                        .entry(number)
                        .or_insert_with(fresh)
                        .1
                        .extend(returns.iter().map(|target_return| target_return.index));
                }
                Report::Status(_, PartStatus::Missing(NoReturn::Queued)) => {}
                Report::Status(number, part_status) => {
                    let is_lost = matches!(part_status, PartStatus::Missing(NoReturn::Lost(_)));
                    failed |= is_lost;
                    states.entry(number).or_insert_with(fresh).0 =
                        if is_lost { Phase::Lost } else { Phase::Done };
                }
            }
            Ok(true)
        })?;
        let has_outcomes = !states.is_empty();
        let deadline = now + RECONNECT_GRACE + job.header.options.timeout;
        view.parts(jid, 0, |planned| {
            let (phase, returned) = states.remove(&planned.part.number).unwrap_or_else(fresh);
            let count = confirmed.get(&planned.part.number).filter(|_| planned.is_uncertain);
            job.confirmed += count.unwrap_or(&0);
            let state = match view.claim(PartId(jid, planned.part.number))? {
                _ if returned.len() == u64::from(planned.size) => {
                    (Phase::Done, RoaringBitmap::new())
                }
                Some(instance) => (Phase::Claimed(instance), returned),
                None => (phase, returned),
            };
            job.add(&planned, state, deadline);
            Ok(true)
        })?;

        job.resize_batch();
        job.budget = Budget::with_bytes(view.bytes(jid)?);
        job.is_cancelled = job_state.is_cancelled;

        let options = job.header.options;
        let downtime = Timestamp::now().since(job_state.updated_at);
        // Whether a run goes on is its own decision.
        let is_stale = job.header.run.is_none() && downtime > MAX_DOWNTIME + options.batch_wait;
        if has_outcomes && downtime < options.batch_wait {
            job.schedule.reserve_free_slots(now + (options.batch_wait - downtime));
        }
        if job.tenure.is_some() {
            job.schedule.hold();
            job.schedule.repeat_claimed();
        }
        if job.is_cancelled {
            job.schedule.stop(NoReturn::after_cancellation());
        }
        if is_restored {
            job.schedule.abandon(RESTORED_REASON, now);
        } else if failed && options.failhard {
            job.schedule.stop(NoReturn::after_failhard());
        } else if options
            .queue
            .map_or(is_stale, |queue| age >= queue && (is_stale || job.header.batch.is_none()))
        {
            job.schedule.stop(NoReturn::after_downtime());
        }
        Ok(job)
    }

    /// An estimate of the job's cost, in memory and in each dispatcher tick.
    pub(super) fn weight(&self) -> usize {
        4096 + self.dispatch_bytes + 256 * self.part_bytes.len()
    }

    /// Cancels the job, and returns the number of targets that it will no longer start on.
    pub(super) fn cancel(&mut self) -> u64 {
        let unstarted = self.schedule.unstarted();
        if !std::mem::replace(&mut self.is_cancelled, true) {
            self.is_dirty = true;
            // A member that has taken the job over meanwhile reads only this.
            self.unsaved.extend(self.tenure.map(|_| Write::Cancellation(self.jid)));
        }
        self.schedule.stop(NoReturn::after_cancellation());
        unstarted
    }

    /// Stores a leading piece of a large return if it fits. `limits` is the cache's size limit and
    /// the bytes that other open jobs use; see [`Budget::reserve`].
    pub(super) fn handle_piece(
        &mut self,
        (minion, number, index): (&MinionId, u32, u32),
        (piece, json): (u8, Vec<u8>),
        limits: (u64, u64),
    ) {
        if self.incomplete.contains(&(number, index)) {
            return;
        }
        if self.budget.reserve((minion, self.header.targets == 1), &json, limits) {
            self.unsaved.push(Write::Piece(PartId(self.jid, number), index, piece, json));
        } else {
            self.incomplete.insert((number, index));
            self.discard_pieces((minion, number, index), piece);
        }
    }

    /// Replaces the return with an error if it, or one of its earlier pieces, does not fit in the
    /// cache.
    pub(super) fn fit_return(
        &mut self,
        (minion, number): (&MinionId, u32),
        target_return: &mut TargetReturn,
        limits: (u64, u64),
    ) {
        if !self.incomplete.remove(&(number, target_return.index)) {
            if self.budget.reserve((minion, self.header.targets == 1), &target_return.json, limits)
            {
                return;
            }
            self.discard_pieces((minion, number, target_return.index), target_return.pieces);
        }
        ((target_return.retcode, target_return.json), target_return.pieces) =
            (cache_full_return(limits.0), 0);
    }

    fn discard_pieces(&mut self, (minion, number, index): (&MinionId, u32, u32), count: u8) {
        let empty = |piece| Write::Piece(PartId(self.jid, number), index, piece, Vec::new());
        self.unsaved.extend((0..count).map(empty));
        self.budget.release(minion, u64::from(count) * size_on_disk(PIECE_BYTES));
    }

    /// Records an expected return. If the job was killed on one target, it is cancelled on the
    /// others.
    pub(super) fn handle_return(
        &mut self,
        number: u32,
        target_return: &TargetReturn,
        now: Instant,
    ) {
        let text = target_return.json.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\""));
        if target_return.retcode != 0 && text == Some(KILLED.as_bytes()) && !self.is_cancelled {
            self.cancel();
        }
        self.schedule.handle_return(number, target_return.index, target_return.retcode != 0, now);
        if self.uncertain.contains_key(&number) && self.ran_function(target_return) {
            self.confirmed += 1;
            self.resize_batch();
        }
    }

    pub(super) fn handle_unsupported(&mut self, number: u32, now: Instant) {
        let unsupported = self.schedule.outstanding(number);
        self.schedule.handle_unsupported(number, now);
        if self.named.contains(number) {
            self.schedule.handle_failure();
        }
        if let Some(rtype) = self.uncertain.get(&number).cloned()
            && !self.spares.is_empty()
            && !self.schedule.is_stopped()
        {
            self.add_spares(unsupported as usize, &rtype, now);
        }
    }

    fn add_spares(&mut self, count: usize, unsupported: &ResourceType, now: Instant) {
        for mut spare in self.spares.take(count, unsupported) {
            spare.part.number = self.part_bytes.len() as u32;
            self.add(&spare, (Phase::Waiting, RoaringBitmap::new()), now);
            self.header.targets += 1;
            self.unsaved.push(Write::Part(self.jid, spare));
        }
        self.unsaved.push(Write::JobHeader(self.jid, codec::encode(&self.header)));
    }

    /// Whether the target ran the function, and so counts towards a percentage batch. False for
    /// other jobs.
    fn ran_function(&self, target_return: &TargetReturn) -> bool {
        let not_available = || format!("\"'{}' is not available", self.header.call.function);
        self.header.percent_batch.is_some()
            && (target_return.retcode == 0
                || !target_return.json.starts_with(not_available().as_bytes()))
    }

    fn resize_batch(&mut self) {
        if let Some(percent_batch) = self.header.percent_batch {
            self.schedule.set_batch(percent_batch.size(self.confirmed));
        }
    }

    pub(super) fn report(&mut self, report: Report) {
        self.unsaved.push(Write::Report(self.jid, self.report_count, report));
        self.report_count += 1;
    }

    /// Offers the parts that are ready, and appends the job's pending writes, notifications and
    /// events to the caller's lists.
    pub(super) fn flush(
        &mut self,
        (origin, now): (StoreId, Instant),
        writes: &mut Vec<Write>,
        to_notify: &mut Vec<MinionId>,
        pending_events: &mut Vec<PendingEvent>,
    ) {
        self.schedule.offer(now);
        let Effects { notify, statuses, claims } = self.schedule.take_effects();
        to_notify.extend(notify);
        for (number, part_status) in statuses {
            let part_status = self.allow_for_other_owner(part_status);
            if let (PartStatus::Missing(reason), Some(_)) =
                (&part_status, self.header.meta.reaction())
                && *reason != NoReturn::Queued
            {
                pending_events
                    .push(PendingEvent::Unfinished(PartId(self.jid, number), reason.clone()));
            }
            self.report(Report::Status(number, part_status));
        }
        self.unsaved.extend(
            claims.into_iter().map(|(number, by)| Write::Claim(PartId(self.jid, number), by)),
        );
        if std::mem::take(&mut self.is_dirty) || !self.unsaved.is_empty() {
            let before = self.tenure;
            if let Some(tenure) = &mut self.tenure {
                tenure.revision += self.unsaved.len() as u64 + 1;
            }
            if !self.schedule.is_held() {
                self.written_at = now;
            }
            let job_state = JobState {
                tenure: self.tenure,
                is_open: !self.schedule.is_finished(),
                awaits_late_return: self.schedule.has_lost(),
                is_cancelled: self.is_cancelled,
                ..JobState::closed(origin)
            };
            let unsaved = self.unsaved.drain(..).chain([Write::State(self.jid, job_state)]);
            writes.extend(unsaved.zip(1u64..).map(|(write, count)| match before {
                Some(it) => {
                    Write::Fenced(Tenure { revision: it.revision + count, ..it }, Box::new(write))
                }
                None => write,
            }));
        }
    }

    fn new(
        (jid, _pin): (Jid, Pin),
        header: JobHeader,
        (tenure, queued_until): (Option<Tenure>, Option<Instant>),
    ) -> Self {
        let (options, batch) = (header.options, header.batch);
        let schedule_options = ScheduleOptions {
            timeout: options.timeout,
            queued_until,
            batch,
            batch_wait: options.batch_wait,
            failhard: options.failhard,
            // A host that keeps no files across a reboot has lost its keys. A batch may be what
            // rebooted it.
            is_deduplicated: header.meta.reaction().is_some() && batch.is_none(),
        };
        Self {
            jid,
            dispatch_bytes: codec::encode(&(header.dispatched(), &header.meta)).len() + 100,
            header,
            schedule: Schedule::new(schedule_options),
            part_bytes: Vec::new(),
            report_count: 0,
            named: RoaringBitmap::new(),
            uncertain: HashMap::new(),
            confirmed: 0,
            spares: Spares::default(),
            ticket: None,
            is_cancelled: false,
            is_dirty: false,
            budget: Budget::default(),
            incomplete: HashSet::new(),
            unsaved: Vec::new(),
            tenure,
            confirmation: Confirmation::Confirmed,
            written_at: Instant::now(),
            has_moved: false,
            _pin,
        }
    }

    fn add(&mut self, planned: &PlannedPart, state: (Phase, RoaringBitmap), deadline: Instant) {
        self.schedule.add(&planned.scope(), planned.epoch, planned.size, state, deadline);
        self.named.extend(planned.named.then_some(planned.part.number));
        if planned.is_uncertain {
            self.uncertain.insert(planned.part.number, planned.part.rtype.clone());
        }
        let (part, hash_bytes) = (&planned.part, 40);
        let bytes = part.ids.len() + part.rtype.as_str().len() + hash_bytes * part.chunks.len();
        self.part_bytes.push(bytes as u32 + 110);
    }
}
