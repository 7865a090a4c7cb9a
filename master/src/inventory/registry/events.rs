//! Publishes events about inventories. Every master logs its own event. They all use the minion's
//! timestamp for the change or failure, so that they trigger a single reaction.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use brine_history::{Diff, Spill};
use brine_index::chunks::ChunkStore;
use brine_runtime::clock::Timestamp;
use brine_wire::minion::register::removes_most;
use brine_wire::value::{Value, json};
use brine_wire::{Chunk, ChunkRef, Epoch, ManifestHash, Scope};
use tokio::sync::mpsc;

use super::history::LocalChunks;
use super::manifests::InventoryVersion;
use crate::events::EventLog;

/// How far a minion's timestamp may be from the master's clock. The reactor accepts somewhat more.
const MAX_AGE: Duration = Duration::from_secs(6 * 24 * 60 * 60);
const MAX_SKEW: Duration = Duration::from_secs(30 * 60);

/// The most records that the registry's thread compares for an event: a few milliseconds of work.
const MAX_QUICK_RECORDS: u64 = 25_000;

/// Returns the time at which a scope changed to `manifest`, given its previous inventory and the
/// time that the minion reports.
pub(super) fn change_time(
    before: Option<&InventoryVersion>,
    manifest: ManifestHash,
    since: Option<u64>,
) -> u64 {
    let Timestamp(now) = Timestamp::now();
    match before {
        Some(same) if same.head.version.manifest == manifest => {
            changed_at(same).max(if_plausible(since, MAX_AGE).unwrap_or(0))
        }
        Some(_) => if_plausible(since, MAX_AGE).unwrap_or(now),
        // A minion's old records are still new to a master that has only just accepted it.
        None => if_plausible(since, MAX_SKEW).unwrap_or(now),
    }
}

pub(super) struct InventoryEvents {
    log: EventLog,
    scratch: PathBuf,
    queue: mpsc::UnboundedSender<Registered>,
    /// The scopes that have events in the queue, which their later ones must follow.
    queued: HashMap<Scope, Weak<()>>,
}

/// A `registered` event whose changes have not been counted yet.
pub(crate) struct Registered {
    pub(crate) local: LocalChunks,
    /// `None` if the previous inventory was lost.
    diff: Option<Diff>,
    body: Value,
    time: u64,
    change: String,
    in_queue: Arc<()>,
}

impl InventoryEvents {
    pub(super) fn new(
        log: &EventLog,
        scratch: &Path,
    ) -> (Self, mpsc::UnboundedReceiver<Registered>) {
        let (queue, receiver) = mpsc::unbounded_channel();
        let (log, scratch) = (log.clone(), scratch.to_owned());
        (Self { log, scratch, queue, queued: HashMap::new() }, receiver)
    }

    /// Publishes the event now if counting is quick, and queues it otherwise.
    pub(super) fn registered(
        &mut self,
        inventory: &InventoryVersion,
        before: Option<&InventoryVersion>,
        chunks: &ChunkStore,
    ) {
        let (scope, event) = (inventory.scope(), Registered::new(inventory, before, chunks));
        let is_local = |diff: &Diff| diff.chunks().all(|name| event.local.get(name).is_some());
        let is_quick = event.diff.as_ref().is_none_or(|diff| match diff.records_to_compare() {
            0 => true,
            records => records <= MAX_QUICK_RECORDS && is_local(diff),
        });
        if is_quick && self.queued.get(scope).is_none_or(|it| it.strong_count() == 0) {
            let read = |name| event.local.get(name).context("a chunk is missing")?.read();
            return event.publish(&self.log, &read, Spill::to(&self.scratch));
        }
        self.queued.retain(|_, event| event.strong_count() > 0);
        self.queued.insert(scope.clone(), Arc::downgrade(&event.in_queue));
        let _ = self.queue.send(event);
    }

    pub(super) fn failed(&self, scope: &Scope, epoch: Epoch, error: &str, since: Option<u64>) {
        tracing::warn!("{scope} was not registered: {error}");
        let body = json!({"id": scope.minion, "type": scope.rtype, "error": error});
        let time = if_plausible(since, MAX_AGE).unwrap_or(Timestamp::now().0);
        self.log.publish_shared(tag(scope, "failed"), body, time, &epoch.0.to_string());
    }
}

impl Registered {
    fn new(
        inventory: &InventoryVersion,
        before: Option<&InventoryVersion>,
        chunks: &ChunkStore,
    ) -> Self {
        let (scope, version, count) = (inventory.scope(), inventory.head.version, inventory.count);
        let previous = before.map_or(0, |it| it.count);
        let most_removed = removes_most(previous, count);
        if most_removed {
            tracing::warn!(
                "most resources of {scope} are removed: it has {count} in place of {previous}"
            );
        }
        let body = json!({
            "id": scope.minion, "type": scope.rtype, "generation": version.generation,
            "count": count, "previous_count": previous, "most_removed": most_removed,
        });
        let diff = match before {
            Some(same) if same.head.version.manifest == version.manifest => Some(Diff::default()),
            Some(lost) if lost.is_lost => None,
            _ => {
                let before = before.map(InventoryVersion::manifest).unwrap_or_default();
                Some(Diff::between(&before, &inventory.manifest()))
            }
        };
        let local = LocalChunks::find(chunks, scope, diff.iter().flat_map(Diff::chunks));
        let change = format!("{} {}", version.epoch.0, version.manifest);
        Self { local, diff, body, time: changed_at(inventory), change, in_queue: Arc::default() }
    }

    /// The counts are null if a chunk cannot be read.
    pub(crate) fn publish(
        &self,
        log: &EventLog,
        read: &dyn Fn(ChunkRef) -> Result<Chunk>,
        spill: Spill<'_>,
    ) {
        let (scope, mut body) = (&self.local.scope, self.body.clone());
        let counts = self.diff.as_ref().and_then(|diff| {
            let warn = |error: anyhow::Error| {
                tracing::warn!("cannot count the changes of {scope}: {error:#}")
            };
            diff.count(&scope.rtype, read, spill).map_err(warn).ok()
        });
        body["added"] = json!(counts.map(|it| it.added));
        body["changed"] = json!(counts.map(|it| it.changed));
        body["removed"] = json!(counts.map(|it| it.removed));
        log.publish_shared(tag(scope, "registered"), body, self.time, &self.change);
    }
}

fn tag(scope: &Scope, what: &str) -> String {
    format!("brine/resource/{}/{}/{what}", scope.minion, scope.rtype)
}

pub(super) fn changed_at(inventory: &InventoryVersion) -> u64 {
    inventory.head.changed.unwrap_or(inventory.head.registered)
}

fn if_plausible(since: Option<u64>, max_age: Duration) -> Option<u64> {
    let now = Timestamp::now();
    since.filter(|&it| now.since(Timestamp(it)) <= max_age && Timestamp(it).since(now) <= MAX_SKEW)
}
