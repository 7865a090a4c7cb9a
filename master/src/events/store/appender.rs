//! One transaction's work on the events: adding at the end, and removing from the start. The
//! indexes of ids and keys hold exactly the events that are in the log.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use brine_wire::codec;
use brine_wire::events::{AgeClock, Bookmark, EventId, EventKey, KEY_LIFETIME, Reading};
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::Retention;
use super::body::Body;
use super::marks::Marks;
use super::row::{EVENTS, Origin, Row};

const IDS: TableDefinition<u128, ()> = TableDefinition::new("ids");
/// The id of the latest event with each key.
const KEYS: TableDefinition<u128, u128> = TableDefinition::new("keys");
const TOTALS: TableDefinition<(), &[u8]> = TableDefinition::new("totals");

/// What an event takes beside its tag and JSON, in its row and in the indexes.
const ROW_BYTES: usize = 160;

/// How much more than it adds one commit may remove. A long trim then holds up no acknowledgement.
const TRIM_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Totals {
    /// The run in which the log was made.
    name: u64,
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
    wall: u64,
}

impl<'t> Appender<'t> {
    pub(super) fn open(transaction: &'t WriteTransaction, now: Reading) -> Result<Self> {
        let mut totals = match transaction.open_table(TOTALS)?.get(())? {
            Some(row) => codec::decode(row.value())?,
            None => Totals { name: now.run, last: 0, bytes: 0, clock: AgeClock::new(now) },
        };
        totals.clock = totals.clock.at(now);
        Ok(Self {
            transaction,
            events: transaction.open_table(EVENTS)?,
            ids: transaction.open_table(IDS)?,
            keys: transaction.open_table(KEYS)?,
            totals,
            added: 0,
            wall: now.wall,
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

    /// Returns the end of the log.
    pub(super) fn finish(self) -> Result<Bookmark> {
        self.transaction.open_table(TOTALS)?.insert((), codec::encode(&self.totals).as_slice())?;
        Ok(Bookmark { log: self.totals.name, seq: self.totals.last })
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
        let json = body.finish(self.wall, id, self.totals.last);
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
