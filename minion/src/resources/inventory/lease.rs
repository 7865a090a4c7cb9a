//! Chooses which session with a cluster uploads a type's chunks. The members replicate them to each
//! other, and a member that does not get them in time receives a direct upload.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use brine_runtime::locked::Locked;
use brine_wire::{BootstrapId, Generation};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// How long a member has to get an inventory from its peers after the minion stops uploading.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(2);
const REPLICATION_TIMEOUT_PER_CHUNK: Duration = Duration::from_millis(250);
const MAX_REPLICATION_TIMEOUT: Duration = Duration::from_secs(30);

/// The lease state for each cluster. Any upload activity wakes its watchers.
#[derive(Default)]
pub(super) struct UploadLeases(Mutex<BTreeMap<BootstrapId, watch::Sender<LeaseState>>>);

#[derive(Default)]
struct LeaseState {
    is_taken: bool,
    /// The latest generation that any member has committed or refused.
    finished: Generation,
}

/// One session's handle on the lease. Dropping it releases the lease if it is held.
pub(super) struct UploadLease {
    state: watch::Sender<LeaseState>,
    is_held: bool,
}

/// The deadline for a member to receive an inventory by replication.
pub(super) struct ReplicationWait {
    generation: Generation,
    timeout: Duration,
    deadline: Instant,
    /// The upload to another member has ended, so the deadline is no longer extended.
    is_fixed: bool,
}

impl ReplicationWait {
    pub(super) fn new(generation: Generation, chunks: usize) -> Self {
        let timeout = (REPLICATION_TIMEOUT + REPLICATION_TIMEOUT_PER_CHUNK * chunks as u32)
            .min(MAX_REPLICATION_TIMEOUT);
        Self { generation, timeout, deadline: Instant::now() + timeout, is_fixed: false }
    }
}

impl UploadLeases {
    /// Returns a new handle on the cluster's lease. A standalone master gets a lease of its own,
    /// which is always free.
    pub(super) fn for_cluster(&self, cluster: Option<BootstrapId>) -> UploadLease {
        let mut all = self.0.locked();
        all.retain(|_, state| state.sender_count() > 1);
        let state = cluster.map(|cluster| all.entry(cluster).or_default().clone());
        UploadLease { state: state.unwrap_or_default(), is_held: false }
    }
}

impl UploadLease {
    /// Takes the lease if it is free. Returns whether this session holds it.
    pub(super) fn claim(&mut self) -> bool {
        self.is_held |=
            self.state.send_if_modified(|it| !std::mem::replace(&mut it.is_taken, true));
        self.is_held
    }

    pub(super) fn release(&mut self) {
        if std::mem::take(&mut self.is_held) {
            self.state.send_modify(|state| state.is_taken = false);
        }
    }

    /// Signals that an upload is making progress, which extends other sessions' deadlines.
    pub(super) fn record_activity(&self) {
        self.state.send_modify(|_| {});
    }

    /// Records that a member has committed or refused this generation.
    pub(super) fn record_finished(&self, generation: Generation) {
        self.state.send_modify(|state| state.finished = state.finished.max(generation));
    }

    pub(super) async fn wait_until_free(&self) {
        let _ = self.state.subscribe().wait_for(|state| !state.is_taken).await;
    }

    /// Returns once replication has timed out or the upload has stalled. Uploads of later
    /// generations do not extend the deadline. Cancel-safe.
    pub(super) async fn wait_until_overdue(&self, wait: &mut ReplicationWait) {
        let mut changes = self.state.subscribe();
        loop {
            let finished = changes.borrow_and_update().finished;
            if !wait.is_fixed && finished >= wait.generation {
                wait.deadline = Instant::now() + wait.timeout;
                wait.is_fixed = true;
            }
            if timeout_at(wait.deadline, changes.changed()).await.is_err() {
                return;
            }
            if !wait.is_fixed {
                wait.deadline = Instant::now() + wait.timeout;
            }
        }
    }
}

impl Drop for UploadLease {
    fn drop(&mut self) {
        self.release();
    }
}
