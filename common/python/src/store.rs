//! Directories that are named by the hash of their files, and shared between processes.
//!
//! One appears whole, by a rename. A process holds a shared lock on each that it uses.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_runtime::storage;

/// Contents by relative path, such as `_modules/x.py`.
pub type Files = BTreeMap<String, Vec<u8>>;

/// The link to the directory that was last synced.
const CURRENT: &str = "current";

/// A directory that is neither current nor in use is deleted at this age.
const KEPT_FOR: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone)]
pub(crate) struct Store {
    pub(crate) dir: PathBuf,
}

/// A directory that no process deletes while this exists.
#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) path: PathBuf,
    lock: File,
}

impl Lease {
    pub(crate) fn is_intact(&self) -> bool {
        let both = self.path.metadata().ok().zip(self.lock.metadata().ok());
        both.is_some_and(|(named, held)| named.ino() == held.ino())
    }
}

/// Hashes a list of names and contents.
pub(crate) fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().to_hex()[..32].to_owned()
}

impl Store {
    pub(crate) fn open(&self, id: &str) -> Result<Option<Lease>> {
        let path = self.dir.join(id);
        match File::open(&path).and_then(|lock| lock.lock_shared().map(|()| lock)) {
            Ok(lock) => Ok(Some(Lease { path, lock }).filter(Lease::is_intact)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot open {}", path.display())),
        }
    }

    /// Opens the directory `id`, and first writes it if it is missing.
    pub(crate) fn install(&self, id: &str, files: &[(&str, &[u8])]) -> Result<Lease> {
        if let Some(lease) = self.open(id)? {
            return Ok(lease);
        }
        storage::private_dir(&self.dir)?;
        self.remove_unused();
        let path = self.dir.join(id);
        self.write(&path, files).with_context(|| format!("cannot write {}", path.display()))?;
        self.open(id)?.with_context(|| format!("{} has been deleted", path.display()))
    }

    fn write(&self, path: &Path, files: &[(&str, &[u8])]) -> Result<()> {
        let scratch = tempfile::tempdir_in(&self.dir)?;
        let mut dirs = vec![scratch.path().to_owned()];
        for (name, content) in files {
            let is_inside =
                Path::new(name).components().all(|it| matches!(it, Component::Normal(_)));
            ensure!(is_inside, "{name:?} is not a path inside the tree");
            let path = scratch.path().join(name);
            let dir = path.parent().expect("it is in a directory");
            storage::private_dir(dir)?;
            if !dirs.iter().any(|known| known == dir) {
                dirs.push(dir.to_owned());
            }
            let mut file = storage::private_file().create_new(true).open(&path)?;
            file.write_all(content)?;
            file.sync_data()?;
        }
        dirs.iter().try_for_each(|dir| storage::sync_dir(dir))?;
        match fs::rename(scratch.path(), path) {
            // Another process may have written the same files meanwhile.
            Err(error) if !path.is_dir() => Err(error.into()),
            _ => Ok(storage::sync_dir(&self.dir)?),
        }
    }

    fn remove_unused(&self) {
        let current = self.current();
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let is_old_dir = entry.metadata().is_ok_and(|it| {
                let age = it.modified().ok().and_then(|time| time.elapsed().ok());
                it.is_dir() && age > Some(KEPT_FOR)
            });
            if is_old_dir
                && entry.file_name().to_str() != current.as_deref()
                && let Ok(lock) = File::open(entry.path())
                && lock.try_lock().is_ok()
                && let Ok(scratch) = tempfile::tempdir_in(&self.dir)
            {
                // It loses its name first, so that an interruption leaves no partial directory.
                let _ = fs::rename(entry.path(), scratch.path().join("unused"));
            }
        }
    }

    pub(crate) fn current(&self) -> Option<String> {
        fs::read_link(self.dir.join(CURRENT)).ok()?.into_os_string().into_string().ok()
    }

    pub(crate) fn set_current(&self, id: Option<&str>) -> Result<()> {
        let path = self.dir.join(CURRENT);
        let Some(target) = id else { return storage::remove(&path) };
        if self.current().as_deref() == id {
            return Ok(());
        }
        let replace = || {
            let scratch = tempfile::tempdir_in(&self.dir)?;
            let link = scratch.path().join(CURRENT);
            symlink(target, &link)?;
            fs::rename(link, &path)?;
            storage::sync_dir(&self.dir)
        };
        replace().with_context(|| format!("cannot write {}", path.display()))
    }
}
