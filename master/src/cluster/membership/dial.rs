//! Maintains the outgoing link to one peer address: tracks that master's state and, while it is a
//! member of this cluster, replicates from it.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use brine_runtime::daemon::WarnOnce;
use brine_transport::{Address, Backoff, Remote, Sender};
use brine_wire::MasterIdentity;
use brine_wire::peer::messages::ToPeer;
use tokio::sync::mpsc;

use super::link::{DialError, PeerAuth};
use super::view::{ClusterState, DialState, Linked, View};
use super::{Cluster, Components};

/// A link that lasted this long was stable, so the backoff is reset when it ends.
const STABLE_AFTER: Duration = Duration::from_secs(10);

/// There are few masters, so they can afford to redial more often than minions do.
const MAX_BACKOFF: Duration = Duration::from_millis(250);

/// How long a master with no data waits for its old cluster to connect.
pub(super) const DISCOVERY_WAIT: Duration = MAX_BACKOFF.saturating_mul(3);

/// Held by each component that replicates from a peer, until it has copied what the peer had when
/// the link came up. A learner has caught up once all are released.
#[derive(Clone)]
pub(crate) struct CatchingUp(Option<mpsc::Sender<Infallible>>);

impl CatchingUp {
    pub(crate) fn done(&mut self) {
        self.0.take();
    }
}

pub(super) async fn maintain_link(
    address: Address,
    cluster: &Cluster,
    components: &impl Components,
) {
    let Some(auth) = &cluster.0.auth else { return };
    let (mut backoff, mut warning) = (Backoff::default(), WarnOnce::default());
    loop {
        let appeared = auth.peer_appeared.notified();
        let error = match auth.dial(&address).await {
            Ok(None) => {
                return cluster
                    .set_dial_state(&address, |dial_state| *dial_state = DialState::Local);
            }
            Ok(Some((remote, _)))
                if !cluster
                    .with_view(|view| view.matches_pinned_key(remote.who.store, remote.key)) =>
            {
                anyhow!(
                    "it has the store id of member {} and not its peer key; if it does not rejoin \
                     by itself, empty its data directory",
                    remote.who.member
                )
            }
            Ok(Some((remote, session))) => {
                let who = &remote.who;
                tracing::info!("linked to peer {} at {address}", who.member);
                warning.clear();
                let (began, sender) = (Instant::now(), &session.sender);
                cluster.links().entry(address.clone()).or_default().sender = Some(sender.clone());
                let Err(error) = tokio::select! {
                    ended = watch_peer_state(cluster, &address, &remote, sender) => ended,
                    ended = replicate(cluster, components, &address, who) => ended,
                };
                if began.elapsed() > STABLE_AFTER {
                    backoff = Backoff::default();
                }
                error
            }
            Err(DialError::Link(error)) => error.into(),
            Err(DialError::Refused(why)) => {
                check_key(cluster, auth, &address).await.err().unwrap_or(why)
            }
        };
        cluster.set_dial_state(&address, |dial_state| {
            *dial_state = DialState::Failed(format!("{error:#}"))
        });
        if cluster.with_view(|view| is_expected_peer(view, &address)) {
            warning.warn(format!("no link to the peer at {address}: {error:#}; trying again"));
        }
        // An incoming peer connection shortens the wait, but never to zero: two masters whose links
        // keep failing would otherwise trigger each other in a tight loop.
        tokio::time::sleep(Backoff::default().next_wait()).await;
        let _ = tokio::time::timeout(backoff.next_wait().min(MAX_BACKOFF), appeared).await;
    }
}

/// Stops serving minions if a peer that refused the link shows that this master's key has been
/// replaced.
async fn check_key(cluster: &Cluster, auth: &PeerAuth, address: &Address) -> Result<()> {
    let local_key = cluster.with_view(|view| {
        view.member_list().filter(|_| view.is_serving()).map(|_| view.key_version())
    });
    if let Some(local_key) = local_key
        && auth.has_replaced_key(address, local_key).await
    {
        let replaced_key = Some(local_key.current);
        cluster
            .update_state(|view| Ok(ClusterState { replaced_key, ..view.state.clone() }))
            .await?;
    }
    Ok(())
}

/// Whether a failed link to this address deserves a warning. A removed member may still be listed
/// in `cluster_peers`.
fn is_expected_peer(view: &View, address: &Address) -> bool {
    let known = view
        .state
        .member_list
        .as_ref()
        .zip(view.state.masters_by_address.get(&address.to_string()));
    known.is_none_or(|(member_list, (member, _))| {
        member_list.stores_by_member().contains_key(member)
    })
}

async fn watch_peer_state(
    cluster: &Cluster,
    address: &Address,
    Remote { who, key, .. }: &Remote<MasterIdentity>,
    sender: &Sender<ToPeer>,
) -> Result<Infallible> {
    let mut warning = WarnOnce::default();
    loop {
        let peer_state =
            sender.call(cluster.with_view(|view| view.peer_state_request(&who.member))).await?;
        if let Some(how) = cluster.with_view(|view| view.routing.differences(&peer_state)) {
            warning.warn(format!("peer {}: {how}", who.member));
        }
        cluster.set_dial_state(address, |dial_state| match dial_state {
            DialState::Linked(linked) => linked.state = peer_state,
            _ => {
                let (member, store, key) = (who.member.clone(), who.store, *key);
                *dial_state = DialState::Linked(Box::new(Linked {
                    member,
                    store,
                    key,
                    state: peer_state,
                    is_synced: false,
                }));
            }
        });
    }
}

/// An error here closes the link. The next link copies whatever is still missing.
async fn replicate(
    cluster: &Cluster,
    components: &impl Components,
    address: &Address,
    who: &MasterIdentity,
) -> Result<Infallible> {
    let is_active_peer =
        |view: &View| view.peer_link(who.store).is_some_and(|(at, _)| at == address);
    cluster.wait_for(|view| is_active_peer(view).then_some(())).await;
    let Some(peer) = cluster.peer(who.store) else { bail!("it is no longer a member") };
    let (catching_up, mut all_done) = mpsc::channel(1);
    let watch = async {
        let mark_synced = async {
            all_done.recv().await;
            cluster.set_dial_state(address, |dial_state| {
                if let DialState::Linked(linked) = dial_state {
                    linked.is_synced = true;
                }
            });
            std::future::pending().await
        };
        tokio::select! {
            () = mark_synced => {}
            () = cluster.wait_for(|view| (!is_active_peer(view)).then_some(())) => {}
        }
    };
    tokio::select! {
        // A component that fails drops its `CatchingUp`, which must not be mistaken for having
        // caught up.
        biased;
        ended = components.replicate_from(&peer, CatchingUp(Some(catching_up))) => ended,
        () = watch => bail!("the members have changed"),
    }
}

impl Cluster {
    fn set_dial_state(&self, address: &Address, change: impl FnOnce(&mut DialState)) {
        self.0.view.send_if_modified(|view| {
            let Some(dial_state) = view.links.get_mut(address) else { return false };
            let before = dial_state.clone();
            change(dial_state);
            *dial_state != before
        });
    }
}
