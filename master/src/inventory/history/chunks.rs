//! Reads the chunks of past versions. On a ring, or if this member skipped a version, a peer has
//! them.

use std::time::Duration;

use anyhow::{Result, bail};
use brine_history::{Change, Spill};
use brine_wire::peer::messages::FetchChunks;
use brine_wire::{Chunk, ChunkRef, Scope};
use tokio::time::timeout;

use super::History;
use crate::inventory::placement::{Placement, Shard};
use crate::inventory::registry::{Delta, LocalChunks};

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Every member has answered, and none has a chunk.
#[derive(Debug, thiserror::Error)]
#[error("a past version of {0} is damaged or has left the history")]
pub(crate) struct Lost(Scope);

impl History {
    /// Passes on each change of a step, with its number from 1. Blocks.
    pub(crate) fn for_each_change(
        &self,
        Delta { step, diff, local }: &Delta,
        emit: &mut dyn FnMut(u64, Change<'_>) -> Result<()>,
    ) -> Result<()> {
        let (read, mut number) = (|name| self.read_chunk(local, name), 0);
        diff.for_each(
            &local.scope.rtype,
            &read,
            Spill::to(self.registry.scratch()),
            &mut |change| {
                number += 1;
                if number > step.read { emit(number, change) } else { Ok(()) }
            },
        )
    }

    /// Blocks on the disk, or on a peer.
    pub(super) fn read_chunk(&self, local: &LocalChunks, name: ChunkRef) -> Result<Chunk> {
        match local.get(name).and_then(|chunk| chunk.read().ok()) {
            Some(chunk) => Ok(chunk),
            None => Ok(self.runtime.block_on(self.fetch_chunk(&local.scope, name))?.0),
        }
    }

    /// Asks the other members in turn, owners first. Returns the chunk and its body.
    pub(super) async fn fetch_chunk(
        &self,
        scope: &Scope,
        chunk: ChunkRef,
    ) -> Result<(Chunk, Vec<u8>)> {
        let (placement, mut unreachable) = (self.cluster.with_view(Placement::of), Vec::new());
        for index in placement.query_order(Shard { scope, chunk }) {
            if index == Placement::LOCAL_INDEX {
                continue;
            }
            let (member, store) = &placement.members()[index];
            let ask = async {
                let request = FetchChunks(vec![(scope.clone(), chunk)]);
                let peer = self.cluster.peer(*store)?;
                timeout(FETCH_TIMEOUT, peer.sender.call(request)).await.ok()?.ok()
            };
            match ask.await.map(|mut bodies| bodies.pop().flatten()) {
                Some(Some(body)) => {
                    return Ok((Chunk::receive(scope, chunk, &body)?, body.into_vec()));
                }
                Some(None) => {}
                None => unreachable.push(member.to_string()),
            }
        }
        if unreachable.is_empty() {
            bail!(Lost(scope.clone()));
        }
        bail!(
            "no reachable member has a past version of {scope}; unreachable: {}",
            unreachable.join(", ")
        )
    }
}
