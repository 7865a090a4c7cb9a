//! Maps each slot of a bank to the members that own it, for one member list.

use std::collections::{BTreeMap, BTreeSet};

use brine_wire::peer::banks::{Checksum, Slot};
use brine_wire::peer::cluster::MemberList;
use brine_wire::{MemberId, StoreId, codec};

use crate::cluster::membership::{Route, ring};

pub(super) const SLOTS: std::ops::RangeInclusive<Slot> = 0..=Slot::MAX;

#[derive(Debug)]
pub(super) struct Placement {
    /// A hash of the member list's version and the routing. Equal ids mean equal placements, and a
    /// later member list never reuses an id.
    pub(super) id: Checksum,
    pub(super) local: StoreId,
    /// Empty on a standalone master.
    members: BTreeMap<StoreId, MemberId>,
    /// The number of owners of each slot.
    copies: usize,
    /// For each slot, all members in order of preference. The first `copies` are its owners.
    ranks: Vec<Vec<StoreId>>,
}

impl Placement {
    pub(super) fn new(
        local: StoreId,
        member_list: Option<&MemberList>,
        route: Route,
        replicas: usize,
    ) -> Self {
        let stores = member_list.map(MemberList::stores_by_member).unwrap_or_default();
        let copies = match route {
            Route::Replicate => stores.len(),
            Route::Ring => replicas.min(stores.len()),
            Route::None => 0,
        };
        let rank = |slot| {
            let ranked = ring::owners(&[slot], stores.keys().copied(), stores.len());
            ranked.into_iter().map(|member| stores[member]).collect()
        };
        Self {
            id: Self::id_of(member_list, route, replicas),
            local,
            ranks: SLOTS.map(rank).collect(),
            members: stores.iter().map(|(&member, &store)| (store, member.clone())).collect(),
            copies,
        }
    }

    pub(super) fn id_of(
        member_list: Option<&MemberList>,
        route: Route,
        replicas: usize,
    ) -> Checksum {
        let member_list =
            member_list.map(|member_list| (member_list.incarnation, member_list.index));
        Checksum::of(&[&codec::encode(&(
            member_list,
            route,
            (route == Route::Ring).then_some(replicas),
        ))])
    }

    pub(super) fn owners(&self, slot: Slot) -> &[StoreId] {
        &self.ranks[usize::from(slot)][..self.copies]
    }

    pub(super) fn owns(&self, slot: Slot) -> bool {
        self.owners(slot).contains(&self.local)
    }

    /// Whether every member owns every slot.
    pub(super) fn is_fully_replicated(&self) -> bool {
        self.copies > 0 && self.copies == self.members.len()
    }

    /// How many peers make a majority with this master, or fewer if a slot has fewer owners.
    pub(super) fn majority_peers(&self) -> usize {
        (self.members.len() / 2).min(self.copies.saturating_sub(1))
    }

    pub(super) fn has_owners(&self) -> bool {
        self.copies > 0
    }

    pub(super) fn others(&self) -> impl Iterator<Item = StoreId> {
        self.members.keys().copied().filter(|store| *store != self.local)
    }

    /// The other members, with the slot's owners last.
    pub(super) fn others_owners_last(&self, slot: Slot) -> impl Iterator<Item = StoreId> {
        self.ranks[usize::from(slot)].iter().rev().copied().filter(|store| *store != self.local)
    }

    /// The peers to send a write to: the slot's owners, with the next-ranked member substituted for
    /// each unreachable one.
    pub(super) fn recipients(
        &self,
        slot: Slot,
        is_reachable: impl Fn(StoreId) -> bool,
    ) -> Vec<StoreId> {
        let ranked = self.ranks[usize::from(slot)].iter().copied();
        let present = ranked.filter(|&store| store == self.local || is_reachable(store));
        present.take(self.copies).filter(|store| *store != self.local).collect()
    }

    /// Checks that a read is complete: either every member answered, or each of `slots` is covered
    /// by a member that did.
    pub(super) fn check_complete(
        &self,
        slots: &BTreeSet<Slot>,
        absent: &BTreeSet<StoreId>,
        covered: &BTreeSet<Slot>,
    ) -> Result<(), String> {
        if absent.is_empty() || slots.is_subset(covered) {
            return Ok(());
        }
        let absent = absent.iter().filter_map(|store| Some(self.members.get(store)?.as_str()));
        let mut names = Vec::from_iter(absent);
        names.sort_unstable();
        Err(format!("part of it may exist only on unreachable masters: {}", names.join(", ")))
    }
}
