//! One resource type's inventory state, shared between its discovery task and its uploaders.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use brine_runtime::clock::Timestamp;
use brine_runtime::reloadable::Reloadable;
use brine_wire::Generation;
use tokio::sync::watch;

use super::discovery::InventoryOrigin;
use super::file::InventoryFile;
use super::lease::UploadLeases;

pub(super) struct TypeInventory {
    pub(super) origin: Reloadable<InventoryOrigin>,
    pub(super) versions: watch::Sender<Versions>,
    /// The number of refreshes requested so far.
    pub(super) requests: watch::Sender<u64>,
    pub(super) leases: UploadLeases,
    /// The index of the chunk in which the last lookup ended.
    pub(super) last_found: AtomicUsize,
    /// The highest generation used locally or seen at any master.
    generation: AtomicU64,
}

/// The current and in-progress versions of an inventory. Watchers are also woken for each chunk
/// added to the draft.
#[derive(Clone, Default)]
pub(super) struct Versions {
    /// The last complete inventory.
    pub(super) current: Option<Arc<InventoryFile>>,
    /// The inventory that is being read from the source.
    pub(super) draft: Option<Arc<InventoryFile>>,
    /// Why the last discovery failed, if it did.
    pub(super) error: Option<Arc<str>>,
    /// When discovery first failed with `error`.
    pub(super) failing_since: Timestamp,
    /// The request count at the start of the last finished discovery.
    pub(super) completed_request: u64,
}

impl TypeInventory {
    pub(super) fn new(origin: InventoryOrigin, current: Option<InventoryFile>) -> Self {
        Self {
            origin: Reloadable::new(origin),
            leases: UploadLeases::default(),
            last_found: AtomicUsize::new(0),
            generation: AtomicU64::new(current.as_ref().map_or(0, |version| version.generation.0)),
            versions: watch::Sender::new(Versions {
                current: current.map(Arc::new),
                ..Versions::default()
            }),
            requests: watch::Sender::new(0),
        }
    }

    pub(super) fn next_generation(&self) -> Generation {
        let next = Generation(self.generation.load(Ordering::Relaxed)).next();
        self.observe_generation(next);
        next
    }

    pub(super) fn observe_generation(&self, generation: Generation) {
        self.generation.fetch_max(generation.0, Ordering::Relaxed);
    }

    /// Requests a new read of the source. Returns the request's number.
    pub(super) fn request_refresh(&self) -> u64 {
        let mut request = 0;
        self.requests.send_modify(|requests| {
            *requests += 1;
            request = *requests;
        });
        request
    }

    /// Requests a new read of the source, and returns the state once it has finished.
    pub(super) async fn refresh(&self) -> Versions {
        let (request, mut versions) = (self.request_refresh(), self.versions.subscribe());
        let answered = versions.wait_for(|versions| versions.completed_request >= request).await;
        answered.expect("`self` holds the sender").clone()
    }
}
