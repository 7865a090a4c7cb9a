//! One member's entries in memory, without their manifests, and how it merges a peer's.

use std::collections::BTreeMap;
use std::ops::Bound;

use brine_wire::peer::history::{Entry, EntryId, Extent, HistoryBatch, Position, StreamId};
use brine_wire::{Manifest, Scope, ScopeVersion};

pub struct Log {
    /// The stream that this member writes.
    pub(crate) stream: StreamId,
    pub(crate) extent: Extent,
    pub(crate) entries: BTreeMap<EntryId, Entry>,
    /// Each scope's entries, in order of version and then of tick. Several members may have written
    /// the same version.
    pub(crate) scopes: BTreeMap<Scope, Vec<EntryId>>,
}

/// A change of the log. It must be stored before it is [applied](Log::apply).
#[derive(Debug)]
pub struct Update {
    pub added: Vec<(Entry, Manifest)>,
    pub rewritten: Vec<Entry>,
    pub removed: Vec<EntryId>,
    pub extent: Extent,
}

impl Log {
    pub fn new(stream: StreamId, extent: Extent, entries: impl IntoIterator<Item = Entry>) -> Self {
        let mut log = Self { stream, extent, entries: BTreeMap::new(), scopes: BTreeMap::new() };
        entries.into_iter().for_each(|entry| log.insert(entry));
        log
    }

    pub fn extent(&self) -> &Extent {
        &self.extent
    }

    pub fn get(&self, id: EntryId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.scopes.keys()
    }

    /// The scope's entries, from the lowest version to the highest.
    pub fn versions<'a>(
        &'a self,
        scope: &Scope,
    ) -> impl DoubleEndedIterator<Item = &'a Entry> + use<'a> {
        self.scopes.get(scope).into_iter().flatten().map(|id| &self.entries[id])
    }

    pub fn latest(&self, scope: &Scope) -> Option<&Entry> {
        self.versions(scope).next_back()
    }

    /// The uncovered entry with the lowest tick.
    pub fn first_after(&self, position: &Position) -> Option<&Entry> {
        let firsts = self.extent.end.ends().filter_map(|end| {
            let start = EntryId { tick: position.of(end.stream), ..end };
            let uncovered = (Bound::Excluded(start), Bound::Included(end));
            (start < end).then(|| self.entries.range(uncovered).next()).flatten()
        });
        firsts.map(|(_, entry)| entry).min_by_key(|entry| (entry.id.tick, entry.id.stream))
    }

    /// Takes the entries of a peer's batch that are new here. The batch must answer a request made
    /// with this log's end, at any earlier time.
    pub fn merge(&self, HistoryBatch { mut entries, extent: peer, more }: HistoryBatch) -> Update {
        let mut extent = self.extent.clone();
        entries.retain(|(entry, _)| !self.extent.end.covers(entry.id));
        for missed in peer.floor.ends().filter(|&id| !self.extent.end.covers(id)) {
            extent.floor.advance(missed);
            extent.floor_time = extent.floor_time.max(peer.floor_time);
        }
        for missed in peer.trimmed.ends().filter(|&id| !self.extent.end.covers(id)) {
            extent.trimmed.advance(missed);
        }
        extent.began = extent.began.min(peer.began);
        entries.iter().for_each(|(entry, _)| extent.end.advance(entry.id));
        if !more {
            extent.end.merge(&peer.end);
        }
        Update { added: entries, rewritten: Vec::new(), removed: Vec::new(), extent }
    }

    pub fn is_changed_by(&self, update: &Update) -> bool {
        let Update { added, rewritten, removed, extent } = update;
        added.len() + rewritten.len() + removed.len() > 0 || *extent != self.extent
    }

    pub fn apply(&mut self, Update { added, rewritten, removed, extent }: Update) {
        added.into_iter().for_each(|(entry, _)| self.insert(entry));
        self.entries.extend(rewritten.into_iter().map(|entry| (entry.id, entry)));
        let mut trimmed =
            Vec::from_iter(removed.iter().filter_map(|id| Some(self.entries.remove(id)?.scope)));
        trimmed.dedup();
        for scope in trimmed {
            let ids = self.scopes.entry(scope.clone()).or_default();
            ids.retain(|id| self.entries.contains_key(id));
            if ids.is_empty() {
                self.scopes.remove(&scope);
            }
        }
        self.extent = extent;
    }

    fn insert(&mut self, mut entry: Entry) {
        // The entries of a scope share one copy of its names.
        if let Some((scope, _)) = self.scopes.get_key_value(&entry.scope) {
            entry.scope = scope.clone();
        }
        let order = |entry: &Entry| (entry.version, entry.id.tick, entry.id.stream);
        let ids = self.scopes.entry(entry.scope.clone()).or_default();
        let at = ids.partition_point(|id| order(&self.entries[id]) < order(&entry));
        ids.insert(at, entry.id);
        self.entries.insert(entry.id, entry);
    }
}

/// Whether changes are missing between a reader's `state` of a scope and a higher `entry`.
pub(crate) fn has_gap(state: Option<ScopeVersion>, entry: &Entry) -> bool {
    match state {
        Some(_) => entry.previous > state,
        // An empty version is trimmed once it is old, and is the same as no state.
        None => entry.base.is_some() || entry.previous.is_some_and(|it| !is_empty(it)),
    }
}

pub(crate) fn is_empty(version: ScopeVersion) -> bool {
    version.manifest == Manifest::default().hash()
}
