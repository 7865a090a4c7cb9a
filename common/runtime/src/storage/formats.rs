//! Every on-disk format, with the range of versions that this release reads. It writes the highest.
//! `docs/dev/contributing.md` says how to add a version.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use redb::{Builder, ReadableDatabase, ReadableTable, TableDefinition};

use super::Format;

macro_rules! formats {
    ($($(#[$about:meta])* $constant:ident = $name:literal $oldest:literal..=$version:literal,)*) => {
        impl Format {
            $(
                $(#[$about])*
                pub const $constant: Self = Self { name: $name, oldest: $oldest, version: $version };
            )*

            pub const ALL: &[Self] = &[$(Self::$constant),*];
        }
    };
}

formats! {
    /// A daemon's own key.
    SECRET_KEY = "secret-key" 1..=1,
    /// A master's key, as a minion has pinned it.
    PUBLIC_KEY = "public-key" 1..=1,
    /// The secret keys that have replaced a master's first one.
    MASTER_KEYS = "master-keys" 1..=1,
    /// The masters' keys that a minion knows to have been rotated.
    KEY_ROTATIONS = "key-rotations" 1..=1,
    /// A master's store id.
    STORE_ID = "store-id" 1..=1,
    /// Detects a data directory that was copied.
    STAMP = "stamp" 1..=1,
    /// Minions' keys.
    KEYS = "keys" 1..=2,
    /// The cluster's bootstrap record and members.
    CLUSTER = "cluster" 1..=2,
    /// The Raft log and state machine.
    RAFT = "consensus" 1..=1,
    /// Manifests, their history, and chunks.
    REGISTRY = "registry" 1..=2,
    /// A part of the index.
    SEGMENT = "segment" 1..=2,
    /// A master's events.
    EVENT_LOG = "event-log" 2..=3,
    /// The audit log.
    AUDIT = "audit" 1..=1,
    /// The job cache, the mine or the cached pillars.
    BANK = "bank" 1..=2,
    /// The hashes of the API's tokens.
    TOKENS = "tokens" 1..=1,
    /// The commits of a remote that are served.
    GIT_MIRROR = "git-mirror" 1..=1,
    /// The reactor's cursor in the event log.
    REACTOR = "reactor" 1..=2,
    /// An inventory that a minion read from a source.
    INVENTORY = "inventory" 1..=1,
    /// Events queued for a master.
    OUTBOX = "outbox" 1..=1,
    /// The keys of recent events.
    OUTBOX_KEYS = "outbox-keys" 1..=1,
    /// A return queued for a master.
    RETURN = "return" 1..=1,
    /// The reactions that have run on a minion.
    REACTIONS = "reactions" 1..=1,
    /// When each scheduled job last ran.
    SCHEDULE_MARKS = "schedule-marks" 1..=1,
    /// The masters to which scheduled jobs' returns are sent.
    SCHEDULE_MASTERS = "schedule-masters" 1..=1,
    /// The master in use under failover.
    CURRENT_MASTER = "current-master" 1..=1,
    /// The grains of a roster's hosts.
    SSH_GRAINS = "ssh-grains" 1..=1,
    /// A minion's own mine.
    MINE = "mine" 1..=1,
}

/// The table in which a database stores the name and version of its format.
pub const VERSIONS: TableDefinition<&str, u32> = TableDefinition::new("format");

/// Directories whose files are not in a Brine format, or whose version is stored in a database.
const UNVERSIONED_DIRS: [&str; 4] = ["backups", "chunks", "files", "objects"];

/// Fails if a later release has written any file under `dir`. Call it before anything else: some
/// unreadable files get replaced, and opening a database modifies it.
pub(super) fn refuse_newer(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let (path, kind) = (entry.path(), entry.file_type()?);
        if kind.is_dir() && !UNVERSIONED_DIRS.iter().any(|name| entry.file_name() == *name) {
            refuse_newer(&path)?;
        } else if kind.is_file()
            && let Some((format, version)) = Format::of_file(&path)
            && version > format.version
        {
            format.check(version).with_context(|| format!("cannot read {}", path.display()))?;
        }
    }
    Ok(())
}

impl Format {
    /// Detects a file's format and version without modifying it. `None` is not an error, and is
    /// left to the code that opens the file: after a crash, a database cannot be read until it is
    /// repaired.
    pub fn of_file(path: &Path) -> Option<(Self, u32)> {
        let find = |version: &dyn Fn(Self) -> Option<u32>| {
            Self::ALL.iter().find_map(|&format| Some((format, version(format)?)))
        };
        if path.extension().is_some_and(|it| it == "redb") {
            let peek = || {
                let database = Builder::new().set_cache_size(0).open_read_only(path).ok()?;
                let table = database.begin_read().ok()?.open_table(VERSIONS).ok()?;
                find(&|format| Some(table.get(format.name).ok()??.value()))
            };
            return crate::panics::catch_silently(peek).ok()?;
        }
        let mut start = Vec::new();
        File::open(path).ok()?.take(80).read_to_end(&mut start).ok()?;
        find(&|format| format.version_in(&start))
    }
}
