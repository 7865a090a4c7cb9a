//! Opens redb files, with an integrity check: redb does not verify a page when it reads one.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use redb::backends::FileBackend;
use redb::{Builder, Database, DatabaseError, StorageError};

use super::AtomicFile;

const DAMAGED: &str = "it is damaged";

/// Opens or creates a database. A new one gets its name only once it is on disk, so an empty
/// file is always an error.
pub fn open_or_create(builder: &Builder, path: &Path) -> Result<Database> {
    if !path.try_exists()? {
        let create = || {
            let file = AtomicFile::create(path)?;
            let database =
                builder.create_with_backend(FileBackend::new(file.file().try_clone()?))?;
            file.commit_new()?;
            anyhow::Ok(database)
        };
        return create().with_context(|| format!("cannot write {}", path.display()));
    }
    ensure!(path.metadata()?.len() > 0, "{DAMAGED}: it is empty");
    Ok(builder.open(path)?)
}

/// Opens a database and verifies every page. Writers must use two-phase commit: otherwise a corrupt
/// last commit looks like one interrupted by a crash, and is dropped silently.
pub fn open_verified(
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
