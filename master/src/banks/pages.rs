//! Answers a peer's queries, each with as much as fits in one batch.

use std::collections::BTreeSet;

use anyhow::Result;
use brine_wire::banks::{Head, Mark, Name, Page, Parcel, Pick, Place, Query, Row, Slot, slot_of};

use super::snapshot::Snapshot;

/// No row is added to a page that would then be larger than this, unless it is the first.
const PAGE_BYTES: usize = 2 << 20;

/// What a row and its head take in a message, beside their names and the value.
const WRAPPING_BYTES: usize = 160;

/// A page that is being filled.
pub(super) struct Pager<'a> {
    snapshot: &'a Snapshot<'a>,
    page: Page,
    entries_left: usize,
    bytes: usize,
}

impl<'a> Pager<'a> {
    pub(super) fn new(snapshot: &'a Snapshot<'a>, batch_size: usize) -> Self {
        Self { snapshot, page: Page::default(), entries_left: batch_size, bytes: 0 }
    }

    pub(super) fn answer(mut self, query: &Query, owns: impl Fn(Slot) -> bool) -> Result<Page> {
        match query {
            Query::Heads { slots, from } => self.heads(slots, from)?,
            Query::Marks { groups, from } => self.marks(groups, from)?,
            Query::Rows(places) => drop(self.rows(places)?),
            Query::Pick { pick, owned } => self.pick(pick, |slot| owns(slot) == *owned)?,
        }
        Ok(Page { covered: self.snapshot.covered()?, ..self.page })
    }

    /// The rows at the first of these places, and how many places that accounts for.
    pub(super) fn batch(mut self, places: &[Place]) -> Result<(Vec<Parcel>, usize)> {
        self.rows(places).map(|count| (self.page.parcels, count))
    }

    fn heads(&mut self, slots: &BTreeSet<Slot>, mut from: &[u8]) -> Result<()> {
        for &slot in slots {
            self.snapshot.heads_in(slot, from, |group, head| self.add(group, head, &[], None))?;
            if self.page.next.is_some() {
                break;
            }
            from = &[];
        }
        Ok(())
    }

    fn marks(&mut self, groups: &BTreeSet<Name>, from: &[u8]) -> Result<()> {
        for (number, group) in groups.iter().enumerate() {
            let Some(head) = self.snapshot.head(group)? else { continue };
            let (from, mut is_empty) = (if number == 0 { from } else { &[] }, true);
            self.snapshot.rows(group, from, |key, mark, _| {
                is_empty = false;
                Ok(self.add(group, head, key, Some((mark, &[]))))
            })?;
            if (is_empty && !self.add(group, head, from, None)) || self.page.next.is_some() {
                break;
            }
        }
        Ok(())
    }

    fn rows<'p>(&mut self, places: impl IntoIterator<Item = &'p Place>) -> Result<usize> {
        let (mut given, mut count) = (BTreeSet::new(), 0);
        for place @ Place { group, key } in places {
            if given.insert(place)
                && let Some(head) = self.snapshot.head(group)?
                && !self.add_row(group, head, key)?
            {
                break;
            }
            count += 1;
        }
        Ok(count)
    }

    fn pick(&mut self, pick: &Pick, is_meant: impl Fn(Slot) -> bool) -> Result<()> {
        let snapshot = self.snapshot;
        let mut visit = |group: &[u8], head| match is_meant(slot_of(group)) {
            true => self.add_row(group, head, &pick.key),
            // It counts all the same, which bounds the work for one page.
            false => Ok(self.make_room(group, &pick.key, 0)),
        };
        let Some(among) = &pick.among else { return snapshot.heads(&pick.from, visit) };
        for group in among.range(pick.from.clone()..) {
            if let Some(head) = snapshot.head(group)?
                && !visit(group, head)?
            {
                break;
            }
        }
        Ok(())
    }

    /// Where there is no such row, the head goes alone: it may say that the row is deleted.
    fn add_row(&mut self, group: &[u8], head: Head, key: &[u8]) -> Result<bool> {
        let snapshot = self.snapshot;
        let add = |mark, value: &[u8]| self.add(group, head, key, Some((mark, value)));
        let added = snapshot.row(group, key, add)?;
        Ok(added.unwrap_or_else(|| self.add(group, head, key, None)))
    }

    /// Returns whether it fitted.
    fn add(&mut self, group: &[u8], head: Head, key: &[u8], row: Option<(Mark, &[u8])>) -> bool {
        if !self.make_room(group, key, row.map_or(0, |(_, value)| value.len())) {
            return false;
        }
        let row = row.map(|(mark, value)| Row { key: name(key), mark, value: name(value) });
        match self.page.parcels.last_mut().filter(|parcel| **parcel.group == *group) {
            Some(parcel) => parcel.rows.extend(row),
            None => self.page.parcels.push(Parcel {
                group: name(group),
                head,
                rows: Vec::from_iter(row),
            }),
        }
        true
    }

    fn make_room(&mut self, group: &[u8], key: &[u8], value_bytes: usize) -> bool {
        let bytes = self.bytes + WRAPPING_BYTES + group.len() + key.len() + value_bytes;
        if self.entries_left == 0 || (bytes > PAGE_BYTES && self.bytes > 0) {
            self.page.next = Some(Place { group: name(group), key: name(key) });
            return false;
        }
        (self.entries_left, self.bytes) = (self.entries_left - 1, bytes);
        true
    }
}

pub(super) fn name(bytes: &[u8]) -> Name {
    bytes.to_vec().into()
}
