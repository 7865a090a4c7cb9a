//! redb's storage backend. redb verifies pages only when it opens a file, so this verifies every
//! page read later, and checks that each commit went to the file that the next start will open.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};

use redb::{BackendError, StorageBackend};

use crate::locked::Locked;
use crate::{reserve, storage};

const PAGE_BYTES: usize = 4096;

/// A database file with per-page checksums. It stays open for the life of the master, even while
/// redb is reopened after a failed write.
#[derive(Debug)]
pub(super) struct CheckedFile {
    path: PathBuf,
    file: File,
    /// The device and inode numbers.
    identity: (u64, u64),
    length: AtomicU64,
    /// The CRC-32 of each page when it was written or first read, or 0 if unknown.
    checksums: Mutex<Vec<u32>>,
    damage: OnceLock<String>,
    uses_reserve: bool,
}

impl CheckedFile {
    pub(super) fn open(path: &Path, uses_reserve: bool) -> io::Result<Self> {
        let file = storage::private_file().open(path)?;
        let metadata = file.metadata()?;
        Ok(Self {
            path: path.to_owned(),
            file,
            identity: (metadata.dev(), metadata.ino()),
            length: metadata.len().into(),
            checksums: Mutex::default(),
            damage: OnceLock::new(),
            uses_reserve,
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Fails once corruption has been detected, until the master restarts.
    pub(super) fn check_undamaged(&self) -> io::Result<()> {
        self.damage.get().map_or(Ok(()), |why| Err(io::Error::other(why.as_str())))
    }

    /// Fails if the file has been deleted or replaced at its path.
    pub(super) fn check_not_replaced(&self) -> io::Result<()> {
        match self.path.metadata() {
            Ok(found) if (found.dev(), found.ino()) == self.identity => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Err(io::Error::other("it was deleted or replaced while the master ran")),
        }
    }

    fn check_length(&self) -> io::Result<()> {
        match self.file.metadata()?.len() == self.length.load(SeqCst) {
            true => Ok(()),
            false => Err(self.mark_damaged("another program has changed its length")),
        }
    }

    fn mark_damaged(&self, reason: &str) -> io::Error {
        let why = self.damage.get_or_init(|| {
            tracing::error!("{} is damaged: {reason}", self.path.display());
            format!("it is damaged: {reason}")
        });
        io::Error::other(why.as_str())
    }

    fn write_with(&self, write: impl Fn() -> io::Result<()>) -> io::Result<()> {
        if self.uses_reserve || reserve::is_open_to_all() {
            reserve::with_reserve(write)
        } else {
            write()
        }
    }
}

/// Adapts a shared [`CheckedFile`] to redb's `StorageBackend`.
#[derive(Debug)]
pub(super) struct Backend(pub(super) Arc<CheckedFile>);

impl Backend {
    pub(super) fn read_all(&self) -> Result<(), BackendError> {
        let mut page = [0; PAGE_BYTES];
        let mut offsets = (0..self.len()? / PAGE_BYTES as u64).map(|it| it * PAGE_BYTES as u64);
        // The first page is redb's header.
        offsets.by_ref().skip(1).try_for_each(|offset| self.read(offset, &mut page))
    }
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.check_length()?;
        Ok(self.0.length.load(SeqCst))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.file.read_exact_at(out, offset).or_else(|it| self.0.check_length().and(Err(it)))?;
        self.0.check_undamaged()?;
        for (page, checksum) in page_checksums(offset, out).filter(|(_, checksum)| *checksum != 0) {
            let mut known = self.0.checksums.locked();
            let known = checksum_slot(&mut known, page);
            if ![0, checksum].contains(known) {
                return Err(self
                    .0
                    .mark_damaged(&format!("page {page} has changed on disk"))
                    .into());
            }
            *known = checksum;
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.0.check_length()?;
        self.0.write_with(|| self.0.file.set_len(length))?;
        self.0.length.store(length, SeqCst);
        self.0.checksums.locked().truncate(length as usize / PAGE_BYTES);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.0.check_undamaged()?;
        self.0.file.sync_data()?;
        Ok(self.0.check_not_replaced().and_then(|()| self.0.check_length())?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let written = self.0.write_with(|| self.0.file.write_all_at(data, offset));
        for (page, checksum) in page_checksums(offset, data) {
            *checksum_slot(&mut self.0.checksums.locked(), page) =
                if written.is_ok() { checksum } else { 0 };
        }
        Ok(written?)
    }
}

/// The number and checksum of each page that `bytes` overlap. A partly covered page gets 0. That
/// applies to redb's header, which has its own checksums.
fn page_checksums(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (usize, u32)> {
    let start = offset as usize;
    (start / PAGE_BYTES..(start + bytes.len()).div_ceil(PAGE_BYTES)).map(move |page| {
        let at = (page * PAGE_BYTES).checked_sub(start);
        let whole = at.and_then(|at| bytes.get(at..at + PAGE_BYTES));
        (page, whole.map_or(0, |whole| crc32fast::hash(whole).max(1)))
    })
}

fn checksum_slot(checksums: &mut Vec<u32>, page: usize) -> &mut u32 {
    if checksums.len() <= page {
        checksums.resize(page + 1, 0);
    }
    &mut checksums[page]
}
