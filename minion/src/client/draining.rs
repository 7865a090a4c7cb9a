//! Tells whether a stopped daemon is still finishing its jobs.

use std::path::Path;

use brine_runtime::storage::try_lock;

/// The lock file in the data directory that a daemon holds from SIGTERM onwards.
pub(crate) const DRAINING_LOCK: &str = "leaving";

/// Whether a stopped daemon is still finishing its jobs.
pub(crate) fn is_draining(data: &Path) -> bool {
    is_locked(&data.join(DRAINING_LOCK))
}

pub(crate) fn is_locked(path: &Path) -> bool {
    matches!(try_lock(path), Ok(None))
}
