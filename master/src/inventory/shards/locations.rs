//! Asks the members which of a set of chunks each currently has.

use std::collections::HashMap;

use anyhow::ensure;
use brine_wire::peer::shards::{ChunkState, GetChunkStates};
use brine_wire::{ChunkHash, StoreId};

use crate::cluster::membership::{Cluster, Peer};
use crate::inventory::registry::Registry;

/// The most chunks in one request.
const MAX_CHUNKS_PER_REQUEST: usize = 50_000;

pub(crate) struct ChunkLocations {
    indexes: HashMap<ChunkHash, usize>,
    /// The replies of this master and of each reachable peer.
    answers: Vec<(StoreId, Vec<ChunkState>)>,
}

impl ChunkLocations {
    pub(crate) async fn query(
        chunks: Vec<ChunkHash>,
        registry: &Registry,
        cluster: &Cluster,
    ) -> Self {
        let ask = |peer: Peer| {
            let chunks = &chunks;
            async move {
                let mut chunk_state = Vec::new();
                for batch in chunks.chunks(MAX_CHUNKS_PER_REQUEST) {
                    chunk_state.extend(peer.sender.call(GetChunkStates(batch.to_vec())).await?);
                }
                ensure!(chunk_state.len() == chunks.len(), "its reply does not match the request");
                Ok((peer.store, chunk_state))
            }
        };
        let (local, (mut answers, _)) =
            tokio::join!(registry.chunk_states(chunks.clone()), cluster.broadcast(ask));
        answers.push((cluster.with_view(|view| view.store), local));
        Self { indexes: chunks.into_iter().zip(0..).collect(), answers }
    }

    /// Returns `None` if the member did not answer.
    pub(super) fn chunk_state(&self, store: StoreId, chunk: ChunkHash) -> Option<ChunkState> {
        let (_, chunk_state) = self.answers.iter().find(|(member, _)| *member == store)?;
        Some(chunk_state[*self.indexes.get(&chunk)?])
    }

    pub(crate) fn has(&self, store: StoreId, chunk: ChunkHash) -> bool {
        self.chunk_state(store, chunk) >= Some(ChunkState::Present)
    }

    pub(super) fn holders(&self, chunk: ChunkHash) -> impl Iterator<Item = StoreId> {
        self.answers.iter().map(|(store, _)| *store).filter(move |&store| self.has(store, chunk))
    }
}
