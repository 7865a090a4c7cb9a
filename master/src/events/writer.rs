//! The event log's writer thread. It uses group commit: everything that arrives during one fsync
//! shares the next.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use brine_eventlog::{Committed, LogInput, MasterEvent, Recipients, Store};
use brine_runtime::clock::Timestamp;
use brine_runtime::locked::Locked;
use brine_transport::Responder;
use brine_wire::minion::events::{ClockReading, EventBatch, EventId};
use brine_wire::random;
use brine_wire::value::{Value, json};
use tokio::sync::{oneshot, watch};

/// The queue limit for minions' batches, and separately for master events.
const MAX_QUEUED_BYTES: usize = 32 << 20;

/// The size of one commit, which may be exceeded by one batch.
const GROUP_BYTES: usize = 2 << 20;

/// The memory that an input or event takes, excluding its text.
const OVERHEAD_BYTES: usize = 128;

/// The delay after a failed commit, and the minimum interval between commits that only expire
/// events.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The writer's FIFO queue.
#[derive(Default)]
pub(super) struct WriteQueue {
    state: Mutex<QueueState>,
    arrived: Condvar,
    /// Notified after each commit, whether or not it succeeded.
    commit_done: Condvar,
}

#[derive(Default)]
struct QueueState {
    operations: VecDeque<Operation>,
    batch_bytes: usize,
    /// The size of the master events that are not yet durable. It includes those being committed,
    /// since a failed commit requeues them.
    master_bytes: usize,
    /// How many master events were dropped because the queue was full, and are not yet reported.
    dropped: u64,
    /// The last commit failed.
    is_failing: bool,
    closed: bool,
}

enum Operation {
    Batch(LogInput, Responder),
    Write(LogInput),
    Flush(Option<LogInput>, oneshot::Sender<Result<()>>),
}

impl WriteQueue {
    pub(super) fn receive(&self, input: LogInput, responder: Responder) {
        let mut state = self.state();
        if state.batch_bytes >= MAX_QUEUED_BYTES {
            drop(state);
            return responder.fail("the master's event log is busy");
        }
        state.batch_bytes += memory_bytes(&input);
        self.push(state, Operation::Batch(input, responder));
    }

    pub(super) fn publish(&self, tag: String, data: Value, recipients: Recipients) {
        let Some(input) = master_input(tag, data, recipients) else { return };
        // Apply backpressure to job events, leaving half of the queue for other events.
        let must_wait = |state: &mut QueueState| {
            matches!(recipients, Recipients::Cluster(_))
                && state.master_bytes >= MAX_QUEUED_BYTES / 2
                && !state.is_failing
        };
        let waited = self.commit_done.wait_while(self.state(), must_wait);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        if state.master_bytes >= MAX_QUEUED_BYTES {
            state.dropped += 1;
            return;
        }
        state.master_bytes += memory_bytes(&input);
        self.push(state, Operation::Write(input));
    }

    /// Queues a flush, with an optional hook or batch from a peer, which is not retried. The caller
    /// bounds how many of those are queued.
    pub(super) fn flush(&self, replicated: Option<LogInput>) -> oneshot::Receiver<Result<()>> {
        let (done, receiver) = oneshot::channel();
        self.push(self.state(), Operation::Flush(replicated, done));
        receiver
    }

    /// Makes the writer exit once it has attempted everything queued.
    pub(super) fn close(&self) {
        self.state().closed = true;
        self.arrived.notify_one();
    }

    fn push(&self, mut state: MutexGuard<QueueState>, operation: Operation) {
        state.operations.push_back(operation);
        drop(state);
        self.arrived.notify_one();
    }

    /// Waits up to `timeout` for work. Returns `None` once the queue is closed and empty.
    fn take(&self, timeout: Duration) -> Option<CommitGroup> {
        let idle = |state: &mut QueueState| {
            state.operations.is_empty() && state.dropped == 0 && !state.closed
        };
        let waited = self.arrived.wait_timeout_while(self.state(), timeout, idle);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.dropped > 0 && state.master_bytes < MAX_QUEUED_BYTES {
            let count = std::mem::take(&mut state.dropped);
            tracing::warn!("the event log fell behind, and dropped {count} of the master's events");
            let report = master_input(
                "brine/log/dropped".into(),
                json!({"count": count}),
                Recipients::Local,
            );
            state.master_bytes += report.as_ref().map_or(0, memory_bytes);
            state.operations.extend(report.map(Operation::Write));
        }
        if state.closed && state.operations.is_empty() {
            return None;
        }
        let mut group = CommitGroup::default();
        while group.batch_bytes + group.master_bytes < GROUP_BYTES
            && let Some(operation) = state.operations.pop_front()
        {
            group.add(operation);
        }
        state.batch_bytes -= group.batch_bytes;
        Some(group)
    }

    /// Records a commit's result: the bytes of master events written, or `None` on failure. Returns
    /// whether the previous commit failed.
    fn record_commit(&self, master_bytes: Option<usize>) -> bool {
        let mut state = self.state();
        state.master_bytes -= master_bytes.unwrap_or(0);
        self.commit_done.notify_all();
        std::mem::replace(&mut state.is_failing, master_bytes.is_none())
    }

    /// Requeues the master events of a failed commit, which nobody would resend, and sleeps.
    /// Returns false if the queue is closed.
    fn retry(&self, inputs: Vec<LogInput>, error: &anyhow::Error) -> bool {
        let mut state = self.state();
        for input in inputs.into_iter().rev().filter(|input| matches!(input, LogInput::Master(_))) {
            state.operations.push_front(Operation::Write(input));
        }
        // Fail the queued batches and flushes now: the requeued events could block them forever.
        state.batch_bytes = 0;
        for operation in std::mem::take(&mut state.operations) {
            match operation {
                Operation::Write(_) => state.operations.push_back(operation),
                Operation::Batch(_, responder) => responder.fail(error),
                Operation::Flush(_, done) => drop(done.send(Err(anyhow!("{error:#}")))),
            }
        }
        let waited = self.arrived.wait_timeout_while(state, RETRY_DELAY, |state| !state.closed);
        !waited.unwrap_or_else(PoisonError::into_inner).0.closed
    }

    fn state(&self) -> MutexGuard<'_, QueueState> {
        self.state.locked()
    }
}

/// The operations of one commit.
#[derive(Default)]
struct CommitGroup {
    inputs: Vec<LogInput>,
    responders: Vec<Responder>,
    flushes: Vec<oneshot::Sender<Result<()>>>,
    batch_bytes: usize,
    master_bytes: usize,
}

impl CommitGroup {
    fn add(&mut self, operation: Operation) {
        match operation {
            Operation::Batch(input, responder) => {
                self.batch_bytes += memory_bytes(&input);
                self.inputs.push(input);
                self.responders.push(responder);
            }
            Operation::Write(input) => {
                self.master_bytes += memory_bytes(&input);
                self.inputs.push(input);
            }
            Operation::Flush(replicated, done) => {
                self.inputs.extend(replicated);
                self.flushes.push(done);
            }
        }
    }
}

pub(super) struct Writer {
    run: u64,
    started: Instant,
    /// The last durable `seq`.
    pub(super) end: watch::Sender<u64>,
    next_trim_in: Option<Duration>,
}

impl Writer {
    pub(super) fn start(store: &Store) -> Result<Self> {
        let (run, end) = (u64::from_le_bytes(random()), watch::Sender::new(0));
        let mut writer = Self { run, started: Instant::now(), end, next_trim_in: None };
        writer.commit(store, &[])?;
        Ok(writer)
    }

    pub(super) fn run(mut self, store: &Store, queue: &WriteQueue) {
        while let Some(group) = queue.take(self.time_until_trim()) {
            let CommitGroup { inputs, responders, flushes, master_bytes, .. } = group;
            match self.commit(store, &inputs) {
                Ok(Committed { replies, .. }) => {
                    if queue.record_commit(Some(master_bytes)) {
                        tracing::info!("the event log can be written again");
                    }
                    for (responder, reply) in responders.into_iter().zip(replies) {
                        responder.finish::<EventBatch>(reply);
                    }
                    flushes.into_iter().for_each(|done| drop(done.send(Ok(()))));
                }
                Err(error) => {
                    if !queue.record_commit(None) {
                        tracing::error!("{error:#}; minions keep their events until this is fixed");
                    }
                    responders.into_iter().for_each(|responder| responder.fail(&error));
                    flushes.into_iter().for_each(|done| drop(done.send(Err(anyhow!("{error:#}")))));
                    if !queue.retry(inputs, &error) {
                        return;
                    }
                }
            }
        }
    }

    fn commit(&mut self, store: &Store, inputs: &[LogInput]) -> Result<Committed> {
        let steady = self.started.elapsed().as_micros() as u64;
        let now = ClockReading { run: self.run, steady, wall: Timestamp::now().0 };
        let committed = store.commit(now, inputs)?;
        self.end.send_if_modified(|end| std::mem::replace(end, committed.end) != *end);
        self.next_trim_in = committed.next_trim_in;
        Ok(committed)
    }

    fn time_until_trim(&self) -> Duration {
        match self.next_trim_in {
            None => Duration::MAX,
            Some(Duration::ZERO) => Duration::ZERO,
            Some(wait) => wait.max(RETRY_DELAY),
        }
    }
}

fn master_input(tag: String, data: Value, recipients: Recipients) -> Option<LogInput> {
    MasterEvent::new(EventId::new(Timestamp::now().0, random()), tag, data)
        .inspect_err(|why| tracing::warn!("an event of the master cannot be logged: {why}"))
        .ok()
        .map(|event| LogInput::Master(event.with_recipients(recipients)))
}

fn memory_bytes(input: &LogInput) -> usize {
    let text = match input {
        LogInput::Batch { batch, .. } => {
            let contents = batch.events.iter().flat_map(|event| &event.content);
            batch.events.len() * OVERHEAD_BYTES + contents.map(|it| it.bytes()).sum::<usize>()
        }
        LogInput::Master(MasterEvent { body, .. }) => body.tag.len() + body.fields.len(),
        LogInput::Hook(_) | LogInput::Replicate { .. } => 0,
    };
    OVERHEAD_BYTES + text
}
