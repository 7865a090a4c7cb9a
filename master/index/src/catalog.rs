//! The index writer's bookkeeping: which segment each chunk is assigned to, and which chunks are
//! published.
//!
//! A chunk is assigned to one segment, although others may contain it too. The assignment lasts as
//! long as the chunk is referenced, and a segment is deleted once no chunk is assigned to it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::{fs, io};

use anyhow::Result;
use brine_wire::ChunkHash;
use roaring::RoaringBitmap;

use super::id_order::IdOrder;
use super::segment::Segment;
use super::snapshot::Snapshot;
use crate::chunks::StoredChunk;
use crate::view::SegmentView;

/// Identifies a segment until the master restarts.
pub(super) type SegmentId = u64;

struct ChunkLocation {
    segment: SegmentId,
    slot: usize,
    chunk: Weak<StoredChunk>,
}

struct SegmentEntry {
    view: Arc<SegmentView>,
    /// The total share of all slots. `assigned_shares` counts only the slots of assigned chunks.
    shares: u64,
    assigned_shares: u64,
}

/// How much of a segment is still in use.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) segment: SegmentId,
    /// The segment's fill, excluding dead docs.
    pub(super) fill: u64,
    pub(super) is_half_dead: bool,
    pub(super) is_damaged: bool,
}

#[derive(Default)]
pub(super) struct SegmentCatalog {
    segments: BTreeMap<SegmentId, SegmentEntry>,
    last_id: SegmentId,
    locations: HashMap<ChunkHash, ChunkLocation>,
    /// The chunks that are assigned to a segment but not published.
    unpublished: HashSet<ChunkHash>,
}

impl SegmentCatalog {
    /// Adds a segment, and assigns to it each of its unassigned chunks for which `wanted` returns a
    /// handle.
    pub(super) fn add(
        &mut self,
        segment: Segment,
        mut wanted: impl FnMut(ChunkHash) -> Option<Weak<StoredChunk>>,
    ) {
        let (id, segment) = self.insert_segment(segment);
        for (slot, hash) in hashes(&segment) {
            if let Some(chunk) = wanted(hash).filter(|_| !self.contains(hash)) {
                self.assign(hash, ChunkLocation { segment: id, slot, chunk });
            }
        }
    }

    /// Adds a merged segment, and moves to it each of its chunks that is still assigned somewhere.
    pub(super) fn add_merged(&mut self, segment: Segment) {
        let (id, segment) = self.insert_segment(segment);
        for (slot, hash) in hashes(&segment) {
            let published = self.unpublish(hash);
            if let Some(old) = self.unassign(hash) {
                self.assign(hash, ChunkLocation { segment: id, slot, chunk: old.chunk });
            }
            published.iter().for_each(|chunk| self.publish(chunk));
        }
    }

    pub(super) fn contains(&self, hash: ChunkHash) -> bool {
        self.locations.contains_key(&hash)
    }

    /// Points the chunk's assignment at this handle, since the chunk may have been stored again.
    /// Returns false if it has no assignment.
    pub(super) fn refresh_handle(&mut self, chunk: &Arc<StoredChunk>) -> bool {
        let location = self.locations.get_mut(&chunk.name().hash);
        location.map(|location| location.chunk = Arc::downgrade(chunk)).is_some()
    }

    pub(super) fn publish(&mut self, chunk: &Arc<StoredChunk>) {
        let hash = chunk.name().hash;
        let (view, slot) = self.view_of(hash).expect("a chunk is prepared before it is published");
        view.live.insert_range(view.segment.slots()[slot].docs());
        view.chunks[slot] = Some(chunk.clone());
        self.unpublished.remove(&hash);
    }

    /// Unpublishes a chunk, and returns it if it was published.
    pub(super) fn unpublish(&mut self, hash: ChunkHash) -> Option<Arc<StoredChunk>> {
        let (view, slot) = self.view_of(hash)?;
        view.live.remove_range(view.segment.slots()[slot].docs());
        let chunk = view.chunks[slot].take();
        self.unpublished.insert(hash);
        chunk
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let views = self.segments.values().map(|entry| &entry.view);
        Snapshot::new(views.filter(|view| !view.live.is_empty()).cloned().collect())
    }

    /// Forgets unreferenced chunks, and deletes segments that have no chunks left.
    pub(super) fn collect_garbage(&mut self) {
        let is_gone = |hash: &&ChunkHash| self.locations[*hash].chunk.strong_count() == 0;
        for hash in Vec::from_iter(self.unpublished.iter().filter(is_gone).copied()) {
            self.unassign(hash);
        }
        for (_, entry) in self.segments.extract_if(.., |_, entry| entry.assigned_shares == 0) {
            delete(entry.view.segment.file().path());
        }
    }

    /// Marks segments as damaged if their files were deleted or modified.
    pub(super) fn check_files(&self) {
        let files = self.segments.values().map(|entry| entry.view.segment.file());
        files.filter(|file| !file.is_damaged()).for_each(|file| file.check_unchanged());
    }

    pub(super) fn usage(&self) -> impl Iterator<Item = Usage> {
        self.segments.iter().map(|(&segment, SegmentEntry { view, shares, assigned_shares })| {
            let fill = u128::from(view.segment.fill()) * u128::from(*assigned_shares)
                / u128::from(*shares);
            let (is_half_dead, is_damaged) =
                (assigned_shares * 2 <= *shares, view.segment.file().is_damaged());
            Usage { segment, fill: fill as u64, is_half_dead, is_damaged }
        })
    }

    /// The chunks that are assigned to a segment and still referenced.
    pub(super) fn assigned_chunks(&self, id: SegmentId) -> impl Iterator<Item = Arc<StoredChunk>> {
        let slots = self.segments.get(&id).into_iter().flat_map(|entry| entry.view.segment.slots());
        let locations = slots.filter_map(|slot| self.locations.get(&slot.chunk.hash));
        locations
            .filter(move |location| location.segment == id)
            .filter_map(|location| location.chunk.upgrade())
    }

    /// Finds an id that occurs twice in `chunks`, which must all be assigned.
    pub(super) fn find_duplicate_id(&self, chunks: &[Arc<StoredChunk>]) -> Result<Option<String>> {
        let mut docs = BTreeMap::<SegmentId, RoaringBitmap>::new();
        let segment = |id: &SegmentId| &*self.segments[id].view.segment;
        let (mut group, mut listed_twice) = (Vec::new(), false);
        for chunk in chunks {
            let location = &self.locations[&chunk.name().hash];
            let range = segment(&location.segment).slots()[location.slot].docs();
            if docs.entry(location.segment).or_default().insert_range(range.clone()) == 0 {
                (docs, listed_twice) = ([(location.segment, range.collect())].into(), true);
                break;
            }
        }
        let mut order = IdOrder::new(docs.iter().map(|(id, docs)| (segment(id), docs)))?;
        while order.next_id(&mut group)? {
            if listed_twice || group.len() > 1 {
                return Ok(Some(group.swap_remove(0).id));
            }
        }
        Ok(None)
    }

    fn insert_segment(&mut self, segment: Segment) -> (SegmentId, Arc<Segment>) {
        let segment = Arc::new(segment);
        let shares = segment.slots().iter().map(|slot| slot.share).sum();
        let chunks = vec![None; segment.slots().len()];
        let view = Arc::new(SegmentView {
            segment: segment.clone(),
            live: RoaringBitmap::new(),
            chunks,
            is_scratch: false,
        });
        self.last_id += 1;
        self.segments.insert(self.last_id, SegmentEntry { view, shares, assigned_shares: 0 });
        (self.last_id, segment)
    }

    fn assign(&mut self, hash: ChunkHash, location: ChunkLocation) {
        let entry = self.entry_of(&location);
        entry.assigned_shares += entry.view.segment.slots()[location.slot].share;
        self.locations.insert(hash, location);
        self.unpublished.insert(hash);
    }

    fn unassign(&mut self, hash: ChunkHash) -> Option<ChunkLocation> {
        let location = self.locations.remove(&hash)?;
        let entry = self.entry_of(&location);
        entry.assigned_shares -= entry.view.segment.slots()[location.slot].share;
        self.unpublished.remove(&hash);
        Some(location)
    }

    fn entry_of(&mut self, location: &ChunkLocation) -> &mut SegmentEntry {
        self.segments
            .get_mut(&location.segment)
            .expect("a segment is kept while a chunk is assigned to it")
    }

    /// Copies the view first if a snapshot shares it.
    fn view_of(&mut self, hash: ChunkHash) -> Option<(&mut SegmentView, usize)> {
        let location = self.locations.get(&hash)?;
        Some((Arc::make_mut(&mut self.segments.get_mut(&location.segment)?.view), location.slot))
    }
}

/// Deletes a segment file. Snapshots that have it open can still read it.
pub(super) fn delete(path: &Path) {
    if let Err(error) = fs::remove_file(path)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("cannot delete {}: {error}", path.display());
    }
}

fn hashes(segment: &Segment) -> impl Iterator<Item = (usize, ChunkHash)> {
    segment.slots().iter().map(|slot| slot.chunk.hash).enumerate()
}
