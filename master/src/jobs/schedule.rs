//! One job as a state machine: when each part is offered, and how it ends.
//!
//! ```text
//! waiting → offered → claimed → returned
//!    └─────────┴─ not run     └─ lost, until a late return arrives
//! ```
//!
//! The parts of one scope form a *lane*, and go out in order, a few at a time.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use brine_wire::{Epoch, InstanceId, MinionId, Scope};
use roaring::RoaringBitmap;

use super::report::{NoReturn, PartStatus};

/// The maximum number of parts in flight per lane. Batched jobs have smaller parts, so they allow
/// more.
const MAX_IN_FLIGHT: usize = 8;
const MAX_BATCH_IN_FLIGHT: usize = 32;

/// A tick visits every open lane, so a job skips one tick for every this many open lanes.
const LANES_PER_TICK: usize = 2000;
const MAX_TICKS_SKIPPED: usize = 9;

#[derive(Debug, Clone)]
pub(super) struct ScheduleOptions {
    /// How long a minion has to claim an offer, or to reconnect after losing its connection.
    pub(super) timeout: Duration,
    /// Until when the job is queued for disconnected minions.
    pub(super) queued_until: Option<Instant>,
    /// The maximum number of targets in flight.
    pub(super) batch: Option<u64>,
    pub(super) batch_wait: Duration,
    pub(super) failhard: bool,
    /// Minions deduplicate the job by its key, so a part can safely be dispatched again.
    pub(super) is_deduplicated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Presence {
    Connected,
    Disconnected,
    /// The minion key that the job was planned for is no longer accepted.
    Revoked,
}

/// What the caller must do after an input.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Effects {
    pub(super) notify: Vec<MinionId>,
    /// To persist: the new status of each part's targets that have not returned.
    pub(super) statuses: Vec<(u32, PartStatus)>,
    /// To persist: the minion instance that now holds each part, if any.
    pub(super) claims: Vec<(u32, Option<InstanceId>)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Waiting,
    Offered { until: Instant },
    Claimed(InstanceId),
    Lost,
    Done,
}

struct PartState {
    lane: usize,
    size: u32,
    phase: Phase,
    returned: RoaringBitmap,
    /// It may have been dispatched by another member, so its minion's claims do not show whether it
    /// has run.
    may_have_run: bool,
}

struct Lane {
    minion: MinionId,
    epoch: Epoch,
    waiting: VecDeque<u32>,
    /// The parts that are offered or claimed.
    in_flight: Vec<u32>,
    /// When to stop waiting for a disconnected minion.
    deadline: Option<Instant>,
    /// The waiting parts have been reported as [`NoReturn::Queued`].
    is_queued: bool,
}

pub(super) struct Schedule {
    options: ScheduleOptions,
    parts: Vec<PartState>,
    lanes: Vec<Lane>,
    lanes_of: HashMap<MinionId, Vec<(Scope, usize)>>,
    /// The lanes that have an unfinished part.
    open: BTreeSet<usize>,
    /// The lanes that may have something to offer.
    ready: BTreeSet<usize>,
    /// Batch slots in use: the targets in flight, plus finished ones whose `batch_wait` has not
    /// elapsed.
    slots_used: u64,
    /// How many parts are lost.
    lost: u32,
    slot_releases: VecDeque<(Instant, u64)>,
    /// Set once the job may start no more parts, with the reason.
    stopped: Option<NoReturn>,
    is_paused: bool,
    /// It is not known that this member still owns the job.
    is_held: bool,
    ticks_to_skip: usize,
    effects: Effects,
}

impl Schedule {
    pub(super) fn new(options: ScheduleOptions) -> Self {
        let (parts, lanes, lanes_of, open, ready, slot_releases, effects) = Default::default();
        Self {
            options,
            parts,
            lanes,
            lanes_of,
            open,
            ready,
            slots_used: 0,
            lost: 0,
            slot_releases,
            stopped: None,
            is_paused: false,
            is_held: false,
            ticks_to_skip: 0,
            effects,
        }
    }

    /// Adds the next part, either new or loaded from the store. If its minion is still disconnected
    /// at `deadline`, the job stops waiting for it.
    pub(super) fn add(
        &mut self,
        scope: &Scope,
        epoch: Epoch,
        size: u32,
        state: (Phase, RoaringBitmap),
        deadline: Instant,
    ) {
        let known = self.lanes_of.entry(scope.minion.clone()).or_default();
        let lane =
            known.iter().find(|(of, _)| of == scope).map(|&(_, lane)| lane).unwrap_or_else(|| {
                let (minion, waiting) = (scope.minion.clone(), VecDeque::new());
                self.lanes.push(Lane {
                    minion,
                    epoch,
                    waiting,
                    in_flight: Vec::new(),
                    deadline: Some(deadline),
                    is_queued: false,
                });
                known.push((scope.clone(), self.lanes.len() - 1));
                self.lanes.len() - 1
            });
        let (number, (phase, returned)) = (self.parts.len() as u32, state);
        self.parts.push(PartState { lane, size, phase, returned, may_have_run: false });
        self.lost += u32::from(phase == Phase::Lost);
        match phase {
            Phase::Lost | Phase::Done => return,
            Phase::Waiting => self.lanes[lane].waiting.push_back(number),
            Phase::Offered { .. } | Phase::Claimed(_) => {
                self.lanes[lane].in_flight.push(number);
                self.slots_used += u64::from(size);
            }
        }
        self.open.insert(lane);
        self.ready.insert(lane);
    }

    pub(super) fn is_finished(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn has_lost(&self) -> bool {
        self.lost > 0
    }

    /// Whether the minion has an unfinished part.
    pub(super) fn has_work_for(&self, minion: &MinionId) -> bool {
        self.lanes_of.get(minion).into_iter().flatten().any(|(_, lane)| self.open.contains(lane))
    }

    pub(super) fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    /// Lets claimed parts finish, and starts no others.
    pub(super) fn stop(&mut self, why: NoReturn) {
        let why = self.stopped.get_or_insert(why).clone();
        for lane in self.open.clone() {
            self.drop_unclaimed(lane, &PartStatus::Missing(why.clone()));
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.is_some()
    }

    /// Marks every unfinished part as lost. Late returns are still accepted.
    pub(super) fn abandon(&mut self, why: &str, now: Instant) {
        for lane in self.open.clone() {
            self.withdraw_offers(lane);
            let Lane { in_flight, waiting, .. } = &mut self.lanes[lane];
            for number in Vec::from_iter(waiting.drain(..).chain(in_flight.iter().copied())) {
                self.effects
                    .statuses
                    .push((number, PartStatus::Missing(NoReturn::Lost(why.into()))));
                self.finish_part(number, Phase::Lost, now);
            }
        }
    }

    /// A paused schedule offers nothing.
    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    /// Dispatches nothing until it is [released](Self::release).
    pub(super) fn hold(&mut self) {
        if !std::mem::replace(&mut self.is_held, true) {
            self.open.clone().into_iter().for_each(|lane| self.withdraw_offers(lane));
        }
    }

    pub(super) fn is_held(&self) -> bool {
        self.is_held
    }

    /// Ends a hold. Minions get their whole timeout from `start`, and are asked about their parts.
    pub(super) fn release(&mut self, start: Instant) {
        if !std::mem::take(&mut self.is_held) {
            return;
        }
        for &lane in &self.open {
            let lane = &mut self.lanes[lane];
            lane.deadline = lane.deadline.max(Some(start + self.options.timeout));
            self.effects.notify.extend((!lane.in_flight.is_empty()).then(|| lane.minion.clone()));
        }
        self.ticks_to_skip = 0;
    }

    /// Dispatches each claimed part again to the process that claimed it, unless that holds it for
    /// this member. The job's key makes the minion answer with the outcome of the first dispatch.
    pub(super) fn repeat_claimed(&mut self) {
        for part in &mut self.parts {
            part.may_have_run = matches!(part.phase, Phase::Claimed(_));
        }
    }

    /// Fills no slot of the batch that is free now before `until`.
    pub(super) fn reserve_free_slots(&mut self, until: Instant) {
        let free = self.options.batch.unwrap_or(0).saturating_sub(self.slots_used);
        self.slots_used += free;
        self.slot_releases.push_back((until, free));
    }

    pub(super) fn set_batch(&mut self, size: u64) {
        self.options.batch = Some(size);
    }

    /// The number of targets that are waiting or offered.
    pub(super) fn unstarted(&self) -> u64 {
        let is_unstarted =
            |it: &&PartState| matches!(it.phase, Phase::Waiting | Phase::Offered { .. });
        self.parts.iter().filter(is_unstarted).map(|part| u64::from(part.size)).sum()
    }

    pub(super) fn outstanding(&self, number: u32) -> u64 {
        let part = &self.parts[number as usize];
        u64::from(part.size) - part.returned.len()
    }

    /// Checks which minions are connected, and applies timeouts. The first tick starts the job and
    /// is never skipped.
    pub(super) fn handle_tick(
        &mut self,
        now: Instant,
        presence: impl Fn(&MinionId, Epoch) -> Presence,
    ) {
        if self.ticks_to_skip > 0 {
            self.ticks_to_skip -= 1;
            return;
        }
        self.ticks_to_skip = (self.open.len() / LANES_PER_TICK).min(MAX_TICKS_SKIPPED);
        for lane in self.open.clone() {
            let Lane { minion, epoch, .. } = &self.lanes[lane];
            match presence(minion, *epoch) {
                Presence::Connected => self.handle_connected(lane, now),
                Presence::Disconnected => self.handle_disconnected(lane, now),
                Presence::Revoked => {
                    self.drop_unclaimed(
                        lane,
                        &PartStatus::Missing(NoReturn::Expired("its key was deleted".into())),
                    );
                    self.mark_claimed_lost(lane, now, "its key was deleted");
                }
            }
        }
    }

    /// Offers as many parts as the limits allow. Call this after any other input.
    pub(super) fn offer(&mut self, now: Instant) {
        while let Some((_, size)) = self.slot_releases.pop_front_if(|(free, _)| *free <= now) {
            self.slots_used -= size;
        }
        if self.is_paused || self.is_held {
            return;
        }
        let max_in_flight =
            if self.options.batch.is_some() { MAX_BATCH_IN_FLIGHT } else { MAX_IN_FLIGHT };
        while let Some(&lane_index) = self.ready.first() {
            let lane = &mut self.lanes[lane_index];
            let next = lane
                .waiting
                .front()
                .filter(|_| lane.deadline.is_none() && lane.in_flight.len() < max_in_flight);
            let Some(&number) = next else {
                self.ready.pop_first();
                continue;
            };
            let part = &mut self.parts[number as usize];
            // A part can be larger than a batch that grew less than planned. It then runs alone.
            let is_full =
                |batch| self.slots_used > 0 && self.slots_used + u64::from(part.size) > batch;
            if self.options.batch.is_some_and(is_full) {
                return;
            }
            self.slots_used += u64::from(part.size);
            part.phase = Phase::Offered {
                until: (now + self.options.timeout).max(self.options.queued_until.unwrap_or(now)),
            };
            lane.in_flight.extend(lane.waiting.pop_front());
            if self.effects.notify.last() != Some(&lane.minion) {
                self.effects.notify.push(lane.minion.clone());
            }
        }
    }

    /// Handles a minion's request for work. `holding` lists the parts that it still has. Returns
    /// the parts granted, each of which `fits` has accepted.
    pub(super) fn handle_claim(
        &mut self,
        (minion, epoch, instance): (&MinionId, Epoch, InstanceId),
        holding: &HashSet<u32>,
        mut fits: impl FnMut(u32) -> bool,
        now: Instant,
    ) -> Vec<u32> {
        let lanes = self.lanes_of.get(minion).into_iter().flatten().map(|&(_, lane)| lane);
        let lanes: Vec<_> = lanes
            .filter(|&lane| self.lanes[lane].epoch == epoch && self.open.contains(&lane))
            .collect();
        let mut repeated = Vec::new();
        for &lane in &lanes {
            for number in self.lanes[lane].in_flight.clone() {
                let PartState { phase, returned, may_have_run, .. } = &self.parts[number as usize];
                match *phase {
                    Phase::Claimed(_) if holding.contains(&number) => {}
                    Phase::Claimed(claimant) if claimant == instance && *may_have_run => {
                        repeated.extend((!self.is_held).then_some(number))
                    }
                    // The process that claimed the part never received it, so it has not run.
                    Phase::Claimed(claimant) if claimant == instance && returned.is_empty() => {
                        self.requeue(number)
                    }
                    Phase::Claimed(_) if self.options.is_deduplicated && returned.is_empty() => {
                        self.requeue(number)
                    }
                    Phase::Claimed(_) => {
                        self.mark_lost(number, now, "the minion was restarted while it ran")
                    }
                    _ => {}
                }
            }
            self.handle_connected(lane, now);
        }
        self.offer(now);
        let mut claimed = Vec::new();
        for &number in lanes.iter().flat_map(|&lane| &self.lanes[lane].in_flight) {
            let part = &mut self.parts[number as usize];
            let is_due = matches!(part.phase, Phase::Offered { .. }) || repeated.contains(&number);
            if is_due && fits(number) {
                part.phase = Phase::Claimed(instance);
                self.effects.claims.push((number, Some(instance)));
                claimed.push(number);
            }
        }
        if !claimed.is_empty() {
            self.effects.notify.retain(|notified| notified != minion);
        }
        claimed
    }

    /// Whether the part was dispatched to this minion and, if `index` is given, that target has not
    /// returned yet.
    pub(super) fn expects(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        number: u32,
        index: Option<u32>,
    ) -> bool {
        self.awaits(number, index) && {
            let lane = &self.lanes[self.parts[number as usize].lane];
            lane.minion == *minion && lane.epoch == epoch
        }
    }

    /// Like [`expects`](Self::expects), whichever minion the part is for.
    pub(super) fn awaits(&self, number: u32, index: Option<u32>) -> bool {
        self.parts.get(number as usize).is_some_and(|part| {
            matches!(part.phase, Phase::Claimed(_) | Phase::Lost)
                && index.is_none_or(|index| index < part.size && !part.returned.contains(index))
        })
    }

    /// Records a return that is [expected](Self::expects).
    pub(super) fn handle_return(&mut self, number: u32, index: u32, failed: bool, now: Instant) {
        let part = &mut self.parts[number as usize];
        part.returned.insert(index);
        if part.returned.len() == u64::from(part.size) {
            part.returned = RoaringBitmap::new();
            self.finish_part(number, Phase::Done, now);
        }
        if failed {
            self.handle_failure();
        }
    }

    pub(super) fn handle_unsupported(&mut self, number: u32, now: Instant) {
        self.effects.statuses.push((number, PartStatus::Unsupported));
        self.finish_part(number, Phase::Done, now);
    }

    pub(super) fn mark_lost(&mut self, number: u32, now: Instant, why: &str) {
        if let Phase::Claimed(_) = self.parts[number as usize].phase {
            self.effects.statuses.push((number, PartStatus::Missing(NoReturn::Lost(why.into()))));
            self.finish_part(number, Phase::Lost, now);
            self.handle_failure();
        }
    }

    fn handle_connected(&mut self, lane_index: usize, now: Instant) {
        let is_late = self.lanes[lane_index].is_queued
            && self.options.queued_until.is_some_and(|until| until <= now);
        let overdue = |&number: &u32| matches!(self.parts[number as usize].phase, Phase::Offered { until } if until <= now);
        let why = match &self.stopped {
            Some(why) => Some(why.clone()),
            None if is_late => {
                Some(NoReturn::Expired("the minion did not come back in time".into()))
            }
            None if self.lanes[lane_index].in_flight.iter().any(overdue) => {
                Some(NoReturn::Expired("the minion did not take the job in time".into()))
            }
            None => None,
        };
        if let Some(why) = why {
            self.drop_unclaimed(lane_index, &PartStatus::Missing(why));
        }
        (self.lanes[lane_index].deadline, self.lanes[lane_index].is_queued) = (None, false);
        self.ready.insert(lane_index);
    }

    fn handle_disconnected(&mut self, lane_index: usize, now: Instant) {
        self.withdraw_offers(lane_index);
        if now < *self.lanes[lane_index].deadline.get_or_insert(now + self.options.timeout) {
            return;
        }
        self.mark_claimed_lost(
            lane_index,
            now,
            "the link to the minion broke while it ran; it may yet return",
        );
        match self.options.queued_until {
            None => self.drop_unclaimed(lane_index, &PartStatus::Missing(NoReturn::NotConnected)),
            Some(until) if until <= now => {
                self.drop_unclaimed(
                    lane_index,
                    &PartStatus::Missing(NoReturn::Expired(
                        "the minion did not come back in time".into(),
                    )),
                );
            }
            Some(_) if std::mem::replace(&mut self.lanes[lane_index].is_queued, true) => {}
            Some(_) => self.effects.statuses.extend(
                self.lanes[lane_index]
                    .waiting
                    .iter()
                    .map(|&number| (number, PartStatus::Missing(NoReturn::Queued))),
            ),
        }
    }

    /// Stops the job if it was run with `failhard`.
    pub(super) fn handle_failure(&mut self) {
        if self.options.failhard && self.stopped.is_none() {
            self.stop(NoReturn::after_failhard());
        }
    }

    fn mark_claimed_lost(&mut self, lane: usize, now: Instant, why: &str) {
        self.lanes[lane]
            .in_flight
            .clone()
            .into_iter()
            .for_each(|number| self.mark_lost(number, now, why));
    }

    fn drop_unclaimed(&mut self, lane_index: usize, part_status: &PartStatus) {
        self.withdraw_offers(lane_index);
        for number in self.lanes[lane_index].waiting.drain(..) {
            self.parts[number as usize].phase = Phase::Done;
            self.effects.statuses.push((number, part_status.clone()));
        }
        self.update_lane(lane_index);
    }

    fn withdraw_offers(&mut self, lane: usize) {
        for number in self.lanes[lane].in_flight.clone().into_iter().rev() {
            if let Phase::Offered { .. } = self.parts[number as usize].phase {
                self.requeue(number);
            }
        }
    }

    fn requeue(&mut self, number: u32) {
        self.slots_used -= self.set_phase(number, Phase::Waiting);
        self.lanes[self.parts[number as usize].lane].waiting.push_front(number);
    }

    fn finish_part(&mut self, number: u32, phase: Phase, now: Instant) {
        let freed = self.set_phase(number, phase);
        self.slot_releases.push_back((now + self.options.batch_wait, freed));
        self.update_lane(self.parts[number as usize].lane);
    }

    /// Moves a part to a phase that is not in flight, and returns the number of batch slots freed.
    fn set_phase(&mut self, number: u32, phase: Phase) -> u64 {
        let part = &mut self.parts[number as usize];
        self.lost =
            self.lost + u32::from(phase == Phase::Lost) - u32::from(part.phase == Phase::Lost);
        match std::mem::replace(&mut part.phase, phase) {
            Phase::Claimed(_) => self.effects.claims.push((number, None)),
            Phase::Offered { .. } => {}
            _ => return 0,
        }
        self.lanes[part.lane].in_flight.retain(|&out| out != number);
        part.size.into()
    }

    fn update_lane(&mut self, lane_index: usize) {
        if !self.lanes[lane_index].waiting.is_empty() {
            self.ready.insert(lane_index);
        } else if self.lanes[lane_index].in_flight.is_empty() {
            self.open.remove(&lane_index);
        }
    }
}
