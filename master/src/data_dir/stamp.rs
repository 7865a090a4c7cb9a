//! Distinguishes a master's original data from a copy, such as a restored backup.
//!
//! The stamp is a file that records its own creation time, which a copy does not preserve. It is
//! replaced at each start and stop and when a key is revoked, so overwriting it with an older stamp
//! is detected too.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use brine_runtime::locked::Locked;
use brine_runtime::reserve;
use brine_runtime::storage::Format;
use serde::{Deserialize, Serialize};

pub(crate) const FILE: &str = "stamp";

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Stamp {
    /// The data was restored, and no master has completed a start on it since.
    pub(crate) is_restored: bool,
    /// A key database with a lower revision than this was restored on its own.
    pub(crate) keys_revision: u64,
}

/// Whether a data directory is the original or a copy, according to its stamp.
pub(crate) enum Provenance {
    /// The data is new, or was written by release 0.1.0.
    Unstamped,
    Copy,
    Original(Stamp),
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// The identity of the stamp file itself. `None` in a backup.
    file: Option<FileIdentity>,
    stamp: Stamp,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum FileIdentity {
    /// The creation time, in nanoseconds since the Unix epoch.
    Created(u64),
    /// Used on file systems that do not record creation times.
    Inode(u64),
}

impl FileIdentity {
    fn of(metadata: &Metadata) -> Self {
        match metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()) {
            Some(created) => Self::Created(created.as_nanos() as u64),
            None => Self::Inode(metadata.ino()),
        }
    }
}

pub(crate) fn read(data: &Path) -> Result<Provenance> {
    let path = data.join(FILE);
    let Some(Record { file, stamp }) = Format::STAMP.load(&path)? else {
        return Ok(Provenance::Unstamped);
    };
    let is_original = file == Some(FileIdentity::of(&path.metadata()?));
    Ok(if is_original { Provenance::Original(stamp) } else { Provenance::Copy })
}

/// Updates the stamp, and marks the data as the original.
pub(crate) fn update(data: &Path, change: impl FnOnce(&mut Stamp)) -> Result<()> {
    static UPDATING: Mutex<()> = Mutex::new(());
    let _updating = UPDATING.locked();
    let mut stamp = match read(data)? {
        Provenance::Original(stamp) => stamp,
        Provenance::Unstamped | Provenance::Copy => Stamp::default(),
    };
    change(&mut stamp);
    let record = |file: &Metadata| Record { file: Some(FileIdentity::of(file)), stamp };
    reserve::with_reserve(|| Format::STAMP.save_with(&data.join(FILE), record))
}

/// Marks the data as a copy, even if it is later moved into place.
pub(crate) fn mark_as_copy(data: &Path) -> Result<()> {
    Format::STAMP.save(&data.join(FILE), &Record { file: None, stamp: Stamp::default() })
}
