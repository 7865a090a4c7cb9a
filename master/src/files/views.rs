//! The commits that minions have opened, kept so that a state run reads the same ones to its end.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brine_common::locked::Locked;
use brine_wire::files::ViewId;

use crate::git::GitView;

/// A view is shared by all runs that began between two commits. The least used gives way.
const MOST: usize = 128;
const UNUSED_FOR: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default)]
pub(super) struct Views(Mutex<Vec<Kept>>);

struct Kept {
    /// It is random, so that a minion cannot ask for commits that it was not given.
    id: ViewId,
    view: Arc<GitView>,
    used: Instant,
}

impl Views {
    pub(super) fn keep(&self, view: Arc<GitView>) -> ViewId {
        let (mut all, used) = (self.all(), Instant::now());
        if let Some(known) = all.iter_mut().find(|kept| Arc::ptr_eq(&kept.view, &view)) {
            known.used = used;
            return known.id;
        }
        all.retain(|kept| kept.used.elapsed() < UNUSED_FOR);
        all.sort_by_key(|kept| std::cmp::Reverse(kept.used));
        all.truncate(MOST - 1);
        let id = ViewId(brine_wire::random());
        all.push(Kept { id, view, used });
        id
    }

    pub(super) fn find(&self, id: ViewId) -> Result<Arc<GitView>> {
        let mut all = self.all();
        let kept = all.iter_mut().find(|kept| kept.id == id);
        let kept =
            kept.context("the master no longer keeps the commit that this run began with")?;
        kept.used = Instant::now();
        Ok(kept.view.clone())
    }

    fn all(&self) -> MutexGuard<'_, Vec<Kept>> {
        self.0.locked()
    }
}
