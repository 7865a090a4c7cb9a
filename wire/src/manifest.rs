//! Manifests: the ordered list of chunks that makes up one inventory.

use serde::{Deserialize, Serialize};

use crate::ids::byte_id;
use crate::{ChunkRef, Epoch, Generation};

byte_id!(
    /// Names a manifest, and through it every record of an inventory.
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

/// Places an inventory among all that its scope has had. The highest wins on every master, which
/// is why a scope needs no consensus. The order of the fields is the order of comparison.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ScopeVersion {
    pub epoch: Epoch,
    pub generation: Generation,
    pub manifest: ManifestHash,
}
