//! Cluster membership, and the messages with which masters bootstrap or join a cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::banks::Checksum;
use crate::types::rotation::{KeyVersion, Keyring};
use crate::{BootstrapId, KeyPair, MemberId, StoreId};

/// One continuous history of a cluster's Raft log. Each recovery from a lost quorum increments
/// `era`, and the new incarnation supersedes the previous one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Incarnation {
    #[serde(rename = "founding")]
    pub bootstrap_id: BootstrapId,
    pub era: u32,
    /// Random, so that two survivors that recover separately never mix their logs.
    #[serde(rename = "draw")]
    pub nonce: u64,
}

/// One master's entry in the member list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberInfo {
    pub member: MemberId,
    /// The address that peers dial, unless their own `cluster_peers` already reaches this master.
    pub address: String,
    /// False for a learner, until it has caught up.
    pub voter: bool,
}

/// A membership committed through Raft. Entries are keyed by store id, so a master that lost its
/// disk has two for a while: the old voter and the new learner.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberList {
    #[serde(rename = "lineage")]
    pub incarnation: Incarnation,
    /// The Raft log index of this membership.
    pub index: u64,
    #[serde(rename = "seats")]
    pub members: BTreeMap<StoreId, MemberInfo>,
}

impl MemberList {
    pub fn contains(&self, store: StoreId) -> bool {
        self.members.contains_key(&store)
    }

    /// Whether this is a later member list of the same cluster.
    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.incarnation.bootstrap_id == other.incarnation.bootstrap_id
            && (self.incarnation, self.index) > (other.incarnation, other.index)
    }

    /// Maps each member to its current store id.
    pub fn stores_by_member(&self) -> BTreeMap<&MemberId, StoreId> {
        let with_vote =
            |voter| self.members.iter().filter(move |(_, member_info)| member_info.voter == voter);
        with_vote(true)
            .chain(with_vote(false))
            .map(|(store, member_info)| (&member_info.member, *store))
            .collect()
    }
}

/// The initial state of an [`Incarnation`]. It never changes, and is sent only to members.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bootstrap {
    #[serde(rename = "founders")]
    pub initial_members: MemberList,
    /// The cluster's first master key, which minions pin. A [`Keyring`] holds the later ones.
    #[serde(with = "serde_bytes")]
    secret: [u8; 32],
    /// The plans of the master that bootstrapped the cluster.
    pub plans: ByteBuf,
    /// The time of the bootstrap, in microseconds since 1970, or 0 if release 0.1.0 did it.
    #[serde(default)]
    #[serde(rename = "founded")]
    pub bootstrapped_at: u64,
}

impl Bootstrap {
    pub fn new(initial_members: MemberList, key: &KeyPair, plans: Vec<u8>) -> Self {
        Self {
            initial_members,
            secret: *key.expose_secret(),
            plans: plans.into(),
            bootstrapped_at: 0,
        }
    }

    pub fn key(&self) -> KeyPair {
        KeyPair::from_secret(self.secret)
    }
}

impl fmt::Debug for Bootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bootstrap")
            .field("initial_members", &self.initial_members)
            .finish_non_exhaustive()
    }
}

/// One member's view of its cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterInfo {
    #[serde(rename = "roll")]
    pub member_list: MemberList,
    /// See [`Bootstrap::bootstrapped_at`].
    #[serde(rename = "founded")]
    pub bootstrapped_at: u64,
}

/// The state of a master that has taken a new node identity, until a cluster admits it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejoining {
    pub cluster: ClusterInfo,
    /// It still has that cluster's keys and data, so it must not join another.
    pub has_data: bool,
    /// The younger cluster that it has left. That cluster's other members must leave it too.
    pub left: Option<BootstrapId>,
}

/// Long-polls for the peer's [`PeerState`]. The reply waits until that differs from the previous
/// reply.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GetPeerState {
    /// The sender's own entry, if its member list also has the peer's id. This stops a peer that
    /// has lost its disk from bootstrapping a new cluster.
    #[serde(rename = "seat")]
    pub member_info: Option<MemberInfo>,
    /// The sender's cluster. A younger cluster may not know the sender's address.
    pub cluster: Option<ClusterInfo>,
}

/// What a master tells its peers about itself.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerState {
    /// The latest member list that it knows. `None` until it has been a member.
    #[serde(rename = "roll")]
    pub member_list: Option<MemberList>,
    #[serde(rename = "charter")]
    pub bootstrap: Option<Bootstrap>,
    /// The masters that it has reached through `cluster_peers`, with their addresses.
    #[serde(rename = "lists")]
    pub reached: BTreeMap<MemberId, String>,
    /// The entries of its `cluster_peers` that it has not reached yet.
    pub unreached: Vec<String>,
    /// It has minion keys or plans from running standalone.
    pub has_fleet: bool,
    /// It has no member list, but may belong to a cluster whose state it has lost.
    #[serde(rename = "is_sought")]
    pub may_have_cluster: bool,
    /// It has caught up with the cluster's replicated data at least once.
    pub caught_up: bool,
    /// Each bank's routing setting, as text.
    pub routing: BTreeMap<String, String>,
    /// See [`Bootstrap::bootstrapped_at`].
    #[serde(rename = "founded")]
    pub bootstrapped_at: u64,
    pub rejoining: Option<Rejoining>,
    /// The key that it presents to minions. Release 0.1.0 omits it.
    pub master_key: Option<KeyVersion>,
    /// Sent only to a member that has authenticated with its own peer key.
    pub keyring: Option<Keyring>,
    /// The members that it knows to have been removed.
    pub removed: BTreeSet<StoreId>,
    /// The members that it is about to remove. They no longer own chunks.
    pub leaving: BTreeSet<StoreId>,
    /// It has a different peer key on record for the caller's store id.
    pub is_caller_unknown: bool,
}

impl PeerState {
    /// The cluster size that its `cluster_peers` setting implies.
    pub fn expected_size(&self) -> usize {
        1 + self.reached.len() + self.unreached.len()
    }
}

/// A Raft message. The master defines the encoding of the body and of the reply.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RaftCall {
    #[serde(rename = "lineage")]
    pub incarnation: Incarnation,
    pub body: ByteBuf,
}

/// Asks for a digest of the peer's state machine. The reply waits briefly for it to reach `index`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetStateDigest {
    pub index: u64,
}

/// A hash of the Raft state machine at one log index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateDigest {
    #[serde(rename = "lineage")]
    pub incarnation: Incarnation,
    pub index: u64,
    pub digest: Checksum,
}
