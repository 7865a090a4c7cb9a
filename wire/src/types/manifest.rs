//! Manifests: the ordered list of chunks that makes up one inventory.

use serde::{Deserialize, Serialize};

use super::ids::byte_id;
use crate::{ChunkRef, Epoch, Generation};

byte_id!(
    /// The hash of a manifest, which covers every record of the inventory.
    ManifestHash,
    32
);

/// A scope's chunks, in the source's order. A removed scope has an empty one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Manifest(pub Vec<ChunkRef>);

impl Manifest {
    pub fn count(&self) -> u64 {
        self.0.iter().map(|chunk| u64::from(chunk.records)).sum()
    }

    pub fn hash(&self) -> ManifestHash {
        let mut hasher = blake3::Hasher::new_derive_key("brine manifest 1");
        for chunk in &self.0 {
            hasher.update(&chunk.hash.0).update(&chunk.records.to_le_bytes());
        }
        ManifestHash(*hasher.finalize().as_bytes())
    }
}

/// Orders the inventories of one scope. The highest wins on every master, so scopes need no
/// consensus. Fields compare in the order of declaration.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ScopeVersion {
    pub epoch: Epoch,
    pub generation: Generation,
    pub manifest: ManifestHash,
}
