//! Builds temporary segments from the ids that other masters have selected.
//!
//! Such a segment has no grains, so it cannot be searched, but it can be sorted, labelled and
//! checked for conflicts like any other. Its file is unlinked at once, and disappears when the
//! query ends.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use brine_wire::{ChunkHash, ChunkRef, Scope};

use super::builder::Capacity;
use super::dictionary::TextList;
use super::segment::{SegmentWriter, Slot};
use super::snapshot::Snapshot;
use super::tables::write_ids;
use crate::view::SegmentView;

/// A segment is written once its ids take this much memory, or it reaches the default number of
/// docs.
const ID_BYTES: usize = 8 << 20;

pub struct RemoteIdsBuilder<'a> {
    dir: &'a Path,
    slots: Vec<Slot>,
    ids: TextList,
    bytes: usize,
    views: Vec<Arc<SegmentView>>,
}

impl<'a> RemoteIdsBuilder<'a> {
    /// `dir` must not be the index directory, where a file left by a crash would be loaded as a
    /// complete segment.
    pub fn new(dir: &'a Path) -> Self {
        Self { dir, slots: Vec::new(), ids: TextList::default(), bytes: 0, views: Vec::new() }
    }

    /// Adds some of a chunk's ids, each terminated by a newline.
    pub fn add(&mut self, scope: &Scope, hash: ChunkHash, ids: &str) -> Result<()> {
        let first_doc = self.ids.len() as u32;
        ids.split_terminator('\n').for_each(|id| self.ids.push(id.as_bytes()));
        if let records @ 1.. = self.ids.len() as u32 - first_doc {
            let chunk = ChunkRef { hash, records };
            self.slots.push(Slot { scope: scope.clone(), chunk, first_doc, share: 0 });
        }
        self.bytes += ids.len();
        if self.bytes >= ID_BYTES || self.ids.len() as u64 >= Capacity::DEFAULT.docs {
            self.write()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Snapshot> {
        if !self.slots.is_empty() {
            self.write()?;
        }
        Ok(Snapshot::new(self.views))
    }

    fn write(&mut self) -> Result<()> {
        let (slots, ids) = (std::mem::take(&mut self.slots), std::mem::take(&mut self.ids));
        self.bytes = 0;
        let segment = SegmentWriter::write(self.dir, slots, 0, |writer| write_ids(writer, &ids))?;
        fs::remove_file(segment.file().path())?;
        let live = (0..segment.docs()).collect();
        self.views.push(Arc::new(SegmentView {
            segment: segment.into(),
            live,
            chunks: Vec::new(),
            is_scratch: false,
        }));
        Ok(())
    }
}
