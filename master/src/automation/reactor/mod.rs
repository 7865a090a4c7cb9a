//! The reactor: reads the event log, and starts the reactions that the [`Rules`] render for each
//! event.
//!
//! Every master reacts to every event in its own log, and keeps a `cursor` into it. Reaction keys
//! remove the duplicates: a minion runs a job with a given key once, and a reaction in the
//! `runner_queue` must first win a claim through Raft. Rereading part of the log is
//! therefore harmless.
//!
//! Events and runner reactions wait in a `queue` per sender, and senders are served round-robin.
//! `changes` logs the events for the rules that watch the inventory.

mod backlog;
mod breaker;
mod changes;
mod client;
mod cursor;
mod follower;
mod queue;
mod reaction;
mod rules;
mod runner_queue;
mod statement;
#[cfg(test)]
mod tests;
mod trigger;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::locked::Locked;
use brine_runtime::reserve;
use brine_wire::MinionId;
use brine_wire::value::json;

use backlog::Backlogs;
pub(crate) use client::{ApiClient, JobStored, RunnerExists};
use cursor::{Cursor, CursorFile};
use follower::Pending;
pub(crate) use reaction::{Reaction, ReactionKind};
use rules::REPORT_TAG_PREFIX;
pub(crate) use rules::Rules;
use tokio::sync::watch;
pub(crate) use trigger::HOOK_TAG;

use crate::cluster::membership::{Cluster, View};
use crate::cluster::raft::RaftHandle;
use crate::content::files::Files;
use crate::events::EventLog;
use crate::inventory::history::History;
use crate::inventory::registry::Registry;
use crate::jobs::{Jobs, OpenReactions};
use runner_queue::RunnerQueue;

/// The delay before a retry, and the minimum interval between writes of the cursor.
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Reactor(Arc<ReactorInner>);

struct ReactorInner {
    rules: watch::Sender<Arc<Rules>>,
    /// How far the log has been processed, ignoring queued runner reactions. `None` if there are no
    /// rules.
    progress: watch::Sender<Option<Cursor>>,
    pending: Mutex<Pending>,
    runners: RunnerQueue,
    cursor_file: CursorFile,
    events: EventLog,
}

/// What the reactor needs to render and start reactions.
#[derive(Clone)]
pub(crate) struct ReactorDeps {
    pub(crate) cluster: Cluster,
    pub(crate) raft: RaftHandle,
    pub(crate) events: EventLog,
    pub(crate) files: Files,
    pub(crate) jobs: Jobs,
    pub(crate) registry: Registry,
    pub(crate) history: History,
    pub(crate) client: Arc<dyn ApiClient>,
    pub(crate) runner_exists: RunnerExists,
}

impl Reactor {
    /// If the data was `restored`, its unprocessed events are skipped, because their reactions may
    /// have run since the backup.
    pub(crate) fn open(
        data: &Path,
        rules: Rules,
        events: &EventLog,
        restored: bool,
    ) -> Result<Self> {
        let (cursor_file, mut saved) = CursorFile::open(data)?;
        let end = events.end();
        let skip_reason = match &saved {
            Some(cursor) if restored && cursor.start() < end => Some("the data was restored"),
            None if cursor_file.is_missing() && end > 0 => Some("its cursor file is missing"),
            _ => None,
        };
        if let Some(why) = skip_reason.filter(|_| !rules.all.is_empty()) {
            tracing::warn!("the reactor skips the events up to {end}, because {why}");
            events.publish(
                format!("{REPORT_TAG_PREFIX}skipped"),
                json!({"through": end, "why": why}),
            );
            saved = None;
        }
        let reactor = Self(Arc::new(ReactorInner {
            rules: watch::Sender::default(),
            progress: watch::Sender::new(saved.map(|cursor| cursor.clamped_to(end))),
            pending: Mutex::default(),
            runners: RunnerQueue::default(),
            cursor_file,
            events: events.clone(),
        }));
        reactor.replace_rules(rules);
        reserve::with_reserve(|| reactor.0.cursor_file.save(|| reactor.cursor())).map(|()| reactor)
    }

    /// Runs the reactor forever.
    pub(crate) async fn run(self, deps: ReactorDeps) {
        // Until the master is serving, it does not know the minions and would find no targets.
        deps.cluster.wait_for(|view| View::is_serving(view).then_some(())).await;
        tokio::join!(
            follower::follow(&self, &deps),
            changes::follow(&self, &deps),
            self.0.runners.run(&deps),
            self.checkpoint_cursor()
        );
    }

    /// Replaces the rules. If there were none before, they apply only to events from now on.
    pub(crate) fn replace_rules(&self, mut rules: Rules) {
        rules.inherit(&self.rules());
        let end = Cursor::at(self.0.events.end());
        let has_rules = !rules.all.is_empty();
        self.0.rules.send_replace(Arc::new(rules));
        self.0
            .progress
            .send_modify(|progress| *progress = has_rules.then(|| progress.take().unwrap_or(end)));
    }

    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.0.rules.borrow().clone()
    }

    /// How many events remain to be processed. `None` if there are no rules.
    pub(crate) fn lag(&self) -> Option<u64> {
        let start = self.0.progress.borrow().as_ref()?.start();
        let runners = self.0.runners.inspect(|queue| queue.len());
        let pending = self.0.pending.locked();
        let unread = self.0.events.end().saturating_sub(pending.read.max(start));
        Some(unread + (pending.events.len() + runners) as u64)
    }

    /// Describes the senders that have a backlog, if any. `minions` is used to map sender ids back
    /// to names.
    pub(crate) fn backlog<'a>(
        &self,
        open: &OpenReactions,
        minions: impl IntoIterator<Item = &'a MinionId>,
    ) -> Option<String> {
        let mut backlogs = Backlogs::from_jobs(open);
        backlogs.add_queue(&self.0.pending.locked().events);
        self.0.runners.inspect(|queue| backlogs.add_queue(queue));
        backlogs.problem(minions)
    }

    pub(crate) async fn save_cursor(&self) -> Result<()> {
        let reactor = self.clone();
        blocking(move || reactor.0.cursor_file.save(|| reactor.cursor())).await
    }

    fn cursor(&self) -> Option<Cursor> {
        // A runner reaction is queued before its event counts as processed, so reading in this
        // order misses none.
        let mut cursor = self.0.progress.borrow().clone()?;
        self.0.runners.hold_back(&mut cursor);
        Some(cursor)
    }

    /// Saves the cursor whenever it changes. Reactions do not wait for this: a stale cursor only
    /// causes duplicates, which their keys suppress.
    async fn checkpoint_cursor(&self) {
        let (mut progress, mut warning) = (self.0.progress.subscribe(), WarnOnce::default());
        loop {
            match self.save_cursor().await {
                Ok(()) => warning.clear(),
                Err(error) => warning.warn(format!("{error:#}")),
            }
            tokio::time::sleep(RETRY_DELAY).await;
            if self.0.cursor_file.saved() == *progress.borrow_and_update() {
                // `self` holds the sender, so the channel stays open.
                let _ = progress.changed().await;
            }
        }
    }
}
