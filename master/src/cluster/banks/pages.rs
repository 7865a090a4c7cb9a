//! Builds size-limited pages in reply to a peer's bank queries.

use std::collections::BTreeSet;

use anyhow::Result;
use brine_wire::peer::banks::{
    BankPage, BankQuery, GroupHead, Name, Pick, Row, RowBatch, RowId, RowStamp, Slot, slot_of,
};

use super::snapshot::Snapshot;

/// The size limit of a page. Only a page with a single row may exceed it.
const MAX_PAGE_BYTES: usize = 2 << 20;

/// The encoding overhead of a row and its head, excluding their names and the value.
const ROW_OVERHEAD_BYTES: usize = 160;

pub(super) struct PageBuilder<'a> {
    snapshot: &'a Snapshot<'a>,
    page: BankPage,
    entries_left: usize,
    bytes: usize,
}

impl<'a> PageBuilder<'a> {
    pub(super) fn new(snapshot: &'a Snapshot<'a>, batch_size: usize) -> Self {
        Self { snapshot, page: BankPage::default(), entries_left: batch_size, bytes: 0 }
    }

    pub(super) fn answer(
        mut self,
        query: &BankQuery,
        owns: impl Fn(Slot) -> bool,
    ) -> Result<BankPage> {
        match query {
            BankQuery::Heads { slots, from } => self.heads(slots, from)?,
            BankQuery::Stamps { groups, from } => self.stamps(groups, from)?,
            BankQuery::Rows(row_ids) => drop(self.rows(row_ids)?),
            BankQuery::Pick { pick, owned } => self.pick(pick, |slot| owns(slot) == *owned)?,
        }
        Ok(BankPage { covered: self.snapshot.covered()?, ..self.page })
    }

    /// Reads as many of `row_ids` as fit in a page. Returns the rows and the number of ids
    /// consumed.
    pub(super) fn batch(mut self, row_ids: &[RowId]) -> Result<(Vec<RowBatch>, usize)> {
        self.rows(row_ids).map(|count| (self.page.batches, count))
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

    fn stamps(&mut self, groups: &BTreeSet<Name>, from: &[u8]) -> Result<()> {
        for (number, group) in groups.iter().enumerate() {
            let Some(head) = self.snapshot.head(group)? else { continue };
            let (from, mut is_empty) = (if number == 0 { from } else { &[] }, true);
            self.snapshot.rows(group, from, |key, stamp, _| {
                is_empty = false;
                Ok(self.add(group, head, key, Some((stamp, &[]))))
            })?;
            if (is_empty && !self.add(group, head, from, None)) || self.page.next.is_some() {
                break;
            }
        }
        Ok(())
    }

    fn rows<'p>(&mut self, row_ids: impl IntoIterator<Item = &'p RowId>) -> Result<usize> {
        let (mut seen, mut count) = (BTreeSet::new(), 0);
        for row_id @ RowId { group, key } in row_ids {
            if seen.insert(row_id)
                && let Some(head) = self.snapshot.head(group)?
                && !self.add_row(group, head, key)?
            {
                break;
            }
            count += 1;
        }
        Ok(count)
    }

    fn pick(&mut self, pick: &Pick, is_wanted: impl Fn(Slot) -> bool) -> Result<()> {
        let snapshot = self.snapshot;
        let mut visit = |group: &[u8], head| match is_wanted(slot_of(group)) {
            true => self.add_row(group, head, &pick.key),
            // A skipped group still counts as an entry, which bounds the work per page.
            false => Ok(self.reserve(group, &pick.key, 0)),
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

    /// If the row does not exist, adds only the head, which may record the row's deletion.
    fn add_row(&mut self, group: &[u8], head: GroupHead, key: &[u8]) -> Result<bool> {
        let snapshot = self.snapshot;
        let add = |stamp, value: &[u8]| self.add(group, head, key, Some((stamp, value)));
        let added = snapshot.row(group, key, add)?;
        Ok(added.unwrap_or_else(|| self.add(group, head, key, None)))
    }

    /// Returns false if the page is full.
    fn add(
        &mut self,
        group: &[u8],
        head: GroupHead,
        key: &[u8],
        row: Option<(RowStamp, &[u8])>,
    ) -> bool {
        if !self.reserve(group, key, row.map_or(0, |(_, value)| value.len())) {
            return false;
        }
        let row = row.map(|(stamp, value)| Row { key: name(key), stamp, value: name(value) });
        match self.page.batches.last_mut().filter(|row_batch| **row_batch.group == *group) {
            Some(row_batch) => row_batch.rows.extend(row),
            None => self.page.batches.push(RowBatch {
                group: name(group),
                head,
                rows: Vec::from_iter(row),
            }),
        }
        true
    }

    fn reserve(&mut self, group: &[u8], key: &[u8], value_bytes: usize) -> bool {
        let bytes = self.bytes + ROW_OVERHEAD_BYTES + group.len() + key.len() + value_bytes;
        if self.entries_left == 0 || (bytes > MAX_PAGE_BYTES && self.bytes > 0) {
            self.page.next = Some(RowId { group: name(group), key: name(key) });
            return false;
        }
        (self.entries_left, self.bytes) = (self.entries_left - 1, bytes);
        true
    }
}

pub(super) fn name(bytes: &[u8]) -> Name {
    bytes.to_vec().into()
}
