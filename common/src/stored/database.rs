//! Opens a redb file, and makes sure that it is whole. redb checks no page when it reads one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow};
use redb::{Builder, Database, DatabaseError, StorageError};

use crate::panics;

const DAMAGED: &str = "it is damaged";

/// Reads all of it. Commit in two phases, or a damaged last commit is taken for one that a crash cut
/// off, and is dropped in silence.
pub fn open_whole(
    cache_bytes: usize,
    open: impl FnOnce(&Builder) -> Result<Database>,
) -> Result<Database> {
    let (mut builder, was_repaired) = (Builder::new(), Arc::new(AtomicBool::new(false)));
    let repairing = was_repaired.clone();
    builder
        .set_cache_size(cache_bytes)
        .set_repair_callback(move |_| repairing.store(true, Relaxed));
    let opened = panics::contain(|| {
        let mut database = open(&builder)?;
        // A repair has checked every page already.
        if !was_repaired.load(Relaxed) {
            database.check_integrity()?;
        }
        anyhow::Ok(database)
    });
    match opened.map_err(|_| anyhow!(DAMAGED))? {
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
