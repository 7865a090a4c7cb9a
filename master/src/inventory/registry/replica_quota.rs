//! Limits the disk space used by inventories that this master copies from its peers.
//!
//! An inventory that a peer has committed is copied regardless of the quota, so that the masters
//! converge. It is deferred only if it would fill this master's disk. Chunks of a registration
//! still in progress on a peer are copied only within the quota.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use brine_runtime::storage::DiskSpace;
use brine_wire::Scope;
use brine_wire::peer::messages::{ChunkArrival, ScopeHead};

use super::writer::RegistryWriter;

/// A minion's inventories up to this size are never deferred.
const SMALL_BYTES: u64 = 2 << 20;

/// Minimum delay before a deferred inventory is retried.
const RETRY_DELAY: Duration = Duration::from_secs(5);

const NO_SPACE: &str = "this master's disk has no room for the inventory that another member has, \
                       so it keeps the previous one; give it more disk";

#[derive(Default)]
pub(super) struct PeerCopies {
    /// Inventories that peers have committed and this master is missing.
    wanted: HashMap<Scope, ScopeHead>,
    deferred: HashMap<Scope, Deferred>,
}

struct Deferred {
    head: ScopeHead,
    since: Instant,
    /// The size that the copy had reached when it was deferred.
    bytes: u64,
}

impl PeerCopies {
    pub(super) fn is_copying(&self, scope: &Scope) -> bool {
        self.wanted.contains_key(scope)
    }

    pub(super) fn is_deferred(&self, scope: &Scope) -> bool {
        self.deferred.contains_key(scope)
    }

    /// Records a peer's head that is newer than ours, and returns whether to copy it now.
    pub(super) fn want(&mut self, head: &ScopeHead) -> bool {
        if self.deferred.get(&head.scope).is_some_and(|it| it.head.version >= head.version) {
            return false;
        }
        self.deferred.remove(&head.scope);
        if self.wanted.get(&head.scope).is_none_or(|known| known.version < head.version) {
            self.wanted.insert(head.scope.clone(), head.clone());
        }
        true
    }
}

impl RegistryWriter {
    /// Decides whether to store a chunk of `bytes` received from a peer.
    pub(super) fn admit_copy(&mut self, arrival: &ChunkArrival, bytes: u64) -> bool {
        let scope = &arrival.scope;
        if self.copies.is_deferred(scope) {
            return false;
        }
        let committed = self.scopes.committed(scope).map(|inventory| &inventory.head);
        let head = self.copies.wanted.get(scope).or(committed);
        let Some(head) = head.filter(|it| it.version.generation >= arrival.generation).cloned()
        else {
            return self.admit(scope, bytes);
        };
        let (size, growth) = self.projected_size(scope, bytes);
        if growth == 0 || size <= SMALL_BYTES || self.free_bytes() >= size / 4 {
            return true;
        }
        self.record_failure(scope, arrival.epoch, NO_SPACE.into(), head.changed);
        self.copies.wanted.remove(scope);
        let deferred = Deferred { head, since: Instant::now(), bytes: size };
        self.copies.deferred.insert(scope.clone(), deferred);
        false
    }

    /// Forgets copies that are no longer needed, and requests deferred ones again if they now fit.
    pub(super) fn retry_deferred_copies(&mut self, now: Instant) {
        self.copies.wanted.retain(|scope, head| self.scopes.wants(scope, head.version));
        for (scope, deferred) in std::mem::take(&mut self.copies.deferred) {
            let version = deferred.head.version;
            let has_space =
                now >= deferred.since + RETRY_DELAY && self.free_bytes() >= 2 * deferred.bytes;
            let is_wanted = self.scopes.wants(&scope, version);
            let Some(state) = self.scopes.get(&scope) else { continue };
            // With sharding, the manifest may be committed while this master is still missing its
            // chunks.
            let may_miss_shards = state.committed.as_ref().is_some_and(|inventory| {
                inventory.sharded.is_some() && inventory.head.version == version
            });
            if !has_space && (is_wanted || may_miss_shards) {
                state.error.get_or_insert_with(|| NO_SPACE.into());
                self.copies.deferred.insert(scope, deferred);
                continue;
            }
            state.error.take_if(|error| error == NO_SPACE);
            if is_wanted {
                self.damaged.send_modify(|heads| {
                    heads.retain(|head| head.scope != scope);
                    heads.push(deferred.head);
                });
            }
        }
    }

    fn free_bytes(&self) -> u64 {
        DiskSpace::of(&self.quota.dir).map_or(u64::MAX, DiskSpace::available_bytes)
    }
}
