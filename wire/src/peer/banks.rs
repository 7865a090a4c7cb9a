//! Messages for banks: the bulk data that the masters of a cluster replicate without Raft.
//!
//! A bank holds rows, in groups. Each group hashes to one of 256 slots, and each slot is owned by
//! some of the masters.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::BitXorAssign;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::StoreId;
use crate::types::ids::byte_id;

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
    /// A hash, or the XOR of the hashes of a set. An empty set's checksum is zero.
    Checksum,
    16
);

impl Checksum {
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

impl Default for Checksum {
    fn default() -> Self {
        Self::ZERO
    }
}

impl BitXorAssign for Checksum {
    fn bitxor_assign(&mut self, other: Self) {
        self.0 = (u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(other.0)).to_ne_bytes();
    }
}

/// The checksum of each non-empty slot.
pub type Checksums = BTreeMap<Slot, Checksum>;

pub fn slot_of(group: &[u8]) -> Slot {
    Checksum::of(&[group]).0[0]
}

/// Orders the writes to one row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u64, pub u64);

/// Identifies one value of a row by its version and hash. The highest stamp wins on every master.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RowStamp(pub Version, pub Checksum);

impl RowStamp {
    pub fn new(key: &[u8], version: Version, value: &[u8]) -> Self {
        Self(
            version,
            Checksum::of(&[key, &version.0.to_be_bytes(), &version.1.to_be_bytes(), value]),
        )
    }
}

/// A group's metadata.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupHead {
    /// The time of the last write on any master, in microseconds since 1970. Expiry counts from it.
    pub touched: u64,
    /// A tombstone: rows up to this version are deleted, on whichever master they appear.
    pub floor: Option<Version>,
    /// The checksum of the rows' stamps.
    #[serde(rename = "sum")]
    pub checksum: Checksum,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub key: Name,
    #[serde(rename = "mark")]
    pub stamp: RowStamp,
    /// Empty in the reply to [`BankQuery::Stamps`].
    pub value: ByteBuf,
}

/// A group's head and any number of its rows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowBatch {
    pub group: Name,
    pub head: GroupHead,
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RowId {
    pub group: Name,
    pub key: Name,
}

/// Long-polls for the next writes made on the peer itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TailBank {
    pub bank: BankName,
    /// The `through` of the last [`TailBatch`] on this link that the follower has on disk, or 0.
    pub stored: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TailBatch {
    #[serde(rename = "parcels")]
    pub batches: Vec<RowBatch>,
    pub through: u64,
}

/// Asks for the peer's checksums of the slots that the follower owns.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetBankDigest {
    pub bank: BankName,
    /// A hash of the members and the bank's routing. A peer whose own hash differs refuses the
    /// request.
    pub placement: Checksum,
    /// The peer's checksums as of the last completed sync. The follower has everything that they
    /// cover.
    #[serde(rename = "settled")]
    pub synced: Checksums,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct BankDigest {
    #[serde(rename = "sums")]
    pub checksums: Checksums,
    /// The slots that the peer owns and has caught up on.
    pub covered: BTreeSet<Slot>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadBank {
    pub bank: BankName,
    pub placement: Checksum,
    pub query: BankQuery,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum BankQuery {
    /// The heads of the groups in these slots, starting at group `from` in the first slot.
    Heads {
        slots: BTreeSet<Slot>,
        from: Name,
    },
    /// The stamps of the rows of these groups, starting at key `from` in the first group.
    #[serde(rename = "Marks")]
    Stamps {
        groups: BTreeSet<Name>,
        from: Name,
    },
    Rows(BTreeSet<RowId>),
    /// One row of each group, from the slots that the peer owns or, if `owned` is false, from the
    /// others.
    Pick {
        pick: Pick,
        owned: bool,
    },
}

/// Selects the row with `key` from each group, in group order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pick {
    pub key: Name,
    /// The group to start at.
    pub from: Name,
    /// Restricts the selection to these groups.
    pub among: Option<BTreeSet<Name>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct BankPage {
    #[serde(rename = "parcels")]
    pub batches: Vec<RowBatch>,
    /// The first row that did not fit.
    pub next: Option<RowId>,
    pub covered: BTreeSet<Slot>,
}

/// Asks a master to copy all bank data from the member with this store id, before that member is
/// removed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InheritBanks(pub StoreId);

/// Asks for a master's checksums of every bank, by bank name.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetChecksums {}
