//! Anti-entropy: finds and copies the rows that a peer has and this master is missing.
//!
//! Each round compares slot checksums. Where they differ it compares group heads, then row stamps,
//! and fetches the missing rows. It relies on no history, so the same code handles a new member, a
//! restored disk, a healed partition and a handoff.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_wire::StoreId;
use brine_wire::peer::banks::{
    BankDigest, BankPage, BankQuery, Checksum, Checksums, Name, RowBatch, RowId, Slot, slot_of,
};

use super::replica::Replica;

/// A slot whose checksum keeps changing is left to the feed for at most this many rounds.
const MAX_POSTPONED_ROUNDS: u32 = 20;

/// Repair state for one peer. It is valid for one link and one placement.
#[derive(Debug)]
pub(super) struct Repair {
    peer: StoreId,
    pub(super) placement: Checksum,
    /// The peer's slot checksums up to which this master has copied everything.
    pub(super) synced: Checksums,
    has_finished_a_round: bool,
    /// Slots left to the feed, each with its last checksum and the number of rounds skipped.
    postponed: BTreeMap<Slot, (Checksum, u32)>,
    /// The part of the peer's digest that will be synced once this round's walk finishes.
    pending: BankDigest,
}

impl Repair {
    pub(super) fn new(peer: StoreId, placement: Checksum) -> Self {
        let (synced, postponed, pending) = Default::default();
        Self { peer, placement, synced, has_finished_a_round: false, postponed, pending }
    }

    /// Starts a round. Call [`finish`](Self::finish) once the walk has no more queries.
    pub(super) fn handle_digest(&mut self, digest: BankDigest, replica: &Replica) -> Result<Walk> {
        let local = replica.store.read(|snapshot| snapshot.checksums())?;
        let (mut differing, mut postponed) = (BTreeSet::new(), BTreeMap::new());
        for (&slot, &checksum) in &digest.checksums {
            if [&local, &self.synced]
                .iter()
                .any(|checksums| checksums.get(&slot) == Some(&checksum))
            {
                continue;
            }
            let (last, rounds) = self.postponed.get(&slot).copied().unwrap_or_default();
            if self.has_finished_a_round && last != checksum && rounds < MAX_POSTPONED_ROUNDS {
                postponed.insert(slot, (checksum, rounds + 1));
            } else {
                differing.insert(slot);
            }
        }
        (self.pending, self.postponed) = (digest, postponed);
        self.pending.checksums.retain(|slot, _| !self.postponed.contains_key(slot));
        self.pending.covered.retain(|slot| !self.postponed.contains_key(slot));
        Ok(Walk::of_slots(differing))
    }

    /// Ends the round. Returns whether the next should start soon, because slots were postponed or
    /// the peer has not yet been sent the new `synced` checksums.
    pub(super) fn finish(&mut self, replica: &Replica) -> Result<bool> {
        let BankDigest { checksums, covered } = std::mem::take(&mut self.pending);
        replica.mark_caught_up(self.peer, self.placement, &covered)?;
        let has_changed = checksums != self.synced;
        (self.synced, self.has_finished_a_round) = (checksums, true);
        Ok(has_changed || !self.postponed.is_empty())
    }
}

/// Copies a set of slots, or one group, from a peer. It goes depth first, so it holds at most one
/// page each of heads, stamps and rows.
#[derive(Debug, Default)]
pub(super) struct Walk {
    slots: BTreeSet<Slot>,
    first_group: Name,
    groups: BTreeSet<Name>,
    first_key: Name,
    rows: BTreeSet<RowId>,
}

impl Walk {
    pub(super) fn of_slots(slots: BTreeSet<Slot>) -> Self {
        Self { slots, ..Self::default() }
    }

    pub(super) fn of_group(group: Name) -> Self {
        Self { groups: [group].into(), ..Self::default() }
    }

    pub(super) fn query(&self) -> Option<BankQuery> {
        if !self.rows.is_empty() {
            Some(BankQuery::Rows(self.rows.clone()))
        } else if !self.groups.is_empty() {
            Some(BankQuery::Stamps { groups: self.groups.clone(), from: self.first_key.clone() })
        } else if !self.slots.is_empty() {
            Some(BankQuery::Heads { slots: self.slots.clone(), from: self.first_group.clone() })
        } else {
            None
        }
    }

    /// Processes the reply to the last query.
    pub(super) fn handle_page(
        &mut self,
        page: BankPage,
        replica: &Replica,
        now: Timestamp,
    ) -> Result<()> {
        let BankPage { batches: row_batches, next, .. } = page;
        if !self.rows.is_empty() {
            replica.merge(&row_batches, now)?;
            self.rows.retain(|row_id| next.as_ref().is_some_and(|next| row_id >= next));
        } else if !self.groups.is_empty() {
            let (rows, heads) = newer_rows(row_batches, replica)?;
            replica.merge(&heads, now)?;
            self.groups.retain(|group| next.as_ref().is_some_and(|next| *group >= next.group));
            (self.rows, self.first_key) = (rows, next.unwrap_or_default().key);
        } else {
            self.groups = differing(row_batches, replica, now)?;
            let first_slot = next.as_ref().map(|next| slot_of(&next.group));
            self.slots.retain(|slot| first_slot.is_some_and(|first| *slot >= first));
            self.first_group = next.unwrap_or_default().group;
        }
        Ok(())
    }
}

/// Returns the groups whose heads differ from the local ones. Expired groups that are not stored
/// here are skipped.
fn differing(heads: Vec<RowBatch>, replica: &Replica, now: Timestamp) -> Result<BTreeSet<Name>> {
    replica.store.read(|snapshot| {
        let mut groups = BTreeSet::new();
        for RowBatch { group, head, .. } in heads {
            let local = snapshot.head(&group)?;
            if local.map_or(!replica.expiry_cutoff(now).is_expired(&head), |local| local != head) {
                groups.insert(group);
            }
        }
        Ok(groups)
    })
}

/// Returns the rows that are newer than the local ones, and the newer heads of groups that have no
/// such row.
fn newer_rows(
    stamps: Vec<RowBatch>,
    replica: &Replica,
) -> Result<(BTreeSet<RowId>, Vec<RowBatch>)> {
    replica.store.read(|snapshot| {
        let (mut row_ids, mut heads) = (BTreeSet::new(), Vec::new());
        for RowBatch { group, head, rows } in stamps {
            let (local, earlier) = (snapshot.head(&group)?.unwrap_or_default(), row_ids.len());
            for row in rows.into_iter().filter(|row| Some(row.stamp.0) > local.floor) {
                if Some(row.stamp) > snapshot.row(&group, &row.key, |stamp, _| stamp)? {
                    row_ids.insert(RowId { group: group.clone(), key: row.key });
                }
            }
            if row_ids.len() == earlier
                && (head.touched > local.touched || head.floor > local.floor)
            {
                heads.push(RowBatch { group, head, rows: Vec::new() });
            }
        }
        Ok((row_ids, heads))
    })
}
