//! The write side of the index, used by the registry. An inventory is staged chunk by chunk, then
//! prepared, which can fail, and then published, which cannot.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use brine_runtime::storage;
use brine_wire::{Chunk, ChunkHash, Scope};

use super::builder::Capacity;
use super::catalog::{self, SegmentCatalog};
use super::merge::Merger;
use super::segment::{EXTENSION, Segment};
use super::staging::Staging;
use super::{Index, Inventory};
use crate::chunks::StoredChunk;

/// Why an inventory cannot be published.
#[derive(Debug, thiserror::Error)]
pub enum PrepareError {
    #[error("the id {0:?} occurs more than once")]
    DuplicateId(String),
    #[error("{1:#}")]
    Unreadable(ChunkHash, anyhow::Error),
    #[error("{0}")]
    Storage(String),
}

/// The scopes that could not be indexed, each with its error.
type SkippedScopes = Vec<(Scope, anyhow::Error)>;

/// The index's single writer.
pub struct IndexWriter {
    index: Index,
    catalog: SegmentCatalog,
    published: HashMap<Scope, Inventory>,
    /// The scopes that were skipped at startup, until they are published again.
    lost: BTreeSet<Scope>,
    staging: Staging,
    merger: Merger,
}

impl IndexWriter {
    /// Opens the index and publishes `published`. Chunks that are in no intact segment are
    /// reindexed. If one of those is unreadable, its scope is skipped, and queries that need the
    /// scope fail.
    pub fn open(dir: &Path, published: Vec<(Scope, Inventory)>) -> Result<(Self, SkippedScopes)> {
        Self::open_with(dir, published, Capacity::DEFAULT)
    }

    pub(super) fn open_with(
        dir: &Path,
        published: Vec<(Scope, Inventory)>,
        capacity: Capacity,
    ) -> Result<(Self, SkippedScopes)> {
        storage::private_dir(dir)?;
        let mut writer = Self {
            index: Index::default(),
            catalog: SegmentCatalog::default(),
            published: HashMap::new(),
            lost: BTreeSet::new(),
            staging: Staging::start(dir.to_owned(), capacity)?,
            merger: Merger::new(dir.to_owned(), capacity),
        };
        let chunks = published.iter().flat_map(|(_, inventory)| inventory.iter());
        let mut wanted: HashMap<_, _> =
            chunks.map(|chunk| (chunk.name().hash, Arc::downgrade(chunk))).collect();
        for segment in load(dir).with_context(|| format!("cannot list {}", dir.display()))? {
            writer.catalog.add(segment, |hash| wanted.remove(&hash));
        }
        writer.catalog.collect_garbage();
        if !wanted.is_empty() {
            tracing::info!("indexing {} chunks that the index does not have", wanted.len());
        }
        let (mut prepared, mut skipped) = (Vec::new(), Vec::new());
        for (outcome, (scope, inventory)) in
            writer.prepare(&published, false).into_iter().zip(published)
        {
            match outcome {
                Ok(()) => prepared.push((scope, inventory)),
                Err(PrepareError::Unreadable(_, error)) => skipped.push((scope, error)),
                Err(error) => bail!(anyhow!(error).context("cannot rebuild the index")),
            }
        }
        writer.lost = skipped.iter().map(|(scope, _)| scope.clone()).collect();
        writer.publish(prepared);
        Ok((writer, skipped))
    }

    pub fn index(&self) -> Index {
        self.index.clone()
    }

    /// Starts indexing a chunk without making it visible to queries. Blocks only if the queue is
    /// full.
    pub fn stage(&mut self, stored: &Arc<StoredChunk>, chunk: Chunk) {
        if !self.is_indexed_or_staged(stored) {
            self.staging.add(stored, chunk, &mut self.catalog);
        }
    }

    /// Ensures that all chunks of each inventory are in segments, where they stay as long as they
    /// are referenced. With `check_ids`, rejects an inventory that has a duplicate id.
    pub fn prepare(
        &mut self,
        inventories: &[(Scope, Inventory)],
        check_ids: bool,
    ) -> Vec<Result<(), PrepareError>> {
        self.staging.collect(&mut self.catalog);
        let staged: Vec<_> =
            inventories.iter().map(|(_, chunks)| self.stage_missing(chunks)).collect();
        if !inventories.iter().all(|(_, chunks)| self.is_fully_indexed(chunks)) {
            self.staging.flush(&mut self.catalog);
        }
        let outcomes = staged.into_iter().zip(inventories).map(|(staged, (_, chunks))| {
            staged?;
            if !self.is_fully_indexed(chunks) {
                return Err(PrepareError::Storage(self.staging.failure().to_owned()));
            }
            match check_ids.then(|| self.catalog.find_duplicate_id(chunks)) {
                None | Some(Ok(None)) => Ok(()),
                Some(Ok(Some(id))) => Err(PrepareError::DuplicateId(id)),
                Some(Err(error)) => Err(PrepareError::Storage(format!("{error:#}"))),
            }
        });
        outcomes.collect()
    }

    /// Atomically replaces inventories, which must have been prepared. An empty inventory needs no
    /// preparation, and removes its scope.
    pub fn publish(&mut self, changes: Vec<(Scope, Inventory)>) {
        for (scope, inventory) in changes {
            self.lost.remove(&scope);
            for chunk in self.published.remove(&scope).unwrap_or_default().iter() {
                self.catalog.unpublish(chunk.name().hash);
            }
            inventory.iter().for_each(|chunk| self.catalog.publish(chunk));
            if !inventory.is_empty() {
                self.published.insert(scope, inventory);
            }
        }
        self.merger.collect(&mut self.catalog);
        self.swap_snapshot();
        self.catalog.collect_garbage();
        self.merger.start(&self.catalog);
    }

    /// Frees unreferenced chunks and segments, and advances merges and repairs. Call it about once
    /// a second.
    pub fn maintain(&mut self) {
        self.catalog.check_files();
        self.staging.collect(&mut self.catalog);
        if self.staging.is_abandoned() {
            self.staging.flush(&mut self.catalog);
        }
        if self.merger.collect(&mut self.catalog) {
            self.swap_snapshot();
        }
        self.catalog.collect_garbage();
        self.merger.start(&self.catalog);
    }

    #[cfg(any(test, feature = "testing"))]
    pub(super) fn is_merging(&self) -> bool {
        self.merger.is_running()
    }

    fn swap_snapshot(&self) {
        let mut snapshot = self.catalog.snapshot();
        snapshot.lost.clone_from(&self.lost);
        self.index.swap(snapshot);
    }

    fn is_indexed_or_staged(&mut self, chunk: &Arc<StoredChunk>) -> bool {
        self.catalog.refresh_handle(chunk) || self.staging.refresh_handle(chunk)
    }

    fn is_fully_indexed(&self, chunks: &Inventory) -> bool {
        chunks.iter().all(|chunk| self.catalog.contains(chunk.name().hash))
    }

    fn stage_missing(&mut self, chunks: &Inventory) -> Result<(), PrepareError> {
        for stored in chunks.iter() {
            if !self.is_indexed_or_staged(stored) {
                let unreadable = |error| PrepareError::Unreadable(stored.name().hash, error);
                self.staging.add(stored, stored.read().map_err(unreadable)?, &mut self.catalog);
            }
        }
        Ok(())
    }
}

/// Opens the intact segments and deletes the others. Returns the largest first, so that a merged
/// segment is preferred to inputs that a crash left behind.
fn load(dir: &Path) -> std::io::Result<Vec<Segment>> {
    let mut segments = Vec::new();
    for file in fs::read_dir(dir)? {
        let path = file?.path();
        if path.extension().is_none_or(|extension| extension != EXTENSION) {
            continue;
        }
        match Segment::open(&path) {
            Ok(segment) => segments.push(segment),
            Err(error) => {
                tracing::warn!("{} will be built again from the chunks: {error:#}", path.display());
                catalog::delete(&path);
            }
        }
    }
    segments.sort_by_key(|segment| Reverse(segment.docs()));
    Ok(segments)
}
