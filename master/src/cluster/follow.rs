//! Follows one peer for ever: dials it, asks what is new, and leaves the fetching to `pull`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::service::Complaint;
use brine_common::transport::{Address, Backoff, Sender};
use brine_wire::peer_link::{Follow, ToPeer};
use tokio::sync::watch;

use super::Links;
use super::pull::{Puller, Wants};

/// A link that lasted this long was sound, so its end starts the waits between tries afresh.
const SOUND: Duration = Duration::from_secs(10);

pub(super) async fn follow(address: Address, links: Arc<Links>) {
    let (mut backoff, mut complaint) = (Backoff::default(), Complaint::default());
    loop {
        let appeared = links.peer_appeared.notified();
        let error = match links.dial(&address).await {
            Ok(None) => return drop(links.cluster.peers().remove(&address)),
            Ok(Some((peer, session))) => {
                tracing::info!("linked to peer {} at {address}", peer.member);
                complaint.clear();
                links.cluster.update(&address, |status| {
                    (status.id, status.connected, status.problem) = (Some(peer.member), true, None);
                });
                let (began, wants) = (Instant::now(), watch::Sender::new(Wants::default()));
                let puller = Puller {
                    links: links.clone(),
                    peer: session.sender.clone(),
                    address: address.clone(),
                };
                let Err(error) = tokio::select! {
                    ended = listen(&links, &session.sender, &wants) => ended,
                    ended = puller.run(&wants) => ended,
                    ended = mend(&links, &wants) => ended,
                };
                if began.elapsed() > SOUND {
                    backoff = Backoff::default();
                }
                error
            }
            Err(error) => error,
        };
        complaint.warn(format!("no link to the peer at {address}: {error:#}; trying again"));
        links.cluster.update(&address, |status| {
            (status.connected, status.problem) = (false, Some(format!("{error:#}")))
        });
        // A peer that dials in shortens the wait, but never to nothing: two masters whose links
        // keep failing would drive each other round.
        tokio::time::sleep(Backoff::default().next_wait()).await;
        let _ = tokio::time::timeout(backoff.next_wait(), appeared).await;
    }
}

/// Wants from the peer whatever is found damaged here.
async fn mend(links: &Links, wants: &watch::Sender<Wants>) -> Result<Infallible> {
    let mut damaged = links.registry.damaged();
    loop {
        let heads = damaged.borrow_and_update().clone();
        wants.send_modify(|wants| wants.add_again(heads));
        damaged.changed().await?;
    }
}

/// Takes keys at once, so that a deletion never waits behind a large inventory.
async fn listen(
    links: &Links,
    peer: &Sender<ToPeer>,
    wants: &watch::Sender<Wants>,
) -> Result<Infallible> {
    let mut follow = Follow { seen: links.catalog.digests(), last_arrival: None };
    loop {
        let news = peer.call(follow.clone()).await?;
        if !news.keys.is_empty() {
            links.keys.merge(news.keys).await?;
        }
        wants.send_modify(|wants| wants.add(news.heads, news.arrivals));
        for (bucket, digest) in news.buckets {
            if let Some(seen) = follow.seen.get_mut(usize::from(bucket)) {
                *seen = digest;
            }
        }
        follow.last_arrival = Some(news.last_arrival);
    }
}
