//! Builds a snapshot of any records for one query: those of the past, or of other masters.
//!
//! Indexing would cost more than the one query saves, so the records are only copied, and are read
//! one by one. The files are unlinked at once, and disappear when the snapshot is dropped.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use brine_wire::{ChunkHash, Record, Scope};

use super::builder::{Capacity, SegmentBuilder};
use super::snapshot::Snapshot;
use crate::view::SegmentView;

pub struct ScratchBuilder<'a> {
    dir: &'a Path,
    builder: SegmentBuilder,
    views: Vec<Arc<SegmentView>>,
}

impl<'a> ScratchBuilder<'a> {
    /// `dir` must not be the index directory, where a file left by a crash would be loaded.
    pub fn new(dir: &'a Path) -> Self {
        let capacity = Capacity { heap_bytes: 16 << 20, ..Capacity::DEFAULT };
        Self { dir, builder: SegmentBuilder::new(capacity), views: Vec::new() }
    }

    /// Adds some or all of a chunk's records.
    pub fn add<'r>(
        &mut self,
        scope: &Scope,
        hash: ChunkHash,
        mut records: impl Iterator<Item = Record<'r>>,
    ) -> Result<()> {
        self.builder.add_unindexed(scope, hash, &mut records);
        if self.builder.is_full() { self.write() } else { Ok(()) }
    }

    /// The snapshot has no stored chunks, so read its records with [`Snapshot::rows`], and not with
    /// [`Snapshot::picks`].
    pub fn finish(mut self) -> Result<Snapshot> {
        self.write()?;
        Ok(Snapshot::new(self.views))
    }

    fn write(&mut self) -> Result<()> {
        let Some(segment) = self.builder.finish(self.dir)? else { return Ok(()) };
        std::fs::remove_file(segment.file().path())?;
        let (live, chunks) = ((0..segment.docs()).collect(), vec![None; segment.slots().len()]);
        self.views.push(Arc::new(SegmentView {
            segment: segment.into(),
            live,
            chunks,
            is_scratch: true,
        }));
        Ok(())
    }
}
