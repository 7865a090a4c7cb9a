//! The history of inventories, as members store it and copy it from each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Manifest, Scope, ScopeVersion};

/// The entries that one master has written. A restored master starts a new stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StreamId(pub u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryId {
    pub stream: StreamId,
    /// A hybrid logical clock: microseconds since 1970, but above every tick that the writer had.
    pub tick: u64,
}

/// For each stream, the tick up to which its entries are covered.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Position(pub BTreeMap<StreamId, u64>);

impl Position {
    pub fn of(&self, stream: StreamId) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }

    /// The last covered entry of each stream.
    pub fn ends(&self) -> impl Iterator<Item = EntryId> {
        self.0.iter().map(|(&stream, &tick)| EntryId { stream, tick })
    }

    pub fn covers(&self, id: EntryId) -> bool {
        id.tick <= self.of(id.stream)
    }

    pub fn covers_all(&self, other: &Self) -> bool {
        other.ends().all(|id| self.covers(id))
    }

    pub fn advance(&mut self, id: EntryId) {
        let tick = self.0.entry(id.stream).or_default();
        *tick = id.tick.max(*tick);
    }

    pub fn merge(&mut self, other: &Self) {
        other.ends().for_each(|id| self.advance(id));
    }
}

/// One version of a scope. Times are in microseconds since 1970.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub id: EntryId,
    /// When it was written.
    pub time: u64,
    /// The time of the change that all members agree on, for the keys of reactions.
    pub changed: u64,
    pub scope: Scope,
    pub version: ScopeVersion,
    /// The number of chunks in its manifest.
    pub chunks: u32,
    /// The version that it replaced. A reader that has not reached that one has missed changes.
    pub previous: Option<ScopeVersion>,
    pub base: Option<Base>,
}

/// Why the changes that led to an entry are unknown.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Base {
    /// The inventory is older than the history.
    Initial,
    /// They were trimmed, at this time.
    Trimmed(u64),
}

/// What a member's history spans.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// The entries that it has, or that were trimmed.
    pub end: Position,
    /// The last trimmed entry of each stream.
    pub trimmed: Position,
    /// Trimmed entries that members wrote without knowing of each other. A reader that is not past
    /// them may have a state that this member cannot know.
    pub floor: Position,
    /// The time of the latest of those entries.
    pub floor_time: u64,
    /// When the history began.
    pub began: u64,
}

/// Asks for the entries that `after` does not cover. With `wait`, it long-polls.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadHistory {
    pub after: Position,
    pub wait: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HistoryBatch {
    /// In order of their ticks, so that an entry comes after the one that it replaced.
    pub entries: Vec<(Entry, Manifest)>,
    pub extent: Extent,
    /// More entries follow, but did not fit.
    pub more: bool,
}
