//! The state machine that sends the queue to one master over one session.
//!
//! Batches are pipelined, and each assumes the stream offset at which the previous one ends. If a
//! reply has any other offset, delivery restarts from there.
//!
//! A cluster member may be lost before it has replicated an event. So the event stays queued, for
//! any member that is missing it, until one member confirms that all have it.

use anyhow::{Result, bail};
use brine_transport::Address;
use brine_wire::minion::events::{
    ClockReading, Event, EventBatch, EventReply, StreamId, StreamOffset,
};
use brine_wire::{Destination, MasterIdentity, StoreId};

use super::segment::EventRun;
use super::state::{Change, Claim, OutboxState, Position, Progress, Route, count};
use super::{Queue, QueueIo, QueuedEvent, Recipients, Transaction};

pub struct Delivery {
    route: Route,
    route_recorded: bool,
    cursor: Option<Cursor>,
    /// Incremented on each reset. A reply to a batch from an earlier round does not cause another
    /// reset.
    round: u64,
}

/// The master's expected position once it has applied every batch sent so far.
#[derive(Clone, Copy)]
struct Cursor {
    stream: StreamId,
    offset: Option<StreamOffset>,
    next: u64,
    /// The master's recorded progress when this cursor was set. If the recorded progress passes
    /// both this and `next`, another process has delivered further.
    recorded: u64,
}

/// Kept by the caller for each batch sent, and passed back with the batch's reply.
pub struct BatchToken {
    round: u64,
    stream: StreamId,
    end: Position,
    probe: bool,
}

/// A position that one member has acknowledged, but has not yet confirmed as replicated to all
/// members.
#[derive(Clone, Copy)]
pub struct Unconfirmed(Position);

impl Delivery {
    pub fn new(address: &Address, master: &MasterIdentity) -> Self {
        let route = Route { address: address.to_string(), master: master.clone() };
        Self { route, route_recorded: false, cursor: None, round: 0 }
    }

    /// Records the route without sending anything, for a master that is already connected under
    /// another address.
    pub fn record_alias<H: QueueIo>(&self, queue: &mut Queue<H>, now: ClockReading) -> Result<()> {
        queue.transact(now, |_, txn| {
            self.record_route(txn);
            Ok(())
        })
    }

    /// Returns the next batch to send, if any. The state that it depends on is synced to disk
    /// first.
    pub fn poll_batch<H: QueueIo>(
        &mut self,
        queue: &mut Queue<H>,
        now: ClockReading,
    ) -> Result<Option<(EventBatch, BatchToken)>> {
        let (cursor, planned) = loop {
            let plan = queue.transact(now, |queue, txn| {
                // This session's store may have been recorded as replaced since the session began.
                // If so, claim nothing for it until it has answered an empty probe batch.
                let probe = txn.state.is_replaced(self.store());
                if !self.route_recorded {
                    self.record_route(txn);
                }
                let cursor = self.cursor(&txn.state);
                Ok((cursor, self.plan_batch(queue, txn, cursor, probe)?))
            })?;
            self.route_recorded = true;
            // Events that appear to be missing may just have been removed by another process, so
            // refresh and check.
            let Some(PlannedBatch { missing: Some(from), .. }) = plan.1 else { break plan };
            queue.journal.refresh()?;
            if queue.journal.state().floor.count() <= from {
                tracing::warn!("the outbox is damaged, and has lost events from number {from} on");
                break plan;
            }
        };
        let Some(PlannedBatch { batch, end, probe, .. }) = planned else { return Ok(None) };
        queue.journal.sync()?;
        self.cursor = Some(Cursor { offset: Some(end.offset), next: end.count(), ..cursor });
        Ok(Some((batch, BatchToken { round: self.round, stream: cursor.stream, end, probe })))
    }

    pub fn handle_reply<H: QueueIo>(
        &mut self,
        queue: &mut Queue<H>,
        now: ClockReading,
        token: BatchToken,
        EventReply { offset }: EventReply,
    ) -> Result<()> {
        let (store, stream) = (self.store(), token.stream);
        let expected = offset == Some(token.end.offset);
        if !expected && token.round != self.round {
            return Ok(());
        }
        if !expected {
            self.reset();
        }
        queue.transact(now, |queue, txn| {
            // A reply proves that this store exists, whatever another process found at its address.
            let replaced = txn.state.is_replaced(store);
            if (replaced && token.probe) || (!replaced && !txn.state.has_route(&self.route)) {
                txn.push(Change::RouteSeen(self.route.clone()));
            }
            let recorded = recorded(&txn.state, store);
            if !expected {
                let next = offset.map_or(recorded, |offset| offset.count);
                self.cursor = Some(Cursor { stream, offset, next, recorded });
            }
            let location = match offset {
                None => OffsetLocation::Unknown,
                Some(_) if expected => OffsetLocation::Ours(token.end),
                Some(offset) => queue.locate(&txn.state, offset)?,
            };
            match location {
                OffsetLocation::Ours(position) if position.count() > recorded => {
                    let destination = self.destination();
                    txn.push(Change::Acknowledged(Progress {
                        store,
                        destination,
                        stream,
                        position,
                    }));
                    if self.route.master.bootstrap_id.is_none() {
                        self.mark_confirmed(txn, position);
                    }
                }
                OffsetLocation::Foreign if stream == txn.state.stream => {
                    txn.warnings.push(format!(
                        "master {} has events from this outbox that the outbox does not know, so \
                         this minion was restored or cloned; it starts a new stream of events",
                        self.route.address
                    ));
                    txn.push(Change::StreamReplaced(StreamId(queue.journal.io.random())));
                }
                _ => {}
            }
            Ok(())
        })
    }

    /// The position that still needs a replication confirmation, as of the last poll.
    pub fn unconfirmed<H: QueueIo>(&self, queue: &Queue<H>) -> Option<Unconfirmed> {
        let state = queue.journal.state();
        let position = state.progress(self.store())?.position;
        (position.count() > count(state.confirmed(self.destination())))
            .then_some(Unconfirmed(position))
    }

    pub fn handle_confirmation<H: QueueIo>(
        &self,
        queue: &mut Queue<H>,
        now: ClockReading,
        Unconfirmed(position): Unconfirmed,
    ) -> Result<()> {
        queue.transact(now, |_, txn| {
            self.mark_confirmed(txn, position);
            Ok(())
        })
    }

    /// Discards the cursor. Call this when a batch was refused or its reply will not be handled.
    pub fn reset(&mut self) {
        self.cursor = None;
        self.round += 1;
    }

    /// Whether this master needs nothing more for `event`, as of the last poll. Fails if the event
    /// was dropped first. A single-master event counts only once its claimant has it.
    pub fn has_delivered<H: QueueIo>(&self, queue: &Queue<H>, event: QueuedEvent) -> Result<bool> {
        let (state, number) = (queue.journal.state(), event.number);
        let is_acknowledged = number < state.done.max(recorded(state, self.store()))
            || number < self.delivered_elsewhere(queue, state);
        if state.undelivered.contains(&number) || (!is_acknowledged && number < state.floor.count())
        {
            bail!("the event was dropped from the outbox before {} had it", self.route.address);
        }
        Ok(is_acknowledged && !(event.one_master && state.is_in_doubt(number)))
    }

    fn record_route(&self, txn: &mut Transaction) {
        if !txn.state.is_replaced(self.store()) && !txn.state.is_latest_route(&self.route) {
            txn.push(Change::RouteSeen(self.route.clone()));
        }
    }

    fn mark_confirmed(&self, txn: &mut Transaction, position: Position) {
        if position.count() > count(txn.state.confirmed(self.destination())) {
            txn.push(Change::Confirmed(self.destination(), position));
        }
    }

    /// Events below this number need not be sent to this master, because another master has them.
    fn delivered_elsewhere<H: QueueIo>(&self, queue: &Queue<H>, state: &OutboxState) -> u64 {
        match queue.recipients {
            Recipients::All(_) => 0,
            Recipients::AnyOne => {
                count(state.furthest_acknowledged_by(|other| other != self.destination()))
            }
        }
    }

    fn destination(&self) -> Destination {
        self.route.master.destination()
    }

    fn store(&self) -> StoreId {
        self.route.master.store
    }

    fn cursor(&self, state: &OutboxState) -> Cursor {
        let (stream, recorded) = (state.stream, recorded(state, self.store()));
        let is_valid = |at: &Cursor| at.stream == stream && recorded <= at.next.max(at.recorded);
        self.cursor.filter(is_valid).unwrap_or_else(|| {
            let progress = state.progress(self.store()).filter(|known| known.stream == stream);
            let offset = progress.map(|known| known.position.offset);
            Cursor { stream, offset, next: recorded, recorded }
        })
    }

    /// How many events below `end` the master acknowledged but no longer has, because it was
    /// restored from a backup. If the cursor is merely stale, the master ignores the resulting
    /// batch.
    fn lost_by_master(&self, state: &OutboxState, cursor: Cursor, end: u64) -> u64 {
        let progress = state.progress(self.store()).filter(|known| known.stream == cursor.stream);
        let acknowledged = count(progress.map(|known| known.position));
        acknowledged.min(end).saturating_sub(cursor.offset.map_or(0, |offset| offset.count))
    }

    fn plan_batch<H: QueueIo>(
        &self,
        queue: &mut Queue<H>,
        txn: &mut Transaction,
        cursor: Cursor,
        probe: bool,
    ) -> Result<Option<PlannedBatch>> {
        let from = cursor.next.max(txn.state.floor.count());
        let EventRun { start, mut entries } = queue.journal.read(from)?;
        let needed_from = cursor.next.max(txn.state.done).min(start.count());
        let lost =
            start.count() - needed_from + self.lost_by_master(&txn.state, cursor, needed_from);
        if probe {
            entries.clear();
        } else if entries.is_empty() && lost == 0 {
            return Ok(None);
        }
        let (destination, delivered_elsewhere) =
            (self.destination(), self.delivered_elsewhere(queue, &txn.state));
        let (mut end, mut events, mut claim) = (start, Vec::new(), None);
        for entry in entries {
            let number = end.count();
            let wanted = if !entry.one_master {
                number >= delivered_elsewhere
            } else if number < txn.state.claimed {
                txn.state.claimant(number) == Some(destination)
            } else {
                claim.get_or_insert(Claim { to: destination, from: end, until: 0 }).until =
                    number + 1;
                true
            };
            end = end.after(&entry);
            events.push(Event { id: entry.id, content: wanted.then_some(entry.content) });
        }
        if let Some(claim) = claim {
            txn.push(Change::Claimed(claim));
        }
        let Cursor { stream, offset: follows, .. } = cursor;
        let batch = EventBatch { stream, follows, start: start.offset, lost, events };
        Ok(Some(PlannedBatch {
            batch,
            end,
            probe,
            missing: (start.count() > from).then_some(from),
        }))
    }
}

struct PlannedBatch {
    batch: EventBatch,
    end: Position,
    probe: bool,
    /// The first event that should be in the journal but is missing.
    missing: Option<u64>,
}

/// Where a master's stream offset lies in this outbox's history.
enum OffsetLocation {
    Ours(Position),
    /// The offset belongs to a different history.
    Foreign,
    /// The offset is before every event still queued, so its history does not matter.
    Unknown,
}

impl<H: QueueIo> Queue<H> {
    fn locate(&mut self, state: &OutboxState, offset: StreamOffset) -> Result<OffsetLocation> {
        if offset.count < state.floor.count() {
            return Ok(OffsetLocation::Unknown);
        }
        let position = self.journal.read(offset.count)?.start;
        Ok(match position.offset {
            ours if ours == offset => OffsetLocation::Ours(position),
            ours if ours.count > offset.count => OffsetLocation::Unknown,
            _ => OffsetLocation::Foreign,
        })
    }
}

fn recorded(state: &OutboxState, store: StoreId) -> u64 {
    state.progress(store).map_or(0, |progress| progress.position.count())
}
