//! The chunks that stay on disk only for the history.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use brine_history::Log;
use brine_index::chunks::StoredChunk;
use brine_wire::{ChunkHash, Scope, ScopeVersion};

#[derive(Default)]
pub(in super::super) struct KeptChunks(BTreeMap<Scope, HashMap<ChunkHash, Kept>>);

struct Kept {
    /// The highest version that is known to need the chunk.
    last: ScopeVersion,
    bytes: u64,
    _pin: Arc<StoredChunk>,
}

impl KeptChunks {
    /// Keeps a chunk for as long as the history has `version` or a lower one.
    pub(super) fn keep(&mut self, chunk: &Arc<StoredChunk>, version: ScopeVersion) {
        let new = || Kept { last: version, bytes: chunk.stored_size(), _pin: chunk.clone() };
        let of_scope = self.0.entry(chunk.scope().clone()).or_default();
        let kept = of_scope.entry(chunk.name().hash).or_insert_with(new);
        kept.last = kept.last.max(version);
    }

    /// Stops counting the chunks that a current inventory holds again.
    pub(super) fn release(&mut self, scope: &Scope, chunks: &[Arc<StoredChunk>]) {
        if let Some(kept) = self.0.get_mut(scope) {
            chunks.iter().for_each(|chunk| drop(kept.remove(&chunk.name().hash)));
        }
    }

    pub(super) fn release_trimmed(&mut self, log: &Log) {
        self.0.retain(|scope, kept| {
            let lowest = log.versions(scope).next().map(|entry| entry.version);
            kept.retain(|_, kept| lowest.is_some_and(|lowest| lowest <= kept.last));
            !kept.is_empty()
        });
    }

    pub(in super::super) fn has(&self, scope: &Scope, hash: ChunkHash) -> bool {
        self.0.get(scope).is_some_and(|kept| kept.contains_key(&hash))
    }

    pub(super) fn sizes(&self, scope: &Scope) -> Vec<(ScopeVersion, u64)> {
        let kept = self.0.get(scope).into_iter().flat_map(HashMap::values);
        kept.map(|kept| (kept.last, kept.bytes)).collect()
    }
}
