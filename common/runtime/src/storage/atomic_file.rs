//! A file that appears under its name only once it is complete and on disk.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

use super::{parent, sync_dir};

/// A file that is written under a temporary name in its final directory, with mode 0600. It is
/// deleted if it is dropped before the commit.
pub struct AtomicFile {
    temporary: NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    /// The extension of the temporary name. A crash leaves such a file behind.
    pub const EXTENSION: &str = "draft";

    pub fn create(path: &Path) -> io::Result<Self> {
        let mut prefix = path.file_stem().unwrap_or_default().to_owned();
        prefix.push(".");
        let suffix = format!(".{}", Self::EXTENSION);
        // Open the file here so that errors keep their OS code, which is how a full disk is
        // detected.
        let open = |path: &Path| super::private_file().create_new(true).open(path);
        let temporary =
            Builder::new().prefix(&prefix).suffix(&suffix).make_in(parent(path), open)?;
        Ok(Self { temporary, path: path.into() })
    }

    /// Deletes the temporary files that crashes left for `path`. No other writer may be active.
    pub fn remove_abandoned(path: &Path) {
        let entries = fs::read_dir(parent(path)).into_iter().flatten().flatten();
        for found in entries.map(|entry| entry.path()) {
            let is_temporary = found.extension().is_some_and(|it| it == Self::EXTENSION);
            let stem = found.file_stem().map(Path::new).filter(|it| it.extension().is_some());
            if is_temporary && stem.and_then(Path::file_stem) == path.file_stem() {
                let _ = fs::remove_file(found);
            }
        }
    }

    pub fn file(&self) -> &File {
        self.temporary.as_file()
    }

    /// Replaces any file at the path, durably.
    pub fn commit(self) -> io::Result<()> {
        self.file().sync_all()?;
        self.temporary.persist(&self.path)?;
        sync_dir(parent(&self.path))
    }

    /// Like [`commit`](Self::commit), but fails with `AlreadyExists` instead of replacing a file.
    pub fn commit_new(self) -> io::Result<()> {
        self.file().sync_all()?;
        self.temporary.persist_noclobber(&self.path)?;
        sync_dir(parent(&self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_temporary_files_of_one_path_are_removed() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("grains");
        let kept = ["grains", "grains.draft", "other.a1.draft"];
        kept.iter().for_each(|name| fs::write(dir.path().join(name), "").unwrap());
        std::mem::forget(AtomicFile::create(&path).unwrap());
        AtomicFile::remove_abandoned(&path);
        let entries = fs::read_dir(&dir).unwrap();
        let mut left = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
        left.sort();
        assert_eq!(left, kept);
    }
}
