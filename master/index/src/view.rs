//! The published part of one segment.

use std::sync::Arc;

use brine_wire::{Record, Scope};
use roaring::RoaringBitmap;

use crate::chunks::StoredChunk;
use crate::error::{IndexError, Result};
use crate::segment::Segment;

/// A segment, with the docs and chunks in it that are published.
#[derive(Clone)]
pub(super) struct SegmentView {
    pub(super) segment: Arc<Segment>,
    pub(super) live: RoaringBitmap,
    /// For each slot, its chunk if published. Empty for a segment of remote ids.
    pub(super) chunks: Vec<Option<Arc<StoredChunk>>>,
    /// The segment holds the only copy of its records. See [`crate::scratch`].
    pub(super) is_scratch: bool,
}

impl SegmentView {
    pub(super) fn is_remote(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The live docs of the scopes that `keep` accepts.
    pub(super) fn live_in(&self, keep: impl Fn(&Scope) -> bool) -> RoaringBitmap {
        let mut docs = RoaringBitmap::new();
        for slot in self.segment.slots().iter().filter(|slot| keep(&slot.scope)) {
            docs.insert_range(slot.docs());
        }
        docs & &self.live
    }

    /// Groups live docs by chunk, each with the chunk's first doc.
    pub(super) fn picks(&self, docs: &RoaringBitmap) -> impl Iterator<Item = (u32, ChunkPick<'_>)> {
        let mut next = docs.min();
        std::iter::from_fn(move || {
            let slot = self.segment.slot_of(next?);
            let range = self.segment.slots()[slot].docs();
            next = docs.range(range.end..).next();
            let chunk = self.chunks[slot].as_ref().expect("a live doc has its chunk");
            let ordinals = docs.range(range.clone()).map(|doc| doc - range.start);
            let ordinals = RoaringBitmap::from_sorted_iter(ordinals).expect("docs ascend");
            Some((range.start, ChunkPick { chunk, ordinals }))
        })
    }
}

/// A subset of one chunk's records.
pub struct ChunkPick<'a> {
    pub chunk: &'a Arc<StoredChunk>,
    /// The records' zero-based positions in the chunk.
    pub ordinals: RoaringBitmap,
}

impl ChunkPick<'_> {
    /// Reads the chunk, and visits the picked records with their ordinals.
    pub fn read<E: From<IndexError>>(
        &self,
        mut visit: impl FnMut(u32, Record<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let chunk = self.chunk.read().map_err(IndexError::Other)?;
        let mut records = (0..).zip(chunk.records());
        let mut picked =
            self.ordinals.iter().map_while(|wanted| records.find(|(at, _)| *at == wanted));
        picked.try_for_each(|(ordinal, record)| visit(ordinal, record))
    }
}
