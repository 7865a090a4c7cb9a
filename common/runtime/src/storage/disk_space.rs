//! The size and free space of a file system.

use std::path::Path;

use nix::sys::statvfs::statvfs;

/// As in `df`, the blocks that are reserved for root count as neither used nor available.
#[derive(Debug, Clone, Copy)]
pub struct DiskSpace {
    pub used_blocks: u64,
    pub available_blocks: u64,
    total_blocks: u64,
    block_bytes: u64,
}

impl DiskSpace {
    /// Measures the file system that holds `path`.
    pub fn of(path: impl AsRef<Path>) -> nix::Result<Self> {
        let disk = statvfs(path.as_ref())?;
        Ok(Self {
            used_blocks: disk.blocks().saturating_sub(disk.blocks_free()),
            available_blocks: disk.blocks_available(),
            total_blocks: disk.blocks(),
            block_bytes: disk.fragment_size(),
        })
    }

    pub fn total_bytes(self) -> u64 {
        self.total_blocks * self.block_bytes
    }

    pub fn available_bytes(self) -> u64 {
        self.available_blocks * self.block_bytes
    }
}
