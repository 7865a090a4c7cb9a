//! The audit log on disk, and its retention.

use std::ops::Bound;
use std::path::Path;

use anyhow::{Context, Result};
use brine_runtime::database::Database;
use brine_runtime::storage::{self, Format};
use brine_wire::codec;
use brine_wire::peer::audit::{AuditBatch, AuditCursor};
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::entry::{Budget, Entry};

/// An entry's time and id.
pub(super) type Key = (u64, u64);

/// Each entry, with its `seq`.
const ENTRIES: TableDefinition<Key, (u64, &[u8])> = TableDefinition::new("entries");
/// By `seq`: the id of the commit that added an entry, and its key. Peers read in this order.
const ARRIVALS: TableDefinition<u64, (u64, Key)> = TableDefinition::new("arrivals");
/// The entries by budget and account.
const OWNED: TableDefinition<(u8, &str, Key), ()> = TableDefinition::new("owned");
/// The bytes of each budget and account.
const USAGE: TableDefinition<(u8, &str), u64> = TableDefinition::new("usage");
/// By member: how far its log has been copied.
const CURSORS: TableDefinition<&str, (u64, u64)> = TableDefinition::new("cursors");
const TOTALS: TableDefinition<(), &[u8]> = TableDefinition::new("totals");

/// The space that an entry takes in the indexes.
const ROW_OVERHEAD: u64 = 128;

const BATCH_BYTES: usize = 1 << 20;

/// How many more entries a commit may remove than it adds, so that it delays no action for long.
const MAX_REMOVALS: usize = 1000;

/// How many of an account's entries are evicted before the accounts are ranked again.
const EVICTION_STEP: usize = 32;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    last_seq: u64,
    /// For each budget.
    pub(super) bytes: [u64; 4],
    /// The time by which entries last expired.
    pub(super) clock: u64,
}

/// What a commit keeps.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    pub(super) clock: u64,
    /// Earlier entries have expired.
    pub(super) cutoff: u64,
    /// For each budget.
    pub(super) bytes: [u64; 4],
}

#[derive(Clone, Default)]
pub(super) struct Committed {
    pub(super) totals: Totals,
    /// The highest `seq` in the log.
    pub(super) end: u64,
    /// The time of the oldest entry.
    pub(super) oldest: Option<u64>,
    /// An account whose actions were removed for lack of room.
    pub(super) evicted: Option<String>,
}

pub(super) struct Store(Database);

impl Store {
    pub(super) fn open(path: &Path) -> Result<(Self, Committed)> {
        path.parent().map(storage::private_dir).transpose()?;
        let mut state = Committed::default();
        let database = Database::open(path, Format::AUDIT, |transaction, _| {
            transaction.open_table(CURSORS)?;
            state = Tables::open(transaction)?.finish(None)?;
            Ok(())
        })?;
        Ok((Self(database), state))
    }

    /// Adds the entries that are new, saves the cursors, and applies `retention`.
    pub(super) fn commit(
        &self,
        entries: &[ByteBuf],
        cursors: &[(String, AuditCursor)],
        retention: Option<Retention>,
    ) -> Result<Committed> {
        self.0.write(|transaction| {
            let (mut tables, commit) = (Tables::open(transaction)?, fastrand::u64(..));
            entries.iter().try_for_each(|entry| tables.add(entry, commit))?;
            for (member, cursor) in cursors {
                let mut table = transaction.open_table(CURSORS)?;
                table.insert(member.as_str(), (cursor.seq, cursor.commit))?;
            }
            let trim = |retention| tables.trim(retention, entries.len() + MAX_REMOVALS);
            let evicted = retention.map(trim).transpose()?.flatten();
            tables.finish(evicted)
        })
    }

    /// Visits the entries between two keys until `visit` returns false.
    pub(super) fn scan(
        &self,
        range: (Bound<Key>, Bound<Key>),
        newest_first: bool,
        mut visit: impl FnMut(Entry) -> Result<bool>,
    ) -> Result<()> {
        self.0.read(|transaction| {
            let table = transaction.open_table(ENTRIES)?;
            let mut rows = table.range(range)?;
            while let Some(row) = if newest_first { rows.next_back() } else { rows.next() } {
                let entry = codec::decode(row?.1.value().1)?;
                if !visit(entry)? {
                    break;
                }
            }
            Ok(())
        })
    }

    /// The entries that arrived after the cursor, or the first ones if it is not of this log.
    pub(super) fn read_batch(&self, after: Option<AuditCursor>) -> Result<AuditBatch> {
        self.0.read(|transaction| {
            let entries = transaction.open_table(ENTRIES)?;
            let arrivals = transaction.open_table(ARRIVALS)?;
            let commit = arrivals.get(after.map_or(0, |it| it.seq))?.map(|row| row.value().0);
            let until = after.filter(|cursor| Some(cursor.commit) == commit);
            let (mut batch, mut bytes) =
                (AuditBatch { entries: Vec::new(), until, more: false }, 0);
            for row in arrivals.range(until.map_or(0, |it| it.seq) + 1..)? {
                if bytes >= BATCH_BYTES {
                    batch.more = true;
                    break;
                }
                let (seq, row) = row?;
                let (commit, key) = row.value();
                let entry = entries.get(key)?.context("an entry is missing")?;
                bytes += entry.value().1.len();
                batch.entries.push(ByteBuf::from(entry.value().1));
                batch.until = Some(AuditCursor { seq: seq.value(), commit });
            }
            Ok(batch)
        })
    }

    /// The entries that this log does not have.
    pub(super) fn missing(&self, offered: Vec<ByteBuf>) -> Result<Vec<ByteBuf>> {
        self.0.read(|transaction| {
            let (table, mut missing) = (transaction.open_table(ENTRIES)?, Vec::new());
            for encoded in offered {
                if table.get(codec::decode::<Entry>(&encoded)?.key())?.is_none() {
                    missing.push(encoded);
                }
            }
            Ok(missing)
        })
    }

    pub(super) fn cursor(&self, member: &str) -> Result<Option<AuditCursor>> {
        self.0.read(|transaction| {
            let table = transaction.open_table(CURSORS)?;
            let row = table.get(member)?.map(|row| row.value());
            Ok(row.map(|(seq, commit)| AuditCursor { seq, commit }))
        })
    }
}

struct Tables<'t> {
    entries: Table<'t, Key, (u64, &'static [u8])>,
    arrivals: Table<'t, u64, (u64, Key)>,
    owned: Table<'t, (u8, &'static str, Key), ()>,
    usage: Table<'t, (u8, &'static str), u64>,
    saved_totals: Table<'t, (), &'static [u8]>,
    totals: Totals,
}

impl<'t> Tables<'t> {
    fn open(transaction: &'t WriteTransaction) -> Result<Self> {
        let saved_totals = transaction.open_table(TOTALS)?;
        let totals = saved_totals.get(())?.map(|row| codec::decode::<Totals>(row.value()));
        Ok(Self {
            entries: transaction.open_table(ENTRIES)?,
            arrivals: transaction.open_table(ARRIVALS)?,
            owned: transaction.open_table(OWNED)?,
            usage: transaction.open_table(USAGE)?,
            totals: totals.transpose()?.unwrap_or_default(),
            saved_totals,
        })
    }

    fn finish(mut self, evicted: Option<String>) -> Result<Committed> {
        self.saved_totals.insert((), codec::encode(&self.totals).as_slice())?;
        let end = self.arrivals.last()?.map_or(0, |(seq, _)| seq.value());
        let oldest = self.oldest()?.map(|(time, _)| time);
        Ok(Committed { totals: self.totals.clone(), end, oldest, evicted })
    }

    fn oldest(&self) -> Result<Option<Key>> {
        Ok(self.entries.first()?.map(|(key, _)| key.value()))
    }

    fn add(&mut self, encoded: &[u8], commit: u64) -> Result<()> {
        let entry: Entry = codec::decode(encoded)?;
        if self.entries.get(entry.key())?.is_some() {
            return Ok(());
        }
        self.totals.last_seq += 1;
        self.entries.insert(entry.key(), (self.totals.last_seq, encoded))?;
        self.arrivals.insert(self.totals.last_seq, (commit, entry.key()))?;
        self.owned.insert((entry.budget() as u8, entry.actor.account.as_str(), entry.key()), ())?;
        self.charge(&entry, (ROW_OVERHEAD + encoded.len() as u64) as i64)
    }

    fn remove(&mut self, key: Key) -> Result<()> {
        let (seq, entry, bytes) = {
            let row = self.entries.remove(key)?.context("an entry is missing")?;
            let (seq, encoded) = row.value();
            (seq, codec::decode::<Entry>(encoded)?, ROW_OVERHEAD + encoded.len() as u64)
        };
        self.arrivals.remove(seq)?;
        self.owned.remove((entry.budget() as u8, entry.actor.account.as_str(), key))?;
        self.charge(&entry, -(bytes as i64))
    }

    fn charge(&mut self, entry: &Entry, bytes: i64) -> Result<()> {
        let total = &mut self.totals.bytes[entry.budget() as usize];
        *total = total.saturating_add_signed(bytes);
        let owner = (entry.budget() as u8, entry.actor.account.as_str());
        let used = self.usage.get(owner)?.map_or(0, |row| row.value());
        match used.saturating_add_signed(bytes) {
            0 => drop(self.usage.remove(owner)?),
            used => drop(self.usage.insert(owner, used)?),
        }
        Ok(())
    }

    /// Removes expired entries, and then, in each full budget, the oldest of the largest account.
    /// One user's flood therefore removes none of another's entries.
    fn trim(&mut self, retention: Retention, max_removals: usize) -> Result<Option<String>> {
        self.totals.clock = retention.clock;
        for _ in 0..max_removals {
            let Some(key) = self.oldest()?.filter(|key| key.0 < retention.cutoff) else { break };
            self.remove(key)?;
        }
        let mut evicted = None;
        for budget in Budget::ALL {
            let (index, mut removals) = (budget as usize, 0);
            while self.totals.bytes[index] > retention.bytes[index] && removals < max_removals {
                let Some(account) = self.largest_account(budget)? else { break };
                for key in self.oldest_of(budget, &account)? {
                    if self.totals.bytes[index] > retention.bytes[index] {
                        self.remove(key)?;
                    }
                }
                removals += EVICTION_STEP;
                if budget == Budget::Actions {
                    evicted = Some(account);
                }
            }
        }
        Ok(evicted)
    }

    fn largest_account(&self, budget: Budget) -> Result<Option<String>> {
        let mut largest = None;
        for row in self.usage.range((budget as u8, "")..(budget as u8 + 1, ""))? {
            let (owner, bytes) = row?;
            largest = largest.max(Some((bytes.value(), owner.value().1.to_owned())));
        }
        Ok(largest.map(|(_, account)| account))
    }

    fn oldest_of(&self, budget: Budget, account: &str) -> Result<Vec<Key>> {
        let at = |key: Key| (budget as u8, account, key);
        let rows = self.owned.range(at((0, 0))..=at((u64::MAX, u64::MAX)))?;
        let mut keys = Vec::new();
        for row in rows.take(EVICTION_STEP) {
            keys.push(row?.0.value().2);
        }
        Ok(keys)
    }
}
