//! Keeping the queue within its size and age. Nothing is dropped without a warning here, and a
//! declared gap to each master that missed it.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

use super::ledger::{Change, Ledger, Position};
use super::segment::Entry;
use super::{Edit, Host, Queue};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Bounds {
    pub(crate) bytes: u64,
    pub(crate) age: Duration,
    /// A file of the journal is sealed once it has this much.
    pub(crate) segment_bytes: u64,
}

/// There is no room for an event, even without all that some master already has.
#[derive(Debug, thiserror::Error)]
#[error(
    "the event does not fit in the outbox, whose {limit} bytes hold {waiting} events that no \
     master has yet; bring a master back, or raise event_outbox_max_bytes"
)]
pub(crate) struct Full {
    limit: u64,
    waiting: u64,
}

impl Bounds {
    /// Whether the head may move to `bytes`.
    pub(super) fn admit(self, ledger: &Ledger, bytes: u64) -> Result<(), Full> {
        let heard = ledger.heard();
        let waiting = ledger.head.count() - heard.count();
        let start = if waiting == 0 { ledger.written } else { heard.bytes };
        if bytes - start > self.bytes { Err(Full { limit: self.bytes, waiting }) } else { Ok(()) }
    }
}

/// Both ways of dropping go a little further than they must, so that they are seldom needed.
impl<H: Host> Queue<H> {
    pub(super) fn expire(&mut self, edit: &mut Edit) -> Result<()> {
        let (clock, age) = (edit.clock, self.bounds.age);
        let grace = (age / 16).min(Duration::from_secs(60));
        let overdue = |at| clock.since(at) > age.saturating_add(grace);
        let queued = edit.ledger.floor.count()..edit.ledger.head.count();
        if queued.is_empty() || !overdue(self.none_before) {
            return Ok(());
        }
        let Some(oldest) = self.journal.read(queued.start)?.entries.first().map(|entry| entry.at)
        else {
            return Ok(());
        };
        self.none_before = oldest;
        if !overdue(oldest) {
            return Ok(());
        }
        let floor = self.seek(queued.clone(), |entry| clock.since(entry.at) <= age)?;
        edit.warnings.push(format!(
            "{} events left the outbox after {} s (event_outbox_max_age) before every master had \
             them; {} of them reached no master",
            floor.count() - queued.start,
            age.as_secs(),
            floor.count().saturating_sub(edit.ledger.heard().count()),
        ));
        edit.push(Change::Tick(clock));
        edit.push(Change::Expired(floor));
        Ok(())
    }

    /// Drops the oldest events that some master has, so that the head can move to `bytes`.
    pub(super) fn make_room(&mut self, edit: &mut Edit, bytes: u64) -> Result<()> {
        let (limit, floor, heard) = (self.bounds.bytes, edit.ledger.floor, edit.ledger.heard());
        if bytes - floor.bytes <= limit || heard.count() == floor.count() {
            return Ok(());
        }
        let wanted = bytes - limit + limit / 64;
        let last = self.seek(floor.count()..heard.count() - 1, |entry| entry.bytes >= wanted)?;
        let new_floor = self.journal.read(last.count() + 1)?.start;
        // The read passes over files that are gone, which must not take the floor too far.
        let new_floor = if new_floor.count() < heard.count() { new_floor } else { heard };
        edit.warnings.push(format!(
            "the outbox is full (event_outbox_max_bytes), and dropped its {} oldest events, which \
             some masters have and others now never will",
            new_floor.count() - floor.count(),
        ));
        edit.push(Change::Evicted(new_floor));
        Ok(())
    }

    /// The place before the first event in `range` that passes `test`, or else the range's end.
    /// All events after one that passes must pass.
    fn seek(&mut self, mut range: Range<u64>, test: impl Fn(&Entry) -> bool) -> Result<Position> {
        let mut probe = range.start;
        while !range.is_empty() {
            let run = self.journal.read(probe)?;
            match run.entries.iter().take_while(|entry| !test(entry)).count() {
                0 => range.end = probe,
                failed => {
                    range.start = range.end.min(run.start.count() + failed as u64);
                    if failed < run.entries.len() {
                        break;
                    }
                }
            }
            probe = range.start.midpoint(range.end);
        }
        Ok(self.journal.read(range.start)?.start)
    }
}
