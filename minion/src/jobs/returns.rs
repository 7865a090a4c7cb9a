//! The return queue: one FIFO per master, where batches stay until that master has them on disk.
//!
//! A batch is sent from memory, and is written to a file only if it is still queued a moment later.
//! So a quick job costs no fsync, and a minion with a full disk can still report that.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::clock::Timestamp;
use brine_runtime::config::Seconds;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::settings;
use brine_runtime::storage::{self, Format};
use brine_wire::minion::jobs::{PartId, ReturnBatch, ReturnContent};
use brine_wire::{BootstrapId, StoreId};
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

const FORMAT: Format = Format::RETURN;

/// How long a batch may stay only in memory.
const SAVE_DELAY: Duration = Duration::from_millis(100);

/// Above this many bytes in memory, `push` first writes all batches to disk.
const MAX_MEMORY_BYTES: usize = 8 << 20;

/// No more batches are added to a request once it reaches this size.
const REQUEST_BYTES: usize = 1 << 20;

settings! {
    pub(crate) struct ReturnSettings {
        /// For how many seconds a job's return is queued for an unreachable master.
        return_queue_max_age: Seconds = Seconds::new(24 * 60 * 60),
        /// The maximum total size of queued returns, in bytes.
        return_queue_max_bytes: usize = 256 << 20,
    }
}

/// What happens to a batch that has been queued for too long.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExpiryPolicy {
    /// It is replaced by a notice of its loss.
    Report,
    /// It is dropped without a notice, since no master is waiting for it.
    Discard,
}

/// A master's store id, and a sequence number within its queue.
type QueueKey = (StoreId, u64);

/// A file's content: when the batch was queued, its master's cluster, and the batch.
type Record<P> = (Timestamp, Option<BootstrapId>, P);

#[derive(Clone)]
struct QueuedBatch {
    part: PartId,
    bytes: usize,
    queued: Timestamp,
    cluster: Option<BootstrapId>,
    /// `None` once the batch is on disk.
    batch: Option<Arc<ReturnBatch>>,
}

#[derive(Default)]
struct Queues {
    waiting: BTreeMap<QueueKey, QueuedBatch>,
    last_number: u64,
    bytes: usize,
    bytes_in_memory: usize,
}

#[derive(Clone)]
pub(super) struct ReturnQueue(Arc<ReturnQueueInner>);

struct ReturnQueueInner {
    dir: PathBuf,
    settings: ReturnSettings,
    queues: watch::Sender<Queues>,
    /// Held while batches are written to disk.
    saving: Mutex<WarnOnce>,
}

impl ReturnQueue {
    pub(super) fn open(
        dir: PathBuf,
        settings: ReturnSettings,
        policy: ExpiryPolicy,
    ) -> Result<Self> {
        storage::private_dir(&dir)?;
        let mut queues = Queues::default();
        for entry in fs::read_dir(&dir).with_context(|| format!("cannot list {}", dir.display()))? {
            let path = entry?.path();
            let name = path.file_name().and_then(|name| name.to_str()?.split_once('-'));
            let Some(key) =
                name.and_then(|(store, number)| StoreId::from_hex(store).zip(number.parse().ok()))
            else {
                // A temporary file left by a crash.
                let _ = fs::remove_file(path);
                continue;
            };
            queues.last_number = queues.last_number.max(key.1);
            match FORMAT.load::<Record<ReturnBatch>>(&path) {
                Ok(found) => found.into_iter().for_each(|(queued, cluster, batch)| {
                    queues.set(
                        key,
                        Some(QueuedBatch {
                            part: batch.part,
                            bytes: size(&batch),
                            queued,
                            cluster,
                            batch: None,
                        }),
                    );
                }),
                Err(error) => tracing::warn!("a job's return is lost: {error:#}"),
            }
        }
        let queue = Self(Arc::new(ReturnQueueInner {
            dir,
            settings,
            queues: watch::Sender::new(queues),
            saving: Mutex::default(),
        }));
        tokio::spawn(queue.clone().run_maintenance(policy));
        Ok(queue)
    }

    /// Returns why a return of this size cannot be queued, or `None` if it can. Each master is
    /// guaranteed a quarter of the limit, so that a dead master's backlog cannot block returns to
    /// the others.
    pub(super) fn rejection(&self, master: StoreId, bytes: usize) -> Option<String> {
        let (limit, queues) = (self.0.settings.return_queue_max_bytes, self.0.queues.borrow());
        let master_bytes =
            || queues.queue_of(master, None).map(|(_, waiting)| waiting.bytes).sum::<usize>();
        (queues.bytes + bytes > limit && master_bytes() + bytes > limit / 4)
            .then(|| format!("its return does not fit the minion's queue of {limit} bytes; raise return_queue_max_bytes"))
    }

    pub(super) async fn push(
        &self,
        master: StoreId,
        cluster: Option<BootstrapId>,
        batch: ReturnBatch,
    ) {
        if self.0.queues.borrow().bytes_in_memory > MAX_MEMORY_BYTES {
            self.save(Duration::ZERO).await;
        }
        self.0.queues.send_modify(|queues| {
            queues.last_number += 1;
            queues.set((master, queues.last_number), Some(QueuedBatch::new(batch, cluster)));
        });
    }

    /// The parts that have a batch queued for this master.
    pub(super) fn parts(&self, master: StoreId) -> Vec<PartId> {
        self.0.queues.borrow().queue_of(master, None).map(|(_, waiting)| waiting.part).collect()
    }

    /// The masters that have queued returns, each with its cluster.
    pub(super) fn origins(&self) -> BTreeMap<StoreId, Option<BootstrapId>> {
        let queues = self.0.queues.borrow();
        queues.waiting.iter().map(|((master, _), waiting)| (*master, waiting.cluster)).collect()
    }

    /// Waits until the master's queue has a batch numbered higher than `after`.
    pub(super) async fn wait_for(&self, master: StoreId, after: Option<u64>) {
        let has_any = |queues: &Queues| queues.queue_of(master, after).next().is_some();
        let _ = self.0.queues.subscribe().wait_for(has_any).await;
    }

    /// Returns the batches after `after` that fit in one request, with their numbers.
    pub(super) async fn next(
        &self,
        master: StoreId,
        after: Option<u64>,
    ) -> (Vec<u64>, Vec<ReturnBatch>) {
        let (first, mut batches) = (self.0.queues.borrow().first(master, after), Vec::new());
        for (key, waiting) in &first {
            batches.push(self.read(*key, waiting).await);
        }
        (first.into_iter().map(|((_, number), _)| number).collect(), batches)
    }

    pub(super) fn remove(&self, master: StoreId, numbers: &[u64]) {
        numbers.iter().for_each(|&number| self.replace((master, number), None));
    }

    /// Moves batches that have been queued for at least `waited` from memory to disk.
    pub(super) async fn save(&self, waited: Duration) {
        let mut warning = self.0.saving.lock().await;
        let unsaved = self.matching(|waiting| {
            waiting.batch.is_some() && Timestamp::now().since(waiting.queued) >= waited
        });
        for (key, waiting) in unsaved {
            let (path, record) =
                (self.path(key), (waiting.queued, waiting.cluster, waiting.batch.clone()));
            if let Err(error) = blocking(move || FORMAT.save(&path, &record)).await {
                return warning.warn(format!("returns are queued only in memory: {error:#}"));
            }
            warning.clear();
            let mut is_waiting = false;
            self.0.queues.send_if_modified(|queues| {
                is_waiting = queues.waiting.contains_key(&key);
                queues.set(key, is_waiting.then_some(QueuedBatch { batch: None, ..waiting }));
                false
            });
            if !is_waiting {
                let _ = fs::remove_file(self.path(key));
            }
        }
    }

    async fn run_maintenance(self, policy: ExpiryPolicy) {
        let (mut queues, max_age) =
            (self.0.queues.subscribe(), self.0.settings.return_queue_max_age.0);
        let mut next_expiry = Instant::now();
        while queues.wait_for(|queues| !queues.waiting.is_empty()).await.is_ok() {
            tokio::time::sleep(SAVE_DELAY / 2).await;
            if self.0.queues.borrow().bytes_in_memory > 0 {
                self.save(SAVE_DELAY / 2).await;
            }
            if Instant::now() < next_expiry {
                continue;
            }
            next_expiry = Instant::now() + (max_age / 100);
            for (key, old) in self.matching(|waiting| {
                waiting.bytes > 0 && Timestamp::now().since(waiting.queued) > max_age
            }) {
                tracing::warn!(
                    "a return of job {} is dropped: its master was unreachable for return_queue_max_age",
                    old.part.0
                );
                let notice = lost(
                    old.part,
                    "its return waited on the minion for longer than return_queue_max_age",
                );
                // A size of 0 exempts the notice from expiry.
                let notice = QueuedBatch { bytes: 0, ..QueuedBatch::new(notice, old.cluster) };
                self.replace(key, (policy == ExpiryPolicy::Report).then_some(notice));
            }
        }
    }

    async fn read(&self, key: QueueKey, waiting: &QueuedBatch) -> ReturnBatch {
        if let Some(batch) = &waiting.batch {
            return ReturnBatch::clone(batch);
        }
        let path = self.path(key);
        match blocking(move || FORMAT.load::<Record<ReturnBatch>>(&path)).await {
            Ok(Some((.., batch))) => batch,
            _ => lost(waiting.part, "its return was damaged on the minion's disk"),
        }
    }

    fn replace(&self, key: QueueKey, waiting: Option<QueuedBatch>) {
        let mut replaced = None;
        self.0.queues.send_modify(|queues| replaced = queues.set(key, waiting));
        if replaced.is_some_and(|replaced| replaced.batch.is_none()) {
            let _ = fs::remove_file(self.path(key));
        }
    }

    fn matching(&self, wanted: impl Fn(&QueuedBatch) -> bool) -> Vec<(QueueKey, QueuedBatch)> {
        let queues = self.0.queues.borrow();
        queues
            .waiting
            .iter()
            .filter(|(_, waiting)| wanted(waiting))
            .map(|(key, waiting)| (*key, waiting.clone()))
            .collect()
    }

    fn path(&self, (master, number): QueueKey) -> PathBuf {
        self.0.dir.join(format!("{master}-{number}"))
    }
}

impl Queues {
    fn queue_of(
        &self,
        master: StoreId,
        after: Option<u64>,
    ) -> impl Iterator<Item = (&QueueKey, &QueuedBatch)> {
        self.waiting.range((master, after.map_or(0, |after| after + 1))..=(master, u64::MAX))
    }

    /// Returns the leading batches of a queue that fit in one request.
    fn first(&self, master: StoreId, after: Option<u64>) -> Vec<(QueueKey, QueuedBatch)> {
        let mut bytes = 0;
        let fitting = self.queue_of(master, after).take_while(|(_, waiting)| {
            bytes += waiting.bytes;
            bytes - waiting.bytes < REQUEST_BYTES
        });
        fitting.map(|(key, waiting)| (*key, waiting.clone())).collect()
    }

    fn set(&mut self, key: QueueKey, waiting: Option<QueuedBatch>) -> Option<QueuedBatch> {
        let in_memory = |waiting: &QueuedBatch| waiting.batch.as_ref().map_or(0, |_| waiting.bytes);
        let replaced = self.waiting.remove(&key);
        if let Some(old) = &replaced {
            self.bytes -= old.bytes;
            self.bytes_in_memory -= in_memory(old);
        }
        if let Some(new) = waiting {
            self.bytes += new.bytes;
            self.bytes_in_memory += in_memory(&new);
            self.waiting.insert(key, new);
        }
        replaced
    }
}

impl QueuedBatch {
    fn new(batch: ReturnBatch, cluster: Option<BootstrapId>) -> Self {
        Self {
            cluster,
            part: batch.part,
            bytes: size(&batch),
            queued: Timestamp::now(),
            batch: Some(Arc::new(batch)),
        }
    }
}

/// The approximate size of a batch, in memory or on disk.
fn size(batch: &ReturnBatch) -> usize {
    256 + match &batch.content {
        ReturnContent::Answers(answers) => {
            answers.iter().map(|answer| 16 + answer.json.len()).sum()
        }
        ReturnContent::Piece { json, .. } => json.len(),
        ReturnContent::Unasked(run) => brine_wire::codec::encode(run).len(),
        ReturnContent::Lacking | ReturnContent::Lost(_) => 0,
    }
}

fn lost(part: PartId, why: &str) -> ReturnBatch {
    ReturnBatch { part, content: ReturnContent::Lost(why.to_owned()) }
}
