//! On-disk record of the reactions that have started, and their returns.
//!
//! The oldest keys are evicted, and the *horizon* advances to the last evicted key. No reaction at
//! or before the horizon runs, so neither a clock change nor a flood of events can make one run
//! twice.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::clock::Timestamp;
use brine_runtime::storage::{self, Format};
use brine_wire::minion::reactions::{MAX_EVENT_AGE, ReactionKey};
use redb::{
    Database, ReadableTable, ReadableTableMetadata, Table, TableDefinition, WriteTransaction,
};

const FORMAT: Format = Format::REACTIONS;

type Key = [u8; 24];

/// The key of each started reaction, with its retcode once it has returned.
const KEYS: TableDefinition<Key, Option<i32>> = TableDefinition::new("keys");
const RETURNS: TableDefinition<Key, &[u8]> = TableDefinition::new("returns");
/// The horizon, and the total size of the stored returns.
const TOTALS: TableDefinition<(), (Key, u64)> = TableDefinition::new("totals");

/// A day longer than the masters' longest delay, to allow for clock skew and held jobs.
const RETENTION: Duration = Duration::from_secs(MAX_EVENT_AGE.as_secs() + 24 * 60 * 60);

const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60 * 60);

/// The most expired keys that one write removes, to keep it fast.
const MAX_EXPIRED_PER_WRITE: usize = 256;

/// The storage overhead of a return, in addition to its JSON.
const ROW_OVERHEAD_BYTES: u64 = 64;

const CACHE_BYTES: usize = 1 << 20;

pub(super) const LIMITS: Limits = Limits { keys: 2_000_000, return_bytes: 64 << 20 };

#[derive(Clone, Copy)]
pub(super) struct Limits {
    keys: u64,
    return_bytes: u64,
}

pub(super) enum StoreOp {
    Begin(Vec<ReactionKey>),
    End(Vec<(ReactionKey, RunOutcome)>),
}

pub(super) enum RunOutcome {
    /// The retcode, and the return as JSON unless it is too large to store.
    Returned(i32, Option<Vec<u8>>),
    NotRun,
}

#[derive(Debug, PartialEq)]
pub(super) enum ReactionStatus {
    New,
    /// The retcode, and the return as JSON unless it was evicted.
    Returned(i32, Option<Vec<u8>>),
    /// The reaction started but never returned.
    Interrupted,
    /// The key is at or before the horizon.
    TooOld,
}

pub(super) struct ReactionStore {
    path: PathBuf,
    limits: Limits,
    floor: Key,
    /// `None` before the first write, and after a failed write, when redb must reopen the file.
    database: Option<Database>,
}

struct Tables<'t> {
    keys: Table<'t, Key, Option<i32>>,
    returns: Table<'t, Key, &'static [u8]>,
    horizon: Key,
    bytes: u64,
}

impl ReactionStore {
    pub(super) fn new(path: PathBuf, limits: Limits) -> Self {
        Self { path, limits, floor: Key::default(), database: None }
    }

    /// Rejects reactions to events from well before the minion was installed. A master that was
    /// offline replays such events, and matches targets that did not exist at the time.
    pub(super) fn ignore_before_install(self, installed_at: Duration) -> Self {
        Self { floor: ReactionKey::first_at(installed_at.saturating_sub(MAX_CLOCK_SKEW)).0, ..self }
    }

    /// Applies all operations in one transaction. For each `Begin`, returns the previous status of
    /// its keys.
    pub(super) fn apply(
        &mut self,
        ops: Vec<StoreOp>,
        now: Timestamp,
    ) -> Result<Vec<Vec<ReactionStatus>>> {
        let write = || {
            let database = self.database.take().map_or_else(|| self.open(), Ok)?;
            let mut transaction = database.begin_write()?;
            transaction.set_two_phase_commit(true);
            let results = self.write(&transaction, ops, now)?;
            transaction.commit()?;
            self.database = Some(database);
            anyhow::Ok(results)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn open(&self) -> Result<Database> {
        storage::open_verified(CACHE_BYTES, |builder| storage::open_or_create(builder, &self.path))
    }

    fn write(
        &self,
        transaction: &WriteTransaction,
        ops: Vec<StoreOp>,
        now: Timestamp,
    ) -> Result<Vec<Vec<ReactionStatus>>> {
        let mut version = transaction.open_table(storage::VERSIONS)?;
        let found = version.get(FORMAT.name)?.map(|it| it.value());
        match found {
            Some(found) => FORMAT.check(found)?,
            None => drop(version.insert(FORMAT.name, FORMAT.version)?),
        }
        let mut totals = transaction.open_table(TOTALS)?;
        let (horizon, bytes) = totals.get(())?.map(|row| row.value()).unwrap_or_default();
        let (keys, returns) = (transaction.open_table(KEYS)?, transaction.open_table(RETURNS)?);
        let mut tables = Tables { keys, returns, horizon: horizon.max(self.floor), bytes };
        let results = ops.into_iter().map(|op| match op {
            StoreOp::Begin(keys) => keys.into_iter().map(|key| tables.begin(key.0)).collect(),
            StoreOp::End(outcomes) => {
                outcomes.into_iter().try_for_each(|(key, outcome)| tables.end(key.0, outcome))?;
                Ok(Vec::new())
            }
        });
        let results = results.collect::<Result<_>>()?;
        let oldest = ReactionKey::first_at(Duration::from_micros(now.0).saturating_sub(RETENTION));
        tables.trim(self.limits, oldest.0)?;
        totals.insert((), (tables.horizon, tables.bytes))?;
        Ok(results)
    }
}

impl Tables<'_> {
    fn begin(&mut self, key: Key) -> Result<ReactionStatus> {
        let known = self.keys.get(key)?.map(|retcode| retcode.value());
        Ok(match known {
            Some(Some(retcode)) => ReactionStatus::Returned(
                retcode,
                self.returns.get(key)?.map(|it| it.value().to_vec()),
            ),
            Some(None) => ReactionStatus::Interrupted,
            None if key <= self.horizon => ReactionStatus::TooOld,
            None => self.keys.insert(key, None).map(|_| ReactionStatus::New)?,
        })
    }

    fn end(&mut self, key: Key, outcome: RunOutcome) -> Result<()> {
        match outcome {
            _ if key <= self.horizon => {}
            RunOutcome::NotRun => drop(self.keys.remove(key)?),
            RunOutcome::Returned(retcode, json) => {
                self.keys.insert(key, Some(retcode))?;
                if let Some(json) = json {
                    self.returns.insert(key, json.as_slice())?;
                    self.bytes += ROW_OVERHEAD_BYTES + json.len() as u64;
                }
            }
        }
        Ok(())
    }

    fn trim(&mut self, limits: Limits, oldest: Key) -> Result<()> {
        for removed in 0.. {
            let Some(key) = self.keys.first()?.map(|(key, _)| key.value()) else { break };
            if self.keys.len()? <= limits.keys
                && (key >= oldest || removed >= MAX_EXPIRED_PER_WRITE)
            {
                break;
            }
            self.keys.remove(key)?;
            self.horizon = key;
        }
        loop {
            let first = self.returns.first()?.map(|(key, json)| (key.value(), json.value().len()));
            let Some((key, bytes)) = first else { return Ok(()) };
            if key > self.horizon && self.bytes <= limits.return_bytes {
                return Ok(());
            }
            self.returns.remove(key)?;
            self.bytes = self.bytes.saturating_sub(ROW_OVERHEAD_BYTES + bytes as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(second: u64) -> ReactionKey {
        ReactionKey::first_at(Duration::from_secs(second)).derive("rule")
    }

    fn begin(store: &mut ReactionStore, seconds: &[u64], now: Duration) -> Vec<ReactionStatus> {
        let op = StoreOp::Begin(seconds.iter().copied().map(key).collect());
        store.apply(vec![op], Timestamp(now.as_micros() as u64)).unwrap().remove(0)
    }

    #[test]
    fn an_event_from_before_the_minion_was_set_up_runs_nothing() {
        let (dir, now) = (tempfile::tempdir().unwrap(), Duration::from_secs(10_000));
        let mut store =
            ReactionStore::new(dir.path().join("reactions"), LIMITS).ignore_before_install(now);
        assert_eq!(
            begin(&mut store, &[6000, 7000], now),
            [ReactionStatus::TooOld, ReactionStatus::New]
        );
    }

    #[test]
    fn returns_are_evicted_before_keys_and_an_evicted_key_is_never_new_again() {
        let dir = tempfile::tempdir().unwrap();
        let open = || {
            ReactionStore::new(dir.path().join("reactions"), Limits { keys: 3, return_bytes: 100 })
        };
        let (mut store, now) = (open(), Duration::ZERO);
        assert!(begin(&mut store, &[1, 2, 3, 4], now).iter().all(|it| *it == ReactionStatus::New));
        let outcomes =
            [2, 3].map(|n| (key(n), RunOutcome::Returned(n as i32, Some(b"true".into()))));
        store.apply(vec![StoreOp::End(outcomes.into())], Timestamp(0)).unwrap();
        drop(store);
        let expected = [
            ReactionStatus::TooOld,
            ReactionStatus::Returned(2, None),
            ReactionStatus::Returned(3, Some(b"true".into())),
            ReactionStatus::Interrupted,
        ];
        assert_eq!(begin(&mut open(), &[1, 2, 3, 4], now), expected);
    }

    #[test]
    fn a_clock_that_jumps_ahead_and_back_neither_repeats_a_run_nor_stops_later_ones() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = ReactionStore::new(dir.path().join("reactions"), LIMITS);
        assert_eq!(begin(&mut store, &[5], 100 * RETENTION), [ReactionStatus::New]);
        assert_eq!(
            begin(&mut store, &[5, 6], Duration::ZERO),
            [ReactionStatus::TooOld, ReactionStatus::New]
        );
    }
}
