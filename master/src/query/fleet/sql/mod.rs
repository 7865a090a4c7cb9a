//! Runs SQL statements over the inventory, each on a thread of its own and within limits.

mod tables;
mod target;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use brine_index::IsDamaged;
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::config::Seconds;
use brine_runtime::ipc::{OverLimit, TooLarge};
use brine_runtime::settings;
use brine_sql::{Error, Limits, Sink, TableSchema};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};

use super::Resolver;
use super::reach::NO_REACH;
use crate::inventory::history::History;
use tables::TableSource;

/// How much lower a query's CPU priority is than the daemon's.
const NICENESS: i32 = 10;

settings! {
    pub(crate) struct SqlSettings {
        /// How many seconds an SQL query may run. It also waits at most this long for its turn,
        /// and for a client that has stopped reading.
        query_timeout: Seconds = Seconds::new(60),
        /// The memory that one SQL query may use, in bytes.
        query_max_bytes: u64 = 512 << 20,
        /// How many SQL queries run at once. As many again may run as targets, so that no job
        /// waits for a report.
        query_max_concurrent: NonZeroUsize = NonZeroUsize::new(4).expect("it is not zero"),
    }
}

#[derive(Clone)]
pub(crate) struct SqlLimits {
    pub(crate) time: Duration,
    memory: u64,
    report_slots: Arc<Semaphore>,
    target_slots: Arc<Semaphore>,
}

/// Takes a query's rows.
pub(crate) trait RowSink: Sink + Send + 'static {
    /// Whether any row has gone where it cannot be taken back, so the query cannot start again.
    fn has_sent(&self) -> bool;
}

/// When a running query must stop.
struct Budget {
    time: Duration,
    began: Instant,
    is_cancelled: Arc<AtomicBool>,
}

impl Budget {
    /// Returns the time that is left, or fails if the query must stop.
    fn check(&self) -> Result<Duration, Error> {
        if self.is_cancelled.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        self.time.checked_sub(self.began.elapsed()).ok_or(Error::Time(self.time))
    }
}

struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl SqlLimits {
    pub(crate) fn new(settings: &SqlSettings) -> Self {
        let slots = settings.query_max_concurrent.get().min(Semaphore::MAX_PERMITS);
        Self {
            time: settings.query_timeout.0,
            memory: settings.query_max_bytes,
            report_slots: Semaphore::new(slots).into(),
            target_slots: Semaphore::new(slots).into(),
        }
    }

    /// Waits for one of `slots`, and runs `work`. Dropping the future cancels the work.
    async fn run<T: Send + 'static>(
        &self,
        slots: &Arc<Semaphore>,
        work: impl FnOnce(&Budget) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        let slot = tokio::time::timeout(self.time, slots.clone().acquire_owned()).await;
        let slot = slot.map_err(|_| {
            OverLimit("too many queries are running; see query_max_concurrent".into())
        })??;
        let cancel = CancelOnDrop(Arc::default());
        let budget =
            Budget { time: self.time, began: Instant::now(), is_cancelled: cancel.0.clone() };
        let ((reply, outcome), runtime) = (oneshot::channel(), Handle::current());
        // A thread cannot raise its priority again, so this is not one of the runtime's.
        let thread = std::thread::Builder::new().name("sql".into());
        let started = thread.spawn(move || {
            let (_slot, _runtime) = (slot, runtime.enter());
            lower_priority();
            let _ = reply.send(work(&budget));
        });
        started.context("cannot start a thread for the query")?;
        outcome.await?.map_err(|error| self.describe(error))
    }

    fn describe(&self, error: Error) -> anyhow::Error {
        match error {
            Error::Query(why) => UsageError(why).into(),
            // The engine was given only the time that was left.
            Error::Time(_) => {
                OverLimit(format!("{}; see the setting query_timeout", Error::Time(self.time)))
                    .into()
            }
            Error::Memory(_) => {
                TooLarge(format!("{error}; see the setting query_max_bytes")).into()
            }
            Error::Index(error) => error.into(),
            Error::Other(error) => error,
            other => anyhow!("{other}"),
        }
    }
}

fn lower_priority() {
    #[allow(unsafe_code)]
    // SAFETY: the call takes no pointer. On Linux it changes only the calling thread.
    unsafe {
        nix::libc::nice(NICENESS);
    }
}

impl Resolver {
    /// Runs a statement on the inventory as it is, or as it was `at` a time. Returns the sink that
    /// took the rows, and the warnings.
    pub(crate) async fn query<S: RowSink>(
        &self,
        statement: &str,
        at: Option<Timestamp>,
        new_sink: impl Fn() -> S + Send + 'static,
    ) -> Result<(S, Vec<String>)> {
        let mut source = TableSource::for_statement(statement, self).await?;
        if self.has_no_reach() {
            return Ok((new_sink(), vec![NO_REACH.into()]));
        }
        if let Some(time) = at {
            source.go_back(&History::new(&self.registry, &self.cluster), time).await?;
        }
        self.execute(statement, source, &self.sql.report_slots, new_sink).await
    }

    /// Describes the tables whose names `is_wanted` accepts.
    pub(crate) async fn schema(
        &self,
        is_wanted: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> Result<Vec<TableSchema>> {
        self.hosts().await?;
        let (source, index) = (TableSource::new(is_wanted, self), self.registry.index().clone());
        let describe = move |budget: &Budget| {
            let mut schema = index.with_retries(|| brine_sql::schema(&source.read(budget)?.0))?;
            schema.retain(|table| source.wants(&table.name));
            Ok(schema)
        };
        self.sql.run(&self.sql.report_slots, describe).await
    }

    async fn execute<S: RowSink>(
        &self,
        statement: &str,
        source: TableSource,
        slots: &Arc<Semaphore>,
        new_sink: impl Fn() -> S + Send + 'static,
    ) -> Result<(S, Vec<String>)> {
        let (statement, memory) = (statement.to_owned(), self.sql.memory);
        let attempt = move |budget: &Budget| {
            let (tables, mut warnings) = source.read(budget)?;
            let (limits, mut sink) = (Limits { time: budget.check()?, memory }, new_sink());
            match brine_sql::query(&tables, &statement, &limits, &budget.is_cancelled, &mut sink) {
                Ok(more) => warnings.extend(more),
                Err(error) if error.is_damaged() && sink.has_sent() => {
                    return Err(Error::Other(anyhow!("{error}; run the query again")));
                }
                Err(error) => return Err(error),
            }
            Ok((sink, warnings))
        };
        let index = self.registry.index().clone();
        self.sql.run(slots, move |budget| index.with_retries(|| attempt(budget))).await
    }
}
