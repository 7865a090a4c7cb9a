//! Opens redb files, with an integrity check: redb does not verify a page when it reads one.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use redb::backends::FileBackend;
use redb::{Builder, Database, DatabaseError, StorageError};

use super::AtomicFile;

const DAMAGED: &str = "it is damaged";

/// Why a database could not be opened. [`open_verified`] needs redb's own error to recognise
/// corruption.
#[derive(Debug)]
pub enum OpenError {
    Redb(DatabaseError),
    Other(anyhow::Error),
}

impl From<DatabaseError> for OpenError {
    fn from(error: DatabaseError) -> Self {
        Self::Redb(error)
    }
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        Self::Other(error.into())
    }
}

// Unwraps instead of implementing `Error`, so that the chain of causes keeps the original error.
impl From<OpenError> for anyhow::Error {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Redb(error) => error.into(),
            OpenError::Other(error) => error,
        }
    }
}

/// Opens or creates a database. A new one gets its name only once it is on disk, so an empty
/// file is always an error.
pub fn open_or_create(builder: &Builder, path: &Path) -> Result<Database, OpenError> {
    if !path.try_exists()? {
        let create = || {
            let file = AtomicFile::create(path)?;
            let database =
                builder.create_with_backend(FileBackend::new(file.file().try_clone()?))?;
            file.commit_new()?;
            anyhow::Ok(database)
        };
        let created = create().with_context(|| format!("cannot write {}", path.display()));
        return created.map_err(OpenError::Other);
    }
    if path.metadata()?.len() == 0 {
        return Err(OpenError::Other(anyhow!("{DAMAGED}: it is empty")));
    }
    Ok(builder.open(path)?)
}

/// Opens a database and verifies every page. Writers must use two-phase commit: otherwise a corrupt
/// last commit looks like one interrupted by a crash, and is dropped silently.
pub fn open_verified(
    cache_bytes: usize,
    open: impl FnOnce(&Builder) -> Result<Database, OpenError>,
) -> Result<Database> {
    match open(Builder::new().set_cache_size(cache_bytes).set_check_integrity_on_open(true)) {
        Err(OpenError::Redb(error @ DatabaseError::Storage(StorageError::Corrupted(_)))) => {
            Err(error).context(DAMAGED)
        }
        other => Ok(other?),
    }
}
