//! The staging directory that holds a backup until it is complete.
//!
//! It is locked while in use, so an unlocked one was left behind by a killed master.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use brine_runtime::{reserve, storage};

use super::BACKUPS;

const SUFFIX: &str = "partial";

/// Dropping this removes the directory, unless it has been renamed to its final name.
pub(super) struct StagingDir {
    pub(super) path: PathBuf,
    /// A symlink to `path` in the backups directory, so that the next start can find and remove it.
    link: PathBuf,
    _lock: File,
}

impl StagingDir {
    pub(super) fn beside(backup: &Path, data: &Path) -> Result<Self> {
        let token = format!("{:08x}", u32::from_le_bytes(brine_wire::random()));
        let path = backup.with_added_extension(&token).with_added_extension(SUFFIX);
        let link = data.join(BACKUPS).join(format!(".draft.{token}.{SUFFIX}"));
        reserve::with_reserve(|| symlink(&path, &link))?;
        storage::sync_dir(&data.join(BACKUPS))?;
        storage::private_dir(&path)?;
        let lock = storage::lock_dir(&path)?;
        Ok(Self { path, link, _lock: lock })
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
        let _ = fs::remove_file(&self.link);
    }
}

/// Removes the staging directories of interrupted backups. Call this before starting any backup.
pub(crate) fn remove_abandoned(data: &Path) {
    let entries = fs::read_dir(data.join(BACKUPS)).into_iter().flatten().flatten();
    for entry in entries.map(|entry| entry.path()).filter(|path| has_staging_name(path)) {
        let staging = fs::read_link(&entry).unwrap_or(entry.clone());
        let is_abandoned = File::open(&staging).is_ok_and(|it| it.try_lock().is_ok());
        if is_abandoned && has_staging_name(&staging) {
            match fs::remove_dir_all(&staging) {
                Ok(()) => tracing::info!("the unfinished backup {} is removed", staging.display()),
                Err(error) => tracing::warn!("cannot remove {}: {error}", staging.display()),
            }
        }
        if !staging.exists() {
            let _ = fs::remove_file(entry);
        }
    }
}

/// Whether the file name ends in eight hex digits and [`SUFFIX`].
pub(super) fn has_staging_name(path: &Path) -> bool {
    let token = path.file_stem().and_then(|stem| Path::new(stem).extension()?.to_str());
    path.extension().is_some_and(|it| it == SUFFIX)
        && token.is_some_and(|it| it.len() == 8 && it.bytes().all(|it| it.is_ascii_hexdigit()))
}
