//! Divides disk space among the master's stores.

use std::path::Path;

use brine_runtime::storage::DiskSpace;

/// The size that a store may reach however full the disk is.
const MIN_LIMIT: u64 = 2 << 20;

/// The current size limit of a store in `dir`: `setting`, or less if the disk is filling up.
///
/// A store may grow to a quarter of its own size plus the free space, which leaves most of the
/// space to the others. A store above that share stops growing but need not shrink, so no data is
/// evicted because another program filled the disk.
pub(crate) fn limit(dir: &Path, setting: u64, used: u64) -> u64 {
    let Ok(disk) = DiskSpace::of(dir) else { return setting };
    let free = disk.available_bytes();
    setting.min(((used + free) / 4).max(used).max(MIN_LIMIT))
}
