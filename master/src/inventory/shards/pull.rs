//! Fetches from one peer the manifests and chunks that this master is missing.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use brine_wire::peer::messages::{ChunkArrival, FetchChunks, FetchManifests, ScopeHead};
use brine_wire::{Manifest, Scope, StoreId};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cluster::membership::{CatchingUp, Cluster, Peer, Retry};
use crate::inventory::placement::{Placement, Shard};
use crate::inventory::registry::Registry;
use crate::inventory::shards::{ChunkLocations, ManifestGate};

/// How many inventories are pulled and committed together.
const HEADS_PER_ROUND: usize = 1024;

/// Chunks are claimed in small batches, so that peers that have the same chunks share the work.
const RECORDS_PER_CLAIM: u32 = 20_000;

/// The most requests in flight. Their replies, up to 8 MiB each, must fit in the link's queue.
const MAX_CONCURRENT_FETCHES: usize = 3;

/// Beyond this many queued arrivals the oldest are dropped. Their chunks are fetched with the head
/// instead.
const MAX_ARRIVALS: usize = 8192;

/// The delay, in milliseconds, before rechecking an inventory whose last chunks another link is
/// fetching or the peer is repairing. It is random so that one link cannot always claim them first.
const RECHECK_MS: Range<u64> = 100..400;

/// The heads and chunks that a peer has announced and this master has not yet processed.
#[derive(Default)]
pub(crate) struct PullQueue {
    heads: BTreeMap<Scope, ScopeHead>,
    arrivals: VecDeque<ChunkArrival>,
    /// Whether everything that the peer had when the link came up has been queued.
    pub(crate) has_initial_sync: bool,
}

impl PullQueue {
    pub(crate) fn add(&mut self, heads: Vec<ScopeHead>, arrivals: Vec<ChunkArrival>) {
        self.heads.extend(heads.into_iter().map(|head| (head.scope.clone(), head)));
        self.arrivals.extend(arrivals);
        self.arrivals.drain(..self.arrivals.len().saturating_sub(MAX_ARRIVALS));
    }

    /// Queues heads again, unless the peer has announced another for the same scope since.
    pub(crate) fn requeue(&mut self, heads: Vec<ScopeHead>) {
        for head in heads {
            self.heads.entry(head.scope.clone()).or_insert(head);
        }
    }

    fn take(&mut self) -> (Vec<ScopeHead>, Vec<ChunkArrival>) {
        let heads = std::iter::from_fn(|| self.heads.pop_first()).take(HEADS_PER_ROUND);
        (heads.map(|(_, head)| head).collect(), self.arrivals.drain(..).collect())
    }

    fn is_complete(&self) -> bool {
        self.has_initial_sync && self.heads.is_empty()
    }

    fn is_empty(&self) -> bool {
        self.heads.is_empty() && self.arrivals.is_empty()
    }
}

#[derive(Clone)]
pub(crate) struct Puller {
    pub(crate) registry: Registry,
    pub(crate) cluster: Cluster,
    pub(crate) peer: Peer,
}

impl Puller {
    /// Pulls queued inventories forever. Heads that could not be fetched or stored are requeued.
    pub(crate) async fn run(
        &self,
        queue: &watch::Sender<PullQueue>,
        mut catching_up: CatchingUp,
    ) -> Result<Infallible> {
        let (mut changes, mut is_caught_up) = (queue.subscribe(), false);
        let (mut gate, mut retry) = (ManifestGate::default(), Retry::default());
        loop {
            changes
                .wait_for(|queue| !queue.is_empty() || (queue.has_initial_sync && !is_caught_up))
                .await
                .map(drop)?;
            let mut taken = Default::default();
            queue.send_modify(|queue| taken = queue.take());
            let (heads, mut arrivals) = taken;
            // Check this before the work: on a busy fleet the queue is never empty afterwards.
            let is_last_round = queue.borrow().is_complete();
            let placement = self.registry.shard_map().placement.clone();
            arrivals.retain(|ChunkArrival { scope, chunk, .. }| {
                placement.owns(Shard { scope, chunk: *chunk })
            });
            let round = async {
                self.fetch(arrivals).await?;
                self.pull_inventories(heads.clone(), &placement, &mut gate).await
            };
            let unfinished = match round.await {
                Ok(unfinished) => unfinished,
                Err(error) => {
                    retry.back_off("inventories", &self.peer, &error).await;
                    queue.send_modify(|queue| queue.requeue(heads));
                    continue;
                }
            };
            // A round with only arrivals may have written nothing, so it does not show that the
            // failure is over.
            if unfinished.is_empty() && !heads.is_empty() {
                retry.reset();
            }
            if is_last_round && unfinished.is_empty() {
                is_caught_up = true;
                catching_up.done();
            }
            if !unfinished.is_empty() {
                let wait = Duration::from_millis(fastrand::u64(RECHECK_MS));
                let new_work =
                    async { changes.wait_for(|queue| !queue.is_empty()).await.map(drop) };
                let _ = tokio::time::timeout(wait, new_work).await;
                queue.send_modify(|queue| queue.requeue(unfinished));
            }
            gate.retain(|scope| queue.borrow().heads.contains_key(scope));
        }
    }

    /// Fetches and installs inventories. Returns the heads that the peer still has and this master
    /// is still missing.
    async fn pull_inventories(
        &self,
        heads: Vec<ScopeHead>,
        placement: &Placement,
        gate: &mut ManifestGate,
    ) -> Result<Vec<ScopeHead>> {
        let registry = &self.registry;
        let inventories = self.manifests(registry.newer_heads(heads).await).await?;
        if inventories.is_empty() {
            return Ok(Vec::new());
        }
        let heads = inventories.iter().map(|(head, _)| head.clone()).collect();
        let (mut sharded, mut ready): (Vec<_>, Vec<_>) =
            inventories.into_iter().partition(|(head, _)| placement.is_sharded(&head.scope));
        self.fetch(chunks(&ready).collect()).await?;
        if !sharded.is_empty() {
            let locations = self.fetch_share(&sharded, placement).await?;
            ready.extend(sharded.extract_if(.., |(head, manifest)| {
                gate.is_ready((&head.scope, manifest), self.peer.store, placement, &locations)
            }));
        }
        registry.commit_from_peer(ready).await.map_err(|why| anyhow!(why))?;
        Ok(registry.newer_heads(heads).await.into_iter().map(|(head, _)| head).collect())
    }

    /// Fetches the chunks that this master owns and the peer has. Returns the chunk locations
    /// afterwards.
    async fn fetch_share(
        &self,
        inventories: &[(ScopeHead, Manifest)],
        placement: &Placement,
    ) -> Result<ChunkLocations> {
        let hashes = Vec::from_iter(chunks(inventories).map(|arrival| arrival.chunk.hash));
        let locations = ChunkLocations::query(hashes.clone(), &self.registry, &self.cluster).await;
        let wanted =
            Vec::from_iter(chunks(inventories).filter(|ChunkArrival { scope, chunk, .. }| {
                locations.has(self.peer.store, chunk.hash)
                    && !locations.has(placement.local_store(), chunk.hash)
                    && placement.owns(Shard { scope, chunk: *chunk })
            }));
        if wanted.is_empty() {
            return Ok(locations);
        }
        self.fetch(wanted).await?;
        Ok(ChunkLocations::query(hashes, &self.registry, &self.cluster).await)
    }

    /// Fetches the manifests that are not known locally. A head that the peer has since replaced is
    /// dropped, because its successor will be announced.
    async fn manifests(
        &self,
        heads: Vec<(ScopeHead, Option<Manifest>)>,
    ) -> Result<Vec<(ScopeHead, Manifest)>> {
        let (mut known, mut unknown) = (Vec::new(), Vec::new());
        for (head, manifest) in heads {
            match manifest {
                Some(manifest) => known.push((head, manifest)),
                None => unknown.push(head),
            }
        }
        while !unknown.is_empty() {
            let manifests = self.peer.sender.call(FetchManifests(unknown.clone())).await?;
            for (head, manifest) in take_answered(&mut unknown, manifests)? {
                ensure!(
                    manifest.hash() == head.version.manifest,
                    "it sent a wrong manifest for {}",
                    head.scope
                );
                known.push((head, manifest));
            }
        }
        Ok(known)
    }

    async fn fetch(&self, chunks: Vec<ChunkArrival>) -> Result<()> {
        let (mut chunks, mut fetches) = (chunks.into_iter().peekable(), JoinSet::new());
        while chunks.peek().is_some() || !fetches.is_empty() {
            if chunks.peek().is_none() || fetches.len() == MAX_CONCURRENT_FETCHES {
                fetches.join_next().await.transpose()?.transpose()?;
                continue;
            }
            let mut records = 0;
            let batch = std::iter::from_fn(|| {
                let next = chunks.next_if(|_| records < RECORDS_PER_CLAIM)?;
                // A small chunk counts as 50 records, which bounds the size of a request.
                records = records.saturating_add(next.chunk.records.max(50));
                Some(next)
            });
            let claimed = self.registry.claim_fetch(batch.collect()).await;
            fetches.spawn(self.clone().fetch_claimed(claimed));
        }
        Ok(())
    }

    async fn fetch_claimed(self, mut claimed: Vec<ChunkArrival>) -> Result<()> {
        while !claimed.is_empty() {
            let names =
                claimed.iter().map(|arrival| (arrival.scope.clone(), arrival.chunk)).collect();
            let bodies = self.peer.sender.call(FetchChunks(names)).await?;
            let bodies: Vec<_> = take_answered(&mut claimed, bodies)?
                .map(|(arrival, body)| (arrival, body.into_vec()))
                .collect();
            self.cluster.count_chunks_received(&self.peer, bodies.len());
            self.registry.store(bodies).await.map_err(|why| anyhow!(why))?;
        }
        Ok(())
    }
}

/// Fetches chunks from a member into their scopes' register windows. Does nothing if the member is
/// unreachable.
pub(super) async fn fetch(
    from: StoreId,
    chunks: Vec<ChunkArrival>,
    registry: &Registry,
    cluster: &Cluster,
) -> Result<()> {
    let Some(peer) = cluster.peer(from) else { return Ok(()) };
    Puller { registry: registry.clone(), cluster: cluster.clone(), peer }.fetch(chunks).await
}

fn chunks(inventories: &[(ScopeHead, Manifest)]) -> impl Iterator<Item = ChunkArrival> {
    inventories.iter().flat_map(|(ScopeHead { scope, version, .. }, manifest)| {
        let (epoch, generation) = (version.epoch, version.generation);
        manifest.0.iter().map(move |&chunk| ChunkArrival {
            scope: scope.clone(),
            epoch,
            generation,
            chunk,
        })
    })
}

/// Removes the requests that a reply covers from the front of `asked`, and pairs each with its
/// answer, if it has one.
fn take_answered<Q, A>(
    asked: &mut Vec<Q>,
    answers: Vec<Option<A>>,
) -> Result<impl Iterator<Item = (Q, A)>> {
    ensure!((1..=asked.len()).contains(&answers.len()), "its reply does not match the request");
    Ok(asked
        .drain(..answers.len())
        .zip(answers)
        .filter_map(|(question, answer)| Some((question, answer?))))
}
