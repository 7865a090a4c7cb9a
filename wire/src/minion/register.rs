//! Registration: the upload of an inventory from a minion to a master.
//!
//! The minion *offers* each chunk in order, by hash alone. The master either has the chunk or asks
//! for the body, which comes in a second call with the same index. Once all are stored, the last
//! chunk is offered again as the final one, which commits the inventory.

use serde::{Deserialize, Serialize};

use crate::{ChunkRef, Generation, ManifestHash, ResourceType};

/// One step of a registration.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegisterCall {
    pub chunk_rtype: ResourceType,
    pub generation: Generation,
    pub chunk_index: u32,
    /// Absent only in the final call of an empty inventory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunk: Option<ChunkRef>,
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub body: Option<Vec<u8>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunk_final: Option<Totals>,
    /// In the final call: the type's function names, if the minion knows them in advance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub functions: Option<Functions>,
    /// In the final call: whether the source is `per_host`. Older minions omit it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_host: Option<bool>,
    /// When the minion first had these records, in microseconds since 1970. Deduplicates the
    /// reactions to the masters' events.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<u64>,
}

/// The names of a type's functions. When a job starts, the master uses them to leave out resources
/// that would only be skipped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Functions(String);

impl Functions {
    const BYTES: usize = 2048;

    /// `None` if they are too many to list.
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        Vec::from_iter(names).join(" ").try_into().ok()
    }

    pub fn has(&self, function: &str) -> bool {
        self.0.split(' ').any(|name| name == function)
    }
}

impl TryFrom<String> for Functions {
    type Error = &'static str;

    fn try_from(names: String) -> Result<Self, Self::Error> {
        if names.len() <= Self::BYTES {
            Ok(Self(names))
        } else {
            Err("too many functions are listed")
        }
    }
}

/// Whether an inventory of `count` records has fewer than half as many as the one before it.
pub fn removes_most(previous: u64, count: u64) -> bool {
    count.saturating_mul(2) < previous
}

/// The expected record count and manifest hash of a registration.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub count: u64,
    pub manifest: ManifestHash,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RegisterReply {
    /// The chunk is on the master's disk.
    Stored,
    /// Repeat the call with the chunk's body.
    SendBody,
    /// The inventory is on the master's disk, and visible to all later queries.
    Committed,
    Refused(Refusal),
}

/// Why a call was refused. It changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The register window was evicted, or a call was skipped. Retry from the first chunk.
    #[error("chunk {expected} must come first")]
    Gap { expected: u32 },
    /// Retry with a higher generation.
    #[error("the master already has generation {}", .0.generation)]
    Superseded(InventoryHead),
    /// A temporary failure: the master cannot store the inventory now.
    #[error("{0}")]
    Unavailable(String),
    /// A permanent failure: the same inventory would be refused again.
    #[error("{0}")]
    Invalid(String),
}

/// Reports a failed discovery. The master drops the open register window and keeps its current
/// inventory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceFailure {
    pub rtype: ResourceType,
    pub error: String,
    /// When the source began to fail in this way. Used like [`RegisterCall::since`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<u64>,
}

/// The master's current inventories for this minion. Sent after the sign-on, and whenever one
/// changes other than by the minion's own call, so that the minion can correct it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InventoryHeads {
    pub heads: Vec<InventoryHead>,
    /// How long the master keeps an idle register window.
    pub window_ttl_ms: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InventoryHead {
    pub rtype: ResourceType,
    pub generation: Generation,
    pub manifest: ManifestHash,
}

/// Asks the minion to read its sources again. It replies once this master has the result.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refresh {
    /// One type, or all.
    pub rtype: Option<ResourceType>,
}

/// Waits up to a minute until every reachable member shows the same inventories for the minion as
/// this master.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AwaitReplication {}
