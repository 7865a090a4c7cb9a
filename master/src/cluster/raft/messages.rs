//! The Raft messages and replies that masters exchange, and their conversion to and from
//! openraft's.

use anyhow::{Context, Error, Result, ensure};
use openraft::raft;
use openraft::type_config::alias::{LogIdOf, VoteOf};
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

impl From<raft::AppendResult<Types>> for AppendReply {
    fn from(result: raft::AppendResult<Types>) -> Self {
        match result {
            // openraft stores all of a request's entries or none.
            Ok(_) => Self::Success,
            // Without the hint, the leader finds the last common entry by binary search.
            Err(raft::AppendError::Conflict { log_id: _, hint: _ }) => Self::Conflict,
            Err(raft::AppendError::HigherVote(vote)) => Self::HigherVote(vote.into()),
        }
    }
}

impl AppendReply {
    /// The result of a request whose entries follow `prev` and end at `last`. Fails if the reply
    /// does not fit that request.
    pub(super) fn into_result(
        self,
        prev: Option<LogIdOf<Types>>,
        last: Option<LogIdOf<Types>>,
    ) -> Result<raft::AppendResult<Types>> {
        Ok(match self {
            Self::Success => Ok(last),
            Self::PartialSuccess(stored) => {
                let stored = stored.map(Into::into);
                ensure!(
                    (prev..=last).contains(&stored),
                    "it acknowledged an entry that was not sent"
                );
                Ok(stored)
            }
            Self::Conflict => {
                let log_id = prev.context("it reported a conflict before the first entry")?;
                Err(raft::AppendError::Conflict { log_id, hint: None })
            }
            Self::HigherVote(vote) => Err(raft::AppendError::HigherVote(vote.into())),
        })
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
            leadership_transfer: request.leadership_transfer_from.is_some(),
        }
    }
}

impl VoteRequest {
    /// The request as a voter with this vote handles it.
    ///
    /// openraft ignores a lease only for a transfer from the leader that holds it. The message does
    /// not name that leader, so a transfer counts as coming from the voter's own. That would be
    /// unsafe with lease reads, but every read here asks a quorum.
    pub(super) fn into_request(self, voter: VoteOf<Types>) -> raft::VoteRequest<Types> {
        raft::VoteRequest {
            vote: self.vote.into(),
            last_log_id: self.last_log_id.map(Into::into),
            leadership_transfer_from: self.leadership_transfer.then_some(voter),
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

#[cfg(test)]
mod tests {
    use openraft::type_config::alias::LeaderIdOf;

    use super::*;

    fn log_id(index: u64) -> LogIdOf<Types> {
        LogIdOf::<Types>::new(LeaderIdOf::<Types> { term: 2, node_id: 1.into() }, index)
    }

    #[test]
    fn an_append_reply_gets_its_log_ids_from_the_request_and_must_fit_it() {
        let (prev, last) = (Some(log_id(4)), Some(log_id(7)));
        let relay = |result| AppendReply::from(result).into_result(prev, last).unwrap();
        let conflict = |hint| Err(raft::AppendError::Conflict { log_id: log_id(4), hint });
        let higher = Err(raft::AppendError::HigherVote(VoteOf::<Types>::new(3, 2.into())));
        assert_eq!(relay(Ok(last)), Ok(last));
        assert_eq!(relay(conflict(Some(raft::ConflictHint::new(vec![log_id(1)])))), conflict(None));
        assert_eq!(relay(higher.clone()), higher);

        let partial = |index| AppendReply::PartialSuccess(Some(log_id(index).into()));
        assert_eq!(partial(5).into_result(prev, last).unwrap(), Ok(Some(log_id(5))));
        assert!(partial(8).into_result(prev, last).is_err());
        assert!(AppendReply::Conflict.into_result(None, last).is_err());
    }

    #[test]
    fn only_a_leadership_transfer_overrides_the_lease_of_a_voter() {
        let leader = VoteOf::<Types>::new_committed(2, 1.into());
        for leadership_transfer_from in [None, Some(leader)] {
            let (vote, last_log_id) = (VoteOf::<Types>::new(3, 2.into()), Some(log_id(7)));
            let request = raft::VoteRequest { vote, last_log_id, leadership_transfer_from };
            assert_eq!(VoteRequest::from(request.clone()).into_request(leader), request);
        }
    }
}
