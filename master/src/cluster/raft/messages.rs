//! The Raft messages and replies that masters exchange, and their conversion to and from
//! openraft's.

use anyhow::{Error, Result};
use openraft::raft;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::records::{Entry, LogId, SnapshotMeta, Vote};
use super::{NodeId, Proposal, Types};

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Append(AppendRequest),
    PreVote(VoteRequest),
    Vote(VoteRequest),
    Transfer(TransferRequest),
    /// A byte offset into a snapshot, and the bytes at that offset.
    #[serde(rename = "Piece")]
    SnapshotPart(usize, ByteBuf),
    /// Installs the snapshot sent so far, which must have this hash.
    Install(Vote, SnapshotMeta, [u8; 32]),
    #[serde(rename = "Petition")]
    Propose(Proposal),
}

#[derive(Serialize, Deserialize)]
pub(super) struct AppendRequest {
    vote: Vote,
    prev_log_id: Option<LogId>,
    entries: Vec<Entry>,
    leader_commit: Option<LogId>,
}

impl From<raft::AppendEntriesRequest<Types>> for AppendRequest {
    fn from(request: raft::AppendEntriesRequest<Types>) -> Self {
        Self {
            vote: request.vote.into(),
            prev_log_id: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            leader_commit: request.leader_commit.map(Into::into),
        }
    }
}

impl TryFrom<AppendRequest> for raft::AppendEntriesRequest<Types> {
    type Error = Error;

    fn try_from(request: AppendRequest) -> Result<Self> {
        Ok(Self {
            vote: request.vote.into(),
            prev_log_id: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
            leader_commit: request.leader_commit.map(Into::into),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum AppendReply {
    Success,
    /// The follower has stored the entries up to this one only.
    PartialSuccess(Option<LogId>),
    /// The follower's log does not have the request's `prev_log_id`.
    Conflict,
    HigherVote(Vote),
}

impl From<raft::AppendEntriesResponse<Types>> for AppendReply {
    fn from(response: raft::AppendEntriesResponse<Types>) -> Self {
        match response {
            raft::AppendEntriesResponse::Success => Self::Success,
            raft::AppendEntriesResponse::PartialSuccess(last) => {
                Self::PartialSuccess(last.map(Into::into))
            }
            raft::AppendEntriesResponse::Conflict => Self::Conflict,
            raft::AppendEntriesResponse::HigherVote(vote) => Self::HigherVote(vote.into()),
        }
    }
}

impl From<AppendReply> for raft::AppendEntriesResponse<Types> {
    fn from(reply: AppendReply) -> Self {
        match reply {
            AppendReply::Success => Self::Success,
            AppendReply::PartialSuccess(last) => Self::PartialSuccess(last.map(Into::into)),
            AppendReply::Conflict => Self::Conflict,
            AppendReply::HigherVote(vote) => Self::HigherVote(vote.into()),
        }
    }
}

/// A request for a vote or a pre-vote.
#[derive(Serialize, Deserialize)]
pub(super) struct VoteRequest {
    vote: Vote,
    last_log_id: Option<LogId>,
    /// The leader asked the candidate to take over, so voters do not wait for its lease to expire.
    #[serde(default)]
    leadership_transfer: bool,
}

impl From<raft::VoteRequest<Types>> for VoteRequest {
    fn from(request: raft::VoteRequest<Types>) -> Self {
        Self {
            vote: request.vote.into(),
            last_log_id: request.last_log_id.map(Into::into),
            leadership_transfer: request.leadership_transfer,
        }
    }
}

impl From<VoteRequest> for raft::VoteRequest<Types> {
    fn from(request: VoteRequest) -> Self {
        Self {
            vote: request.vote.into(),
            last_log_id: request.last_log_id.map(Into::into),
            leadership_transfer: request.leadership_transfer,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct VoteReply {
    vote: Vote,
    vote_granted: bool,
    last_log_id: Option<LogId>,
}

impl From<raft::VoteResponse<Types>> for VoteReply {
    fn from(
        raft::VoteResponse { vote, vote_granted, last_log_id }: raft::VoteResponse<Types>,
    ) -> Self {
        Self { vote: vote.into(), vote_granted, last_log_id: last_log_id.map(Into::into) }
    }
}

impl From<VoteReply> for raft::VoteResponse<Types> {
    fn from(VoteReply { vote, vote_granted, last_log_id }: VoteReply) -> Self {
        Self { vote: vote.into(), vote_granted, last_log_id: last_log_id.map(Into::into) }
    }
}

/// The leader hands its leadership to another node, whose log must reach `last_log_id`.
#[derive(Serialize, Deserialize)]
pub(super) struct TransferRequest {
    from_leader: Vote,
    to_node_id: NodeId,
    last_log_id: Option<LogId>,
}

impl From<raft::TransferLeaderRequest<Types>> for TransferRequest {
    fn from(request: raft::TransferLeaderRequest<Types>) -> Self {
        Self {
            from_leader: (*request.from_leader()).into(),
            to_node_id: *request.to_node_id(),
            last_log_id: request.last_log_id().copied().map(Into::into),
        }
    }
}

impl From<TransferRequest> for raft::TransferLeaderRequest<Types> {
    fn from(TransferRequest { from_leader, to_node_id, last_log_id }: TransferRequest) -> Self {
        Self::new(from_leader.into(), to_node_id, last_log_id.map(Into::into))
    }
}

pub(super) type TransferReply = Result<(), TransferError>;

#[derive(Serialize, Deserialize)]
pub(super) enum TransferError {
    VoteChanged { expected: Vote, actual: Vote },
    LogNotFlushed { expected: Option<LogId>, actual: Option<LogId> },
}

impl From<raft::TransferLeaderError<Types>> for TransferError {
    fn from(error: raft::TransferLeaderError<Types>) -> Self {
        match error {
            raft::TransferLeaderError::VoteChanged { expected, actual } => {
                Self::VoteChanged { expected: expected.into(), actual: actual.into() }
            }
            raft::TransferLeaderError::LogNotFlushed { expected, actual } => Self::LogNotFlushed {
                expected: expected.map(Into::into),
                actual: actual.map(Into::into),
            },
        }
    }
}

impl From<TransferError> for raft::TransferLeaderError<Types> {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::VoteChanged { expected, actual } => {
                Self::VoteChanged { expected: expected.into(), actual: actual.into() }
            }
            TransferError::LogNotFlushed { expected, actual } => Self::LogNotFlushed {
                expected: expected.map(Into::into),
                actual: actual.map(Into::into),
            },
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct InstallReply {
    /// The leader's vote if the follower accepted it, and otherwise the follower's higher one.
    pub(super) vote: Vote,
}
