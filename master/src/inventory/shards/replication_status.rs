//! Measures how many sharded chunks are not yet on their owners.

use std::collections::BTreeMap;

use brine_wire::peer::shards::ChunkState;
use brine_wire::{Scope, StoreId};

use super::ChunkLocations;
use crate::cluster::membership::Cluster;
use crate::inventory::registry::Registry;

#[derive(Default)]
pub(crate) struct ReplicationStatus {
    /// The number of chunks still to be copied.
    pub(crate) pending: usize,
    /// For each inventory, the number of records that no reachable member has.
    pub(crate) lost: BTreeMap<Scope, u64>,
}

impl ReplicationStatus {
    /// An unreachable owner is not waited for, unless no other owner has stored a chunk that
    /// `leaving` has.
    pub(crate) async fn measure(
        leaving: Option<StoreId>,
        registry: &Registry,
        cluster: &Cluster,
    ) -> Self {
        let placement = registry.update_placement(cluster).await;
        let shard_map = registry.shard_map();
        let (shards, mut found) = (shard_map.shards(|_| true), Self::default());
        if shards.is_empty() {
            return found;
        }
        let locations = ChunkLocations::query(
            shards.iter().map(|it| it.chunk.hash).collect(),
            registry,
            cluster,
        )
        .await;
        // Release 0.1.0 fetches its new share only after the leaving member is gone.
        let fetches_after_removal =
            |store| leaving.is_some() && cluster.with_view(|view| view.runs_v0_1(store));
        for shard in shards {
            let hash = shard.chunk.hash;
            if locations.holders(hash).next().is_none() {
                let records = u64::from(shard.chunk.records);
                *found.lost.entry(shard.scope.clone()).or_default() += records;
                continue;
            }
            let mut owners = placement.owning_stores(shard);
            owners.retain(|&owner| {
                Some(owner) != leaving && locations.chunk_state(owner, hash).is_some()
            });
            let has_stored =
                |owner: StoreId| locations.chunk_state(owner, hash) == Some(ChunkState::Owned);
            let is_awaited =
                owners.iter().any(|&owner| !has_stored(owner) && !fetches_after_removal(owner));
            let is_unreplicated = leaving.is_some_and(|leaving| locations.has(leaving, hash))
                && !owners.iter().any(|&owner| has_stored(owner));
            found.pending += usize::from(is_awaited || is_unreplicated);
        }
        found
    }
}
