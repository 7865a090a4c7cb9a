//! The mirror of one remote. Its one fetcher publishes each good state in one step, and readers keep
//! the state that they took for as long as they like.
//!
//! What is served is named in a file of our own, which is written only after a whole fetch. So
//! nothing that git leaves half done is ever read.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use brine_common::clock::Timestamp;
use brine_common::locked::Locked;
use brine_common::service::blocking;
use brine_common::stored::{self, Format};
use brine_wire::files::DateGitChange;
use gix_hash::ObjectId;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;

use super::changes::{Changes, Outcome};
use super::commit::Commit;
use super::program::Git;
use super::refs::{Listing, Refs};
use super::repository::{Objects, Packs, Repository};
use super::settings::Remote;
use crate::cluster::Cluster;
use crate::events::EventLog;

const STATE: Format = Format::GIT_MIRROR;

const REFSPECS: [&str; 2] = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"];

/// Each fetch adds a pack of two or three files. Beyond this many, the repository is made anew.
const MOST_PACK_FILES: usize = 50;

/// How many fetches' outcomes may wait to be announced.
const UNANNOUNCED: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
struct State {
    folder: String,
    refs: Refs,
    packs: Packs,
    fetched: Timestamp,
}

/// The remote as it was at one fetch.
pub(super) struct Fetched {
    state: State,
    objects: Arc<Objects>,
    commits: Mutex<HashMap<ObjectId, Arc<Commit>>>,
}

#[derive(Clone, Default)]
pub(super) struct Standing {
    pub(super) fetched: Option<Arc<Fetched>>,
    /// When the remote was last found to have what is served.
    pub(super) confirmed: Option<Timestamp>,
    pub(super) error: Option<String>,
    /// How many updates have ended.
    pub(super) updates: u64,
}

pub(super) struct Mirror {
    pub(super) remote: Remote,
    changes: Arc<Changes>,
    home: PathBuf,
    standing: watch::Sender<Standing>,
    /// How many updates have begun.
    begun: AtomicU64,
    wanted: Arc<Notify>,
}

impl Mirror {
    pub(super) fn open(folder: &Path, remote: Remote) -> Result<Arc<Self>> {
        let (home, wanted) = (folder.join(remote.folder_name()), Arc::default());
        stored::private_dir(&home)?;
        let state = STATE.load::<State>(&home.join("state")).unwrap_or_else(|error| {
            tracing::warn!("{remote} is fetched anew: {error:#}");
            None
        });
        for entry in fs::read_dir(&home)?.flatten() {
            if state.as_ref().is_none_or(|state| entry.file_name() != *state.folder) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let standing = Standing {
            confirmed: state.as_ref().map(|state| state.fetched),
            fetched: state.map(|state| {
                Fetched::new(Repository::at(home.join(&state.folder), &wanted), state)
            }),
            ..Standing::default()
        };
        Ok(Arc::new(Self {
            changes: Changes::open(&home, remote.clone()),
            remote,
            home,
            standing: watch::Sender::new(standing),
            begun: AtomicU64::new(0),
            wanted,
        }))
    }

    pub(super) fn standing(&self) -> Standing {
        self.standing.borrow().clone()
    }

    /// The last good state. At the very first start it waits a while for one.
    pub(super) async fn fetched(&self, patience: Duration) -> Result<Arc<Fetched>> {
        let mut standings = self.standing.subscribe();
        let _ =
            timeout(patience, standings.wait_for(|now| now.fetched.is_some() || now.updates > 0))
                .await;
        let Standing { fetched, error, .. } = self.standing();
        let why = || error.unwrap_or_else(|| "the first fetch has not ended".into());
        fetched
            .with_context(|| format!("there is no good commit of {} yet: {}", self.remote, why()))
    }

    /// Returns once an update that began after this call has ended.
    pub(super) async fn update(&self) -> Result<()> {
        let before = self.begun.load(Ordering::SeqCst);
        self.wanted.notify_one();
        let error =
            self.standing.subscribe().wait_for(|now| now.updates > before).await?.error.clone();
        error.map_or(Ok(()), |why| Err(anyhow!("cannot update {}: {why}", self.remote)))
    }

    pub(super) fn start(
        self: &Arc<Self>,
        patience: Duration,
        cluster: &Cluster,
        events: &EventLog,
    ) {
        let (to_announce, outcomes) = mpsc::channel(UNANNOUNCED);
        let served = self.standing().fetched.map(|fetched| fetched.digest());
        tokio::spawn(self.changes.clone().announce(
            served,
            outcomes,
            cluster.clone(),
            events.clone(),
        ));
        tokio::spawn(self.clone().keep_fresh(patience, to_announce));
    }

    /// Answers a peer that has seen the remote change, and fetches if that is news here.
    pub(super) fn hear_of(&self, change: DateGitChange) -> u64 {
        if change.refs.is_some() && change.refs != self.standing().fetched.map(|it| it.digest()) {
            self.wanted.notify_one();
        }
        self.changes.date(change)
    }

    /// The fetcher. It runs for ever.
    async fn keep_fresh(self: Arc<Self>, patience: Duration, outcomes: mpsc::Sender<Outcome>) {
        let git = Git { remote: &self.remote, home: &self.home, patience };
        loop {
            let (updates, before) =
                (self.begun.fetch_add(1, Ordering::SeqCst) + 1, self.standing());
            let fetched = self.fetch(&git, before.fetched.as_ref()).await;
            let (outcome, now) = match fetched {
                Ok(fetched) => {
                    let (outcome, confirmed) =
                        (Outcome::Fetched(fetched.digest()), Timestamp::now());
                    let (fetched, confirmed) = (Some(fetched), Some(confirmed));
                    (outcome, Standing { fetched, confirmed, error: None, updates })
                }
                Err(error) => {
                    let (error, is_serving) = (format!("{error:#}"), before.fetched.is_some());
                    let now = Standing { error: Some(error.clone()), updates, ..before.clone() };
                    (Outcome::Failed { error, is_serving }, now)
                }
            };
            self.standing.send_replace(now);
            drop(before);
            let _ = outcomes.send(outcome).await;
            let _ = timeout(self.remote.interval.0, self.wanted.notified()).await;
        }
    }

    async fn fetch(&self, git: &Git<'_>, served: Option<&Arc<Fetched>>) -> Result<Arc<Fetched>> {
        stored::private_dir(&self.home)?;
        let (url, _) = self.remote.split_url()?;
        let url = url.as_str();
        let offered = Listing::of_remote(git).await?;
        let mut source = None;
        if let Some(served) = served.filter(|served| served.is_intact()) {
            let repository = &served.objects.repository;
            if served.state.refs == offered.commits {
                return Ok(served.clone());
            }
            if served.state.packs.len() >= MOST_PACK_FILES {
                source = repository.path.to_str();
            } else {
                match self.fetch_into(git, repository.clone(), &[url], &offered).await {
                    Ok(fetched) => return Ok(fetched),
                    Err(error) => tracing::debug!("{} is fetched anew: {error:#}", self.remote),
                }
            }
        }
        let repository =
            Repository::at(self.home.join(format!("{:016x}.git", fastrand::u64(..))), &self.wanted);
        repository.set_replaced(true);
        let is_sha256 = offered.commits.values().any(|id| id.len() == 64);
        let format = if is_sha256 { "--object-format=sha256" } else { "--object-format=sha1" };
        git.run(&repository.path, &["init", "--quiet", "--bare", "--template=", format]).await?;
        let sources = Vec::from_iter(source.into_iter().chain([url]));
        let fetched = self.fetch_into(git, repository.clone(), &sources, &offered).await?;
        repository.set_replaced(false);
        served.inspect(|served| served.objects.repository.set_replaced(true));
        Ok(fetched)
    }

    /// Only the last of the sources counts. The others save it work. `offered` is what the remote
    /// listed just before: git exits with 0 when it declines a ref, so the result is checked.
    async fn fetch_into(
        &self,
        git: &Git<'_>,
        repository: Arc<Repository>,
        sources: &[&str],
        offered: &Listing,
    ) -> Result<Arc<Fetched>> {
        repository.tidy();
        let (mut outcome, mut had) = (Ok(String::new()), Listing::default());
        for source in sources {
            had = Listing::of_repository(git, &repository.path).await?;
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
        let has = Listing::of_repository(git, &repository.path).await?;
        if has != *offered
            && let Some(name) = has.left_behind(&had, offered, &Listing::of_remote(git).await?)
        {
            bail!("git reported no error, yet it did not fetch {name} as the remote has it");
        }
        let refs = has.commits;
        let folder = repository.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (file, state) = (
            self.home.join("state"),
            State { folder, refs, packs: repository.packs(), fetched: Timestamp::now() },
        );
        blocking(move || STATE.save(&file, &state).map(|()| Fetched::new(repository, state))).await
    }
}

impl Fetched {
    fn new(repository: Arc<Repository>, state: State) -> Arc<Self> {
        Arc::new(Self { state, objects: Objects::of(repository), commits: Mutex::default() })
    }

    /// A hash of the commits of all branches and tags.
    fn digest(&self) -> String {
        blake3::hash(&brine_wire::codec::encode(&self.state.refs)).to_string()
    }

    /// The short names of the branches, and then of the tags.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.state.refs.keys().filter_map(|name| name.splitn(3, '/').nth(2))
    }

    /// A branch, or else a tag.
    pub(super) fn commit(&self, name: &str) -> Option<Arc<Commit>> {
        let id = ["heads", "tags"]
            .iter()
            .find_map(|kind| self.state.refs.get(&format!("refs/{kind}/{name}")))?;
        let id = ObjectId::from_hex(id.as_bytes()).ok()?;
        let mut commits = self.commits.locked();
        Some(commits.entry(id).or_insert_with(|| Commit::new(id, self.objects.clone())).clone())
    }

    /// A fetch that failed may have added packs, which is no harm.
    fn is_intact(&self) -> bool {
        let repository = &self.objects.repository;
        let packs = repository.packs();
        !repository.is_damaged()
            && self.state.packs.iter().all(|(name, then)| packs.get(name) == Some(then))
    }
}
