//! Test fixture: a real chunk store and index in a temporary directory, driven as the registry
//! drives them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use brine_matchers::{Nodegroups, Target, TargetKind, TargetSpec};
use brine_wire::types::packed;
use brine_wire::value::Value;
use brine_wire::{Chunker, Record, Scope};
use tempfile::TempDir;

use super::builder::Capacity;
use super::error::Result;
use super::{IndexWriter, Inventory, QueryCost, Snapshot};
use crate::chunks::{ChunkStore, NewChunk};

/// Ids with their grains.
pub type Records = Vec<(String, Value)>;

pub fn scope(minion: &str, rtype: &str) -> Scope {
    Scope { minion: minion.parse().unwrap(), rtype: rtype.parse().unwrap() }
}

pub fn compound(text: &str) -> Target {
    Target::parse(&TargetSpec::new(TargetKind::Compound, text), &Nodegroups::default()).unwrap()
}

pub struct Fixture {
    pub(crate) published: BTreeMap<Scope, Inventory>,
    pub(crate) chunk_records: u32,
    writer: Option<IndexWriter>,
    capacity: Capacity,
    store: ChunkStore,
    pub(crate) dir: TempDir,
}

impl Default for Fixture {
    /// Limits segments to 40 docs, so that a few records exercise every code path.
    fn default() -> Self {
        Self::with_capacity(Capacity { docs: 40, ..Capacity::DEFAULT }, 16)
    }
}

impl Fixture {
    pub(crate) fn with_capacity(capacity: Capacity, chunk_records: u32) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (store, _) = ChunkStore::open(dir.path()).unwrap();
        let mut fixture =
            Self { published: BTreeMap::new(), chunk_records, writer: None, capacity, store, dir };
        fixture.reopen();
        fixture
    }

    pub(crate) fn writer(&mut self) -> &mut IndexWriter {
        self.writer.as_mut().unwrap()
    }

    /// Stores the inventories' chunks in one commit, without indexing them.
    pub(crate) fn store(&mut self, inventories: &[(Scope, Records)]) -> Vec<(Scope, Inventory)> {
        let sealed = inventories.iter().map(|(scope, records)| {
            let mut chunker = Chunker::new(scope, self.chunk_records);
            let mut chunks = Vec::from_iter(records.iter().filter_map(|(id, grains)| {
                chunker
                    .push(Record { id, packed: &packed::pack(grains.as_object().unwrap()) })
                    .unwrap()
            }));
            chunks.extend(chunker.finish());
            (scope, chunks)
        });
        let sealed: Vec<_> = sealed.collect();
        let new = sealed.iter().flat_map(|(scope, chunks)| {
            chunks.iter().map(|chunk| NewChunk { scope, name: chunk.name, body: &chunk.body })
        });
        let mut stored = self.store.put(&Vec::from_iter(new)).unwrap().into_iter();
        let stored_inventories = sealed.iter().map(|(scope, chunks)| {
            ((*scope).clone(), stored.by_ref().take(chunks.len()).collect())
        });
        stored_inventories.collect()
    }

    pub fn stage(&mut self, scope: &Scope, records: Records) -> Inventory {
        let (_, inventory) = self.store(&[(scope.clone(), records)]).remove(0);
        inventory.iter().for_each(|chunk| self.writer().stage(chunk, chunk.read().unwrap()));
        inventory
    }

    pub fn publish(&mut self, changes: Vec<(Scope, Inventory)>) {
        self.writer().prepare(&changes, true).into_iter().for_each(Result::unwrap);
        self.published.extend(changes.clone());
        self.writer().publish(changes);
    }

    pub fn register(&mut self, scope: &Scope, records: Records) {
        let inventory = self.stage(scope, records);
        self.publish(vec![(scope.clone(), inventory)]);
    }

    /// Runs maintenance until there is nothing left to merge.
    pub fn finish_merges(&mut self) {
        self.writer().maintain();
        while self.writer().is_merging() {
            std::thread::sleep(std::time::Duration::from_millis(1));
            self.writer().maintain();
        }
        self.store.reclaim().unwrap();
    }

    pub(crate) fn close(&mut self) {
        self.writer = None;
    }

    /// Reopens the index, and returns the scopes that it skipped as unreadable.
    pub fn reopen(&mut self) -> Vec<Scope> {
        self.close();
        let (dir, published) = (self.index_dir(), self.published.clone().into_iter().collect());
        let (writer, skipped) = IndexWriter::open_with(&dir, published, self.capacity).unwrap();
        self.writer = Some(writer);
        skipped.into_iter().map(|(scope, _)| scope).collect()
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.writer.as_ref().unwrap().index().snapshot()
    }

    /// The ids that match a compound target, in order.
    pub fn ids(&self, target: &str) -> Result<Vec<String>> {
        let snapshot = self.snapshot();
        let selection = snapshot.select(&compound(target), &mut QueryCost::default())?;
        let (mut order, mut hits, mut ids) =
            (snapshot.in_id_order(&selection)?, Vec::new(), Vec::new());
        while order.next_id(&mut hits)? {
            ids.extend(hits.drain(..).map(|hit| hit.id));
        }
        Ok(ids)
    }

    pub(crate) fn index_dir(&self) -> PathBuf {
        self.dir.path().join("index")
    }

    pub fn files(&self) -> BTreeSet<PathBuf> {
        self.index_dir().read_dir().unwrap().map(|file| file.unwrap().path()).collect()
    }
}
