//! Merges a peer's entries into the log.
//!
//! A reader's state of a scope is the highest entry that its cursor covers. That would be wrong if
//! it had read, on another member, a higher version that this one lacks. So the log never holds a
//! version below one that is known to be missing.

use std::collections::{BTreeMap, BTreeSet};

use brine_wire::peer::history::{Base, Entry, HistoryBatch, Position};
use brine_wire::{Scope, ScopeVersion};

use crate::log::raise_floor;
use crate::{Log, Update};

/// Whether a batch, which answers a request made with `end`, must be joined with those that follow.
/// Its peer has trimmed entries that this member never had, and only later ones say of which scopes.
pub fn needs_rest(batch: &HistoryBatch, end: &Position) -> bool {
    batch.more && !end.covers_all(&batch.extent.trimmed)
}

impl Log {
    /// Takes the entries of a peer's batch that are new here. The batch must answer a request made
    /// with this log's end at any earlier time, and must not [`need the rest`](needs_rest).
    pub fn merge(&self, batch: HistoryBatch, now: u64) -> Update {
        let (HistoryBatch { mut entries, extent: peer, more }, end) = (batch, &self.extent.end);
        let mut update = self.no_update();
        let extent = &mut update.extent;
        entries.retain(|(entry, _)| !end.covers(entry.id));
        peer.trimmed.ends().filter(|&id| !end.covers(id)).for_each(|id| extent.trimmed.advance(id));
        extent.floor.merge(&peer.floor);
        extent.floor_time = extent.floor_time.max(peer.floor_time);
        extent.began = extent.began.min(peer.began);
        entries.iter().for_each(|(entry, _)| extent.end.advance(entry.id));
        if !more {
            extent.end.merge(&peer.end);
        }
        update.added = entries;
        for (scope, missing) in self.missing_versions(&update, !end.covers_all(&peer.trimmed)) {
            self.cut((&scope, missing), &peer.trimmed, now, &mut update);
        }
        update
    }

    /// For each scope of the update, the highest version that an entry replaced and that is absent.
    /// If this member `has_missed` trimmed entries, a version that it holds may have had another.
    fn missing_versions(&self, update: &Update, has_missed: bool) -> BTreeMap<Scope, ScopeVersion> {
        let added = || update.added.iter().map(|(entry, _)| entry);
        let arrived = BTreeSet::from_iter(added().map(|entry| (&entry.scope, entry.version)));
        let mut missing = BTreeMap::new();
        for Entry { scope, previous, base, .. } in added() {
            // What the log lacked before is named by its lowest entry.
            let trimmed = self.versions(scope).next().and_then(|lowest| lowest.previous);
            let is_held = |it| arrived.contains(&(scope, it)) || self.has_version(scope, it);
            let absent = previous.filter(|&it| (has_missed && base.is_some()) || !is_held(it));
            if let Some(version) = absent.max(trimmed) {
                let highest = missing.entry(scope.clone()).or_insert(version);
                *highest = version.max(*highest);
            }
        }
        missing
    }

    /// Drops the scope's entries up to a missing version, and makes the lowest one left name it.
    fn cut(
        &self,
        (scope, missing): (&Scope, ScopeVersion),
        trimmed_by_peer: &Position,
        now: u64,
        update: &mut Update,
    ) {
        let Update { added, rewritten, removed, extent } = update;
        let below = self.versions(scope).take_while(|entry| entry.version <= missing);
        let below = below.inspect(|entry| removed.push(entry.id));
        let below = below.map(|entry| (entry.clone(), trimmed_by_peer.covers(entry.id)));
        let late = added.extract_if(.., |(it, _)| it.version <= missing && it.scope == *scope);
        let mut may_be_fork = false;
        for (entry, was_known) in below.chain(late.map(|(entry, _)| (entry, false))) {
            extent.trimmed.advance(entry.id);
            // Whoever trimmed the scope without knowing this entry could not check for a fork.
            if !was_known {
                may_be_fork = true;
                raise_floor(extent, &entry);
            }
        }
        let old = || self.versions(scope).skip_while(|entry| entry.version <= missing);
        let new = added.iter_mut().map(|(entry, _)| entry).filter(|entry| entry.scope == *scope);
        let new = Vec::from_iter(new);
        let first = new.iter().map(|it| &**it).chain(old().next()).min_by_key(|it| it.version);
        if let Some(first) = first.filter(|_| may_be_fork) {
            raise_floor(extent, first);
        }
        let lowest = first.map(|it| it.version);
        let as_base = |entry: &Entry| {
            let is_marked = entry.previous == Some(missing) && entry.base.is_some();
            let (previous, base) = (Some(missing), Some(Base::Trimmed(now)));
            (Some(entry.version) == lowest && !is_marked).then(|| Entry {
                previous,
                base,
                ..entry.clone()
            })
        };
        rewritten.extend(old().take_while(|it| Some(it.version) == lowest).filter_map(as_base));
        for entry in new {
            if let Some(base) = as_base(entry) {
                *entry = base;
            }
        }
    }
}
