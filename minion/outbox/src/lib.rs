//! The outbox: a durable queue that holds events until their masters have them. The daemon and any
//! number of one-shot calls use the same directory concurrently.
//!
//! [`queue`] is the state machine. This module, [`link`] and [`disk`] supply its threads, sessions,
//! files and clocks.

mod flat;
mod link;
pub mod queue;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_runtime::config::Seconds;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_runtime::{secrets, settings, storage};
use brine_transport::Address;
use brine_wire::MinionId;
use brine_wire::minion::events::{ClockReading, EventContent};
use brine_wire::value::Value;
use disk::DiskIo;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use queue::{Bounds, CheckedEvent, Queue};

pub use link::{DeliveryError, Until};
pub use queue::{Backlog, DeliveryStatus, QueuedEvent, Recipients};

/// How many bytes of events may wait in memory for the next sync. Beyond this, `enqueue` waits.
const MAX_PENDING_BYTES: usize = 4 << 20;

/// The size of one group commit, which may be exceeded by one event.
const GROUP_COMMIT_BYTES: usize = 256 << 10;

/// The memory that a pending event takes in addition to its content.
const OVERHEAD_BYTES: usize = 128;

settings! {
    pub struct OutboxSettings {
        /// How many seconds an event waits for an unreachable master.
        event_outbox_max_age: Seconds = Seconds::new(24 * 60 * 60),
        /// How many bytes of disk the queued events may use.
        event_outbox_max_bytes: u64 = 256 << 20,
    }
}

pub struct NewEvent {
    pub tag: String,
    pub data: Value,
    /// An idempotency key. An event with the same key as one from the last 24 hours is treated as
    /// that event.
    pub key: Option<String>,
    /// Deliver only to the first master that it is sent to.
    pub one_master: bool,
}

#[derive(Clone)]
pub struct Outbox(Arc<OutboxInner>, EventOrigin);

/// The origin of the events that are queued through one [`Outbox`] handle.
#[derive(Clone, Default)]
struct EventOrigin {
    minion: Option<MinionId>,
    reaction_depth: Option<u8>,
}

struct OutboxInner {
    dir: PathBuf,
    queue: Mutex<Queue<DiskIo>>,
    pending: Mutex<PendingWrites>,
    capacity: Arc<Semaphore>,
    /// Wakes the links when this process has changed the queue.
    changed: watch::Sender<()>,
    /// Publishes [`Queue::delivered`], so that waiters need not each read the queue after every
    /// change.
    delivered: watch::Sender<u64>,
}

#[derive(Default)]
struct PendingWrites {
    events: VecDeque<(CheckedEvent, Waiter)>,
    /// Whether a writer thread has been started to take them.
    writing: bool,
}

struct Waiter {
    reply: oneshot::Sender<Result<QueuedEvent>>,
    permit: OwnedSemaphorePermit,
}

impl Outbox {
    pub fn open(dir: &Path, settings: &OutboxSettings, recipients: Recipients) -> Result<Self> {
        storage::private_dir(dir)?;
        let (bytes, age) = (settings.event_outbox_max_bytes, settings.event_outbox_max_age.0);
        // Keep segments small, since the last is read on every open and disk space is freed a
        // segment at a time.
        let bounds = Bounds { bytes, age, segment_bytes: (bytes / 16).clamp(2 << 10, 512 << 10) };
        let queue = Queue::open(DiskIo(dir.to_owned()), bounds, recipients, disk::now())
            .with_context(|| format!("cannot open the outbox in {}", dir.display()))?;
        let inner = OutboxInner {
            dir: dir.to_owned(),
            queue: Mutex::new(queue),
            pending: Mutex::default(),
            capacity: Arc::new(Semaphore::new(MAX_PENDING_BYTES)),
            changed: watch::Sender::new(()),
            delivered: watch::Sender::new(0),
        };
        Ok(Self(Arc::new(inner), EventOrigin::default()))
    }

    /// Makes `enqueue` also reject tags that belong to another minion. Otherwise only the masters
    /// check that.
    pub fn with_minion_id(self, minion: MinionId) -> Self {
        Self(self.0, EventOrigin { minion: Some(minion), ..self.1 })
    }

    /// Makes `enqueue` mark events as caused by a reaction, so that masters can detect loops.
    pub fn with_reaction_depth(self, reaction_depth: Option<u8>) -> Self {
        Self(self.0, EventOrigin { reaction_depth, ..self.1 })
    }

    /// Queues an event and returns once it is on disk. Concurrent callers share one sync.
    pub async fn enqueue(&self, event: NewEvent) -> Result<QueuedEvent> {
        let NewEvent { mut tag, mut data, key, one_master } = event;
        mask_secrets(&mut tag, &mut data);
        ensure!(key.as_deref() != Some(""), "event_id is empty; give a name, or leave it out");
        let EventOrigin { ref minion, reaction_depth } = self.1;
        let content =
            EventContent { reaction_depth, ..EventContent::new(tag, &data, key.as_deref()) };
        drop(data);
        content.check(minion.as_ref())?;
        let cost = (OVERHEAD_BYTES + content.bytes()) as u32;
        let permit = self.0.capacity.clone().acquire_many_owned(cost).await?;
        let (reply, queued) = oneshot::channel();
        self.submit(CheckedEvent { content, one_master }, Waiter { reply, permit });
        queued.await.context("the event was not queued, because the process is stopping")?
    }

    pub async fn delivery_status(&self, event: QueuedEvent) -> Result<DeliveryStatus> {
        let outbox = self.clone();
        blocking(move || outbox.with_queue(|queue, _| queue.delivery_status(event))).await
    }

    /// Waits up to `timeout` for any master to receive the event. Returns whether one has.
    pub async fn await_any_master(&self, event: QueuedEvent, timeout: Duration) -> Result<bool> {
        let (mut delivered, deadline) = (self.0.delivered.subscribe(), Instant::now() + timeout);
        loop {
            // Poll too, since delivery by another process does not wake this one.
            let next_poll = deadline.min(Instant::now() + link::POLL_INTERVAL);
            let reached = delivered.wait_for(|&count| count > event.number);
            let is_last_check =
                timeout_at(next_poll, reached).await.is_ok() || next_poll == deadline;
            let status = self.delivery_status(event).await?;
            if status.delivered || is_last_check {
                return Ok(status.delivered);
            }
        }
    }

    /// The backlog for the masters at an address. Reads from disk, and may block on a sync.
    pub fn backlog(&self, address: &Address) -> Result<Backlog> {
        self.with_queue(|queue, now| queue.backlog(now, address))
    }

    fn submit(&self, event: CheckedEvent, waiter: Waiter) {
        let mut pending = self.0.pending.locked();
        pending.events.push_back((event, waiter));
        if !std::mem::replace(&mut pending.writing, true) {
            let outbox = self.clone();
            tokio::task::spawn_blocking(move || outbox.write_pending());
        }
    }

    fn write_pending(&self) {
        while let Some((events, waiters)) = self.take_group() {
            let outcomes = match self.with_queue(|queue, now| queue.enqueue(now, &events)) {
                Ok(outcomes) => outcomes.into_iter().map(|outcome| Ok(outcome?)).collect(),
                Err(error) => Vec::from_iter(events.iter().map(|_| Err(anyhow!("{error:#}")))),
            };
            self.0.changed.send_replace(());
            for (waiter, outcome) in waiters.into_iter().zip(outcomes) {
                // The event stays queued even if its caller has gone.
                let _ = waiter.reply.send(outcome);
            }
        }
    }

    fn take_group(&self) -> Option<(Vec<CheckedEvent>, Vec<Waiter>)> {
        let mut pending = self.0.pending.locked();
        let mut bytes = 0;
        let fits = |(_, waiter): &&(CheckedEvent, Waiter)| {
            let before = bytes;
            bytes += waiter.permit.num_permits();
            before < GROUP_COMMIT_BYTES
        };
        let count = pending.events.iter().take_while(fits).count();
        pending.writing = count > 0;
        pending.writing.then(|| pending.events.drain(..count).unzip())
    }

    fn with_queue<T>(
        &self,
        work: impl FnOnce(&mut Queue<DiskIo>, ClockReading) -> Result<T>,
    ) -> Result<T> {
        let mut queue = self.0.queue.locked();
        let (outcome, delivered) = (work(&mut queue, disk::now()), queue.delivered());
        self.0.delivered.send_if_modified(|known| std::mem::replace(known, delivered) != delivered);
        outcome.with_context(|| format!("in the outbox {}", self.0.dir.display()))
    }
}

/// Masks secrets in an event. The leading segments of a reserved tag, which identify this minion,
/// are left intact.
fn mask_secrets(tag: &mut String, data: &mut Value) {
    let reserved_segments = if tag.starts_with("salt/state_result/") { 4 } else { 3 };
    let end =
        tag.match_indices('/').nth(reserved_segments - 1).filter(|_| tag.starts_with("salt/"));
    let mut rest = tag.split_off(end.map_or(0, |(at, _)| at));
    if secrets::mask_words(&mut rest) {
        tracing::warn!("a secret is masked in the tag {tag}{rest}, so rules see it that way");
    }
    tag.push_str(&rest);
    secrets::mask(data);
}

mod disk;
#[cfg(test)]
mod tests;
