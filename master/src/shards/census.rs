//! Which members have which chunks, just now.

use std::collections::HashMap;

use anyhow::ensure;
use brine_wire::shards::{AskCustody, Custody};
use brine_wire::{ChunkHash, StoreId};

use crate::cluster::Peer;
use crate::service::Master;

/// The most chunks that one request names.
const NAMES: usize = 50_000;

pub(crate) struct Census {
    places: HashMap<ChunkHash, usize>,
    /// From this master, and each other that is within reach.
    answers: Vec<(StoreId, Vec<Custody>)>,
}

impl Census {
    pub(crate) async fn take(chunks: Vec<ChunkHash>, master: &Master) -> Self {
        let ask = |peer: Peer| {
            let chunks = &chunks;
            async move {
                let mut custody = Vec::new();
                for some in chunks.chunks(NAMES) {
                    custody.extend(peer.sender.call(AskCustody(some.to_vec())).await?);
                }
                ensure!(custody.len() == chunks.len(), "its reply does not fit the request");
                Ok((peer.store, custody))
            }
        };
        let (own, (mut answers, _)) =
            tokio::join!(master.registry.custody(chunks.clone()), master.cluster.canvass(ask));
        answers.push((master.cluster.look(|view| view.store), own));
        Self { places: chunks.into_iter().zip(0..).collect(), answers }
    }

    /// `None` if the member gave no answer.
    pub(super) fn custody(&self, store: StoreId, chunk: ChunkHash) -> Option<Custody> {
        let (_, custody) = self.answers.iter().find(|(member, _)| *member == store)?;
        Some(custody[*self.places.get(&chunk)?])
    }

    pub(crate) fn has(&self, store: StoreId, chunk: ChunkHash) -> bool {
        self.custody(store, chunk) >= Some(Custody::Present)
    }

    pub(super) fn holders(&self, chunk: ChunkHash) -> impl Iterator<Item = StoreId> {
        self.answers.iter().map(|(store, _)| *store).filter(move |&store| self.has(store, chunk))
    }
}
