//! A file whose every read is verified by checksum.
//!
//! The file ends with a CRC-32 of its contents. When it is written or opened, the running CRC at
//! each block boundary is kept in memory. A read copies whole blocks and verifies the copy, so
//! later corruption of the file cannot reach a query. A memory map could not guarantee that.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{anyhow, ensure};
use brine_runtime::locked::Locked;
use brine_runtime::storage;
use crc32fast::Hasher;

use super::error::{Damaged, IndexError, Result};

/// Smaller reads are no cheaper. At this size the checksums take 0.4% of the file's size.
const BLOCK: usize = 1 << 10;

/// Maximum read-ahead for sequential reads.
const READ_AHEAD: usize = 32 << 10;

/// One read costs about as much as copying and verifying this many more bytes.
const READ_COST: usize = 2 << 10;

/// The largest range that a [caching](Reader::caching) reader loads whole.
const MAX_CACHED: usize = 8 << 20;

/// Buffer size for reading or writing a whole file.
pub(super) const BUFFER_BYTES: usize = 128 << 10;

pub(super) struct CheckedFile {
    path: PathBuf,
    file: File,
    /// Excludes the trailing checksum.
    len: usize,
    /// The running CRC at the start of each block, then the CRC of the whole file.
    checksums: Vec<u32>,
    /// The file's metadata when it was last fully verified.
    stamp: Mutex<FileStamp>,
    damaged: AtomicBool,
}

impl CheckedFile {
    /// Opens an existing file and verifies all of it.
    pub(super) fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let mut body = (&file).take(metadata.len().saturating_sub(4));
        let (mut buffer, mut checksums) = (vec![0; BUFFER_BYTES], Checksums::default());
        while let len @ 1.. = body.read(&mut buffer)? {
            checksums.update(&buffer[..len]);
        }
        let mut checksum = [0; 4];
        (&file).read_exact(&mut checksum)?;
        ensure!(checksums.current().to_le_bytes() == checksum, "it is damaged");
        Ok(Self::new(path.to_owned(), file, &metadata, checksums))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Whether the file should be replaced. Its intact blocks can still be read.
    pub(super) fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::Relaxed)
    }

    /// Detects whether the file was deleted or modified, before a query runs into it. Costs one
    /// `stat` if it is unchanged.
    pub(super) fn check_unchanged(&self) {
        let mut known = self.stamp.locked();
        let found = fs::metadata(&self.path).map(|metadata| FileStamp::of(&metadata));
        match found {
            Ok(stamp) if stamp == *known => {}
            Ok(stamp) if (stamp.inode, stamp.len) == (known.inode, known.len) => {
                let mut reader = self.reader(0..self.len);
                let mut starts = (0..self.len).step_by(BLOCK);
                if starts.all(|start| reader.get(start..start + 1).is_ok()) {
                    *known = stamp;
                }
            }
            Ok(_) => drop(self.mark_damaged("it was replaced, or its size has changed".into())),
            Err(error) => drop(self.mark_damaged(error.to_string())),
        }
    }

    /// Creates a reader over `bounds`. Does no I/O.
    pub(super) fn reader(&self, bounds: Range<usize>) -> Reader<'_> {
        Reader {
            file: self,
            bounds,
            buffer: Vec::new(),
            buffered: 0..0,
            read_ahead: 0,
            spent: None,
        }
    }

    fn new(path: PathBuf, file: File, metadata: &Metadata, checksums: Checksums) -> Self {
        let (len, stamp) = (checksums.len, FileStamp::of(metadata).into());
        Self { path, file, len, checksums: checksums.finish(), stamp, damaged: false.into() }
    }

    /// `start` must be block-aligned, and `buffer` must end at the end of a block.
    fn read_blocks(&self, start: usize, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, start as u64).map_err(|why| {
            let is_truncated = why.kind() == io::ErrorKind::UnexpectedEof;
            self.mark_damaged(if is_truncated { "it is truncated".into() } else { why.to_string() })
        })?;
        let mut hasher = Hasher::new_with_initial(self.checksums[start / BLOCK]);
        hasher.update(buffer);
        if hasher.finalize() != self.checksums[(start + buffer.len()).div_ceil(BLOCK)] {
            return Err(self.mark_damaged("a checksum is wrong".into()));
        }
        Ok(())
    }

    fn mark_damaged(&self, why: String) -> IndexError {
        let error = Damaged { path: self.path.clone(), why };
        if !self.damaged.swap(true, Ordering::Relaxed) {
            tracing::error!("{error}");
        }
        IndexError::Damaged(error.into())
    }
}

#[derive(PartialEq, Eq)]
struct FileStamp {
    inode: u64,
    len: u64,
    ctime: (i64, i64),
}

impl FileStamp {
    fn of(metadata: &Metadata) -> Self {
        let ctime = (metadata.ctime(), metadata.ctime_nsec());
        Self { inode: metadata.ino(), len: metadata.len(), ctime }
    }
}

/// A buffered reader over a range of the file. It reads ahead while access is sequential.
pub(super) struct Reader<'a> {
    file: &'a CheckedFile,
    bounds: Range<usize>,
    buffer: Vec<u8>,
    /// The file range held at the start of `buffer`.
    buffered: Range<usize>,
    read_ahead: usize,
    /// For a caching reader, the total [`READ_COST`] so far.
    spent: Option<usize>,
}

impl Reader<'_> {
    /// A new reader over a range of this one.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        self.file.reader(self.bounds.start + range.start..self.bounds.start + range.end)
    }

    /// Makes the reader load its whole range once its separate reads have cost as much.
    pub(super) fn caching(self) -> Self {
        Self { spent: (self.len() <= MAX_CACHED).then_some(0), ..self }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.buffer.len()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.bounds.len()
    }

    /// `range` is relative to the start of the reader's bounds.
    #[inline]
    pub(super) fn get(&mut self, range: Range<usize>) -> Result<&[u8]> {
        let (start, end) = (self.bounds.start + range.start, self.bounds.start + range.end);
        if start < self.buffered.start || end > self.buffered.end {
            self.load(start..end)?;
        }
        Ok(&self.buffer[start - self.buffered.start..end - self.buffered.start])
    }

    #[inline(never)]
    fn load(&mut self, mut wanted: Range<usize>) -> Result<()> {
        if wanted.end > self.bounds.end {
            return Err(IndexError::Other(anyhow!("{} is malformed", self.file.path.display())));
        }
        if let Some(spent) = &mut self.spent {
            *spent += READ_COST;
            if *spent >= self.bounds.len() {
                wanted = self.bounds.clone();
            }
        }
        let (start, before) = (wanted.start / BLOCK * BLOCK, std::mem::take(&mut self.buffered));
        let is_sequential = !before.is_empty() && (before.start..=before.end).contains(&start);
        self.read_ahead =
            if is_sequential { (self.read_ahead * 2).clamp(BLOCK, READ_AHEAD) } else { 0 };
        let end = (wanted.end + self.read_ahead).min(self.bounds.end);
        let end = end.next_multiple_of(BLOCK).min(self.file.len);
        if self.buffer.len() < end - start {
            self.buffer = vec![0; end - start];
        }
        self.file.read_blocks(start, &mut self.buffer[..end - start])?;
        self.buffered = start..end;
        Ok(())
    }
}

/// Writes a new [`CheckedFile`].
pub(super) struct Writer {
    path: PathBuf,
    file: File,
    checksums: Checksums,
}

impl Writer {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let file = storage::private_file().create_new(true).open(path)?;
        Ok(Self { path: path.to_owned(), file, checksums: Checksums::default() })
    }

    pub(super) fn finish(mut self) -> io::Result<CheckedFile> {
        self.file.write_all(&self.checksums.current().to_le_bytes())?;
        let metadata = self.file.metadata()?;
        Ok(CheckedFile::new(self.path, self.file, &metadata, self.checksums))
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect(|&len| self.checksums.update(&bytes[..len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// A running CRC, with its value at the start of each block.
#[derive(Default)]
struct Checksums {
    hasher: Hasher,
    len: usize,
    checksums: Vec<u32>,
}

impl Checksums {
    fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.len.is_multiple_of(BLOCK) {
                self.checksums.push(self.current());
            }
            let (piece, rest) = bytes.split_at(bytes.len().min(BLOCK - self.len % BLOCK));
            self.hasher.update(piece);
            (self.len, bytes) = (self.len + piece.len(), rest);
        }
    }

    fn current(&self) -> u32 {
        self.hasher.clone().finalize()
    }

    fn finish(mut self) -> Vec<u32> {
        self.checksums.push(self.current());
        self.checksums.shrink_to_fit();
        self.checksums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_back_and_a_changed_byte_fails_only_the_reads_of_its_block() {
        let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(4));
        for len in [BLOCK * 100, BLOCK * 100 + 7] {
            let path = dir.path().join(len.to_string());
            let bytes = Vec::from_iter((0..len).map(|_| random.u8(..)));
            let mut writer = Writer::create(&path).unwrap();
            bytes.chunks(777).for_each(|piece| writer.write_all(piece).unwrap());
            let files = [writer.finish().unwrap(), CheckedFile::open(&path).unwrap()];
            for file in &files {
                let mut reader = file.reader(5..len);
                for _ in 0..500 {
                    let start = random.usize(..=len - 5);
                    let end = (start + random.usize(..3000)).min(len - 5);
                    assert_eq!(reader.get(start..end).unwrap(), &bytes[5..][start..end]);
                }
            }
            files[0].file.write_all_at(&[!bytes[3 * BLOCK]], 3 * BLOCK as u64).unwrap();
            for file in &files {
                let read = |start| file.reader(0..len).get(start..start + 1).map(|byte| byte[0]);
                assert!(
                    matches!(read(4 * BLOCK - 1), Err(IndexError::Damaged(_))) && file.is_damaged()
                );
                assert_eq!(read(4 * BLOCK).unwrap(), bytes[4 * BLOCK]);
            }
        }
    }
}
