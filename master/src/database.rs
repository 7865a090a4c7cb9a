//! A redb file that knows its format's version and survives a failed write.

use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use anyhow::{Context, Result};
use brine_common::stored::{self, Format};
use redb::{ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};

const FORMAT: TableDefinition<&str, u32> = TableDefinition::new("format");

/// redb's own cache. The kernel's page cache holds the rest.
const CACHE_BYTES: usize = 4 << 20;

pub(crate) struct Database {
    path: PathBuf,
    /// `None` after a failed write: redb then refuses all work until the file is opened again.
    open: RwLock<Option<redb::Database>>,
}

impl Database {
    /// Opens or makes the file. `prepare` runs in a first write, to make the tables.
    pub(crate) fn open(
        path: &Path,
        format: Format,
        prepare: impl FnOnce(&WriteTransaction) -> Result<()>,
    ) -> Result<Self> {
        let database = Self { path: path.to_owned(), open: RwLock::new(None) };
        database.write(|transaction| {
            let mut table = transaction.open_table(FORMAT)?;
            let found = table.get(format.name)?.map(|version| version.value());
            format.check(found.unwrap_or(format.version))?;
            table.insert(format.name, format.version)?;
            prepare(transaction)
        })?;
        stored::sync_dir(path.parent().unwrap_or(path))?;
        Ok(database)
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        self.with(|database| read(&database.begin_read()?))
            .with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// Makes all of the changes or none, and returns once they are on disk.
    pub(crate) fn write<T>(&self, write: impl FnOnce(&WriteTransaction) -> Result<T>) -> Result<T> {
        let outcome = self.with(|database| {
            let transaction = database.begin_write()?;
            let value = write(&transaction)?;
            transaction.commit()?;
            Ok(value)
        });
        if outcome.is_err() {
            *self.open.write().unwrap_or_else(PoisonError::into_inner) = None;
        }
        outcome.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn with<T>(&self, work: impl FnOnce(&redb::Database) -> Result<T>) -> Result<T> {
        loop {
            if let Some(database) = &*self.open.read().unwrap_or_else(PoisonError::into_inner) {
                return work(database);
            }
            let mut open = self.open.write().unwrap_or_else(PoisonError::into_inner);
            if open.is_none() {
                stored::private_file().create(true).open(&self.path)?;
                *open = Some(redb::Builder::new().set_cache_size(CACHE_BYTES).create(&self.path)?);
            }
        }
    }
}
