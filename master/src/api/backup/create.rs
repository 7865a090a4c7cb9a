//! Creates a point-in-time backup of the master's key and data.
//!
//! Database writes are blocked while the files are copied, so the copy is crash-consistent and
//! opens like a database after a crash. Chunks are immutable, so most are copied before writes are
//! blocked.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::Paths;
use brine_runtime::{database, storage};
use brine_wire::{ChunkRef, Scope};
use serde::Serialize;

use super::copy::{CHUNKS, copy_directory, copy_file, sync_all};
use super::staging::StagingDir;
use super::verify::{damaged_chunks, verify};
use super::{BACKUPS, MASTER_KEY, timestamp_name};
use crate::cluster::membership::copy_rotated_keys;

#[derive(Serialize)]
pub(crate) struct Backup {
    path: PathBuf,
    bytes: u64,
    /// How long the master's writes were blocked, in seconds.
    paused: f64,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BackupError {
    /// These chunks are damaged in the master's own data. A later backup can succeed once they have
    /// been fetched again.
    #[error("{error:#}")]
    DamagedChunks { names: Vec<(Scope, ChunkRef)>, error: anyhow::Error },
    #[error(transparent)]
    Other(anyhow::Error),
}

/// Creates a backup, blocking the thread. The directory gets its final name only after it is
/// verified and synced.
pub(crate) fn create(paths: &Paths, path: Option<PathBuf>) -> Result<Backup, BackupError> {
    let mut damaged = Vec::new();
    write_verified(paths, path, &mut damaged).map_err(|error| match damaged.is_empty() {
        true => BackupError::Other(error),
        false => BackupError::DamagedChunks { names: damaged, error },
    })
}

/// Fills `damaged` if it fails because of damaged chunks.
fn write_verified(
    paths: &Paths,
    path: Option<PathBuf>,
    damaged: &mut Vec<(Scope, ChunkRef)>,
) -> Result<Backup> {
    let path = path.unwrap_or_else(|| paths.data.join(BACKUPS).join(timestamp_name()));
    ensure!(
        path.is_absolute() && path.file_name().is_some(),
        "the master writes the backup, so give the absolute path of a new directory"
    );
    ensure!(path.symlink_metadata().is_err(), "{} exists; name a new directory", path.display());
    let parent = path.parent().unwrap_or(&path);
    let error_context = || format!("cannot write the backup {}", path.display());
    storage::private_dir(&paths.data.join(BACKUPS))?;
    let real = parent.ancestors().find_map(|dir| dir.canonicalize().ok()).unwrap_or_default();
    let is_within = |dir: &Path| dir.canonicalize().is_ok_and(|it| real.starts_with(it));
    ensure!(
        is_within(&paths.data.join(BACKUPS)) || !is_within(&paths.data),
        "a backup cannot be inside the data directory that it copies; omit the path, or name another"
    );

    let mut publish = || {
        storage::private_dir(parent)?;
        let staging = StagingDir::beside(&path, &paths.data)?;
        let paused = write(paths, &staging.path)?;
        let verified = damaged_chunks(&staging.path).and_then(|found| {
            *damaged = found;
            if let Some((scope, _)) = damaged.first() {
                bail!("the inventory {scope} has a damaged chunk");
            }
            verify(&staging.path)
        });
        verified
            .inspect_err(|_| database::scan_for_corruption())
            .context("the master's data is damaged")?;
        let bytes = sync_all(&staging.path)?;
        fs::rename(&staging.path, &path).and_then(|()| storage::sync_dir(parent))?;
        anyhow::Ok(Backup { path: path.clone(), bytes, paused })
    };
    publish().with_context(error_context)
}

/// Copies the key and data to `to`. Returns how many seconds writes were blocked.
fn write(paths: &Paths, to: &Path) -> Result<f64> {
    let data = to.join("data");
    for directory in [&to.join("pki"), &data, &data.join("registry")] {
        storage::private_dir(directory)?;
    }
    copy_file(&paths.pki.join(MASTER_KEY), &to.join("pki").join(MASTER_KEY))?;
    copy_directory(&paths.data, &data, Path::new(CHUNKS))?;
    let (began, _frozen) = (Instant::now(), database::freeze());
    copy_directory(&paths.data, &data, Path::new(""))?;
    copy_rotated_keys(&paths.pki, &to.join("pki"))?;
    Ok(began.elapsed().as_millis() as f64 / 1e3)
}
