//! The log's offset in each minion's streams. An offset outlives its events and the minion's key,
//! because a peer may replicate those events at any later time.

use anyhow::Result;
use brine_wire::minion::events::{StreamId, StreamOffset};
use brine_wire::{Epoch, MinionId, codec};
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::row::{StoredPosition, StreamPosition, TOMBSTONES};

const OFFSETS: TableDefinition<&str, &[u8]> = TableDefinition::new("marks");

/// Beyond this, the least recently advanced stream is forgotten. If it resumes, the event ids in
/// the log still prevent duplicates.
const STREAMS_PER_MINION: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Streams {
    /// The latest key epoch under which the minion has sent a batch to this master.
    pub(super) epoch: Epoch,
    /// Most recently advanced first.
    streams: Vec<Stream>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Stream {
    id: StreamId,
    #[serde(rename = "mark")]
    pub(super) offset: StreamOffset,
    /// Events numbered below this are no longer accepted: they were removed from the log, or
    /// skipped. From here to the stream's offset, event ids distinguish a duplicate from a cloned
    /// minion's event.
    #[serde(rename = "closed")]
    pub(super) min_accepted: u64,
    /// The `seq` of the stream's latest removed event, which is the key of its tombstone.
    #[serde(rename = "stub")]
    tombstone: Option<u64>,
}

impl Streams {
    pub(super) fn offset(&self, id: StreamId) -> Option<StreamOffset> {
        self.streams.iter().find(|stream| stream.id == id).map(|stream| stream.offset)
    }

    /// Returns the stream, creating it if needed, and makes it the most recently advanced.
    pub(super) fn touch(&mut self, id: StreamId) -> &mut Stream {
        match self.streams.iter().position(|stream| stream.id == id) {
            Some(index) => self.streams[..=index].rotate_right(1),
            None => self.streams.insert(
                0,
                Stream { id, offset: StreamOffset::ORIGIN, min_accepted: 0, tombstone: None },
            ),
        }
        &mut self.streams[0]
    }
}

impl Stream {
    /// Advances to `offset` if that is ahead. `from` is the number of the first event received on
    /// the way there.
    pub(super) fn advance(&mut self, from: u64, offset: StreamOffset) {
        if from > self.offset.count {
            self.min_accepted = from;
        }
        if offset.count > self.offset.count {
            self.offset = offset;
        }
    }
}

pub(super) struct Offsets<'t> {
    offsets: Table<'t, &'static str, &'static [u8]>,
    tombstones: Table<'t, u64, StoredPosition<'static>>,
}

impl<'t> Offsets<'t> {
    pub(super) fn open(transaction: &'t WriteTransaction) -> Result<Self> {
        Ok(Self {
            offsets: transaction.open_table(OFFSETS)?,
            tombstones: transaction.open_table(TOMBSTONES)?,
        })
    }

    pub(super) fn get(&self, minion: &MinionId) -> Result<Streams> {
        let row = self.offsets.get(minion.as_str())?;
        Ok(row.map(|row| codec::decode(row.value())).transpose()?.unwrap_or_default())
    }

    pub(super) fn put(&mut self, minion: &MinionId, mut streams: Streams) -> Result<()> {
        let evicted = streams.streams.drain(streams.streams.len().min(STREAMS_PER_MINION)..);
        for seq in evicted.filter_map(|stream| stream.tombstone) {
            self.tombstones.remove(seq)?;
        }
        self.offsets.insert(minion.as_str(), codec::encode(&streams).as_slice())?;
        Ok(())
    }

    /// Records that the stream's event at `seq` was removed from the log.
    pub(super) fn record_removal(
        &mut self,
        seq: u64,
        stream_position: StreamPosition,
    ) -> Result<()> {
        let minion = stream_position.minion.parse()?;
        let mut streams = self.get(&minion)?;
        let Some(stream) =
            streams.streams.iter_mut().find(|stream| stream.id == stream_position.stream)
        else {
            return Ok(());
        };
        stream.min_accepted = stream.min_accepted.max(stream_position.offset.count);
        // A job stream's events have different owners, so they can be removed out of order.
        if stream.tombstone > Some(seq) {
            return Ok(());
        }
        if let Some(earlier) = stream.tombstone.replace(seq) {
            self.tombstones.remove(earlier)?;
        }
        self.tombstones.insert(
            seq,
            StreamPosition { lost: stream_position.offset.count, ..stream_position }.store(),
        )?;
        self.put(&minion, streams)
    }
}
