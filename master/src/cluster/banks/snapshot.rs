//! A consistent read-only view of the local replica of a bank.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::{Context, Result};
use brine_wire::peer::banks::{Checksum, Checksums, GroupHead, RowStamp, Slot, Version};
use brine_wire::types::seal::SealKey;
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable, ReadableTableMetadata};

use super::store::{
    self, Bytes, CHECKSUMS, COVERED, HEADS, ROWS, SIZES, SLOTS, StoredHead, StoredRow,
};

pub(crate) struct Snapshot<'a> {
    transaction: &'a ReadTransaction,
    encryption_key: Option<&'a SealKey>,
    heads: ReadOnlyTable<Bytes, StoredHead>,
    rows: ReadOnlyTable<(Bytes, Bytes), StoredRow<'static>>,
}

impl<'a> Snapshot<'a> {
    pub(super) fn open(
        transaction: &'a ReadTransaction,
        encryption_key: Option<&'a SealKey>,
    ) -> Result<Self> {
        let (heads, rows) = (transaction.open_table(HEADS)?, transaction.open_table(ROWS)?);
        Ok(Self { transaction, encryption_key, heads, rows })
    }

    pub(crate) fn get(&self, group: &[u8], key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.row(group, key, |_, value| value.into())
    }

    /// The disk space that the group's rows use.
    pub(crate) fn bytes(&self, group: &[u8]) -> Result<u64> {
        Ok(self.transaction.open_table(SIZES)?.get(group)?.map_or(0, |it| it.value()))
    }

    pub(crate) fn version(&self, group: &[u8], key: &[u8]) -> Result<Option<Version>> {
        self.row(group, key, |stamp, _| stamp.0)
    }

    /// Visits each key and value from `first` through `last` in byte order, until `visit` returns
    /// false.
    pub(crate) fn range(
        &self,
        group: &[u8],
        (first, last): (&[u8], &[u8]),
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
    ) -> Result<()> {
        self.rows(group, first, |key, _, value| Ok(key <= last && visit(key, value)?))
    }

    /// The groups that have rows here, in order. A group that is still being copied may be
    /// incomplete.
    pub(crate) fn groups(&self) -> Result<Vec<Vec<u8>>> {
        let mut groups = Vec::new();
        self.heads(&[], |group, head| {
            groups.extend((head.checksum != Checksum::ZERO).then(|| group.into()));
            Ok(true)
        })?;
        Ok(groups)
    }

    pub(super) fn row<T>(
        &self,
        group: &[u8],
        key: &[u8],
        take: impl FnOnce(RowStamp, &[u8]) -> T,
    ) -> Result<Option<T>> {
        let Some(stored) = self.rows.get((group, key))? else { return Ok(None) };
        let row = stored.value();
        Ok(Some(take(store::stamp(row), &self.decrypt(group, row.3)?)))
    }

    fn decrypt<'v>(&self, group: &[u8], value: &'v [u8]) -> Result<Cow<'v, [u8]>> {
        let Some(encryption_key) = self.encryption_key else { return Ok(value.into()) };
        Ok(encryption_key.open(group, value).context("an encrypted row is damaged")?.into())
    }

    pub(super) fn rows(
        &self,
        group: &[u8],
        first: &[u8],
        mut visit: impl FnMut(&[u8], RowStamp, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let end = store::successor(group);
        for entry in self.rows.range((group, first)..(&*end, &[][..]))? {
            let (row_id, stored) = entry?;
            let row = stored.value();
            if !visit(row_id.value().1, store::stamp(row), &self.decrypt(group, row.3)?)? {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn head(&self, group: &[u8]) -> Result<Option<GroupHead>> {
        Ok(self.heads.get(group)?.map(|stored| store::head(stored.value())))
    }

    pub(super) fn heads(
        &self,
        first: &[u8],
        mut visit: impl FnMut(&[u8], GroupHead) -> Result<bool>,
    ) -> Result<()> {
        for entry in self.heads.range(first..)? {
            let (group, stored) = entry?;
            if !visit(group.value(), store::head(stored.value()))? {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn heads_in(
        &self,
        slot: Slot,
        first: &[u8],
        mut visit: impl FnMut(&[u8], GroupHead) -> bool,
    ) -> Result<()> {
        let slots = self.transaction.open_table(SLOTS)?;
        for entry in slots.range((slot, first)..)? {
            let entry = entry?;
            let (found, group) = entry.0.value();
            if found != slot || !visit(group, self.head(group)?.context("a group has no head")?) {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn row_count(&self) -> Result<u64> {
        Ok(self.rows.len()?)
    }

    pub(super) fn checksums(&self) -> Result<Checksums> {
        let table = self.transaction.open_table(CHECKSUMS)?;
        let checksums = table.iter()?;
        checksums
            .map(|entry| {
                Ok(entry.map(|(slot, checksum)| (slot.value(), Checksum(checksum.value())))?)
            })
            .collect()
    }

    pub(super) fn covered(&self) -> Result<BTreeSet<Slot>> {
        let table = self.transaction.open_table(COVERED)?;
        table.iter()?.map(|entry| Ok(entry?.0.value())).collect()
    }
}
