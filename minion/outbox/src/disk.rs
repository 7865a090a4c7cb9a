//! The queue's real file system and clocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_runtime::storage;
use brine_wire::minion::events::ClockReading;

use super::queue::{QueueIo, SharedFile};

/// The outbox directory. It must be on a local file system, where concurrent appends do not
/// interleave.
pub(super) struct DiskIo(pub(super) PathBuf);

impl QueueIo for DiskIo {
    type File = File;

    fn list(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.0)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn open(&self, name: &str) -> io::Result<Option<File>> {
        if_found(storage::private_file().append(true).open(self.0.join(name)))
    }

    fn create(&self, name: &str, bytes: &[u8]) -> Result<()> {
        storage::create(&self.0.join(name), bytes)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        if_found(fs::remove_file(self.0.join(name))).map(drop)
    }

    fn sync(&self) -> io::Result<()> {
        storage::sync_dir(&self.0)
    }

    fn random<const N: usize>(&self) -> [u8; N] {
        brine_wire::random()
    }
}

impl SharedFile for File {
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let end = range.end.min(self.metadata()?.len());
        let mut bytes = vec![0; end.saturating_sub(range.start) as usize];
        self.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    /// Uses a single `write`, since another process could append between two.
    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let mut file = self;
        if file.write(bytes)? < bytes.len() {
            Err(nix::errno::Errno::ENOSPC.into())
        } else {
            Ok(())
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// Reads the clocks. A `run` is one boot of the host, so all its processes share a monotonic clock.
/// If `/proc` is unavailable, a run is this process.
pub(super) fn now() -> ClockReading {
    static START: LazyLock<(u64, Duration, Instant)> = LazyLock::new(|| {
        let per_process = || (u64::from_le_bytes(brine_wire::random()), Duration::ZERO);
        let (run, uptime) = boot().unwrap_or_else(per_process);
        (run, uptime, Instant::now())
    });
    let (run, uptime, start) = *START;
    ClockReading {
        run,
        steady: (uptime + start.elapsed()).as_micros() as u64,
        wall: Timestamp::now().0,
    }
}

fn boot() -> Option<(u64, Duration)> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.replace('-', "");
    let seconds = fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
    Some((u64::from_str_radix(id.get(..16)?, 16).ok()?, Duration::try_from_secs_f64(seconds).ok()?))
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
