//! The peer port. Any master that proves the cluster secret may ask for this master's state; other
//! requests are for members only.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_index::chunks::StoredChunk;
use brine_runtime::daemon::blocking;
use brine_transport::{Connection, Incoming, Listener};
use brine_wire::minion::files::{ReportGitChange, UpdateGit};
use brine_wire::peer::banks::{GetBankDigest, GetChecksums, InheritBanks, ReadBank, TailBank};
use brine_wire::peer::cluster::{GetPeerState, GetStateDigest, PeerState, RaftCall};
use brine_wire::peer::log::ReadLog;
use brine_wire::peer::messages::{
    ApplyKeyRecords, FetchChunks, FetchManifests, Follow, ListPendingKeys, ToPeer,
};
use brine_wire::peer::relay::{
    AwaitVersions, CancelJob, CheckDuplicate, FollowPresence, ListFailures, PingMinions,
    RelayJobsAvailable, RelayRefresh,
};
use brine_wire::peer::shards::{ChunksLost, GetChunkStates, GetShardStats};
use brine_wire::types::rotation::AnnounceKey;
use brine_wire::{PublicKey, StoreId};
use serde_bytes::ByteBuf;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{View, rotation, sources};
use crate::inventory::shards;
use crate::jobs;
use crate::minions::sessions;
use crate::server::Master;

/// The size limit of a reply with chunk bodies. Only a reply with a single body may exceed it.
const MAX_REPLY_BYTES: usize = 2 << 20;

/// How long a request waits for this master to learn that its sender has just become a member.
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(2);

/// The master at the other end of an incoming link.
struct Caller {
    store: StoreId,
    key: PublicKey,
    /// The last state sent to it.
    last_sent: Mutex<Option<PeerState>>,
}

pub(crate) async fn serve(mut listener: Listener, master: Master) {
    let master = Arc::new(master);
    while let Some(connection) = listener.accept().await {
        let master = master.clone();
        tokio::spawn(async move {
            // The dialling side logs the warning about a failed link, once.
            if let Err(reason) = handle_connection(connection, master).await {
                tracing::debug!("a connection to the port for peers ended: {reason:#}");
            }
        });
    }
}

async fn handle_connection(connection: Connection, master: Arc<Master>) -> Result<()> {
    let auth = master.cluster.0.auth.as_ref().context("this master has no peers")?;
    let (remote, mut session) = auth.accept(connection, master.cluster.master_keys()).await?;
    let caller =
        Arc::new(Caller { store: remote.who.store, key: remote.key, last_sent: Mutex::default() });
    let mut handlers = JoinSet::new();
    loop {
        let incoming = session
            .receive()
            .await
            .inspect_err(|_| master.cluster.record_caller(caller.store, GetPeerState::default()))?;
        let (caller, master) = (caller.clone(), master.clone());
        handlers.spawn(async move { handle_request(incoming, &caller, &master).await });
        while handlers.try_join_next().is_some() {}
    }
}

async fn handle_request(
    Incoming { message, responder }: Incoming<ToPeer>,
    caller: &Caller,
    master: &Master,
) {
    // Raft needs a link in both directions. A leader that cannot be dialled cannot receive
    // proposals, so it must not stay leader.
    let needs_link = matches!(message, ToPeer::Consensus(_));
    let is_authorized = |view: &View| {
        let is_member = view.member_list()?.seats(caller.store)
            && view.matches_pinned_key(caller.store, caller.key);
        (is_member && (!needs_link || view.is_reachable(caller.store))).then_some(())
    };
    if !matches!(message, ToPeer::Greet(_))
        && timeout(MEMBERSHIP_TIMEOUT, master.cluster.wait_for(is_authorized)).await.is_err()
    {
        return responder.fail("the two are not members of one cluster, linked both ways");
    }
    match message {
        ToPeer::Prove(_) => responder.fail("the secret is already proved"),
        ToPeer::Greet(greet_request) => {
            master.cluster.record_caller(caller.store, greet_request);
            responder.reply::<GetPeerState>(&next_peer_state(caller, master).await);
        }
        ToPeer::Consensus(call) => {
            responder.finish::<RaftCall>(master.raft.handle_message(call).await.map(ByteBuf::from));
        }
        ToPeer::AskState(ask) => {
            responder.reply::<GetStateDigest>(&master.raft.state_digest(ask).await)
        }
        ToPeer::AnnounceKey(AnnounceKey(version)) => {
            let listeners = master.connections.key_listeners();
            let updated = rotation::announce_locally(version, &master.cluster, listeners).await;
            responder.reply::<AnnounceKey>(&updated);
        }
        ToPeer::ListWaiting(ListPendingKeys { after }) => {
            responder.reply::<ListPendingKeys>(&master.keys.list_pending(after).await);
        }
        ToPeer::SettleKeys(changes) => {
            responder.finish::<ApplyKeyRecords>(master.keys.apply(changes).await);
        }
        ToPeer::FollowPresence(follow) => {
            responder.reply::<FollowPresence>(&master.connections.presence_changes(follow).await)
        }
        ToPeer::RollCall(PingMinions { minions, limit_ms }) => {
            let releases =
                master.connections.ping_local_minions(&minions, Duration::from_millis(limit_ms));
            responder.reply::<PingMinions>(&releases.await);
        }
        ToPeer::Challenge(challenge) => {
            responder.reply::<CheckDuplicate>(&sessions::handle_challenge(challenge, master).await)
        }
        ToPeer::RelayNudges(RelayJobsAvailable(minions)) => {
            drop(master.connections.notify_jobs_locally(caller.store, minions))
        }
        ToPeer::RelayClaim(claim) => jobs::handle_relayed_claim(claim, master, responder),
        ToPeer::RelayReturns(returns) => {
            jobs::handle_relayed_returns(returns, master, responder).await
        }
        ToPeer::CancelJob(CancelJob(jid)) => {
            responder.finish::<CancelJob>(master.jobs.cancel_local(jid).await)
        }
        ToPeer::TailBank(tail) => {
            responder.finish::<TailBank>(master.banks.tail(caller.store, tail).await)
        }
        ToPeer::SurveyBank(digest_request) => responder
            .finish::<GetBankDigest>(master.banks.digest(caller.store, digest_request).await),
        ToPeer::ReadBank(read) => responder.finish::<ReadBank>(master.banks.page(read).await),
        ToPeer::InheritBanks(from) => {
            responder.finish::<InheritBanks>(master.banks.take_over(from).await)
        }
        ToPeer::SumUp(GetChecksums {}) => {
            responder.finish::<GetChecksums>(super::status::local_checksums(master).await)
        }
        ToPeer::RelayRefresh(refresh) => {
            responder.finish::<RelayRefresh>(sources::refresh_locally(refresh, master).await);
        }
        ToPeer::AwaitVersions(AwaitVersions(versions)) => {
            sources::await_versions(&versions, master).await;
            responder.reply::<AwaitVersions>(&());
        }
        ToPeer::ListFailures(list) => {
            responder.reply::<ListFailures>(&sources::local_failures(list, master).await);
        }
        ToPeer::ReadLog(read) => {
            responder.finish::<ReadLog>(master.events.read_for_peer(caller.store, read).await);
        }
        ToPeer::UpdateGit(request) => {
            responder.finish::<UpdateGit>(master.git.update(&request).await.map(drop))
        }
        ToPeer::DateGitChange(change) => {
            responder.reply::<ReportGitChange>(&master.git.timestamp_of(change))
        }
        ToPeer::Follow(follow) => {
            master.keys.wait_until_confirmed().await;
            responder.reply::<Follow>(&master.catalog.delta(&follow).await);
        }
        ToPeer::FetchManifests(FetchManifests(heads)) => {
            responder.reply::<FetchManifests>(&master.registry.manifests(heads).await);
        }
        ToPeer::ReadShards(request) => shards::serve(request, responder, &master.registry),
        ToPeer::AskCustody(GetChunkStates(chunks)) => {
            responder.reply::<GetChunkStates>(&master.registry.chunk_states(chunks).await);
        }
        ToPeer::AskHeld(GetShardStats {}) => {
            responder.reply::<GetShardStats>(&master.registry.shard_stats(&master.cluster).await);
        }
        ToPeer::ChunksLost(ChunksLost(chunks)) => {
            master.registry.report_lost(chunks);
            responder.reply::<ChunksLost>(&());
        }
        ToPeer::FetchChunks(FetchChunks(names)) => {
            let chunks = master.registry.chunks(names).await;
            blocking(move || responder.reply::<FetchChunks>(&bodies(&chunks))).await;
        }
    }
}

async fn next_peer_state(caller: &Caller, master: &Master) -> PeerState {
    let mut last_sent = caller.last_sent.lock().await;
    let if_changed = |view: &View| {
        let peer_state = match view.matches_pinned_key(caller.store, caller.key) {
            true => view.peer_state(Some(caller.store)),
            false => PeerState { is_caller_unknown: true, ..view.peer_state(None) },
        };
        Some(peer_state).filter(|now| last_sent.as_ref() != Some(now))
    };
    let peer_state = master.cluster.wait_for(if_changed).await;
    last_sent.insert(peer_state).clone()
}

/// A damaged chunk is reported as missing. Reading it triggers its repair, and the follower asks
/// again.
fn bodies(chunks: &[Option<Arc<StoredChunk>>]) -> Vec<Option<ByteBuf>> {
    let (mut bodies, mut bytes) = (Vec::new(), 0);
    for chunk in chunks {
        let body = chunk.as_deref().and_then(|chunk| chunk.body().ok());
        bytes += body.as_ref().map_or(0, Vec::len);
        if bytes > MAX_REPLY_BYTES && !bodies.is_empty() {
            break;
        }
        bodies.push(body.map(ByteBuf::from));
    }
    bodies
}
