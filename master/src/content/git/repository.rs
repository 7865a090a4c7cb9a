//! A bare repository on disk, to which objects are only ever added. The mirror replaces it when it
//! is damaged or has too many packs, and it is deleted when its last reader is done.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use brine_runtime::locked::Locked;
use brine_sls::tree::MAX_BYTES;
use gix_hash::ObjectId;
use gix_object::Find;
use gix_odb::Header;
use tokio::sync::Notify;

/// The object cache is cleared when it exceeds this size.
const CACHE_BYTES: usize = 128 << 20;

pub(super) struct Repository {
    pub(super) path: PathBuf,
    is_damaged: AtomicBool,
    is_replaced: AtomicBool,
    /// Triggers a fetch by the mirror.
    fetch_trigger: Arc<Notify>,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    objects: HashMap<ObjectId, Arc<[u8]>>,
    size: usize,
}

/// The repository's objects as of one fetch.
pub(super) struct Objects {
    pub(super) repository: Arc<Repository>,
    store: Mutex<Option<Arc<gix_odb::Store>>>,
}

impl Repository {
    pub(super) fn at(path: PathBuf, fetch_trigger: &Arc<Notify>) -> Arc<Self> {
        let (is_damaged, is_replaced, cache) = Default::default();
        Arc::new(Self {
            path,
            is_damaged,
            is_replaced,
            fetch_trigger: fetch_trigger.clone(),
            cache,
        })
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.is_damaged.load(Ordering::Relaxed)
    }

    pub(super) fn set_replaced(&self, is_replaced: bool) {
        self.is_replaced.store(is_replaced, Ordering::Relaxed);
    }

    /// Returns the size and mtime of each pack file, to detect later modification.
    pub(super) fn packs(&self) -> Packs {
        let entries = fs::read_dir(self.path.join("objects/pack")).into_iter().flatten().flatten();
        let packs = entries.filter_map(|entry| {
            let name =
                entry.file_name().into_string().ok().filter(|name| name.starts_with("pack-"))?;
            let file = entry.metadata().ok()?;
            Some((name, (file.size(), file.mtime(), file.mtime_nsec())))
        });
        packs.collect()
    }

    /// Removes the lock and temporary files that a killed fetch left. There is only one fetch task,
    /// so no lock is in use.
    pub(super) fn remove_leftovers(&self) {
        remove_leftovers(&self.path);
    }
}

pub(super) type Packs = std::collections::BTreeMap<String, (u64, i64, i64)>;

impl Drop for Repository {
    fn drop(&mut self) {
        if *self.is_replaced.get_mut() {
            // Anything left behind is removed at the next startup.
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

impl Objects {
    pub(super) fn of(repository: Arc<Repository>) -> Arc<Self> {
        Arc::new(Self { repository, store: Mutex::default() })
    }

    /// Reads an object and verifies it against its id.
    pub(super) fn read(&self, id: ObjectId) -> Result<Arc<[u8]>> {
        let cache = || self.repository.cache.locked();
        if let Some(cached) = cache().objects.get(&id) {
            return Ok(cached.clone());
        }
        let bytes = self.load(id).map_err(|error| {
            if !self.repository.is_damaged.swap(true, Ordering::Relaxed) {
                self.repository.fetch_trigger.notify_one();
            }
            error.context("the mirror is damaged, and is being fetched again")
        })?;
        let bytes: Arc<[u8]> = bytes.context("it is larger than the limit of 64 MiB")?.into();
        let Cache { objects, size } = &mut *cache();
        *size += bytes.len() + 100;
        if *size > CACHE_BYTES {
            (*objects, *size) = (HashMap::new(), bytes.len());
        }
        Ok(objects.entry(id).or_insert(bytes).clone())
    }

    /// Unlike [`read`](Self::read), this does not take a missing object for damage.
    pub(super) fn has(&self, id: ObjectId) -> bool {
        self.load(id).is_ok()
    }

    /// Returns `None` if the object is too large.
    fn load(&self, id: ObjectId) -> Result<Option<Vec<u8>>> {
        let (objects, mut buffer) = (self.store(id)?.to_handle_arc(), Vec::new());
        let missing = || format!("object {id} is missing");
        let header =
            objects.try_header(&id).map_err(|why| anyhow!("{why}"))?.with_context(missing)?;
        if header.size() > MAX_BYTES as u64 {
            return Ok(None);
        }
        let object = objects
            .try_find(&id, &mut buffer)
            .map_err(|why| anyhow!("{why}"))?
            .with_context(missing)?;
        ensure!(object.verify_checksum(&id).is_ok(), "object {id} does not match its hash");
        Ok(Some(object.data.to_vec()))
    }

    fn store(&self, sample_id: ObjectId) -> Result<Arc<gix_odb::Store>> {
        let mut store = self.store.locked();
        if let Some(open) = &*store {
            return Ok(open.clone());
        }
        let options = gix_odb::store::init::Options {
            current_dir: Some(self.repository.path.clone()),
            // Leave slots for the packs that later fetches add.
            slots: gix_odb::store::init::Slots::Given(256),
            alloc_limit_bytes: Some(16 * MAX_BYTES),
            ..Default::default()
        };
        let dir = self.repository.path.join("objects");
        let open =
            gix_odb::Store::at_opts(dir, sample_id.kind(), &mut std::iter::empty(), options)?;
        Ok(store.insert(Arc::new(open)).clone())
    }
}

fn remove_leftovers(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_unfinished = name.ends_with(".lock")
            || (dir.ends_with("objects/pack") && !name.starts_with("pack-"));
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_leftovers(&entry.path());
        } else if is_unfinished {
            let _ = fs::remove_file(entry.path());
        }
    }
}
