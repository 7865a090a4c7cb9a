//! The event log: durable, ordered, and bounded by age and size.
//!
//! [`Store`] is the log on disk, [`writer`] is the thread that appends to it, and a
//! [`Subscription`] reads it at its own pace. In a cluster, [`replication`] copies events between
//! the members' logs.

mod catch_up;
mod cluster_wide;
mod hooks;
mod replication;
mod resume;
mod tail;
#[cfg(test)]
mod tests;
mod writer;

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use brine_eventlog::{LogInput, LogItem, Recipients, Retention, Store};
use brine_runtime::config::Seconds;
use brine_runtime::daemon::blocking;
use brine_runtime::{settings, storage};
use brine_transport::Responder;
use brine_wire::minion::events::{EventBatch, EventKey};
use brine_wire::value::Value;
use brine_wire::{Epoch, MinionId};
use tokio::sync::{Semaphore, watch};

use crate::data_dir::disk;
use catch_up::CatchUp;
pub(crate) use tail::{Batch, Reader, Tail};
use writer::{WriteQueue, Writer};

settings! {
    pub(crate) struct LogSettings {
        /// How many seconds the event log keeps an event.
        event_log_max_age: Seconds = Seconds::new(7 * 24 * 60 * 60),
        /// How many bytes of events the event log keeps. When it is full, the oldest events of the
        /// largest producer are removed.
        event_log_max_bytes: u64 = 1 << 30,
    }
}

/// A handle to the event log. Dropping the last clone flushes the queued writes.
#[derive(Clone)]
pub(crate) struct EventLog(Arc<EventLogInner>);

struct EventLogInner {
    store: Arc<Store>,
    queue: Arc<WriteQueue>,
    end: watch::Receiver<u64>,
    peer_positions: watch::Sender<replication::PeerPositions>,
    /// Whether to record the order of the peers' logs.
    maps_peers: AtomicBool,
    catch_up: CatchUp,
    /// A permit for each byte of hooks that may be queued.
    hook_room: Arc<Semaphore>,
    is_joining: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    writer: Option<JoinHandle<()>>,
}

impl EventLog {
    pub(crate) fn open(dir: &Path, settings: &LogSettings) -> Result<Self> {
        storage::private_dir(dir)?;
        let retention =
            Retention { bytes: settings.event_log_max_bytes, age: settings.event_log_max_age.0 };
        let (store, dir) =
            (Store::open((&dir.join("events.redb")).into(), retention)?, dir.to_owned());
        Self::start(store.with_disk_limit(move |used| disk::limit(&dir, retention.bytes, used)))
    }

    fn start(store: Store) -> Result<Self> {
        let writer = Writer::start(&store)?;
        let catch_up = CatchUp::new(store.has_peer_cursors()?);
        let (store, queue, end) = (Arc::new(store), Arc::default(), writer.end.subscribe());
        let writer = std::thread::Builder::new().name("event-log".into()).spawn({
            let (store, queue) = (store.clone(), Arc::clone(&queue));
            move || writer.run(&store, &queue)
        })?;
        Ok(Self(Arc::new(EventLogInner {
            store,
            queue,
            end,
            peer_positions: watch::Sender::default(),
            maps_peers: AtomicBool::new(false),
            catch_up,
            hook_room: Arc::new(Semaphore::new(hooks::MAX_QUEUED_BYTES)),
            is_joining: OnceLock::new(),
            writer: Some(writer),
        })))
    }

    /// Queues a minion's batch and replies once it is durable. Batches are logged in call order.
    /// When 32 MiB are queued, further batches are rejected as busy and their minions resend them.
    pub(crate) fn receive(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        batch: EventBatch,
        responder: Responder,
    ) {
        let (minion, sync_status) = (minion.clone(), self.0.catch_up.sync_status());
        self.0.queue.receive(LogInput::Batch { minion, epoch, batch, sync_status }, responder);
    }

    /// Logs a master event with `data` as its body. When 32 MiB of master events are queued,
    /// further ones are dropped and counted in a `brine/log/dropped` event.
    pub(crate) fn publish(&self, tag: String, data: Value) {
        self.0.queue.publish(tag, data, Recipients::Local);
    }

    /// Like [`publish`](Self::publish), but for a job event, which is replicated to every member.
    /// Each member logs only the first event with a given `key`. Blocks while the writer is far
    /// behind, unless writes are failing.
    pub(crate) fn publish_to_cluster(&self, tag: String, data: Value, key: Option<EventKey>) {
        self.0.queue.publish(tag, data, Recipients::Cluster(key));
    }

    /// The tag and JSON of one event, or `None` if it has been removed.
    pub(crate) async fn get(&self, seq: u64) -> Result<Option<(String, String)>> {
        let store = self.0.store.clone();
        blocking(move || store.get(seq)).await
    }

    /// How many events retention has removed from the log.
    pub(crate) async fn removed_count(&self) -> Result<u64> {
        let store = self.0.store.clone();
        blocking(move || store.removed_count()).await
    }

    /// Waits until everything queued so far is durable, or returns the write error.
    pub(crate) async fn flush(&self) -> Result<()> {
        self.0.queue.flush(None).await.context("the event log has stopped")?
    }

    /// The `seq` of the latest event on disk.
    pub(crate) fn end(&self) -> u64 {
        *self.0.end.borrow()
    }

    /// Subscribes to the events after `since`, or after the latest durable event if that is `None`.
    pub(crate) fn subscribe(&self, since: Option<u64>) -> Subscription {
        let (store, log_end) = (self.0.store.clone(), self.0.end.clone());
        let initial_end = *log_end.borrow();
        Subscription { store, log_end, initial_end, position: since.unwrap_or(initial_end) }
    }
}

impl Drop for EventLogInner {
    fn drop(&mut self) {
        self.queue.close();
        if let Some(writer) = self.writer.take() {
            // A panic in the writer has already been reported.
            let _ = writer.join();
        }
    }
}

/// A reader's position in the log. It buffers no events, so a stalled subscriber costs nothing.
pub(crate) struct Subscription {
    store: Arc<Store>,
    log_end: watch::Receiver<u64>,
    /// The end of the log when the subscription began.
    initial_end: u64,
    position: u64,
}

impl Subscription {
    /// The `seq` of the last event read or skipped.
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Returns the next items: at least one, and at most about 256 KiB. Returns `None` at the end
    /// that the log had when the subscription began or, with `follow`, when the log is closed.
    /// Cancel-safe.
    pub(crate) async fn next_batch(&mut self, follow: bool) -> Result<Option<Vec<LogItem>>> {
        let (mut position, latest) = (self.position, *self.log_end.borrow());
        ensure!(position <= latest, past_the_end(position, latest));
        let last = match follow {
            true => {
                self.log_end.wait_for(|last| *last > position).await.map_or(position, |last| *last)
            }
            false => self.initial_end,
        };
        if last <= position {
            return Ok(None);
        }
        let store = self.store.clone();
        let read = move || store.read(&mut position, last).map(|items| (items, position));
        let (items, position) = tokio::task::spawn_blocking(read).await??;
        self.position = position;
        Ok(Some(items))
    }
}

fn past_the_end(position: u64, latest: u64) -> String {
    format!(
        "since={position} is past the end of this master's event log, which is at {latest}; each \
         master numbers its own log, and starts again on an empty disk"
    )
}
