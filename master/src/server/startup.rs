//! Opens the master's data directory, checks that no database is missing, and detects a restore.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_runtime::config::Paths;
use brine_runtime::{database, reserve};

use crate::cluster::membership;
use crate::content::pillar;
use crate::data_dir::stamp::{self, Provenance};
use crate::data_dir::{ESSENTIAL, RESETTABLE, RESTORING, STORE_ID, databases, lock};
use crate::minions::keys::KeyStore;

pub(super) struct DataDir {
    pub(super) lock: File,
    pub(super) keys: KeyStore,
    /// Stays true across restarts until [`finish_start`] has been called.
    pub(super) is_restored: bool,
}

pub(super) fn open_data_dir(Paths { data, pki, .. }: &Paths) -> Result<DataDir> {
    let lock = lock(data)?;
    ensure!(
        !data.join(RESTORING).exists(),
        "a restore into {} was interrupted; run brine-master --restore again",
        data.display()
    );
    reserve::open(data)?;
    membership::delete_discarded_data(data)?;
    let provenance = stamp::read(data)?;
    let is_stamped = !matches!(provenance, Provenance::Unstamped);
    if is_stamped || data.join(STORE_ID).exists() {
        ESSENTIAL.into_iter().chain([STORE_ID]).try_for_each(|name| require(data, name))?;
    }
    let has_copied_file = databases().any(|name| database::is_from_backup(&data.join(name)));
    let mut keys = KeyStore::open(data)?;
    if is_stamped || keys.has_decisions() {
        databases().try_for_each(|name| require(data, name))?;
    }

    let (has_old_keys, stamped_as_restored) = match provenance {
        // Release 0.1.0 stored no revision and created no pillar cache key. If that key exists, a
        // later release has run here, so this data is older than what that release left.
        Provenance::Unstamped => {
            let is_of_first_release = keys.revision() == 0 && data.join(STORE_ID).exists();
            (is_of_first_release && pki.join(pillar::CACHE_KEY_FILE).exists(), false)
        }
        Provenance::Copy => (true, false),
        Provenance::Original(stamp) => (keys.revision() < stamp.keys_revision, stamp.is_restored),
    };
    let is_restored = has_old_keys || stamped_as_restored || has_copied_file;
    if has_old_keys {
        keys.require_confirmation()?;
    }
    if is_restored {
        tracing::warn!("the data in {} was restored or copied", data.display());
        stamp::update(data, |stamp| stamp.is_restored = true)?;
    }
    keys.bump_revision()?;
    Ok(DataDir { lock, keys, is_restored })
}

/// Clears the restored flag. Call this once every component has opened its files and persisted its
/// response to a restore.
pub(super) fn finish_start(data: &Path, keys_revision: u64) -> Result<()> {
    stamp::update(data, |stamp| {
        (stamp.is_restored, stamp.keys_revision) = (false, keys_revision);
    })
}

fn require(data: &Path, name: &str) -> Result<()> {
    let path = data.join(name);
    if path.exists() {
        return Ok(());
    }
    let alternative = match RESETTABLE.iter().find(|(_, file)| *file == name) {
        Some((store, _)) => format!("continue without it: brine-master --reset {store}"),
        None => format!("move {} away to start with no data", data.display()),
    };
    bail!("{} is missing; restore a backup, or {alternative}", path.display())
}
