//! The events about one remote. Each member fetches for itself and sees a change at another moment,
//! so the members first agree on the change's time. Their events then cause one reaction.
//!
//! A member notes its own time for a change before it asks the others, and each of them answers with
//! the time that it has noted, or notes the asker's. All therefore find the same earliest time.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use brine_common::clock::Timestamp;
use brine_common::locked::Locked;
use brine_common::service::blocking;
use brine_common::stored::Format;
use brine_wire::files::DateGitChange;
use brine_wire::value::json;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::settings::Remote;
use crate::cluster::{Cluster, Peer};
use crate::events::EventLog;

const FORMAT: Format = Format::GIT_MIRROR;

/// How many changes are remembered for members that see them later.
const REMEMBERED: usize = 32;

/// A failure that another member had longer ago than this, and no longer has, is another failure.
const SAME_FAILURE: Duration = Duration::from_secs(60);

/// How long a master that is starting waits for its links, and any master for a peer's answer.
const PATIENCE: Duration = Duration::from_secs(10);

/// How one fetch ended.
pub(super) enum Outcome {
    /// With a hash of the branches and tags.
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

pub(super) struct Changes {
    remote: Remote,
    /// Holds the last change that this master has announced.
    file: PathBuf,
    known: Mutex<Known>,
}

struct Known {
    announced: Option<Change>,
    /// Oldest first, each with when it was noted.
    recent: VecDeque<(Change, Instant)>,
}

impl Known {
    /// The time of the latest such change since `after`. If there is none, it is noted as new.
    fn date(&mut self, change: Change, after: u64) -> u64 {
        let is_same = |(known, noted): &&(Change, Instant)| {
            let is_stale = known.refs.is_none()
                && noted.elapsed() > SAME_FAILURE
                && self.announced.as_ref() != Some(known);
            known.refs == change.refs && known.time > after && !is_stale
        };
        if let Some((known, _)) = self.recent.iter().rev().find(is_same) {
            return known.time;
        }
        self.note(change.clone());
        change.time
    }

    fn note(&mut self, change: Change) {
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back((change, Instant::now()));
    }
}

impl Changes {
    pub(super) fn open(home: &Path, remote: Remote) -> Arc<Self> {
        let file = home.join("announced");
        // Without it, a change is at worst announced again.
        let announced: Option<Change> = FORMAT.load(&file).ok().flatten();
        let recent = announced.iter().map(|change| (change.clone(), Instant::now())).collect();
        Arc::new(Self { remote, file, known: Mutex::new(Known { announced, recent }) })
    }

    /// Answers a peer.
    pub(super) fn date(&self, DateGitChange { refs, after, time, .. }: DateGitChange) -> u64 {
        self.known.locked().date(Change { refs, time }, after)
    }

    /// Logs each outcome that differs from the one before. `served` is the hash of what the mirror had
    /// at the start.
    pub(super) async fn announce(
        self: Arc<Self>,
        served: Option<String>,
        mut outcomes: mpsc::Receiver<Outcome>,
        cluster: Cluster,
        events: EventLog,
    ) {
        let (remote, announced) = (&self.remote, self.known.locked().announced.clone());
        let (mut last_refs, mut last_error) = (announced.map_or(served, |it| it.refs), None);
        while let Some(outcome) = outcomes.recv().await {
            let (tag, body) = match outcome {
                Outcome::Fetched(refs) if last_refs.as_ref() != Some(&refs) => {
                    tracing::info!("{remote} is updated");
                    (last_refs, last_error) = (Some(refs), None);
                    ("brine/git/update", json!({"remote": remote.to_string()}))
                }
                Outcome::Failed { error, is_serving } if last_error.as_ref() != Some(&error) => {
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
            let change = self.agree(last_refs.clone(), &cluster).await;
            let name = format!("{} {}", remote.folder_name(), last_refs.as_deref().unwrap_or(""));
            events.publish_shared(tag.into(), body, change.time, &name);
            let file = self.file.clone();
            if let Err(error) = blocking(move || FORMAT.save(&file, &change)).await {
                tracing::warn!("{error:#}");
            }
        }
    }

    async fn agree(&self, refs: Option<String>, cluster: &Cluster) -> Change {
        let announced = self.known.locked().announced.clone();
        let after = match announced {
            // A failure is one change for as long as it lasts, whatever git says of it.
            Some(same) if same.refs == refs => return same,
            other => other.map_or(0, |change| change.time),
        };
        let linked = cluster.wait_for(|it| (it.is_serving() && it.has_dialled_all()).then_some(()));
        let _ = timeout(PATIENCE, linked).await;
        let own = Change { refs: refs.clone(), time: Timestamp::now().0.max(after + 1) };
        let time = self.known.locked().date(own, after);
        let request = DateGitChange { remote: self.remote.folder_name(), refs, after, time };
        let ask =
            async |peer: Peer| Ok(timeout(PATIENCE, peer.sender.call(request.clone())).await??);
        let (times, _) = cluster.canvass(ask).await;
        let time = times.into_iter().filter(|it| *it > after).fold(time, u64::min);
        let (change, mut known) = (Change { refs: request.refs, time }, self.known.locked());
        // A time that has lost must not be taken for that of the next such change.
        known.recent.retain(|(it, _)| it.refs != change.refs || it.time <= after);
        known.note(change.clone());
        known.announced = Some(change.clone());
        change
    }
}
