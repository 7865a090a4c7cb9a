//! Opens a redb file, and makes sure that it is whole. redb checks no page when it reads one.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use redb::backends::FileBackend;
use redb::{Builder, Database, DatabaseError, StorageError};

const DAMAGED: &str = "it is damaged";

/// A new database gets its name once it is on disk, so an empty file is never taken for a new one.
pub fn open_or_make(builder: &Builder, path: &Path) -> Result<Database> {
    if !path.try_exists()? {
        let make = |file| Ok(builder.create_with_backend(FileBackend::new(file))?);
        return super::publish(path, make, |draft| fs::hard_link(draft, path));
    }
    ensure!(path.metadata()?.len() > 0, "{DAMAGED}: it is empty");
    Ok(builder.open(path)?)
}

/// Reads all of it. Commit in two phases, or a damaged last commit is taken for one that a crash cut
/// off, and is dropped in silence.
pub fn open_whole(
    cache_bytes: usize,
    open: impl FnOnce(&Builder) -> Result<Database>,
) -> Result<Database> {
    match open(Builder::new().set_cache_size(cache_bytes).set_check_integrity_on_open(true)) {
        Err(error)
            if matches!(
                error.downcast_ref(),
                Some(DatabaseError::Storage(StorageError::Corrupted(_)))
            ) =>
        {
            Err(error).context(DAMAGED)
        }
        other => other,
    }
}
