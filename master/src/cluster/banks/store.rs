//! On-disk storage of one bank, and the rules for merging replicas.
//!
//! For a row, the higher stamp (version, then hash) wins. For a group's head, the later write time
//! and the higher floor (the version through which its rows are deleted) win. Replicas that have
//! seen the same writes are therefore equal, whatever the order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::database::{Database, Storage};
use brine_runtime::storage::Format;
use brine_wire::peer::banks::{
    Checksum, GroupHead, RowBatch, RowId, RowStamp, Slot, Version, slot_of,
};
use brine_wire::types::seal::SealKey;
use brine_wire::{codec, limits};
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};

use super::snapshot::Snapshot;

const FORMAT: Format = Format::BANK;

/// The largest value. It leaves room in a message for the row's metadata.
const MAX_VALUE_BYTES: usize = 5 << 20;

/// The floor of a group that was evicted to free space.
const EVICTED: Version = Version(u64::MAX, u64::MAX);

/// How long an eviction's tombstone is kept for peers to copy. A master that was down for longer
/// brings the group back, and it is evicted again.
const EVICTION_TOMBSTONE_TTL: Duration = Duration::from_secs(120);

/// The approximate disk space that a row uses beyond its value.
const ROW_OVERHEAD: usize = 128;

pub(super) type Bytes = &'static [u8];
pub(super) type StoredHead = (u64, Option<(u64, u64)>, [u8; 16]);
pub(super) type StoredRow<'a> = (u64, u64, [u8; 16], &'a [u8]);

pub(super) const HEADS: TableDefinition<Bytes, StoredHead> = TableDefinition::new("heads");
pub(super) const ROWS: TableDefinition<(Bytes, Bytes), StoredRow> = TableDefinition::new("rows");
/// An index of the groups by slot.
pub(super) const SLOTS: TableDefinition<(Slot, Bytes), ()> = TableDefinition::new("slots");
/// The checksum of the heads in each slot.
pub(super) const CHECKSUMS: TableDefinition<Slot, [u8; 16]> = TableDefinition::new("sums");
/// The slots that this master owns and has caught up on.
pub(super) const COVERED: TableDefinition<Slot, ()> = TableDefinition::new("covered");
/// The disk space that each group's rows use.
pub(super) const SIZES: TableDefinition<Bytes, u64> = TableDefinition::new("sizes");

/// One change in a write. Group names and keys are at most 255 bytes each.
#[derive(Debug, Clone)]
pub(crate) struct Change {
    group: Vec<u8>,
    edit: Edit,
}

#[derive(Debug, Clone)]
enum Edit {
    Put { key: Vec<u8>, version: Option<Version>, value: Vec<u8> },
    Delete(Version),
    Touch,
}

impl Change {
    /// Replaces a row. Its version is the current time, or just above the local version if that is
    /// higher.
    pub(crate) fn put(group: &[u8], key: &[u8], value: Vec<u8>) -> Self {
        Self { group: group.into(), edit: Edit::Put { key: key.into(), version: None, value } }
    }

    /// Replaces a row on every replica that has a lower version of it.
    pub(crate) fn put_at(group: &[u8], key: &[u8], version: Version, value: Vec<u8>) -> Self {
        let edit = Edit::Put { key: key.into(), version: Some(version), value };
        Self { group: group.into(), edit }
    }

    /// Deletes the group's rows up to a version, including any that arrive later. The tombstone is
    /// kept for as long as the group would have been.
    pub(crate) fn delete(group: &[u8], through: Version) -> Self {
        Self { group: group.into(), edit: Edit::Delete(through) }
    }

    /// Removes a whole group, leaving a short-lived tombstone.
    pub(crate) fn evict(group: &[u8]) -> Self {
        Self::delete(group, EVICTED)
    }

    /// Postpones the group's expiry.
    pub(super) fn touch(group: &[u8]) -> Self {
        Self { group: group.into(), edit: Edit::Touch }
    }

    fn check(&self) -> Result<()> {
        let (key, value) = match &self.edit {
            Edit::Put { key, value, .. } => (key.len(), value.len()),
            _ => (0, 0),
        };
        ensure!(self.group.len().max(key) <= limits::NAME_BYTES, "a row's name is too long");
        ensure!(value <= MAX_VALUE_BYTES, "a row has {value} bytes, and the limit is 5 MiB");
        Ok(())
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct ExpiryCutoff {
    /// Groups last written before this have expired. It is 0 if the bank has no expiry.
    pub(super) touched: Timestamp,
    pub(super) now: Timestamp,
}

impl ExpiryCutoff {
    pub(super) fn is_expired(self, head: &GroupHead) -> bool {
        let is_old_tombstone = || self.now.since(Timestamp(head.touched)) > EVICTION_TOMBSTONE_TTL;
        head.touched < self.touched.0 || (head.floor == Some(EVICTED) && is_old_tombstone())
    }
}

pub(super) struct Store {
    pub(super) database: Database,
    /// If set, values are [`encrypted`](super::encrypted) on disk.
    encryption_key: Option<SealKey>,
    /// The total size of all groups.
    bytes: AtomicU64,
}

impl Store {
    pub(super) fn open(storage: Storage) -> Result<Self> {
        let mut bytes = 0;
        let database = Database::open(storage, FORMAT, |transaction, version| {
            transaction.open_table(COVERED)?;
            let mut tables = Tables::open(transaction, None)?;
            if version < 2 {
                tables.measure_groups()?;
            }
            for entry in tables.sizes.iter()? {
                bytes += entry?.1.value();
            }
            Ok(())
        })?;
        Ok(Self { database, encryption_key: None, bytes: bytes.into() })
    }

    pub(super) fn encrypted_with(self, key: SealKey) -> Self {
        Self { encryption_key: Some(key), ..self }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Snapshot) -> Result<T>) -> Result<T> {
        self.database
            .read(|transaction| read(&Snapshot::open(transaction, self.encryption_key.as_ref())?))
    }

    /// Returns the rows that changed. An empty key means that the group's head changed.
    pub(super) fn write(&self, changes: Vec<Change>, now: Timestamp) -> Result<Vec<RowId>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for change in changes {
            change.check()?;
            groups.entry(change.group).or_default().push(change.edit);
        }
        self.change(|tables| {
            let mut row_ids = Vec::new();
            for (group, edits) in groups {
                let before = tables.head(&group)?;
                let (mut head, earlier) = (before.unwrap_or_default(), row_ids.len());
                for edit in edits {
                    let key = tables.edit(&group, &mut head, edit, now)?;
                    let row_id =
                        |key: Vec<u8>| RowId { group: group.clone().into(), key: key.into() };
                    row_ids.extend(key.map(row_id));
                }
                if row_ids.len() > earlier {
                    head.touched = head.touched.max(now.0);
                    tables.save(&group, before, Some(head))?;
                }
            }
            Ok(row_ids)
        })
    }

    /// Merges rows from another master, skipping expired groups.
    pub(super) fn merge(
        &self,
        row_batches: &[RowBatch],
        expiry_cutoff: ExpiryCutoff,
    ) -> Result<()> {
        self.change(|tables| {
            for RowBatch { group, head: remote, rows } in row_batches {
                let before = tables.head(group)?;
                let mut head = before.unwrap_or_default();
                head.touched = head.touched.max(remote.touched);
                if expiry_cutoff
                    .is_expired(&GroupHead { floor: head.floor.max(remote.floor), ..head })
                {
                    continue;
                }
                tables.raise_floor(group, &mut head, remote.floor)?;
                for row in rows {
                    if RowStamp::new(&row.key, row.stamp.0, &row.value) == row.stamp {
                        tables.put(group, &mut head, &row.key, row.stamp, &row.value)?;
                    } else {
                        tracing::warn!("skipped a row that is damaged on a peer's disk");
                    }
                }
                tables.save(group, before, Some(head))?;
            }
            Ok(())
        })
    }

    /// Removes these groups without a tombstone. Skips any whose head no longer equals the given
    /// one.
    pub(super) fn remove_groups(&self, groups: &[(Vec<u8>, GroupHead)]) -> Result<()> {
        if groups.is_empty() {
            return Ok(());
        }
        self.change(|tables| {
            for (group, head) in groups {
                if tables.head(group)? == Some(*head) {
                    let end = successor(group);
                    tables.rows.retain_in((&**group, &[][..])..(&*end, &[][..]), |_, _| false)?;
                    tables.resize(group, |_| 0)?;
                    tables.save(group, Some(*head), None)?;
                }
            }
            Ok(())
        })
    }

    pub(super) fn set_covered(&self, slots: &BTreeSet<Slot>) -> Result<()> {
        self.database.write(|transaction| {
            let mut table = transaction.open_table(COVERED)?;
            table.retain(|slot, ()| slots.contains(&slot))?;
            slots.iter().try_for_each(|slot| Ok(table.insert(slot, ()).map(drop)?))
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Tables<'_>) -> Result<T>) -> Result<T> {
        let (outcome, growth) = self.database.write(|transaction| {
            let mut tables = Tables::open(transaction, self.encryption_key.as_ref())?;
            Ok((change(&mut tables)?, tables.growth))
        })?;
        // The addition wraps, so a negative `growth` subtracts.
        self.bytes.fetch_add(growth as u64, Ordering::Relaxed);
        Ok(outcome)
    }
}

struct Tables<'a> {
    encryption_key: Option<&'a SealKey>,
    heads: Table<'a, Bytes, StoredHead>,
    rows: Table<'a, (Bytes, Bytes), StoredRow<'static>>,
    slots: Table<'a, (Slot, Bytes), ()>,
    checksums: Table<'a, Slot, [u8; 16]>,
    sizes: Table<'a, Bytes, u64>,
    /// The net change in size made by this transaction, in bytes.
    growth: i64,
}

impl<'a> Tables<'a> {
    fn open(
        transaction: &'a WriteTransaction,
        encryption_key: Option<&'a SealKey>,
    ) -> Result<Self> {
        Ok(Self {
            encryption_key,
            heads: transaction.open_table(HEADS)?,
            rows: transaction.open_table(ROWS)?,
            slots: transaction.open_table(SLOTS)?,
            checksums: transaction.open_table(CHECKSUMS)?,
            sizes: transaction.open_table(SIZES)?,
            growth: 0,
        })
    }

    /// Fills in the sizes table, which format version 1 did not have.
    fn measure_groups(&mut self) -> Result<()> {
        for entry in self.rows.iter()? {
            let (row_id, row) = entry?;
            let group = row_id.value().0;
            let before = self.sizes.get(group)?.map_or(0, |it| it.value());
            self.sizes.insert(group, before + size_on_disk(row.value().3.len()))?;
        }
        Ok(())
    }

    fn resize(&mut self, group: &[u8], resize: impl FnOnce(u64) -> u64) -> Result<()> {
        let before = self.sizes.get(group)?.map_or(0, |it| it.value());
        let after = resize(before);
        self.growth += after as i64 - before as i64;
        match after {
            0 => self.sizes.remove(group)?,
            _ => self.sizes.insert(group, after)?,
        };
        Ok(())
    }

    fn head(&self, group: &[u8]) -> Result<Option<GroupHead>> {
        Ok(self.heads.get(group)?.map(|stored| head(stored.value())))
    }

    fn stamp(&self, group: &[u8], key: &[u8]) -> Result<Option<RowStamp>> {
        Ok(self.rows.get((group, key))?.map(|stored| stamp(stored.value())))
    }

    /// Returns the changed row's key, an empty key if only the head changed, or `None` if nothing
    /// did.
    fn edit(
        &mut self,
        group: &[u8],
        head: &mut GroupHead,
        edit: Edit,
        now: Timestamp,
    ) -> Result<Option<Vec<u8>>> {
        Ok(match edit {
            Edit::Put { key, version, value } => {
                let version = match version {
                    Some(version) => version,
                    None => {
                        let Version(major, minor) =
                            self.stamp(group, &key)?.map(|current| current.0).unwrap_or_default();
                        Version(major, now.0.max(minor.saturating_add(1)))
                    }
                };
                self.put(group, head, &key, RowStamp::new(&key, version, &value), &value)?
                    .then_some(key)
            }
            Edit::Delete(through) => self.raise_floor(group, head, Some(through))?.then(Vec::new),
            Edit::Touch => Some(Vec::new()),
        })
    }

    fn put(
        &mut self,
        group: &[u8],
        head: &mut GroupHead,
        key: &[u8],
        new: RowStamp,
        value: &[u8],
    ) -> Result<bool> {
        let current = self.stamp(group, key)?;
        if Some(new.0) <= head.floor || Some(new) <= current {
            return Ok(false);
        }
        let RowStamp(Version(major, minor), hash) = new;
        let encrypted = self.encryption_key.map(|encryption_key| encryption_key.seal(group, value));
        let value = encrypted.as_deref().unwrap_or(value);
        let replaced = self.rows.insert((group, key), (major, minor, hash.0, value))?;
        let freed = replaced.map_or(0, |row| size_on_disk(row.value().3.len()));
        self.resize(group, |bytes| bytes + size_on_disk(value.len()) - freed)?;
        current.into_iter().chain([new]).for_each(|stamp| head.checksum ^= stamp.1);
        Ok(true)
    }

    fn raise_floor(
        &mut self,
        group: &[u8],
        head: &mut GroupHead,
        to: Option<Version>,
    ) -> Result<bool> {
        if to <= head.floor {
            return Ok(false);
        }
        head.floor = to;
        let (end, mut freed) = (successor(group), 0);
        self.rows.retain_in((group, &[][..])..(&*end, &[][..]), |_, stored| {
            let RowStamp(version, hash) = stamp(stored);
            if Some(version) <= to {
                head.checksum ^= hash;
                freed += size_on_disk(stored.3.len());
            }
            Some(version) > to
        })?;
        self.resize(group, |bytes| bytes - freed)?;
        Ok(true)
    }

    fn save(
        &mut self,
        group: &[u8],
        before: Option<GroupHead>,
        after: Option<GroupHead>,
    ) -> Result<()> {
        let slot = slot_of(group);
        match after {
            _ if after == before => return Ok(()),
            Some(GroupHead { touched, floor, checksum }) => {
                let floor = floor.map(|Version(major, minor)| (major, minor));
                if self.heads.insert(group, (touched, floor, checksum.0))?.is_none() {
                    self.slots.insert((slot, group), ())?;
                }
            }
            None => {
                self.heads.remove(group)?;
                self.slots.remove((slot, group))?;
            }
        }
        let mut checksum =
            self.checksums.get(slot)?.map_or(Checksum::ZERO, |stored| Checksum(stored.value()));
        for GroupHead { touched, floor, checksum: rows } in before.into_iter().chain(after) {
            checksum ^= Checksum::of(&[group, &codec::encode(&(touched, floor, rows))]);
        }
        match checksum {
            Checksum::ZERO => self.checksums.remove(slot)?,
            _ => self.checksums.insert(slot, checksum.0)?,
        };
        Ok(())
    }
}

/// redb gives a large row its own page, whose size is a power of two.
pub(crate) fn size_on_disk(value_bytes: usize) -> u64 {
    match value_bytes + ROW_OVERHEAD {
        small @ ..2048 => small as u64,
        large => large.next_power_of_two() as u64,
    }
}

pub(super) fn head((touched, floor, checksum): StoredHead) -> GroupHead {
    GroupHead {
        touched,
        floor: floor.map(|(major, minor)| Version(major, minor)),
        checksum: Checksum(checksum),
    }
}

pub(super) fn stamp((major, minor, hash, _): StoredRow<'_>) -> RowStamp {
    RowStamp(Version(major, minor), Checksum(hash))
}

/// The smallest name that sorts after `name`.
pub(super) fn successor(name: &[u8]) -> Vec<u8> {
    [name, &[0]].concat()
}
