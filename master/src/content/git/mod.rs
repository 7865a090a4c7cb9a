//! Pillar and files from git, read without a checkout.
//!
//! Each URL has one `mirror`, whose fetch task runs the git `program` on a bare `repository`.
//! Readers take a `view` of the mirrors and read each `commit`'s objects from it while fetches
//! continue. `changes` publishes the events.

mod changes;
mod commit;
mod mirror;
mod pinned;
mod program;
mod refs;
mod repository;
mod settings;
mod view;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use brine_runtime::clock::Timestamp;
use brine_runtime::locked::Locked;
use brine_wire::minion::files::{GitPurpose, ReportGitChange, UpdateGit};
use futures_util::future::{join_all, try_join_all};
use serde::Serialize;

use mirror::Mirror;
pub(crate) use pinned::Commits;
use pinned::PinnedViews;
pub(crate) use settings::GitSettings;
use settings::{Mount, Remote};
pub(crate) use view::GitView;

use crate::cluster::membership::Cluster;
use crate::events::EventLog;

/// How long a request waits for a remote that has never been fetched.
const FIRST_FETCH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Git {
    pub(crate) pillar: Remotes,
    pub(crate) files: Remotes,
}

/// The remotes for either pillar or files, in configured order.
#[derive(Clone)]
pub(crate) struct Remotes(Arc<RemotesInner>);

#[derive(Serialize)]
pub(crate) struct RemoteStatus {
    pub(crate) commit: Option<String>,
    /// Seconds since a fetch last confirmed the commit.
    pub(crate) age: Option<u64>,
    pub(crate) error: Option<String>,
}

struct RemotesInner {
    mounts: Arc<[(Mount, Arc<Mirror>)]>,
    includes: bool,
    latest: Mutex<Option<Arc<GitView>>>,
    pinned: Mutex<PinnedViews>,
}

impl Git {
    /// Starts the fetch tasks. A URL that is configured twice uses the first credentials given for
    /// it.
    pub(crate) fn start(
        data: &Path,
        settings: GitSettings,
        cluster: &Cluster,
        events: &EventLog,
    ) -> Result<Self> {
        let GitSettings { pillar, pillar_includes, files, stall_timeout } = settings;
        let mut remotes = BTreeMap::<String, Remote>::new();
        for Mount { remote, .. } in pillar.iter().chain(&files) {
            let existing = remotes.entry(remote.dir_name()).or_insert_with(|| remote.clone());
            let interval = existing.interval.min(remote.interval);
            if existing.login.is_none() && existing.key.is_none() {
                *existing = remote.clone();
            }
            existing.interval = interval;
        }
        let mut mirrors = BTreeMap::new();
        for (name, remote) in remotes {
            let mirror = Mirror::open(&data.join("git"), remote)?;
            mirror.start(stall_timeout.0, cluster, events);
            mirrors.insert(name, mirror);
        }
        let make_remotes = |mounts: Vec<Mount>| {
            let mounts = mounts.into_iter().map(|mount| {
                let mirror = mirrors[&mount.remote.dir_name()].clone();
                (mount, mirror)
            });
            Remotes(Arc::new(RemotesInner {
                mounts: mounts.collect(),
                includes: pillar_includes,
                latest: Mutex::default(),
                pinned: Mutex::default(),
            }))
        };
        Ok(Self { pillar: make_remotes(pillar), files: make_remotes(files) })
    }

    pub(crate) fn remotes(&self, purpose: GitPurpose) -> &Remotes {
        match purpose {
            GitPurpose::Pillar => &self.pillar,
            GitPurpose::Files => &self.files,
        }
    }

    /// Handles a peer's report that a remote changed, and returns the change's timestamp.
    pub(crate) fn timestamp_of(&self, change: ReportGitChange) -> u64 {
        let mut mounts = self.pillar.0.mounts.iter().chain(self.files.0.mounts.iter());
        match mounts.find(|(_, mirror)| mirror.remote.dir_name() == change.remote) {
            Some((_, mirror)) => mirror.on_peer_change(change),
            None => change.time,
        }
    }

    /// Fetches the requested remotes and waits until the results are being served. Returns whether
    /// each one changed.
    pub(crate) async fn update(&self, request: &UpdateGit) -> Result<BTreeMap<String, bool>> {
        let is_requested = |(mount, mirror): &&(Mount, Arc<Mirror>)| {
            request.repo.as_ref().is_none_or(|repo| {
                repo == mirror.remote.url() || *repo == mirror.remote.to_string()
            }) && request
                .branch
                .as_ref()
                .zip(mount.branch.as_ref())
                .is_none_or(|(requested, configured)| requested == configured)
        };
        let updates = self.remotes(request.purpose).0.mounts.iter().filter(is_requested).map(
            async |(mount, mirror)| {
                let before = mirror.status().fetched;
                mirror.update().await?;
                let now = mirror.wait_for_fetch(Duration::ZERO).await?;
                mount.check(&now)?;
                anyhow::Ok((mount.name(), before.is_none_or(|before| !Arc::ptr_eq(&before, &now))))
            },
        );
        let updated = join_all(updates).await.into_iter().collect::<Result<BTreeMap<_, _>>>()?;
        if updated.is_empty() && request.repo.as_ref().or(request.branch.as_ref()).is_some() {
            bail!("no remote has that branch and repo; see git_pillar.status");
        }
        Ok(updated)
    }
}

impl Remotes {
    /// Returns the current state of the remotes, with a single state for each URL. Does not trigger
    /// a fetch.
    pub(crate) async fn view(&self) -> Result<Arc<GitView>> {
        let RemotesInner { mounts, includes, latest, .. } = &*self.0;
        try_join_all(mounts.iter().map(|(_, mirror)| mirror.wait_for_fetch(FIRST_FETCH_TIMEOUT)))
            .await?;
        let mut latest = latest.locked();
        let mut states = BTreeMap::new();
        let fetched = mounts.iter().flat_map(|(_, mirror)| {
            states.entry(mirror.remote.url()).or_insert_with(|| mirror.status().fetched).clone()
        });
        let fetched = Vec::from_iter(fetched);
        latest.take_if(|view| !view.is_built_from(&fetched));
        Ok(latest
            .get_or_insert_with(|| Arc::new(GitView::new(mounts.clone(), fetched, *includes)))
            .clone())
    }

    /// Returns each remote's status, by name.
    pub(crate) fn status(&self) -> BTreeMap<String, RemoteStatus> {
        let statuses = self.0.mounts.iter().map(|(mount, mirror)| {
            let mirror_status = mirror.status();
            let fetched = mirror_status.fetched.as_ref();
            let commit = fetched.and_then(|fetched| mount.commit("base", fetched).ok()?);
            let error = mirror_status
                .error
                .clone()
                .or_else(|| Some(mount.check(fetched?).err()?.to_string()));
            let age = mirror_status.confirmed.map(|then| Timestamp::now().since(then).as_secs());
            (mount.name(), RemoteStatus { commit: commit.map(|it| it.id.to_string()), age, error })
        });
        // If two mounts have the same name, the one with an error wins.
        let mut statuses = Vec::from_iter(statuses);
        statuses.sort_by_key(|(_, status)| status.error.is_some());
        statuses.into_iter().collect()
    }
}
