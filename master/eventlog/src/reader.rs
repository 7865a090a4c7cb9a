//! Reads the log for a client's stream: each event with its authenticated sender, and with a cursor
//! that no other history of the log accepts.

use anyhow::Result;
use brine_wire::peer::log::{JOB_STREAM, LogCursor};
use redb::{ReadTransaction, ReadableTable};

use super::appender::runs;
use super::replication::cursor_at;
use super::row::{EVENTS, StreamPosition};
use super::{READ_BYTES, Store};

pub struct LoggedEvent {
    pub(super) id: u128,
    pub cursor: LogCursor,
    /// The minion in whose stream it arrived. `None` for a master's event.
    pub sender: Option<String>,
    pub tag: String,
    pub json: String,
}

/// The events of a range of `seq`s. Those that are absent have been removed.
pub struct Span {
    pub events: Vec<LoggedEvent>,
    pub until: LogCursor,
}

/// Whether this log, up to the cursor, is the one that issued it.
pub(super) fn continues(transaction: &ReadTransaction, cursor: LogCursor) -> Result<bool> {
    let is_reached = runs(transaction)?.iter().any(|run| run.has(cursor));
    // A VM that is rolled back with its memory keeps its run id.
    let logged_here = cursor_at(transaction, cursor.seq)?.logged;
    Ok(is_reached && logged_here.zip(cursor.logged).is_none_or(|(here, then)| here == then))
}

impl Store {
    /// `seq` must be committed.
    pub fn cursor(&self, seq: u64) -> Result<LogCursor> {
        self.database.read(|transaction| cursor_at(transaction, seq))
    }

    /// Reads the events after `after`, up to `last` at most. `last` must be committed.
    pub fn read_span(&self, after: u64, last: u64) -> Result<Span> {
        self.database.read(|transaction| {
            let mut span = Span { events: Vec::new(), until: cursor_at(transaction, last)? };
            let mut bytes = 0;
            for row in transaction.open_table(EVENTS)?.range(after + 1..=last)? {
                let (seq, row) = row?;
                let (logged, id, _, tag, json, position) = row.value();
                let cursor = LogCursor { seq: seq.value(), logged: Some(logged), ..span.until };
                let position = position.map(StreamPosition::load);
                let sender =
                    position.filter(|it| it.stream != JOB_STREAM).map(|it| it.minion.into());
                span.events.push(LoggedEvent {
                    id,
                    cursor,
                    sender,
                    tag: tag.into(),
                    json: json.into(),
                });
                bytes += tag.len() + json.len();
                if bytes >= READ_BYTES {
                    span.until = cursor;
                    break;
                }
            }
            Ok(span)
        })
    }
}
