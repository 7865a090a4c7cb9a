//! Who belongs to a cluster, and what masters tell each other in order to found or join one.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::ids::byte_id;
use crate::{KeyPair, MemberId, StoreId};

byte_id!(
    /// Names one cluster for as long as it exists. Two that share a `cluster_id` differ in this.
    FoundingId,
    16
);
byte_id!(
    /// A lone master or a whole cluster, as one place to which a minion sends things. It stays the
    /// same when the one grows into the other.
    Destination,
    8
);

impl FoundingId {
    /// The first half is the founder's [`Destination`], and the rest is random.
    pub fn draw(founder: StoreId) -> Self {
        let mut id = founder.0;
        id[8..].copy_from_slice(&crate::random::<8>());
        Self(id)
    }
}

/// One unbroken history of consensus. A recovery starts the next era, which outranks the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lineage {
    pub founding: FoundingId,
    pub era: u32,
    /// Random, so that two survivors that recover apart never mix their logs.
    pub draw: u64,
}

/// One master's place in a cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub member: MemberId,
    /// Where the others find it, unless their own `cluster_peers` leads to it.
    pub address: String,
    /// A newcomer has no vote until it has caught up.
    pub voter: bool,
}

/// A membership that consensus has committed. A seat belongs to a disk, so a master that lost its
/// disk has two for a while: the old one's vote, and its own as a newcomer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roll {
    pub lineage: Lineage,
    /// Its place in the log.
    pub index: u64,
    pub seats: BTreeMap<StoreId, Seat>,
}

impl Roll {
    pub fn seats(&self, store: StoreId) -> bool {
        self.seats.contains_key(&store)
    }

    /// Whether this is a later roll of the same cluster.
    pub fn succeeds(&self, other: &Self) -> bool {
        self.lineage.founding == other.lineage.founding
            && (self.lineage, self.index) > (other.lineage, other.index)
    }

    /// Each member with the disk that it has now.
    pub fn members(&self) -> BTreeMap<&MemberId, StoreId> {
        let with_vote = |voter| self.seats.iter().filter(move |(_, seat)| seat.voter == voter);
        with_vote(true)
            .chain(with_vote(false))
            .map(|(store, seat)| (&seat.member, *store))
            .collect()
    }
}

/// What a lineage starts from. It never changes, and is given only to those who have a seat.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charter {
    pub founders: Roll,
    /// The secret key that every member shows to minions.
    #[serde(with = "serde_bytes")]
    secret: [u8; 32],
    /// The plans that the founder had.
    pub plans: ByteBuf,
}

impl Charter {
    pub fn new(founders: Roll, key: &KeyPair, plans: Vec<u8>) -> Self {
        Self { founders, secret: *key.expose_secret(), plans: plans.into() }
    }

    pub fn key(&self) -> KeyPair {
        KeyPair::from_secret(self.secret)
    }
}

impl fmt::Debug for Charter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Charter").field("founders", &self.founders).finish_non_exhaustive()
    }
}

/// Asks for the peer's [`Greeting`]. The answer waits until it differs from the last one given.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Greet {
    /// The sender's own seat, if its cluster has a member with the peer's id. A peer that has lost
    /// its disk learns by this that it must not start afresh.
    pub seat: Option<Seat>,
}

/// Where a master stands.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    /// The latest that it knows of its own cluster. It has none until it has had a seat.
    pub roll: Option<Roll>,
    pub charter: Option<Charter>,
    /// The masters that its `cluster_peers` have led to, with the addresses.
    pub lists: BTreeMap<MemberId, String>,
    /// The entries of its `cluster_peers` that have led to nobody yet.
    pub unreached: Vec<String>,
    /// It has keys or plans from a time when it was alone.
    pub has_fleet: bool,
    /// A cluster has called for it, or may yet.
    pub is_sought: bool,
    /// It has, or once had, all that the cluster replicates.
    pub caught_up: bool,
    /// How its settings route each bank, in words.
    pub routing: BTreeMap<String, String>,
}

impl Greeting {
    /// How many masters its settings plan for.
    pub fn planned(&self) -> usize {
        1 + self.lists.len() + self.unreached.len()
    }
}

/// A message of the consensus, whose form is the master's own affair. So is the reply's.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConsensusCall {
    pub lineage: Lineage,
    pub body: ByteBuf,
}
