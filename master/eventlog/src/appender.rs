//! Appends and removes events within one transaction. The id, key and usage indexes cover exactly
//! the events that are in the log.

use std::time::Duration;

use anyhow::{Context, Result};
use brine_wire::codec;
use brine_wire::minion::events::{AgeClock, ClockReading, EventId, EventKey, KEY_LIFETIME};
use brine_wire::peer::log::LogCursor;
use redb::{
    ReadTransaction, ReadableTable, ReadableTableMetadata, Table, TableDefinition, WriteTransaction,
};
use serde::{Deserialize, Serialize};

use super::body::Body;
use super::row::{EVENTS, Row, StreamPosition};
use super::usage::{Usage, owner};

const IDS: TableDefinition<u128, ()> = TableDefinition::new("ids");
/// The id of the latest event with each key.
const KEYS: TableDefinition<u128, u128> = TableDefinition::new("keys");
/// For an event's id and a peer's log, the `seq` that the event has there.
pub(super) const PEER_SEQS: TableDefinition<(u128, u64), u64> = TableDefinition::new("peer_seqs");
pub(super) const TOTALS: TableDefinition<(), &[u8]> = TableDefinition::new("totals");

/// The space an event takes in its row and the indexes, excluding its tag and JSON.
const ROW_OVERHEAD: usize = 160;

/// How far the log may shrink below its recorded peak before the peak is lowered.
const PEAK_MARGIN: u64 = 2 << 20;

/// How many runs are remembered. A peer whose cursor is from an older run rereads the log.
pub(super) const MAX_RUNS: usize = 32;

/// One run of the master process, and the last `seq` that this copy of the log reached during it.
#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) id: u64,
    pub(super) last: u64,
}

impl Run {
    pub(super) fn has(&self, cursor: LogCursor) -> bool {
        self.id == cursor.run && cursor.seq <= self.last
    }
}

/// The runs that wrote this log, newest first.
pub(super) fn runs(transaction: &ReadTransaction) -> Result<Vec<Run>> {
    let totals = transaction.open_table(TOTALS)?;
    let Some(row) = totals.get(())? else { return Ok(Vec::new()) };
    Ok(codec::decode::<Totals>(row.value())?.runs)
}

/// How many events have been removed from the log.
pub(super) fn removed_count(transaction: &ReadTransaction) -> Result<u64> {
    let logged = runs(transaction)?.first().map_or(0, |run| run.last);
    Ok(logged.saturating_sub(transaction.open_table(EVENTS)?.len()?))
}

/// Builds the usage index, which format version 2 did not have.
pub(super) fn index_usage(transaction: &WriteTransaction) -> Result<()> {
    let (events, mut usage) = (transaction.open_table(EVENTS)?, Usage::open(transaction)?);
    for row in events.iter()? {
        let (seq, row) = row?;
        let (_, _, _, tag, json, stream_position) = row.value();
        let sender =
            stream_position.map(|stream_position| StreamPosition::load(stream_position).minion);
        usage.add(&owner(tag, json, sender), seq.value(), row_bytes(tag, json))?;
    }
    usage.save()
}

#[derive(Serialize, Deserialize)]
struct Totals {
    runs: Vec<Run>,
    last: u64,
    bytes: u64,
    #[serde(default)]
    peak: u64,
    clock: AgeClock,
}

pub(super) struct Appender<'t> {
    transaction: &'t WriteTransaction,
    events: Table<'t, u64, Row<'static>>,
    ids: Table<'t, u128, ()>,
    keys: Table<'t, u128, u128>,
    peer_seqs: Table<'t, (u128, u64), u64>,
    pub(super) usage: Usage<'t>,
    totals: Totals,
    added: u64,
    now: ClockReading,
}

impl<'t> Appender<'t> {
    pub(super) fn open(transaction: &'t WriteTransaction, now: ClockReading) -> Result<Self> {
        let mut totals = match transaction.open_table(TOTALS)?.get(())? {
            Some(row) => codec::decode(row.value())?,
            None => {
                Totals { runs: Vec::new(), last: 0, bytes: 0, peak: 0, clock: AgeClock::new(now) }
            }
        };
        totals.clock = totals.clock.advanced_to(now);
        Ok(Self {
            transaction,
            events: transaction.open_table(EVENTS)?,
            ids: transaction.open_table(IDS)?,
            keys: transaction.open_table(KEYS)?,
            peer_seqs: transaction.open_table(PEER_SEQS)?,
            usage: Usage::open(transaction)?,
            totals,
            added: 0,
            now,
        })
    }

    pub(super) fn last(&self) -> u64 {
        self.totals.last
    }

    /// Whether the cursor is one of this log's.
    pub(super) fn has_reached(&self, cursor: LogCursor) -> bool {
        self.totals.runs.iter().any(|run| run.has(cursor))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.totals.bytes
    }

    /// The log's recent peak size between commits. The disk limit is based on this: a full log is
    /// often slightly below its limit, so a limit based on its current size would fall with every
    /// trim.
    pub(super) fn peak(&self) -> u64 {
        self.totals.peak.max(self.totals.bytes.saturating_sub(self.added))
    }

    /// The bytes that this transaction has added.
    pub(super) fn added(&self) -> u64 {
        self.added
    }

    /// The `seq` and age of the oldest event.
    pub(super) fn oldest(&self) -> Result<Option<(u64, Duration)>> {
        let first = self.events.first()?;
        Ok(first.map(|(seq, row)| (seq.value(), self.totals.clock.since(row.value().0))))
    }

    pub(super) fn age_of(&self, seq: u64) -> Result<Duration> {
        let row = self.events.get(seq)?.context("the usage index refers to a missing event")?;
        Ok(self.totals.clock.since(row.value().0))
    }

    /// Removes an event, which must be its owner's oldest, and returns its size.
    pub(super) fn remove(
        &mut self,
        seq: u64,
        on_removed: impl FnOnce(StreamPosition),
    ) -> Result<u64> {
        let row = self.events.remove(seq)?.context("the event to remove is not in the log")?;
        let (_, id, key, tag, json, stream_position) = row.value();
        let (bytes, stream_position) =
            (row_bytes(tag, json), stream_position.map(StreamPosition::load));
        self.usage.remove_first(&owner(tag, json, stream_position.map(|it| it.minion)), bytes)?;
        if let Some(stream_position) = stream_position {
            on_removed(stream_position);
        }
        drop(row);
        self.ids.remove(id)?;
        self.peer_seqs.retain_in((id, 0)..=(id, u64::MAX), |_, _| false)?;
        if let Some(key) = key
            && self.latest_id_with_key(key)? == Some(id)
        {
            self.keys.remove(key)?;
        }
        self.totals.bytes = self.totals.bytes.saturating_sub(bytes);
        Ok(bytes)
    }

    /// Saves the totals and returns the last `seq`.
    pub(super) fn finish(mut self) -> Result<u64> {
        self.usage.save()?;
        let Totals { runs, last, bytes, peak, .. } = &mut self.totals;
        *peak = (*peak).clamp(*bytes, *bytes + PEAK_MARGIN);
        runs.retain(|run| run.id != self.now.run);
        runs.insert(0, Run { id: self.now.run, last: *last });
        runs.truncate(MAX_RUNS);
        self.transaction.open_table(TOTALS)?.insert((), codec::encode(&self.totals).as_slice())?;
        Ok(self.totals.last)
    }

    /// Appends an event. Returns false, and does nothing, if it is a duplicate by id or by key.
    pub(super) fn append(
        &mut self,
        id: EventId,
        key: Option<EventKey>,
        body: &Body,
        stream_position: Option<StreamPosition>,
    ) -> Result<bool> {
        if self.duplicate_by_key(id, key)?.is_some() {
            return Ok(false);
        }
        let (number, key) = (u128::from_be_bytes(id.0), key.map(|key| u128::from_be_bytes(key.0)));
        if self.ids.insert(number, ())?.is_some() {
            return Ok(false);
        }
        if let Some(key) = key {
            self.keys.insert(key, number)?;
        }
        self.totals.last += 1;
        let json = body.to_json(self.now.wall, id, self.totals.last);
        let (bytes, sender) = (
            row_bytes(&body.tag, &json),
            stream_position.map(|stream_position| stream_position.minion),
        );
        self.usage.add(&owner(&body.tag, &json, sender), self.totals.last, bytes)?;
        let (logged, stream_position) =
            (self.totals.clock.elapsed(), stream_position.map(StreamPosition::store));
        let row = (logged, number, key, body.tag.as_str(), json.as_str(), stream_position);
        self.events.insert(self.totals.last, row)?;
        self.totals.bytes += bytes;
        self.added += bytes;
        Ok(true)
    }

    /// Records the first `seq` that a peer's log has for an event, or for the one with its key that
    /// this log has instead.
    pub(super) fn set_peer_seq(
        &mut self,
        id: EventId,
        key: Option<EventKey>,
        (peer_log, seq): (u64, u64),
    ) -> Result<()> {
        let number = u128::from_be_bytes(id.0);
        let logged = if self.ids.get(number)?.is_some() {
            Some(number)
        } else {
            self.duplicate_by_key(id, key)?
        };
        if let Some(logged) = logged
            && self.peer_seqs.get((logged, peer_log))?.is_none()
        {
            self.peer_seqs.insert((logged, peer_log), seq)?;
        }
        Ok(())
    }

    /// The id of the logged event that this one repeats.
    fn duplicate_by_key(&self, id: EventId, key: Option<EventKey>) -> Result<Option<u128>> {
        let Some(key) = key else { return Ok(None) };
        // Compare the sender's timestamps, so that late delivery does not extend a key's lifetime.
        let is_recent = |earlier: &u128| {
            EventId(earlier.to_be_bytes()).created_at().abs_diff(id.created_at()) < KEY_LIFETIME
        };
        Ok(self.latest_id_with_key(u128::from_be_bytes(key.0))?.filter(is_recent))
    }

    fn latest_id_with_key(&self, key: u128) -> Result<Option<u128>> {
        Ok(self.keys.get(key)?.map(|id| id.value()))
    }
}

fn row_bytes(tag: &str, json: &str) -> u64 {
    (ROW_OVERHEAD + tag.len() + json.len()) as u64
}
