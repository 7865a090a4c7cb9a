//! Prepares entries for a member's own stream.

use std::collections::BTreeMap;

use brine_wire::peer::history::{Base, Entry, EntryId};
use brine_wire::{Generation, Manifest, Scope, ScopeVersion};

use crate::{Log, Update};

pub struct Draft<'a> {
    log: &'a Log,
    now: u64,
    update: Update,
    latest: BTreeMap<Scope, ScopeVersion>,
}

impl<'a> Draft<'a> {
    pub fn new(log: &'a Log, now: u64) -> Self {
        Self { log, now, update: log.no_update(), latest: BTreeMap::new() }
    }

    /// The scope's highest version, in the log or in this draft.
    pub fn latest(&self, scope: &Scope) -> Option<ScopeVersion> {
        self.latest.get(scope).copied().or_else(|| Some(self.log.latest(scope)?.version))
    }

    /// Adds a version, unless the history has its records or a higher version already.
    pub fn add(
        &mut self,
        scope: &Scope,
        version: ScopeVersion,
        changed: u64,
        manifest: impl FnOnce() -> Manifest,
    ) {
        let previous = self.latest(scope);
        let is_known = match previous {
            Some(it) => {
                it >= version || (it.epoch, it.manifest) == (version.epoch, version.manifest)
            }
            None => version.manifest == Manifest::default().hash(),
        };
        if is_known {
            return;
        }
        let end = &mut self.update.extent.end;
        let tick = end.ends().map(|id| id.tick.saturating_add(1)).fold(self.now, u64::max);
        let (id, manifest) = (EntryId { stream: self.log.stream, tick }, manifest());
        end.advance(id);
        self.latest.insert(scope.clone(), version);
        let (scope, time, chunks) = (scope.clone(), self.now, manifest.0.len() as u32);
        let entry = Entry { id, time, changed, scope, version, chunks, previous, base: None };
        self.update.added.push((entry, manifest));
    }

    /// Empties a scope whose minion's key has ended. The version is the same on every member, and
    /// is above every other of that epoch.
    pub fn end_epoch(&mut self, scope: &Scope, changed: u64) {
        if let Some(latest) = self.latest(scope) {
            let (generation, manifest) = (Generation(u64::MAX), Manifest::default().hash());
            let version = ScopeVersion { generation, manifest, ..latest };
            self.add(scope, version, changed, Manifest::default);
        }
    }

    pub fn finish(self) -> Update {
        self.update
    }

    /// Like [`finish`](Self::finish), for inventories that are older than the history.
    pub fn finish_as_initial(mut self) -> Update {
        self.update.added.iter_mut().for_each(|(entry, _)| entry.base = Some(Base::Initial));
        self.update
    }
}
