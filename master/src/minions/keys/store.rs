//! The key entries of all minion ids, in memory and on disk.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::Result;
use brine_runtime::database::Database;
use brine_runtime::storage::Format;
use brine_wire::peer::messages::Decision;
use brine_wire::{Epoch, MinionId, codec};
use redb::{ReadableTable, TableDefinition};

use super::rules::KeyEntry;
use crate::data_dir::stamp;

const FORMAT: Format = Format::KEYS;
const ENTRIES: TableDefinition<&str, &[u8]> = TableDefinition::new("accounts");
/// Counters and flags, by name. A missing one is 0.
const STATE: TableDefinition<&str, u64> = TableDefinition::new("state");

/// Incremented at each start and each revocation.
const REVISION: &str = "revision";
/// Nonzero while the keys come from a backup, which may be missing later revocations.
const UNCONFIRMED: &str = "unconfirmed";

/// Changes are made in memory, then saved or rolled back together.
pub(crate) struct KeyStore {
    database: Database,
    entries: BTreeMap<MinionId, KeyEntry>,
    /// The last saved value of each changed entry.
    unsaved: BTreeMap<MinionId, KeyEntry>,
    pending: usize,
    data: PathBuf,
    revision: u64,
    is_confirmed: bool,
}

impl KeyStore {
    pub(crate) fn open(data: &Path) -> Result<Self> {
        let database = Database::open(&data.join("keys.redb"), FORMAT, |transaction, _| {
            transaction.open_table(STATE)?;
            Ok(transaction.open_table(ENTRIES).map(drop)?)
        })?;
        let number = |name: &str| {
            database.read(|it| Ok(it.open_table(STATE)?.get(name)?.map_or(0, |it| it.value())))
        };
        let (revision, is_confirmed) = (number(REVISION)?, number(UNCONFIRMED)? == 0);
        let entries: BTreeMap<MinionId, KeyEntry> = database.read(|transaction| {
            let table = transaction.open_table(ENTRIES)?;
            let rows = table.iter()?.map(|row| {
                let (id, entry) = row?;
                Ok((id.value().parse()?, codec::decode(entry.value())?))
            });
            rows.collect()
        })?;
        let pending = entries.values().filter(|entry| entry.pending.is_some()).count();
        let (unsaved, data) = (BTreeMap::new(), data.to_owned());
        Ok(Self { database, entries, unsaved, pending, data, revision, is_confirmed })
    }

    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    pub(crate) fn bump_revision(&mut self) -> Result<()> {
        self.put(REVISION, self.revision + 1).map(|()| self.revision += 1)
    }

    /// Whether the keys are known to include every revocation.
    pub(crate) fn is_confirmed(&self) -> bool {
        self.is_confirmed
    }

    /// Marks the keys as restored from a backup.
    pub(crate) fn require_confirmation(&mut self) -> Result<()> {
        self.put(UNCONFIRMED, 1).map(|()| self.is_confirmed = false)
    }

    pub(super) fn confirm(&mut self) -> Result<()> {
        self.put(UNCONFIRMED, 0).map(|()| self.is_confirmed = true)
    }

    /// Merges the records of a newer copy of this store. Returns the ids whose accepted key is
    /// revoked as a result.
    pub(crate) fn merge_newer(&mut self, newer: &Self) -> Result<Vec<MinionId>> {
        let mut revoked = Vec::new();
        for (id, record) in newer.all().filter_map(|(id, it)| Some((id, it.record?))) {
            let before = self.get(id).accepted_key();
            self.change(id, |entry| entry.merge(record));
            if before.is_some() && before != self.get(id).accepted_key() {
                revoked.push(id.clone());
            }
        }
        self.save()?;
        self.confirm().map(|()| revoked)
    }

    /// The accepted minions, each with its epoch.
    pub(crate) fn epochs(&self) -> HashMap<MinionId, Epoch> {
        self.all().filter_map(|(id, entry)| Some((id.clone(), entry.accepted_epoch()?))).collect()
    }

    /// Whether any key was ever accepted or rejected.
    pub(crate) fn has_decisions(&self) -> bool {
        self.entries.values().any(|entry| entry.record.is_some())
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&MinionId, &KeyEntry)> {
        self.entries.iter()
    }

    pub(super) fn get(&self, id: &MinionId) -> KeyEntry {
        self.entries.get(id).copied().unwrap_or_default()
    }

    pub(super) fn pending(&self) -> usize {
        self.pending
    }

    pub(super) fn change<T>(
        &mut self,
        id: &MinionId,
        change: impl FnOnce(&mut KeyEntry) -> T,
    ) -> T {
        let before = self.get(id);
        let mut entry = before;
        let outcome = change(&mut entry);
        if entry != before {
            self.unsaved.entry(id.clone()).or_insert(before);
            self.set(id, entry);
        }
        outcome
    }

    /// Saves all changes, and returns the previous value of each changed entry. On an error, rolls
    /// them all back.
    pub(super) fn save(&mut self) -> Result<BTreeMap<MinionId, KeyEntry>> {
        let before = std::mem::take(&mut self.unsaved);
        if before.is_empty() {
            return Ok(before);
        }
        let revokes = before.iter().any(|(id, before)| {
            let now = self.get(id).record;
            let is_refusal = now.is_some_and(|it| it.decision != Decision::Accepted);
            now != before.record && (is_refusal || before.accepted_key().is_some())
        });
        let saved = self.database.write(|transaction| {
            if revokes {
                transaction.open_table(STATE)?.insert(REVISION, self.revision + 1)?;
            }
            let mut table = transaction.open_table(ENTRIES)?;
            for id in before.keys() {
                match self.entries.get(id) {
                    Some(entry) => table.insert(id.as_str(), codec::encode(entry).as_slice())?,
                    None => table.remove(id.as_str())?,
                };
            }
            Ok(())
        });
        if saved.is_err() {
            before.iter().for_each(|(id, entry)| self.set(id, *entry));
        }
        saved?;
        if revokes {
            self.revision += 1;
            if let Err(error) = stamp::update(&self.data, |it| it.keys_revision = self.revision) {
                tracing::warn!("{error:#}");
            }
        }
        Ok(before)
    }

    fn put(&self, name: &str, number: u64) -> Result<()> {
        self.database.write(|it| Ok(it.open_table(STATE)?.insert(name, number).map(drop)?))
    }

    fn set(&mut self, id: &MinionId, entry: KeyEntry) {
        let replaced = if entry == KeyEntry::default() {
            self.entries.remove(id)
        } else {
            self.entries.insert(id.clone(), entry)
        };
        self.pending += usize::from(entry.pending.is_some());
        self.pending -= usize::from(replaced.is_some_and(|old| old.pending.is_some()));
    }
}
