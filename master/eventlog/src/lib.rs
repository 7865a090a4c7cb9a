//! The event log on disk. Events, their ids and the stream offsets change in one transaction.
//!
//! This crate reads no clock, never waits, and keeps no state in memory between commits.

mod appender;
mod body;
mod ingest;
mod offsets;
mod peer_logs;
mod reader;
mod replication;
mod row;
mod trim;
mod usage;

use std::time::Duration;

use anyhow::Result;

use appender::Appender;
pub use body::{MasterEvent, Recipients};
use brine_runtime::database::{Database, Storage};
use brine_runtime::storage::Format;
use brine_wire::minion::events::{ClockReading, EventBatch, EventReply};
use brine_wire::peer::log::LogBatch;
use brine_wire::{Epoch, MemberId, MinionId};
use redb::ReadableTable;

use ingest::Ingest;
use offsets::Offsets;
pub use peer_logs::Overlap;
pub use reader::{LoggedEvent, Span};
use row::EVENTS;

const FORMAT: Format = Format::EVENT_LOG;

/// The size of one read, which may be exceeded by one event.
const READ_BYTES: usize = 256 << 10;

/// Events are removed when the log exceeds either limit.
#[derive(Debug, Clone, Copy)]
pub struct Retention {
    pub bytes: u64,
    pub age: Duration,
}

/// One operation of a commit.
pub enum LogInput {
    Batch {
        minion: MinionId,
        epoch: Epoch,
        batch: EventBatch,
        sync_status: SyncStatus,
    },
    Master(MasterEvent),
    /// A master event whose sender waits for the commit, and learns if it fails.
    Hook(MasterEvent),
    Replicate {
        peer: MemberId,
        batch: LogBatch,
        is_history: bool,
    },
}

/// How far the log has caught up with its peers. This decides how a batch that skips events is
/// handled.
#[derive(Debug, Clone, Copy, Default)]
pub struct SyncStatus {
    /// Some peer's log has not been read since startup. This log may be an old backup, missing
    /// events that their minion believes every member has.
    pub may_be_stale: bool,
    /// Missing events may be about to arrive from a peer.
    pub expects_replication: bool,
}

/// Why a batch was rejected.
#[derive(Debug, thiserror::Error)]
pub enum BatchError {
    #[error("this minion's key was deleted, and its id has been accepted again")]
    Superseded,
    #[error("the master is still fetching this minion's earlier events from its peers")]
    CatchingUp,
}

pub struct Committed {
    /// One reply per batch, in order.
    pub replies: Vec<Result<EventReply, BatchError>>,
    /// The `seq` of the latest event ever logged, or 0.
    pub end: u64,
    /// The time until a commit would remove another event. `None` if the log is empty.
    pub next_trim_in: Option<Duration>,
}

/// What a subscriber reads from the log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LogItem {
    Event {
        seq: u64,
        tag: String,
        json: String,
    },
    /// This many events were removed before the subscriber read them.
    Missed {
        count: u64,
    },
}

pub struct Store {
    database: Database,
    retention: Retention,
    disk_limit: Box<dyn Fn(u64) -> u64 + Send + Sync>,
}

impl Store {
    pub fn open(storage: Storage, retention: Retention) -> Result<Self> {
        let database = Database::open(storage.large(), FORMAT, |transaction, version| {
            if version < 3 {
                appender::index_usage(transaction)?;
            }
            transaction.open_table(replication::CURSORS)?;
            transaction.open_table(row::TOMBSTONES)?;
            transaction.open_table(peer_logs::PEER_LOGS)?;
            transaction.open_table(appender::TOTALS)?;
            Ok(transaction.open_table(EVENTS).map(drop)?)
        })?;
        Ok(Self { database, retention, disk_limit: Box::new(|_| u64::MAX) })
    }

    /// Sets a function that maps the log's current size to the size that the disk allows.
    pub fn with_disk_limit(self, limit: impl Fn(u64) -> u64 + Send + Sync + 'static) -> Self {
        Self { disk_limit: Box::new(limit), ..self }
    }

    /// How many events have been removed from the log.
    pub fn removed_count(&self) -> Result<u64> {
        self.database.read(appender::removed_count)
    }

    /// Applies `inputs` in order, trims the log, and returns once the result is durable. After a
    /// failure, the same inputs can be retried safely.
    pub fn commit(&self, now: ClockReading, inputs: &[LogInput]) -> Result<Committed> {
        self.database.write(|transaction| {
            let (log, offsets) = (Appender::open(transaction, now)?, Offsets::open(transaction)?);
            let (mut ingest, mut replies) = (Ingest { log, offsets }, Vec::new());
            for input in inputs {
                match input {
                    LogInput::Batch { minion, epoch, batch, sync_status } => {
                        replies.push(ingest.minion_batch(minion, *epoch, batch, *sync_status)?);
                    }
                    LogInput::Replicate { peer, batch: log_batch, is_history } => {
                        ingest.peer_entries(&log_batch.entries, *is_history)?;
                        replication::save_cursor(transaction, peer, log_batch.until)?;
                        if let Some(order) = &log_batch.order {
                            peer_logs::record(
                                transaction,
                                &mut ingest.log,
                                peer,
                                (log_batch, order),
                            )?;
                        }
                    }
                    LogInput::Master(event) | LogInput::Hook(event) => {
                        ingest.master_event(event, now.run)?
                    }
                }
            }
            let bytes = self.retention.bytes.min((self.disk_limit)(ingest.log.peak()));
            let retention = Retention { bytes, ..self.retention };
            let next_trim_in = trim::trim(&mut ingest.log, retention, &mut ingest.offsets)?;
            Ok(Committed { replies, end: ingest.log.finish()?, next_trim_in })
        })
    }

    /// The tag and JSON of one event, or `None` if it has been removed.
    pub fn get(&self, seq: u64) -> Result<Option<(String, String)>> {
        self.database.read(|transaction| {
            let events = transaction.open_table(EVENTS)?;
            let row = events.get(seq)?;
            Ok(row.as_ref().map(|row| row.value()).map(|row| (row.3.to_owned(), row.4.to_owned())))
        })
    }

    /// Reads the events after `after`, up to `last` at most, and advances `after`. `last` must be
    /// committed.
    pub fn read(&self, after: &mut u64, last: u64) -> Result<Vec<LogItem>> {
        let (mut items, mut position) = (Vec::new(), *after);
        self.database.read(|transaction| {
            let mut bytes = 0;
            for row in transaction.open_table(EVENTS)?.range(position + 1..=last)? {
                let (seq, row) = row?;
                let (seq, (_, _, _, tag, json, _)) = (seq.value(), row.value());
                if seq > position + 1 {
                    items.push(LogItem::Missed { count: seq - position - 1 });
                }
                items.push(LogItem::Event { seq, tag: tag.to_owned(), json: json.to_owned() });
                position = seq;
                bytes += tag.len() + json.len();
                if bytes >= READ_BYTES {
                    break;
                }
            }
            Ok(())
        })?;
        if items.is_empty() && position < last {
            items.push(LogItem::Missed { count: last - position });
            position = last;
        }
        *after = position;
        Ok(items)
    }
}
