//! The registry's request to check a sharded registration for repeated ids. Only other masters can
//! answer it, so it is carried out outside the registry's thread.

use std::sync::Arc;

use brine_index::chunks::StoredChunk;
use brine_wire::{ChunkHash, ChunkRef, Scope};

use super::Registry;

pub(crate) struct DuplicateCheck {
    pub(crate) scope: Scope,
    pub(crate) new: Vec<Arc<StoredChunk>>,
    pub(crate) remote: Vec<ChunkRef>,
    pub(crate) on_done: Callback,
}

type Callback = Box<dyn FnOnce(&Registry, Result<(), CheckError>) + Send>;

pub(crate) enum CheckError {
    DuplicateId(String),
    /// No reachable master has these chunks, so the minion must send them.
    Unreachable(Vec<ChunkHash>),
    Failed(String),
}
