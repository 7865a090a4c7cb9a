//! Enforces the queue's size and age limits. Every drop is logged, and reported as a gap to each
//! master that missed the events.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

use super::segment::StoredEvent;
use super::state::{Change, OutboxState, Position};
use super::{Queue, QueueIo, Transaction};

#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    pub bytes: u64,
    pub age: Duration,
    /// A journal segment is sealed when it reaches this size.
    pub segment_bytes: u64,
}

/// An event does not fit, even after dropping every event that at least one master has.
#[derive(Debug, thiserror::Error)]
#[error(
    "the event does not fit in the outbox, whose {limit} bytes hold {waiting} events that no \
     master has yet; bring a master back, or raise event_outbox_max_bytes"
)]
pub struct Full {
    limit: u64,
    waiting: u64,
}

impl Bounds {
    /// Checks that the queue has room for its head to advance to `bytes`.
    pub(super) fn check_capacity(self, state: &OutboxState, bytes: u64) -> Result<(), Full> {
        let delivered = state.delivered();
        let waiting = state.head.count() - delivered.count();
        let start = if waiting == 0 { state.written } else { delivered.bytes };
        if bytes - start > self.bytes { Err(Full { limit: self.bytes, waiting }) } else { Ok(()) }
    }
}

/// Expiry and eviction both drop slightly more than necessary, so that they run less often.
impl<H: QueueIo> Queue<H> {
    pub(super) fn expire(&mut self, txn: &mut Transaction) -> Result<()> {
        let (clock, age) = (txn.clock, self.bounds.age);
        let grace = (age / 16).min(Duration::from_secs(60));
        let is_expired = |at| clock.since(at) > age.saturating_add(grace);
        let queued = txn.state.floor.count()..txn.state.head.count();
        if queued.is_empty() || !is_expired(self.oldest_bound) {
            return Ok(());
        }
        let Some(oldest) = self.journal.read(queued.start)?.entries.first().map(|entry| entry.at)
        else {
            return Ok(());
        };
        self.oldest_bound = oldest;
        if !is_expired(oldest) {
            return Ok(());
        }
        let floor = self.seek(queued.clone(), |entry| clock.since(entry.at) <= age)?;
        txn.warnings.push(format!(
            "{} events left the outbox after {} s (event_outbox_max_age) before every master had \
             them; {} of them reached no master",
            floor.count() - queued.start,
            age.as_secs(),
            floor.count().saturating_sub(txn.state.delivered().count()),
        ));
        txn.push(Change::Tick(clock));
        txn.push(Change::Expired(floor));
        Ok(())
    }

    /// Evicts the oldest events that at least one master has, so that the head can advance to
    /// `bytes`.
    pub(super) fn make_room(&mut self, txn: &mut Transaction, bytes: u64) -> Result<()> {
        let (limit, floor, delivered) = (self.bounds.bytes, txn.state.floor, txn.state.delivered());
        if bytes - floor.bytes <= limit || delivered.count() == floor.count() {
            return Ok(());
        }
        let wanted = bytes - limit + limit / 64;
        let last =
            self.seek(floor.count()..delivered.count() - 1, |entry| entry.bytes >= wanted)?;
        let new_floor = self.journal.read(last.count() + 1)?.start;
        // The read skips missing segments, which must not move the floor past undelivered events.
        let new_floor = if new_floor.count() < delivered.count() { new_floor } else { delivered };
        txn.warnings.push(format!(
            "the outbox is full (event_outbox_max_bytes), and dropped its {} oldest events, which \
             some masters have and others now never will",
            new_floor.count() - floor.count(),
        ));
        txn.push(Change::Evicted(new_floor));
        Ok(())
    }

    /// Binary search: returns the position before the first event in `range` that passes `test`, or
    /// the end of the range. `test` must be monotonic.
    fn seek(
        &mut self,
        mut range: Range<u64>,
        test: impl Fn(&StoredEvent) -> bool,
    ) -> Result<Position> {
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
