//! Banks: the bulk data that the masters of a cluster share without consensus.
//!
//! A bank holds rows, in groups. A group falls into one of 256 slots, and a slot has owners.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::BitXorAssign;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::StoreId;
use crate::ids::byte_id;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BankName {
    Grains,
    Jobs,
    Mine,
    Pillar,
    ResourceGrains,
}

impl BankName {
    pub const ALL: [Self; 5] =
        [Self::Grains, Self::Jobs, Self::Mine, Self::Pillar, Self::ResourceGrains];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Grains => "grains",
            Self::Jobs => "jobs",
            Self::Mine => "mine",
            Self::Pillar => "pillar",
            Self::ResourceGrains => "resource_grains",
        }
    }
}

impl fmt::Display for BankName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

pub type Slot = u8;

/// The name of a group, or the key of a row within its group.
pub type Name = ByteBuf;

byte_id!(
    /// A hash, or the exclusive or of the hashes of a set. That of an empty set is zero.
    Sum,
    16
);

impl Sum {
    pub const ZERO: Self = Self([0; 16]);

    pub fn of(parts: &[&[u8]]) -> Self {
        let (mut hasher, mut sum) = (blake3::Hasher::new(), Self::ZERO);
        for part in parts {
            hasher.update(&(part.len() as u64).to_be_bytes()).update(part);
        }
        hasher.finalize_xof().fill(&mut sum.0);
        sum
    }
}

impl Default for Sum {
    fn default() -> Self {
        Self::ZERO
    }
}

impl BitXorAssign for Sum {
    fn bitxor_assign(&mut self, other: Self) {
        self.0 = (u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(other.0)).to_ne_bytes();
    }
}

/// The sum of each slot that is not empty.
pub type Sums = BTreeMap<Slot, Sum>;

pub fn slot_of(group: &[u8]) -> Slot {
    Sum::of(&[group]).0[0]
}

/// Orders the values that one row has had.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u64, pub u64);

/// Tells one value of a row from all others. The highest wins on every master.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark(pub Version, pub Sum);

impl Mark {
    pub fn new(key: &[u8], version: Version, value: &[u8]) -> Self {
        Self(version, Sum::of(&[key, &version.0.to_be_bytes(), &version.1.to_be_bytes(), value]))
    }
}

/// What is known of a group as a whole.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// When any master last wrote to it, in microseconds since 1970. It expires from then.
    pub touched: u64,
    /// Its rows up to this version are deleted, wherever they turn up.
    pub floor: Option<Version>,
    /// Of the marks of its rows.
    pub sum: Sum,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub key: Name,
    pub mark: Mark,
    /// Left empty in the answer to [`Query::Marks`].
    pub value: ByteBuf,
}

/// Some of a group's rows, or none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parcel {
    pub group: Name,
    pub head: Head,
    pub rows: Vec<Row>,
}

/// Where a row is.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub group: Name,
    pub key: Name,
}

/// Asks for the peer's own next writes. The answer waits until there are some.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TailBank {
    pub bank: BankName,
    /// The `through` of the last batch on this link, which is now on the follower's disk, or 0.
    pub stored: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Batch {
    pub parcels: Vec<Parcel>,
    pub through: u64,
}

/// Asks what the peer holds in the slots that the follower owns.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SurveyBank {
    pub bank: BankName,
    /// Names the members and the route. A peer that has others refuses.
    pub placement: Sum,
    /// The follower has all that the peer had when its slots had these sums.
    pub settled: Sums,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Survey {
    pub sums: Sums,
    /// The slots that the peer owns and has caught up on.
    pub covered: BTreeSet<Slot>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadBank {
    pub bank: BankName,
    pub placement: Sum,
    pub query: Query,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Query {
    /// The heads of the groups in these slots. `from` is a group in the first.
    Heads {
        slots: BTreeSet<Slot>,
        from: Name,
    },
    /// The marks of the rows of these groups. `from` is a key in the first.
    Marks {
        groups: BTreeSet<Name>,
        from: Name,
    },
    Rows(BTreeSet<Place>),
    /// One row of each group, in the slots that the peer owns or else in those that it does not.
    Pick {
        pick: Pick,
        owned: bool,
    },
}

/// The row with one key, of each group in order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pick {
    pub key: Name,
    /// The first group.
    pub from: Name,
    /// Only these groups, and not all.
    pub among: Option<BTreeSet<Name>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Page {
    pub parcels: Vec<Parcel>,
    /// The first that did not fit.
    pub next: Option<Place>,
    pub covered: BTreeSet<Slot>,
}

/// Asks a master to copy all that the member with this store holds, which is about to be removed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InheritBanks(pub StoreId);

/// Asks for the sums of all that a master holds, by the name of the bank.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SumUp {}
