//! Replicates keys and inventories from one peer: polls for changes, and queues inventories for
//! `pull` to fetch.

use std::convert::Infallible;

use anyhow::Result;
use brine_transport::Address;
use brine_wire::peer::messages::Follow;
use tokio::sync::watch;

use super::pull::{PullQueue, Puller};
use super::{CatchingUp, Peer, Retry};
use crate::server::Master;

pub(super) async fn inventories(
    master: &Master,
    peer: &Peer,
    address: &Address,
    catching_up: CatchingUp,
) -> Result<Infallible> {
    // A learner must know which chunks it owns before it pulls any.
    master.registry.update_placement(&master.cluster).await;
    let queue = watch::Sender::new(PullQueue::default());
    let puller = Puller { master: master.clone(), peer: peer.clone(), address: address.clone() };
    tokio::select! {
        ended = poll_changes(master, peer, &queue) => ended,
        ended = puller.run(&queue, catching_up) => ended,
        ended = repair_damaged(master, &queue) => ended,
    }
}

/// Queues locally damaged inventories to be fetched again from the peer.
async fn repair_damaged(master: &Master, queue: &watch::Sender<PullQueue>) -> Result<Infallible> {
    let mut damaged = master.registry.damaged();
    loop {
        let heads = damaged.borrow_and_update().clone();
        queue.send_modify(|queue| queue.requeue(heads));
        damaged.changed().await?;
    }
}

/// Merges keys immediately, so that a key deletion never waits behind a large inventory.
async fn poll_changes(
    master: &Master,
    peer: &Peer,
    queue: &watch::Sender<PullQueue>,
) -> Result<Infallible> {
    let mut follow = Follow { seen: master.catalog.digests(), last_arrival: None };
    let mut retry = Retry::default();
    loop {
        let delta = peer.sender.call(follow.clone()).await?;
        if !delta.keys.is_empty()
            && let Err(error) = master.keys.merge(delta.keys).await
        {
            // Retry the same request. The reply will hold the same changes plus any newer ones.
            retry.back_off("keys", peer, &error).await;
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
