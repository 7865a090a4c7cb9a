//! Messages that deliver jobs to a minion and carry its returns back.
//!
//! The master never pushes a job. It sends [`JobsAvailable`], the minion sends a [`Claim`], and the
//! master writes the claim to disk before it replies. So an unclaimed part has certainly not run,
//! and a claimed part is dispatched again only if the same process reports that it never arrived.
//!
//! A job's *origin* is the master that owns it. Any member of its cluster relays messages to it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::reactions::Dedup;
use crate::{Call, ChunkHash, ResourceType, StoreId};

/// The largest return, as JSON.
pub const RETURN_BYTES: usize = 64 << 20;

/// A larger return travels in pieces of this size.
pub const PIECE_BYTES: usize = 1 << 20;

/// The return of a target whose job was stopped by `saltutil.kill_job`.
pub const KILLED: &str = "ERROR: the job was killed";

const JID_FORMAT: &str = "%Y%m%d%H%M%S%6f";

/// A job id: the start time in microseconds since 1970, displayed as Salt's twenty digits in UTC.
/// Unique within a master or cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Jid(pub u64);

impl Jid {
    /// Formats the job's start time with `strftime`.
    pub fn format(self, format: &str) -> String {
        let time = i64::try_from(self.0)
            .ok()
            .and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
        time.unwrap_or(jiff::Timestamp::MAX).strftime(format).to_string()
    }
}

impl fmt::Display for Jid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(JID_FORMAT))
    }
}

impl FromStr for Jid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = jiff::civil::DateTime::strptime(JID_FORMAT, text)
            .and_then(|time| jiff::tz::Offset::UTC.to_timestamp(time));
        let micros = time
            .ok()
            .filter(|_| text.len() == 20)
            .and_then(|time| time.as_microsecond().try_into().ok());
        micros.map(Self).ok_or_else(|| format!("{text:?} is not a job id, which has twenty digits"))
    }
}

/// Identifies a [`Part`] by its job and its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartId(pub Jid, pub u32);

/// Tells a minion that the origin has job parts for it to claim.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobsAvailable {
    #[serde(rename = "asker")]
    pub origin: StoreId,
}

/// Claims the available job parts. A minion has at most one claim in flight per origin.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claim {
    #[serde(rename = "asker")]
    pub origin: StoreId,
    /// The daemon's sequence number for claims, so that a delayed claim is recognised as stale.
    pub number: u64,
    /// The origin's parts that the minion is running or has queued returns for. Any other part that
    /// it claimed will never return.
    pub holding: Vec<PartId>,
}

/// One job's parts, as granted in the reply to a [`Claim`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobDispatch {
    pub jid: Jid,
    pub call: Call,
    #[serde(rename = "about")]
    pub meta: JobMeta,
    /// The deadline for starting the parts, measured on the minion's clock from when it sent the
    /// claim. A minion that was frozen in between thus never runs an abandoned job.
    pub valid_ms: u64,
    pub parts: Vec<Part>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<JobContext>,
}

/// What a job of an orchestration runs with.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobContext {
    /// Replaces the call's function. If that must not run without this context, the call names one
    /// that does not exist, so that an older minion fails.
    pub function: String,
    /// Files and pillar come from commits that the masters have stored with the job.
    pub has_commits: bool,
    /// The variables in the environment of its commands.
    pub variables: BTreeMap<String, String>,
}

/// The job's target and user, under Salt's names.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobMeta {
    pub tgt: String,
    pub tgt_type: String,
    pub user: String,
    /// Present if the job may be dispatched by other masters too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "once")]
    pub dedup: Option<Dedup>,
}

impl JobMeta {
    /// The job's key, if it is a reaction.
    pub fn reaction(&self) -> Option<Dedup> {
        self.dedup.filter(|dedup| dedup.depth > 0)
    }
}

/// Some of a job's targets: the minion itself, or resources of one type.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub number: u32,
    pub rtype: ResourceType,
    /// The first chunk that held the resources when the job began, which saves a search.
    pub chunk: Option<ChunkHash>,
    /// The chunks that together held all of the resources, starting with `chunk`. Empty if not known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chunks: Vec<ChunkHash>,
    /// The target ids, each followed by a newline. A target's index is its position here.
    pub ids: String,
    /// The job's target names these resources by id or with `T@`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_named: bool,
}

/// Returns, in the order in which the minion queued them. Resending is idempotent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Returns {
    #[serde(rename = "asker")]
    pub origin: StoreId,
    #[serde(rename = "parcels")]
    pub batches: Vec<ReturnBatch>,
    /// The origin is missing earlier returns, which were [`ReturnAck::Copied`], so these must not
    /// be forwarded to it yet.
    pub only_copy: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReturnAck {
    /// The minion may discard the returns.
    Stored,
    /// The origin is unreachable. Its cluster has a readable copy, but the minion must still
    /// deliver the returns to the origin.
    Copied,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReturnBatch {
    pub part: PartId,
    pub content: ReturnContent,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ReturnContent {
    #[serde(rename = "Answers")]
    Returns(Vec<TargetReturn>),
    /// Leading piece `number` of the large return of the target at `index`.
    Piece {
        index: u32,
        number: u8,
        #[serde(with = "serde_bytes")]
        json: Vec<u8>,
    },
    /// The targets that have not returned do not have the function.
    #[serde(rename = "Lacking")]
    Unsupported,
    /// The targets that have not returned never will, for this reason.
    Lost(String),
    /// A run that the minion started itself. The part carries the minion's job id, and the master
    /// assigns a new one.
    #[serde(rename = "Unasked")]
    LocalRun(Box<LocalRunReport>),
}

/// The result of a scheduled or startup job that no master dispatched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LocalRunReport {
    pub call: Call,
    /// The name of the scheduled job.
    pub schedule: Option<String>,
    pub metadata: Option<crate::value::Map>,
    pub retcode: i32,
    #[serde(with = "serde_bytes")]
    pub json: Vec<u8>,
}

/// One target's return. Encoded as a tuple, because a job may have a million.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "ReturnTuple", into = "ReturnTuple")]
pub struct TargetReturn {
    pub index: u32,
    pub retcode: i32,
    /// How many [`ReturnContent::Piece`]s precede `json`.
    pub pieces: u8,
    pub json: Vec<u8>,
}

type ReturnTuple = (u32, i32, u8, serde_bytes::ByteBuf);

impl From<ReturnTuple> for TargetReturn {
    fn from((index, retcode, pieces, json): ReturnTuple) -> Self {
        Self { index, retcode, pieces, json: json.into_vec() }
    }
}

impl From<TargetReturn> for ReturnTuple {
    fn from(TargetReturn { index, retcode, pieces, json }: TargetReturn) -> Self {
        (index, retcode, pieces, json.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_id_is_twenty_digits_of_utc() {
        let jid = Jid(1_700_000_000_000_040);
        assert_eq!(jid.to_string(), "20231114221320000040");
        assert_eq!("20231114221320000040".parse(), Ok(jid));
        assert!("2023111422132000004".parse::<Jid>().is_err());
        assert!("20231314221320000040".parse::<Jid>().is_err());
    }
}
