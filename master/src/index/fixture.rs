//! A real chunk store and index in a temporary folder, driven as the registry drives them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use brine_common::target::{Nodegroups, Target, TargetKind, TargetSpec};
use brine_wire::value::Value;
use brine_wire::{Chunker, MinionId, Record, Scope, packed};
use tempfile::TempDir;

use super::builder::Capacity;
use super::{IndexWriter, Inventory, Snapshot};
use crate::chunks::{ChunkStore, NewChunk};
use crate::targeting::{self, Context, Resolved, Serving};

/// Ids with their grains.
pub(crate) type Records = Vec<(String, Value)>;

pub(crate) fn scope(minion: &str, rtype: &str) -> Scope {
    Scope { minion: minion.parse().unwrap(), rtype: rtype.parse().unwrap() }
}

pub(crate) fn compound(text: &str) -> Target {
    Target::parse(&TargetSpec::new(TargetKind::Compound, text), &Nodegroups::default()).unwrap()
}

pub(crate) struct Fixture {
    pub(crate) accepted: BTreeSet<MinionId>,
    pub(crate) serving: Serving,
    pub(super) published: BTreeMap<Scope, Inventory>,
    pub(super) chunk_records: u32,
    writer: Option<IndexWriter>,
    capacity: Capacity,
    store: ChunkStore,
    pub(super) dir: TempDir,
}

impl Fixture {
    /// Segments are full at 40 docs, so that a few records take every path.
    pub(crate) fn new() -> Self {
        Self::with(Capacity { docs: 40, ..Capacity::USUAL }, 16)
    }

    pub(super) fn with(capacity: Capacity, chunk_records: u32) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (store, _) = ChunkStore::open(dir.path()).unwrap();
        let (accepted, serving, published) = Default::default();
        let mut fixture = Self {
            accepted,
            serving,
            published,
            chunk_records,
            writer: None,
            capacity,
            store,
            dir,
        };
        fixture.reopen();
        fixture
    }

    pub(super) fn writer(&mut self) -> &mut IndexWriter {
        self.writer.as_mut().unwrap()
    }

    /// Stores the inventories' chunks with one commit, and tells the index nothing.
    pub(super) fn store(&mut self, inventories: &[(Scope, Records)]) -> Vec<(Scope, Inventory)> {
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
        let held = sealed.iter().map(|(scope, chunks)| {
            ((*scope).clone(), stored.by_ref().take(chunks.len()).collect())
        });
        held.collect()
    }

    pub(crate) fn stage(&mut self, scope: &Scope, records: Records) -> Inventory {
        let (_, inventory) = self.store(&[(scope.clone(), records)]).remove(0);
        inventory.iter().for_each(|chunk| self.writer().stage(chunk, chunk.read().unwrap()));
        inventory
    }

    pub(crate) fn publish(&mut self, changes: Vec<(Scope, Inventory)>) {
        self.writer().prepare(&changes, true).into_iter().for_each(Result::unwrap);
        self.published.extend(changes.clone());
        self.writer().publish(changes);
    }

    pub(crate) fn register(&mut self, scope: &Scope, records: Records) {
        let inventory = self.stage(scope, records);
        self.publish(vec![(scope.clone(), inventory)]);
    }

    /// Tidies until there is nothing left to merge.
    pub(crate) fn settle(&mut self) {
        self.writer().tidy();
        while self.writer().is_merging() {
            std::thread::sleep(std::time::Duration::from_millis(1));
            self.writer().tidy();
        }
        self.store.reclaim().unwrap();
    }

    pub(super) fn close(&mut self) {
        self.writer = None;
    }

    /// Returns the scopes that were left out.
    pub(crate) fn reopen(&mut self) -> Vec<Scope> {
        self.close();
        let (dir, published) = (self.index_dir(), self.published.clone().into_iter().collect());
        let (writer, left_out) = IndexWriter::open_with(&dir, published, self.capacity).unwrap();
        self.writer = Some(writer);
        left_out.into_iter().map(|(scope, _)| scope).collect()
    }

    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.writer.as_ref().unwrap().index().snapshot()
    }

    pub(crate) fn resolve(&self, text: &str) -> Resolved {
        self.try_resolve(text).unwrap()
    }

    pub(crate) fn try_resolve(&self, text: &str) -> anyhow::Result<Resolved> {
        targeting::resolve(self.snapshot(), self.context(), &compound(text))
    }

    pub(crate) fn context(&self) -> Context<'_> {
        Context { accepted: &self.accepted, serving: &self.serving, per_host: None }
    }

    pub(crate) fn labels(&self, text: &str) -> Vec<String> {
        self.resolve(text).members().iter().map(|member| member.label().into_owned()).collect()
    }

    pub(super) fn index_dir(&self) -> PathBuf {
        self.dir.path().join("index")
    }

    pub(super) fn files(&self) -> BTreeSet<PathBuf> {
        self.index_dir().read_dir().unwrap().map(|file| file.unwrap().path()).collect()
    }
}
