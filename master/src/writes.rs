//! Which of the master's writes to its disk are failing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::locked::Locked;

/// Each place whose latest write failed, with when and why. On a full disk some databases still have
/// free pages, so one's success says nothing of another.
static FAILING: Mutex<BTreeMap<PathBuf, (Instant, String)>> = Mutex::new(BTreeMap::new());

static FAILURES: AtomicU64 = AtomicU64::new(0);

/// A master that is sent no minions for its failure may never write again, so that is forgotten.
const FAILURE_COUNTS: Duration = Duration::from_secs(60);

/// Notes how a write to a file or a folder went, and passes that on.
pub(crate) fn note<T>(place: &Path, outcome: Result<T>) -> Result<T> {
    match &outcome {
        Ok(_) => drop(FAILING.locked().remove(place)),
        Err(error) => {
            FAILURES.fetch_add(1, Ordering::Relaxed);
            FAILING.locked().insert(place.to_owned(), (Instant::now(), format!("{error:#}")));
        }
    }
    outcome
}

/// The latest failure that still stands.
pub(crate) fn failure() -> Option<String> {
    let (at, why) = FAILING.locked().values().max().cloned()?;
    (at.elapsed() < FAILURE_COUNTS).then_some(why)
}

/// How many have failed since the start.
pub(crate) fn failures() -> u64 {
    FAILURES.load(Ordering::Relaxed)
}
