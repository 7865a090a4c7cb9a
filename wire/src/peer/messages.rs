//! The messages between the masters of a cluster.
//!
//! The side that dials *follows* the other: it polls for changes and pulls what it is missing. Data
//! is never pushed, so a slow peer blocks nobody, and no chunk is sent to a master that has it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::audit::{AuditBatch, ReadAudit};
use super::banks::{
    BankDigest, BankName, BankPage, Checksums, GetBankDigest, GetChecksums, InheritBanks, ReadBank,
    TailBank, TailBatch,
};
use super::cluster::{GetPeerState, GetStateDigest, PeerState, RaftCall, StateDigest};
use super::history::{HistoryBatch, ReadHistory};
use super::log::{LogBatch, LogHook, ReadLog};
use super::relay::{
    AwaitVersions, CancelJob, CheckDuplicate, FollowPresence, ListFailures, PingMinions,
    PresenceDelta, RelayClaim, RelayJobsAvailable, RelayRefresh, RelayReturns, ScopeFailure,
    Versions,
};
use super::shards::{
    ChunkState, ChunksLost, GetChunkStates, GetShardStats, ReadShards, ShardPage, ShardStats,
};
use super::tokens::{ReadTokens, RedeemCode, StoreTokens, TokenBatch};
use crate::link::packet::messages;
use crate::minion::files::{ReportGitChange, UpdateGit};
use crate::minion::jobs::{JobDispatch, ReturnAck};
use crate::minion::register::Functions;
use crate::types::ids::byte_id;
use crate::types::rotation::AnnounceKey;
use crate::{ChunkRef, Epoch, Generation, Manifest, MinionId, PublicKey, Scope, ScopeVersion};

messages! {
    /// Requests from a master to a peer. [`Prove`] must come first. A non-member may send only that
    /// and [`GetPeerState`].
    ToPeer {
        Prove(Prove) -> Proof,
        GetPeerState as "Greet" (GetPeerState) -> PeerState,
        RaftCall as "Consensus" (RaftCall) -> ByteBuf,
        GetStateDigest as "AskState" (GetStateDigest) -> Option<StateDigest>,
        AnnounceKey(AnnounceKey) -> Vec<MinionId>,
        ListPendingKeys as "ListWaiting" (ListPendingKeys) -> Vec<PendingKeys>,
        ApplyKeyRecords as "SettleKeys" (ApplyKeyRecords) -> (),
        FollowPresence(FollowPresence) -> PresenceDelta,
        PingMinions as "RollCall" (PingMinions) -> Vec<Option<String>>,
        CheckDuplicate as "Challenge" (CheckDuplicate) -> Option<String>,
        RelayJobsAvailable as "RelayNudges" (RelayJobsAvailable),
        RelayClaim(RelayClaim) -> Option<Vec<JobDispatch>>,
        RelayReturns(RelayReturns) -> ReturnAck,
        CancelJob(CancelJob) -> u64,
        TailBank(TailBank) -> TailBatch,
        GetBankDigest as "SurveyBank" (GetBankDigest) -> BankDigest,
        ReadBank(ReadBank) -> BankPage,
        InheritBanks(InheritBanks) -> (),
        GetChecksums as "SumUp" (GetChecksums) -> BTreeMap<String, Checksums>,
        RelayRefresh(RelayRefresh) -> Option<Versions>,
        AwaitVersions(AwaitVersions) -> (),
        ListFailures(ListFailures) -> Vec<ScopeFailure>,
        ReadLog(ReadLog) -> LogBatch,
        LogHook(LogHook) -> (),
        ReadTokens(ReadTokens) -> TokenBatch,
        StoreTokens(StoreTokens) -> (),
        RedeemCode(RedeemCode) -> Option<ByteBuf>,
        UpdateGit(UpdateGit) -> (),
        ReportGitChange as "DateGitChange" (ReportGitChange) -> u64,
        Follow(Follow) -> SyncDelta,
        FetchManifests(FetchManifests) -> Vec<Option<Manifest>>,
        FetchChunks(FetchChunks) -> Vec<Option<ByteBuf>>,
        ReadShards(ReadShards) -> ShardPage,
        GetChunkStates as "AskCustody" (GetChunkStates) -> Vec<ChunkState>,
        GetShardStats as "AskHeld" (GetShardStats) -> BTreeMap<BankName, ShardStats>,
        ChunksLost(ChunksLost) -> (),
        ReadHistory(ReadHistory) -> HistoryBatch,
        ReadAudit(ReadAudit) -> AuditBatch,
    }
}

/// A follower accepts no requests.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToFollower {}

/// A proof for each secret that the follower accepts. The reply proves the one that both sides
/// know.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Prove(pub Vec<Proof>);

/// Proves that one side of one session knows the `cluster_secret`, without revealing it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Proof(#[serde(with = "serde_bytes")] [u8; 32]);

/// The side of a link that a [`Proof`] is for, which prevents reflection attacks.
#[derive(Debug, Clone, Copy)]
pub enum Side {
    Follower,
    Followed,
}

impl Proof {
    pub fn new(secret: &str, transcript: &[u8; 32], side: Side) -> Self {
        let key = blake3::derive_key("brine cluster secret 1", secret.as_bytes());
        Self(
            *blake3::Hasher::new_keyed(&key)
                .update(transcript)
                .update(&[side as u8])
                .finalize()
                .as_bytes(),
        )
    }
}

impl PartialEq for Proof {
    /// Compares in constant time.
    fn eq(&self, other: &Self) -> bool {
        blake3::Hash::from(self.0) == other.0
    }
}

/// An operator's latest decision on a minion's id. The highest wins on every master: a later epoch
/// beats an earlier one, and within an epoch a rejection or deletion beats the acceptance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyRecord {
    pub epoch: Epoch,
    pub decision: Decision,
    pub key: PublicKey,
    /// When it was requested, in microseconds since 1970, or 0. Deduplicates the reactions to the
    /// members' `salt/key` events.
    #[serde(rename = "made")]
    pub requested_at: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Decision {
    Accepted,
    Rejected,
    /// A permanent tombstone, so that a master that was offline cannot restore the key.
    Deleted,
}

/// Lists the peer's pending and denied keys, which are not replicated, one page at a time in order
/// of id. An empty reply is the end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListPendingKeys {
    pub after: Option<MinionId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PendingKeys {
    pub id: MinionId,
    pub pending: Option<PublicKey>,
    pub denied: Option<PublicKey>,
}

/// Applies an operator's key changes on the peer. It replies once they are in effect.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ApplyKeyRecords {
    pub records: Vec<(MinionId, KeyRecord)>,
    /// Pending and denied keys to delete.
    pub dismissed: Vec<(MinionId, PublicKey)>,
}

/// The version and metadata of a master's current inventory for a scope.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScopeHead {
    pub scope: Scope,
    pub version: ScopeVersion,
    /// When the minion registered it, in microseconds since 1970.
    pub registered: u64,
    /// When its records last changed. Deduplicates the reactions to the members' events.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed: Option<u64>,
    pub functions: Option<Functions>,
    /// Whether its source is `per_host`, if the minion reported that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_host: Option<bool>,
}

byte_id!(
    /// A hash of the key records and scope heads of the minions in one bucket.
    Digest,
    16
);

/// Long-polls for the buckets that differ from what the follower has seen.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Follow {
    /// A digest for each bucket.
    pub seen: Vec<Digest>,
    /// The number of the last [`ChunkArrival`] seen, or `None` to start with the next one.
    pub last_arrival: Option<u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SyncDelta {
    /// The buckets included in full, with their digests.
    pub buckets: Vec<(u16, Digest)>,
    pub keys: Vec<(MinionId, KeyRecord)>,
    pub heads: Vec<ScopeHead>,
    pub arrivals: Vec<ChunkArrival>,
    pub last_arrival: u64,
    /// More buckets differ, but did not fit.
    pub more: bool,
}

/// Announces a chunk of a registration in progress, so that peers can fetch it early. A missed
/// chunk is pulled later, with the scope's head.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkArrival {
    pub scope: Scope,
    pub epoch: Epoch,
    pub generation: Generation,
    pub chunk: ChunkRef,
}

/// The reply covers as many of these as fit, in order, with `None` if the scope's version has
/// changed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FetchManifests(pub Vec<ScopeHead>);

/// The reply covers as many of these as fit, in order, with `None` if the chunk is gone.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FetchChunks(pub Vec<(Scope, ChunkRef)>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_secret_one_session_and_one_side() {
        let proof = Proof::new("secret", &[1; 32], Side::Follower);
        assert_eq!(proof, Proof::new("secret", &[1; 32], Side::Follower));
        assert_ne!(proof, Proof::new("Secret", &[1; 32], Side::Follower));
        assert_ne!(proof, Proof::new("secret", &[2; 32], Side::Follower));
        assert_ne!(proof, Proof::new("secret", &[1; 32], Side::Followed));
    }
}
