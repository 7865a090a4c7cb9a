//! A redb wrapper that records the format version, recovers from failed writes, and never returns a
//! corrupt page.

mod file;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use anyhow::{Context, Result, ensure};
use redb::{Builder, ReadTransaction, ReadableDatabase, ReadableTable, WriteTransaction};

use crate::locked::Locked;
use crate::storage::{self, Format, OpenError};
use crate::{panics, writes};
use file::{Backend, CheckedFile};

/// A key in the versions table that marks the database as a backup copy.
const BACKUP_MARK: &str = "backup";

/// The formats whose writes may use the disk reserve. Raft is included because a cluster rejects a
/// key through Raft.
const RESERVE_USERS: [Format; 2] = [Format::KEYS, Format::RAFT];

static OPEN_FILES: Mutex<Vec<Weak<CheckedFile>>> = Mutex::new(Vec::new());

/// The size of redb's cache. The kernel's page cache does the rest.
const CACHE_BYTES: usize = 4 << 20;

/// Every write holds this lock shared, and [`freeze`] holds it exclusively.
static WRITE_GATE: RwLock<()> = RwLock::new(());

/// Blocks writes to every database in this process until the guard is dropped. The files are
/// crash-consistent meanwhile.
pub fn freeze() -> impl Sized {
    WRITE_GATE.write().unwrap_or_else(PoisonError::into_inner)
}

/// Describes each open database that is corrupt, deleted or replaced.
pub fn problems() -> Vec<String> {
    let problems = open_files().into_iter().filter_map(|file| {
        let why = file.check_undamaged().and_then(|()| file.check_not_replaced()).err()?;
        Some(format!("{}: {why}", file.path().display()))
    });
    problems.collect()
}

/// Reads every open database from disk, so that [`problems`] reports any corruption. Blocks writes
/// meanwhile.
pub fn scan_for_corruption() {
    let _frozen = freeze();
    open_files().into_iter().for_each(|file| drop(Backend(file).read_all()));
}

fn open_files() -> Vec<Arc<CheckedFile>> {
    OPEN_FILES.locked().iter().filter_map(Weak::upgrade).collect()
}

pub fn create_empty(path: &Path) -> Result<()> {
    storage::open_or_create(&Builder::new(), path)?;
    Ok(())
}

/// Verifies every page of a copied database and marks it as a backup.
pub fn verify_backup(path: &Path) -> Result<()> {
    let database =
        storage::open_verified(CACHE_BYTES, |builder| storage::open_or_create(builder, path))?;
    let mut transaction = database.begin_write()?;
    transaction.set_two_phase_commit(true);
    transaction.open_table(storage::VERSIONS)?.insert(BACKUP_MARK, 1)?;
    transaction.commit()?;
    Ok(database.close()?)
}

/// Whether the file is a backup copy that no master has opened yet.
pub fn is_from_backup(path: &Path) -> bool {
    let peek = || {
        let database = Builder::new().set_cache_size(0).open_read_only(path).ok()?;
        let table = database.begin_read().ok()?.open_table(storage::VERSIONS).ok()?;
        table.get(BACKUP_MARK).ok()?.map(drop)
    };
    matches!(panics::catch_silently(peek), Ok(Some(())))
}

/// Where a database is stored: a file, or a custom backend in tests.
pub struct Storage {
    name: PathBuf,
    /// Opens a custom backend. `None` means the file at `name`.
    opener: Option<Box<Opener>>,
    large: bool,
}

type Opener = dyn Fn(&Builder) -> Result<redb::Database, OpenError> + Send + Sync;

impl Storage {
    pub fn new(
        name: PathBuf,
        opener: impl Fn(&Builder) -> Result<redb::Database, OpenError> + Send + Sync + 'static,
    ) -> Self {
        Self { name, opener: Some(Box::new(opener)), large: false }
    }

    /// Enables quick repair: each write costs slightly more, but reopening after a failed write
    /// need not scan the whole file.
    pub fn large(self) -> Self {
        Self { large: true, ..self }
    }
}

impl<P: AsRef<Path> + ?Sized> From<&P> for Storage {
    fn from(path: &P) -> Self {
        Self { name: path.as_ref().to_owned(), opener: None, large: false }
    }
}

fn open_file(path: &Path, format: Format) -> Result<Arc<CheckedFile>> {
    if !path.try_exists()? {
        create_empty(path)?;
    }
    ensure!(path.metadata()?.len() > 0, "it is damaged: it is empty");
    let uses_reserve = RESERVE_USERS.iter().any(|it| it.name == format.name);
    let file = Arc::new(CheckedFile::open(path, uses_reserve)?);
    let mut files = OPEN_FILES.locked();
    files.retain(|file| file.strong_count() > 0);
    files.push(Arc::downgrade(&file));
    Ok(file)
}

pub struct Database {
    name: PathBuf,
    opener: Box<Opener>,
    large: bool,
    /// `None` after a failed read or write, because redb then refuses all work until it is
    /// reopened.
    open: RwLock<Option<redb::Database>>,
}

impl Database {
    /// Opens or creates the database. `prepare` creates the tables and migrates them from the
    /// version passed to it. It runs in the transaction that stores the new version, so a crash
    /// leaves either the old format or the new one.
    pub fn open(
        storage: impl Into<Storage>,
        format: Format,
        prepare: impl FnOnce(&WriteTransaction, u32) -> Result<()>,
    ) -> Result<Self> {
        let Storage { name, opener, large } = storage.into();
        let error_context = || format!("cannot open {}", name.display());
        let opener = match opener {
            Some(opener) => opener,
            None => {
                let file = open_file(&name, format).with_context(error_context)?;
                Box::new(move |builder: &Builder| -> Result<_, OpenError> {
                    file.check_undamaged().and_then(|()| file.check_not_replaced())?;
                    Ok(builder.create_with_backend(Backend(file.clone()))?)
                })
            }
        };
        let verified = storage::open_verified(CACHE_BYTES, &opener).with_context(error_context)?;
        let database = Self { name, opener, large, open: RwLock::new(Some(verified)) };
        database.write(|transaction| {
            let mut table = transaction.open_table(storage::VERSIONS)?;
            let found = table.get(format.name)?.map_or(format.version, |version| version.value());
            format.check(found)?;
            table.insert(format.name, format.version)?;
            table.remove(BACKUP_MARK)?;
            prepare(transaction, found)
        })?;
        Ok(database)
    }

    pub fn read<T>(&self, read: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<T> {
        let outcome = self.with_open(|database| read(&database.begin_read()?));
        // Do not wait for the lock: our own caller may hold it for reading. The last reader to fail
        // closes the database.
        if outcome.as_ref().is_err_and(is_storage_error)
            && let Ok(mut open) = self.open.try_write()
        {
            *open = None;
        }
        outcome.with_context(|| format!("cannot read {}", self.name.display()))
    }

    /// Runs `write` in one transaction and returns once it is durable.
    pub fn write<T>(&self, write: impl FnOnce(&WriteTransaction) -> Result<T>) -> Result<T> {
        let _writing = WRITE_GATE.read().unwrap_or_else(PoisonError::into_inner);
        let outcome = self.with_open(|database| {
            let mut transaction = database.begin_write()?;
            transaction.set_two_phase_commit(true);
            transaction.set_quick_repair(self.large);
            let value = write(&transaction)?;
            transaction.commit()?;
            Ok(value)
        });
        let outcome = outcome.with_context(|| format!("cannot write {}", self.name.display()));
        if outcome.is_err() {
            *self.open.write().unwrap_or_else(PoisonError::into_inner) = None;
        }
        writes::record(&self.name, outcome)
    }

    fn with_open<T>(&self, work: impl FnOnce(&redb::Database) -> Result<T>) -> Result<T> {
        loop {
            if let Some(database) = &*self.open.read().unwrap_or_else(PoisonError::into_inner) {
                return work(database);
            }
            let mut open = self.open.write().unwrap_or_else(PoisonError::into_inner);
            if open.is_none() {
                *open = Some((self.opener)(Builder::new().set_cache_size(CACHE_BYTES))?);
            }
        }
    }
}

/// Whether redb failed, and not the caller's own code. A reader mixes redb's calls with decoding
/// and checks, so this inspects the error: an enum would miss any that a helper had converted.
fn is_storage_error(error: &anyhow::Error) -> bool {
    error.is::<redb::StorageError>()
        || error.is::<redb::TransactionError>()
        || matches!(error.downcast_ref(), Some(redb::TableError::Storage(_)))
}
