//! Messages between masters about chunks that are sharded over a hash ring.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{ChunkHash, Scope};

/// One step of a distributed query. It names the chunks to read, so any master gives the same
/// reply, whatever it has committed since.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadShards {
    pub chunks: Vec<ChunkHash>,
    pub want: ShardRead,
}

/// What to read from each chunk. The master defines the encoding of a filter.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ShardRead {
    /// The number of records that pass the filter.
    Count(ByteBuf),
    /// That number and the records' ids, in chunk order, each followed by a newline.
    Ids(ByteBuf),
    Bodies,
    /// How much of this key path exists in the records. One chunk of the page carries the result
    /// for all.
    Keys(Vec<String>),
}

/// Chunks are identified by their index in the request. A chunk in neither list did not fit.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ShardPage {
    /// Each chunk's index, its count, and its ids or body.
    pub found: Vec<(u32, u32, ByteBuf)>,
    pub missing: Vec<u32>,
    #[serde(rename = "effort")]
    pub cost: QueryCost,
    /// An error that any master would give for this request.
    pub refusal: Option<String>,
}

/// The work done to apply a filter.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct QueryCost {
    pub ranged: bool,
    pub scanned: u64,
    pub checked: u64,
}

/// Asks for the [`ChunkState`] of each of these chunks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetChunkStates(pub Vec<ChunkHash>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ChunkState {
    Absent,
    /// The master has the chunk now, but may drop it soon.
    Present,
    /// The master has committed the chunk and knows that it is an owner, so others may drop their
    /// copies.
    #[serde(rename = "Kept")]
    Owned,
}

/// Reports chunks that their owners cannot find on any master. The master connected to their minion
/// asks it to upload them again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChunksLost(pub Vec<(Scope, ChunkHash)>);

/// Asks for a master's statistics for each bank of inventories.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetShardStats {}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct ShardStats {
    /// The records in its chunks.
    pub rows: u64,
    pub chunks: u64,
    /// Chunks that it owns but is missing.
    #[serde(rename = "lacking")]
    pub missing: u64,
    /// Chunks that it keeps until their owners have them.
    pub surplus: u64,
}
