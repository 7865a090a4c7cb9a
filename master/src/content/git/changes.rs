//! Publishes the update and error events of one remote. Each master fetches independently and sees
//! a change at a different moment, so the masters first agree on a timestamp for it. Their events
//! then trigger a single reaction.
//!
//! A master records its own timestamp before it asks its peers. Each peer replies with the
//! timestamp that it has recorded, or else records the caller's. All of them therefore arrive at
//! the same earliest timestamp.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_runtime::storage::Format;
use brine_wire::minion::files::ReportGitChange;
use brine_wire::value::json;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::settings::Remote;
use crate::cluster::membership::{Cluster, Peer};
use crate::events::EventLog;

const FORMAT: Format = Format::GIT_MIRROR;

/// Number of changes remembered for masters that see them later.
const MAX_RECENT_CHANGES: usize = 32;

/// A failure that is older than this and has since cleared is treated as distinct from a new one.
const SAME_FAILURE_WINDOW: Duration = Duration::from_secs(60);

/// How long to wait for peer links at startup, and for each peer's reply.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

/// The result of one fetch.
pub(super) enum FetchOutcome {
    /// Holds a hash of the branches and tags.
    Fetched(String),
    Failed {
        error: String,
        is_serving: bool,
    },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Change {
    /// `None` for a failure.
    refs: Option<String>,
    time: u64,
}

pub(super) struct ChangeEvents {
    remote: Remote,
    /// Stores the last change that this master published.
    file: PathBuf,
    history: Mutex<History>,
}

struct History {
    announced: Option<Change>,
    /// Oldest first, each with the time at which it was recorded.
    recent: VecDeque<(Change, Instant)>,
}

impl History {
    /// Returns the timestamp of the latest matching change later than `after`. If there is none,
    /// records `change` and returns its timestamp.
    fn timestamp_of(&mut self, change: Change, after: u64) -> u64 {
        let is_same = |(known, recorded_at): &&(Change, Instant)| {
            let is_stale = known.refs.is_none()
                && recorded_at.elapsed() > SAME_FAILURE_WINDOW
                && self.announced.as_ref() != Some(known);
            known.refs == change.refs && known.time > after && !is_stale
        };
        if let Some((known, _)) = self.recent.iter().rev().find(is_same) {
            return known.time;
        }
        self.record(change.clone());
        change.time
    }

    fn record(&mut self, change: Change) {
        if self.recent.len() == MAX_RECENT_CHANGES {
            self.recent.pop_front();
        }
        self.recent.push_back((change, Instant::now()));
    }
}

impl ChangeEvents {
    pub(super) fn open(mirror_dir: &Path, remote: Remote) -> Arc<Self> {
        let file = mirror_dir.join("announced");
        // If the file is unreadable, at worst a change is published twice.
        let announced: Option<Change> = FORMAT.load(&file).ok().flatten();
        let recent = announced.iter().map(|change| (change.clone(), Instant::now())).collect();
        Arc::new(Self { remote, file, history: Mutex::new(History { announced, recent }) })
    }

    /// Handles a peer's request for the timestamp of a change.
    pub(super) fn timestamp_of(
        &self,
        ReportGitChange { refs, after, time, .. }: ReportGitChange,
    ) -> u64 {
        self.history.locked().timestamp_of(Change { refs, time }, after)
    }

    /// Publishes an event for each fetch outcome that differs from the previous one. `served` is
    /// the hash of the mirror's refs at startup.
    pub(super) async fn publish_events(
        self: Arc<Self>,
        served: Option<String>,
        mut outcomes: mpsc::Receiver<FetchOutcome>,
        cluster: Cluster,
        events: EventLog,
    ) {
        let (remote, announced) = (&self.remote, self.history.locked().announced.clone());
        let (mut last_refs, mut last_error) = (announced.map_or(served, |it| it.refs), None);
        while let Some(outcome) = outcomes.recv().await {
            let (tag, body) = match outcome {
                FetchOutcome::Fetched(refs) if last_refs.as_ref() != Some(&refs) => {
                    tracing::info!("{remote} is updated");
                    (last_refs, last_error) = (Some(refs), None);
                    ("brine/git/update", json!({"remote": remote.to_string()}))
                }
                FetchOutcome::Failed { error, is_serving }
                    if last_error.as_ref() != Some(&error) =>
                {
                    let serving = match is_serving {
                        true => "its last good commits are served",
                        false => "it has no good commit yet",
                    };
                    tracing::warn!("cannot update {remote}, and {serving}: {error}");
                    let body = json!({"remote": remote.to_string(), "error": error, "serving": is_serving});
                    (last_refs, last_error) = (None, Some(error));
                    ("brine/git/error", body)
                }
                _ => continue,
            };
            let change = self.agree_on_timestamp(last_refs.clone(), &cluster).await;
            let name = format!("{} {}", remote.dir_name(), last_refs.as_deref().unwrap_or(""));
            events.publish_shared(tag.into(), body, change.time, &name);
            let file = self.file.clone();
            if let Err(error) = blocking(move || FORMAT.save(&file, &change)).await {
                tracing::warn!("{error:#}");
            }
        }
    }

    async fn agree_on_timestamp(&self, refs: Option<String>, cluster: &Cluster) -> Change {
        let announced = self.history.locked().announced.clone();
        let after = match announced {
            // An ongoing failure is a single change, even if git's message varies.
            Some(same) if same.refs == refs => return same,
            other => other.map_or(0, |change| change.time),
        };
        let linked = cluster.wait_for(|it| (it.is_serving() && it.has_dialled_all()).then_some(()));
        let _ = timeout(PEER_TIMEOUT, linked).await;
        let local = Change { refs: refs.clone(), time: Timestamp::now().0.max(after + 1) };
        let time = self.history.locked().timestamp_of(local, after);
        let request = ReportGitChange { remote: self.remote.dir_name(), refs, after, time };
        let ask =
            async |peer: Peer| Ok(timeout(PEER_TIMEOUT, peer.sender.call(request.clone())).await??);
        let (times, _) = cluster.broadcast(ask).await;
        let time = times.into_iter().filter(|it| *it > after).fold(time, u64::min);
        let (change, mut history) = (Change { refs: request.refs, time }, self.history.locked());
        // Drop the timestamps that lost, so that they are not reused for the next identical change.
        history.recent.retain(|(it, _)| it.refs != change.refs || it.time <= after);
        history.record(change.clone());
        history.announced = Some(change.clone());
        change
    }
}
