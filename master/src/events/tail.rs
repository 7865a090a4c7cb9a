//! Reads the log for clients' streams.
//!
//! While any stream follows the log, one task reads its end and keeps the latest batches, so an event
//! is read once however many streams there are. A stream that falls behind reads the disk itself.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use brine_eventlog::{LoggedEvent, Span, Store};
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_wire::peer::log::LogCursor;
use tokio::sync::{OnceCell, watch};

use super::EventLog;

const MAX_BATCHES: usize = 32;

/// The task pauses this long for each stream after a batch, and the streams take the batch in turn
/// during the pause. Many streams thus get few and large batches, and no job waits behind them all.
const PAUSE_PER_STREAM: Duration = Duration::from_micros(400);

/// Consecutive events.
pub(crate) struct Batch<Notes> {
    after: u64,
    /// How many streams were following when it was read for all of them.
    streams: usize,
    pub(crate) events: Vec<LoggedEvent>,
    pub(crate) until: LogCursor,
    /// What the streams work out about the events, once for all of them.
    pub(crate) notes: OnceCell<Notes>,
}

type Latest<Notes> = VecDeque<Arc<Batch<Notes>>>;

/// The latest batches. It has no task and holds no events while nobody follows the log.
pub(crate) struct Tail<Notes>(Arc<Mutex<Option<watch::Sender<Latest<Notes>>>>>);

/// One stream's position in the log.
pub(crate) struct Reader<Notes> {
    store: Arc<Store>,
    log_end: watch::Receiver<u64>,
    /// `None` if the reader stops at `initial_end`.
    latest: Option<watch::Receiver<Latest<Notes>>>,
    initial_end: u64,
    /// Decides its turn among the streams.
    place: usize,
    pub(crate) cursor: LogCursor,
}

impl<Notes> Clone for Tail<Notes> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Notes> Default for Tail<Notes> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl EventLog {
    /// The place after the event `seq`, or after the latest if that is `None`.
    pub(crate) async fn cursor(&self, seq: Option<u64>) -> Result<LogCursor> {
        let (store, end) = (self.0.store.clone(), self.end());
        match seq.unwrap_or(end) {
            seq if seq > end => bail!(super::past_the_end(seq, end)),
            seq => blocking(move || store.cursor(seq)).await,
        }
    }
}

impl<Notes: Send + Sync + 'static> Tail<Notes> {
    pub(crate) fn reader(&self, log: &EventLog, cursor: LogCursor, follow: bool) -> Reader<Notes> {
        let (store, log_end) = (log.0.store.clone(), log.0.end.clone());
        let latest = follow.then(|| {
            let mut running = self.0.locked();
            let sender = running.get_or_insert_with(|| {
                let sender = watch::Sender::default();
                let (store, log_end) = (store.clone(), log_end.clone());
                tokio::spawn(self.clone().run(sender.clone(), store, log_end, log.end()));
                sender
            });
            sender.subscribe()
        });
        let place = u32::from_le_bytes(brine_wire::random()) as usize;
        Reader { store, log_end, latest, initial_end: log.end(), place, cursor }
    }

    /// Ends when the last stream does. After a failure, it ends the streams.
    async fn run(
        self,
        latest: watch::Sender<Latest<Notes>>,
        store: Arc<Store>,
        mut log_end: watch::Receiver<u64>,
        mut position: u64,
    ) {
        loop {
            {
                let mut running = self.0.locked();
                if latest.receiver_count() == 0 {
                    *running = None;
                    return;
                }
            }
            let more = async { log_end.wait_for(|end| *end > position).await.map(|end| *end).ok() };
            let end = tokio::select! {
                () = latest.closed() => continue,
                end = more => end,
            };
            let Some(end) = end else { break };
            let batch = match read(&store, position, end, latest.receiver_count()).await {
                Ok(batch) => batch,
                Err(error) => {
                    tracing::warn!("cannot read the event log for streams: {error:#}");
                    break;
                }
            };
            position = batch.until.seq;
            latest.send_modify(|batches| {
                batches.drain(..batches.len().saturating_sub(MAX_BATCHES - 1));
                batches.push_back(batch);
            });
            if position == end {
                pause_for(latest.receiver_count()).await;
            }
        }
        *self.0.locked() = None;
    }
}

impl<Notes: Send + Sync + 'static> Reader<Notes> {
    /// Returns a batch that goes past the cursor, and moves the cursor to its end. It may also have
    /// events from before the cursor. `None` at the end, for a reader that does not follow.
    pub(crate) async fn next(&mut self) -> Result<Option<Arc<Batch<Notes>>>> {
        let position = self.cursor.seq;
        let (shared, last) = match &mut self.latest {
            _ if position < self.initial_end => (None, self.initial_end),
            None => return Ok(None),
            Some(latest) => {
                let is_ahead = |batch: &Arc<Batch<Notes>>| batch.until.seq > position;
                let batches = latest.wait_for(|it| it.back().is_some_and(is_ahead)).await;
                let batches = batches.ok().context("the event log cannot be read")?;
                let first = batches.iter().find(|&batch| is_ahead(batch));
                (first.filter(|batch| batch.after <= position).cloned(), *self.log_end.borrow())
            }
        };
        let batch = match shared {
            Some(batch) => {
                let is_latest = self.latest.as_ref().is_some_and(|latest| {
                    latest.borrow().back().is_some_and(|back| Arc::ptr_eq(back, &batch))
                });
                if is_latest {
                    pause_for(self.place % batch.streams.max(1)).await;
                }
                batch
            }
            None => read(&self.store, position, last, 0).await?,
        };
        self.cursor = batch.until;
        Ok(Some(batch))
    }
}

async fn read<Notes>(
    store: &Arc<Store>,
    after: u64,
    last: u64,
    streams: usize,
) -> Result<Arc<Batch<Notes>>> {
    let store = store.clone();
    let Span { events, until } = blocking(move || store.read_span(after, last)).await?;
    Ok(Arc::new(Batch { after, streams, events, until, notes: OnceCell::new() }))
}

async fn pause_for(streams: usize) {
    let pause = PAUSE_PER_STREAM * streams as u32;
    // A timer cannot wait for less.
    if pause >= Duration::from_millis(1) {
        tokio::time::sleep(pause).await;
    }
}
