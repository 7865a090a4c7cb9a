//! The one thread that writes the log. All that arrives during one sync shares the next.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use brine_common::clock::Timestamp;
use brine_common::locked::Locked;
use brine_common::transport::Responder;
use brine_wire::events::{EventBatch, EventId, Reading};
use brine_wire::random;
use brine_wire::value::{Value, json};
use tokio::sync::{oneshot, watch};

use super::store::{Audience, Committed, Input, OwnEvent, Store};

/// The most that may wait of minions' batches, and apart from that of the master's own events.
const WAITING_BYTES: usize = 32 << 20;

/// How much one commit takes, give or take a batch.
const GROUP_BYTES: usize = 2 << 20;

/// What anything costs in memory beside its text.
const OVERHEAD_BYTES: usize = 128;

/// The pause after a failed commit, and the least between two that only remove old events.
const PAUSE: Duration = Duration::from_secs(1);

/// What waits for the writer, in the order in which it came.
#[derive(Default)]
pub(super) struct Inbox {
    waiting: Mutex<Waiting>,
    arrived: Condvar,
    /// Tells of each commit's end.
    tried: Condvar,
}

#[derive(Default)]
struct Waiting {
    jobs: VecDeque<Job>,
    batch_bytes: usize,
    /// Counted until they are on disk, since a failed commit puts them back.
    own_bytes: usize,
    /// Own events for which there was no room, and which the log does not yet tell of.
    dropped: u64,
    /// The last commit failed.
    is_failing: bool,
    closed: bool,
}

enum Job {
    Batch(Input, Responder),
    Write(Input),
    Flush(Option<Input>, oneshot::Sender<Result<()>>),
}

impl Inbox {
    pub(super) fn receive(&self, input: Input, responder: Responder) {
        let mut waiting = self.waiting();
        if waiting.batch_bytes >= WAITING_BYTES {
            drop(waiting);
            return responder.fail("the master's event log is busy");
        }
        waiting.batch_bytes += cost(&input);
        self.push(waiting, Job::Batch(input, responder));
    }

    pub(super) fn publish(&self, tag: String, data: Value, audience: Audience) {
        let Some(input) = own(tag, data, audience) else { return };
        // Jobs are slowed down to the log's pace, and leave half of the room to other events.
        let must_wait = |waiting: &mut Waiting| {
            matches!(audience, Audience::Cluster(_))
                && waiting.own_bytes >= WAITING_BYTES / 2
                && !waiting.is_failing
        };
        let waited = self.tried.wait_while(self.waiting(), must_wait);
        let mut waiting = waited.unwrap_or_else(PoisonError::into_inner);
        if waiting.own_bytes >= WAITING_BYTES {
            waiting.dropped += 1;
            return;
        }
        waiting.own_bytes += cost(&input);
        self.push(waiting, Job::Write(input));
    }

    /// `copy` is tried once. Each peer's link waits for its last one, which bounds them.
    pub(super) fn flush(&self, copy: Option<Input>) -> oneshot::Receiver<Result<()>> {
        let (done, receiver) = oneshot::channel();
        self.push(self.waiting(), Job::Flush(copy, done));
        receiver
    }

    /// Has the writer end once it has tried all that waits.
    pub(super) fn close(&self) {
        self.waiting().closed = true;
        self.arrived.notify_one();
    }

    fn push(&self, mut waiting: MutexGuard<Waiting>, job: Job) {
        waiting.jobs.push_back(job);
        drop(waiting);
        self.arrived.notify_one();
    }

    /// Waits for work, for `patience` at most. Returns `None` at the end.
    fn take(&self, patience: Duration) -> Option<Group> {
        let idle = |waiting: &mut Waiting| {
            waiting.jobs.is_empty() && waiting.dropped == 0 && !waiting.closed
        };
        let waited = self.arrived.wait_timeout_while(self.waiting(), patience, idle);
        let (mut waiting, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if waiting.dropped > 0 && waiting.own_bytes < WAITING_BYTES {
            let count = std::mem::take(&mut waiting.dropped);
            tracing::warn!("the event log fell behind, and dropped {count} of the master's events");
            let report = own("brine/log/dropped".into(), json!({"count": count}), Audience::Here);
            waiting.own_bytes += report.as_ref().map_or(0, cost);
            waiting.jobs.extend(report.map(Job::Write));
        }
        if waiting.closed && waiting.jobs.is_empty() {
            return None;
        }
        let mut group = Group::default();
        while group.batch_bytes + group.own_bytes < GROUP_BYTES
            && let Some(job) = waiting.jobs.pop_front()
        {
            group.add(job);
        }
        waiting.batch_bytes -= group.batch_bytes;
        Some(group)
    }

    /// Notes how many bytes of own events a commit wrote, or None if it failed. Returns whether the one
    /// before it had failed.
    fn note_commit(&self, own_bytes: Option<usize>) -> bool {
        let mut waiting = self.waiting();
        waiting.own_bytes -= own_bytes.unwrap_or(0);
        self.tried.notify_all();
        std::mem::replace(&mut waiting.is_failing, own_bytes.is_none())
    }

    /// Puts back what nobody would send again, and pauses. Returns false at the end.
    fn retry(&self, inputs: Vec<Input>, error: &anyhow::Error) -> bool {
        let mut waiting = self.waiting();
        for input in inputs.into_iter().rev().filter(|input| matches!(input, Input::Own(_))) {
            waiting.jobs.push_front(Job::Write(input));
        }
        // What is put back could keep those behind it from ever being answered.
        waiting.batch_bytes = 0;
        for job in std::mem::take(&mut waiting.jobs) {
            match job {
                Job::Write(_) => waiting.jobs.push_back(job),
                Job::Batch(_, responder) => responder.fail(error),
                Job::Flush(_, done) => drop(done.send(Err(anyhow!("{error:#}")))),
            }
        }
        let waited = self.arrived.wait_timeout_while(waiting, PAUSE, |waiting| !waiting.closed);
        !waited.unwrap_or_else(PoisonError::into_inner).0.closed
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.locked()
    }
}

/// The work of one commit.
#[derive(Default)]
struct Group {
    inputs: Vec<Input>,
    responders: Vec<Responder>,
    flushes: Vec<oneshot::Sender<Result<()>>>,
    batch_bytes: usize,
    own_bytes: usize,
}

impl Group {
    fn add(&mut self, job: Job) {
        match job {
            Job::Batch(input, responder) => {
                self.batch_bytes += cost(&input);
                self.inputs.push(input);
                self.responders.push(responder);
            }
            Job::Write(input) => {
                self.own_bytes += cost(&input);
                self.inputs.push(input);
            }
            Job::Flush(copy, done) => {
                self.inputs.extend(copy);
                self.flushes.push(done);
            }
        }
    }
}

pub(super) struct Writer {
    run: u64,
    started: Instant,
    /// The end of the log on disk.
    pub(super) end: watch::Sender<u64>,
    trim_in: Option<Duration>,
}

impl Writer {
    pub(super) fn start(store: &Store) -> Result<Self> {
        let (run, end) = (u64::from_le_bytes(random()), watch::Sender::new(0));
        let mut writer = Self { run, started: Instant::now(), end, trim_in: None };
        writer.commit(store, &[])?;
        Ok(writer)
    }

    pub(super) fn run(mut self, store: &Store, inbox: &Inbox) {
        while let Some(group) = inbox.take(self.patience()) {
            let Group { inputs, responders, flushes, own_bytes, .. } = group;
            match self.commit(store, &inputs) {
                Ok(Committed { replies, .. }) => {
                    if inbox.note_commit(Some(own_bytes)) {
                        tracing::info!("the event log can be written again");
                    }
                    for (responder, reply) in responders.into_iter().zip(replies) {
                        responder.finish::<EventBatch>(reply);
                    }
                    flushes.into_iter().for_each(|done| drop(done.send(Ok(()))));
                }
                Err(error) => {
                    if !inbox.note_commit(None) {
                        tracing::error!("{error:#}; minions keep their events until this is fixed");
                    }
                    responders.into_iter().for_each(|responder| responder.fail(&error));
                    flushes.into_iter().for_each(|done| drop(done.send(Err(anyhow!("{error:#}")))));
                    if !inbox.retry(inputs, &error) {
                        return;
                    }
                }
            }
        }
    }

    fn commit(&mut self, store: &Store, inputs: &[Input]) -> Result<Committed> {
        let steady = self.started.elapsed().as_micros() as u64;
        let now = Reading { run: self.run, steady, wall: Timestamp::now().0 };
        let committed = store.commit(now, inputs)?;
        self.end.send_if_modified(|end| std::mem::replace(end, committed.end) != *end);
        self.trim_in = committed.trim_in;
        Ok(committed)
    }

    fn patience(&self) -> Duration {
        match self.trim_in {
            None => Duration::MAX,
            Some(Duration::ZERO) => Duration::ZERO,
            Some(wait) => wait.max(PAUSE),
        }
    }
}

fn own(tag: String, data: Value, audience: Audience) -> Option<Input> {
    OwnEvent::new(EventId::new(Timestamp::now().0, random()), tag, data)
        .inspect_err(|why| tracing::warn!("an event of the master cannot be logged: {why}"))
        .ok()
        .map(|event| Input::Own(event.for_audience(audience)))
}

fn cost(input: &Input) -> usize {
    let text = match input {
        Input::Batch { batch, .. } => {
            let contents = batch.events.iter().flat_map(|event| &event.content);
            batch.events.len() * OVERHEAD_BYTES + contents.map(|it| it.bytes()).sum::<usize>()
        }
        Input::Own(OwnEvent { body, .. }) => body.tag.len() + body.fields.len(),
        Input::Copy { .. } => 0,
    };
    OVERHEAD_BYTES + text
}
