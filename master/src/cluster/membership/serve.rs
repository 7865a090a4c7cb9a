//! The peer port. Any master that proves the cluster secret may ask for this master's state; other
//! requests are for members only.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_transport::{Connection, Incoming, Listener};
use brine_wire::peer::cluster::{GetPeerState, PeerState};
use brine_wire::peer::messages::ToPeer;
use brine_wire::{PublicKey, StoreId};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Cluster, View};

/// How long a request waits for this master to learn that its sender has just become a member.
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(2);

/// The master at the other end of an incoming link.
struct Caller {
    store: StoreId,
    key: PublicKey,
    /// The last state sent to it.
    last_sent: Mutex<Option<PeerState>>,
}

/// Serves the peer port. `dispatch` gets the requests of members, with the store id of the sender.
pub(crate) async fn serve<Reply: Future<Output = ()> + Send + 'static>(
    mut listener: Listener,
    cluster: Cluster,
    dispatch: impl Fn(StoreId, Incoming<ToPeer>) -> Reply + Clone + Send + 'static,
) {
    while let Some(connection) = listener.accept().await {
        let (cluster, dispatch) = (cluster.clone(), dispatch.clone());
        tokio::spawn(async move {
            // The dialling side logs the warning about a failed link, once.
            if let Err(reason) = handle_connection(connection, cluster, dispatch).await {
                tracing::debug!("a connection to the peer port ended: {reason:#}");
            }
        });
    }
}

async fn handle_connection<Reply: Future<Output = ()> + Send + 'static>(
    connection: Connection,
    cluster: Cluster,
    dispatch: impl Fn(StoreId, Incoming<ToPeer>) -> Reply + Clone + Send + 'static,
) -> Result<()> {
    let auth = cluster.0.auth.as_ref().context("this master has no peers")?;
    let (remote, mut session) = auth.accept(connection, cluster.master_keys()).await?;
    let caller =
        Arc::new(Caller { store: remote.who.store, key: remote.key, last_sent: Mutex::default() });
    let mut handlers = JoinSet::new();
    loop {
        let incoming = session
            .receive()
            .await
            .inspect_err(|_| cluster.record_caller(caller.store, GetPeerState::default()))?;
        let (caller, cluster, dispatch) = (caller.clone(), cluster.clone(), dispatch.clone());
        handlers.spawn(async move { handle_request(incoming, &caller, &cluster, dispatch).await });
        while handlers.try_join_next().is_some() {}
    }
}

async fn handle_request<Reply: Future<Output = ()>>(
    Incoming { message, responder }: Incoming<ToPeer>,
    caller: &Caller,
    cluster: &Cluster,
    dispatch: impl Fn(StoreId, Incoming<ToPeer>) -> Reply,
) {
    // Raft needs a link in both directions. A leader that cannot be dialled cannot receive
    // proposals, so it must not stay leader.
    let needs_link = matches!(message, ToPeer::RaftCall(_));
    let is_authorized = |view: &View| {
        let is_member = view.member_list()?.contains(caller.store)
            && view.matches_pinned_key(caller.store, caller.key);
        (is_member && (!needs_link || view.is_reachable(caller.store))).then_some(())
    };
    if !matches!(message, ToPeer::GetPeerState(_))
        && timeout(MEMBERSHIP_TIMEOUT, cluster.wait_for(is_authorized)).await.is_err()
    {
        return responder.fail("the two are not members of one cluster, linked both ways");
    }
    match message {
        ToPeer::GetPeerState(request) => {
            cluster.record_caller(caller.store, request);
            responder.reply::<GetPeerState>(&next_peer_state(caller, cluster).await);
        }
        message => dispatch(caller.store, Incoming { message, responder }).await,
    }
}

async fn next_peer_state(caller: &Caller, cluster: &Cluster) -> PeerState {
    let mut last_sent = caller.last_sent.lock().await;
    let if_changed = |view: &View| {
        let peer_state = match view.matches_pinned_key(caller.store, caller.key) {
            true => view.peer_state(Some(caller.store)),
            false => PeerState { is_caller_unknown: true, ..view.peer_state(None) },
        };
        Some(peer_state).filter(|now| last_sent.as_ref() != Some(now))
    };
    let peer_state = cluster.wait_for(if_changed).await;
    last_sent.insert(peer_state).clone()
}
