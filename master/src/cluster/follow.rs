//! Follows one peer's keys and inventories: asks what is new, and leaves the fetching to `pull`.

use std::convert::Infallible;

use anyhow::Result;
use brine_common::transport::Address;
use brine_wire::peer_link::Follow;
use tokio::sync::watch;

use super::pull::{Puller, Wants};
use super::{CatchingUp, Peer, Trouble};
use crate::service::Master;

pub(super) async fn inventories(
    master: &Master,
    peer: &Peer,
    address: &Address,
    catching_up: CatchingUp,
) -> Result<Infallible> {
    // A newcomer must know its share before it pulls anything.
    master.registry.place(&master.cluster).await;
    let wants = watch::Sender::new(Wants::default());
    let puller = Puller { master: master.clone(), peer: peer.clone(), address: address.clone() };
    tokio::select! {
        ended = listen(master, peer, &wants) => ended,
        ended = puller.run(&wants, catching_up) => ended,
        ended = mend(master, &wants) => ended,
    }
}

/// Wants from the peer whatever is found damaged here.
async fn mend(master: &Master, wants: &watch::Sender<Wants>) -> Result<Infallible> {
    let mut damaged = master.registry.damaged();
    loop {
        let heads = damaged.borrow_and_update().clone();
        wants.send_modify(|wants| wants.add_again(heads));
        damaged.changed().await?;
    }
}

/// Takes keys at once, so that a deletion never waits behind a large inventory.
async fn listen(master: &Master, peer: &Peer, wants: &watch::Sender<Wants>) -> Result<Infallible> {
    let mut follow = Follow { seen: master.catalog.digests(), last_arrival: None };
    let mut trouble = Trouble::default();
    loop {
        let news = peer.sender.call(follow.clone()).await?;
        if !news.keys.is_empty()
            && let Err(error) = master.keys.merge(news.keys).await
        {
            // Asked the same again, the peer tells the same and what is new since.
            trouble.bear("keys", peer, &error).await;
            continue;
        }
        trouble.end();
        wants.send_modify(|wants| {
            wants.add(news.heads, news.arrivals);
            wants.has_heard_all |= !news.more;
        });
        for (bucket, digest) in news.buckets {
            if let Some(seen) = follow.seen.get_mut(usize::from(bucket)) {
                *seen = digest;
            }
        }
        follow.last_arrival = Some(news.last_arrival);
    }
}
