//! The outbox: events wait here, on disk, until their masters have them. The service and any number
//! of one-shot calls use one folder at the same time.
//!
//! [`queue`] is the state machine. This module, [`link`] and [`folder`] give it threads, sessions,
//! files and clocks.

mod flat;
mod folder;
mod link;
mod queue;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_common::config::Seconds;
use brine_common::locked::Locked;
use brine_common::service::blocking;
use brine_common::transport::Address;
use brine_common::{settings, stored};
use brine_wire::MinionId;
use brine_wire::events::{Content, Reading};
use brine_wire::value::Value;
use folder::Folder;
pub(crate) use link::Until;
pub(crate) use queue::{Audience, Backlog, Fate, Queued};
use queue::{Bounds, Draft, Queue};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use crate::secrets;

/// How much may wait in memory for the next sync. Past it, `enqueue` waits its turn.
const WAITING_BYTES: usize = 4 << 20;

/// How much one sync takes, give or take an event.
const GROUP_BYTES: usize = 256 << 10;

/// What a waiting event costs beside its content.
const OVERHEAD_BYTES: usize = 128;

settings! {
    pub(crate) struct OutboxSettings {
        /// For how many seconds an event waits for a master that is away.
        event_outbox_max_age: Seconds = Seconds::new(24 * 60 * 60),
        /// How many bytes of disk the waiting events may take.
        event_outbox_max_bytes: u64 = 256 << 20,
    }
}

pub(crate) struct NewEvent {
    pub(crate) tag: String,
    pub(crate) data: Value,
    /// An event with the key of one from the last 24 hours is taken for that one.
    pub(crate) key: Option<String>,
    /// Only the first master to be sent it gets it.
    pub(crate) one_master: bool,
}

#[derive(Clone)]
pub(crate) struct Outbox(Arc<Shared>, Speaker);

/// Whose events a handle queues.
#[derive(Clone, Default)]
struct Speaker {
    minion: Option<MinionId>,
    reaction_depth: Option<u8>,
}

struct Shared {
    dir: PathBuf,
    queue: Mutex<Queue<Folder>>,
    waiting: Mutex<Waiting>,
    room: Arc<Semaphore>,
    /// Wakes the links when this process has changed the queue.
    changed: watch::Sender<()>,
    /// [`Queue::heard`], so that those who wait for a master need not each look after every change.
    heard: watch::Sender<u64>,
}

#[derive(Default)]
struct Waiting {
    events: VecDeque<(Draft, Caller)>,
    /// Whether a thread is on its way to take them.
    writing: bool,
}

struct Caller {
    answer: oneshot::Sender<Result<Queued>>,
    room: OwnedSemaphorePermit,
}

impl Outbox {
    pub(crate) fn open(dir: &Path, settings: &OutboxSettings, audience: Audience) -> Result<Self> {
        stored::private_dir(dir)?;
        let (bytes, age) = (settings.event_outbox_max_bytes, settings.event_outbox_max_age.0);
        // Small enough to read at each opening, and to keep the files close to the queue's size.
        let bounds = Bounds { bytes, age, segment_bytes: (bytes / 16).clamp(2 << 10, 512 << 10) };
        let queue = Queue::open(Folder(dir.to_owned()), bounds, audience, folder::now())
            .with_context(|| format!("cannot open the outbox in {}", dir.display()))?;
        let shared = Shared {
            dir: dir.to_owned(),
            queue: Mutex::new(queue),
            waiting: Mutex::default(),
            room: Arc::new(Semaphore::new(WAITING_BYTES)),
            changed: watch::Sender::new(()),
            heard: watch::Sender::new(0),
        };
        Ok(Self(Arc::new(shared), Speaker::default()))
    }

    /// Has `enqueue` refuse another minion's tags too, which otherwise only the masters do.
    pub(crate) fn speaking_for(self, minion: MinionId) -> Self {
        Self(self.0, Speaker { minion: Some(minion), ..self.1 })
    }

    /// Has `enqueue` mark its events as those of a reaction, so that masters can tell a loop.
    pub(crate) fn within_reaction(self, reaction_depth: Option<u8>) -> Self {
        Self(self.0, Speaker { reaction_depth, ..self.1 })
    }

    /// Returns once the event is on disk. Callers that wait at the same time share a sync.
    pub(crate) async fn enqueue(&self, event: NewEvent) -> Result<Queued> {
        let NewEvent { mut tag, mut data, key, one_master } = event;
        mask(&mut tag, &mut data);
        ensure!(key.as_deref() != Some(""), "event_id is empty; give a name, or leave it out");
        let Speaker { ref minion, reaction_depth } = self.1;
        let content = Content { reaction_depth, ..Content::new(tag, &data, key.as_deref()) };
        drop(data);
        content.check(minion.as_ref())?;
        let cost = (OVERHEAD_BYTES + content.bytes()) as u32;
        let room = self.0.room.clone().acquire_many_owned(cost).await?;
        let (answer, queued) = oneshot::channel();
        self.hand_over(Draft { content, one_master }, Caller { answer, room });
        queued.await.context("the event was not queued, because the process is stopping")?
    }

    pub(crate) async fn fate(&self, event: Queued) -> Result<Fate> {
        let outbox = self.clone();
        blocking(move || outbox.with_queue(|queue, _| queue.fate(event))).await
    }

    /// Waits for this process's links to bring an event to a master. Returns whether one has it.
    pub(crate) async fn await_any_master(&self, event: Queued, patience: Duration) -> Result<bool> {
        let (mut heard, deadline) = (self.0.heard.subscribe(), Instant::now() + patience);
        loop {
            // A call that delivers it wakes nobody here.
            let next_look = deadline.min(Instant::now() + link::POLL);
            let passed = heard.wait_for(|&count| count > event.number);
            let is_over = timeout_at(next_look, passed).await.is_ok() || next_look == deadline;
            let fate = self.fate(event).await?;
            if fate.heard || is_over {
                return Ok(fate.heard);
            }
        }
    }

    /// What is queued for the masters behind an address. This reads the disk, and may wait for a sync.
    pub(crate) fn backlog(&self, address: &Address) -> Result<Backlog> {
        self.with_queue(|queue, now| queue.backlog(now, address))
    }

    fn hand_over(&self, draft: Draft, caller: Caller) {
        let mut waiting = self.0.waiting.locked();
        waiting.events.push_back((draft, caller));
        if !std::mem::replace(&mut waiting.writing, true) {
            let outbox = self.clone();
            tokio::task::spawn_blocking(move || outbox.write_waiting());
        }
    }

    fn write_waiting(&self) {
        while let Some((drafts, callers)) = self.take_group() {
            let outcomes = match self.with_queue(|queue, now| queue.enqueue(now, &drafts)) {
                Ok(outcomes) => outcomes.into_iter().map(|outcome| Ok(outcome?)).collect(),
                Err(error) => Vec::from_iter(drafts.iter().map(|_| Err(anyhow!("{error:#}")))),
            };
            self.0.changed.send_replace(());
            for (caller, outcome) in callers.into_iter().zip(outcomes) {
                // The event stays queued if its caller has gone.
                let _ = caller.answer.send(outcome);
            }
        }
    }

    fn take_group(&self) -> Option<(Vec<Draft>, Vec<Caller>)> {
        let mut waiting = self.0.waiting.locked();
        let mut bytes = 0;
        let fits = |(_, caller): &&(Draft, Caller)| {
            let before = bytes;
            bytes += caller.room.num_permits();
            before < GROUP_BYTES
        };
        let count = waiting.events.iter().take_while(fits).count();
        waiting.writing = count > 0;
        waiting.writing.then(|| waiting.events.drain(..count).unzip())
    }

    fn with_queue<T>(
        &self,
        work: impl FnOnce(&mut Queue<Folder>, Reading) -> Result<T>,
    ) -> Result<T> {
        let mut queue = self.0.queue.locked();
        let (outcome, heard) = (work(&mut queue, folder::now()), queue.heard());
        self.0.heard.send_if_modified(|known| std::mem::replace(known, heard) != heard);
        outcome.with_context(|| format!("in the outbox {}", self.0.dir.display()))
    }
}

/// Takes the secrets out of an event. The parts of a reserved tag that make it this minion's stay.
fn mask(tag: &mut String, data: &mut Value) {
    let parts = if tag.starts_with("salt/state_result/") { 4 } else { 3 };
    let end = tag.match_indices('/').nth(parts - 1).filter(|_| tag.starts_with("salt/"));
    let mut rest = tag.split_off(end.map_or(0, |(at, _)| at));
    if secrets::mask_words(&mut rest) {
        tracing::warn!("a secret is masked in the tag {tag}{rest}, so rules see it that way");
    }
    tag.push_str(&rest);
    secrets::mask(data);
}

#[cfg(test)]
mod tests;
