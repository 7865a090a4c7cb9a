//! The on-disk format of an event.

use brine_wire::minion::events::{EventId, StreamId, StreamOffset};
use redb::TableDefinition;

/// Keyed by `seq`.
pub(super) const EVENTS: TableDefinition<u64, Row> = TableDefinition::new("events");

/// For each stream, a gap stored at the `seq` of its latest removed event. It tells a lagging peer
/// which events it can no longer get.
pub(super) const TOMBSTONES: TableDefinition<u64, StoredPosition> = TableDefinition::new("stubs");

/// An event's time by the log's clock, id, key, tag, JSON, and stream position (`None` for a local
/// event).
pub(super) type Row<'a> = (u64, u128, Option<u128>, &'a str, &'a str, Option<StoredPosition<'a>>);

pub(super) type StoredPosition<'a> = (&'a str, [u8; 16], u64, [u8; 16], u64);

/// A row's position in a minion's stream, or in a master's job stream.
#[derive(Clone, Copy)]
pub(super) struct StreamPosition<'a> {
    pub(super) minion: &'a str,
    pub(super) stream: StreamId,
    /// The stream's offset after this row.
    pub(super) offset: StreamOffset,
    /// The number of lost events if the row reports a gap, or 0 for an event.
    pub(super) lost: u64,
}

impl<'a> StreamPosition<'a> {
    pub(super) fn load((minion, stream, count, last, lost): StoredPosition<'a>) -> Self {
        Self {
            minion,
            stream: StreamId(stream),
            offset: StreamOffset { count, last: EventId(last) },
            lost,
        }
    }

    pub(super) fn store(self) -> StoredPosition<'a> {
        (self.minion, self.stream.0, self.offset.count, self.offset.last.0, self.lost)
    }
}
