//! The encoded form of openraft's votes, log entries and snapshot metadata, on disk and in
//! messages.
//!
//! openraft's own types are never serialized, so that a new version of it cannot change a released
//! format.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Error, Result};
use openraft::EntryPayload;
use openraft::type_config::alias::{DefaultEntryOf, LeaderIdOf, LogIdOf, SnapshotMetaOf, VoteOf};
use serde::{Deserialize, Serialize};

use super::{Node, NodeId, RaftCommand, Types};

#[derive(Serialize, Deserialize)]
struct LeaderId {
    term: u64,
    node_id: NodeId,
}

impl From<LeaderIdOf<Types>> for LeaderId {
    fn from(id: LeaderIdOf<Types>) -> Self {
        Self { term: id.term, node_id: id.node_id }
    }
}

impl From<LeaderId> for LeaderIdOf<Types> {
    fn from(LeaderId { term, node_id }: LeaderId) -> Self {
        Self { term, node_id }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Vote {
    leader_id: LeaderId,
    /// Whether a quorum has granted the vote.
    committed: bool,
}

impl From<VoteOf<Types>> for Vote {
    fn from(vote: VoteOf<Types>) -> Self {
        Self { leader_id: vote.leader_id.into(), committed: vote.committed }
    }
}

impl From<Vote> for VoteOf<Types> {
    fn from(Vote { leader_id, committed }: Vote) -> Self {
        Self { leader_id: leader_id.into(), committed }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct LogId {
    leader_id: LeaderId,
    index: u64,
}

impl From<LogIdOf<Types>> for LogId {
    fn from(id: LogIdOf<Types>) -> Self {
        Self { leader_id: id.leader_id.into(), index: id.index }
    }
}

impl From<LogId> for LogIdOf<Types> {
    fn from(LogId { leader_id, index }: LogId) -> Self {
        Self { leader_id: leader_id.into(), index }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) log_id: LogId,
    payload: Payload,
}

#[derive(Serialize, Deserialize)]
enum Payload {
    Blank,
    Normal(RaftCommand),
    Membership(Membership),
}

impl From<DefaultEntryOf<Types>> for Entry {
    fn from(entry: DefaultEntryOf<Types>) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(command) => Payload::Normal(command),
            EntryPayload::Membership(members) => Payload::Membership((&members).into()),
        };
        Self { log_id: entry.log_id.into(), payload }
    }
}

impl TryFrom<Entry> for DefaultEntryOf<Types> {
    type Error = Error;

    fn try_from(Entry { log_id, payload }: Entry) -> Result<Self> {
        let payload = match payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Normal(command) => EntryPayload::Normal(command),
            Payload::Membership(members) => EntryPayload::Membership(members.try_into()?),
        };
        Ok(Self { log_id: log_id.into(), payload })
    }
}

#[derive(Serialize, Deserialize)]
struct Membership {
    /// The voters. There are two sets during a joint-consensus change.
    configs: Vec<BTreeSet<NodeId>>,
    /// The voters and the learners.
    nodes: BTreeMap<NodeId, Node>,
}

impl From<&openraft::Membership<NodeId, Node>> for Membership {
    fn from(members: &openraft::Membership<NodeId, Node>) -> Self {
        let nodes = members.nodes().map(|(id, node)| (*id, node.clone())).collect();
        Self { configs: members.get_joint_config().clone(), nodes }
    }
}

impl TryFrom<Membership> for openraft::Membership<NodeId, Node> {
    type Error = Error;

    fn try_from(Membership { configs, nodes }: Membership) -> Result<Self> {
        Self::new(configs, nodes).context("a Raft membership is invalid")
    }
}

/// The last log entry and the last membership that a state machine has applied.
#[derive(Serialize, Deserialize)]
pub(super) struct SnapshotMeta {
    pub(super) last_log_id: Option<LogId>,
    last_membership: StoredMembership,
    /// Always empty.
    #[serde(skip_deserializing)]
    snapshot_id: String,
}

#[derive(Serialize, Deserialize)]
struct StoredMembership {
    log_id: Option<LogId>,
    membership: Membership,
}

impl From<&SnapshotMetaOf<Types>> for SnapshotMeta {
    fn from(meta: &SnapshotMetaOf<Types>) -> Self {
        let last_membership = StoredMembership {
            log_id: meta.last_membership.log_id().map(Into::into),
            membership: meta.last_membership.membership().into(),
        };
        let last_log_id = meta.last_log_id.map(Into::into);
        Self { last_log_id, last_membership, snapshot_id: String::new() }
    }
}

impl TryFrom<SnapshotMeta> for SnapshotMetaOf<Types> {
    type Error = Error;

    fn try_from(meta: SnapshotMeta) -> Result<Self> {
        let StoredMembership { log_id, membership } = meta.last_membership;
        let last_membership =
            openraft::StoredMembership::new(log_id.map(Into::into), membership.try_into()?);
        Ok(Self { last_log_id: meta.last_log_id.map(Into::into), last_membership })
    }
}
