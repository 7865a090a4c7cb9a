//! Carries openraft's RPCs over the peer links.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_wire::peer::cluster::{Incarnation, RaftCall};
use brine_wire::{StoreId, codec};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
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

const RPC_TIMEOUT: Duration = Duration::from_secs(10);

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
    ) -> Result<T> {
        let peer = self.cluster.peer(to).context("there is no link to it")?;
        let call = RaftCall { lineage: self.incarnation, body: codec::encode(message).into() };
        let reply = tokio::time::timeout(RPC_TIMEOUT, peer.sender.call(call)).await;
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
            codec::encode(&VoteReply::from(raft.pre_vote(request.into()).await?))
        }
        Message::Vote(request) => codec::encode(&VoteReply::from(raft.vote(request.into()).await?)),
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
        Client { network: self.clone(), to }
    }
}

pub(super) struct Client {
    network: Network,
    to: StoreId,
}

impl Client {
    async fn call<T: DeserializeOwned>(&self, message: Message) -> Result<T, Unreachable<Types>> {
        let reply = self.network.call(self.to, &message).await;
        reply.map_err(|error| Unreachable::new(&std::io::Error::other(format!("{error:#}"))))
    }
}

type Reply<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Vec<u8>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Reply<AppendEntriesResponse<Types>> {
        Ok(self.call::<AppendReply>(Message::Append(request.into())).await?.into())
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Reply<VoteResponse<Types>> {
        Ok(self.call::<VoteReply>(Message::Vote(request.into())).await?.into())
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Reply<VoteResponse<Types>> {
        Ok(self.call::<VoteReply>(Message::PreVote(request.into())).await?.into())
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Reply<TransferLeaderResponse<Types>> {
        Ok(self.call::<TransferReply>(Message::Transfer(request.into())).await?.map_err(Into::into))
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
                self.call::<()>(Message::SnapshotPart(
                    number * SNAPSHOT_PART_BYTES,
                    part.to_vec().into(),
                ))
                .await?;
            }
            let hash = blake3::hash(&snapshot).into();
            self.call::<InstallReply>(Message::Install(vote.into(), (&meta).into(), hash)).await
        };
        tokio::select! {
            sent = send => Ok(SnapshotResponse::new(sent?.vote.into())),
            closed = cancel => Err(closed.into()),
        }
    }
}
