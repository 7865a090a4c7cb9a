//! Reads batches of the log for peers, and stores this master's cursors into their logs.

use anyhow::Result;
use brine_wire::MemberId;
use brine_wire::minion::events::EventKey;
use brine_wire::peer::log::{LogBatch, LogCursor, LogOrder, StreamEntry, StreamItem};
use redb::{
    ReadTransaction, ReadableTable, ReadableTableMetadata, TableDefinition, WriteTransaction,
};

use super::appender::runs;
use super::row::{EVENTS, Row, StreamPosition, TOMBSTONES};
use super::{Store, body};

/// Keyed by the peer's member id.
pub(super) const CURSORS: TableDefinition<&str, (u64, u64, Option<u64>)> =
    TableDefinition::new("bookmarks");

/// The size of one batch, which may be exceeded by one event.
const BATCH_BYTES: usize = 1 << 20;

/// An upper bound on an entry's encoded size, excluding its text.
const ENTRY_OVERHEAD: usize = 170;

impl Store {
    /// The `seq` that a peer's cursor refers to, or 0 if the cursor is from a different history of
    /// this log.
    pub fn resolve_cursor(&self, cursor: Option<LogCursor>) -> Result<u64> {
        let Some(cursor @ LogCursor { seq, logged, .. }) = cursor else { return Ok(0) };
        self.database.read(|transaction| {
            let is_reached = runs(transaction)?.iter().any(|run| run.has(cursor));
            // A VM that is rolled back with its memory keeps its run id, so compare the event's
            // time too.
            let logged_here = cursor_at(transaction, seq)?.logged;
            Ok(if is_reached && (logged_here.is_none() || logged_here == logged) { seq } else { 0 })
        })
    }

    /// Reads the entries after `after`, up to `last` at most. `last` must be committed.
    pub fn read_batch(&self, after: u64, last: u64) -> Result<LogBatch> {
        let span = after + 1..=last;
        self.database.read(|transaction| {
            let (events, tombstones) =
                (transaction.open_table(EVENTS)?, transaction.open_table(TOMBSTONES)?);
            let until = cursor_at(transaction, last)?;
            let mut batch = LogBatch { entries: Vec::new(), until, last, order: None };
            let mut seqs = Vec::new();
            let mut bytes = 0;
            let mut is_full = |text: usize| {
                bytes += ENTRY_OVERHEAD + text;
                bytes >= BATCH_BYTES
            };
            let (mut tombstones, mut events) =
                (tombstones.range(span.clone())?, events.range(span)?);
            let (mut tombstone, mut event) =
                (tombstones.next().transpose()?, events.next().transpose()?);
            loop {
                let next_event = event.as_ref().map_or(u64::MAX, |(seq, _)| seq.value());
                let (seq, text) = match (&tombstone, &event) {
                    (Some((seq, stream_position)), _) if seq.value() < next_event => {
                        let stream_position = StreamPosition::load(stream_position.value());
                        batch.entries.push(entry(
                            stream_position,
                            StreamItem::Gap { count: stream_position.lost },
                        )?);
                        (seq.value(), stream_position.minion.len())
                    }
                    (_, Some((seq, row))) => {
                        let row = row.value();
                        batch.entries.extend(entry_of(row)?);
                        (seq.value(), row.3.len() + row.4.len())
                    }
                    _ => break,
                };
                // A local event has no entry.
                seqs.resize(batch.entries.len(), seq);
                if is_full(text) {
                    batch.until = cursor_at(transaction, seq)?;
                    break;
                }
                match seq == next_event {
                    true => event = events.next().transpose()?,
                    false => tombstone = tombstones.next().transpose()?,
                }
            }
            let mut copied = Vec::new();
            for row in transaction.open_table(CURSORS)?.iter()? {
                let (run, seq, logged) = row?.1.value();
                copied.push(LogCursor { run, seq, logged });
            }
            let end = runs(transaction)?.first().map_or(0, |run| run.last);
            Ok(LogBatch { order: Some(LogOrder { after, seqs, end, copied }), ..batch })
        })
    }

    /// How far this master has replicated a peer's log.
    pub fn peer_cursor(&self, peer: &MemberId) -> Result<Option<LogCursor>> {
        self.database.read(|transaction| {
            let cursors = transaction.open_table(CURSORS)?;
            let row = cursors.get(peer.as_str())?;
            Ok(row.map(|row| row.value()).map(|(run, seq, logged)| LogCursor { run, seq, logged }))
        })
    }

    /// Whether this master has ever replicated from a peer.
    pub fn has_peer_cursors(&self) -> Result<bool> {
        self.database.read(|transaction| Ok(!transaction.open_table(CURSORS)?.is_empty()?))
    }
}

pub(super) fn cursor_at(transaction: &ReadTransaction, seq: u64) -> Result<LogCursor> {
    let run = runs(transaction)?.first().map_or(0, |run| run.id);
    let logged = transaction.open_table(EVENTS)?.get(seq)?.map(|row| row.value().0);
    Ok(LogCursor { run, seq, logged })
}

pub(super) fn save_cursor(
    transaction: &WriteTransaction,
    peer: &MemberId,
    LogCursor { run, seq, logged }: LogCursor,
) -> Result<()> {
    transaction.open_table(CURSORS)?.insert(peer.as_str(), (run, seq, logged))?;
    Ok(())
}

/// Converts a row to a replication entry. `None` for a local event, which is not replicated.
fn entry_of((_, _, key, tag, json, stream_position): Row) -> Result<Option<StreamEntry>> {
    let Some(stream_position) = stream_position.map(StreamPosition::load) else { return Ok(None) };
    let item = match stream_position.lost {
        0 => StreamItem::Event {
            tag: tag.to_owned(),
            fields: body::fields(json).to_owned(),
            key: key.map(|key| EventKey(key.to_be_bytes())),
        },
        count => StreamItem::Gap { count },
    };
    entry(stream_position, item).map(Some)
}

fn entry(
    StreamPosition { minion, stream, offset, .. }: StreamPosition,
    item: StreamItem,
) -> Result<StreamEntry> {
    Ok(StreamEntry { minion: minion.parse()?, stream, offset, item })
}
