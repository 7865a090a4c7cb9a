//! The outbox as a state machine. It is given the time and a [`Host`], and returns what to send.
//!
//! Each operation is a transaction: read what other processes have done, decide on an [`Edit`],
//! and append it to the [`journal`]. If another process came first, it is decided again.

mod bounds;
mod delivery;
mod journal;
mod keys;
mod ledger;
mod segment;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
pub(crate) use bounds::Bounds;
use bounds::Full;
use brine_common::transport::Address;
use brine_wire::events::{AgeClock, Content, EventId, EventKey, KEY_LIFETIME, Reading};
pub(crate) use delivery::{Delivery, Receipt, Unconfirmed};
use journal::Journal;
use keys::KeyUse;
use ledger::{Change, Ledger, Position};
use segment::Entry;
use serde::{Deserialize, Serialize};

/// The least that an event takes in the journal beside its content.
const ENTRY_BYTES: usize = 48;

/// What the queue needs from outside: a folder that other processes use too, and randomness.
pub(crate) trait Host {
    type File: SharedFile;

    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Option<Self::File>>;
    /// Makes a file, whole and durably, unless it exists.
    fn create(&self, name: &str, bytes: &[u8]) -> Result<()>;
    /// Succeeds if there is no such file. Those who have it open can go on using it.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the folder's names durable.
    fn sync(&self) -> io::Result<()>;
    fn random<const N: usize>(&self) -> [u8; N];
}

pub(crate) trait SharedFile {
    /// As much of the range as the file has.
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>>;
    /// Adds the bytes at the end, in one piece. After a failure, the first of them may be there.
    fn append(&self, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// Who must have an event before it leaves the queue.
#[derive(Debug, Clone)]
pub(crate) enum Audience {
    /// Every master that these addresses lead to. Here and below, a cluster has an event when each
    /// of its members has.
    All(Vec<Address>),
    /// Any one master. The next is sent only what no other has acknowledged.
    AnyOne,
}

/// An event whose content has been checked.
pub(crate) struct Draft {
    pub(crate) content: Content,
    pub(crate) one_master: bool,
}

/// An event that is on disk. For a key that was used before, it is the earlier event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Queued {
    pub(crate) number: u64,
    one_master: bool,
}

/// What waits for one master.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Backlog {
    pub(crate) events: u64,
    pub(crate) bytes: u64,
    pub(crate) oldest: Option<Duration>,
}

/// What has become of an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Fate {
    /// Some master has it.
    pub(crate) heard: bool,
    /// It expired before any master had it.
    pub(crate) dropped: bool,
    /// Where it waits to go, if it is for every master.
    lacking: Vec<Address>,
}

impl Fate {
    pub(crate) fn is_owed_to(&self, address: &Address) -> bool {
        !self.dropped && (!self.heard || self.lacking.contains(address))
    }
}

pub(crate) struct Queue<H: Host> {
    journal: Journal<H>,
    bounds: Bounds,
    audience: Audience,
    /// No event in the queue is older than this, by the ledger's clock.
    none_before: u64,
}

/// Changes that are not yet committed, and the ledger as they would leave it.
struct Edit {
    ledger: Ledger,
    clock: AgeClock,
    changes: Vec<Change>,
    entries: Vec<Entry>,
    /// Logged if the changes are committed.
    warnings: Vec<String>,
}

impl Edit {
    fn push(&mut self, change: Change) {
        self.ledger.apply(&change);
        self.changes.push(change);
    }
}

impl<H: Host> Queue<H> {
    pub(crate) fn open(host: H, bounds: Bounds, audience: Audience, now: Reading) -> Result<Self> {
        let journal = Journal::open(host, bounds.segment_bytes, now)?;
        Ok(Self { journal, bounds, audience, none_before: 0 })
    }

    /// Adds events in order, and returns once they are on disk.
    pub(crate) fn enqueue(
        &mut self,
        now: Reading,
        drafts: &[Draft],
    ) -> Result<Vec<Result<Queued, Full>>> {
        let mut on_file = HashMap::new();
        let outcomes = self.transact(now, |queue, edit| {
            let (mut head, mut keys) = (edit.ledger.head, Vec::<KeyUse>::new());
            let (mut outcomes, at) = (Vec::new(), edit.clock.elapsed());
            for Draft { content, one_master } in drafts {
                if let Some(key) = content.key
                    && let Some(earlier) = queue.earlier_use(edit, key, &keys, &mut on_file)?
                {
                    outcomes.push(Ok(earlier));
                    continue;
                }
                let bytes =
                    head.bytes.max(edit.ledger.written) + (ENTRY_BYTES + content.bytes()) as u64;
                if let Err(full) = queue.bounds.admit(&edit.ledger, bytes) {
                    outcomes.push(Err(full));
                    continue;
                }
                let event = Queued { number: head.count(), one_master: *one_master };
                let id = EventId::new(now.wall, queue.journal.host.random());
                let entry =
                    Entry { id, bytes, at, one_master: *one_master, content: content.clone() };
                head = head.then(&entry);
                keys.extend(content.key.map(|key| KeyUse { key, at, event }));
                edit.entries.push(entry);
                outcomes.push(Ok(event));
            }
            if !edit.entries.is_empty() {
                queue.make_room(edit, head.bytes)?;
                edit.push(Change::Tick(edit.clock));
                edit.push(Change::Queued { head, keys });
            }
            Ok(outcomes)
        })?;
        self.journal.sync()?;
        Ok(outcomes)
    }

    pub(crate) fn backlog(&mut self, now: Reading, address: &Address) -> Result<Backlog> {
        self.transact(now, |queue, edit| {
            let Ledger { floor, head, .. } = edit.ledger;
            let reached = match queue.audience {
                Audience::All(_) => edit.ledger.reached(&address.to_string()),
                Audience::AnyOne => None,
            };
            let from = reached.filter(|at| at.count() > floor.count()).unwrap_or(floor);
            let waiting = queue.journal.read(from.count())?.entries;
            Ok(Backlog {
                events: head.count() - from.count(),
                bytes: head.bytes - from.bytes,
                oldest: waiting.first().map(|entry| edit.clock.since(entry.at)),
            })
        })
    }

    /// Each event below this number has reached some master or was dropped, as of the last read.
    pub(crate) fn heard(&self) -> u64 {
        self.journal.ledger().heard().count()
    }

    pub(crate) fn fate(&mut self, Queued { number, one_master }: Queued) -> Result<Fate> {
        self.journal.refresh()?;
        let ledger = self.journal.ledger();
        let passed =
            |at: Option<Position>| number < ledger.floor.count().max(at.map_or(0, Position::count));
        let dropped = ledger.unheard.contains(&number);
        let in_doubt = one_master && ledger.is_in_doubt(number);
        let mut lacking = match &self.audience {
            Audience::All(addresses) if !one_master => addresses.clone(),
            _ => Vec::new(),
        };
        lacking.retain(|address| !passed(ledger.reached(&address.to_string())));
        Ok(Fate { heard: passed(ledger.furthest()) && !dropped && !in_doubt, dropped, lacking })
    }

    /// `decide` may run several times. Its changes are not synced.
    fn transact<T>(
        &mut self,
        now: Reading,
        mut decide: impl FnMut(&mut Self, &mut Edit) -> Result<T>,
    ) -> Result<T> {
        loop {
            self.journal.refresh()?;
            let ledger = self.journal.ledger().clone();
            let (changes, entries, warnings) = Default::default();
            let mut edit = Edit { clock: ledger.clock.at(now), ledger, changes, entries, warnings };
            if !edit.ledger.clock.is_of_run(now) {
                edit.push(Change::Tick(edit.clock));
            }
            self.expire(&mut edit)?;
            let outcome = decide(self, &mut edit)?;
            if let Some(settled) = edit.ledger.settled(&self.audience)
                && settled.count() > edit.ledger.done
            {
                edit.push(Change::Done(settled));
            }
            if edit.changes.is_empty() {
                return Ok(outcome);
            }
            if self.journal.commit(edit.changes, &edit.entries)? {
                edit.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                if let Err(error) = self.journal.sweep() {
                    tracing::warn!("cannot remove the outbox's old files: {error:#}");
                }
                return Ok(outcome);
            }
        }
    }

    /// The event that one with this key would repeat. One that no master ever got does not count.
    /// `on_file` keeps slow look-ups, so that a transaction that lost a race is quick the next time.
    fn earlier_use(
        &self,
        edit: &Edit,
        key: EventKey,
        pending: &[KeyUse],
        on_file: &mut HashMap<(u64, EventKey), Option<KeyUse>>,
    ) -> Result<Option<Queued>> {
        let pending = pending.iter().find(|used| used.key == key).copied();
        let mut used = pending.or_else(|| self.journal.recent_use(key));
        if used.is_none() {
            let place = (self.journal.segment(), key);
            used = match on_file.get(&place) {
                Some(known) => *known,
                None => keys::look_up(&self.journal.host, key, edit.clock)?,
            };
            on_file.insert(place, used);
        }
        let used = used.filter(|used| edit.clock.since(used.at) < KEY_LIFETIME);
        Ok(used.map(|used| used.event).filter(|event| !edit.ledger.unheard.contains(&event.number)))
    }
}
