//! Restores a backup, or resets one database, on a stopped master.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::config::Paths;
use brine_runtime::database;
use brine_runtime::reserve::{self, IsDiskFull};
use brine_runtime::storage::{self, Format};
use brine_wire::{MinionId, StoreId};

use super::copy::{copy_directory, copy_file, sync_all};
use super::staging::has_staging_name;
use super::verify::verify;
use super::{BACKUPS, MASTER_KEY, timestamp_name};
use crate::audit;
use crate::cluster::membership::copy_rotated_keys;
use crate::data_dir::stamp::{self, Provenance, Stamp};
use crate::data_dir::{self, RESTORING};
use crate::minions::keys::KeyStore;
use crate::tokens;

/// Entries that a restore leaves in place. The git mirrors are newer than the backup and still
/// valid.
const PRESERVED: [&str; 6] = [BACKUPS, "git", "lock", "lost+found", reserve::FILE, RESTORING];

pub(crate) struct Restored {
    /// The directory to which the previous data was moved.
    pub(crate) replaced: PathBuf,
    /// The keys revoked since the backup, or `None` if the previous data could not be used to find
    /// them.
    pub(crate) revoked: Option<Vec<MinionId>>,
}

/// Restores a backup. Nothing is replaced until a verified copy of it is on the master's disk.
pub(crate) fn restore(paths: &Paths, backup: &Path) -> Result<Restored> {
    let data = &paths.data;
    let _lock = data_dir::lock(data)?;
    ensure!(!has_staging_name(backup), "it is a backup that was never finished");
    let copy = data.join(BACKUPS).join("restore.00000000.partial");
    let _ = fs::remove_dir_all(&copy);
    let revoked =
        stage_backup(backup, &copy, data).inspect_err(|_| _ = fs::remove_dir_all(&copy))?;

    let replaced = create_replaced_dir(data)?;
    let key = paths.pki.join(MASTER_KEY);
    if key.exists() {
        storage::private_dir(&replaced.join("pki"))?;
        copy_file(&key, &replaced.join("pki").join(MASTER_KEY))?;
        // A damaged key file must not stop the restore.
        let _ = copy_rotated_keys(&paths.pki, &replaced.join("pki"));
        sync_all(&replaced)?;
    }
    // While this marker directory exists, the master refuses to start on half-restored data.
    storage::private_dir(&data.join(RESTORING))?;
    move_entries(data, &replaced.join("data"))?;
    move_entries(&copy.join("data"), data)?;
    storage::private_dir(&paths.pki)?;
    storage::replace(&key, &fs::read(copy.join("pki").join(MASTER_KEY))?)?;
    copy_rotated_keys(&copy.join("pki"), &paths.pki)?;
    fs::remove_dir_all(&copy)?;
    fs::remove_dir(data.join(RESTORING))?;
    storage::sync_dir(data)?;
    Ok(Restored { replaced, revoked })
}

/// Replaces one database with an empty one. Returns the new path of the old file, if there was one.
pub(crate) fn reset(data: &Path, name: &str) -> Result<Option<PathBuf>> {
    let _lock = data_dir::lock(data)?;
    ensure!(data.join(data_dir::STORE_ID).exists(), "{} has no data", data.display());
    let disk_full_hint =
        || format!("if the disk is full, first move {} to another", data.join(name).display());
    replace_with_empty(data, name)
        .map_err(|it| if it.is_disk_full() { it.context(disk_full_hint()) } else { it })
}

fn replace_with_empty(data: &Path, name: &str) -> Result<Option<PathBuf>> {
    // A cluster member gets its open jobs back from its peers, possibly without their latest
    // claims, so treat its data as restored.
    let is_member = data.join("cluster").exists();
    if name == data_dir::JOBS && is_member && !matches!(stamp::read(data)?, Provenance::Copy) {
        stamp::update(data, |stamp| stamp.is_restored = true)?;
    }
    let path = data.join(name);
    let mut old_path = None;
    if path.exists() {
        let destination = create_replaced_dir(data)?.join(path.file_name().unwrap_or_default());
        fs::rename(&path, old_path.insert(destination))?;
    }
    storage::private_dir(path.parent().unwrap_or(data))?;
    database::create_empty(&path).map(|()| old_path)
}

fn stage_backup(backup: &Path, copy: &Path, data: &Path) -> Result<Option<Vec<MinionId>>> {
    let key = backup.join("pki").join(MASTER_KEY);
    storage::private_dir(&data.join(BACKUPS))?;
    storage::private_dir(&copy.join("pki"))?;
    copy_file(&key, &copy.join("pki").join(MASTER_KEY))
        .with_context(|| format!("cannot read {}", key.display()))?;
    copy_rotated_keys(&backup.join("pki"), &copy.join("pki"))?;
    let restored = copy.join("data");
    copy_directory(&backup.join("data"), &restored, Path::new(""))?;
    verify(copy).context("the backup is damaged")?;
    tokens::keep_revocations(data, &restored)?;

    // A damaged log must not stop the restore.
    if let Err(error) = audit::merge(data, &restored) {
        tracing::warn!("{error:#}");
    }
    let mut keys = KeyStore::open(&restored)?;
    let revoked =
        current_keys(data, &restored).map(|later| keys.merge_newer(&later)).transpose()?;
    if revoked.is_none() {
        keys.require_confirmation()?;
    }
    let stamp = Stamp { is_restored: true, keys_revision: keys.revision() };
    drop(keys);
    stamp::update(&restored, |it| *it = stamp)?;
    sync_all(copy)?;
    Ok(revoked)
}

/// Opens the key store that is being replaced, if it belongs to the same master and is intact and
/// up to date.
fn current_keys(data: &Path, restored: &Path) -> Option<KeyStore> {
    let store = |data: &Path| Format::STORE_ID.load::<StoreId>(&data.join(data_dir::STORE_ID)).ok();
    let is_same_master = store(data)? == store(restored)?;
    if !is_same_master || !data.join(data_dir::KEYS).exists() || data.join(RESTORING).exists() {
        return None;
    }
    let Provenance::Original(stamp) = stamp::read(data).ok()? else { return None };
    let keys = KeyStore::open(data).ok()?;
    (keys.is_confirmed() && keys.revision() >= stamp.keys_revision).then_some(keys)
}

fn create_replaced_dir(data: &Path) -> Result<PathBuf> {
    let destination = data.join(BACKUPS).join(format!("replaced-{}", timestamp_name()));
    storage::private_dir(&data.join(BACKUPS))?;
    storage::private_dir(&destination).map(|()| destination)
}

fn move_entries(from: &Path, to: &Path) -> Result<()> {
    storage::private_dir(to)?;
    for entry in Vec::from_iter(fs::read_dir(from)?) {
        let name = entry?.file_name();
        if !PRESERVED.iter().any(|preserved| name == *preserved) {
            let source = from.join(&name);
            fs::rename(&source, to.join(&name))
                .with_context(|| format!("cannot move {}", source.display()))?;
        }
    }
    Ok(storage::sync_dir(to).and_then(|()| storage::sync_dir(from))?)
}
