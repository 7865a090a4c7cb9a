//! Registration: how an inventory travels from a minion to a master.
//!
//! The minion *offers* each chunk in order, by name alone. The master answers that it has the
//! chunk or asks for the body, which comes in a second call with the same index. The final call
//! follows once every earlier chunk is stored, and makes the inventory visible.

use serde::{Deserialize, Serialize};

use crate::{ChunkRef, Generation, ManifestHash, ResourceType};

/// One step of a registration.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegisterCall {
    pub chunk_rtype: ResourceType,
    pub generation: Generation,
    pub chunk_index: u32,
    /// Absent only in the final call of an empty inventory, or of one that ended with a chunk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunk: Option<ChunkRef>,
    #[serde(default, skip_serializing_if = "Option::is_none", with = "serde_bytes")]
    pub body: Option<Vec<u8>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunk_final: Option<Totals>,
}

/// What the chunks of a registration must add up to.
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
    /// The inventory is on the master's disk, and every query from now on sees it.
    Committed,
    Refused(Refusal),
}

/// Why a call changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The window was evicted, or a call was skipped. Offering again from the start mends it.
    #[error("chunk {expected} must come first")]
    Gap { expected: u32 },
    /// Registering again with a higher generation mends it.
    #[error("the master already has generation {0}")]
    Superseded(Generation),
    /// The master cannot store it now.
    #[error("{0}")]
    Unavailable(String),
    /// The same inventory would be refused again.
    #[error("{0}")]
    Invalid(String),
}

/// A discovery failed. The master drops the open window and keeps the inventory that it has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceFailure {
    pub rtype: ResourceType,
    pub error: String,
}

/// The inventories that the master has for this minion. It is sent after the sign-on, and again
/// whenever one changes other than by the minion's own call, so that the minion can correct it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heads(pub Vec<Head>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub rtype: ResourceType,
    pub generation: Generation,
    pub manifest: ManifestHash,
}

/// Asks the minion to read its sources again. The answer comes once this master has the result.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refresh {
    /// One type, or all.
    pub rtype: Option<ResourceType>,
}
