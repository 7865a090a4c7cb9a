//! This master's part of the inventories that are sharded over the ring.
//!
//! The index holds everything that this master can answer for: its chunks of each current inventory
//! and, for a while, chunks that it has released. A query must therefore name the chunks to read,
//! using the shard map. Writers update the index before the shard map, and queries read them in the
//! opposite order.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_index::Inventory;
use brine_index::chunks::StoredChunk;
use brine_wire::peer::banks::BankName;
use brine_wire::peer::messages::ChunkArrival;
use brine_wire::peer::shards::{ChunkState, ShardStats};
use brine_wire::{ChunkHash, ChunkRef, Manifest, Scope};
use tokio::sync::{Notify, mpsc, watch};

use super::DuplicateCheck;
use super::manifests::InventoryVersion;
use super::writer::RegistryWriter;
use crate::inventory::placement::{Placement, RebalancePlan, Shard, ShardMap};

/// A released chunk stays until no query has used it for this long, so that a slightly stale
/// master, or a listing in progress, still gets its answer.
const LINGER: Duration = Duration::from_secs(5);

/// A chunk counts as lost for this long after it was last reported lost.
const LOSS_TTL: Duration = Duration::from_secs(30);

/// The extra state of an inventory that is sharded.
#[derive(Clone)]
pub(super) struct ShardedState {
    pub(super) manifest: Arc<Manifest>,
    listed: HashSet<ChunkRef>,
    /// The chunks that no master has, as far as this one knows.
    lost: HashSet<ChunkHash>,
}

impl ShardedState {
    pub(super) fn new(manifest: Manifest) -> Self {
        let listed = manifest.0.iter().copied().collect();
        Self { manifest: manifest.into(), listed, lost: HashSet::new() }
    }

    pub(super) fn lists(&self, chunk: ChunkRef) -> bool {
        self.listed.contains(&chunk)
    }

    /// Whether the cluster has the chunk, so that the minion need not send it.
    pub(super) fn is_in_cluster(&self, chunk: ChunkRef) -> bool {
        self.lists(chunk) && !self.lost.contains(&chunk.hash)
    }

    pub(super) fn has_losses(&self) -> bool {
        !self.lost.is_empty()
    }

    pub(super) fn lists_a_chunk_twice(&self) -> bool {
        self.listed.len() < self.manifest.0.len()
    }
}

pub(super) struct LocalShards {
    pub(super) placement: Placement,
    pub(super) shard_map: watch::Sender<Arc<ShardMap>>,
    pub(super) rebalance_needed: Arc<Notify>,
    /// Unbounded, because each check holds a minion's call, which counts against that connection's
    /// request limit.
    pub(super) duplicate_checks: mpsc::UnboundedSender<DuplicateCheck>,
    /// Has entries only for scopes that need rebalancing.
    rebalance: BTreeMap<Scope, ScopeRebalance>,
    lingering: BTreeMap<Scope, Vec<Arc<StoredChunk>>>,
    /// When a lost chunk was last reported, for each scope.
    loss_reported_at: BTreeMap<Scope, Instant>,
}

#[derive(Default)]
struct ScopeRebalance {
    missing: Vec<ChunkArrival>,
    surplus: Vec<ChunkArrival>,
}

impl LocalShards {
    pub(super) fn new(
        placement: Placement,
        duplicate_checks: mpsc::UnboundedSender<DuplicateCheck>,
    ) -> Self {
        let shard_map = ShardMap { placement: placement.clone(), manifests: BTreeMap::new() };
        let (rebalance_needed, rebalance, lingering, loss_reported_at) = Default::default();
        let shard_map = watch::Sender::new(shard_map.into());
        Self {
            placement,
            shard_map,
            rebalance_needed,
            duplicate_checks,
            rebalance,
            lingering,
            loss_reported_at,
        }
    }

    /// Lets the chunks of `before` that `inventory` does not have linger, and returns all chunks to
    /// publish in the index for its scope.
    pub(super) fn replace_chunks(
        &mut self,
        inventory: &InventoryVersion,
        before: &Inventory,
    ) -> (Scope, Inventory) {
        let scope = inventory.scope().clone();
        let mut lingering = self.lingering.remove(&scope).unwrap_or_default();
        if !self.placement.is_sharded(&scope) {
            return inventory.for_index();
        }
        let local = inventory.local_hashes();
        let is_released = |chunk: &Arc<StoredChunk>| !local.contains(&chunk.name().hash);
        lingering.retain(is_released);
        lingering
            .extend(before.iter().filter(|it| is_released(it)).inspect(|it| it.touch()).cloned());
        let indexed = inventory.chunks.iter().chain(&lingering).cloned().collect();
        if !lingering.is_empty() {
            self.lingering.insert(scope.clone(), lingering);
        }
        (scope, indexed)
    }

    /// Adds an inventory to the shard map, and computes its missing and surplus chunks. The index
    /// must have it already.
    pub(super) fn track(&mut self, inventory: &InventoryVersion) {
        let scope = inventory.scope();
        let manifest = inventory.sharded.as_ref().map(|sharded| &sharded.manifest);
        self.update_shard_map(scope, manifest.filter(|manifest| !manifest.0.is_empty()));
        self.rebalance.remove(scope);
        let Some(manifest) = manifest else { return };
        let (mut work, version) = (ScopeRebalance::default(), inventory.head.version);
        let damaged = inventory.chunks.iter().filter(|chunk| chunk.is_damaged());
        let damaged: HashSet<_> = damaged.map(|chunk| chunk.name().hash).collect();
        let local = inventory.local_hashes();
        for &chunk in &manifest.0 {
            let list = match self.placement.owns(Shard { scope, chunk }) {
                true if !local.contains(&chunk.hash) || damaged.contains(&chunk.hash) => {
                    &mut work.missing
                }
                false if local.contains(&chunk.hash) => &mut work.surplus,
                _ => continue,
            };
            let (epoch, generation) = (version.epoch, version.generation);
            list.push(ChunkArrival { scope: scope.clone(), epoch, generation, chunk });
        }
        if !work.missing.is_empty() || !work.surplus.is_empty() {
            self.rebalance.insert(scope.clone(), work);
            self.rebalance_needed.notify_one();
        }
    }

    pub(super) fn forget(&mut self, scope: &Scope) {
        self.update_shard_map(scope, None);
        self.rebalance.remove(scope);
        self.lingering.remove(scope);
    }

    pub(super) fn rebalance(&self) -> RebalancePlan {
        let all = |list: fn(&ScopeRebalance) -> &Vec<ChunkArrival>| {
            self.rebalance.values().flat_map(list).cloned()
        };
        RebalancePlan {
            placement: self.placement.clone(),
            missing: all(|work| &work.missing).collect(),
            surplus: all(|work| &work.surplus).collect(),
        }
    }

    fn update_shard_map(&self, scope: &Scope, manifest: Option<&Arc<Manifest>>) {
        if self.shard_map.borrow().manifests.get(scope).map(Arc::as_ptr)
            != manifest.map(Arc::as_ptr)
        {
            self.shard_map.send_modify(|shard_map| {
                let manifests = &mut Arc::make_mut(shard_map).manifests;
                match manifest {
                    Some(manifest) => manifests.insert(scope.clone(), manifest.clone()),
                    None => manifests.remove(scope),
                };
            });
        }
    }
}

impl RegistryWriter {
    pub(super) fn set_placement(&mut self, placement: Placement) {
        if placement != self.shards.placement {
            self.shards.placement = placement.clone();
            self.shards
                .shard_map
                .send_modify(|shard_map| Arc::make_mut(shard_map).placement = placement);
            self.recompute_rebalance();
            self.history.recheck_chunks();
        }
    }

    /// Recomputes the missing and surplus chunks of every scope.
    pub(super) fn recompute_rebalance(&mut self) {
        let inventories =
            self.scopes.iter_mut().filter_map(|(_, _, state)| state.committed.as_ref());
        inventories.for_each(|inventory| self.shards.track(inventory));
    }

    pub(super) fn stats(&mut self) -> BTreeMap<BankName, ShardStats> {
        let mut banks = BTreeMap::from(
            [BankName::Grains, BankName::ResourceGrains].map(|bank| (bank, ShardStats::default())),
        );
        for inventory in self.scopes.iter_mut().filter_map(|(_, _, state)| state.committed.as_ref())
        {
            let is_minion = inventory.scope().rtype.is_minion();
            let bank = if is_minion { BankName::Grains } else { BankName::ResourceGrains };
            let stats = banks.entry(bank).or_default();
            for chunk in inventory.chunks.iter().filter(|chunk| !chunk.is_damaged()) {
                stats.chunks += 1;
                stats.rows += u64::from(chunk.name().records);
            }
            if let Some(work) = self.shards.rebalance.get(inventory.scope()) {
                stats.missing += work.missing.len() as u64;
                stats.surplus += work.surplus.len() as u64;
            }
        }
        banks
    }

    pub(super) fn chunk_states(&mut self, chunks: &[ChunkHash]) -> Vec<ChunkState> {
        let mut committed = HashMap::new();
        let chunk_states = chunks.iter().map(|&hash| {
            let Some(stored) = self.chunks.find(hash) else { return ChunkState::Absent };
            let (scope, chunk) = (stored.scope(), stored.name());
            let local = committed.entry(scope.clone()).or_insert_with(|| {
                self.scopes
                    .committed(scope)
                    .map(|inventory| inventory.local_hashes())
                    .unwrap_or_default()
            });
            match local.contains(&hash) && self.shards.placement.owns(Shard { scope, chunk }) {
                true => ChunkState::Owned,
                false => ChunkState::Present,
            }
        });
        chunk_states.collect()
    }

    /// Releases chunks that their owners have stored, unless the placement has changed since
    /// `placement`.
    pub(super) fn release(&mut self, placement: &Placement, chunks: &[ChunkArrival]) {
        if *placement == self.shards.placement {
            let released: HashSet<_> = chunks.iter().map(|arrival| arrival.chunk.hash).collect();
            let changes = chunks.chunk_by(|a, b| a.scope == b.scope).filter_map(|same_scope| {
                let local = self.scopes.committed(&same_scope[0].scope)?.chunks.iter();
                let kept = local.filter(|chunk| !released.contains(&chunk.name().hash));
                Some((same_scope[0].scope.clone(), kept.cloned().collect()))
            });
            let changes = changes.collect();
            self.set_local_chunks(changes);
        }
    }

    /// Adds newly fetched chunks to these scopes' committed inventories.
    pub(super) fn add_fetched_chunks(&mut self, scopes: BTreeSet<Scope>) -> Result<()> {
        let mut changes = Vec::new();
        for scope in scopes {
            let Some(inventory) = self.scopes.committed(&scope) else { continue };
            let Some(sharded) = &mut inventory.sharded else { continue };
            let manifest = sharded.manifest.clone();
            sharded.lost.retain(|&hash| self.chunks.find(hash).is_none());
            let local = inventory.local_hashes();
            let wanted = manifest.0.iter().filter(|&&chunk| {
                local.contains(&chunk.hash)
                    || self.shards.placement.owns(Shard { scope: &scope, chunk })
            });
            let chunks = wanted.filter_map(|&chunk| self.chunks.get(&scope, chunk)).collect();
            changes.push((scope, chunks));
        }
        let outcomes = self.index.prepare(&changes, false);
        let mut prepared = outcomes.iter().map(Result::is_ok);
        changes.retain(|_| prepared.next() == Some(true));
        let scopes = Vec::from_iter(changes.iter().map(|(scope, _)| scope.clone()));
        self.set_local_chunks(changes);
        for scope in &scopes {
            if let Some(state) = self.scopes.get(scope) {
                state.close_obsolete_window();
            }
        }
        outcomes.into_iter().try_for_each(|outcome| Ok(outcome?))
    }

    /// Records that no master has these chunks, and asks their minions to register again.
    pub(super) fn report_lost(&mut self, chunks: Vec<(Scope, ChunkHash)>) {
        for same_scope in chunks.chunk_by(|a, b| a.0 == b.0) {
            let scope = &same_scope[0].0;
            let gone = same_scope
                .iter()
                .map(|(_, hash)| *hash)
                .filter(|&it| self.chunks.find(it).is_none());
            if self.mark_lost(scope, gone.collect()) {
                tracing::warn!("no master has all of {scope}, until its minion sends it again");
                self.scopes.send_heads(&scope.minion, self.window_ttl);
            }
        }
    }

    /// Marks chunks as lost. Returns whether they are the scope's first losses.
    pub(super) fn mark_lost(&mut self, scope: &Scope, gone: HashSet<ChunkHash>) -> bool {
        let Some(InventoryVersion { sharded: Some(sharded), .. }) = self.scopes.committed(scope)
        else {
            return false;
        };
        let had_losses = sharded.has_losses();
        let listed = sharded.manifest.0.iter().map(|chunk| chunk.hash);
        sharded.lost.extend(listed.filter(|hash| gone.contains(hash)));
        self.shards.loss_reported_at.insert(scope.clone(), Instant::now());
        !had_losses && sharded.has_losses()
    }

    pub(super) fn maintain_shards(&mut self, now: Instant) {
        for (scope, _) in
            self.shards.loss_reported_at.extract_if(.., |_, since| now >= *since + LOSS_TTL)
        {
            if let Some(InventoryVersion { sharded: Some(sharded), .. }) =
                self.scopes.committed(&scope)
            {
                sharded.lost.clear();
            }
        }
        let mut changes = Vec::new();
        for (scope, lingering) in &mut self.shards.lingering {
            if lingering.extract_if(.., |chunk| chunk.idle_for(now) >= LINGER).count() > 0
                && let Some(inventory) = self.scopes.committed(scope)
            {
                let indexed = inventory.chunks.iter().chain(&*lingering).cloned().collect();
                changes.push((scope.clone(), indexed));
            }
        }
        self.shards.lingering.retain(|_, lingering| !lingering.is_empty());
        if !changes.is_empty() {
            self.index.publish(changes);
        }
    }

    /// Replaces the local chunks of these scopes' inventories. The index must have prepared them.
    fn set_local_chunks(&mut self, changes: Vec<(Scope, Inventory)>) {
        let mut indexed = Vec::new();
        for (scope, chunks) in changes {
            let Some(inventory) = self.scopes.committed(&scope) else { continue };
            let before = std::mem::replace(&mut inventory.chunks, chunks);
            // After a routing change, an inventory stops being sharded once all of its chunks are
            // here.
            if !self.shards.placement.is_sharded(&scope) {
                inventory
                    .sharded
                    .take_if(|sharded| sharded.manifest.0.len() == inventory.chunks.len());
            }
            indexed.push(self.shards.replace_chunks(inventory, &before));
        }
        let scopes = Vec::from_iter(indexed.iter().map(|(scope, _)| scope.clone()));
        self.index.publish(indexed);
        for scope in &scopes {
            if let Some(inventory) = self.scopes.committed(scope) {
                self.shards.track(inventory);
            }
        }
    }
}
