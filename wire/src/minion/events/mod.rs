//! Messages that deliver events from a minion's outbox to a master's log.
//!
//! A master stores one [`StreamOffset`] per stream. It accepts a batch only if the batch continues
//! from that offset, and always replies with the offset, so a repeated, late or early batch changes
//! nothing. The minion checks the offset against its own history.

mod age;
mod content;

use std::time::Duration;

pub use age::{AgeClock, ClockReading};
pub use content::{ContentError, EventContent, TAG_BYTES, check_tag, escape_tag_part, json_text};

use serde::{Deserialize, Serialize};

use crate::MinionId;
use crate::types::ids::byte_id;

/// How long an event with the same key as an earlier one counts as a duplicate.
pub const KEY_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

byte_id!(
    /// Identifies one outbox's sequence of events. An outbox that detects that it was restored or
    /// cloned generates a new id.
    StreamId,
    16
);
byte_id!(
    /// Six bytes of wall-clock milliseconds, which keep index writes local, and ten random bytes.
    /// Never used for ordering.
    EventId,
    16
);
byte_id!(
    /// The hash of the sender's idempotency key for an event.
    EventKey,
    16
);

impl EventId {
    /// `wall` is in microseconds since 1970.
    pub fn new(wall: u64, random: [u8; 10]) -> Self {
        let mut id = [0; 16];
        id[..6].copy_from_slice(&(wall / 1000).to_be_bytes()[2..]);
        id[6..].copy_from_slice(&random);
        Self(id)
    }

    /// The creation time by the sender's wall clock, since 1970.
    pub fn created_at(self) -> Duration {
        Duration::from_millis(self.0[..6].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// The id under which every master logs this event. Mixing in the minion's id stops one minion
    /// from forging a collision with another's event.
    pub fn for_minion(mut self, minion: &MinionId) -> Self {
        let hash = hash_with_minion(&self.0, minion);
        self.0[6..].copy_from_slice(&hash[..10]);
        self
    }
}

impl EventKey {
    pub fn new(name: &str) -> Self {
        Self(short_hash(blake3::Hasher::new().update(name.as_bytes())))
    }

    /// The key as a master stores it, namespaced by minion.
    pub fn for_minion(self, minion: &MinionId) -> Self {
        Self(hash_with_minion(&self.0, minion))
    }
}

/// The position in a stream after `count` events. The last event's id distinguishes two diverged
/// histories with the same stream id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamOffset {
    pub count: u64,
    pub last: EventId,
}

impl StreamOffset {
    pub const ORIGIN: Self = Self { count: 0, last: EventId([0; 16]) };

    /// The offset after the event `id`.
    pub fn advanced_by(self, id: EventId) -> Self {
        Self { count: self.count.saturating_add(1), last: id }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    pub id: EventId,
    /// `None` for an event addressed only to another master, which is sent as a placeholder.
    pub content: Option<EventContent>,
}

/// Consecutive events of one stream.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EventBatch {
    pub stream: StreamId,
    /// The offset that the minion expects the master to have.
    pub follows: Option<StreamOffset>,
    /// The offset before the first event. If it is past `follows`, the minion has nothing in
    /// between for this master.
    pub start: StreamOffset,
    /// How many events in between were meant for this master but were dropped, or were acknowledged
    /// by it before it was restored from a backup.
    pub lost: u64,
    pub events: Vec<Event>,
}

/// The part of a batch that a master does not have yet.
#[derive(Debug)]
pub struct NewEvents<'a> {
    pub lost: u64,
    pub events: &'a [Event],
}

impl EventBatch {
    pub fn end(&self) -> StreamOffset {
        self.events.iter().fold(self.start, |offset, event| offset.advanced_by(event.id))
    }

    /// The events from `offset` to [`end`](Self::end), or `None` if the batch does not continue
    /// from `offset`.
    pub fn after(&self, offset: Option<StreamOffset>) -> Option<NewEvents<'_>> {
        if offset == self.follows && offset.is_none_or(|offset| offset.count <= self.start.count) {
            return Some(NewEvents { lost: self.lost, events: &self.events });
        }
        let offset = offset?;
        let known = usize::try_from(offset.count.checked_sub(self.start.count)?).ok()?;
        let (known, events) = self.events.split_at_checked(known)?;
        let last = known.last().map_or(self.start.last, |event| event.id);
        (last == offset.last).then_some(NewEvents { lost: 0, events })
    }
}

/// Acknowledges that the master has every event up to the offset on disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventReply {
    /// `None` if the master does not know the stream.
    #[serde(rename = "mark")]
    pub offset: Option<StreamOffset>,
}

fn hash_with_minion(bytes: &[u8; 16], minion: &MinionId) -> [u8; 16] {
    short_hash(blake3::Hasher::new().update(bytes).update(minion.as_str().as_bytes()))
}

fn short_hash(hasher: &blake3::Hasher) -> [u8; 16] {
    *hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes")
}

/// A minion asks whether every member has all the events that this master has acknowledged. The
/// reply waits for members that are still reading, and is false at once if one is unreachable.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConfirmReplication {}

#[cfg(test)]
mod tests {
    use super::*;

    fn offset(count: u8) -> StreamOffset {
        StreamOffset { count: count.into(), last: EventId([count; 16]) }
    }

    #[test]
    fn a_batch_adds_only_what_continues_from_the_masters_offset() {
        let events = [6, 7, 8].map(|n| Event { id: offset(n).last, content: None }).into();
        let stream = StreamId([0; 16]);
        let batch =
            EventBatch { stream, follows: Some(offset(2)), start: offset(5), lost: 3, events };
        let new_events =
            |from| batch.after(from).map(|new_events| (new_events.lost, new_events.events.len()));
        assert_eq!(batch.end(), offset(8));
        assert_eq!(new_events(Some(offset(2))), Some((3, 3)));
        assert_eq!(new_events(Some(offset(5))), Some((0, 3)));
        assert_eq!(new_events(Some(offset(7))), Some((0, 1)));
        assert_eq!(new_events(Some(offset(8))), Some((0, 0)));
        for elsewhere in
            [None, Some(offset(4)), Some(offset(9)), Some(StreamOffset { count: 7, ..offset(1) })]
        {
            assert_eq!(new_events(elsewhere), None);
        }
    }

    #[test]
    fn one_id_from_two_minions_is_two_ids_of_the_same_time() {
        let id = EventId::new(1_700_000_000_123_456, [7; 10]);
        let [a, b] = ["a", "b"].map(|minion| id.for_minion(&minion.parse().unwrap()));
        assert_ne!(a, b);
        assert_eq!([a.created_at(), b.created_at()], [Duration::from_millis(1_700_000_000_123); 2]);
    }
}
