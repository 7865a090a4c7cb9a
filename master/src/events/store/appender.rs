//! One transaction's work on the events: adding at the end, and removing from the start. The
//! indexes of ids and keys hold exactly the events that are in the log.

use std::time::Duration;

use anyhow::Result;
use brine_wire::events::{
    AgeClock, EventBatch, EventId, EventKey, KEY_LIFETIME, News, Reading, tag_part,
};
use brine_wire::{MinionId, codec};
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::body::{Body, OwnEvent};
use super::{EVENTS, Retention, Row};

const IDS: TableDefinition<u128, ()> = TableDefinition::new("ids");
/// The id of the latest event with each key.
const KEYS: TableDefinition<u128, u128> = TableDefinition::new("keys");
const TOTALS: TableDefinition<(), &[u8]> = TableDefinition::new("totals");

/// What an event takes beside its tag and JSON, in its row and in the indexes.
const ROW_BYTES: usize = 96;

/// How much more than it adds one commit may remove. A long trim then holds up no acknowledgement.
const TRIM_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Totals {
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
            None => Totals { last: 0, bytes: 0, clock: AgeClock::new(now) },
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

    pub(super) fn append_own(&mut self, event: &OwnEvent) -> Result<()> {
        self.append(event.id, None, &event.body)
    }

    /// An event that breaks a rule is replaced by a report, so that its stream goes on.
    pub(super) fn append_news(
        &mut self,
        minion: &MinionId,
        batch: &EventBatch,
        news: News,
    ) -> Result<()> {
        let report =
            |kind, data| Body::own(format!("brine/outbox/{}/{kind}", tag_part(minion)), data);
        if news.lost > 0 {
            // The same gap has the same id on every master.
            let mut id = batch.start.last;
            id.0[15] ^= 1;
            let body = report("gap", json!({"id": minion, "count": news.lost}));
            self.append(id.of(minion), None, &body)?;
        }
        for event in news.events {
            let Some(content) = &event.content else { continue };
            let (key, body) = match Body::of_minion(minion, content) {
                Ok(body) => (content.key.map(|key| key.of(minion)), body),
                Err(why) => {
                    (None, report("refused", json!({"id": minion, "reason": why.to_string()})))
                }
            };
            self.append(event.id.of(minion), key, &body)?;
        }
        Ok(())
    }

    /// Returns how soon there is more to remove.
    pub(super) fn trim(&mut self, retention: Retention) -> Result<Option<Duration>> {
        let mut allowance = self.added + TRIM_BYTES;
        loop {
            let Some((seq, row)) = self.events.first()? else { return Ok(None) };
            let (logged, id, key, tag, json) = row.value();
            let (oldest, bytes) = (seq.value(), cost(tag, json));
            drop((seq, row));
            let life = match self.totals.bytes > retention.bytes {
                true => Duration::ZERO,
                false => retention.age.saturating_sub(self.totals.clock.since(logged)),
            };
            if !life.is_zero() || allowance == 0 {
                return Ok(Some(life));
            }
            self.events.remove(oldest)?;
            self.ids.remove(id)?;
            if let Some(key) = key
                && self.latest_with(key)? == Some(id)
            {
                self.keys.remove(key)?;
            }
            self.totals.bytes = self.totals.bytes.saturating_sub(bytes);
            allowance = allowance.saturating_sub(bytes);
        }
    }

    /// Returns the latest `seq`.
    pub(super) fn finish(self) -> Result<u64> {
        self.transaction.open_table(TOTALS)?.insert((), codec::encode(&self.totals).as_slice())?;
        Ok(self.totals.last)
    }

    /// Does nothing for an event that the log has, by its id or by its key.
    fn append(&mut self, id: EventId, key: Option<EventKey>, body: &Body) -> Result<()> {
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
        let row = (self.totals.clock.elapsed(), number, key, body.tag.as_str(), json.as_str());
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
