//! Sending the queue to one master, over one session.
//!
//! Batches are sent ahead of their replies, each expecting the mark that the one before leaves.
//! Any other mark in a reply means that the guess was wrong, and the delivery starts again there.
//!
//! A member of a cluster may be lost before it has passed an event on. So the event stays queued,
//! for whichever member lacks it, until one has confirmed that all have it.

use anyhow::{Result, bail};
use brine_common::transport::Address;
use brine_wire::cluster::Destination;
use brine_wire::events::{Event, EventBatch, EventReply, Mark, Reading, StreamId};
use brine_wire::{MasterIdentity, StoreId};

use super::ledger::{Change, Claim, Ledger, Position, Progress, Route, count};
use super::segment::Run;
use super::{Audience, Edit, Host, Queue, Queued};

pub(crate) struct Delivery {
    route: Route,
    met: bool,
    cursor: Option<Cursor>,
    /// Counts the fresh starts. A reply to a batch from before the latest one causes no other.
    round: u64,
}

/// Where the master will be once it has taken all that was sent.
#[derive(Clone, Copy)]
struct Cursor {
    stream: StreamId,
    mark: Option<Mark>,
    next: u64,
    /// The master's progress in the ledger when this was set. If that passes both this and `next`,
    /// another process is ahead.
    recorded: u64,
}

/// Goes with a batch, and comes back with its reply.
pub(crate) struct Receipt {
    round: u64,
    stream: StreamId,
    end: Position,
    probe: bool,
}

/// How far a member had come when it was asked to confirm that the others have as much.
#[derive(Clone, Copy)]
pub(crate) struct Unconfirmed(Position);

impl Delivery {
    pub(crate) fn new(address: &Address, master: &MasterIdentity) -> Self {
        let route = Route { address: address.to_string(), master: master.clone() };
        Self { route, met: false, cursor: None, round: 0 }
    }

    /// Only records where the address leads, for a master that is served by another of its names.
    pub(crate) fn meet<H: Host>(&self, queue: &mut Queue<H>, now: Reading) -> Result<()> {
        queue.transact(now, |_, edit| {
            self.record_route(edit);
            Ok(())
        })
    }

    /// The next batch to send, if there is one. All that it rests on is on disk.
    pub(crate) fn poll_batch<H: Host>(
        &mut self,
        queue: &mut Queue<H>,
        now: Reading,
    ) -> Result<Option<(EventBatch, Receipt)>> {
        let (cursor, planned) = loop {
            let plan = queue.transact(now, |queue, edit| {
                // The session may be older than the news that its store is gone. Nothing is then
                // claimed for that store, until it has answered an empty batch.
                let probe = edit.ledger.is_replaced(self.store());
                if !self.met {
                    self.record_route(edit);
                }
                let cursor = self.cursor(&edit.ledger);
                Ok((cursor, self.plan(queue, edit, cursor, probe)?))
            })?;
            self.met = true;
            // Events that seem to be missing may have left the queue a moment ago.
            let Some(Plan { missing: Some(from), .. }) = plan.1 else { break plan };
            queue.journal.refresh()?;
            if queue.journal.ledger().floor.count() <= from {
                tracing::warn!("the outbox is damaged, and has lost events from number {from} on");
                break plan;
            }
        };
        let Some(Plan { batch, end, probe, .. }) = planned else { return Ok(None) };
        queue.journal.sync()?;
        self.cursor = Some(Cursor { mark: Some(end.mark), next: end.count(), ..cursor });
        Ok(Some((batch, Receipt { round: self.round, stream: cursor.stream, end, probe })))
    }

    pub(crate) fn handle_reply<H: Host>(
        &mut self,
        queue: &mut Queue<H>,
        now: Reading,
        receipt: Receipt,
        EventReply { mark }: EventReply,
    ) -> Result<()> {
        let (store, stream) = (self.store(), receipt.stream);
        let expected = mark == Some(receipt.end.mark);
        if !expected && receipt.round != self.round {
            return Ok(());
        }
        if !expected {
            self.start_over();
        }
        queue.transact(now, |queue, edit| {
            // A master that answers is there, whatever another process has found at its address.
            let replaced = edit.ledger.is_replaced(store);
            if (replaced && receipt.probe) || (!replaced && !edit.ledger.knows(&self.route)) {
                edit.push(Change::Met(self.route.clone()));
            }
            let recorded = recorded(&edit.ledger, store);
            if !expected {
                let next = mark.map_or(recorded, |mark| mark.count);
                self.cursor = Some(Cursor { stream, mark, next, recorded });
            }
            let place = match mark {
                None => Place::Unknown,
                Some(_) if expected => Place::Ours(receipt.end),
                Some(mark) => queue.locate(&edit.ledger, mark)?,
            };
            match place {
                Place::Ours(position) if position.count() > recorded => {
                    let destination = self.destination();
                    edit.push(Change::Acknowledged(Progress {
                        store,
                        destination,
                        stream,
                        position,
                    }));
                    if self.route.master.founding.is_none() {
                        self.secure(edit, position);
                    }
                }
                Place::Foreign if stream == edit.ledger.stream => {
                    edit.warnings.push(format!(
                        "master {} has events from this outbox that the outbox does not know, so \
                         this minion was restored or cloned; it starts a new stream of events",
                        self.route.address
                    ));
                    edit.push(Change::Renamed(StreamId(queue.journal.host.random())));
                }
                _ => {}
            }
            Ok(())
        })
    }

    /// What to ask the master to confirm, as of the last poll.
    pub(crate) fn unconfirmed<H: Host>(&self, queue: &Queue<H>) -> Option<Unconfirmed> {
        let ledger = queue.journal.ledger();
        let position = ledger.progress(self.store())?.position;
        (position.count() > count(ledger.secured(self.destination())))
            .then_some(Unconfirmed(position))
    }

    pub(crate) fn handle_confirmation<H: Host>(
        &self,
        queue: &mut Queue<H>,
        now: Reading,
        Unconfirmed(position): Unconfirmed,
    ) -> Result<()> {
        queue.transact(now, |_, edit| {
            self.secure(edit, position);
            Ok(())
        })
    }

    /// A batch was refused, or its reply is not going to be handled.
    pub(crate) fn start_over(&mut self) {
        self.cursor = None;
        self.round += 1;
    }

    /// Whether this master needs nothing more for `event`, as of the last poll. It is an error if
    /// the event was dropped first. An event for one master counts only once that one has it.
    pub(crate) fn has_delivered<H: Host>(&self, queue: &Queue<H>, event: Queued) -> Result<bool> {
        let (ledger, number) = (queue.journal.ledger(), event.number);
        let passed = number < ledger.done.max(recorded(ledger, self.store()))
            || number < self.taken_elsewhere(queue, ledger);
        if ledger.unheard.contains(&number) || (!passed && number < ledger.floor.count()) {
            bail!("the event was dropped from the outbox before {} had it", self.route.address);
        }
        Ok(passed && !(event.one_master && ledger.is_in_doubt(number)))
    }

    fn record_route(&self, edit: &mut Edit) {
        if !edit.ledger.is_replaced(self.store()) && !edit.ledger.is_latest(&self.route) {
            edit.push(Change::Met(self.route.clone()));
        }
    }

    fn secure(&self, edit: &mut Edit, position: Position) {
        if position.count() > count(edit.ledger.secured(self.destination())) {
            edit.push(Change::Secured(self.destination(), position));
        }
    }

    /// The events below this need not go to this master, because another has them.
    fn taken_elsewhere<H: Host>(&self, queue: &Queue<H>, ledger: &Ledger) -> u64 {
        match queue.audience {
            Audience::All(_) => 0,
            Audience::AnyOne => count(ledger.furthest_of(|other| other != self.destination())),
        }
    }

    fn destination(&self) -> Destination {
        self.route.master.destination()
    }

    fn store(&self) -> StoreId {
        self.route.master.store
    }

    fn cursor(&self, ledger: &Ledger) -> Cursor {
        let (stream, recorded) = (ledger.stream, recorded(ledger, self.store()));
        let holds = |at: &Cursor| at.stream == stream && recorded <= at.next.max(at.recorded);
        self.cursor.filter(holds).unwrap_or_else(|| {
            let progress = ledger.progress(self.store()).filter(|known| known.stream == stream);
            let mark = progress.map(|known| known.position.mark);
            Cursor { stream, mark, next: recorded, recorded }
        })
    }

    /// How many events below `end` the master has acknowledged and no longer has, because it was
    /// restored from a backup. A cursor that is merely out of date makes a batch that is not taken.
    fn forgotten(&self, ledger: &Ledger, cursor: Cursor, end: u64) -> u64 {
        let progress = ledger.progress(self.store()).filter(|known| known.stream == cursor.stream);
        let acknowledged = count(progress.map(|known| known.position));
        acknowledged.min(end).saturating_sub(cursor.mark.map_or(0, |mark| mark.count))
    }

    fn plan<H: Host>(
        &self,
        queue: &mut Queue<H>,
        edit: &mut Edit,
        cursor: Cursor,
        probe: bool,
    ) -> Result<Option<Plan>> {
        let from = cursor.next.max(edit.ledger.floor.count());
        let Run { start, mut entries } = queue.journal.read(from)?;
        let owed_from = cursor.next.max(edit.ledger.done).min(start.count());
        let lost = start.count() - owed_from + self.forgotten(&edit.ledger, cursor, owed_from);
        if probe {
            entries.clear();
        } else if entries.is_empty() && lost == 0 {
            return Ok(None);
        }
        let (to, taken) = (self.destination(), self.taken_elsewhere(queue, &edit.ledger));
        let (mut end, mut events, mut claim) = (start, Vec::new(), None);
        for entry in entries {
            let number = end.count();
            let wanted = if !entry.one_master {
                number >= taken
            } else if number < edit.ledger.claimed {
                edit.ledger.claimant(number) == Some(to)
            } else {
                claim.get_or_insert(Claim { to, from: end, until: 0 }).until = number + 1;
                true
            };
            end = end.then(&entry);
            events.push(Event { id: entry.id, content: wanted.then_some(entry.content) });
        }
        if let Some(claim) = claim {
            edit.push(Change::Claimed(claim));
        }
        let Cursor { stream, mark: follows, .. } = cursor;
        let batch = EventBatch { stream, follows, start: start.mark, lost, events };
        Ok(Some(Plan { batch, end, probe, missing: (start.count() > from).then_some(from) }))
    }
}

struct Plan {
    batch: EventBatch,
    end: Position,
    probe: bool,
    /// The first event that should be in the journal and is not.
    missing: Option<u64>,
}

/// What a master's mark is to this outbox.
enum Place {
    Ours(Position),
    /// It belongs to another history.
    Foreign,
    /// It lies before all that the outbox can still send, so whose it is does not matter.
    Unknown,
}

impl<H: Host> Queue<H> {
    fn locate(&mut self, ledger: &Ledger, mark: Mark) -> Result<Place> {
        if mark.count < ledger.floor.count() {
            return Ok(Place::Unknown);
        }
        let position = self.journal.read(mark.count)?.start;
        Ok(match position.mark {
            ours if ours == mark => Place::Ours(position),
            ours if ours.count > mark.count => Place::Unknown,
            _ => Place::Foreign,
        })
    }
}

fn recorded(ledger: &Ledger, store: StoreId) -> u64 {
    ledger.progress(store).map_or(0, |progress| progress.position.count())
}
