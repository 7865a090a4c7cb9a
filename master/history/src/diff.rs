//! The changes between two versions of a scope.

use std::collections::HashSet;

use anyhow::Result;
use brine_wire::{Chunk, ChunkRef, Manifest, Record, ResourceType};

use crate::Spill;
use crate::sort::Sorted;

/// The chunks that only one of two versions has. An id occurs once in a version, so the chunks
/// that they share hold no change.
#[derive(Debug, Default)]
pub struct Diff {
    before: Manifest,
    after: Manifest,
}

/// One record's change. At least one side is present.
#[derive(Debug, Clone, Copy)]
pub struct Change<'a> {
    pub id: &'a str,
    pub before: Option<Record<'a>>,
    pub after: Option<Record<'a>>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Counts {
    pub added: u64,
    pub changed: u64,
    pub removed: u64,
}

impl Change<'_> {
    pub fn kind(&self) -> &'static str {
        match (self.before, self.after) {
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
        }
    }
}

impl Diff {
    pub fn between(before: &Manifest, after: &Manifest) -> Self {
        let only = |own: &Manifest, other: &Manifest| {
            let shared = HashSet::<&ChunkRef>::from_iter(&other.0);
            Manifest(own.0.iter().filter(|chunk| !shared.contains(chunk)).copied().collect())
        };
        Self { before: only(before, after), after: only(after, before) }
    }

    pub fn chunks(&self) -> impl Iterator<Item = ChunkRef> {
        self.before.0.iter().chain(&self.after.0).copied()
    }

    /// How many records [`count`](Self::count) reads.
    pub fn records_to_compare(&self) -> u64 {
        if self.is_one_sided() { 0 } else { self.before.count() + self.after.count() }
    }

    pub fn count(
        &self,
        rtype: &ResourceType,
        read: &dyn Fn(ChunkRef) -> Result<Chunk>,
        spill: Spill<'_>,
    ) -> Result<Counts> {
        if self.is_one_sided() {
            let (added, removed) = (self.after.count(), self.before.count());
            return Ok(Counts { added, changed: 0, removed });
        }
        let mut counts = Counts::default();
        self.for_each(rtype, read, spill, &mut |change| {
            match (change.before, change.after) {
                (None, _) => counts.added += 1,
                (_, None) => counts.removed += 1,
                _ => counts.changed += 1,
            }
            Ok(())
        })?;
        Ok(counts)
    }

    /// Cursors count changes, so their order must never change: by id or, if chunks were only added
    /// or only removed, as in the source.
    pub fn for_each(
        &self,
        rtype: &ResourceType,
        read: &dyn Fn(ChunkRef) -> Result<Chunk>,
        spill: Spill<'_>,
        emit: &mut dyn FnMut(Change<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.is_one_sided() {
            let is_added = self.before.0.is_empty();
            for name in self.chunks() {
                for record in read(name)?.records() {
                    let (before, after) =
                        ((!is_added).then_some(record), is_added.then_some(record));
                    emit(Change { id: record.id, before, after })?;
                }
            }
            return Ok(());
        }
        let mut old = Sorted::new(&self.before.0, read, spill)?;
        let mut new = Sorted::new(&self.after.0, read, spill)?;
        while let Some(id) = old.peek().into_iter().chain(new.peek()).map(|it| it.id).min() {
            let [before, after] = [&old, &new].map(|side| side.peek().filter(|it| it.id == id));
            // Grains compare equal whatever the order of their keys.
            let is_same = before.zip(after).is_some_and(|(before, after)| {
                before.packed == after.packed || before.grains(rtype) == after.grains(rtype)
            });
            if !is_same {
                emit(Change { id, before, after })?;
            }
            let (has_before, has_after) = (before.is_some(), after.is_some());
            if has_before {
                old.advance()?;
            }
            if has_after {
                new.advance()?;
            }
        }
        Ok(())
    }

    fn is_one_sided(&self) -> bool {
        self.before.0.is_empty() || self.after.0.is_empty()
    }
}
