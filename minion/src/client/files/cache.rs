//! The minion's cache of file server files. Every file is hashed before use, so writes need no
//! fsync and any file may be deleted at any time.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use brine_runtime::storage;
use brine_sls::tree::{Content, TreePath};
use brine_system::filesystem::{TEMPORARY_PREFIX, remove_abandoned, temporary_file};
use brine_wire::minion::files::{FileHash, PIECE_BYTES};
use tempfile::NamedTempFile;

/// The cached files of one environment.
pub(super) struct Cache {
    data: PathBuf,
    dir: PathBuf,
}

/// A file that is being written to the cache.
pub(super) struct PartialFile {
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Cache {
    /// Also removes partial files left by killed processes.
    pub(super) fn new(data: &Path, environment: &str) -> Self {
        // Release 0.1.0 used the second prefix.
        for prefix in [TEMPORARY_PREFIX, ".tmp"] {
            remove_abandoned(&data.join("files"), prefix);
        }
        let name = environment.replace('%', "%25").replace('/', "%2F");
        Self { data: data.into(), dir: data.join("files").join(name) }
    }

    pub(super) fn path_of(&self, path: &TreePath) -> PathBuf {
        self.dir.join(path.as_str())
    }

    /// Opens a cached file and hashes it. Replacing the file later does not affect the returned
    /// content.
    pub(super) fn open(&self, path: &TreePath) -> Option<(FileHash, Content)> {
        let mut content = Content::File(File::open(self.path_of(path)).ok()?);
        if content.size().ok()? < PIECE_BYTES as u64 {
            content = Content::Bytes(content.piece(0).ok()?.into());
        }
        Some((content.hash().ok()?, content))
    }

    pub(super) fn has_large(&self, path: &TreePath) -> bool {
        self.path_of(path).metadata().is_ok_and(|it| it.len() >= PIECE_BYTES as u64)
    }

    pub(super) fn store(&self, path: &TreePath, content: &Content) -> Result<()> {
        let mut partial = self.begin_file()?;
        while partial.append(&content.piece(partial.len())?)? {}
        self.commit(partial, path).map(drop)
    }

    pub(super) fn begin_file(&self) -> Result<PartialFile> {
        let dir = self.data.join("files");
        storage::private_dir(&self.data).and_then(|()| storage::private_dir(&dir))?;
        Ok(PartialFile { file: temporary_file(&dir, "")?, hasher: blake3::Hasher::new() })
    }

    /// Moves the file into place, first removing any file that has become a directory, or the
    /// reverse.
    pub(super) fn commit(&self, partial: PartialFile, path: &TreePath) -> Result<File> {
        let dest = self.path_of(path);
        for stale in dest.ancestors().skip(1).filter(|it| it.starts_with(&self.dir) && it.is_file())
        {
            fs::remove_file(stale)?;
        }
        if dest.is_dir() {
            fs::remove_dir_all(&dest)?;
        }
        fs::create_dir_all(dest.parent().unwrap_or(&self.dir))?;
        partial.file.persist(&dest).with_context(|| format!("cannot write {}", dest.display()))
    }
}

impl PartialFile {
    pub(super) fn len(&self) -> u64 {
        self.hasher.count()
    }

    pub(super) fn hash(&self) -> FileHash {
        FileHash(self.hasher.finalize().into())
    }

    /// Appends a piece, and returns whether more pieces follow.
    pub(super) fn append(&mut self, piece: &[u8]) -> Result<bool> {
        self.file.write_all(piece).context("cannot write to the cache of files")?;
        self.hasher.update(piece);
        Ok(piece.len() == PIECE_BYTES)
    }
}
