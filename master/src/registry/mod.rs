//! The registry.

mod chunks;

pub(crate) use chunks::{ChunkStore, NewChunk, StoredChunk};
