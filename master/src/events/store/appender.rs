//! One transaction's work on the events: adding at the end, and removing from the start. The
//! indexes of ids and keys hold exactly the events that are in the log.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use brine_wire::codec;
use brine_wire::events::{AgeClock, EventId, EventKey, KEY_LIFETIME, Reading};
use redb::{ReadTransaction, ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::Retention;
use super::body::Body;
use super::marks::Marks;
use super::row::{EVENTS, Origin, Row};

const IDS: TableDefinition<u128, ()> = TableDefinition::new("ids");
/// The id of the latest event with each key.
const KEYS: TableDefinition<u128, u128> = TableDefinition::new("keys");
pub(super) const TOTALS: TableDefinition<(), &[u8]> = TableDefinition::new("totals");

/// What an event takes beside its tag and JSON, in its row and in the indexes.
const ROW_BYTES: usize = 160;

/// How much more than it adds one commit may remove. A long trim then holds up no acknowledgement.
const TRIM_BYTES: u64 = 4 << 20;

/// How many runs are remembered. A peer with a bookmark from an older one reads the log again.
const RUNS: usize = 32;

/// One run of the master, and the `seq` that this copy of the log had reached in it.
#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) id: u64,
    pub(super) last: u64,
}

/// The runs that have led to this log, the latest first.
pub(super) fn runs(transaction: &ReadTransaction) -> Result<Vec<Run>> {
    let totals = transaction.open_table(TOTALS)?;
    let Some(row) = totals.get(())? else { return Ok(Vec::new()) };
    Ok(codec::decode::<Totals>(row.value())?.runs)
}

#[derive(Serialize, Deserialize)]
struct Totals {
    runs: Vec<Run>,
    last: u64,
    bytes: u64,
    clock: AgeClock,
}

pub(super) struct Appender<'t> {
    transaction: &'t WriteTransaction,
    events: Table<'t, u64, Row<'static>>,
    ids: Table<'t, u128, ()>,
    keys: Table<'t, u128, u128>,
    totals: Totals,
    added: u64,
    now: Reading,
}

impl<'t> Appender<'t> {
    pub(super) fn open(transaction: &'t WriteTransaction, now: Reading) -> Result<Self> {
        let mut totals = match transaction.open_table(TOTALS)?.get(())? {
            Some(row) => codec::decode(row.value())?,
            None => Totals { runs: Vec::new(), last: 0, bytes: 0, clock: AgeClock::new(now) },
        };
        totals.clock = totals.clock.at(now);
        Ok(Self {
            transaction,
            events: transaction.open_table(EVENTS)?,
            ids: transaction.open_table(IDS)?,
            keys: transaction.open_table(KEYS)?,
            totals,
            added: 0,
            now,
        })
    }

    /// Returns how soon there is more to remove.
    pub(super) fn trim(
        &mut self,
        retention: Retention,
        marks: &mut Marks,
    ) -> Result<Option<Duration>> {
        let (mut allowance, mut closing) = (self.added + TRIM_BYTES, BTreeMap::new());
        let trim_in = loop {
            let Some((seq, row)) = self.events.first()? else { break None };
            let (logged, id, key, tag, json, origin) = row.value();
            let (oldest, bytes) = (seq.value(), cost(tag, json));
            let life = match self.totals.bytes > retention.bytes {
                true => Duration::ZERO,
                false => retention.age.saturating_sub(self.totals.clock.since(logged)),
            };
            if !life.is_zero() || allowance == 0 {
                break Some(life);
            }
            if let Some(Origin { minion, stream, mark, .. }) = origin.map(Origin::load) {
                closing.insert((minion.to_owned(), stream), (oldest, mark));
            }
            drop((seq, row));
            self.events.remove(oldest)?;
            self.ids.remove(id)?;
            if let Some(key) = key
                && self.latest_with(key)? == Some(id)
            {
                self.keys.remove(key)?;
            }
            self.totals.bytes = self.totals.bytes.saturating_sub(bytes);
            allowance = allowance.saturating_sub(bytes);
        };
        for ((minion, stream), (seq, mark)) in closing {
            marks.close(seq, Origin { minion: &minion, stream, mark, lost: 0 })?;
        }
        Ok(trim_in)
    }

    /// Returns the `seq` at which the log ends.
    pub(super) fn finish(mut self) -> Result<u64> {
        let Totals { runs, last, .. } = &mut self.totals;
        runs.retain(|run| run.id != self.now.run);
        runs.insert(0, Run { id: self.now.run, last: *last });
        runs.truncate(RUNS);
        self.transaction.open_table(TOTALS)?.insert((), codec::encode(&self.totals).as_slice())?;
        Ok(self.totals.last)
    }

    /// Does nothing for an event that the log has, by its id or by its key.
    pub(super) fn append(
        &mut self,
        id: EventId,
        key: Option<EventKey>,
        body: &Body,
        origin: Option<Origin>,
    ) -> Result<()> {
        let (number, key) = (u128::from_be_bytes(id.0), key.map(|key| u128::from_be_bytes(key.0)));
        // The times compared are the sender's, so a late delivery does not lengthen a key's life.
        if let Some(key) = key
            && let Some(earlier) = self.latest_with(key)?
            && EventId(earlier.to_be_bytes()).made().abs_diff(id.made()) < KEY_LIFETIME
        {
            return Ok(());
        }
        if self.ids.insert(number, ())?.is_some() {
            return Ok(());
        }
        if let Some(key) = key {
            self.keys.insert(key, number)?;
        }
        self.totals.last += 1;
        let json = body.finish(self.now.wall, id, self.totals.last);
        let (logged, origin) = (self.totals.clock.elapsed(), origin.map(Origin::store));
        let row = (logged, number, key, body.tag.as_str(), json.as_str(), origin);
        self.events.insert(self.totals.last, row)?;
        self.totals.bytes += cost(&body.tag, &json);
        self.added += cost(&body.tag, &json);
        Ok(())
    }

    fn latest_with(&self, key: u128) -> Result<Option<u128>> {
        Ok(self.keys.get(key)?.map(|id| id.value()))
    }
}

fn cost(tag: &str, json: &str) -> u64 {
    (ROW_BYTES + tag.len() + json.len()) as u64
}
