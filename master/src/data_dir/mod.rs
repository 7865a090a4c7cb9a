//! The master's data directory: the names of its files, its lock, its [`stamp`] and [`store_id`],
//! and each store's share of the [`disk`].

pub(crate) mod disk;
pub(crate) mod stamp;
pub(crate) mod store_id;

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use brine_runtime::storage;

pub(crate) const KEYS: &str = "keys.redb";
pub(crate) const REGISTRY: &str = "registry/registry.redb";
pub(crate) const JOBS: &str = "banks/jobs.redb";
pub(crate) const MINE: &str = "banks/mine.redb";
pub(crate) const AUDIT: &str = "audit/audit.redb";
/// It exists once there has been a token.
pub(crate) const TOKENS: &str = "tokens.redb";
pub(crate) const STORE_ID: &str = "store-id";

/// Databases that cannot be reset, because peers and minions rely on what the master has
/// acknowledged. They are created before the store id.
pub(crate) const ESSENTIAL: [&str; 3] = [KEYS, "consensus.redb", "events/events.redb"];

/// The databases that `brine-master --reset` can empty, as (argument, file).
pub(crate) const RESETTABLE: [(&str, &str); 4] =
    [("audit", AUDIT), ("jobs", JOBS), ("mine", MINE), ("registry", REGISTRY)];

/// A marker directory that exists while a restore has moved only some of the files.
pub(crate) const RESTORING: &str = "restoring";

/// The databases that must exist. The pillar cache can be rebuilt, and release 0.1.0 has no audit
/// log.
pub(crate) fn databases() -> impl Iterator<Item = &'static str> {
    ESSENTIAL.into_iter().chain(RESETTABLE.map(|(_, file)| file)).filter(|file| *file != AUDIT)
}

/// Locks the data directory until the returned file is closed.
pub(crate) fn lock(data: &Path) -> Result<File> {
    // A backup made by release 0.1.0 is recognisable only by its missing lock file, so check before
    // locking creates one.
    let has = |name| data.join(name).exists();
    let is_backup = has(STORE_ID) && !has("lock") && !has(stamp::FILE);
    let lock = storage::lock(data, "brine-master")?;
    if is_backup {
        stamp::mark_as_copy(data)?;
    }
    Ok(lock)
}
