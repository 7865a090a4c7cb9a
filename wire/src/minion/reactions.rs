//! Keys that make a reaction run once, however many masters trigger it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::events::EventId;
use crate::types::ids::byte_id;

/// An event older than this triggers no reaction, so that keys can expire.
pub const MAX_EVENT_AGE: Duration = Duration::from_secs(7 * 24 * 60 * 60);

byte_id!(
    /// Identifies an event, or a reaction derived from it, identically on every master. It starts
    /// with the event's timestamp, so the lowest keys are the oldest.
    ReactionKey,
    24
);

impl ReactionKey {
    /// The lowest key for an event created at this time since 1970.
    pub fn first_at(created_at: Duration) -> Self {
        EventId::new(created_at.as_micros() as u64, [0; 10]).into()
    }

    /// The event's creation time, by its sender's clock.
    pub fn created_at(self) -> Duration {
        EventId(*self.0.first_chunk().expect("a key is longer than an id")).created_at()
    }

    /// Derives a child key with the same timestamp.
    pub fn derive(mut self, name: impl AsRef<[u8]>) -> Self {
        let hash = blake3::Hasher::new().update(&self.0).update(name.as_ref()).finalize();
        self.0[6..].copy_from_slice(&hash.as_bytes()[..18]);
        self
    }
}

impl From<EventId> for ReactionKey {
    fn from(EventId(id): EventId) -> Self {
        let mut key = [0; 24];
        key[..16].copy_from_slice(&id);
        Self(key)
    }
}

/// The deduplication key and provenance of a job that several masters may dispatch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dedup {
    pub key: ReactionKey,
    /// The length of the chain of reactions, this one included. It is 0 if the job is no reaction.
    pub depth: u8,
    #[serde(default)]
    pub sender: SenderId,
}

/// A hash of the id of the minion whose event caused a reaction. Queues are shared fairly between
/// senders.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct SenderId(u64);

impl SenderId {
    pub fn of(name: &str) -> Self {
        let hash = blake3::hash(name.as_bytes());
        Self(u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_keys_keep_the_events_time_and_differ() {
        let event = ReactionKey::from(EventId::new(1_700_000_000_123_456, [7; 10]));
        let [a, b] = [event.derive("a").derive("b"), event.derive("ab")];
        assert_ne!(a, b);
        assert_eq!([a.created_at(), b.created_at()], [Duration::from_millis(1_700_000_000_123); 2]);
        assert!(ReactionKey::first_at(a.created_at()) <= a);
        assert!(a < ReactionKey::first_at(a.created_at() + Duration::from_millis(1)));
    }
}
