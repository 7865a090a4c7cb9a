//! The minion's copies of the file server's files. Each is hashed before it is used, so none needs
//! a sync, and any may be removed at any time.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use brine_common::stored;
use brine_common::tree::{Content, TreePath};
use brine_wire::files::{FileHash, PIECE_BYTES};
use tempfile::NamedTempFile;

use crate::filesystem::{TEMPORARY_PREFIX, remove_abandoned, temporary_file};

/// The copies of one environment.
pub(super) struct Cache {
    data: PathBuf,
    folder: PathBuf,
}

/// A file on its way into the cache.
pub(super) struct Draft {
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Cache {
    /// It removes the partial files of transfers whose process was killed.
    pub(super) fn new(data: &Path, environment: &str) -> Self {
        // The second is how release 0.1.0 named them.
        for prefix in [TEMPORARY_PREFIX, ".tmp"] {
            remove_abandoned(&data.join("files"), prefix);
        }
        let name = environment.replace('%', "%25").replace('/', "%2F");
        Self { data: data.into(), folder: data.join("files").join(name) }
    }

    pub(super) fn place(&self, path: &TreePath) -> PathBuf {
        self.folder.join(path.as_str())
    }

    /// A copy as it is now. Replacing it afterwards does not change what this gives.
    pub(super) fn open(&self, path: &TreePath) -> Option<(FileHash, Content)> {
        let mut content = Content::File(File::open(self.place(path)).ok()?);
        if content.size().ok()? < PIECE_BYTES as u64 {
            content = Content::Bytes(content.piece(0).ok()?.into());
        }
        Some((content.hash().ok()?, content))
    }

    pub(super) fn has_large(&self, path: &TreePath) -> bool {
        self.place(path).metadata().is_ok_and(|it| it.len() >= PIECE_BYTES as u64)
    }

    pub(super) fn store(&self, path: &TreePath, content: &Content) -> Result<()> {
        let mut draft = self.draft()?;
        while draft.add(&content.piece(draft.len())?)? {}
        self.keep(draft, path).map(drop)
    }

    pub(super) fn draft(&self) -> Result<Draft> {
        let folder = self.data.join("files");
        stored::private_dir(&self.data).and_then(|()| stored::private_dir(&folder))?;
        Ok(Draft { file: temporary_file(&folder, "")?, hasher: blake3::Hasher::new() })
    }

    /// What was a file may have become a folder, or the reverse.
    pub(super) fn keep(&self, draft: Draft, path: &TreePath) -> Result<File> {
        let place = self.place(path);
        for stale in
            place.ancestors().skip(1).filter(|it| it.starts_with(&self.folder) && it.is_file())
        {
            fs::remove_file(stale)?;
        }
        if place.is_dir() {
            fs::remove_dir_all(&place)?;
        }
        fs::create_dir_all(place.parent().unwrap_or(&self.folder))?;
        draft.file.persist(&place).with_context(|| format!("cannot write {}", place.display()))
    }
}

impl Draft {
    pub(super) fn len(&self) -> u64 {
        self.hasher.count()
    }

    pub(super) fn hash(&self) -> FileHash {
        FileHash(self.hasher.finalize().into())
    }

    /// Returns whether more follows.
    pub(super) fn add(&mut self, piece: &[u8]) -> Result<bool> {
        self.file.write_all(piece).context("cannot write to the cache of files")?;
        self.hasher.update(piece);
        Ok(piece.len() == PIECE_BYTES)
    }
}
