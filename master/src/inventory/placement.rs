//! Maps each chunk to the masters that own it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use brine_wire::peer::banks::BankName;
use brine_wire::peer::messages::ChunkArrival;
use brine_wire::{ChunkRef, Manifest, MemberId, Scope, StoreId};

use crate::cluster::membership::{Route, View, ring};

/// One chunk of a sharded inventory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shard<'a> {
    pub(crate) scope: &'a Scope,
    pub(crate) chunk: ChunkRef,
}

/// The members and routing as this master knows them. Members are referred to by their index in
/// `members`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Placement {
    /// This master comes first. If it is not in a cluster, it is the only entry.
    members: Vec<(MemberId, StoreId)>,
    /// Members that are being removed. They own no sharded chunks, but may still store some.
    leaving: BTreeSet<StoreId>,
    replicas: usize,
    shards_grains: bool,
    shards_resources: bool,
}

impl Placement {
    pub(crate) const LOCAL_INDEX: usize = 0;

    pub(crate) fn of(view: &View) -> Self {
        let is_ring = |bank| view.routing.route(bank) == Route::Ring;
        Self {
            members: [(view.member.clone(), view.store)].into_iter().chain(view.others()).collect(),
            leaving: view.leaving(),
            replicas: view.routing.replicas,
            shards_grains: is_ring(BankName::Grains),
            shards_resources: is_ring(BankName::ResourceGrains),
        }
    }

    /// Whether the scope is routed by ring. If not, every member owns all its chunks.
    pub(crate) fn is_sharded(&self, scope: &Scope) -> bool {
        if scope.rtype.is_minion() { self.shards_grains } else { self.shards_resources }
    }

    pub(crate) fn owns(&self, shard: Shard<'_>) -> bool {
        !self.is_sharded(shard.scope) || self.owners(shard).contains(&Self::LOCAL_INDEX)
    }

    pub(crate) fn local_store(&self) -> StoreId {
        self.members[Self::LOCAL_INDEX].1
    }

    pub(crate) fn members(&self) -> &[(MemberId, StoreId)] {
        &self.members
    }

    pub(crate) fn owners(&self, Shard { scope, chunk }: Shard<'_>) -> Vec<usize> {
        let ids = || self.members.iter().map(|(id, _)| id);
        let replicas = if self.is_sharded(scope) { self.replicas } else { self.members.len() };
        let staying = self.members.iter().filter(|(_, store)| !self.leaving.contains(store));
        let owners = ring::owners(&chunk.hash.0, staying.map(|(id, _)| id), replicas).into_iter();
        owners.filter_map(|owner| ids().position(|id| id == owner)).collect()
    }

    pub(crate) fn owning_stores(&self, shard: Shard<'_>) -> Vec<StoreId> {
        self.owners(shard).into_iter().map(|owner| self.members[owner].1).collect()
    }

    /// All members in the order to query them: owners before non-owners, and this master first
    /// within its group.
    pub(crate) fn query_order(&self, shard: Shard<'_>) -> Vec<usize> {
        let mut order = self.owners(shard);
        order.sort_by_key(|&owner| owner != Self::LOCAL_INDEX);
        let others = Vec::from_iter((0..self.members.len()).filter(|index| !order.contains(index)));
        order.extend(others);
        order
    }
}

/// The difference between the chunks that this master stores and those that it owns.
pub(crate) struct RebalancePlan {
    pub(crate) placement: Placement,
    pub(crate) missing: Vec<ChunkArrival>,
    /// Chunks that it stores but does not own.
    pub(crate) surplus: Vec<ChunkArrival>,
}

/// A snapshot of the inventories that a query must read from their owners: all that are routed by
/// ring and, after a change to `replicate`, those not yet complete on this master.
#[derive(Clone)]
pub(crate) struct ShardMap {
    pub(crate) placement: Placement,
    /// No manifest here is empty.
    pub(crate) manifests: BTreeMap<Scope, Arc<Manifest>>,
}

impl ShardMap {
    /// Whether the local index may hold something other than the scope's complete inventory.
    pub(crate) fn covers(&self, scope: &Scope) -> bool {
        self.placement.is_sharded(scope) || self.manifests.contains_key(scope)
    }

    pub(crate) fn covers_grains(&self) -> bool {
        self.placement.shards_grains || self.manifests.keys().any(|scope| scope.rtype.is_minion())
    }

    pub(crate) fn shards(&self, mut of: impl FnMut(&Scope) -> bool) -> Vec<Shard<'_>> {
        let manifests = self.manifests.iter().filter(|(scope, _)| of(scope));
        let shards = manifests
            .flat_map(|(scope, manifest)| manifest.0.iter().map(|&chunk| Shard { scope, chunk }));
        shards.collect()
    }

    pub(crate) fn is_unused(&self) -> bool {
        let Placement { shards_grains, shards_resources, .. } = self.placement;
        !shards_grains && !shards_resources && self.manifests.is_empty()
    }
}
