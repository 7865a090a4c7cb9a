//! Tracks which of the master's disk writes are failing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::locked::Locked;

/// Each path whose latest write failed, with the time and the error. They are tracked separately
/// because, on a full disk, some databases still have free pages.
static FAILING: Mutex<BTreeMap<PathBuf, (Instant, String)>> = Mutex::new(BTreeMap::new());

static FAILURES: AtomicU64 = AtomicU64::new(0);

/// A failure expires after this long. Otherwise a master that is sent no minions because it reports
/// the failure might never write again, and so never recover.
const FAILURE_TTL: Duration = Duration::from_secs(60);

/// Records the result of a write to a file or directory, and returns it unchanged.
pub fn record<T>(path: &Path, outcome: Result<T>) -> Result<T> {
    match &outcome {
        Ok(_) => drop(FAILING.locked().remove(path)),
        Err(error) => {
            FAILURES.fetch_add(1, Ordering::Relaxed);
            FAILING.locked().insert(path.to_owned(), (Instant::now(), format!("{error:#}")));
        }
    }
    outcome
}

/// The latest failure that has neither been cleared nor expired.
pub fn latest_failure() -> Option<String> {
    let (at, why) = FAILING.locked().values().max().cloned()?;
    (at.elapsed() < FAILURE_TTL).then_some(why)
}

/// How many writes have failed since startup.
pub fn failure_count() -> u64 {
    FAILURES.load(Ordering::Relaxed)
}
