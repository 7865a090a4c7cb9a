//! The log on disk. Events, their ids and the streams' marks change in one transaction.
//!
//! Nothing here reads a clock, waits, or keeps anything in memory between two commits.

mod appender;
mod body;
mod marks;

use std::time::Duration;

use anyhow::Result;
use appender::Appender;
pub(crate) use body::OwnEvent;
use brine_common::stored::Format;
use brine_wire::events::{EventBatch, EventReply, Reading};
use brine_wire::{Epoch, MinionId};
use redb::{ReadableTable, TableDefinition};

use crate::database::{Database, Medium};

const FORMAT: Format = Format { name: "event-log", version: 1 };

/// By `seq`.
const EVENTS: TableDefinition<u64, Row> = TableDefinition::new("events");

/// When it was logged by the log's own clock, its id, its key, its tag and its JSON.
type Row<'a> = (u64, u128, Option<u128>, &'a str, &'a str);

/// How much one read returns, give or take an event.
const READ_BYTES: usize = 256 << 10;

/// The oldest events leave the log when it passes either bound.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Retention {
    pub(crate) bytes: u64,
    pub(crate) age: Duration,
}

/// One thing for the log to do.
pub(crate) enum Input {
    Batch { minion: MinionId, epoch: Epoch, batch: EventBatch },
    Own(OwnEvent),
    Forget { minion: MinionId, epoch: Epoch },
}

/// A batch came under a key that has since been replaced.
#[derive(Debug, thiserror::Error)]
#[error("this minion's key was deleted, and its id has been accepted again")]
pub(crate) struct Superseded;

pub(crate) struct Committed {
    /// One for each batch, in order.
    pub(crate) replies: Vec<Result<EventReply, Superseded>>,
    /// The `seq` of the latest event ever logged, or 0.
    pub(crate) last: u64,
    /// How soon another commit would remove an event. `None` for an empty log.
    pub(crate) trim_in: Option<Duration>,
}

/// What a subscriber is given.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Item {
    Event {
        seq: u64,
        tag: String,
        json: String,
    },
    /// This many events left the log before the subscriber had read them.
    Missed {
        count: u64,
    },
}

pub(crate) struct Store {
    database: Database,
    retention: Retention,
}

impl Store {
    pub(crate) fn open(medium: Medium, retention: Retention) -> Result<Self> {
        let database = Database::open(medium.large(), FORMAT, |transaction| {
            Ok(transaction.open_table(EVENTS).map(drop)?)
        })?;
        Ok(Self { database, retention })
    }

    /// Does all of `inputs` in order, trims the log, and returns once that is on disk. After a
    /// failure the same inputs can be given again.
    pub(crate) fn commit(&self, now: Reading, inputs: &[Input]) -> Result<Committed> {
        self.database.write(|transaction| {
            let mut log = Appender::open(transaction, now)?;
            let mut marks = marks::Marks::open(transaction)?;
            let mut replies = Vec::new();
            for input in inputs {
                match input {
                    Input::Batch { minion, epoch, batch } => {
                        let log = |news| log.append_news(minion, batch, news);
                        replies.push(marks.advance(minion, *epoch, batch, log)?);
                    }
                    Input::Own(event) => log.append_own(event)?,
                    Input::Forget { minion, epoch } => marks.forget(minion, *epoch)?,
                }
            }
            let trim_in = log.trim(self.retention)?;
            Ok(Committed { replies, last: log.finish()?, trim_in })
        })
    }

    /// Reads on from `after`, which it advances, to `last` at most. `last` must have been committed.
    pub(crate) fn read(&self, after: &mut u64, last: u64) -> Result<Vec<Item>> {
        let (mut items, mut place) = (Vec::new(), *after);
        self.database.read(|transaction| {
            let mut bytes = 0;
            for row in transaction.open_table(EVENTS)?.range(place + 1..=last)? {
                let (seq, row) = row?;
                let (seq, (_, _, _, tag, json)) = (seq.value(), row.value());
                if seq > place + 1 {
                    items.push(Item::Missed { count: seq - place - 1 });
                }
                items.push(Item::Event { seq, tag: tag.to_owned(), json: json.to_owned() });
                place = seq;
                bytes += tag.len() + json.len();
                if bytes >= READ_BYTES {
                    break;
                }
            }
            Ok(())
        })?;
        if items.is_empty() && place < last {
            items.push(Item::Missed { count: last - place });
            place = last;
        }
        *after = place;
        Ok(items)
    }
}
