//! The master's counters, gauges and histograms. They are statics, so updating one needs no handle.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

pub(crate) static CONNECTIONS: Gauge = Gauge::new();
pub(crate) static CONNECTION_LIMIT: Gauge = Gauge::new();
pub(crate) static SIGN_ONS: Counter = Counter::new();
pub(crate) static SIGN_ONS_UNACCEPTED: Counter = Counter::new();
pub(crate) static CHUNKS: Counter = Counter::new();
pub(crate) static REGISTRATIONS: Counter = Counter::new();
pub(crate) static REGISTRATIONS_FAILED: Counter = Counter::new();
pub(crate) static QUERIES: Histogram = Histogram::new();
pub(crate) static JOBS: Counter = Counter::new();
pub(crate) static JOBS_OPEN: Gauge = Gauge::new();
pub(crate) static RETURNS: Counter = Counter::new();
pub(crate) static RETURNS_FAILED: Counter = Counter::new();
pub(crate) static RELOAD_FAILED: Gauge = Gauge::new();

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, f64::INFINITY];

pub(crate) struct Counter(AtomicU64);

impl Counter {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(crate) fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub(crate) struct Gauge(AtomicU64);

/// Adds one to a gauge until it is dropped.
pub(crate) struct GaugeGuard(&'static Gauge);

impl Gauge {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn track(&'static self) -> GaugeGuard {
        self.0.fetch_add(1, Relaxed);
        GaugeGuard(self)
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct Histogram {
    buckets: [Counter; BOUNDS.len()],
    micros: Counter,
}

/// Records the elapsed time in a histogram when it is dropped.
pub(crate) struct Timer(&'static Histogram, Instant);

impl Histogram {
    const fn new() -> Self {
        Self { buckets: [const { Counter::new() }; _], micros: Counter::new() }
    }

    pub(crate) fn time(&'static self) -> Timer {
        Timer(self, Instant::now())
    }

    /// Each bucket's upper bound and cumulative count.
    pub(crate) fn cumulative_buckets(&self) -> Vec<(f64, u64)> {
        let mut count = 0;
        let each = BOUNDS.into_iter().zip(&self.buckets).map(|(bound, bucket)| {
            count += bucket.get();
            (bound, count)
        });
        each.collect()
    }

    pub(crate) fn seconds(&self) -> f64 {
        self.micros.get() as f64 / 1e6
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let Self(histogram, began) = self;
        let took = began.elapsed();
        histogram.buckets[BOUNDS.partition_point(|&bound| bound < took.as_secs_f64())].add(1);
        histogram.micros.add(took.as_micros() as usize);
    }
}
