//! The registry's side of replication: accepts peers' inventories, and serves its own to them.

use std::time::Instant;

use brine_index::chunks::disk_size;
use brine_wire::peer::messages::{ChunkArrival, ScopeHead};
use brine_wire::{Chunk, Manifest, limits};
use tokio::sync::oneshot;

use super::commit::{ChunkWrite, PendingCommit, ReplyTo};
use super::manifests::InventoryVersion;
use super::writer::{RegistryWriter, WriteBatch};
use crate::inventory::placement::Shard;

impl RegistryWriter {
    pub(super) fn newer_heads(
        &mut self,
        mut heads: Vec<ScopeHead>,
    ) -> Vec<(ScopeHead, Option<Manifest>)> {
        heads.retain(|head| self.scopes.wants(&head.scope, head.version) && self.copies.want(head));
        let manifests: Vec<_> = heads.iter().map(|head| self.manifest(head)).collect();
        heads.into_iter().zip(manifests).collect()
    }

    pub(super) fn claim_fetch(&mut self, mut chunks: Vec<ChunkArrival>) -> Vec<ChunkArrival> {
        let now = Instant::now();
        chunks.retain(|ChunkArrival { scope, epoch, generation, chunk }| {
            if self.copies.is_deferred(scope) {
                return false;
            }
            let Ok(state) = self.scopes.get_for_write(scope, *epoch) else { return false };
            let committed =
                state.committed.as_ref().map(|inventory| inventory.head.version.generation);
            let stored = self.chunks.get(scope, *chunk);
            // The same generation with a different manifest can still win, if the minion was
            // restored from a backup.
            if committed > Some(*generation) || (committed == Some(*generation) && stored.is_some())
            {
                return false;
            }
            let window = state.window(now);
            window.on_peer_activity(*generation, now);
            !window.pin_existing(stored) && window.claim_fetch(chunk.hash, now)
        });
        chunks
    }

    pub(super) fn store(
        &mut self,
        bodies: Vec<(ChunkArrival, Vec<u8>)>,
        done: oneshot::Sender<Result<(), String>>,
        batch: &mut WriteBatch,
    ) {
        let checked = bodies.into_iter().map(|(arrival, body)| {
            match Chunk::receive(&arrival.scope, arrival.chunk, &body) {
                Ok(chunk) => Ok((arrival, chunk, body)),
                Err(why) => Err(format!("a chunk of {} is refused: {why}", arrival.scope)),
            }
        });
        let mut chunks: Vec<_> = match checked.collect() {
            Ok(chunks) => chunks,
            Err(why) => return drop(done.send(Err(why))),
        };
        chunks.retain(|(arrival, _, body)| {
            let bytes = disk_size(body);
            let is_admitted = self.admit_copy(arrival, bytes);
            let window = self.scopes.window(&arrival.scope).filter(|_| is_admitted);
            window.map(|window| window.incoming_bytes += bytes).is_some()
        });
        batch.add(ChunkWrite { chunks, reply_to: ReplyTo::Peer(done) });
    }

    pub(super) fn commit_from_peer(
        &mut self,
        offered: Vec<(ScopeHead, Manifest)>,
    ) -> Result<(), String> {
        let complete = offered.into_iter().filter_map(|(head, manifest)| {
            let (scope, placement) = (&head.scope, &self.shards.placement);
            let owned = manifest.0.iter().filter(|&&chunk| placement.owns(Shard { scope, chunk }));
            let chunks = owned.map(|name| self.chunks.get(scope, *name));
            let inventory = if placement.is_sharded(scope) {
                let local_chunks = chunks.flatten().collect();
                InventoryVersion::sharded(head, manifest, local_chunks)
            } else {
                let all_chunks = chunks.collect::<Option<_>>()?;
                InventoryVersion::new(head, all_chunks)
            };
            Some(PendingCommit { inventory, call: None })
        });
        let complete: Vec<_> = complete.collect();
        let heads: Vec<_> = complete.iter().map(|pending| pending.inventory.head.clone()).collect();
        self.commit(complete);
        // A repaired inventory needs no commit, so its window must be closed here.
        for head in &heads {
            if let Some(state) = self.scopes.get(&head.scope) {
                state.close_obsolete_window();
            }
        }
        match heads.iter().find(|head| self.scopes.wants(&head.scope, head.version)) {
            Some(head) => Err(format!("this master cannot commit {}", head.scope)),
            None => Ok(()),
        }
    }

    pub(super) fn manifests(&mut self, heads: &[ScopeHead]) -> Vec<Option<Manifest>> {
        let mut chunks = 0;
        let manifests = heads.iter().map(|head| self.manifest(head));
        let fitting = manifests.take_while(|manifest| {
            chunks += manifest.as_ref().map_or(0, |manifest| manifest.0.len());
            chunks <= limits::CHUNKS_PER_SCOPE
        });
        fitting.collect()
    }

    /// Returns the head's manifest if it matches the one committed here.
    fn manifest(&mut self, head: &ScopeHead) -> Option<Manifest> {
        let inventory = self.scopes.get(&head.scope)?.committed.as_ref()?;
        (!inventory.is_lost && inventory.head.version.manifest == head.version.manifest)
            .then(|| inventory.manifest())
    }
}
