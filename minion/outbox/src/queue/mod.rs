//! The outbox as a state machine. It takes the time and a [`QueueIo`], and returns what to send.
//!
//! Each operation is an optimistic transaction: read what other processes have appended, build a
//! [`Transaction`], and append it to the [`journal`]. If another process appended first, it is
//! retried.

mod bounds;
mod delivery;
mod journal;
mod keys;
mod segment;
mod state;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
pub use bounds::Bounds;
use brine_transport::Address;
use brine_wire::minion::events::{
    AgeClock, ClockReading, EventContent, EventId, EventKey, KEY_LIFETIME,
};

use bounds::Full;
pub use delivery::{BatchToken, Delivery, Unconfirmed};
use serde::{Deserialize, Serialize};

use journal::Journal;
use keys::KeyUse;
use segment::StoredEvent;
use state::{Change, OutboxState, Position};

/// The minimum journal space that an event takes in addition to its content.
const ENTRY_OVERHEAD_BYTES: usize = 48;

/// The queue's I/O: a directory shared with other processes, and a source of randomness.
pub trait QueueIo {
    type File: SharedFile;

    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Option<Self::File>>;
    /// Creates a file atomically and durably, unless it already exists.
    fn create(&self, name: &str, bytes: &[u8]) -> Result<()>;
    /// Removes a file, and succeeds if it does not exist. Open handles stay usable.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Syncs the directory.
    fn sync(&self) -> io::Result<()>;
    fn random<const N: usize>(&self) -> [u8; N];
}

pub trait SharedFile {
    /// Reads a range, truncated at the end of the file.
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>>;
    /// Appends the bytes contiguously. After a failure, a prefix of them may have been written.
    fn append(&self, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// Which masters must receive an event before it leaves the queue.
#[derive(Debug, Clone)]
pub enum Recipients {
    /// Every master at these addresses. For both variants, a cluster has an event once all its
    /// members do.
    All(Vec<Address>),
    /// Any one master. Each is sent only the events that no other has acknowledged.
    AnyOne,
}

/// An event that has been validated but not yet queued.
pub struct CheckedEvent {
    pub content: EventContent,
    pub one_master: bool,
}

/// Identifies an event on disk. For a repeated key, it identifies the earlier event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuedEvent {
    pub number: u64,
    one_master: bool,
}

/// The events still queued for one master.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backlog {
    pub events: u64,
    pub bytes: u64,
    pub oldest: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeliveryStatus {
    /// At least one master has the event.
    pub delivered: bool,
    /// The event expired before any master received it.
    pub dropped: bool,
    /// The addresses that still need the event, if it is for every master.
    pending_addresses: Vec<Address>,
}

impl DeliveryStatus {
    pub fn is_pending_for(&self, address: &Address) -> bool {
        !self.dropped && (!self.delivered || self.pending_addresses.contains(address))
    }
}

pub struct Queue<H: QueueIo> {
    journal: Journal<H>,
    bounds: Bounds,
    recipients: Recipients,
    /// No queued event is older than this time, by the outbox's clock.
    oldest_bound: u64,
}

/// Uncommitted changes, and the state with those changes applied.
struct Transaction {
    state: OutboxState,
    clock: AgeClock,
    changes: Vec<Change>,
    entries: Vec<StoredEvent>,
    /// Logged if the changes are committed.
    warnings: Vec<String>,
}

impl Transaction {
    fn push(&mut self, change: Change) {
        self.state.apply(&change);
        self.changes.push(change);
    }
}

impl<H: QueueIo> Queue<H> {
    pub fn open(io: H, bounds: Bounds, recipients: Recipients, now: ClockReading) -> Result<Self> {
        let journal = Journal::open(io, bounds.segment_bytes, now)?;
        Ok(Self { journal, bounds, recipients, oldest_bound: 0 })
    }

    /// Adds events in order, and returns once they are on disk.
    pub fn enqueue(
        &mut self,
        now: ClockReading,
        events: &[CheckedEvent],
    ) -> Result<Vec<Result<QueuedEvent, Full>>> {
        let mut key_cache = HashMap::new();
        let outcomes = self.transact(now, |queue, txn| {
            let (mut head, mut keys) = (txn.state.head, Vec::<KeyUse>::new());
            let (mut outcomes, at) = (Vec::new(), txn.clock.elapsed());
            for CheckedEvent { content, one_master } in events {
                if let Some(key) = content.key
                    && let Some(earlier) = queue.earlier_use(txn, key, &keys, &mut key_cache)?
                {
                    outcomes.push(Ok(earlier));
                    continue;
                }
                let bytes = head.bytes.max(txn.state.written)
                    + (ENTRY_OVERHEAD_BYTES + content.bytes()) as u64;
                if let Err(full) = queue.bounds.check_capacity(&txn.state, bytes) {
                    outcomes.push(Err(full));
                    continue;
                }
                let event = QueuedEvent { number: head.count(), one_master: *one_master };
                let id = EventId::new(now.wall, queue.journal.io.random());
                let entry = StoredEvent {
                    id,
                    bytes,
                    at,
                    one_master: *one_master,
                    content: content.clone(),
                };
                head = head.after(&entry);
                keys.extend(content.key.map(|key| KeyUse { key, at, event }));
                txn.entries.push(entry);
                outcomes.push(Ok(event));
            }
            if !txn.entries.is_empty() {
                queue.make_room(txn, head.bytes)?;
                txn.push(Change::Tick(txn.clock));
                txn.push(Change::Queued { head, keys });
            }
            Ok(outcomes)
        })?;
        self.journal.sync()?;
        Ok(outcomes)
    }

    pub fn backlog(&mut self, now: ClockReading, address: &Address) -> Result<Backlog> {
        self.transact(now, |queue, txn| {
            let OutboxState { floor, head, .. } = txn.state;
            let confirmed = match queue.recipients {
                Recipients::All(_) => txn.state.confirmed_at(&address.to_string()),
                Recipients::AnyOne => None,
            };
            let from = confirmed.filter(|at| at.count() > floor.count()).unwrap_or(floor);
            let waiting = queue.journal.read(from.count())?.entries;
            Ok(Backlog {
                events: head.count() - from.count(),
                bytes: head.bytes - from.bytes,
                oldest: waiting.first().map(|entry| txn.clock.since(entry.at)),
            })
        })
    }

    /// Every event below this number has reached a master or was dropped, as of the last read.
    pub fn delivered(&self) -> u64 {
        self.journal.state().delivered().count()
    }

    pub fn delivery_status(
        &mut self,
        QueuedEvent { number, one_master }: QueuedEvent,
    ) -> Result<DeliveryStatus> {
        self.journal.refresh()?;
        let state = self.journal.state();
        let is_below =
            |at: Option<Position>| number < state.floor.count().max(at.map_or(0, Position::count));
        let dropped = state.undelivered.contains(&number);
        let in_doubt = one_master && state.is_in_doubt(number);
        let mut pending_addresses = match &self.recipients {
            Recipients::All(addresses) if !one_master => addresses.clone(),
            _ => Vec::new(),
        };
        pending_addresses.retain(|address| !is_below(state.confirmed_at(&address.to_string())));
        Ok(DeliveryStatus {
            delivered: is_below(state.furthest_acknowledged()) && !dropped && !in_doubt,
            dropped,
            pending_addresses,
        })
    }

    /// Runs a transaction, retrying `operation` on conflict. The changes are not synced.
    fn transact<T>(
        &mut self,
        now: ClockReading,
        mut operation: impl FnMut(&mut Self, &mut Transaction) -> Result<T>,
    ) -> Result<T> {
        loop {
            self.journal.refresh()?;
            let state = self.journal.state().clone();
            let (changes, entries, warnings) = Default::default();
            let mut txn = Transaction {
                clock: state.clock.advanced_to(now),
                state,
                changes,
                entries,
                warnings,
            };
            if !txn.state.clock.is_same_run(now) {
                txn.push(Change::Tick(txn.clock));
            }
            self.expire(&mut txn)?;
            let outcome = operation(self, &mut txn)?;
            if let Some(delivered) = txn.state.fully_delivered(&self.recipients)
                && delivered.count() > txn.state.done
            {
                txn.push(Change::Done(delivered));
            }
            if txn.changes.is_empty() {
                return Ok(outcome);
            }
            if self.journal.commit(txn.changes, &txn.entries)? {
                txn.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                if let Err(error) = self.journal.remove_obsolete() {
                    tracing::warn!("cannot remove the outbox's old files: {error:#}");
                }
                return Ok(outcome);
            }
        }
    }

    /// Returns the earlier event with this key, ignoring one that expired undelivered. `key_cache`
    /// holds the results of slow key file lookups, so that a retried transaction is fast.
    fn earlier_use(
        &self,
        txn: &Transaction,
        key: EventKey,
        pending: &[KeyUse],
        key_cache: &mut HashMap<(u64, EventKey), Option<KeyUse>>,
    ) -> Result<Option<QueuedEvent>> {
        let pending = pending.iter().find(|used| used.key == key).copied();
        let mut used = pending.or_else(|| self.journal.recent_use(key));
        if used.is_none() {
            let cache_key = (self.journal.segment_index(), key);
            used = match key_cache.get(&cache_key) {
                Some(known) => *known,
                None => keys::find(&self.journal.io, key, txn.clock)?,
            };
            key_cache.insert(cache_key, used);
        }
        let used = used.filter(|used| txn.clock.since(used.at) < KEY_LIFETIME);
        Ok(used
            .map(|used| used.event)
            .filter(|event| !txn.state.undelivered.contains(&event.number)))
    }
}
