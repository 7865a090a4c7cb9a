//! A query's limits, and the reason why it stopped.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use brine_runtime::locked::Locked;

use crate::error::{Error, Result};

/// [`Budget::tick`] reads the clock once in this many calls.
const TICKS_PER_CHECK: u64 = 64;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Time spent waiting for the [`Sink`](crate::Sink) does not count.
    pub time: Duration,
    /// Bytes for sorting, grouping, joining and intermediate results.
    pub memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { time: Duration::from_secs(60), memory: 512 << 20 }
    }
}

/// Only the query's thread uses it, but SQLite's callbacks must be `Send`.
pub(crate) struct Budget {
    pub(crate) limits: Limits,
    cancel: Arc<AtomicBool>,
    began: Instant,
    waited_nanos: AtomicU64,
    ticks: AtomicU64,
    is_stopped: AtomicBool,
    cause: Mutex<Option<Error>>,
}

impl Budget {
    pub(crate) fn new(limits: Limits, cancel: Arc<AtomicBool>) -> Self {
        let (waited_nanos, ticks, is_stopped, cause) = Default::default();
        Self { limits, cancel, began: Instant::now(), waited_nanos, ticks, is_stopped, cause }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let waited = Duration::from_nanos(self.waited_nanos.load(Relaxed));
        if self.cancel.load(Relaxed) {
            Err(Error::Cancelled)
        } else if self.began.elapsed().saturating_sub(waited) > self.limits.time {
            Err(Error::Time(self.limits.time))
        } else {
            Ok(())
        }
    }

    /// A [`check`](Self::check) that is cheap enough for inner loops.
    #[inline]
    pub(crate) fn tick(&self) -> Result<()> {
        let ticks = self.ticks.load(Relaxed);
        self.ticks.store(ticks + 1, Relaxed);
        if ticks.is_multiple_of(TICKS_PER_CHECK) { self.check() } else { Ok(()) }
    }

    /// Runs `work` without counting its time.
    pub(crate) fn wait<T>(&self, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let outcome = work();
        self.waited_nanos.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
        outcome
    }

    /// Keeps the first error of a callback that cannot return it to the query.
    pub(crate) fn stop(&self, cause: Error) {
        self.cause.locked().get_or_insert(cause);
        self.is_stopped.store(true, Relaxed);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    /// Returns the error that was passed to [`stop`](Self::stop), if any.
    pub(crate) fn take_cause(&self) -> Result<()> {
        if self.is_stopped() { self.cause.locked().take().map_or(Ok(()), Err) } else { Ok(()) }
    }
}
