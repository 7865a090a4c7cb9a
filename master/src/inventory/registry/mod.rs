//! The registry: every accepted minion's inventories, from register calls to the published index.
//!
//! One thread, the [`RegistryWriter`], owns all state. Minions write through `calls` and peers
//! through `pulls`. Both add chunks to a scope's `window`, and both end in `commit`. Queries bypass
//! the thread by taking a snapshot of the index. With sharding, the registry stores only its
//! `local_shards`. `quota` limits the bytes accepted from minions, and `replica_quota` those from
//! peers. `history` records each version that is committed.

mod calls;
mod commit;
mod duplicate_check;
mod events;
mod history;
mod local_shards;
mod manifests;
mod pulls;
mod quota;
mod replica_quota;
mod scopes;
mod window;
mod writer;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_index::chunks::StoredChunk;
use brine_index::{Index, Snapshot};
use brine_runtime::config::Seconds;
use brine_runtime::worker::Worker;
use brine_runtime::{settings, storage};
use brine_transport::{Responder, Sender};
use brine_wire::minion::register::{RegisterCall, SourceFailure};
use brine_wire::peer::banks::BankName;
use brine_wire::peer::history::Position;
use brine_wire::peer::messages::{ChunkArrival, ScopeHead};
use brine_wire::peer::shards::{ChunkState, ShardStats};
use brine_wire::{ChunkHash, ChunkRef, Epoch, Manifest, MinionId, Scope, ToMinion};

pub(crate) use duplicate_check::{CheckError, DuplicateCheck};
pub(crate) use events::Registered;
pub(crate) use history::{Delta, LocalChunks, Wants};
use local_shards::LocalShards;
pub(crate) use manifests::listed_chunks;
pub(crate) use scopes::ScopeStatus;
use tokio::sync::{Notify, mpsc, oneshot, watch};

use super::placement::{Placement, RebalancePlan, ShardMap};
use crate::cluster::membership::{Cluster, SyncDigest};
use crate::events::EventLog;
use writer::{RegistryWriter, WriteBatch};

settings! {
    pub(crate) struct RegistrySettings {
        /// Seconds after which an idle, unfinished registration is dropped.
        cluster_resource_register_pending_ttl: Seconds = Seconds::new(300),
        /// The maximum number of resources per minion, across all of its types.
        max_resources: u64 = 20_000_000,
        /// The maximum total size in bytes of all inventories and minions' grains, including their
        /// index.
        inventory_max_bytes: u64 = 16 << 30,
        /// How many seconds the history keeps a change of an inventory.
        inventory_history_max_age: Seconds = Seconds::new(30 * 24 * 60 * 60),
        /// How many bytes of replaced inventories the history keeps. When it is full, the oldest
        /// changes of the minion that uses most are removed.
        inventory_history_max_bytes: u64 = 1 << 30,
    }
}

/// How often idle windows are checked for and disk space is reclaimed.
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);

/// A task for the writer thread. Disk writes are deferred to the [`WriteBatch`].
type Command = Box<dyn FnOnce(&mut RegistryWriter, &mut WriteBatch) + Send>;

#[derive(Clone)]
pub(crate) struct Registry {
    worker: Worker<Command>,
    index: Index,
    damaged: watch::Receiver<Vec<ScopeHead>>,
    shard_map: watch::Receiver<Arc<ShardMap>>,
    history_end: watch::Receiver<Position>,
    rebalance_needed: Arc<Notify>,
    scratch: Arc<Path>,
}

/// The work that the registry leaves to tasks which can reach the other members.
pub(crate) struct Queues {
    /// For the rebalancer in [`super::shards`].
    pub(crate) duplicate_checks: mpsc::UnboundedReceiver<DuplicateCheck>,
    /// For [`super::history`] to count and publish.
    pub(crate) registered: mpsc::UnboundedReceiver<Registered>,
}

impl Registry {
    /// Opens the registry. `epochs` lists the accepted minions; data from any other epoch is
    /// dropped.
    pub(crate) fn open(
        dir: &Path,
        settings: RegistrySettings,
        epochs: HashMap<MinionId, Epoch>,
        placement: Placement,
        is_restored: bool,
        sync_digest: &SyncDigest,
        events: &EventLog,
    ) -> Result<(Self, Queues)> {
        let scratch = dir.join("scratch");
        let _ = std::fs::remove_dir_all(&scratch);
        storage::private_dir(&scratch)?;
        let (check_sender, duplicate_checks) = mpsc::unbounded_channel();
        let shards = LocalShards::new(placement, check_sender);
        let (shard_map, rebalance_needed) =
            (shards.shard_map.subscribe(), shards.rebalance_needed.clone());
        let (events, registered) = events::InventoryEvents::new(events, &scratch);
        let mut writer = RegistryWriter::open(
            dir,
            settings,
            epochs,
            shards,
            is_restored,
            sync_digest.clone(),
            events,
        )?;
        let (index, damaged) = (writer.index.index(), writer.damaged.subscribe());
        let history_end = writer.history.end.subscribe();
        let worker = Worker::spawn("registry", MAINTENANCE_INTERVAL, move |commands| {
            writer.handle(commands)
        })?;
        Ok((
            Self {
                worker,
                index,
                damaged,
                shard_map,
                history_end,
                rebalance_needed,
                scratch: scratch.into(),
            },
            Queues { duplicate_checks, registered },
        ))
    }

    /// Every inventory acknowledged so far, but only the local chunks of sharded ones. To query the
    /// whole fleet, use a [`TargetQuery`](crate::query::fleet::TargetQuery).
    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.index.snapshot()
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    pub(crate) async fn status(&self) -> Vec<(Scope, ScopeStatus)> {
        self.call(|writer| writer.status()).await
    }

    /// Describes the registrations that are refused for lack of space, if any.
    pub(crate) async fn quota_problem(&self) -> Option<String> {
        self.call(|writer| writer.quota_problem()).await
    }

    /// Records which minions were accepted or removed. All later commands see the change.
    pub(crate) fn set_epochs(&self, epochs: Vec<(MinionId, Option<Epoch>)>) {
        self.send(|writer, _| writer.set_epochs(epochs));
    }

    /// Waits until earlier calls to `set_epochs` have taken effect.
    pub(crate) async fn barrier(&self) {
        self.call(|_| ()).await;
    }

    /// Sends this master's heads to a minion daemon that has signed on, now and whenever they
    /// change.
    pub(crate) fn attach(&self, minion: &MinionId, epoch: Epoch, daemon: Sender<ToMinion>) {
        let minion = minion.clone();
        self.send(move |writer, _| writer.attach(&minion, epoch, daemon));
    }

    pub(crate) fn register(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        call: RegisterCall,
        responder: Responder,
    ) {
        let scope = Scope { minion: minion.clone(), rtype: call.chunk_rtype.clone() };
        self.send(move |writer, batch| writer.register(scope, epoch, call, responder, batch));
    }

    pub(crate) fn source_failed(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        failure: SourceFailure,
        responder: Responder,
    ) {
        let scope = Scope { minion: minion.clone(), rtype: failure.rtype.clone() };
        self.send(move |writer, batch| {
            writer.source_failed(&scope, epoch, failure, batch);
            responder.reply::<SourceFailure>(&());
        });
    }

    /// The inventories to request from peers again. Some may have been repaired since.
    pub(crate) fn damaged(&self) -> watch::Receiver<Vec<ScopeHead>> {
        self.damaged.clone()
    }

    /// Filters a peer's heads to those newer than ours. Each comes with its manifest if this master
    /// already has the same one.
    pub(crate) async fn newer_heads(
        &self,
        heads: Vec<ScopeHead>,
    ) -> Vec<(ScopeHead, Option<Manifest>)> {
        self.call(|writer| writer.newer_heads(heads)).await
    }

    /// Pins the chunks that are already stored, and returns those that the caller should fetch.
    pub(crate) async fn claim_fetch(&self, chunks: Vec<ChunkArrival>) -> Vec<ChunkArrival> {
        self.call(|writer| writer.claim_fetch(chunks)).await
    }

    /// Verifies and stores chunk bodies received from a peer.
    pub(crate) async fn store(&self, bodies: Vec<(ChunkArrival, Vec<u8>)>) -> Result<(), String> {
        self.call_with_reply(|writer, batch, done| writer.store(bodies, done, batch)).await
    }

    /// Commits each of a peer's inventories that is sharded or whose chunks are all stored here.
    pub(crate) async fn commit_from_peer(
        &self,
        inventories: Vec<(ScopeHead, Manifest)>,
    ) -> Result<(), String> {
        self.call(|writer| writer.commit_from_peer(inventories)).await
    }

    /// For a peer: returns the manifest of each head that is still current, for as many heads as
    /// fit in a reply.
    pub(crate) async fn manifests(&self, heads: Vec<ScopeHead>) -> Vec<Option<Manifest>> {
        self.call(move |writer| writer.manifests(&heads)).await
    }

    /// For a peer: returns each chunk that is still stored.
    pub(crate) async fn chunks(
        &self,
        names: Vec<(Scope, ChunkRef)>,
    ) -> Vec<Option<Arc<StoredChunk>>> {
        self.call(move |writer| {
            names.iter().map(|(scope, name)| writer.chunks.get(scope, *name)).collect()
        })
        .await
    }

    pub(crate) fn shard_map(&self) -> Arc<ShardMap> {
        self.shard_map.borrow().clone()
    }

    /// A directory for queries' temporary files, emptied at startup.
    pub(crate) fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Recomputes the chunk placement from the current members, and returns it.
    pub(crate) async fn update_placement(&self, cluster: &Cluster) -> Placement {
        let cluster = cluster.clone();
        self.call(move |writer| {
            writer.set_placement(cluster.with_view(Placement::of));
            writer.shards.placement.clone()
        })
        .await
    }

    /// Counts the chunks that this master stores, is missing, and has in surplus under the current
    /// membership.
    pub(crate) async fn shard_stats(&self, cluster: &Cluster) -> BTreeMap<BankName, ShardStats> {
        self.update_placement(cluster).await;
        self.call(RegistryWriter::stats).await
    }

    pub(crate) async fn rebalance_plan(&self) -> RebalancePlan {
        self.call(|writer| writer.shards.rebalance()).await
    }

    /// Waits until there may be new rebalancing work.
    pub(crate) async fn rebalance_needed(&self) {
        self.rebalance_needed.notified().await;
    }

    pub(crate) async fn chunk_states(&self, chunks: Vec<ChunkHash>) -> Vec<ChunkState> {
        self.call(move |writer| writer.chunk_states(&chunks)).await
    }

    /// Releases chunks that all of their owners under `placement` have stored.
    pub(crate) async fn release(&self, placement: Placement, chunks: Vec<ChunkArrival>) {
        self.call(move |writer| writer.release(&placement, &chunks)).await;
    }

    /// Adds newly fetched chunks to these scopes' committed inventories.
    pub(crate) async fn add_fetched_chunks(&self, scopes: BTreeSet<Scope>) -> Result<()> {
        self.call(|writer| writer.add_fetched_chunks(scopes)).await
    }

    /// Asks the minions to resend chunks that their owners cannot find.
    pub(crate) fn report_lost(&self, chunks: Vec<(Scope, ChunkHash)>) {
        self.send(|writer, _| writer.report_lost(chunks));
    }

    fn send(&self, command: impl FnOnce(&mut RegistryWriter, &mut WriteBatch) + Send + 'static) {
        self.worker.send(Box::new(command));
    }

    async fn call<T: Send + 'static>(
        &self,
        f: impl FnOnce(&mut RegistryWriter) -> T + Send + 'static,
    ) -> T {
        self.call_with_reply(|writer, _, reply| drop(reply.send(f(writer)))).await
    }

    async fn call_with_reply<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut RegistryWriter, &mut WriteBatch, oneshot::Sender<T>) + Send + 'static,
    ) -> T {
        self.worker.call(|reply| Box::new(|writer, batch| command(writer, batch, reply))).await
    }
}
