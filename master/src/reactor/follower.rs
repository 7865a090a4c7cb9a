//! Reads the log, queues each event that a rule matches under its sender, and starts the reactions
//! of one sender after another. A sender that has its share of open reactions is passed over.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::locked::Locked;
use brine_common::service::Complaint;
use brine_common::target::TargetSpec;
use brine_wire::Call;
use brine_wire::jobs::About;
use brine_wire::reactions::{Once, SenderId};
use brine_wire::value::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::breaker::WINDOW;
use super::chores::Chore;
use super::place::Place;
use super::queue::FairQueue;
use super::rules::{Cause, REPORTS, Rule, Rules};
use super::trigger::Trigger;
use super::{Kind, PAUSE, Reaction};
use crate::events::{Item, Subscription};
use crate::inquiry::Inquiry;
use crate::jobs::{self, Pace, RecentKeys, Wish};
use crate::service::Master;

/// Who jobs and runners are said to be started by, as in Salt.
pub(super) const USER: &str = "Reactor";

/// How many jobs may be on their way to the disk. They share its syncs.
const UNSTORED: usize = 64;

/// How many events are dealt with before the log is looked at again, and for how long at most.
const ROUND: usize = 64;
const ROUND_TIME: Duration = Duration::from_millis(100);

/// How many events may wait. Past that, the longest queue loses its oldest.
const PENDING: usize = 1_000_000;

/// A rule's loops are reported no more often than this. The report may set one off itself.
const LOOP_REPORTS: Duration = Duration::from_secs(60);

/// How long an event waits for its minion's first grains, if a target needs them. A start event
/// comes just before they do.
const GRAINS_PATIENCE: Duration = Duration::from_secs(3);
const GRAINS_RECHECK: Duration = Duration::from_millis(20);

/// The events that have been read, and whose reactions have not started.
#[derive(Default)]
pub(super) struct Pending {
    /// The `seq` of each. The event itself is read again at its turn.
    pub(super) events: FairQueue<u64>,
    /// The `seq` up to which the log has been read.
    pub(super) read: u64,
}

pub(super) async fn follow(master: &Master) {
    let (mut read, mut complaint) = (master.reactor.0.read.subscribe(), Complaint::default());
    while let Ok(Some(from)) = read.wait_for(Option::is_some).await.map(|place| place.clone()) {
        let (unstored, runs, missed) = Default::default();
        let mut follower = Follower { master, from, unstored, runs, missed };
        let failure = tokio::select! {
            Err(error) = follower.run() => Some(error),
            () = async { drop(read.wait_for(Option::is_none).await) } => None,
        };
        *master.reactor.0.pending.locked() = Pending::default();
        if let Some(error) = failure {
            complaint.warn(format!("the reactor cannot read the event log: {error:#}"));
            sleep(PAUSE).await;
        }
    }
}

struct Follower<'a> {
    master: &'a Master,
    from: Place,
    unstored: JoinSet<()>,
    /// The jobs of several members for one run count as one.
    runs: RecentKeys,
    /// How many events were lost to the reactor since it last said so.
    missed: u64,
}

impl Follower<'_> {
    async fn run(&mut self) -> Result<Infallible> {
        let Master { reactor, events, jobs, .. } = self.master;
        let mut subscription = events.subscribe(Some(self.from.start()));
        let (mut open, mut chores) = (jobs.open_reactions(), reactor.0.chores.subscribe());
        loop {
            let end = events.end();
            while subscription.place() < end {
                self.read(&mut subscription).await?;
            }
            open.mark_unchanged();
            chores.mark_unchanged();
            let is_busy = self.take_turns().await?;
            self.note_progress(subscription.place());
            if !is_busy {
                let is_held_up = reactor.0.pending.locked().events.len() > 0;
                tokio::select! {
                    read = self.read(&mut subscription) => read?,
                    _ = open.changed(), if is_held_up => {}
                    _ = chores.changed(), if is_held_up => {}
                }
            }
        }
    }

    /// Queues the next events of the log. Cancel-safe.
    async fn read(&mut self, subscription: &mut Subscription) -> Result<()> {
        let Some(items) = subscription.next_batch(true).await? else {
            return std::future::pending().await;
        };
        let reactor = &self.master.reactor;
        let rules = reactor.rules();
        for item in items {
            match item {
                Item::Event { tag, .. } if rules.matching(&tag).is_empty() => {}
                Item::Event { seq, tag, json } => {
                    trigger(seq, tag, &json).inspect(|trigger| self.enqueue(trigger));
                }
                Item::Missed { count } => self.missed += count,
            }
        }
        reactor.0.pending.locked().read = subscription.place();
        Ok(())
    }

    fn enqueue(&mut self, trigger: &Trigger) {
        // Otherwise each reaction in a chain would multiply the jobs by the number of members.
        let is_repeat = trigger.may_have_equals() && !self.runs.insert(trigger.key);
        if is_repeat || trigger.seq <= self.from.of(trigger.sender()).chores {
            return;
        }
        let events = &mut self.master.reactor.0.pending.locked().events;
        events.push(trigger.sender(), trigger.seq);
        if events.len() > PENDING {
            self.missed += events.halve_longest() as u64;
        }
    }

    /// Returns whether there may be more to do at once. The jobs that it has started are on disk.
    async fn take_turns(&mut self) -> Result<bool> {
        let Master { reactor, events, jobs, .. } = self.master;
        let (open, rules, began) = (jobs.open_reactions(), reactor.rules(), Instant::now());
        let has_room = |sender: &str| {
            open.borrow().has_room_for(SenderId::of(sender))
                && reactor.0.chores.has_room_for(sender)
        };
        let mut is_busy = true;
        for _ in (0..ROUND).take_while(|_| began.elapsed() < ROUND_TIME) {
            let Some(seq) = reactor.0.pending.locked().events.pop(has_room) else {
                is_busy = false;
                break;
            };
            let Some((tag, json)) = events.get(seq).await? else {
                self.missed += 1;
                continue;
            };
            let Some(trigger) = trigger(seq, tag, &json) else { continue };
            for rule in rules.matching(&trigger.tag) {
                self.apply(rule, &trigger, &rules).await;
            }
        }
        self.await_stored(0).await;
        Ok(is_busy)
    }

    fn note_progress(&mut self, read: u64) {
        let Master { reactor, events, .. } = self.master;
        let count = std::mem::take(&mut self.missed);
        if count > 0 {
            tracing::warn!("{count} events left the log before the reactor had dealt with them");
            events.publish(format!("{REPORTS}missed"), json!({"count": count}));
        }
        let place = {
            let pending = reactor.0.pending.locked();
            self.from.advanced(read, pending.events.heads().map(|head| (head.sender, *head.item)))
        };
        reactor.0.read.send_modify(|read| *read = read.is_some().then_some(place));
    }

    async fn apply(&mut self, rule: &Arc<Rule>, trigger: &Trigger, rules: &Rules) {
        let (master, cause) = (self.master, Cause::from(trigger));
        // A loop through many minions multiplies, so from its second turn they share one count.
        let (source, time) = (trigger.minion().filter(|_| trigger.depth < 2), trigger.time());
        {
            let state = &mut *rule.state();
            state.tally.events += 1;
            if state.breaker.is_tripped(source, time, rules.storm_limit) {
                return state.tally.cut_off += 1;
            }
        }
        let reactions = rule.reactions(&trigger.tag, &trigger.data, &master.files).await;
        if reactions.is_empty() {
            return;
        }
        if trigger.depth >= rules.max_depth {
            return self.cut_loop(rule, trigger);
        }
        if !rule.state().breaker.admit(source, time, reactions.len(), rules.storm_limit) {
            return self.cut_storm(rule, &cause, source, rules.storm_limit);
        }
        if let Err(why) = trigger.check_time() {
            return rule.fail(&cause, why, &master.events);
        }
        // These jobs were started before the master stopped, and only chores were left waiting.
        let are_jobs_done = trigger.seq <= self.from.of(trigger.sender()).jobs;
        for reaction in reactions {
            let started = match reaction {
                Ok(Reaction { kind: Kind::Local(_), .. }) | Err(_) if are_jobs_done => continue,
                Ok(Reaction { kind: Kind::Local(target), call, name, id }) => {
                    let once = trigger.once(&name);
                    let started = self.start_job((target, call, once), trigger, rules).await;
                    started.map_err(|error| error.context(format!("reaction `{id}`")))
                }
                Ok(reaction) => {
                    let chore = Chore::new(reaction, trigger, rule.clone());
                    master.reactor.0.chores.add(chore);
                    Ok(())
                }
                Err(error) => Err(error),
            };
            match started {
                Ok(()) => rule.state().tally.reactions += 1,
                Err(error) => rule.fail(&cause, error, &master.events),
            }
        }
    }

    async fn start_job(
        &mut self,
        (target, call, once): (TargetSpec, Call, Once),
        trigger: &Trigger,
        rules: &Rules,
    ) -> Result<()> {
        let master = self.master;
        self.await_stored(UNSTORED).await;
        master.jobs.room_for_reactions().await;
        let resolved = loop {
            let resolved = Inquiry::new(&target, master)?.resolve_quietly().await?;
            let mut undecided = resolved.undecided().iter();
            let is_early = undecided.any(|minion| Some(minion.as_str()) == trigger.minion());
            if !is_early || trigger.waited() >= GRAINS_PATIENCE {
                break resolved;
            }
            sleep(GRAINS_RECHECK).await;
        };
        let (tgt_type, user) = (target.kind.to_string(), USER.to_owned());
        let wish = Wish {
            call,
            about: About { tgt: target.text, tgt_type, user, once: Some(once) },
            pace: Pace {
                timeout: rules.queue,
                queue: Some(rules.queue),
                batch_wait: Duration::ZERO,
                failhard: false,
            },
            batch: None,
            subset: None,
        };
        let plan = jobs::prepare(wish, resolved, master).await?;
        self.unstored.spawn(master.jobs.insist(plan));
        Ok(())
    }

    async fn await_stored(&mut self, but: usize) {
        while self.unstored.len() > but {
            self.unstored.join_next().await;
        }
    }

    fn cut_loop(&self, rule: &Rule, trigger: &Trigger) {
        let state = &mut *rule.state();
        state.tally.cut_off += 1;
        if state.loop_reported.is_none_or(|last| last.elapsed() > LOOP_REPORTS) {
            state.loop_reported = Some(Instant::now());
            tracing::warn!("the reactor's rule {} is in a loop, which is cut off", rule.file);
            let body = json!({"depth": trigger.depth});
            rule.publish("loop", &trigger.into(), body, &self.master.events);
        }
    }

    fn cut_storm(&self, rule: &Rule, cause: &Cause, minion: Option<&str>, limit: usize) {
        rule.state().tally.cut_off += 1;
        tracing::warn!("the reactor's rule {} is past reactor_storm_limit", rule.file);
        let body = json!({"minion": minion, "limit": limit, "seconds": WINDOW.as_secs()});
        rule.publish("storm", cause, body, &self.master.events);
    }
}

/// None for history, and for an event that cannot be read.
fn trigger(seq: u64, tag: String, json: &str) -> Option<Trigger> {
    Trigger::new(seq, tag, json).unwrap_or_else(|error| {
        tracing::warn!("the reactor cannot read event {seq}: {error:#}");
        None
    })
}
