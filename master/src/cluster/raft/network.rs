//! Carries openraft's RPCs over the peer links.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_wire::peer::cluster::{Incarnation, RaftCall};
use brine_wire::{StoreId, codec};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotMetaOf, VoteOf};
use openraft::{RaftNetworkFactory, RaftNetworkV2, Snapshot};
use serde::de::DeserializeOwned;

use super::messages::{AppendReply, InstallReply, Message, TransferReply, VoteReply};
use super::storage::RaftSnapshot;
use super::{Node, NodeId, RaftNode, Types, leader};
use crate::cluster::membership::Cluster;

/// A snapshot is sent in parts of this size.
const SNAPSHOT_PART_BYTES: usize = 1 << 20;

pub(super) const RPC_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Network {
    pub(super) cluster: Cluster,
    pub(super) incarnation: Incarnation,
}

impl Network {
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        to: StoreId,
        message: &Message,
        timeout: Duration,
    ) -> Result<T> {
        let peer = self.cluster.peer(to).context("there is no link to it")?;
        let call = RaftCall { incarnation: self.incarnation, body: codec::encode(message).into() };
        let reply = tokio::time::timeout(timeout, peer.sender.call(call)).await;
        Ok(codec::decode(&reply.context("it did not answer in time")??)?)
    }
}

/// Handles a Raft message from a peer, and returns the encoded reply.
pub(super) async fn handle_message(raft_node: &RaftNode, body: &[u8]) -> Result<Vec<u8>> {
    let raft = &raft_node.raft;
    Ok(match codec::decode(body)? {
        Message::Append(request) => {
            let request = AppendEntriesRequest::try_from(request)?;
            let entries = request.entries.iter().map(|entry| entry.log_id);
            raft_node.check_leader(&request.vote, entries.chain(request.prev_log_id))?;
            codec::encode(&AppendReply::from(raft.append_entries(request).await?))
        }
        Message::PreVote(request) => {
            let request = request.into_request(raft_node.vote().await?);
            codec::encode(&VoteReply::from(raft.pre_vote(request).await?))
        }
        Message::Vote(request) => {
            let request = request.into_request(raft_node.vote().await?);
            codec::encode(&VoteReply::from(raft.vote(request).await?))
        }
        Message::Transfer(request) => {
            let response = raft.handle_transfer_leader(request.into()).await?;
            codec::encode::<TransferReply>(&response.map_err(Into::into))
        }
        Message::SnapshotPart(offset, bytes) => {
            let mut buffer = raft_node.snapshot_buffer.lock().await;
            buffer.truncate(offset);
            buffer.extend(bytes);
            codec::encode(&())
        }
        Message::Install(vote, meta, hash) => {
            let (vote, meta) = (vote.into(), SnapshotMetaOf::<Types>::try_from(meta)?);
            raft_node.check_leader(&vote, meta.last_log_id.into_iter())?;
            let snapshot = std::mem::take(&mut *raft_node.snapshot_buffer.lock().await);
            ensure!(blake3::hash(&snapshot) == hash, "two snapshots were sent at once");
            let response = raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await?;
            codec::encode(&InstallReply { vote: response.vote.into() })
        }
        Message::Propose(proposal) => {
            codec::encode(&leader::handle_proposal(raft_node, proposal).await)
        }
    })
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, NodeId(to): NodeId, _: &Node) -> Client {
        Client { network: self.clone(), to, is_heartbeat: false }
    }

    async fn new_heartbeat_client(&mut self, NodeId(to): NodeId, _: &Node) -> Client {
        Client { network: self.clone(), to, is_heartbeat: true }
    }
}

pub(super) struct Client {
    network: Network,
    to: StoreId,
    is_heartbeat: bool,
}

impl Client {
    async fn call<T: DeserializeOwned>(
        &self,
        message: Message,
        timeout: Duration,
    ) -> Result<T, Unreachable<Types>> {
        self.network.call(self.to, &message, timeout).await.map_err(unreachable)
    }
}

fn unreachable(error: anyhow::Error) -> Unreachable<Types> {
    Unreachable::new(&std::io::Error::other(format!("{error:#}")))
}

type Reply<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Vec<u8>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Reply<AppendResult<Types>> {
        // openraft sends no further heartbeat until this call returns. Entries may take longer than
        // the heartbeat interval, which is the limit that it suggests for both.
        let timeout = if self.is_heartbeat { option.hard_ttl() } else { RPC_TIMEOUT };
        let (prev, last) = (request.prev_log_id, request.last_log_id());
        let reply: AppendReply = self.call(Message::Append(request.into()), timeout).await?;
        Ok(reply.into_result(prev, last).map_err(unreachable)?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Reply<VoteResponse<Types>> {
        let message = Message::Vote(request.into());
        Ok(self.call::<VoteReply>(message, option.hard_ttl()).await?.into())
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Reply<VoteResponse<Types>> {
        let message = Message::PreVote(request.into());
        Ok(self.call::<VoteReply>(message, option.hard_ttl()).await?.into())
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Reply<TransferLeaderResponse<Types>> {
        let message = Message::Transfer(request.into());
        Ok(self.call::<TransferReply>(message, option.hard_ttl()).await?.map_err(Into::into))
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        Snapshot { meta, snapshot }: RaftSnapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let send = async {
            for (number, part) in snapshot.chunks(SNAPSHOT_PART_BYTES).enumerate() {
                let part =
                    Message::SnapshotPart(number * SNAPSHOT_PART_BYTES, part.to_vec().into());
                self.call::<()>(part, RPC_TIMEOUT).await?;
            }
            let install =
                Message::Install(vote.into(), (&meta).into(), blake3::hash(&snapshot).into());
            self.call::<InstallReply>(install, RPC_TIMEOUT).await
        };
        tokio::select! {
            sent = send => Ok(SnapshotResponse::new(sent?.vote.into())),
            closed = cancel => Err(closed.into()),
        }
    }
}
