//! Which members own each slot of one bank, under one roll.

use std::collections::{BTreeMap, BTreeSet};

use brine_wire::banks::{Slot, Sum};
use brine_wire::cluster::Roll;
use brine_wire::{MemberId, StoreId, codec};

use crate::cluster::{Route, ring};

pub(super) const SLOTS: std::ops::RangeInclusive<Slot> = 0..=Slot::MAX;

#[derive(Debug)]
pub(super) struct Placement {
    /// Equal on two masters only if all the rest is. A later roll never repeats an earlier one's.
    pub(super) id: Sum,
    pub(super) own: StoreId,
    /// Empty for a master that is in no cluster.
    members: BTreeMap<StoreId, MemberId>,
    /// How many own each slot.
    copies: usize,
    /// For each slot, the members in its order of preference.
    ranks: Vec<Vec<StoreId>>,
}

impl Placement {
    pub(super) fn new(own: StoreId, roll: Option<&Roll>, route: Route, replicas: usize) -> Self {
        let stores = roll.map(Roll::members).unwrap_or_default();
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
            id: Self::id_of(roll, route, replicas),
            own,
            ranks: SLOTS.map(rank).collect(),
            members: stores.iter().map(|(&member, &store)| (store, member.clone())).collect(),
            copies,
        }
    }

    pub(super) fn id_of(roll: Option<&Roll>, route: Route, replicas: usize) -> Sum {
        let roll = roll.map(|roll| (roll.lineage, roll.index));
        Sum::of(&[&codec::encode(&(roll, route, (route == Route::Ring).then_some(replicas)))])
    }

    pub(super) fn owners(&self, slot: Slot) -> &[StoreId] {
        &self.ranks[usize::from(slot)][..self.copies]
    }

    pub(super) fn owns(&self, slot: Slot) -> bool {
        self.owners(slot).contains(&self.own)
    }

    /// Every member owns every slot.
    pub(super) fn is_everywhere(&self) -> bool {
        self.copies > 0 && self.copies == self.members.len()
    }

    pub(super) fn has_owners(&self) -> bool {
        self.copies > 0
    }

    pub(super) fn others(&self) -> impl Iterator<Item = StoreId> {
        self.members.keys().copied().filter(|store| *store != self.own)
    }

    /// The other members, with the slot's owners last.
    pub(super) fn others_towards_owners(&self, slot: Slot) -> impl Iterator<Item = StoreId> {
        self.ranks[usize::from(slot)].iter().rev().copied().filter(|store| *store != self.own)
    }

    /// Who is sent a write to the slot: its owners, and a stand-in for each that is away.
    pub(super) fn recipients(&self, slot: Slot, reaches: impl Fn(StoreId) -> bool) -> Vec<StoreId> {
        let ranked = self.ranks[usize::from(slot)].iter().copied();
        let present = ranked.filter(|&store| store == self.own || reaches(store));
        present.take(self.copies).filter(|store| *store != self.own).collect()
    }

    /// An answer is whole if every member gave its part, or else if each slot that it draws on is
    /// `covered` by one that did.
    pub(super) fn check_whole(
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
        Err(format!("a part of it may be only on masters that are away: {}", names.join(", ")))
    }
}
