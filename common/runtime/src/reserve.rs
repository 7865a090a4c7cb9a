//! Disk space reserved in a file, so that the master can still start and change keys when the disk
//! is full.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use nix::fcntl::posix_fallocate;

use crate::locked::Locked;
use crate::storage::{self, DiskSpace};

pub const FILE: &str = "reserve";

/// The reserve is a sixteenth of the disk, up to this size.
const MAX_BYTES: u64 = 32 << 20;

/// The reserve shrinks and grows in steps of this size.
const STEP_BYTES: u64 = 64 << 10;

/// The reserve file and its target size.
static RESERVE: Mutex<Option<(File, u64)>> = Mutex::new(None);

static IS_OPEN_TO_ALL: AtomicBool = AtomicBool::new(false);

/// Opens the reserve. Until the first [`refill`], every database write may use it.
pub fn open(data: &Path) -> Result<()> {
    let path = data.join(FILE);
    let file = storage::private_file().create(true).open(&path);
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    let disk = DiskSpace::of(&path)?;
    *RESERVE.locked() = Some((file, MAX_BYTES.min(disk.total_bytes() / 16)));
    IS_OPEN_TO_ALL.store(true, Ordering::Relaxed);
    Ok(())
}

pub fn is_open_to_all() -> bool {
    IS_OPEN_TO_ALL.load(Ordering::Relaxed)
}

/// Grows the reserve back to its target size, as far as free space allows.
pub fn refill() {
    IS_OPEN_TO_ALL.store(false, Ordering::Relaxed);
    let Some((file, wanted)) = &*RESERVE.locked() else { return };
    let Ok(size) = file.metadata().map(|it| it.len()) else { return };
    for offset in (size..*wanted).step_by(STEP_BYTES as usize) {
        if posix_fallocate(file, offset as _, STEP_BYTES as _).is_err() {
            return;
        }
    }
}

/// Runs `write`. While it fails because the disk is full, frees part of the reserve and retries.
pub fn with_reserve<T, E: IsDiskFull>(write: impl Fn() -> Result<T, E>) -> Result<T, E> {
    loop {
        match write() {
            Err(error) if error.is_disk_full() && release() => {}
            outcome => return outcome,
        }
    }
}

/// Frees one step of the reserve. Returns false if none was left.
fn release() -> bool {
    let Some((file, _)) = &*RESERVE.locked() else { return false };
    let size = file.metadata().map_or(0, |it| it.len());
    size > 0 && file.set_len(size.saturating_sub(STEP_BYTES)).is_ok()
}

pub trait IsDiskFull {
    fn is_disk_full(&self) -> bool;
}

impl IsDiskFull for io::Error {
    fn is_disk_full(&self) -> bool {
        matches!(self.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }
}

impl IsDiskFull for anyhow::Error {
    fn is_disk_full(&self) -> bool {
        self.chain().filter_map(|it| it.downcast_ref()).any(io::Error::is_disk_full)
    }
}
