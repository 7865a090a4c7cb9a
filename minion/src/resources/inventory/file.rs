//! The result of one read of a source: a file of chunks that can be uploaded while it is still
//! being written.
//!
//! The layout is: header, chunk bodies, footer, the footer's checksum (u32) and its length (u64).
//! The file is renamed into place only when complete. Readers that have an older version open keep
//! reading it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Context, Result, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::storage::{AtomicFile, Format};
use brine_wire::minion::register::Totals;
use brine_wire::{Chunk, ChunkRef, Generation, Manifest, ResourceType, Scope, SealedChunk, codec};
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format::INVENTORY;
const TRAILER_BYTES: u64 = 12;

const DAMAGED: &str = "the minion's copy of the inventory is damaged";

pub(super) struct InventoryFile {
    pub(super) generation: Generation,
    scope: Scope,
    file: File,
    chunks: RwLock<Vec<ChunkEntry>>,
    /// Set once the whole source has been read successfully.
    totals: OnceLock<Totals>,
    records_read: AtomicU64,
    /// When this content was first read: the start of the first of the consecutive reads that gave
    /// these records.
    since: AtomicU64,
}

/// A chunk's reference, and the location and checksum of its body in the file.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct ChunkEntry {
    pub(super) name: ChunkRef,
    pub(super) len: u32,
    pub(super) offset: u64,
    pub(super) checksum: u32,
}

#[derive(Serialize, Deserialize)]
struct Footer {
    scope: Scope,
    generation: Generation,
    chunks: Vec<ChunkEntry>,
    #[serde(default)]
    since: u64,
}

impl InventoryFile {
    /// Starts a draft. It is deleted unless the [`AtomicFile`] is given to [`finish`](Self::finish).
    pub(super) fn create_draft(
        dir: &Path,
        scope: &Scope,
        generation: Generation,
    ) -> Result<(Self, AtomicFile)> {
        let path = path(dir, &scope.rtype);
        let begin = || {
            let draft = AtomicFile::create(&path)?;
            let file = draft.file().try_clone()?;
            file.write_all_at(FORMAT.header().as_bytes(), 0).map(|()| (file, draft))
        };
        let (file, draft) = begin().with_context(|| format!("cannot write {}", path.display()))?;
        let (scope, Timestamp(since)) = (scope.clone(), Timestamp::now());
        Ok((Self::new(Footer { scope, generation, chunks: Vec::new(), since }, file), draft))
    }

    /// Opens the file that a previous run saved. An unreadable file is only a warning, since the
    /// source can be read again.
    pub(super) fn open(dir: &Path, scope: &Scope) -> Option<Self> {
        let path = path(dir, &scope.rtype);
        let file = File::open(&path).ok()?;
        let footer = read_footer(&file)
            .inspect_err(|why| tracing::warn!("ignoring {}: {why:#}", path.display()));
        let version = Self::new(footer.ok().filter(|footer| footer.scope == *scope)?, file);
        version.set_totals();
        Some(version)
    }

    pub(super) fn append(&self, chunk: &SealedChunk) -> Result<()> {
        let (len, checksum) = (chunk.body.len() as u32, crc32fast::hash(&chunk.body));
        let chunk_entry = ChunkEntry { name: chunk.name, len, offset: self.end_offset(), checksum };
        self.file
            .write_all_at(&chunk.body, chunk_entry.offset)
            .context("cannot write the inventory to disk")?;
        self.chunks.write().unwrap_or_else(PoisonError::into_inner).push(chunk_entry);
        Ok(())
    }

    /// Writes the footer, syncs, and renames the draft into place.
    pub(super) fn finish(
        &self,
        draft: AtomicFile,
        dir: &Path,
        previous: Option<&Self>,
    ) -> Result<()> {
        if let Some(same) = previous.filter(|it| it.totals() == Some(self.compute_totals())) {
            self.since.store(same.since(), Ordering::Relaxed);
        }
        let footer = Footer {
            scope: self.scope.clone(),
            generation: self.generation,
            chunks: self.chunks().clone(),
            since: self.since(),
        };
        let footer = codec::encode(&footer);
        let (checksum, len) = (crc32fast::hash(&footer), footer.len() as u64);
        let finish = || {
            let trailer = [&footer[..], &checksum.to_le_bytes(), &len.to_le_bytes()].concat();
            self.file.write_all_at(&trailer, self.end_offset())?;
            draft.commit()
        };
        finish().with_context(|| format!("cannot save the inventory in {}", dir.display()))?;
        self.set_totals();
        Ok(())
    }

    pub(super) fn chunks(&self) -> RwLockReadGuard<'_, Vec<ChunkEntry>> {
        self.chunks.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn totals(&self) -> Option<Totals> {
        self.totals.get().copied()
    }

    pub(super) fn since(&self) -> u64 {
        self.since.load(Ordering::Relaxed)
    }

    /// The number of records read so far. It shows progress even between chunks.
    pub(super) fn records_read(&self) -> u64 {
        self.records_read.load(Ordering::Relaxed)
    }

    pub(super) fn set_records_read(&self, records: u64) {
        self.records_read.store(records, Ordering::Relaxed);
    }

    pub(super) fn body(&self, chunk: ChunkEntry) -> Result<Vec<u8>> {
        let mut body = vec![0; chunk.len as usize];
        self.file
            .read_exact_at(&mut body, chunk.offset)
            .context("cannot read the inventory from disk")?;
        ensure!(crc32fast::hash(&body) == chunk.checksum, DAMAGED);
        Ok(body)
    }

    pub(super) fn read(&self, chunk: ChunkEntry) -> Result<Chunk> {
        Chunk::open(&self.scope, chunk.name, &self.body(chunk)?).context(DAMAGED)
    }

    fn new(Footer { scope, generation, chunks, since }: Footer, file: File) -> Self {
        Self {
            generation,
            scope,
            file,
            chunks: RwLock::new(chunks),
            totals: OnceLock::new(),
            records_read: 0.into(),
            since: since.into(),
        }
    }

    fn set_totals(&self) {
        self.totals.get_or_init(|| self.compute_totals());
    }

    fn compute_totals(&self) -> Totals {
        let manifest = Manifest(self.chunks().iter().map(|chunk| chunk.name).collect());
        Totals { count: manifest.count(), manifest: manifest.hash() }
    }

    fn end_offset(&self) -> u64 {
        self.chunks()
            .last()
            .map_or(FORMAT.header().len() as u64, |last| last.offset + u64::from(last.len))
    }
}

/// Removes drafts, and the files of types that are not in `wanted`.
pub(super) fn remove<'a>(dir: &Path, wanted: impl Iterator<Item = &'a ResourceType>) -> Result<()> {
    let wanted: HashSet<_> = wanted.map(|rtype| path(dir, rtype)).collect();
    let remove = || -> std::io::Result<()> {
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            if !wanted.contains(&path) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    };
    remove().with_context(|| format!("cannot clean up {}", dir.display()))
}

fn read_footer(file: &File) -> Result<Footer> {
    let read = |len: u64, before: u64| {
        let offset = before.checked_sub(len).context("it is damaged")?;
        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, offset)?;
        anyhow::Ok(bytes)
    };
    let size = file.metadata()?.len();
    FORMAT.strip(&read(size.min(80), size.min(80))?)?;
    let trailer = read(TRAILER_BYTES, size)?;
    let footer = read(u64::from_le_bytes(trailer[4..].try_into()?), size - TRAILER_BYTES)?;
    ensure!(crc32fast::hash(&footer).to_le_bytes() == trailer[..4], "it is damaged");
    Ok(codec::decode(&footer)?)
}

/// The file is named by a hash, because a type's name is not safe to use as a path.
fn path(dir: &Path, rtype: &ResourceType) -> PathBuf {
    dir.join(&blake3::hash(rtype.as_str().as_bytes()).to_hex()[..32])
}
