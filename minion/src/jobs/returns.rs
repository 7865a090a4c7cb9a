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
type StoredBatch<P> = (Timestamp, Option<BootstrapId>, P);

#[derive(Clone)]
struct QueuedBatch {
    part: PartId,
    bytes: usize,
    queued_at: Timestamp,
    cluster: Option<BootstrapId>,
    /// `None` once the batch is on disk.
    batch: Option<Arc<ReturnBatch>>,
}

#[derive(Default)]
struct Queues {
    entries: BTreeMap<QueueKey, QueuedBatch>,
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
            match FORMAT.load::<StoredBatch<ReturnBatch>>(&path) {
                Ok(found) => found.into_iter().for_each(|(queued_at, cluster, batch)| {
                    queues.set(
                        key,
                        Some(QueuedBatch {
                            part: batch.part,
                            bytes: size(&batch),
                            queued_at,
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
    pub(super) fn rejection_reason(&self, master: StoreId, bytes: usize) -> Option<String> {
        let (limit, queues) = (self.0.settings.return_queue_max_bytes, self.0.queues.borrow());
        let master_bytes =
            || queues.queue_of(master, None).map(|(_, entry)| entry.bytes).sum::<usize>();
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
        self.0.queues.borrow().queue_of(master, None).map(|(_, entry)| entry.part).collect()
    }

    /// The masters that have queued returns, each with its cluster.
    pub(super) fn origins(&self) -> BTreeMap<StoreId, Option<BootstrapId>> {
        let queues = self.0.queues.borrow();
        queues.entries.iter().map(|((master, _), entry)| (*master, entry.cluster)).collect()
    }

    /// Waits until the master's queue has a batch numbered higher than `after`.
    pub(super) async fn wait_for(&self, master: StoreId, after: Option<u64>) {
        let has_any = |queues: &Queues| queues.queue_of(master, after).next().is_some();
        let _ = self.0.queues.subscribe().wait_for(has_any).await;
    }

    /// Returns the batches after `after` that fit in one request, with their numbers.
    pub(super) async fn next_batches(
        &self,
        master: StoreId,
        after: Option<u64>,
    ) -> (Vec<u64>, Vec<ReturnBatch>) {
        let (first, mut batches) =
            (self.0.queues.borrow().leading_batches(master, after), Vec::new());
        for (key, entry) in &first {
            batches.push(self.read(*key, entry).await);
        }
        (first.into_iter().map(|((_, number), _)| number).collect(), batches)
    }

    pub(super) fn remove(&self, master: StoreId, numbers: &[u64]) {
        numbers.iter().for_each(|&number| self.replace((master, number), None));
    }

    /// Moves batches that have been queued for at least `waited` from memory to disk.
    pub(super) async fn save(&self, waited: Duration) {
        let mut warn_once = self.0.saving.lock().await;
        let unsaved = self.matching(|entry| {
            entry.batch.is_some() && Timestamp::now().since(entry.queued_at) >= waited
        });
        for (key, entry) in unsaved {
            let (path, record) =
                (self.path(key), (entry.queued_at, entry.cluster, entry.batch.clone()));
            if let Err(error) = blocking(move || FORMAT.save(&path, &record)).await {
                return warn_once.warn(format!("returns are queued only in memory: {error:#}"));
            }
            warn_once.clear();
            let mut is_queued = false;
            self.0.queues.send_if_modified(|queues| {
                is_queued = queues.entries.contains_key(&key);
                queues.set(key, is_queued.then_some(QueuedBatch { batch: None, ..entry }));
                false
            });
            if !is_queued {
                let _ = fs::remove_file(self.path(key));
            }
        }
    }

    async fn run_maintenance(self, policy: ExpiryPolicy) {
        let (mut queues, max_age) =
            (self.0.queues.subscribe(), self.0.settings.return_queue_max_age.0);
        let mut next_expiry = Instant::now();
        while queues.wait_for(|queues| !queues.entries.is_empty()).await.is_ok() {
            tokio::time::sleep(SAVE_DELAY / 2).await;
            if self.0.queues.borrow().bytes_in_memory > 0 {
                self.save(SAVE_DELAY / 2).await;
            }
            if Instant::now() < next_expiry {
                continue;
            }
            next_expiry = Instant::now() + (max_age / 100);
            for (key, old) in self.matching(|entry| {
                entry.bytes > 0 && Timestamp::now().since(entry.queued_at) > max_age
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

    async fn read(&self, key: QueueKey, entry: &QueuedBatch) -> ReturnBatch {
        if let Some(batch) = &entry.batch {
            return ReturnBatch::clone(batch);
        }
        let path = self.path(key);
        match blocking(move || FORMAT.load::<StoredBatch<ReturnBatch>>(&path)).await {
            Ok(Some((.., batch))) => batch,
            _ => lost(entry.part, "its return was damaged on the minion's disk"),
        }
    }

    fn replace(&self, key: QueueKey, entry: Option<QueuedBatch>) {
        let mut replaced = None;
        self.0.queues.send_modify(|queues| replaced = queues.set(key, entry));
        if replaced.is_some_and(|replaced| replaced.batch.is_none()) {
            let _ = fs::remove_file(self.path(key));
        }
    }

    fn matching(&self, wanted: impl Fn(&QueuedBatch) -> bool) -> Vec<(QueueKey, QueuedBatch)> {
        let queues = self.0.queues.borrow();
        queues
            .entries
            .iter()
            .filter(|(_, entry)| wanted(entry))
            .map(|(key, entry)| (*key, entry.clone()))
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
        self.entries.range((master, after.map_or(0, |after| after + 1))..=(master, u64::MAX))
    }

    /// Returns the leading batches of a queue that fit in one request.
    fn leading_batches(&self, master: StoreId, after: Option<u64>) -> Vec<(QueueKey, QueuedBatch)> {
        let mut bytes = 0;
        let fitting = self.queue_of(master, after).take_while(|(_, entry)| {
            bytes += entry.bytes;
            bytes - entry.bytes < REQUEST_BYTES
        });
        fitting.map(|(key, entry)| (*key, entry.clone())).collect()
    }

    fn set(&mut self, key: QueueKey, entry: Option<QueuedBatch>) -> Option<QueuedBatch> {
        let in_memory = |entry: &QueuedBatch| entry.batch.as_ref().map_or(0, |_| entry.bytes);
        let replaced = self.entries.remove(&key);
        if let Some(old) = &replaced {
            self.bytes -= old.bytes;
            self.bytes_in_memory -= in_memory(old);
        }
        if let Some(new) = entry {
            self.bytes += new.bytes;
            self.bytes_in_memory += in_memory(&new);
            self.entries.insert(key, new);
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
            queued_at: Timestamp::now(),
            batch: Some(Arc::new(batch)),
        }
    }
}

/// The approximate size of a batch, in memory or on disk.
fn size(batch: &ReturnBatch) -> usize {
    256 + match &batch.content {
        ReturnContent::Returns(answers) => {
            answers.iter().map(|answer| 16 + answer.json.len()).sum()
        }
        ReturnContent::Piece { json, .. } => json.len(),
        ReturnContent::LocalRun(run) => brine_wire::codec::encode(run).len(),
        ReturnContent::Unsupported | ReturnContent::Lost(_) => 0,
    }
}

fn lost(part: PartId, why: &str) -> ReturnBatch {
    ReturnBatch { part, content: ReturnContent::Lost(why.to_owned()) }
}
