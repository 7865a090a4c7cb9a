//! Per-peer queues of this master's writes, waiting to be replicated.
//!
//! The feed only makes replication fast. It lives in memory, holds row keys but no values, and has
//! queues only for reachable peers. Repair copies whatever the feed drops.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use brine_wire::StoreId;
use brine_wire::peer::banks::{RowId, slot_of};

use super::placement::Placement;

/// Once this many rows are queued for a peer, new writes skip it until it catches up.
const MAX_QUEUED_ROWS: usize = 50_000;

#[derive(Debug, Default)]
pub(super) struct Feed {
    /// The sequence number of the last row written. The first is 1.
    last_sequence: u64,
    queues: BTreeMap<StoreId, Queue>,
}

#[derive(Debug)]
struct Queue {
    /// The last sequence number at the time the queue was created.
    created_after: u64,
    acked: u64,
    pending: VecDeque<(u64, RowId)>,
}

/// Tracks the replication of one write. For each group it holds the sequence number of the last
/// row, and the peers for which every row was queued.
#[derive(Debug, Clone, Default)]
pub(crate) struct Receipt(Vec<(u64, Vec<StoreId>)>);

/// How many peers must store a write before it counts as replicated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copies {
    One,
    /// Every peer that it was queued for and that is still reachable.
    All,
}

impl Feed {
    pub(super) fn set_reachable(&mut self, reachable: &BTreeSet<StoreId>) {
        self.queues.retain(|store, _| reachable.contains(store));
        for &store in reachable {
            let queue =
                || Queue { created_after: self.last_sequence, acked: 0, pending: VecDeque::new() };
            self.queues.entry(store).or_insert_with(queue);
        }
    }

    /// Queues written rows for their recipients. Rows of the same group must be adjacent in
    /// `row_ids`.
    pub(super) fn push(&mut self, row_ids: &[RowId], placement: &Placement) -> Receipt {
        let mut receipt = Receipt::default();
        for rows in row_ids.chunk_by(|one, other| one.group == other.group) {
            let has_room = |store| {
                self.queues.get(&store).is_some_and(|it| it.pending.len() < MAX_QUEUED_ROWS)
            };
            let recipients = placement.recipients(slot_of(&rows[0].group), has_room);
            for (_, queue) in self.queues.iter_mut().filter(|(to, _)| recipients.contains(to)) {
                queue.pending.extend((self.last_sequence + 1..).zip(rows.iter().cloned()));
            }
            self.last_sequence += rows.len() as u64;
            receipt.0.push((self.last_sequence, recipients));
        }
        receipt
    }

    /// Records that the peer has stored its rows through sequence number `stored`.
    pub(super) fn ack(&mut self, peer: StoreId, stored: u64) {
        if let Some(queue) = self.queues.get_mut(&peer) {
            queue.acked = queue.acked.max(stored.min(self.last_sequence));
            queue.pending.drain(..queue.pending.partition_point(|(number, _)| *number <= stored));
        }
    }

    pub(super) fn pending(&self, peer: StoreId) -> impl Iterator<Item = &(u64, RowId)> {
        self.queues.get(&peer).into_iter().flat_map(|queue| &queue.pending)
    }

    /// How many peers have stored all of a write, if it changed anything.
    pub(super) fn copies(&self, receipt: &Receipt) -> Option<usize> {
        let copies = receipt.0.iter().map(|(last, recipients)| {
            let queues = recipients.iter().filter_map(|store| self.queues.get(store));
            queues.filter(|queue| queue.created_after < *last && queue.acked >= *last).count()
        });
        copies.min()
    }

    /// Whether every group of the write is stored on another master. `None` while the
    /// acknowledgements that `copies` asks for may still arrive.
    pub(super) fn is_replicated(&self, receipt: &Receipt, copies: Copies) -> Option<bool> {
        let mut is_copied = true;
        for (last, recipients) in &receipt.0 {
            let queues = recipients.iter().filter_map(|store| self.queues.get(store));
            let (done, outstanding): (Vec<_>, Vec<_>) = queues
                .filter(|queue| queue.created_after < *last)
                .partition(|it| it.acked >= *last);
            if !outstanding.is_empty() && (done.is_empty() || copies == Copies::All) {
                return None;
            }
            is_copied &= !done.is_empty();
        }
        Some(is_copied)
    }
}
