//! The two durable steps, each done once per batch: storing chunks, and replacing manifests.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use brine_index::chunks::{NewChunk, StoredChunk};
use brine_index::{Inventory, PrepareError};
use brine_wire::minion::register::{Refusal, RegisterReply};
use brine_wire::peer::messages::ChunkArrival;
use brine_wire::{Chunk, Scope};
use tokio::sync::oneshot;

use super::calls::PendingCall;
use super::manifests::{self, InventoryVersion};
use super::writer::{RegistryWriter, WriteBatch};
use crate::metrics;

/// Verified chunks with their bodies, and where to reply once they are on disk.
pub(super) struct ChunkWrite {
    pub(super) chunks: Vec<(ChunkArrival, Chunk, Vec<u8>)>,
    pub(super) reply_to: ReplyTo,
}

pub(super) enum ReplyTo {
    Minion(PendingCall),
    Peer(oneshot::Sender<Result<(), String>>),
}

/// An inventory whose chunks are all on disk. `call` is `None` if it came from a peer.
pub(super) struct PendingCommit {
    pub(super) inventory: InventoryVersion,
    pub(super) call: Option<PendingCall>,
}

impl WriteBatch {
    pub(super) fn add(&mut self, write: ChunkWrite) {
        self.bytes += write
            .chunks
            .iter()
            .map(|(_, chunk, body)| chunk.unpacked_len() + body.len())
            .sum::<usize>();
        self.writes.push(write);
    }
}

impl RegistryWriter {
    pub(super) fn write_chunks(
        &mut self,
        writes: Vec<ChunkWrite>,
        pending_commits: &mut Vec<PendingCommit>,
    ) {
        let chunks = writes.iter().flat_map(|write| &write.chunks);
        for (arrival, ..) in chunks.clone() {
            self.scopes.window(&arrival.scope).into_iter().for_each(|it| it.incoming_bytes = 0);
        }
        let new: Vec<_> = chunks
            .map(|(arrival, _, body)| NewChunk { scope: &arrival.scope, name: arrival.chunk, body })
            .collect();
        let mut stored = self.chunks.put(&new).map(Vec::into_iter).map_err(|error| {
            tracing::error!("no chunk can be stored: {error:#}");
            format!("the master cannot store the chunk: {error:#}")
        });
        for ChunkWrite { chunks, reply_to } in writes {
            let outcome = stored.as_mut().map_err(|why| why.clone()).map(|stored| {
                metrics::CHUNKS.inc_by(chunks.len() as u64);
                for ((arrival, chunk, _), stored) in chunks.into_iter().zip(stored) {
                    // Only the minion's own master announces a chunk, so that announcements do not
                    // echo.
                    if self.pin_and_stage(&arrival, &stored, chunk)
                        && matches!(reply_to, ReplyTo::Minion(_))
                    {
                        self.sync_digest.record_arrival(arrival);
                    }
                }
            });
            match (reply_to, outcome) {
                (ReplyTo::Minion(call), Ok(())) => self.on_chunk_stored(call, pending_commits),
                (ReplyTo::Minion(call), Err(why)) => self.refuse(call, Refusal::Unavailable(why)),
                (ReplyTo::Peer(done), outcome) => drop(done.send(outcome)),
            }
        }
    }

    pub(super) fn commit(&mut self, mut pending_commits: Vec<PendingCommit>) {
        // Sort by descending version, so that the first commit for each scope wins.
        pending_commits.sort_by_key(|pending| std::cmp::Reverse(pending.inventory.head.version));
        let mut scopes = BTreeSet::new();
        let (winners, superseded): (Vec<_>, Vec<_>) =
            pending_commits.into_iter().partition(|PendingCommit { inventory, .. }| {
                self.scopes.wants(inventory.scope(), inventory.head.version)
                    && scopes.insert(inventory.scope().clone())
            });
        let ready = self.prepare(winners);
        if !ready.is_empty() {
            let entries = self.draft_entries(&ready);
            match manifests::save(
                self.chunks.database(),
                ready.iter().map(|pending| &pending.inventory),
                &entries,
            ) {
                Ok(()) => {
                    self.history.apply(entries);
                    self.publish(ready);
                }
                Err(error) => ready
                    .into_iter()
                    .for_each(|pending| self.fail_retryable(pending, format!("{error:#}"))),
            }
        }
        for PendingCommit { inventory, call } in superseded {
            let Some(call) = call else { continue };
            let winner =
                self.scopes.get(inventory.scope()).and_then(|state| state.committed.as_ref());
            let refusal = winner.map_or(Refusal::Gap { expected: 0 }, |winner| {
                Refusal::Superseded(winner.for_minion())
            });
            self.refuse(call, refusal);
        }
    }

    /// Makes saved inventories current, on this master and in what it advertises to peers.
    pub(super) fn install(&mut self, inventories: Vec<InventoryVersion>) {
        inventories.iter().for_each(|inventory| self.shards.track(inventory));
        self.sync_digest.set_heads(inventories.iter().map(|inventory| inventory.head.clone()));
        for inventory in inventories {
            if let Some(state) = self.scopes.get_or_create(inventory.scope()) {
                state.commit(inventory);
            }
        }
    }

    /// Pins a stored chunk in its window and stages it in the index. Returns false if the window
    /// has closed.
    fn pin_and_stage(
        &mut self,
        arrival: &ChunkArrival,
        stored: &Arc<StoredChunk>,
        chunk: Chunk,
    ) -> bool {
        let state = self.scopes.get_for_write(&arrival.scope, arrival.epoch);
        let Some(window) = state.ok().and_then(|state| state.window.as_mut()) else {
            return false;
        };
        window.on_peer_activity(window.generation(), Instant::now());
        window.pin(arrival.chunk, stored.size(), stored.clone());
        self.index.stage(stored, chunk);
        true
    }

    /// Prepares the index for the commits, and rejects any for which that fails. Ids are checked
    /// only where a minion registers a changed inventory; copies from peers were checked there.
    fn prepare(&mut self, pending_commits: Vec<PendingCommit>) -> Vec<PendingCommit> {
        let (unchecked, checked) = pending_commits
            .into_iter()
            .partition(|pending| pending.call.is_some() && self.is_changed(&pending.inventory));
        let mut ready = Vec::new();
        for (pending_commits, check_ids) in [(unchecked, true), (checked, false)] {
            let pending_commits: Vec<PendingCommit> = pending_commits;
            if pending_commits.is_empty() {
                continue;
            }
            let for_index: Vec<_> =
                pending_commits.iter().map(|pending| pending.inventory.for_index()).collect();
            for (pending, outcome) in
                pending_commits.into_iter().zip(self.index.prepare(&for_index, check_ids))
            {
                match outcome {
                    Ok(()) => ready.push(pending),
                    Err(error) => self.reject(pending, error),
                }
            }
        }
        ready
    }

    fn publish(&mut self, pending_commits: Vec<PendingCommit>) {
        let (mut inventories, calls): (Vec<_>, Vec<_>) =
            pending_commits.into_iter().map(|pending| (pending.inventory, pending.call)).unzip();
        metrics::REGISTRATIONS.inc_by(inventories.len() as u64);
        let index_updates =
            inventories.iter_mut().filter_map(|inventory| self.index_update(inventory)).collect();
        self.index.publish(index_updates);
        let changed: Vec<_> =
            inventories.iter().filter(|inventory| self.is_changed(inventory)).collect();
        for inventory in changed.iter().filter(|inventory| !inventory.scope().rtype.is_minion()) {
            let before = self.scopes.inventory(inventory.scope());
            self.events.registered(inventory, before, &self.chunks);
        }
        inventories.iter().for_each(|inventory| self.keep_replaced(inventory));
        let from_peers = inventories.iter().zip(&calls).filter(|(_, call)| call.is_none());
        let to_notify: BTreeSet<_> =
            from_peers.map(|(inventory, _)| inventory.scope().minion.clone()).collect();
        self.install(inventories);
        to_notify.iter().for_each(|minion| self.scopes.send_heads(minion, self.window_ttl));
        calls.into_iter().flatten().for_each(|call| call.reply(RegisterReply::Committed));
    }

    /// Returns the chunks to publish in the index for the inventory's scope, or `None` if they are
    /// unchanged.
    fn index_update(&mut self, inventory: &mut InventoryVersion) -> Option<(Scope, Inventory)> {
        let is_changed = self.is_changed(inventory);
        match self.scopes.committed(inventory.scope()) {
            Some(before) if before.sharded.is_some() => {
                inventory.inherit(&before.chunks);
                Some(self.shards.replace_chunks(inventory, &before.chunks))
            }
            _ => is_changed.then(|| inventory.for_index()),
        }
    }

    fn is_changed(&mut self, inventory: &InventoryVersion) -> bool {
        let committed =
            self.scopes.get(inventory.scope()).and_then(|state| state.committed.as_ref());
        committed.is_none_or(|committed| {
            committed.is_lost || committed.head.version.manifest != inventory.head.version.manifest
        })
    }

    fn reject(&mut self, pending: PendingCommit, error: PrepareError) {
        match error {
            PrepareError::DuplicateId(id) => {
                if let Some(call) = pending.call {
                    self.refuse(call, duplicate_id_refusal(&id));
                }
            }
            PrepareError::Unreadable(hash, error) => {
                let state = self.scopes.get(pending.inventory.scope());
                if let Some(window) = state.and_then(|state| state.window.as_mut()) {
                    window.release(hash);
                }
                self.fail_retryable(pending, format!("{error:#}"));
            }
            PrepareError::Storage(why) => self.fail_retryable(pending, why),
        }
    }

    /// Fails a commit because of a local error. The minion, or the pull from a peer, will retry.
    fn fail_retryable(&mut self, pending: PendingCommit, why: String) {
        tracing::error!("{} cannot be committed: {why}", pending.inventory.scope());
        if let Some(call) = pending.call {
            self.refuse(
                call,
                Refusal::Unavailable(format!("the master cannot store the inventory: {why}")),
            );
        }
    }
}

pub(super) fn duplicate_id_refusal(id: &str) -> Refusal {
    Refusal::Invalid(format!("the id {id:?} is given more than once"))
}
