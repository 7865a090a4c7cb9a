//! Replicates keys and inventories from one peer: polls for changes, and queues inventories for
//! a [`Puller`] to fetch.

use std::convert::Infallible;

use anyhow::Result;
use brine_wire::peer::messages::Follow;
use tokio::sync::watch;

use super::keys::Keys;
use crate::cluster::membership::{CatchingUp, Cluster, Peer, Retry, SyncDigest};
use crate::inventory::registry::Registry;
use crate::inventory::shards::{PullQueue, Puller};

pub(crate) struct Replicator<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) keys: &'a Keys,
    pub(crate) registry: &'a Registry,
    pub(crate) sync_digest: &'a SyncDigest,
    pub(crate) peer: &'a Peer,
}

impl Replicator<'_> {
    pub(crate) async fn run(&self, catching_up: CatchingUp) -> Result<Infallible> {
        // A learner must know which chunks it owns before it pulls any.
        self.registry.update_placement(self.cluster).await;
        let queue = watch::Sender::new(PullQueue::default());
        let puller = Puller {
            registry: self.registry.clone(),
            cluster: self.cluster.clone(),
            peer: self.peer.clone(),
        };
        tokio::select! {
            ended = self.poll_changes(&queue) => ended,
            ended = puller.run(&queue, catching_up) => ended,
            ended = self.repair_damaged(&queue) => ended,
        }
    }

    /// Queues locally damaged inventories to be fetched again from the peer.
    async fn repair_damaged(&self, queue: &watch::Sender<PullQueue>) -> Result<Infallible> {
        let mut damaged = self.registry.damaged();
        loop {
            let heads = damaged.borrow_and_update().clone();
            queue.send_modify(|queue| queue.requeue(heads));
            damaged.changed().await?;
        }
    }

    /// Merges keys immediately, so that a key deletion never waits behind a large inventory.
    async fn poll_changes(&self, queue: &watch::Sender<PullQueue>) -> Result<Infallible> {
        let mut follow = Follow { seen: self.sync_digest.digests(), last_arrival: None };
        let mut retry = Retry::default();
        loop {
            let delta = self.peer.sender.call(follow.clone()).await?;
            if !delta.keys.is_empty()
                && let Err(error) = self.keys.merge(delta.keys).await
            {
                // Retry the same request. The reply will hold the same changes plus any newer ones.
                retry.back_off("keys", self.peer, &error).await;
                continue;
            }
            retry.reset();
            queue.send_modify(|queue| {
                queue.add(delta.heads, delta.arrivals);
                queue.has_initial_sync |= !delta.more;
            });
            for (bucket, digest) in delta.buckets {
                if let Some(seen) = follow.seen.get_mut(usize::from(bucket)) {
                    *seen = digest;
                }
            }
            follow.last_arrival = Some(delta.last_arrival);
        }
    }
}
