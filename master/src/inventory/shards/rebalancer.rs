//! Rebalances chunks, so that this master stores exactly those that it owns.
//!
//! One mechanism handles registrations, membership changes, disk damage and routing changes: fetch
//! each missing chunk from any member that has it, and drop a surplus chunk once all its owners
//! have stored it.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use brine_runtime::daemon::{WarnOnce, blocking};
use brine_wire::peer::messages::ChunkArrival;
use brine_wire::peer::shards::{ChunkState, ChunksLost};
use brine_wire::{ChunkHash, StoreId};
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{ChunkLocations, duplicate_check, pull};
use crate::cluster::membership::{Cluster, Peer, View};
use crate::inventory::placement::{Placement, RebalancePlan, Shard};
use crate::inventory::registry::{DuplicateCheck, Registry};

/// The pause between rounds. It doubles, up to `MAX_PAUSE`, while there is no progress.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// The most lost chunks reported in one round.
const MAX_REPORTED_CHUNKS: usize = 10_000;

/// The most duplicate checks that run at once. The others wait, and so do their minions' calls.
const MAX_CONCURRENT_CHECKS: usize = 4;

/// Runs rebalancing and duplicate checks forever.
pub(crate) async fn run_rebalancer(
    registry: Registry,
    cluster: Cluster,
    checks: mpsc::UnboundedReceiver<DuplicateCheck>,
) {
    tokio::select! {
        _ = follow_members(&registry, &cluster) => {}
        _ = rebalance(&registry, &cluster) => {}
        () = run_checks(&registry, &cluster, checks) => {}
    }
}

async fn follow_members(registry: &Registry, cluster: &Cluster) -> Infallible {
    loop {
        let placed = registry.update_placement(cluster).await;
        cluster.wait_for(|view| (Placement::of(view) != placed).then_some(())).await;
    }
}

async fn run_checks(
    registry: &Registry,
    cluster: &Cluster,
    mut checks: mpsc::UnboundedReceiver<DuplicateCheck>,
) {
    let mut running = JoinSet::new();
    while let Some(check) = checks.recv().await {
        if running.len() == MAX_CONCURRENT_CHECKS {
            running.join_next().await;
        }
        let (registry, cluster) = (registry.clone(), cluster.clone());
        running.spawn(blocking(move || duplicate_check::run(check, &registry, &cluster)));
    }
}

async fn rebalance(registry: &Registry, cluster: &Cluster) -> Infallible {
    let mut rebalancer =
        Rebalancer { registry, cluster, not_found: HashSet::new(), warning: WarnOnce::default() };
    let (mut pause, mut last_left) = (MIN_PAUSE, 0);
    loop {
        let plan = registry.rebalance_plan().await;
        let left = plan.missing.len() + plan.surplus.len();
        pause = if left == last_left { (pause * 2).min(MAX_PAUSE) } else { MIN_PAUSE };
        last_left = left;
        if left == 0 {
            rebalancer.not_found.clear();
            registry.rebalance_needed().await;
        } else {
            rebalancer.round(plan).await;
            tokio::time::sleep(pause).await;
        }
    }
}

struct Rebalancer<'a> {
    registry: &'a Registry,
    cluster: &'a Cluster,
    /// The chunks that no member had in the last round. A chunk in transit can be missed once, so
    /// it counts as lost only the second time.
    not_found: HashSet<ChunkHash>,
    warning: WarnOnce,
}

impl Rebalancer<'_> {
    async fn round(&mut self, RebalancePlan { placement, missing, mut surplus }: RebalancePlan) {
        let (registry, cluster) = (self.registry, self.cluster);
        let hashes = missing.iter().chain(&surplus).map(|arrival| arrival.chunk.hash);
        let locations = ChunkLocations::query(hashes.collect(), registry, cluster).await;
        let all_owners = |ChunkArrival { scope, chunk, .. }: &ChunkArrival, least| {
            let owners = placement.owning_stores(Shard { scope, chunk: *chunk });
            owners.iter().all(|&owner| locations.chunk_state(owner, chunk.hash) >= Some(least))
        };
        surplus.retain(|arrival| all_owners(arrival, ChunkState::Owned));
        if !surplus.is_empty() {
            registry.release(placement.clone(), surplus).await;
        }

        let (mut sources, mut not_found) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for arrival in missing {
            let holders = Vec::from_iter(locations.holders(arrival.chunk.hash));
            let local = Some(placement.local_store()).filter(|local| holders.contains(local));
            match local.or_else(|| fastrand::choice(holders)) {
                Some(source) => sources.entry(source).or_default().push(arrival),
                None if all_owners(&arrival, ChunkState::Absent) => not_found.push(arrival),
                None => {}
            }
        }
        self.fetch(sources).await;
        self.report_lost(not_found).await;
    }

    /// Fetches from one peer at a time, to bound memory use.
    async fn fetch(&mut self, sources: HashMap<StoreId, Vec<ChunkArrival>>) {
        for (source, chunks) in sources {
            let scopes = chunks.iter().map(|arrival| arrival.scope.clone()).collect();
            let fetched = pull::fetch(source, chunks, self.registry, self.cluster).await;
            match self.registry.add_fetched_chunks(scopes).await.and(fetched) {
                Ok(()) => self.warning.clear(),
                Err(error) => self
                    .warning
                    .warn(format!("cannot fetch a chunk that this master owns: {error:#}")),
            }
        }
    }

    async fn report_lost(&mut self, not_found: Vec<ChunkArrival>) {
        let now = not_found.iter().map(|arrival| arrival.chunk.hash).collect();
        let before = std::mem::replace(&mut self.not_found, now);
        let lost = not_found.into_iter().filter(|arrival| before.contains(&arrival.chunk.hash));
        let lost =
            Vec::from_iter(lost.take(MAX_REPORTED_CHUNKS).map(|it| (it.scope, it.chunk.hash)));
        let cluster = self.cluster;
        if lost.is_empty() || !cluster.with_view(View::is_serving) {
            return;
        }
        let peers = cluster
            .with_view(View::others)
            .into_iter()
            .filter_map(|(_, store)| cluster.peer(store));
        let send = async |peer: Peer| peer.sender.call(ChunksLost(lost.clone())).await;
        join_all(peers.map(send)).await;
        self.registry.report_lost(lost);
    }
}
