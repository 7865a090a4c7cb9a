//! The keys of the reactions that have been started, and their returns, on disk.
//!
//! The oldest keys make room, and the *horizon* moves past them. Nothing up to the horizon is run,
//! so no clock and no flood can make a reaction run twice.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_common::clock::Timestamp;
use brine_common::stored::{self, Format};
use brine_wire::reactions::{LONGEST_DELAY, ReactionKey};
use redb::{
    Database, ReadableTable, ReadableTableMetadata, Table, TableDefinition, WriteTransaction,
};

const FORMAT: Format = Format::REACTIONS;

type Key = [u8; 24];

/// Each with its retcode, once it has returned.
const KEYS: TableDefinition<Key, Option<i32>> = TableDefinition::new("keys");
const RETURNS: TableDefinition<Key, &[u8]> = TableDefinition::new("returns");
/// The horizon, and the size of the returns.
const TOTALS: TableDefinition<(), (Key, u64)> = TableDefinition::new("totals");

/// A day more than masters wait, for clocks that differ and jobs that are held.
const LIFETIME: Duration = Duration::from_secs(LONGEST_DELAY.as_secs() + 24 * 60 * 60);

const CLOCKS_DIFFER: Duration = Duration::from_secs(60 * 60);

/// How many keys that are merely old one write removes, so that it stays quick.
const EXPIRING: usize = 256;

/// What a return takes beside its JSON.
const ROW_BYTES: u64 = 64;

const CACHE_BYTES: usize = 1 << 20;

pub(super) const BOUNDS: Bounds = Bounds { keys: 2_000_000, return_bytes: 64 << 20 };

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    keys: u64,
    return_bytes: u64,
}

pub(super) enum Entry {
    Begin(Vec<ReactionKey>),
    End(Vec<(ReactionKey, Ending)>),
}

pub(super) enum Ending {
    /// The retcode, and the return as JSON unless it is too large to keep.
    Returned(i32, Option<Vec<u8>>),
    NotRun,
}

#[derive(Debug, PartialEq)]
pub(super) enum Standing {
    New,
    /// The retcode, and the return as JSON if it is still kept.
    Returned(i32, Option<Vec<u8>>),
    /// It was started, and has not returned.
    CutOff,
    /// It lies behind the horizon.
    TooOld,
}

pub(super) struct KeyBook {
    path: PathBuf,
    bounds: Bounds,
    floor: Key,
    /// None before the first write and after a failed one, when redb must open the file again.
    database: Option<Database>,
}

struct Pages<'t> {
    keys: Table<'t, Key, Option<i32>>,
    returns: Table<'t, Key, &'static [u8]>,
    horizon: Key,
    bytes: u64,
}

impl KeyBook {
    pub(super) fn new(path: PathBuf, bounds: Bounds) -> Self {
        Self { path, bounds, floor: Key::default(), database: None }
    }

    /// Has it run nothing for an event from well before the minion was set up. A master that was
    /// away reads such events, and finds targets that did not exist then.
    pub(super) fn since(self, set_up: Duration) -> Self {
        Self { floor: ReactionKey::first_at(set_up.saturating_sub(CLOCKS_DIFFER)).0, ..self }
    }

    /// Makes all the entries or none, and answers each beginning with where its keys stood.
    pub(super) fn enter(
        &mut self,
        entries: Vec<Entry>,
        now: Timestamp,
    ) -> Result<Vec<Vec<Standing>>> {
        let write = || {
            let database = self.database.take().map_or_else(|| self.open(), Ok)?;
            let mut transaction = database.begin_write()?;
            transaction.set_two_phase_commit(true);
            let answers = self.write(&transaction, entries, now)?;
            transaction.commit()?;
            self.database = Some(database);
            anyhow::Ok(answers)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn open(&self) -> Result<Database> {
        stored::open_whole(CACHE_BYTES, |builder| stored::open_or_make(builder, &self.path))
    }

    fn write(
        &self,
        transaction: &WriteTransaction,
        entries: Vec<Entry>,
        now: Timestamp,
    ) -> Result<Vec<Vec<Standing>>> {
        let mut version = transaction.open_table(stored::VERSIONS)?;
        let found = version.get(FORMAT.name)?.map(|it| it.value());
        match found {
            Some(found) => FORMAT.check(found)?,
            None => drop(version.insert(FORMAT.name, FORMAT.version)?),
        }
        let mut totals = transaction.open_table(TOTALS)?;
        let (horizon, bytes) = totals.get(())?.map(|row| row.value()).unwrap_or_default();
        let (keys, returns) = (transaction.open_table(KEYS)?, transaction.open_table(RETURNS)?);
        let mut pages = Pages { keys, returns, horizon: horizon.max(self.floor), bytes };
        let answers = entries.into_iter().map(|entry| match entry {
            Entry::Begin(keys) => keys.into_iter().map(|key| pages.begin(key.0)).collect(),
            Entry::End(endings) => {
                endings.into_iter().try_for_each(|(key, ending)| pages.end(key.0, ending))?;
                Ok(Vec::new())
            }
        });
        let answers = answers.collect::<Result<_>>()?;
        let oldest = ReactionKey::first_at(Duration::from_micros(now.0).saturating_sub(LIFETIME));
        pages.trim(self.bounds, oldest.0)?;
        totals.insert((), (pages.horizon, pages.bytes))?;
        Ok(answers)
    }
}

impl Pages<'_> {
    fn begin(&mut self, key: Key) -> Result<Standing> {
        let known = self.keys.get(key)?.map(|retcode| retcode.value());
        Ok(match known {
            Some(Some(retcode)) => {
                Standing::Returned(retcode, self.returns.get(key)?.map(|it| it.value().to_vec()))
            }
            Some(None) => Standing::CutOff,
            None if key <= self.horizon => Standing::TooOld,
            None => self.keys.insert(key, None).map(|_| Standing::New)?,
        })
    }

    fn end(&mut self, key: Key, ending: Ending) -> Result<()> {
        match ending {
            _ if key <= self.horizon => {}
            Ending::NotRun => drop(self.keys.remove(key)?),
            Ending::Returned(retcode, json) => {
                self.keys.insert(key, Some(retcode))?;
                if let Some(json) = json {
                    self.returns.insert(key, json.as_slice())?;
                    self.bytes += ROW_BYTES + json.len() as u64;
                }
            }
        }
        Ok(())
    }

    fn trim(&mut self, bounds: Bounds, oldest: Key) -> Result<()> {
        for removed in 0.. {
            let Some(key) = self.keys.first()?.map(|(key, _)| key.value()) else { break };
            if self.keys.len()? <= bounds.keys && (key >= oldest || removed >= EXPIRING) {
                break;
            }
            self.keys.remove(key)?;
            self.horizon = key;
        }
        loop {
            let first = self.returns.first()?.map(|(key, json)| (key.value(), json.value().len()));
            let Some((key, bytes)) = first else { return Ok(()) };
            if key > self.horizon && self.bytes <= bounds.return_bytes {
                return Ok(());
            }
            self.returns.remove(key)?;
            self.bytes = self.bytes.saturating_sub(ROW_BYTES + bytes as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(second: u64) -> ReactionKey {
        ReactionKey::first_at(Duration::from_secs(second)).and("rule")
    }

    fn begin(book: &mut KeyBook, seconds: &[u64], now: Duration) -> Vec<Standing> {
        let entry = Entry::Begin(seconds.iter().copied().map(key).collect());
        book.enter(vec![entry], Timestamp(now.as_micros() as u64)).unwrap().remove(0)
    }

    #[test]
    fn an_event_from_before_the_minion_was_set_up_runs_nothing() {
        let (dir, now) = (tempfile::tempdir().unwrap(), Duration::from_secs(10_000));
        let mut book = KeyBook::new(dir.path().join("book"), BOUNDS).since(now);
        assert_eq!(begin(&mut book, &[6000, 7000], now), [Standing::TooOld, Standing::New]);
    }

    #[test]
    fn returns_make_room_before_keys_and_a_key_that_made_room_is_never_new_again() {
        let dir = tempfile::tempdir().unwrap();
        let open = || KeyBook::new(dir.path().join("book"), Bounds { keys: 3, return_bytes: 100 });
        let (mut book, now) = (open(), Duration::ZERO);
        assert!(begin(&mut book, &[1, 2, 3, 4], now).iter().all(|it| *it == Standing::New));
        let endings = [2, 3].map(|n| (key(n), Ending::Returned(n as i32, Some(b"true".into()))));
        book.enter(vec![Entry::End(endings.into())], Timestamp(0)).unwrap();
        drop(book);
        let expected = [
            Standing::TooOld,
            Standing::Returned(2, None),
            Standing::Returned(3, Some(b"true".into())),
            Standing::CutOff,
        ];
        assert_eq!(begin(&mut open(), &[1, 2, 3, 4], now), expected);
    }

    #[test]
    fn a_clock_that_jumps_ahead_and_back_neither_repeats_a_run_nor_stops_later_ones() {
        let dir = tempfile::tempdir().unwrap();
        let mut book = KeyBook::new(dir.path().join("book"), BOUNDS);
        assert_eq!(begin(&mut book, &[5], 100 * LIFETIME), [Standing::New]);
        assert_eq!(begin(&mut book, &[5, 6], Duration::ZERO), [Standing::TooOld, Standing::New]);
    }
}
