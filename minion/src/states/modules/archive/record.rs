//! What is remembered of an archive between runs, so that a run with nothing to do neither
//! downloads nor reads it. Without a record the archive is fetched and listed again.

use std::path::{Path, PathBuf};

use anyhow::Result;
use brine_runtime::storage;
use brine_system::archive::Listing;

/// A record with another header is ignored.
const HEADER: &[u8] = b"archive listing 1";

pub(super) struct Record {
    /// Identifies the content that `listing` is of.
    pub(super) fingerprint: String,
    /// The `source_hash` with which this source was last extracted. It may be empty.
    pub(super) extracted: String,
    pub(super) listing: Listing,
}

/// The path of the file that belongs to `key`.
pub(super) fn path(data_dir: &Path, key: &[&str]) -> PathBuf {
    data_dir.join("archives").join(&blake3::hash(key.join("\0").as_bytes()).to_hex()[..32])
}

pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    // The data directory comes first, because it would not be private as a mere parent.
    let directories = Vec::from_iter(path.ancestors().skip(1).take(2));
    directories.into_iter().rev().try_for_each(storage::private_dir)?;
    storage::replace(path, bytes)
}

impl Record {
    pub(super) fn load(path: &Path) -> Option<Self> {
        let bytes = std::fs::read(path).ok()?;
        let (checksum, rest) = bytes.strip_prefix(HEADER)?.split_first_chunk()?;
        let rest = Some(rest).filter(|it| crc32fast::hash(it).to_le_bytes() == *checksum)?;
        let mut parts = rest.splitn(3, |byte| *byte == 0);
        let mut text = || String::from_utf8(parts.next()?.into()).ok();
        let (fingerprint, extracted) = (text()?, text()?);
        Some(Self { fingerprint, extracted, listing: Listing::from_bytes(parts.next()?)? })
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let listing = self.listing.to_bytes();
        let rest = [self.fingerprint.as_bytes(), self.extracted.as_bytes(), &listing].join(&0);
        write(path, &[HEADER, &crc32fast::hash(&rest).to_le_bytes(), &rest].concat())
    }
}
