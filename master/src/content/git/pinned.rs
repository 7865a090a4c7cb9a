//! Views of the remotes as they were at an earlier time, possibly on another member.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use serde::{Deserialize, Serialize};

use super::refs::Refs;
use super::{FIRST_FETCH_TIMEOUT, Git, GitView, Remotes};

/// How many views are kept, so that a run's minions share compiled templates.
const MAX_VIEWS: usize = 8;

/// The branches and tags of every remote, by the hash of its URL.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Commits(BTreeMap<String, Refs>);

impl Commits {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The latest views, each with the current view whose objects it reads.
pub(super) type PinnedViews = VecDeque<(Commits, Weak<GitView>, Arc<GitView>)>;

impl Git {
    /// The commits that files and pillar are served from now.
    pub(crate) async fn commits(&self) -> Result<Commits> {
        let mut commits = Commits::default();
        for remotes in [&self.files, &self.pillar] {
            for (_, mirror) in remotes.0.mounts.iter() {
                let fetched = mirror.wait_for_fetch(FIRST_FETCH_TIMEOUT).await?;
                commits.0.insert(mirror.remote.dir_name(), fetched.refs().clone());
            }
        }
        Ok(commits)
    }
}

impl Remotes {
    /// A view of these commits, or the current one if there are none. It fetches a remote that lacks
    /// one of them. A commit that is still missing is an error only where it is used.
    pub(crate) async fn view_at(&self, commits: &Commits) -> Result<Arc<GitView>> {
        let current = self.view().await?;
        if commits.is_empty() {
            return Ok(current);
        }
        let known = self.0.pinned.locked().iter().find_map(|(pinned, base, view)| {
            (base.as_ptr() == Arc::as_ptr(&current) && pinned == commits).then(|| view.clone())
        });
        if let Some(view) = known {
            return Ok(view);
        }
        let (mut states, mut is_complete) = (Vec::new(), true);
        for (_, mirror) in self.0.mounts.iter() {
            let refs = commits.0.get(&mirror.remote.dir_name()).with_context(|| {
                format!("the run began without the remote {}, which this master has", mirror.remote)
            })?;
            let mut may_fetch = true;
            let state = loop {
                let (latest, refs) =
                    (mirror.wait_for_fetch(FIRST_FETCH_TIMEOUT).await?, refs.clone());
                let state = blocking(move || latest.with_refs(refs)).await;
                if state.is_complete() || !std::mem::take(&mut may_fetch) {
                    break state;
                }
                // A remote that is down leaves the commits missing, which their reader reports.
                let _ = mirror.update().await;
            };
            is_complete &= state.is_complete();
            states.push(state);
        }
        let view = Arc::new(GitView::new(self.0.mounts.clone(), states, self.0.includes));
        if !is_complete {
            tracing::warn!("the git remotes no longer have every commit that a run began with");
        }
        let mut pinned = self.0.pinned.locked();
        pinned.truncate(MAX_VIEWS - 1);
        pinned.push_front((commits.clone(), Arc::downgrade(&current), view.clone()));
        Ok(view)
    }
}
