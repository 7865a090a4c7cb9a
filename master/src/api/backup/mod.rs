//! Backups: a directory with the master's key in `pki` and its stored data in `data`.

mod copy;
mod create;
mod restore;
mod staging;
mod verify;

pub(crate) use create::{BackupError, create};
pub(crate) use restore::{reset, restore};
pub(crate) use staging::remove_abandoned;

/// The default location of backups, relative to the data directory.
const BACKUPS: &str = "backups";

const MASTER_KEY: &str = "master.key";

/// The current time as a directory name that sorts chronologically.
fn timestamp_name() -> String {
    jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ").to_string()
}
