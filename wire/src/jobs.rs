//! Jobs: how work reaches a minion, and how its returns come back.
//!
//! The master never pushes a job. It [`Nudge`]s the minion, which [`Claim`]s what is on offer, and
//! the master has the claim on disk before it answers. So a part that was not claimed has certainly
//! not run, and one that was is never given out again unless the same process says it never came.
//!
//! Each message names the *asker*, the master whose job it is. Any member of its cluster passes it on.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::reactions::Once;
use crate::{Call, ChunkHash, ResourceType, StoreId};

/// The largest return, as JSON.
pub const RETURN_BYTES: usize = 64 << 20;

/// A larger return travels in pieces of this size.
pub const PIECE_BYTES: usize = 1 << 20;

/// The return of a target on which `saltutil.kill_job` has stopped the job.
pub const KILLED: &str = "ERROR: the job was killed";

const JID_FORMAT: &str = "%Y%m%d%H%M%S%6f";

/// A job's id: its start in microseconds since 1970, shown as Salt's twenty digits in UTC. One
/// master, or one cluster, never uses one twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Jid(pub u64);

impl Jid {
    /// Writes the job's start in a `strftime` format.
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

/// One part of one job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartId(pub Jid, pub u32);

/// There is something to claim.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Nudge {
    pub asker: StoreId,
}

/// Asks for the parts that are on offer. A minion has one claim under way at a time for an asker.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claim {
    pub asker: StoreId,
    /// Counts this service's claims, so that one which was held up on the way is known to be stale.
    pub number: u64,
    /// The asker's parts that the minion is running, or has returns queued for. Any other that it
    /// claimed will never be answered.
    pub holding: Vec<PartId>,
}

/// What a claim gives.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Order {
    pub jid: Jid,
    pub call: Call,
    pub about: About,
    /// The parts must not be started later than this after the claim was sent, by the minion's own
    /// clock. A minion that was frozen in between thus never runs a job that has been given up.
    pub valid_ms: u64,
    pub parts: Vec<Part>,
}

/// How a job was asked for, under Salt's names.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct About {
    pub tgt: String,
    pub tgt_type: String,
    pub user: String,
    /// Present if the job is a reaction, which other masters may ask for too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub once: Option<Once>,
}

/// Some of a job's targets: the minion itself, or resources of one type.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub number: u32,
    pub rtype: ResourceType,
    /// The chunk that held the resources when the job began, which saves looking for them.
    pub chunk: Option<ChunkHash>,
    /// The targets' ids, each followed by a newline. A target's index is its place here.
    pub ids: String,
}

/// Returns, in the order in which the minion queued them. Sending one again is harmless.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Returns {
    pub asker: StoreId,
    pub parcels: Vec<Parcel>,
    /// The asker lacks earlier ones, which were [`Kept::Copied`], so these must not reach it yet.
    pub only_copy: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kept {
    /// The minion need not keep them.
    Stored,
    /// The asker is out of reach. Its cluster has a copy to read, and it is still owed them.
    Copied,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Parcel {
    pub part: PartId,
    pub content: Content,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Answers(Vec<Answer>),
    /// The `number`th leading piece of the return of the target at `index`.
    Piece {
        index: u32,
        number: u8,
        #[serde(with = "serde_bytes")]
        json: Vec<u8>,
    },
    /// The targets that have no answer do not have the function.
    Lacking,
    /// The targets that have no answer yet will get none, for this reason.
    Lost(String),
    /// A whole run. The part has the minion's own id for it, and the master gives it another.
    Unasked(Box<UnaskedRun>),
}

/// What a minion has run by its schedule, or as it started.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UnaskedRun {
    pub call: Call,
    /// The name of the scheduled job.
    pub schedule: Option<String>,
    pub metadata: Option<crate::value::Map>,
    pub retcode: i32,
    #[serde(with = "serde_bytes")]
    pub json: Vec<u8>,
}

/// One target's return. It is a tuple because a million travel at a time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "AnswerTuple", into = "AnswerTuple")]
pub struct Answer {
    pub index: u32,
    pub retcode: i32,
    /// How many [`Content::Piece`]s come before `json`.
    pub pieces: u8,
    pub json: Vec<u8>,
}

type AnswerTuple = (u32, i32, u8, serde_bytes::ByteBuf);

impl From<AnswerTuple> for Answer {
    fn from((index, retcode, pieces, json): AnswerTuple) -> Self {
        Self { index, retcode, pieces, json: json.into_vec() }
    }
}

impl From<Answer> for AnswerTuple {
    fn from(Answer { index, retcode, pieces, json }: Answer) -> Self {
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
