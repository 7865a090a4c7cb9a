//! The reactor: reads the event log, and starts what the [`Rules`] make of each event.
//!
//! Every master reacts to every event in its log, and keeps its `place` there. What makes that one
//! reaction is its key: a minion runs the jobs of a key once, and the `chores` that run on a master
//! first need a [`claims`] decree. So reading a part of the log again is harmless.
//!
//! Events and chores wait in a `queue` for each sender, and the senders take turns.

mod backlog;
mod breaker;
mod chores;
pub(crate) mod claims;
mod follower;
mod place;
mod queue;
mod reaction;
mod rules;
#[cfg(test)]
mod tests;
mod trigger;
mod wheel;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use backlog::Backlogs;
use brine_common::locked::Locked;
use brine_common::service::{Complaint, blocking};
use brine_wire::MinionId;
use brine_wire::value::json;
use chores::Chores;
use follower::Pending;
use place::{Bookmark, Place};
pub(crate) use reaction::{Kind, Reaction};
use rules::REPORTS;
pub(crate) use rules::Rules;
use tokio::sync::watch;

use crate::cluster::View;
use crate::events::EventLog;
use crate::jobs::OpenReactions;
use crate::reserve;
use crate::service::Master;

/// The least time between two writes of the place, and before a failure is tried again.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Reactor(Arc<Shared>);

struct Shared {
    rules: watch::Sender<Arc<Rules>>,
    /// How far the log has been dealt with, but for the chores that wait. None without rules.
    read: watch::Sender<Option<Place>>,
    pending: Mutex<Pending>,
    chores: Chores,
    bookmark: Bookmark,
    events: EventLog,
}

impl Reactor {
    /// `restored` data is not reacted to: what waited in it may have run since it was copied.
    pub(crate) fn open(
        data: &Path,
        rules: Rules,
        events: &EventLog,
        restored: bool,
    ) -> Result<Self> {
        let (bookmark, mut saved) = Bookmark::open(data)?;
        let end = events.end();
        let skipping = match &saved {
            Some(place) if restored && place.start() < end => Some("the data was restored"),
            None if bookmark.is_missing() && end > 0 => Some("its place in the log is not on disk"),
            _ => None,
        };
        if let Some(why) = skipping.filter(|_| !rules.all.is_empty()) {
            tracing::warn!("the reactor passes over the events up to {end}, because {why}");
            events.publish(format!("{REPORTS}skipped"), json!({"through": end, "why": why}));
            saved = None;
        }
        let reactor = Self(Arc::new(Shared {
            rules: watch::Sender::default(),
            read: watch::Sender::new(saved.map(|place| place.within(end))),
            pending: Mutex::default(),
            chores: Chores::default(),
            bookmark,
            events: events.clone(),
        }));
        reactor.replace_rules(rules);
        reserve::using(|| reactor.0.bookmark.save(|| reactor.place())).map(|()| reactor)
    }

    /// The first rules that a master has apply to the events from now on.
    pub(crate) fn replace_rules(&self, mut rules: Rules) {
        rules.inherit(&self.rules());
        let end = Place::at(self.0.events.end());
        let has_rules = !rules.all.is_empty();
        self.0.rules.send_replace(Arc::new(rules));
        self.0.read.send_modify(|read| *read = has_rules.then(|| read.take().unwrap_or(end)));
    }

    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.0.rules.borrow().clone()
    }

    /// How many events of the log it has yet to deal with. None without rules.
    pub(crate) fn lag(&self) -> Option<u64> {
        let start = self.0.read.borrow().as_ref()?.start();
        let chores = self.0.chores.look(|queue| queue.len());
        let pending = self.0.pending.locked();
        let unread = self.0.events.end().saturating_sub(pending.read.max(start));
        Some(unread + (pending.events.len() + chores) as u64)
    }

    /// Says whose reactions are backed up, if anybody's are. `minions` are looked through for names.
    pub(crate) fn backlog<'a>(
        &self,
        open: &OpenReactions,
        minions: impl IntoIterator<Item = &'a MinionId>,
    ) -> Option<String> {
        let mut backlogs = Backlogs::of_jobs(open);
        backlogs.add_queue(&self.0.pending.locked().events);
        self.0.chores.look(|queue| backlogs.add_queue(queue));
        backlogs.problem(minions)
    }

    pub(crate) async fn save_place(&self) -> Result<()> {
        let reactor = self.clone();
        blocking(move || reactor.0.bookmark.save(|| reactor.place())).await
    }

    fn place(&self) -> Option<Place> {
        // A chore is queued before its event counts as read, so this order misses none.
        let mut place = self.0.read.borrow().clone()?;
        self.0.chores.hold_back(&mut place);
        Some(place)
    }

    /// No reaction waits for this: a place that is behind only has some of them asked for again.
    async fn keep_place(&self) {
        let (mut read, mut complaint) = (self.0.read.subscribe(), Complaint::default());
        loop {
            match self.save_place().await {
                Ok(()) => complaint.clear(),
                Err(error) => complaint.warn(format!("{error:#}")),
            }
            tokio::time::sleep(PAUSE).await;
            if self.0.bookmark.saved() == *read.borrow_and_update() {
                // `self` holds the sender, so the channel stays open.
                let _ = read.changed().await;
            }
        }
    }
}

/// Reacts, for ever.
pub(crate) async fn attend(master: Master) {
    // Until then it does not know the fleet, and would find no targets.
    master.cluster.wait_for(|view| View::is_serving(view).then_some(())).await;
    let reactor = &master.reactor;
    tokio::join!(follower::follow(&master), reactor.0.chores.work(&master), reactor.keep_place());
}
