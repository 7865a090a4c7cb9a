//! A file of any size, read a piece at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use brine_wire::minion::files::{FileHash, PIECE_BYTES};

pub enum Content {
    Bytes(Arc<[u8]>),
    /// It may change while it is read.
    File(File),
}

impl Content {
    pub fn size(&self) -> Result<u64> {
        Ok(match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(file) => file.metadata()?.len(),
        })
    }

    /// A piece that is shorter than [`PIECE_BYTES`] is the last.
    pub fn piece(&self, offset: u64) -> Result<Vec<u8>> {
        match self {
            Self::Bytes(bytes) => {
                let rest = bytes.get(usize::try_from(offset)?..).unwrap_or_default();
                Ok(rest[..rest.len().min(PIECE_BYTES)].to_vec())
            }
            Self::File(file) => {
                let left = file.metadata()?.len().saturating_sub(offset);
                let mut piece = vec![0; left.min(PIECE_BYTES as u64) as usize];
                file.read_exact_at(&mut piece, offset)?;
                Ok(piece)
            }
        }
    }

    pub fn hash(&self) -> Result<FileHash> {
        let mut hasher = blake3::Hasher::new();
        loop {
            let piece = self.piece(hasher.count())?;
            hasher.update(&piece);
            if piece.len() < PIECE_BYTES {
                return Ok(FileHash(hasher.finalize().into()));
            }
        }
    }
}
