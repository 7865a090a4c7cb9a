//! The registry's writer thread: startup, batched command handling, and periodic maintenance.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_index::chunks::ChunkStore;
use brine_index::{IndexWriter, Inventory};
use brine_runtime::daemon::WarnOnce;
use brine_wire::peer::messages::ScopeHead;
use brine_wire::{Epoch, MinionId, Scope};
use tokio::sync::watch;

use super::commit::{ChunkWrite, PendingCommit};
use super::events::InventoryEvents;
use super::history::HistoryWriter;
use super::local_shards::LocalShards;
use super::manifests::{self, InventoryVersion, ManifestRow};
use super::quota::Quota;
use super::replica_quota::PeerCopies;
use super::scopes::{ScopeStatus, Scopes};
use super::{Command, MAINTENANCE_INTERVAL, RegistrySettings};
use crate::cluster::membership::SyncDigest;

/// A batch is flushed early once its chunks take this much memory.
const MAX_BATCH_BYTES: usize = 16 << 20;

pub(super) struct RegistryWriter {
    pub(super) scopes: Scopes,
    pub(super) chunks: ChunkStore,
    pub(super) index: IndexWriter,
    pub(super) shards: LocalShards,
    pub(super) sync_digest: SyncDigest,
    pub(super) events: InventoryEvents,
    pub(super) history: HistoryWriter,
    pub(super) window_ttl: Duration,
    pub(super) max_resources: u64,
    pub(super) quota: Quota,
    pub(super) copies: PeerCopies,
    /// The heads to pull again: those found damaged at the last check, and deferred copies that now
    /// fit.
    pub(super) damaged: watch::Sender<Vec<ScopeHead>>,
    last_maintenance: Instant,
    /// The earliest time at which a window can have exceeded its idle TTL.
    next_eviction: Instant,
    reclaim_warning: WarnOnce,
}

/// The disk work deferred by a batch of commands. Chunks are written first, then commits.
#[derive(Default)]
pub(super) struct WriteBatch {
    pub(super) writes: Vec<ChunkWrite>,
    /// The memory used by `writes`.
    pub(super) bytes: usize,
    pub(super) pending_commits: Vec<PendingCommit>,
}

impl RegistryWriter {
    pub(super) fn open(
        dir: &Path,
        settings: RegistrySettings,
        epochs: HashMap<MinionId, Epoch>,
        shards: LocalShards,
        is_restored: bool,
        sync_digest: SyncDigest,
        events: InventoryEvents,
    ) -> Result<Self> {
        let (chunks, on_disk) = ChunkStore::open(dir)?;
        let origin = (shards.placement.local_store(), is_restored);
        let history = HistoryWriter::open(chunks.database(), &settings, &epochs, origin)?;
        let mut scopes = Scopes::default();
        for (minion, epoch) in epochs {
            scopes.set_epoch(&minion, Some(epoch));
        }
        let (mut inventories, mut stale) = (Vec::new(), Vec::new());
        for ManifestRow { head, manifest } in manifests::load(chunks.database())? {
            if !scopes.wants(&head.scope, head.version) {
                stale.push(head.scope);
                continue;
            }
            let local_chunks =
                manifest.0.iter().filter_map(|it| chunks.get_including_damaged(&head.scope, *it));
            let local_chunks: Inventory = local_chunks.collect();
            // An inventory that was sharded before a routing change stays sharded until all of its
            // chunks are here.
            inventories.push(
                match shards.placement.is_sharded(&head.scope)
                    || local_chunks.len() < manifest.0.len()
                {
                    true => InventoryVersion::sharded(head, manifest, local_chunks),
                    false => InventoryVersion::new(head, local_chunks),
                },
            );
        }
        manifests::delete(chunks.database(), &stale)?;
        let published = inventories
            .iter()
            .filter(|inventory| inventory.count > 0)
            .map(InventoryVersion::for_index)
            .collect();
        let (index, unreadable) = IndexWriter::open(&dir.join("index"), published)?;
        for inventory in &mut inventories {
            if unreadable.iter().any(|(scope, _)| scope == inventory.scope()) {
                match inventory.sharded {
                    // The intact chunks go into a window below, from which the rebalancer takes
                    // them.
                    Some(_) => inventory.chunks = Inventory::default(),
                    None => *inventory = InventoryVersion::lost(inventory.head.clone()),
                }
            }
        }

        let mut writer = Self {
            scopes,
            chunks,
            index,
            shards,
            sync_digest,
            events,
            history,
            window_ttl: settings.cluster_resource_register_pending_ttl.0,
            max_resources: settings.max_resources,
            quota: Quota::new(dir, settings.inventory_max_bytes),
            copies: PeerCopies::default(),
            damaged: watch::Sender::default(),
            last_maintenance: Instant::now(),
            next_eviction: Instant::now(),
            reclaim_warning: WarnOnce::default(),
        };
        // Chunks in no manifest were acknowledged in a window, so reopen that window for the
        // minion.
        let mut unlisted: HashMap<_, _> =
            on_disk.into_iter().map(|chunk| (chunk.name().hash, chunk)).collect();
        for chunk in inventories.iter().flat_map(|inventory| inventory.chunks.iter()) {
            unlisted.remove(&chunk.name().hash);
        }
        writer.install(inventories);
        writer.start_history()?;
        unlisted.retain(|&hash, chunk| !writer.history.kept.has(chunk.scope(), hash));
        for chunk in unlisted.into_values().filter(|chunk| !chunk.is_damaged()) {
            if let Some(state) = writer.scopes.get_or_create(chunk.scope()) {
                state.window(Instant::now()).pin(chunk.name(), chunk.size(), chunk.clone());
            }
        }
        writer.request_repairs();
        Ok(writer)
    }

    pub(super) fn handle(&mut self, commands: Vec<Command>) {
        let mut batch = WriteBatch::default();
        for command in commands {
            command(self, &mut batch);
            if batch.bytes > MAX_BATCH_BYTES {
                self.flush(&mut batch);
            }
        }
        self.flush(&mut batch);
        let now = Instant::now();
        if now >= self.last_maintenance + MAINTENANCE_INTERVAL {
            self.last_maintenance = now;
            self.maintain(now);
        }
    }

    pub(super) fn flush(&mut self, batch: &mut WriteBatch) {
        let WriteBatch { writes, mut pending_commits, .. } = std::mem::take(batch);
        self.write_chunks(writes, &mut pending_commits);
        self.commit(pending_commits);
    }

    pub(super) fn set_epochs(&mut self, epochs: Vec<(MinionId, Option<Epoch>)>) {
        self.end_epochs(epochs.iter().map(|(minion, _)| minion));
        let invalidated = epochs
            .iter()
            .flat_map(|(minion, epoch)| self.scopes.set_epoch(minion, *epoch))
            .collect();
        self.remove(invalidated);
    }

    pub(super) fn status(&mut self) -> Vec<(Scope, ScopeStatus)> {
        let now = Instant::now();
        let scope = |minion: &MinionId, rtype: &_| Scope {
            minion: minion.clone(),
            rtype: Clone::clone(rtype),
        };
        self.scopes
            .iter_mut()
            .map(|(minion, rtype, state)| (scope(minion, rtype), state.status(now)))
            .collect()
    }

    /// Removes scopes from the index, the advertised heads and the disk.
    fn remove(&mut self, scopes: Vec<Scope>) {
        if scopes.is_empty() {
            return;
        }
        self.index
            .publish(scopes.iter().map(|scope| (scope.clone(), Inventory::default())).collect());
        scopes.iter().for_each(|scope| self.shards.forget(scope));
        self.sync_digest.remove_heads(&scopes);
        // If this fails, the rows belong to an ended epoch, so the next startup drops them.
        if let Err(error) = manifests::delete(self.chunks.database(), &scopes) {
            tracing::warn!("{error:#}");
        }
    }

    /// Requests each damaged inventory again, from its minion and from every peer.
    fn request_repairs(&mut self) {
        let inventories =
            self.scopes.iter_mut().filter_map(|(_, _, state)| state.committed.as_ref());
        let damaged = inventories.filter(|inventory| inventory.is_damaged());
        let heads: Vec<_> = damaged.map(|inventory| inventory.head.clone()).collect();
        for ScopeHead { scope, .. } in &heads {
            tracing::warn!("{scope} is damaged on disk, until its minion or a peer sends it again");
            self.scopes.send_heads(&scope.minion, self.window_ttl);
        }
        self.damaged.send_replace(heads);
    }

    fn maintain(&mut self, now: Instant) {
        if now >= self.next_eviction {
            self.evict_idle_windows(now);
        }
        if self.chunks.take_damage_flag() {
            self.request_repairs();
            self.recompute_rebalance();
        }
        self.maintain_shards(now);
        self.prune_refusals();
        self.retry_deferred_copies(now);
        self.maintain_history(now);
        self.index.maintain();
        match self.chunks.reclaim() {
            Ok(()) => self.reclaim_warning.clear(),
            Err(error) => self.reclaim_warning.warn(format!("cannot reclaim disk: {error:#}")),
        }
    }

    fn evict_idle_windows(&mut self, now: Instant) {
        let (ttl, mut longest_idle) = (self.window_ttl, Duration::ZERO);
        for (minion, rtype, state) in self.scopes.iter_mut() {
            if let Some(window) = state.window.take_if(|window| window.idle(now) >= ttl) {
                let (age, (chunks, count)) = (window.age(now).as_secs(), window.size());
                tracing::warn!(
                    "evicted an idle registration of minion {minion}, type {rtype}: age {age} s, count {count} in \
                     {chunks} chunks; the previous inventory stays (cluster_resource_register_pending_ttl)"
                );
            }
            if let Some(window) = &state.window {
                longest_idle = longest_idle.max(window.idle(now));
            }
        }
        self.next_eviction = now + (ttl - longest_idle);
    }
}
