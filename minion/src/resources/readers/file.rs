//! A file as a source, and the fingerprint that shows when it has changed.

use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::OFlag;

use super::error::ReadError;
use super::open_writers::has_writer;
use super::records::{Content, EMPTY_HINT, Emit, ParseOptions};

/// Changes whenever the file is written, replaced, removed or has its permissions changed.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(Option<FileMetadata>, u64);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct FileMetadata {
    inode: (u64, u64),
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Fingerprint {
    pub(crate) fn of(path: &Path) -> Self {
        let version = fs::metadata(path).ok().map(|metadata: Metadata| FileMetadata {
            inode: (metadata.dev(), metadata.ino()),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        });
        Self(version, 0)
    }

    /// Adds a change counter, for a source that also depends on data outside its file.
    pub(crate) fn with_changes(self, count: u64) -> Self {
        Self(self.0, count)
    }

    /// Combines two, for a source that has several files.
    pub(crate) fn and(self, other: &Self) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.1, other).hash(&mut hasher);
        Self(self.0, hasher.finish())
    }
}

pub(crate) fn read(
    path: &Path,
    options: &ParseOptions,
    emit: &mut Emit<'_>,
) -> Result<(), ReadError> {
    let before = Fingerprint::of(path);
    match open(path).and_then(|mut file| options.read(&mut file, Some(path), emit)) {
        Err(error @ (ReadError::Aborted(_) | ReadError::OpenForWriting)) => Err(error),
        _ if Fingerprint::of(path) != before => Err(ReadError::Changed),
        // A program that rewrites a file truncates it first, so an empty file cannot mean "no
        // resources".
        Ok(Content::Blank) => Err(ReadError::Message(format!("it is empty; {EMPTY_HINT}"))),
        result => result.map(drop),
    }
}

pub(crate) fn has_open_writer(path: &Path) -> bool {
    matches!(open(path), Err(ReadError::OpenForWriting))
}

/// Opens a regular file that no process is writing.
pub(crate) fn open(path: &Path) -> Result<File, ReadError> {
    // Without these flags, opening a FIFO would block, and a terminal could become the daemon's
    // controlling terminal.
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let file =
        File::options().read(true).custom_flags(flags.bits()).open(path).map_err(|error| {
            ReadError::Message(match error.kind() {
                io::ErrorKind::NotFound => "it does not exist".into(),
                _ => format!("it cannot be opened: {error}"),
            })
        })?;
    match file.metadata()? {
        metadata if metadata.is_file() && has_writer(&file) => Err(ReadError::OpenForWriting),
        metadata if metadata.is_file() => Ok(file),
        metadata if metadata.is_dir() => {
            Err(ReadError::Message("it is a directory; name a file in it".into()))
        }
        _ => {
            Err(ReadError::Message("it is not a regular file; read a stream with `command`".into()))
        }
    }
}
