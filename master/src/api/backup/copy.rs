//! Copies a master's data directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};
use brine_runtime::reserve;
use brine_runtime::storage::{self, AtomicFile};

use super::BACKUPS;
use crate::data_dir::stamp;

pub(super) const CHUNKS: &str = "registry/chunks";

/// Paths that a backup skips: they are not data, or the master rebuilds or refetches them. The
/// pillar cache also contains secrets.
const EXCLUDED: [&str; 9] = [
    BACKUPS,
    "banks/pillar.redb",
    "git",
    "lock",
    "lost+found",
    "registry/index",
    "registry/scratch",
    reserve::FILE,
    stamp::FILE,
];

/// Recursively copies `from/relative` to `to/relative`. Skips files that already exist there with
/// the same length, such as chunks copied in an earlier pass.
pub(super) fn copy_directory(from: &Path, to: &Path, relative: &Path) -> Result<()> {
    storage::private_dir(&to.join(relative))?;
    let directory = from.join(relative);
    let error_context = || format!("cannot read {}", directory.display());
    for entry in fs::read_dir(&directory).with_context(error_context)? {
        let relative = relative.join(entry?.file_name());
        let (source, target) = (from.join(&relative), to.join(&relative));
        let is_temp_file = relative.extension().is_some_and(|it| it == AtomicFile::EXTENSION);
        if is_temp_file || EXCLUDED.iter().any(|name| relative == Path::new(name)) {
            continue;
        }
        if source.is_dir() {
            copy_directory(from, to, &relative)?;
        }
        let length = |path: &Path| path.metadata().ok().map(|it| it.len());
        if !source.is_file() || (length(&target).is_some() && length(&target) == length(&source)) {
            continue;
        }
        match copy_file(&source, &target) {
            // A chunk deleted during the copy is no longer in any manifest.
            Err(error) if error.kind() == ErrorKind::NotFound && relative.starts_with(CHUNKS) => {}
            copied => copied.with_context(|| format!("cannot copy {}", source.display()))?,
        }
    }
    Ok(())
}

/// Copies a file. The copy is readable only by its owner, whatever the mode of the source.
pub(super) fn copy_file(source: &Path, target: &Path) -> io::Result<()> {
    let mut source = File::open(source)?;
    io::copy(&mut source, &mut storage::private_file().create(true).truncate(true).open(target)?)?;
    Ok(())
}

/// Fsyncs a tree recursively and returns the total size of its files.
pub(super) fn sync_all(path: &Path) -> io::Result<u64> {
    let bytes = match path.is_dir() {
        true => fs::read_dir(path)?.map(|entry| sync_all(&entry?.path())).sum::<Result<_, _>>()?,
        false => path.metadata()?.len(),
    };
    File::open(path)?.sync_all().map(|()| bytes)
}
