//! One member's entries in memory, without their manifests.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use brine_wire::peer::history::{Entry, EntryId, Extent, Position, StreamId};
use brine_wire::{Manifest, Scope, ScopeVersion};

pub struct Log {
    /// The stream that this member writes.
    pub(crate) stream: StreamId,
    pub(crate) extent: Extent,
    pub(crate) entries: BTreeMap<EntryId, Entry>,
    /// Each scope's entries, in order of version and then of tick. Several members may have written
    /// the same version.
    pub(crate) scopes: BTreeMap<Scope, Vec<EntryId>>,
    /// The same by stream. Within a stream, a scope's versions rise with the ticks.
    by_stream: BTreeSet<(Scope, EntryId)>,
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
        let mut log = Self {
            stream,
            extent,
            entries: BTreeMap::new(),
            scopes: BTreeMap::new(),
            by_stream: BTreeSet::new(),
        };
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

    /// The scope's highest entry that a position covers.
    pub(crate) fn state(&self, scope: &Scope, position: &Position) -> Option<&Entry> {
        let lasts = position.ends().filter_map(|end| {
            let covered = (scope.clone(), EntryId { tick: 0, ..end })..=(scope.clone(), end);
            self.by_stream.range(covered).next_back()
        });
        lasts.map(|(_, id)| &self.entries[id]).max_by_key(|entry| entry.version)
    }

    pub(crate) fn has_version(&self, scope: &Scope, version: ScopeVersion) -> bool {
        let ids = self.scopes.get(scope).map_or(&[][..], Vec::as_slice);
        ids.binary_search_by_key(&version, |id| self.entries[id].version).is_ok()
    }

    /// An update to add to.
    pub fn no_update(&self) -> Update {
        let (added, rewritten, removed) = Default::default();
        Update { added, rewritten, removed, extent: self.extent.clone() }
    }

    pub fn is_changed_by(&self, update: &Update) -> bool {
        let Update { added, rewritten, removed, extent } = update;
        added.len() + rewritten.len() + removed.len() > 0 || *extent != self.extent
    }

    pub fn apply(&mut self, Update { added, rewritten, removed, extent }: Update) {
        added.into_iter().for_each(|(entry, _)| self.insert(entry));
        self.entries.extend(rewritten.into_iter().map(|entry| (entry.id, entry)));
        let mut trimmed = BTreeSet::new();
        for Entry { id, scope, .. } in removed.iter().filter_map(|id| self.entries.remove(id)) {
            self.by_stream.remove(&(scope.clone(), id));
            trimmed.insert(scope);
        }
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
        self.by_stream.insert((entry.scope.clone(), entry.id));
        self.entries.insert(entry.id, entry);
    }
}

/// Whether changes are missing between a reader's `state` of a scope and a higher `entry`.
pub(crate) fn has_gap(state: Option<ScopeVersion>, entry: &Entry) -> bool {
    entry.previous > state || (state.is_none() && entry.base.is_some())
}

/// Makes every cursor that is not past `entry` too old.
pub(crate) fn raise_floor(extent: &mut Extent, entry: &Entry) {
    extent.floor.advance(entry.id);
    extent.floor_time = extent.floor_time.max(entry.time);
}
