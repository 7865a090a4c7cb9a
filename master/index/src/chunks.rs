//! The chunk store: every chunk that a manifest, the history, an open register window or a running
//! query references.
//!
//! A reference is an `Arc<StoredChunk>`. Once the last one is dropped, the next
//! [`ChunkStore::reclaim`] deletes the chunk, so no other reference counting is needed.
//!
//! Each body is stored with a trailing CRC-32. A chunk that fails a read is marked *damaged*:
//! existing references stay valid, but lookups miss it until its body is stored again.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use brine_runtime::database::Database;
use brine_runtime::locked::Locked;
use brine_runtime::storage::{self, Format};
use brine_runtime::writes;
use brine_wire::{Chunk, ChunkHash, ChunkRef, Scope, codec};
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format::REGISTRY;

const METADATA: TableDefinition<[u8; 32], &[u8]> = TableDefinition::new("chunks");
const BODIES: TableDefinition<[u8; 32], &[u8]> = TableDefinition::new("small_bodies");

/// Bodies up to this size are stored in the database, so that thousands of small inventories do not
/// each need a file and an fsync. Larger ones are files, whose space is freed as soon as they are
/// deleted.
const MAX_INLINE_BYTES: usize = 15 << 10;

#[derive(Serialize, Deserialize)]
struct ChunkMeta {
    scope: Scope,
    records: u32,
    in_file: bool,
    /// See [`disk_size`]. 0 in entries written by release 0.1.0.
    #[serde(default)]
    size: u64,
}

struct ChunkStoreInner {
    database: Database,
    files: PathBuf,
    released: Mutex<Vec<(ChunkHash, bool)>>,
    found_damage: AtomicBool,
}

impl ChunkStoreInner {
    fn path(&self, hash: ChunkHash) -> PathBuf {
        self.files.join(hash.to_string())
    }
}

/// A chunk on disk. It is not deleted while this value exists.
pub struct StoredChunk {
    name: ChunkRef,
    meta: ChunkMeta,
    size: OnceLock<u64>,
    damaged: AtomicBool,
    last_used: Mutex<Instant>,
    inner: Arc<ChunkStoreInner>,
}

impl StoredChunk {
    pub fn name(&self) -> ChunkRef {
        self.name
    }

    pub fn scope(&self) -> &Scope {
        &self.meta.scope
    }

    /// See [`disk_size`].
    pub fn size(&self) -> u64 {
        *self.size.get_or_init(|| match self.meta.size {
            0 => self.load().map_or(0, |body| disk_size(&body)),
            size => size,
        })
    }

    /// What the chunk takes on disk without an index, or slightly more.
    pub fn stored_size(&self) -> u64 {
        match self.meta.in_file {
            true => fs::metadata(self.inner.path(self.name.hash)).map_or(0, |file| file.len()),
            false => self.size().min(MAX_INLINE_BYTES as u64),
        }
    }

    /// Reads, unpacks and verifies the chunk.
    pub fn read(&self) -> Result<Chunk> {
        Chunk::open(self.scope(), self.name, &self.body()?)
            .map_err(|why| self.mark_damaged(why.into()))
    }

    /// Reads the body in its wire encoding and verifies its checksum.
    pub fn body(&self) -> Result<Vec<u8>> {
        self.load().map_err(|why| self.mark_damaged(why))
    }

    pub fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::Relaxed)
    }

    /// Records that a distributed query used the chunk and may need it again.
    pub fn touch(&self) {
        *self.last_used.locked() = Instant::now();
    }

    pub fn idle_for(&self, now: Instant) -> Duration {
        now.saturating_duration_since(*self.last_used.locked())
    }

    fn load(&self) -> Result<Vec<u8>> {
        let hash = self.name.hash;
        let bytes = if self.meta.in_file {
            storage::read(&self.inner.path(hash))?
        } else {
            self.inner.database.read(|transaction| {
                Ok(transaction.open_table(BODIES)?.get(hash.0)?.map(|body| body.value().to_vec()))
            })?
        };
        let mut body = bytes.context("it is missing")?;
        let stored = body.split_off(body.len().saturating_sub(4));
        ensure!(stored == checksum(&body), "its checksum is wrong");
        Ok(body)
    }

    fn mark_damaged(&self, why: anyhow::Error) -> anyhow::Error {
        let error = why.context(format!(
            "chunk {} of {} is damaged, and will be requested again",
            self.name.hash,
            self.scope()
        ));
        if !self.damaged.swap(true, Ordering::Relaxed) {
            tracing::error!("{error:#}");
            self.inner.found_damage.store(true, Ordering::Release);
        }
        error
    }
}

impl Drop for StoredChunk {
    fn drop(&mut self) {
        let mut released = self.inner.released.locked();
        released.push((self.name.hash, self.meta.in_file));
    }
}

/// A verified chunk to be stored.
pub struct NewChunk<'a> {
    pub scope: &'a Scope,
    pub name: ChunkRef,
    pub body: &'a [u8],
}

/// The store's single writer.
pub struct ChunkStore {
    inner: Arc<ChunkStoreInner>,
    chunks: HashMap<ChunkHash, Weak<StoredChunk>>,
}

impl ChunkStore {
    /// Opens the store and returns all of its chunks. Any that the caller drops are deleted.
    pub fn open(dir: &Path) -> Result<(Self, Vec<Arc<StoredChunk>>)> {
        let files = dir.join("chunks");
        storage::private_dir(&files)?;
        let database = Database::open(&dir.join("registry.redb"), FORMAT, |transaction, _| {
            transaction.open_table(METADATA)?;
            transaction.open_table(BODIES)?;
            Ok(())
        })?;
        let entries = database.read(|transaction| {
            let table = transaction.open_table(METADATA)?;
            let rows = table.iter()?.map(|row| {
                let (hash, entry) = row?;
                Ok((ChunkHash(hash.value()), codec::decode::<ChunkMeta>(entry.value())?))
            });
            rows.collect::<Result<HashMap<_, _>>>()
        })?;
        let present = remove_orphan_files(&files, |hash| entries.contains_key(&hash))?;
        let inner = ChunkStoreInner {
            database,
            files,
            released: Mutex::default(),
            found_damage: false.into(),
        };
        let mut store = Self { inner: Arc::new(inner), chunks: HashMap::new() };
        let chunks: Vec<_> =
            entries.into_iter().map(|(hash, entry)| store.track(hash, entry)).collect();
        // Not logged: a crash during `reclaim` leaves entries without files, which nothing
        // references.
        for chunk in &chunks {
            let is_missing = chunk.meta.in_file && !present.contains(&chunk.name.hash);
            chunk.damaged.store(is_missing, Ordering::Relaxed);
        }
        Ok((store, chunks))
    }

    /// The store's database, which also holds the manifests.
    pub fn database(&self) -> &Database {
        &self.inner.database
    }

    /// Finds an undamaged chunk of `scope`. Another scope's chunk is never returned, even if the
    /// hash matches.
    pub fn get(&self, scope: &Scope, name: ChunkRef) -> Option<Arc<StoredChunk>> {
        self.get_including_damaged(scope, name).filter(|chunk| !chunk.is_damaged())
    }

    /// Finds an undamaged chunk in any scope. Use it only for peers, never for minions.
    pub fn find(&self, hash: ChunkHash) -> Option<Arc<StoredChunk>> {
        self.chunks.get(&hash)?.upgrade().filter(|chunk| !chunk.is_damaged())
    }

    pub fn get_including_damaged(&self, scope: &Scope, name: ChunkRef) -> Option<Arc<StoredChunk>> {
        let chunk = self.chunks.get(&name.hash)?.upgrade()?;
        (chunk.scope() == scope && chunk.name == name).then_some(chunk)
    }

    /// Stores chunks durably, with one commit for all of them.
    pub fn put(&mut self, chunks: &[NewChunk<'_>]) -> Result<Vec<Arc<StoredChunk>>> {
        let mut to_write = Vec::new();
        // Create the handles before writing: if the write fails, dropping them cleans up.
        let stored = chunks.iter().map(|new| {
            let existing = self.get_including_damaged(new.scope, new.name);
            let is_intact = existing.as_ref().is_some_and(|chunk| !chunk.is_damaged());
            let chunk = existing.unwrap_or_else(|| {
                let in_file = new.body.len() > MAX_INLINE_BYTES;
                let (records, size) = (new.name.records, disk_size(new.body));
                let entry = ChunkMeta { scope: new.scope.clone(), records, in_file, size };
                self.track(new.name.hash, entry)
            });
            if !is_intact {
                to_write.push((chunk.clone(), new.body));
            }
            chunk
        });
        let stored = stored.collect();
        if !to_write.is_empty() {
            let dir = &self.inner.files;
            let context = || format!("cannot write in {}", dir.display());
            writes::record(dir, self.write_files(&to_write).with_context(context))?;
            self.inner.database.write(|transaction| insert(transaction, &to_write))?;
            to_write.iter().for_each(|(chunk, _)| chunk.damaged.store(false, Ordering::Relaxed));
        }
        Ok(stored)
    }

    /// Whether a chunk was marked damaged since the last call.
    pub fn take_damage_flag(&self) -> bool {
        self.inner.found_damage.swap(false, Ordering::Acquire)
    }

    /// Deletes the chunks that are no longer referenced.
    pub fn reclaim(&mut self) -> Result<()> {
        let lock = || self.inner.released.locked();
        let mut released = std::mem::take(&mut *lock());
        // A chunk may have been stored again since it was released.
        released.retain(|(hash, _)| {
            self.chunks.get(hash).is_none_or(|chunk| chunk.strong_count() == 0)
        });
        if released.is_empty() {
            return Ok(());
        }
        // Delete the files first: on a full disk, the commit needs the space that they free.
        for (hash, in_file) in &released {
            self.chunks.remove(hash);
            if *in_file {
                let _ = fs::remove_file(self.inner.path(*hash));
            }
        }
        let deleted = self.inner.database.write(|transaction| {
            let (mut entries, mut bodies) =
                (transaction.open_table(METADATA)?, transaction.open_table(BODIES)?);
            for (hash, _) in &released {
                entries.remove(hash.0)?;
                bodies.remove(hash.0)?;
            }
            Ok(())
        });
        deleted.inspect_err(|_| lock().extend(released))
    }

    fn track(&mut self, hash: ChunkHash, meta: ChunkMeta) -> Arc<StoredChunk> {
        let name = ChunkRef { hash, records: meta.records };
        let (last_used, inner) = (Instant::now().into(), self.inner.clone());
        let chunk = Arc::new(StoredChunk {
            name,
            meta,
            size: OnceLock::new(),
            damaged: false.into(),
            last_used,
            inner,
        });
        self.chunks.insert(hash, Arc::downgrade(&chunk));
        chunk
    }

    /// Writes all files before syncing any, so that the file system can commit them together.
    fn write_files(&self, to_write: &[(Arc<StoredChunk>, &[u8])]) -> std::io::Result<()> {
        recreate_dir(&self.inner.files);
        let mut files = Vec::new();
        for (chunk, body) in to_write.iter().filter(|(chunk, _)| chunk.meta.in_file) {
            // Do not truncate: an existing file already holds this chunk, and a committed entry may
            // refer to it.
            let mut file =
                storage::private_file().create(true).open(self.inner.path(chunk.name.hash))?;
            file.write_all(body)?;
            file.write_all(&checksum(body))?;
            file.set_len(body.len() as u64 + 4)?;
            files.push(file);
        }
        files.iter().try_for_each(fs::File::sync_data)?;
        if files.is_empty() { Ok(()) } else { storage::sync_dir(&self.inner.files) }
    }
}

/// Recreates a directory that was deleted while the master runs. The parent is not recreated: if it
/// is gone, so is the database, and the following write must fail.
pub fn recreate_dir(dir: &Path) {
    if fs::DirBuilder::new().mode(0o700).create(dir).is_ok() {
        let _ = dir.parent().map(storage::sync_dir);
    }
}

fn insert(transaction: &WriteTransaction, to_write: &[(Arc<StoredChunk>, &[u8])]) -> Result<()> {
    let (mut entries, mut bodies) =
        (transaction.open_table(METADATA)?, transaction.open_table(BODIES)?);
    for (chunk, body) in to_write {
        entries.insert(chunk.name.hash.0, codec::encode(&chunk.meta).as_slice())?;
        if !chunk.meta.in_file {
            bodies.insert(chunk.name.hash.0, [body, &checksum(body)[..]].concat().as_slice())?;
        }
    }
    Ok(())
}

/// Estimates a chunk's disk usage: its body, its unpacked size (for the index), and its metadata.
pub fn disk_size(body: &[u8]) -> u64 {
    (body.len() + Chunk::unpacked_len_of(body) + 512) as u64
}

fn checksum(body: &[u8]) -> [u8; 4] {
    crc32fast::hash(body).to_le_bytes()
}

/// Deletes files that a crash left without a database entry, and returns the hashes of the rest.
fn remove_orphan_files(
    files: &Path,
    has_entry: impl Fn(ChunkHash) -> bool,
) -> Result<HashSet<ChunkHash>> {
    let mut present = HashSet::new();
    for file in fs::read_dir(files).with_context(|| format!("cannot list {}", files.display()))? {
        let file = file?;
        match file.file_name().to_str().and_then(ChunkHash::from_hex) {
            Some(hash) if has_entry(hash) => drop(present.insert(hash)),
            Some(_) => fs::remove_file(file.path())?,
            None => {}
        }
    }
    Ok(present)
}
