//! Splits snapshots by chunk and joins them again, for queries that span several masters.

use std::collections::HashMap;
use std::sync::Arc;

use brine_wire::{ChunkHash, Scope};
use roaring::RoaringBitmap;

use super::error::Result;
use super::ids;
use super::segment::Slot;
use super::selection::Selection;
use super::snapshot::Snapshot;
use crate::chunks::StoredChunk;
use crate::view::SegmentView;

/// The selected docs of one chunk. Never empty.
#[derive(Clone, Copy)]
pub struct ChunkRun<'a, 's> {
    view_index: usize,
    view: &'a SegmentView,
    slot: &'a Slot,
    selected: &'s RoaringBitmap,
}

impl<'a> ChunkRun<'a, '_> {
    pub fn scope(self) -> &'a Scope {
        &self.slot.scope
    }

    pub fn chunk(self) -> ChunkHash {
        self.slot.chunk.hash
    }

    /// Whether the records are on another master, and so absent from [`Snapshot::picks`].
    pub fn is_remote(self) -> bool {
        self.view.is_remote()
    }

    pub fn count(self) -> u32 {
        self.selected.range_cardinality(self.slot.docs()) as u32
    }

    pub fn add_to(self, selection: &mut Selection) {
        selection.0[self.view_index] |= self.docs();
    }

    /// Returns the ids in the order of the chunk's records.
    pub fn ids(self) -> Result<Vec<String>> {
        ids::in_doc_order(&self.view.segment, &self.docs())
    }

    fn docs(self) -> RoaringBitmap {
        let mut docs = RoaringBitmap::new();
        docs.insert_range(self.slot.docs());
        docs & self.selected
    }
}

impl Snapshot {
    /// Returns a snapshot with only the stored chunks that `keep` accepts.
    pub fn filter_chunks(&self, mut keep: impl FnMut(&StoredChunk) -> bool) -> Self {
        let views = self.views.iter().filter_map(|view| {
            let mut live = RoaringBitmap::new();
            let chunks = view.chunks.iter().zip(view.segment.slots()).map(|(chunk, slot)| {
                let chunk = chunk.as_ref().filter(|chunk| keep(chunk))?;
                live.insert_range(slot.docs());
                Some(chunk.clone())
            });
            let chunks = chunks.collect();
            live &= &view.live;
            let (segment, is_scratch) = (view.segment.clone(), false);
            (!live.is_empty()).then(|| Arc::new(SegmentView { segment, live, chunks, is_scratch }))
        });
        Self::new(views.collect())
    }

    /// Returns a snapshot with only the scopes that `keep` accepts. Lost scopes are filtered the
    /// same way.
    pub fn filter_scopes(&self, keep: impl Fn(&Scope) -> bool) -> Self {
        let mut filtered = self.filter_chunks(|chunk| keep(chunk.scope()));
        for view in self.views.iter().filter(|view| view.is_scratch) {
            filtered
                .views
                .push(Arc::new(SegmentView { live: view.live_in(&keep), ..(**view).clone() }));
        }
        filtered.lost = self.lost.iter().filter(|scope| keep(scope)).cloned().collect();
        filtered
    }

    /// Returns a snapshot with only the selected docs, and the lost scopes that `is_needed` accepts.
    /// A selection of either snapshot is valid for the other.
    pub fn restricted_to(&self, selection: &Selection, is_needed: impl Fn(&Scope) -> bool) -> Self {
        let views = self.views.iter().zip(&selection.0).map(|(view, docs)| {
            let chunks = view.chunks.clone();
            let (segment, is_scratch) = (view.segment.clone(), view.is_scratch);
            Arc::new(SegmentView { segment, live: docs.clone(), chunks, is_scratch })
        });
        let mut restricted = Self::new(views.collect());
        restricted.lost = self.lost.iter().filter(|scope| is_needed(scope)).cloned().collect();
        restricted
    }

    /// One snapshot for each segment.
    pub fn split(&self) -> impl Iterator<Item = Self> {
        self.views.iter().map(|view| Self::new(vec![view.clone()]))
    }

    /// Concatenates two snapshots and their selections.
    pub fn concat(
        (first, mut selection): (&Self, Selection),
        (second, more): (&Self, Selection),
    ) -> (Self, Selection) {
        selection.0.extend(more.0);
        (Self::new([&first.views[..], &second.views].concat()), selection)
    }

    pub fn select_all(&self) -> Selection {
        Selection(self.views.iter().map(|view| view.live.clone()).collect())
    }

    /// The published chunks that are on this master's disk.
    pub fn chunks(&self) -> impl Iterator<Item = &Arc<StoredChunk>> {
        self.views.iter().flat_map(|view| view.chunks.iter().flatten())
    }

    /// Returns the [ids](ChunkRun::ids) of every run, reading each segment once.
    pub fn ids_by_chunk(&self, selection: &Selection) -> Result<HashMap<ChunkHash, Vec<String>>> {
        let views = self.views.iter().zip(&selection.0);
        let ids = views.map(|(view, docs)| ids::in_doc_order(&view.segment, docs));
        let mut ids = ids.collect::<Result<Vec<_>>>()?.into_iter().flatten();
        let runs = self.runs(selection);
        Ok(runs
            .map(|run| (run.chunk(), ids.by_ref().take(run.count() as usize).collect()))
            .collect())
    }

    /// Splits the selection by chunk, in no particular order.
    pub fn runs<'s>(&self, selection: &'s Selection) -> impl Iterator<Item = ChunkRun<'_, 's>> {
        self.views.iter().zip(&selection.0).enumerate().flat_map(
            |(view_index, (view, selected))| {
                let mut next = selected.min();
                std::iter::from_fn(move || {
                    let slot = &view.segment.slots()[view.segment.slot_of(next?)];
                    next = selected.range(slot.docs().end..).next();
                    Some(ChunkRun { view_index, view, slot, selected })
                })
            },
        )
    }
}
