//! Checks a registration for resource ids that also occur in chunks on other masters.
//!
//! The chunks reused from the previous inventory were already checked against each other, and the
//! index checks the local ones. That leaves the new chunks to be checked against the reused chunks
//! stored elsewhere.

use std::sync::Arc;

use anyhow::Result;
use brine_index::chunks::StoredChunk;
use brine_wire::{ChunkHash, ChunkRef, Scope};

use super::scatter_gather::ChunksUnavailable;
use super::{Filter, ScatterGather, Shard};
use crate::inventory::registry::Registry;
use crate::server::Master;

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

impl DuplicateCheck {
    /// Runs the check. Blocks on the disk and on peers.
    pub(super) fn run(self, master: &Master) {
        let result = match self.find_duplicate_id(&ScatterGather::new(master)) {
            Ok(duplicate) => duplicate.map(CheckError::DuplicateId).map_or(Ok(()), Err),
            Err(error) => Err(match error.downcast::<ChunksUnavailable>() {
                Ok(unavailable) => CheckError::Unreachable(unavailable.chunks),
                Err(error) => CheckError::Failed(format!("{error:#}")),
            }),
        };
        (self.on_done)(&master.registry, result);
    }

    fn find_duplicate_id(&self, reader: &ScatterGather) -> Result<Option<String>> {
        let scope = &self.scope;
        let reused = Vec::from_iter(self.remote.iter().map(|&chunk| Shard { scope, chunk }));
        let (mut ids, mut new) = (Vec::new(), self.new.iter().peekable());
        while let Some(chunk) = new.next() {
            ids.extend(chunk.read()?.records().map(|record| record.id.to_owned()));
            while ids.len() >= Filter::MAX_IDS || (new.peek().is_none() && !ids.is_empty()) {
                let batch = ids.split_off(ids.len().saturating_sub(Filter::MAX_IDS));
                let found = reader.ids(&reused, &Filter::Ids(batch))?;
                if let Some(run) = found.runs(&found.select_all()).next() {
                    return Ok(run.ids()?.into_iter().next());
                }
            }
        }
        Ok(None)
    }
}
