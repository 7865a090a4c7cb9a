//! The audit log: who did what, and from where. An entry is durable before its action starts, and
//! every member copies it.

mod entry;
mod masking;
mod query;
mod replication;
mod store;
mod strangers;
mod writer;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::locked::Locked;
use brine_runtime::settings;
use brine_runtime::worker::Worker;
use brine_wire::peer::audit::AuditCursor;
use tokio::sync::watch;

use crate::cluster::membership::Cluster;
use crate::data_dir::AUDIT;
use entry::Budget;
pub(crate) use entry::{Actor, Entry, Kind};
pub(crate) use masking::{masked, masked_arguments, masked_call};
pub(crate) use query::{AuditPage, AuditQuery, ListedEntry};
use store::Store;
use strangers::Strangers;
use writer::{Command, Status, Writer};

/// The smallest `audit_max_bytes`.
const MIN_BYTES: u64 = 64 << 10;

/// How long the early removal of an action is reported as a problem.
const PROBLEM_DURATION: Duration = Duration::from_secs(600);

settings! {
    pub(crate) struct AuditSettings {
        /// How many seconds an entry stays in the audit log. 0 means forever.
        keep_audit_seconds: u32 = 365 * 86_400,
        /// The maximum size of the audit log. Actions have five eighths of it. Reads, refusals and
        /// strangers' attempts have an eighth each.
        audit_max_bytes: u64 = 1 << 30,
    }
}

impl AuditSettings {
    pub(crate) fn read(settings: &brine_runtime::config::Settings) -> Result<Self> {
        let section: Self = settings.section()?;
        if section.audit_max_bytes < MIN_BYTES {
            return Err(
                settings.invalid("audit_max_bytes", format!("must be at least {MIN_BYTES}"))
            );
        }
        Ok(section)
    }
}

/// The action must not be taken.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the audit log cannot be written: {0}")]
pub(crate) struct Unwritable(String);

#[derive(Clone)]
pub(crate) struct Audit(Arc<Shared>);

struct Shared {
    worker: Worker<Command>,
    store: Arc<Store>,
    status: watch::Receiver<Status>,
    strangers: Arc<Mutex<Strangers>>,
    cluster: Cluster,
    /// By member: how far its log has been read, which may be further than the store has saved.
    cursors: Mutex<HashMap<String, AuditCursor>>,
}

impl Audit {
    pub(crate) fn open(data: &Path, settings: AuditSettings, cluster: &Cluster) -> Result<Self> {
        let (store, state) = Store::open(&data.join(AUDIT))?;
        let (store, strangers) = (Arc::new(store), Arc::<Mutex<Strangers>>::default());
        let (sender, status) = watch::channel(Status::default());
        let member = cluster.with_view(|view| view.member.to_string());
        let opened = (store.clone(), state, data.to_owned());
        let mut writer = Writer::new(opened, settings, member, strangers.clone(), sender);
        let worker = Worker::spawn("audit", writer::INTERVAL, move |group| writer.handle(group))?;
        let (cluster, cursors) = (cluster.clone(), Mutex::default());
        Ok(Self(Arc::new(Shared { worker, store, status, strangers, cluster, cursors })))
    }

    /// Returns once the entry is durable. It does not wait for a stranger's attempt, nor for root's
    /// read, which is allowed anyway.
    pub(crate) async fn record(&self, entry: Entry) -> Result<(), Unwritable> {
        if entry.budget() == Budget::Strangers || (entry.is_read && entry.is_repair()) {
            self.record_later(entry);
            return Ok(());
        }
        self.record_all(vec![entry]).await
    }

    /// Returns once the entries of one request are durable.
    pub(crate) async fn record_all(&self, entries: Vec<Entry>) -> Result<(), Unwritable> {
        let is_repair = entries.iter().all(Entry::is_repair);
        let is_retried = is_repair || entries.iter().all(|entry| entry.refusal.is_some());
        let outcome = self.commit(Command { entries, is_retried, ..Command::default() }).await;
        if is_repair { Ok(()) } else { outcome }
    }

    /// Calls `done` on the log's thread once the entry is durable, in the order of these calls.
    pub(crate) fn record_then(
        &self,
        entry: Entry,
        done: impl FnOnce(Result<(), Unwritable>) + Send + 'static,
    ) {
        let (entries, done) = (vec![entry], Box::new(done) as writer::Done);
        self.0.worker.send(Command { entries, done: Some(done), ..Command::default() });
    }

    /// Records an entry without waiting. The attempts of strangers are aggregated.
    pub(crate) fn record_later(&self, entry: Entry) {
        let entry = match entry.budget() {
            Budget::Strangers => self.0.strangers.locked().add(entry),
            _ => Some(entry),
        };
        if let Some(entry) = entry {
            let entries = vec![entry];
            self.0.worker.send(Command { entries, is_retried: true, ..Command::default() });
        }
    }

    /// Writes whatever is waiting. A failure has been logged, and shows in the status.
    pub(crate) async fn flush(&self) {
        let _ = self.commit(Command { flushes: true, ..Command::default() }).await;
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let Status { unsaved, evicted, .. } = self.0.status.borrow().clone();
        let unsaved = (unsaved > 0).then(|| {
            format!("the audit log cannot be written, and {unsaved} entries are only in memory")
        });
        let evicted = evicted.filter(|(at, _)| at.elapsed() < PROBLEM_DURATION).map(|(_, whose)| {
            format!("the audit log is full, so actions of {whose} are removed early; see audit_max_bytes")
        });
        unsaved.into_iter().chain(evicted).collect()
    }

    async fn commit(&self, command: Command) -> Result<(), Unwritable> {
        let with_reply = |reply: tokio::sync::oneshot::Sender<_>| {
            let done: writer::Done = Box::new(move |outcome| drop(reply.send(outcome)));
            Command { done: Some(done), ..command }
        };
        self.0.worker.call(with_reply).await
    }
}

/// Adds the entries in one data directory to the log in another, so that a restore loses none.
pub(crate) fn merge(from: &Path, into: &Path) -> Result<()> {
    if !from.join(AUDIT).exists() {
        return Ok(());
    }
    let copy = || {
        let ((source, _), (target, _)) =
            (Store::open(&from.join(AUDIT))?, Store::open(&into.join(AUDIT))?);
        let mut after = None;
        loop {
            let batch = source.read_batch(after)?;
            target.commit(&batch.entries, &[], None)?;
            if !batch.more {
                return anyhow::Ok(());
            }
            after = batch.until;
        }
    };
    copy().context("the audit log's entries since the backup are not kept")
}
