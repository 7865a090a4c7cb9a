//! The master's counters, gauges and histograms. They are statics, so updating one needs no handle.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::{counter, gauge};

type Counter = LazyLock<counter::Counter>;
type Gauge = LazyLock<gauge::Gauge<u64, AtomicU64>>;

pub(crate) static CONNECTIONS: Gauge = LazyLock::new(Default::default);
pub(crate) static CONNECTION_LIMIT: Gauge = LazyLock::new(Default::default);
pub(crate) static SIGN_ONS: Counter = LazyLock::new(Default::default);
pub(crate) static SIGN_ONS_UNACCEPTED: Counter = LazyLock::new(Default::default);
pub(crate) static CHUNKS: Counter = LazyLock::new(Default::default);
pub(crate) static REGISTRATIONS: Counter = LazyLock::new(Default::default);
pub(crate) static REGISTRATIONS_FAILED: Counter = LazyLock::new(Default::default);
pub(crate) static JOBS: Counter = LazyLock::new(Default::default);
pub(crate) static JOBS_OPEN: Gauge = LazyLock::new(Default::default);
pub(crate) static RETURNS: Counter = LazyLock::new(Default::default);
pub(crate) static RETURNS_FAILED: Counter = LazyLock::new(Default::default);
pub(crate) static RUNS: Counter = LazyLock::new(Default::default);
pub(crate) static RUNS_SUCCEEDED: Counter = LazyLock::new(Default::default);
pub(crate) static RUNS_FAILED: Counter = LazyLock::new(Default::default);
pub(crate) static RUNS_TAKEN_OVER: Counter = LazyLock::new(Default::default);
pub(crate) static AUDIT_ENTRIES: Counter = LazyLock::new(Default::default);
pub(crate) static AUDIT_REFUSALS: Counter = LazyLock::new(Default::default);
pub(crate) static AUDIT_BYTES: Gauge = LazyLock::new(Default::default);
pub(crate) static API_REQUESTS: Counter = LazyLock::new(Default::default);
pub(crate) static RELOAD_FAILED: Gauge = LazyLock::new(Default::default);

/// In seconds.
pub(crate) static QUERY_DURATION: LazyLock<Histogram> =
    LazyLock::new(|| Histogram::new([0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0]));

// The histogram's count and sum, for `status`. A `Histogram` can only be encoded, not read.
pub(crate) static QUERIES: Counter = LazyLock::new(Default::default);
pub(crate) static QUERY_MICROS: Counter = LazyLock::new(Default::default);

/// Counts a connection in [`CONNECTIONS`] until it is dropped.
pub(crate) struct OpenConnection(());

impl OpenConnection {
    pub(crate) fn count() -> Self {
        CONNECTIONS.inc();
        Self(())
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        CONNECTIONS.dec();
    }
}

/// Records a query and its duration when it is dropped.
pub(crate) struct QueryTimer(Instant);

impl QueryTimer {
    pub(crate) fn start() -> Self {
        Self(Instant::now())
    }
}

impl Drop for QueryTimer {
    fn drop(&mut self) {
        let took = self.0.elapsed();
        QUERY_DURATION.observe(took.as_secs_f64());
        QUERIES.inc();
        QUERY_MICROS.inc_by(took.as_micros() as u64);
    }
}
