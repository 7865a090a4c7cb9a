//! Handles minions' register calls and source failure reports.

use std::sync::Arc;
use std::time::Instant;

use brine_index::chunks::{StoredChunk, disk_size};
use brine_runtime::clock::Timestamp;
use brine_transport::{Responder, Sender};
use brine_wire::minion::register::{
    Functions, Refusal, RegisterCall, RegisterReply, SourceFailure, Totals,
};
use brine_wire::peer::messages::{ChunkArrival, ScopeHead};
use brine_wire::{Chunk, Epoch, Generation, Manifest, MinionId, Scope, ScopeVersion, ToMinion};

use super::commit::{ChunkWrite, PendingCommit, ReplyTo, duplicate_id_refusal};
use super::local_shards::ShardedState;
use super::manifests::InventoryVersion;
use super::writer::{RegistryWriter, WriteBatch};
use super::{CheckError, DuplicateCheck, Registry, events};
use crate::inventory::placement::Shard;
use crate::metrics;

/// Maximum length kept of a minion's error message.
const MAX_ERROR_BYTES: usize = 4096;

/// A register call that has not been answered yet.
pub(super) struct PendingCall {
    pub(super) scope: Scope,
    epoch: Epoch,
    generation: Generation,
    /// For a final call: the inventory's number of chunks, and its totals.
    final_totals: Option<(usize, Totals)>,
    functions: Option<Functions>,
    per_host: Option<bool>,
    since: Option<u64>,
    responder: Responder,
}

enum Step {
    Reply(RegisterReply),
    Store(Chunk, Vec<u8>),
    /// The call's chunk is already stored, or the call has none.
    Stored,
}

impl RegistryWriter {
    pub(super) fn attach(&mut self, minion: &MinionId, epoch: Epoch, daemon: Sender<ToMinion>) {
        let Some(minion_state) = self.scopes.minion_state(minion, epoch) else { return };
        minion_state.daemon = Some(daemon);
        // The daemon reports again any failure that still applies.
        minion_state.scopes.retain(|_, state| {
            state.error = None;
            state.committed.is_some() || state.window.is_some()
        });
        self.scopes.send_heads(minion, self.window_ttl);
    }

    pub(super) fn register(
        &mut self,
        scope: Scope,
        epoch: Epoch,
        mut call: RegisterCall,
        responder: Responder,
        batch: &mut WriteBatch,
    ) {
        let len = call.chunk.map_or(0, |_| call.chunk_index as usize + 1);
        let final_totals = call.chunk_final.map(|totals| (len, totals));
        let pending = PendingCall {
            scope,
            epoch,
            generation: call.generation,
            final_totals,
            functions: call.functions.take(),
            per_host: call.per_host,
            since: call.since,
            responder,
        };
        match self.process_call(&pending, call) {
            Ok(Step::Reply(reply)) => pending.reply(reply),
            Ok(Step::Store(chunk, body)) => {
                let scope = pending.scope.clone();
                let arrival = ChunkArrival {
                    scope,
                    epoch,
                    generation: pending.generation,
                    chunk: chunk.name(),
                };
                batch.add(ChunkWrite {
                    chunks: vec![(arrival, chunk, body)],
                    reply_to: ReplyTo::Minion(pending),
                });
            }
            Ok(Step::Stored) => self.on_chunk_stored(pending, &mut batch.pending_commits),
            Err(refusal) => self.refuse(pending, refusal),
        }
    }

    pub(super) fn source_failed(
        &mut self,
        scope: &Scope,
        epoch: Epoch,
        SourceFailure { mut error, since, .. }: SourceFailure,
        batch: &mut WriteBatch,
    ) {
        // Flush first, so that chunks received before this report do not reopen the window after
        // it.
        self.flush(batch);
        error.truncate(error.floor_char_boundary(MAX_ERROR_BYTES));
        self.record_failure(scope, epoch, error, since);
    }

    /// Continues a call once its chunk is on disk.
    pub(super) fn on_chunk_stored(
        &mut self,
        call: PendingCall,
        pending_commits: &mut Vec<PendingCommit>,
    ) {
        let Some((len, totals)) = call.final_totals else {
            return call.reply(RegisterReply::Stored);
        };
        let is_sharded = self.shards.placement.is_sharded(&call.scope);
        let state = self.scopes.get_for_write(&call.scope, call.epoch);
        let chunks = state.and_then(|state| match &state.window {
            _ if len == 0
                && totals == (Totals { count: 0, manifest: Manifest::default().hash() }) =>
            {
                Ok(Default::default())
            }
            Some(window) => {
                window.complete(len, totals, |chunk| is_sharded && state.is_in_cluster(chunk))
            }
            None => Err(Refusal::Gap { expected: 0 }),
        });
        match chunks {
            Ok((_, chunks)) if chunks.iter().any(|chunk| chunk.is_damaged()) => {
                self.refuse(call, Refusal::Gap { expected: 0 });
            }
            Ok((manifest, chunks)) => {
                let version = ScopeVersion {
                    epoch: call.epoch,
                    generation: call.generation,
                    manifest: totals.manifest,
                };
                let before = self.scopes.committed(&call.scope).map(|inventory| &*inventory);
                let head = ScopeHead {
                    scope: call.scope.clone(),
                    version,
                    registered: Timestamp::now().0,
                    changed: Some(events::change_time(before, totals.manifest, call.since)),
                    functions: call.functions.clone(),
                    per_host: call.per_host,
                };
                if is_sharded {
                    return self.check_duplicates(
                        InventoryVersion::sharded(head, manifest, chunks.into()),
                        call,
                        pending_commits,
                    );
                }
                let inventory = InventoryVersion::new(head, chunks.into());
                pending_commits.push(PendingCommit { inventory, call: Some(call) });
            }
            Err(refusal) => self.refuse(call, refusal),
        }
    }

    pub(super) fn refuse(&mut self, call: PendingCall, refusal: Refusal) {
        if let Refusal::Invalid(why) = &refusal {
            self.record_failure(&call.scope, call.epoch, why.clone(), call.since);
        }
        call.reply(RegisterReply::Refused(refusal));
    }

    /// Queues a sharded inventory for commit, after checking that its new ids are not in chunks on
    /// other masters.
    fn check_duplicates(
        &mut self,
        inventory: InventoryVersion,
        call: PendingCall,
        pending_commits: &mut Vec<PendingCommit>,
    ) {
        let (scope, local_hashes) = (call.scope.clone(), inventory.local_hashes());
        // If the repeated chunk is local, the index reports a duplicate id instead.
        if inventory.sharded.as_ref().is_some_and(ShardedState::lists_a_chunk_twice)
            && local_hashes.len() == inventory.chunks.len()
        {
            return self.refuse(call, Refusal::Invalid("a chunk is given more than once".into()));
        }
        let before = self.scopes.committed(&scope).and_then(|inventory| inventory.sharded.as_ref());
        let is_new = |chunk: &&Arc<StoredChunk>| before.is_none_or(|it| !it.lists(chunk.name()));
        let new = Vec::from_iter(inventory.chunks.iter().filter(is_new).cloned());
        let mut remote_chunks = inventory.manifest().0;
        remote_chunks.retain(|chunk| !local_hashes.contains(&chunk.hash));
        if new.is_empty() || remote_chunks.is_empty() {
            return pending_commits.push(PendingCommit { inventory, call: Some(call) });
        }
        let on_done = Box::new(|registry: &Registry, result| {
            registry.send(|writer, batch| match result {
                Ok(()) => batch.pending_commits.push(PendingCommit { inventory, call: Some(call) }),
                Err(error) => writer.fail_duplicate_check(call, error),
            });
        });
        let _ = self.shards.duplicate_checks.send(DuplicateCheck {
            scope,
            new,
            remote: remote_chunks,
            on_done,
        });
    }

    fn fail_duplicate_check(&mut self, call: PendingCall, error: CheckError) {
        let refusal = match error {
            CheckError::DuplicateId(id) => duplicate_id_refusal(&id),
            CheckError::Unreachable(chunks) => {
                self.mark_lost(&call.scope, chunks.into_iter().collect());
                Refusal::Gap { expected: 0 }
            }
            CheckError::Failed(why) => {
                Refusal::Unavailable(format!("the master cannot check the inventory's ids: {why}"))
            }
        };
        self.refuse(call, refusal);
    }

    fn process_call(&mut self, pending: &PendingCall, call: RegisterCall) -> Result<Step, Refusal> {
        let (scope, now) = (&pending.scope, Instant::now());
        let resource_limit = self.scopes.resource_limit(scope, self.max_resources);
        let state = self.scopes.get_for_write(scope, pending.epoch)?;
        if let Some(inventory) = &state.committed
            && inventory.head.version.generation >= call.generation
        {
            let head = inventory.for_minion();
            let repeated = call.chunk_final.is_some_and(|totals| totals.manifest == head.manifest);
            return if repeated {
                Ok(Step::Reply(RegisterReply::Committed))
            } else {
                Err(Refusal::Superseded(head))
            };
        }
        let Some(name) = call.chunk else {
            let is_empty_inventory = call.chunk_final.is_some() && call.chunk_index == 0;
            return if is_empty_inventory {
                Ok(Step::Stored)
            } else {
                Err(Refusal::Invalid("the call names no chunk".into()))
            };
        };
        if state.window.is_none() && call.chunk_index > 0 {
            return Err(Refusal::Gap { expected: 0 });
        }
        let is_in_cluster = self.shards.placement.is_sharded(scope) && state.is_in_cluster(name);
        if call.chunk_index == 0 {
            self.check_retry(scope, call.generation)
                .map_err(|why| self.record_no_space(pending, why))?;
        }
        let window = self.scopes.get_for_write(scope, pending.epoch)?.window(now);
        window.offer(call.generation, call.chunk_index, name, resource_limit, now)?;
        window.since = call.since;
        let is_wanted = !is_in_cluster || self.shards.placement.owns(Shard { scope, chunk: name });
        // The history may hold chunks of an earlier holder of the minion's id, which this one must
        // not be able to probe for.
        let is_visible = window.is_pinned(name.hash) || !self.history.kept.has(scope, name.hash);
        let stored = self.chunks.get(scope, name).filter(|_| is_wanted && is_visible);
        if let Some(stored) = stored.as_ref().filter(|_| !window.is_pinned(name.hash)) {
            self.charge(scope, stored.size()).map_err(|why| self.record_no_space(pending, why))?;
        }
        let window = self.scopes.get_for_write(scope, pending.epoch)?.window(now);
        let is_already_stored = window.pin_existing(stored);
        if is_in_cluster {
            return Ok(Step::Stored);
        }
        if is_already_stored {
            self.sync_digest.record_arrival(ChunkArrival {
                scope: scope.clone(),
                epoch: pending.epoch,
                generation: call.generation,
                chunk: name,
            });
            return Ok(Step::Stored);
        }
        let Some(body) = call.body else {
            window.claim_fetch(name.hash, now);
            return Ok(Step::Reply(RegisterReply::SendBody));
        };
        let chunk = Chunk::receive(scope, name, &body).map_err(|why| {
            Refusal::Invalid(format!("chunk {} is refused: {why}", call.chunk_index))
        })?;
        let bytes = disk_size(&body);
        self.charge(scope, bytes).map_err(|why| self.record_no_space(pending, why))?;
        self.scopes.get_for_write(scope, pending.epoch)?.window(now).incoming_bytes += bytes;
        Ok(Step::Store(chunk, body))
    }

    /// Records the refusal as the scope's error. The minion still retries, since space may be
    /// freed.
    fn record_no_space(&mut self, call: &PendingCall, refusal: Refusal) -> Refusal {
        self.record_failure(&call.scope, call.epoch, refusal.to_string(), call.since);
        refusal
    }

    pub(super) fn record_failure(
        &mut self,
        scope: &Scope,
        epoch: Epoch,
        error: String,
        since: Option<u64>,
    ) {
        let Ok(state) = self.scopes.get_for_write(scope, epoch) else { return };
        if state.error.as_ref() != Some(&error) {
            self.events.failed(scope, epoch, &error, since);
        }
        metrics::REGISTRATIONS_FAILED.inc();
        state.fail(error);
    }
}

impl PendingCall {
    pub(super) fn reply(self, reply: RegisterReply) {
        self.responder.reply::<RegisterCall>(&reply);
    }
}
