//! The local mirror of one remote. A single fetch task publishes each good state atomically, and
//! readers may hold a state for as long as they need.
//!
//! The refs being served are recorded in our own state file, which is written only after a complete
//! fetch. Partial work by git is therefore never read.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_runtime::storage::{self, Format};
use brine_wire::minion::files::ReportGitChange;
use gix_hash::ObjectId;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;

use super::changes::{ChangeEvents, FetchOutcome};
use super::commit::Commit;
use super::program::GitCommand;
use super::refs::{RefListing, Refs};
use super::repository::{Objects, Packs, Repository};
use super::settings::Remote;
use crate::cluster::membership::Cluster;
use crate::events::EventLog;

const STATE_FORMAT: Format = Format::GIT_MIRROR;

const REFSPECS: [&str; 2] = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"];

/// Each fetch adds a pack of two or three files. At this many files, the repository is recreated.
const MAX_PACK_FILES: usize = 50;

/// Maximum fetch outcomes queued for publication as events.
const MAX_QUEUED_OUTCOMES: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
struct MirrorState {
    #[serde(rename = "folder")]
    dir: String,
    refs: Refs,
    packs: Packs,
    fetched: Timestamp,
}

/// The remote's refs and objects as of one fetch.
pub(super) struct Fetched {
    state: MirrorState,
    objects: Arc<Objects>,
    commits: Mutex<HashMap<ObjectId, Arc<Commit>>>,
    /// The commits that the refs name and the mirror does not have.
    missing: Vec<ObjectId>,
}

#[derive(Clone, Default)]
pub(super) struct MirrorStatus {
    pub(super) fetched: Option<Arc<Fetched>>,
    /// When a fetch last confirmed that the served refs match the remote.
    pub(super) confirmed: Option<Timestamp>,
    pub(super) error: Option<String>,
    /// Number of updates finished.
    pub(super) updates: u64,
}

pub(super) struct Mirror {
    pub(super) remote: Remote,
    changes: Arc<ChangeEvents>,
    mirror_dir: PathBuf,
    status: watch::Sender<MirrorStatus>,
    /// Number of updates started.
    started: AtomicU64,
    fetch_trigger: Arc<Notify>,
}

impl Mirror {
    pub(super) fn open(git_dir: &Path, remote: Remote) -> Result<Arc<Self>> {
        let (mirror_dir, fetch_trigger) = (git_dir.join(remote.dir_name()), Arc::default());
        storage::private_dir(&mirror_dir)?;
        let state =
            STATE_FORMAT.load::<MirrorState>(&mirror_dir.join("state")).unwrap_or_else(|error| {
                tracing::warn!("{remote} will be fetched from scratch: {error:#}");
                None
            });
        for entry in fs::read_dir(&mirror_dir)?.flatten() {
            if state.as_ref().is_none_or(|state| entry.file_name() != *state.dir) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let status = MirrorStatus {
            confirmed: state.as_ref().map(|state| state.fetched),
            fetched: state.map(|state| {
                Fetched::new(Repository::at(mirror_dir.join(&state.dir), &fetch_trigger), state)
            }),
            ..MirrorStatus::default()
        };
        Ok(Arc::new(Self {
            changes: ChangeEvents::open(&mirror_dir, remote.clone()),
            remote,
            mirror_dir,
            status: watch::Sender::new(status),
            started: AtomicU64::new(0),
            fetch_trigger,
        }))
    }

    pub(super) fn status(&self) -> MirrorStatus {
        self.status.borrow().clone()
    }

    /// Returns the last good state. If the first fetch has not finished, waits up to `max_wait` for
    /// it.
    pub(super) async fn wait_for_fetch(&self, max_wait: Duration) -> Result<Arc<Fetched>> {
        let mut statuses = self.status.subscribe();
        let _ =
            timeout(max_wait, statuses.wait_for(|now| now.fetched.is_some() || now.updates > 0))
                .await;
        let MirrorStatus { fetched, error, .. } = self.status();
        let why = || error.unwrap_or_else(|| "the first fetch has not finished".into());
        fetched
            .with_context(|| format!("there is no good commit of {} yet: {}", self.remote, why()))
    }

    /// Triggers an update, and waits for one that started after this call to finish.
    pub(super) async fn update(&self) -> Result<()> {
        let before = self.started.load(Ordering::SeqCst);
        self.fetch_trigger.notify_one();
        let error =
            self.status.subscribe().wait_for(|now| now.updates > before).await?.error.clone();
        error.map_or(Ok(()), |why| Err(anyhow!("cannot update {}: {why}", self.remote)))
    }

    pub(super) fn start(
        self: &Arc<Self>,
        stall_timeout: Duration,
        cluster: &Cluster,
        events: &EventLog,
    ) {
        let (outcome_sender, outcomes) = mpsc::channel(MAX_QUEUED_OUTCOMES);
        let served = self.status().fetched.map(|fetched| fetched.digest());
        tokio::spawn(self.changes.clone().publish_events(
            served,
            outcomes,
            cluster.clone(),
            events.clone(),
        ));
        tokio::spawn(self.clone().run(stall_timeout, outcome_sender));
    }

    /// Handles a peer's report of a change: returns the change's timestamp, and triggers a fetch if
    /// our refs differ.
    pub(super) fn on_peer_change(&self, change: ReportGitChange) -> u64 {
        if change.refs.is_some() && change.refs != self.status().fetched.map(|it| it.digest()) {
            self.fetch_trigger.notify_one();
        }
        self.changes.timestamp_of(change)
    }

    /// The fetch loop. Never returns.
    async fn run(self: Arc<Self>, stall_timeout: Duration, outcomes: mpsc::Sender<FetchOutcome>) {
        let git = GitCommand { remote: &self.remote, mirror_dir: &self.mirror_dir, stall_timeout };
        loop {
            let (updates, before) =
                (self.started.fetch_add(1, Ordering::SeqCst) + 1, self.status());
            let fetched = self.fetch(&git, before.fetched.as_ref()).await;
            let (outcome, now) = match fetched {
                Ok(fetched) => {
                    let (outcome, confirmed) =
                        (FetchOutcome::Fetched(fetched.digest()), Timestamp::now());
                    let (fetched, confirmed) = (Some(fetched), Some(confirmed));
                    (outcome, MirrorStatus { fetched, confirmed, error: None, updates })
                }
                Err(error) => {
                    let (error, is_serving) = (format!("{error:#}"), before.fetched.is_some());
                    let now =
                        MirrorStatus { error: Some(error.clone()), updates, ..before.clone() };
                    (FetchOutcome::Failed { error, is_serving }, now)
                }
            };
            self.status.send_replace(now);
            drop(before);
            let _ = outcomes.send(outcome).await;
            let _ = timeout(self.remote.interval.0, self.fetch_trigger.notified()).await;
        }
    }

    async fn fetch(
        &self,
        git: &GitCommand<'_>,
        served: Option<&Arc<Fetched>>,
    ) -> Result<Arc<Fetched>> {
        storage::private_dir(&self.mirror_dir)?;
        let (url, _) = self.remote.split_url()?;
        let url = url.as_str();
        let advertised = RefListing::of_remote(git).await?;
        let mut source = None;
        if let Some(served) = served.filter(|served| served.is_intact()) {
            let repository = &served.objects.repository;
            if served.state.refs == advertised.commits {
                return Ok(served.clone());
            }
            if served.state.packs.len() >= MAX_PACK_FILES {
                source = repository.path.to_str();
            } else {
                match self.fetch_into(git, repository.clone(), &[url], &advertised).await {
                    Ok(fetched) => return Ok(fetched),
                    Err(error) => {
                        tracing::debug!("{} will be fetched from scratch: {error:#}", self.remote)
                    }
                }
            }
        }
        let repository = Repository::at(
            self.mirror_dir.join(format!("{:016x}.git", fastrand::u64(..))),
            &self.fetch_trigger,
        );
        repository.set_replaced(true);
        let is_sha256 = advertised.commits.values().any(|id| id.len() == 64);
        let format = if is_sha256 { "--object-format=sha256" } else { "--object-format=sha1" };
        git.run(&repository.path, &["init", "--quiet", "--bare", "--template=", format]).await?;
        let sources = Vec::from_iter(source.into_iter().chain([url]));
        let fetched = self.fetch_into(git, repository.clone(), &sources, &advertised).await?;
        repository.set_replaced(false);
        served.inspect(|served| served.objects.repository.set_replaced(true));
        Ok(fetched)
    }

    /// Fetches from each source in turn. Only the last one's result counts; earlier ones just
    /// reduce what it downloads. git exits with 0 when it rejects a ref, so the result is checked
    /// against `advertised`, the remote's refs just before the fetch.
    async fn fetch_into(
        &self,
        git: &GitCommand<'_>,
        repository: Arc<Repository>,
        sources: &[&str],
        advertised: &RefListing,
    ) -> Result<Arc<Fetched>> {
        repository.remove_leftovers();
        let (mut outcome, mut refs_before) = (Ok(String::new()), RefListing::default());
        for source in sources {
            refs_before = RefListing::of_repository(git, &repository.path).await?;
            let fetch = [
                "fetch",
                "--progress",
                "--prune",
                "--no-tags",
                "--no-write-fetch-head",
                "--update-head-ok",
                "--update-shallow",
                "--",
                source,
            ];
            outcome = git.run(&repository.path, &[&fetch[..], &REFSPECS].concat()).await;
        }
        outcome?;
        let refs_after = RefListing::of_repository(git, &repository.path).await?;
        if refs_after != *advertised
            && let Some(name) = refs_after.find_stale_ref(
                &refs_before,
                advertised,
                &RefListing::of_remote(git).await?,
            )
        {
            bail!("git reported no error, yet it did not fetch {name} as the remote has it");
        }
        let refs = refs_after.commits;
        let dir = repository.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (file, state) = (
            self.mirror_dir.join("state"),
            MirrorState { dir, refs, packs: repository.packs(), fetched: Timestamp::now() },
        );
        blocking(move || STATE_FORMAT.save(&file, &state).map(|()| Fetched::new(repository, state)))
            .await
    }
}

impl Fetched {
    fn new(repository: Arc<Repository>, state: MirrorState) -> Arc<Self> {
        let (objects, missing) = (Objects::of(repository), Vec::new());
        Arc::new(Self { state, objects, commits: Mutex::default(), missing })
    }

    pub(super) fn refs(&self) -> &Refs {
        &self.state.refs
    }

    /// The same objects under other refs. Blocks on the disk.
    pub(super) fn with_refs(&self, refs: Refs) -> Arc<Self> {
        let moved = refs.iter().filter(|(name, id)| self.state.refs.get(*name) != Some(*id));
        let ids = moved.filter_map(|(_, id)| ObjectId::from_hex(id.as_bytes()).ok());
        let missing = ids.filter(|id| !self.objects.has(*id)).collect();
        let (state, objects) = (MirrorState { refs, ..self.state.clone() }, self.objects.clone());
        Arc::new(Self { state, objects, commits: Mutex::default(), missing })
    }

    pub(super) fn is_complete(&self) -> bool {
        self.missing.is_empty()
    }

    pub(super) fn lacks(&self, commit: &Commit) -> bool {
        self.missing.contains(&commit.id)
    }

    /// A hash of the commit ids of all branches and tags.
    fn digest(&self) -> String {
        blake3::hash(&brine_wire::codec::encode(&self.state.refs)).to_string()
    }

    /// The short names of the branches, then of the tags.
    pub(super) fn ref_names(&self) -> impl Iterator<Item = &str> {
        self.state.refs.keys().filter_map(|name| name.splitn(3, '/').nth(2))
    }

    /// Resolves `name` as a branch, or failing that as a tag.
    pub(super) fn commit(&self, name: &str) -> Option<Arc<Commit>> {
        let id = ["heads", "tags"]
            .iter()
            .find_map(|kind| self.state.refs.get(&format!("refs/{kind}/{name}")))?;
        let id = ObjectId::from_hex(id.as_bytes()).ok()?;
        let mut commits = self.commits.locked();
        Some(commits.entry(id).or_insert_with(|| Commit::new(id, self.objects.clone())).clone())
    }

    /// Whether the packs of this fetch are unchanged and undamaged. Extra packs from a failed fetch
    /// are harmless.
    fn is_intact(&self) -> bool {
        let repository = &self.objects.repository;
        let packs = repository.packs();
        !repository.is_damaged()
            && self.state.packs.iter().all(|(name, recorded)| packs.get(name) == Some(recorded))
    }
}
