//! Pins the git commits that minions have opened, so that a state run reads the same commits from
//! start to end.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brine_runtime::locked::Locked;
use brine_wire::minion::files::ViewId;

use crate::content::git::GitView;

/// Maximum pinned views. All runs that start between two commits share one. The least recently used
/// is evicted.
const MAX_VIEWS: usize = 128;
const IDLE_TTL: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default)]
pub(super) struct Views(Mutex<Vec<PinnedView>>);

struct PinnedView {
    /// Random, so that a minion cannot guess the id of a view that it was not given.
    id: ViewId,
    view: Arc<GitView>,
    last_used: Instant,
}

impl Views {
    pub(super) fn pin(&self, view: Arc<GitView>) -> ViewId {
        let (mut all, last_used) = (self.lock(), Instant::now());
        if let Some(existing) = all.iter_mut().find(|pinned| Arc::ptr_eq(&pinned.view, &view)) {
            existing.last_used = last_used;
            return existing.id;
        }
        all.retain(|pinned| pinned.last_used.elapsed() < IDLE_TTL);
        all.sort_by_key(|pinned| std::cmp::Reverse(pinned.last_used));
        all.truncate(MAX_VIEWS - 1);
        let id = ViewId(brine_wire::random());
        all.push(PinnedView { id, view, last_used });
        id
    }

    pub(super) fn find(&self, id: ViewId) -> Result<Arc<GitView>> {
        let mut all = self.lock();
        let pinned = all.iter_mut().find(|pinned| pinned.id == id);
        let pinned =
            pinned.context("the master no longer keeps the commit that this run began with")?;
        pinned.last_used = Instant::now();
        Ok(pinned.view.clone())
    }

    fn lock(&self) -> MutexGuard<'_, Vec<PinnedView>> {
        self.0.locked()
    }
}
