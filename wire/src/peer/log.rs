//! Messages that replicate minion and job events between the members of a cluster.
//!
//! Each member reads every peer's log from the start, including the events that the peer
//! replicated. So it sees each stream's events in order in any log, and an event can bypass a link
//! that is down.

use serde::{Deserialize, Serialize};

use crate::MinionId;
use crate::minion::events::{EventKey, StreamId, StreamOffset};

/// The stream id for a master's job events. They are replicated like a minion's events, so they
/// also pass through a peer that knows only minion events.
pub const JOB_STREAM: StreamId = StreamId([0; 16]);

/// The pseudo minion id of a [`JOB_STREAM`]. It differs for each run of a master, so a restored
/// master never reuses an event's number.
pub fn job_sender(run: u64) -> MinionId {
    format!("master-jobs-{run:016x}").parse().expect("it is a valid name")
}

/// A reader's position in a peer's log. If that log's history has changed (it was wiped, or
/// restored from a backup), reading restarts from the beginning.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogCursor {
    /// The run of the master that issued the cursor.
    pub run: u64,
    pub seq: u64,
    /// When the event at `seq` was logged, by the log's own clock. `None` if the log no longer had
    /// it.
    pub logged: Option<u64>,
}

/// Asks for the next batch of the peer's log, and acknowledges that the caller has everything
/// before it on disk.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ReadLog {
    pub after: Option<LogCursor>,
    /// Long-poll at the end of the log.
    pub follow: bool,
}

/// Asks the leader to log a webhook's event, unless it has one with this key. It replies once the
/// event is on the disk of every member that it can reach.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogHook {
    pub tag: String,
    /// The event's data, [encoded](crate::value::text::encode).
    pub data: String,
    pub key: EventKey,
}

/// A range of a log, without the events that are local to that master.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogBatch {
    pub entries: Vec<StreamEntry>,
    pub until: LogCursor,
    /// The last `seq` in the log.
    pub last: u64,
    /// Release 0.1.0 does not send it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<LogOrder>,
}

/// What a reader needs to continue a client's stream from a place in this log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogOrder {
    /// The `seq` that the batch follows.
    pub after: u64,
    /// The `seq` of each of its entries.
    pub seqs: Vec<u64>,
    /// The log up to this `seq` has each other member's log up to its cursor in `copied`.
    pub end: u64,
    pub copied: Vec<LogCursor>,
}

/// One item of a minion's stream, with the stream's offset after it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StreamEntry {
    pub minion: MinionId,
    pub stream: StreamId,
    #[serde(rename = "mark")]
    pub offset: StreamOffset,
    #[serde(rename = "step")]
    pub item: StreamItem,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum StreamItem {
    /// A logged event. `fields` holds the members of its JSON body, without those that each log
    /// adds.
    Event { tag: String, fields: String, key: Option<EventKey> },
    /// The log is missing `count` of the events before the entry's offset.
    Gap { count: u64 },
}
