//! This master's own writes, queued for the peers that are to have them.
//!
//! The feed only makes copying quick. It holds places and no values, it is kept in memory, and only
//! for peers within reach. Whatever it loses, repair finds.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use brine_wire::StoreId;
use brine_wire::banks::{Place, slot_of};

use super::placement::Placement;

/// A peer for which this many rows wait is queued no more until it takes some.
const QUEUE_ROWS: usize = 50_000;

#[derive(Debug, Default)]
pub(super) struct Feed {
    /// Numbers the rows that were written, from 1.
    last: u64,
    queues: BTreeMap<StoreId, Queue>,
}

#[derive(Debug)]
struct Queue {
    /// It was made after the row with this number.
    since: u64,
    stored: u64,
    waiting: VecDeque<(u64, Place)>,
}

/// Follows a write on its way to other masters. For each of its groups it has the number of the
/// last row, and the peers for which all were queued.
#[derive(Debug, Clone, Default)]
pub(crate) struct Receipt(Vec<(u64, Vec<StoreId>)>);

/// How many other masters are to have a write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copies {
    One,
    /// All that it was sent to, and that are still within reach.
    All,
}

impl Feed {
    pub(super) fn set_reach(&mut self, reach: &BTreeSet<StoreId>) {
        self.queues.retain(|store, _| reach.contains(store));
        for &store in reach {
            let queue = || Queue { since: self.last, stored: 0, waiting: VecDeque::new() };
            self.queues.entry(store).or_insert_with(queue);
        }
    }

    /// The places of one group must be next to each other.
    pub(super) fn push(&mut self, places: &[Place], placement: &Placement) -> Receipt {
        let mut receipt = Receipt::default();
        for rows in places.chunk_by(|one, other| one.group == other.group) {
            let has_room =
                |store| self.queues.get(&store).is_some_and(|it| it.waiting.len() < QUEUE_ROWS);
            let recipients = placement.recipients(slot_of(&rows[0].group), has_room);
            for (_, queue) in self.queues.iter_mut().filter(|(to, _)| recipients.contains(to)) {
                queue.waiting.extend((self.last + 1..).zip(rows.iter().cloned()));
            }
            self.last += rows.len() as u64;
            receipt.0.push((self.last, recipients));
        }
        receipt
    }

    /// The peer has stored its rows through this number.
    pub(super) fn confirm(&mut self, peer: StoreId, stored: u64) {
        if let Some(queue) = self.queues.get_mut(&peer) {
            queue.stored = queue.stored.max(stored.min(self.last));
            queue.waiting.drain(..queue.waiting.partition_point(|(number, _)| *number <= stored));
        }
    }

    pub(super) fn waiting(&self, peer: StoreId) -> impl Iterator<Item = &(u64, Place)> {
        self.queues.get(&peer).into_iter().flat_map(|queue| &queue.waiting)
    }

    /// Whether each group of the write is on another master, or `None` while it is worth waiting.
    pub(super) fn verdict(&self, receipt: &Receipt, copies: Copies) -> Option<bool> {
        let mut is_copied = true;
        for (last, recipients) in &receipt.0 {
            let queues = recipients.iter().filter_map(|store| self.queues.get(store));
            let (done, due): (Vec<_>, Vec<_>) =
                queues.filter(|queue| queue.since < *last).partition(|it| it.stored >= *last);
            if !due.is_empty() && (done.is_empty() || copies == Copies::All) {
                return None;
            }
            is_copied &= !done.is_empty();
        }
        Some(is_copied)
    }
}
