//! The event log: durable, ordered, and bounded by age and size.
//!
//! [`store`] is the log itself. [`writer`] is the thread that feeds it, and a [`Subscription`]
//! reads it from disk at its own pace. In a cluster, the members' logs take [`copies`] of each
//! other's.

mod catch_up;
mod copies;
mod shared;
mod store;
mod writer;

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use brine_common::config::Seconds;
use brine_common::service::blocking;
use brine_common::transport::Responder;
use brine_common::{settings, stored};
use brine_wire::events::{EventBatch, EventKey};
use brine_wire::value::Value;
use brine_wire::{Epoch, MinionId};
use catch_up::CatchUp;
pub(crate) use store::Item;
use store::{Audience, Input, Retention, Store};
use tokio::sync::watch;
use writer::{Inbox, Writer};

use crate::disk;

settings! {
    pub(crate) struct LogSettings {
        /// For how many seconds the event log keeps an event.
        event_log_max_age: Seconds = Seconds::new(7 * 24 * 60 * 60),
        /// How many bytes of events the event log keeps. The largest user's oldest make room.
        event_log_max_bytes: u64 = 1 << 30,
    }
}

/// Dropping the last clone writes what still waits.
#[derive(Clone)]
pub(crate) struct EventLog(Arc<Running>);

struct Running {
    store: Arc<Store>,
    inbox: Arc<Inbox>,
    end: watch::Receiver<u64>,
    readers: watch::Sender<copies::Readers>,
    catch_up: CatchUp,
    is_joining: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    writer: Option<JoinHandle<()>>,
}

impl EventLog {
    pub(crate) fn open(dir: &Path, settings: &LogSettings) -> Result<Self> {
        stored::private_dir(dir)?;
        let retention =
            Retention { bytes: settings.event_log_max_bytes, age: settings.event_log_max_age.0 };
        let (store, dir) =
            (Store::open((&dir.join("events.redb")).into(), retention)?, dir.to_owned());
        Self::start(store.with_disk_limit(move |used| disk::limit(&dir, retention.bytes, used)))
    }

    fn start(store: Store) -> Result<Self> {
        let writer = Writer::start(&store)?;
        let catch_up = CatchUp::new(store.has_bookmarks()?);
        let (store, inbox, end) = (Arc::new(store), Arc::default(), writer.end.subscribe());
        let writer = std::thread::Builder::new().name("event-log".into()).spawn({
            let (store, inbox) = (store.clone(), Arc::clone(&inbox));
            move || writer.run(&store, &inbox)
        })?;
        Ok(Self(Arc::new(Running {
            store,
            inbox,
            end,
            readers: watch::Sender::default(),
            catch_up,
            is_joining: OnceLock::new(),
            writer: Some(writer),
        })))
    }

    /// Logs a minion's batch, in the order of the calls, and answers once it is on disk. While
    /// 32 MiB of batches wait, more are refused as busy, and their minions send them again.
    pub(crate) fn receive(
        &self,
        minion: &MinionId,
        epoch: Epoch,
        batch: EventBatch,
        responder: Responder,
    ) {
        let (minion, standing) = (minion.clone(), self.0.catch_up.standing());
        self.0.inbox.receive(Input::Batch { minion, epoch, batch, standing }, responder);
    }

    /// Logs an event of the master's own, with `data` as its body. While 32 MiB of them wait, more
    /// are dropped, and counted in a `brine/log/dropped` event.
    pub(crate) fn publish(&self, tag: String, data: Value) {
        self.0.inbox.publish(tag, data, Audience::Here);
    }

    /// As [`publish`](Self::publish), for an event of a job, which every member of the cluster logs.
    /// Of the events that have one `key`, each logs the first. It blocks while the log is far behind,
    /// unless that cannot be written.
    pub(crate) fn publish_to_cluster(&self, tag: String, data: Value, key: Option<EventKey>) {
        self.0.inbox.publish(tag, data, Audience::Cluster(key));
    }

    /// The tag and JSON of one event, unless it has left the log.
    pub(crate) async fn get(&self, seq: u64) -> Result<Option<(String, String)>> {
        let store = self.0.store.clone();
        blocking(move || store.get(seq)).await
    }

    /// How many events have left the log.
    pub(crate) async fn removed(&self) -> Result<u64> {
        let store = self.0.store.clone();
        blocking(move || store.removed()).await
    }

    /// Returns once all that came before is on disk, or with the reason why it is not.
    pub(crate) async fn flush(&self) -> Result<()> {
        self.0.inbox.flush(None).await.context("the event log has stopped")?
    }

    /// The `seq` of the latest event on disk.
    pub(crate) fn end(&self) -> u64 {
        *self.0.end.borrow()
    }

    /// Starts after the event whose `seq` is `since`, or else after the latest on disk.
    pub(crate) fn subscribe(&self, since: Option<u64>) -> Subscription {
        let (store, last) = (self.0.store.clone(), self.0.end.clone());
        let end = *last.borrow();
        Subscription { store, last, end, place: since.unwrap_or(end) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.inbox.close();
        if let Some(writer) = self.writer.take() {
            // A panic there has been reported already.
            let _ = writer.join();
        }
    }
}

/// A place in the log. It holds no events, so a subscriber that stalls costs nothing.
pub(crate) struct Subscription {
    store: Arc<Store>,
    last: watch::Receiver<u64>,
    /// The end of the log when the subscription began.
    end: u64,
    place: u64,
}

impl Subscription {
    /// The `seq` of the last event that it has passed.
    pub(crate) fn place(&self) -> u64 {
        self.place
    }

    /// The next items: at least one, and about 256 KiB at most. Returns `None` at the end that the
    /// log had when the subscription began, or with `follow` when the log is closed. Cancel-safe.
    pub(crate) async fn next_batch(&mut self, follow: bool) -> Result<Option<Vec<Item>>> {
        let (mut place, latest) = (self.place, *self.last.borrow());
        ensure!(
            place <= latest,
            "since={place} is past the end of this master's event log, which is at {latest}; \
             each master numbers its own log, and starts again on an empty disk"
        );
        let last = match follow {
            true => self.last.wait_for(|last| *last > place).await.map_or(place, |last| *last),
            false => self.end,
        };
        if last <= place {
            return Ok(None);
        }
        let store = self.store.clone();
        let read = move || store.read(&mut place, last).map(|items| (items, place));
        let (items, place) = tokio::task::spawn_blocking(read).await??;
        self.place = place;
        Ok(Some(items))
    }
}

#[cfg(test)]
mod tests;
