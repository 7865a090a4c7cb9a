//! Dispatches the requests of other members, and replicates from them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_index::chunks::StoredChunk;
use brine_runtime::daemon::blocking;
use brine_transport::Incoming;
use brine_wire::StoreId;
use brine_wire::minion::files::{ReportGitChange, UpdateGit};
use brine_wire::peer::audit::ReadAudit;
use brine_wire::peer::banks::{GetBankDigest, GetChecksums, InheritBanks, ReadBank, TailBank};
use brine_wire::peer::cluster::{GetStateDigest, RaftCall};
use brine_wire::peer::history::ReadHistory;
use brine_wire::peer::log::{LogHook, ReadLog};
use brine_wire::peer::messages::{
    ApplyKeyRecords, FetchChunks, FetchManifests, Follow, ListPendingKeys, ToPeer,
};
use brine_wire::peer::relay::{
    AwaitVersions, CancelJob, CheckDuplicate, FollowPresence, ListFailures, PingMinions,
    RelayJobsAvailable, RelayRefresh,
};
use brine_wire::peer::shards::{ChunksLost, GetChunkStates, GetShardStats};
use brine_wire::peer::tokens::{ReadTokens, RedeemCode, StoreTokens};
use brine_wire::types::rotation::AnnounceKey;
use serde_bytes::ByteBuf;

use crate::api::cluster::status;
use crate::api::{Master, backup};
use crate::cluster::membership::{CatchingUp, Components, Peer};
use crate::inventory::shards;
use crate::minions::replication::Replicator;
use crate::minions::{rotation, sessions, sources};

/// The size limit of a reply with chunk bodies. Only a reply with a single body may exceed it.
const MAX_REPLY_BYTES: usize = 2 << 20;

/// Handles a request from the member whose store is `from`.
pub(super) async fn dispatch(
    from: StoreId,
    Incoming { message, responder }: Incoming<ToPeer>,
    master: &Master,
) {
    match message {
        // `membership::serve` answers `GetPeerState` itself.
        ToPeer::Prove(_) | ToPeer::GetPeerState(_) => {
            responder.fail("the secret is already proved")
        }
        ToPeer::RaftCall(call) => {
            responder.finish::<RaftCall>(master.raft.handle_message(call).await.map(ByteBuf::from));
        }
        ToPeer::GetStateDigest(ask) => {
            responder.reply::<GetStateDigest>(&master.raft.state_digest(ask).await)
        }
        ToPeer::AnnounceKey(AnnounceKey(version)) => {
            let listeners = master.connections.key_listeners();
            let updated = rotation::announce_locally(version, &master.cluster, listeners).await;
            responder.reply::<AnnounceKey>(&updated);
        }
        ToPeer::ListPendingKeys(ListPendingKeys { after }) => {
            responder.reply::<ListPendingKeys>(&master.keys.list_pending(after).await);
        }
        ToPeer::ApplyKeyRecords(changes) => {
            responder.finish::<ApplyKeyRecords>(master.keys.apply(changes).await);
        }
        ToPeer::FollowPresence(follow) => {
            responder.reply::<FollowPresence>(&master.connections.presence_changes(follow).await)
        }
        ToPeer::PingMinions(PingMinions { minions, limit_ms }) => {
            let releases =
                master.connections.ping_local_minions(&minions, Duration::from_millis(limit_ms));
            responder.reply::<PingMinions>(&releases.await);
        }
        ToPeer::CheckDuplicate(challenge) => {
            let conflict =
                sessions::handle_challenge(challenge, &master.connections, &master.events);
            responder.reply::<CheckDuplicate>(&conflict.await)
        }
        ToPeer::RelayJobsAvailable(RelayJobsAvailable(minions)) => {
            drop(master.connections.notify_jobs_locally(from, minions))
        }
        ToPeer::RelayClaim(claim) => master.jobs.handle_relayed_claim(claim, responder),
        ToPeer::RelayReturns(returns) => {
            master.jobs.handle_relayed_returns(returns, responder).await
        }
        ToPeer::CancelJob(CancelJob(jid)) => {
            responder.finish::<CancelJob>(master.jobs.cancel_local(jid).await)
        }
        ToPeer::TailBank(tail) => responder.finish::<TailBank>(master.banks.tail(from, tail).await),
        ToPeer::GetBankDigest(digest_request) => {
            responder.finish::<GetBankDigest>(master.banks.digest(from, digest_request).await)
        }
        ToPeer::ReadBank(read) => responder.finish::<ReadBank>(master.banks.page(read).await),
        ToPeer::InheritBanks(from) => {
            responder.finish::<InheritBanks>(master.banks.take_over(from).await)
        }
        ToPeer::GetChecksums(GetChecksums {}) => {
            responder.finish::<GetChecksums>(status::local_checksums(master).await)
        }
        ToPeer::RelayRefresh(refresh) => {
            let versions =
                sources::refresh_locally(refresh, &master.connections, &master.sync_digest);
            responder.finish::<RelayRefresh>(versions.await);
        }
        ToPeer::AwaitVersions(AwaitVersions(versions)) => {
            master.sync_digest.wait_for_versions(&versions).await;
            responder.reply::<AwaitVersions>(&());
        }
        ToPeer::ListFailures(list) => {
            let failures = sources::local_failures(list, &master.registry, &master.connections);
            responder.reply::<ListFailures>(&failures.await);
        }
        ToPeer::ReadLog(read) => {
            responder.finish::<ReadLog>(master.events.read_for_peer(from, read).await);
        }
        ToPeer::LogHook(hook) => {
            let logged = master.events.log_hook_as_leader(&master.cluster, hook);
            responder.finish::<LogHook>(logged.await);
        }
        ToPeer::ReadTokens(read) => responder.finish::<ReadTokens>(master.tokens.serve(read).await),
        ToPeer::StoreTokens(StoreTokens(records)) => {
            responder.finish::<StoreTokens>(master.tokens.merge(records).await);
        }
        ToPeer::RedeemCode(code) => {
            responder.reply::<RedeemCode>(&master.tokens.redeem_local_code(code));
        }
        ToPeer::UpdateGit(request) => {
            responder.finish::<UpdateGit>(master.git.update(&request).await.map(drop))
        }
        ToPeer::ReportGitChange(change) => {
            responder.reply::<ReportGitChange>(&master.git.timestamp_of(change))
        }
        ToPeer::Follow(follow) => {
            master.keys.wait_until_confirmed().await;
            responder.reply::<Follow>(&master.sync_digest.delta(&follow).await);
        }
        ToPeer::FetchManifests(FetchManifests(heads)) => {
            responder.reply::<FetchManifests>(&master.registry.manifests(heads).await);
        }
        ToPeer::ReadShards(request) => shards::serve(request, responder, &master.registry),
        ToPeer::GetChunkStates(GetChunkStates(chunks)) => {
            responder.reply::<GetChunkStates>(&master.registry.chunk_states(chunks).await);
        }
        ToPeer::GetShardStats(GetShardStats {}) => {
            responder.reply::<GetShardStats>(&master.registry.shard_stats(&master.cluster).await);
        }
        ToPeer::ChunksLost(ChunksLost(chunks)) => {
            master.registry.report_lost(chunks);
            responder.reply::<ChunksLost>(&());
        }
        ToPeer::ReadHistory(read) => {
            responder.finish::<ReadHistory>(master.history.serve(read).await);
        }
        ToPeer::ReadAudit(read) => {
            responder.finish::<ReadAudit>(master.audit.read_for_peer(read).await);
        }
        ToPeer::FetchChunks(FetchChunks(names)) => {
            let chunks = master.registry.chunks(names).await;
            blocking(move || responder.reply::<FetchChunks>(&bodies(&chunks))).await;
        }
    }
}

impl Components for Master {
    fn encoded_plans(&self) -> Vec<u8> {
        self.raft.encoded_plans()
    }

    async fn back_up(&self) -> Result<()> {
        let paths = self.paths.clone();
        blocking(move || backup::create(&paths, None)).await?;
        Ok(())
    }

    async fn replicate_from(&self, peer: &Peer, catching_up: CatchingUp) -> Result<Infallible> {
        let Self { cluster, keys, registry, sync_digest, .. } = self;
        let replicator = Replicator { cluster, keys, registry, sync_digest, peer };
        tokio::select! {
            ended = self.connections.follow(peer, catching_up.clone()) => ended,
            ended = self.banks.follow(peer, catching_up.clone()) => ended,
            never = self.events.replicate_from(cluster, peer, catching_up.clone()) => Ok(never),
            ended = self.history.replicate_from(peer, sync_digest, catching_up.clone()) => ended,
            ended = self.audit.replicate_from(peer) => ended,
            ended = self.tokens.replicate_from(peer, catching_up.clone()) => ended,
            ended = replicator.run(catching_up) => ended,
        }
    }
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
