//! Reads the log in order, and starts each event's reactions. When there is no room for more of
//! them, it reads no further: the log is their queue.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::service::Complaint;
use brine_common::target::TargetSpec;
use brine_wire::Call;
use brine_wire::jobs::About;
use brine_wire::reactions::Once;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::breaker::WINDOW;
use super::chores::Chore;
use super::place::Place;
use super::rules::{Cause, REPORTS, Rule, Rules};
use super::trigger::Trigger;
use super::{Kind, PAUSE, Reaction};
use crate::events::Item;
use crate::inquiry::Inquiry;
use crate::jobs::{self, Pace, Wish};
use crate::service::Master;

/// Who jobs and runners are said to be started by, as in Salt.
pub(super) const USER: &str = "Reactor";

/// How many jobs may be on their way to the disk. They share its syncs.
const UNSTORED: usize = 64;

/// A rule's loops are reported no more often than this. The report may set one off itself.
const LOOP_REPORTS: Duration = Duration::from_secs(60);

/// How long an event waits for its minion's first grains, if a target needs them. A start event
/// comes just before they do.
const GRAINS_PATIENCE: Duration = Duration::from_secs(3);
const GRAINS_RECHECK: Duration = Duration::from_millis(20);

pub(super) async fn follow(master: &Master) {
    let (mut read, mut complaint) = (master.reactor.0.read.subscribe(), Complaint::default());
    while let Ok(Some(from)) = read.wait_for(Option::is_some).await.map(|place| *place) {
        let mut follower = Follower { master, from, unstored: JoinSet::new() };
        let error = tokio::select! {
            Err(error) = follower.run() => error,
            () = async { drop(read.wait_for(Option::is_none).await) } => continue,
        };
        complaint.warn(format!("the reactor cannot read the event log: {error:#}"));
        sleep(PAUSE).await;
    }
}

struct Follower<'a> {
    master: &'a Master,
    from: Place,
    unstored: JoinSet<()>,
}

impl Follower<'_> {
    async fn run(&mut self) -> Result<Infallible> {
        let Master { reactor, events, .. } = self.master;
        let mut subscription = events.subscribe(Some(self.from.chores));
        loop {
            let Some(items) = subscription.next_batch(true).await? else {
                return std::future::pending().await;
            };
            let rules = reactor.rules();
            for item in items {
                match item {
                    Item::Event { seq, tag, json } => self.take(seq, tag, &json, &rules).await,
                    Item::Missed { count } => {
                        tracing::warn!("{count} events left the log before the reactor read them");
                        events.publish(format!("{REPORTS}missed"), json!({"count": count}));
                    }
                }
            }
            self.await_stored(0).await;
            let seq = subscription.place();
            reactor.0.read.send_modify(|read| {
                *read = read.map(|it| Place { jobs: it.jobs.max(seq), chores: it.chores.max(seq) });
            });
        }
    }

    async fn take(&mut self, seq: u64, tag: String, json: &str, rules: &Rules) {
        let matching = rules.matching(&tag);
        if matching.is_empty() {
            return;
        }
        match Trigger::new(seq, tag, json) {
            Ok(None) => {}
            Ok(Some(trigger)) => {
                for rule in matching {
                    self.apply(rule, &trigger, rules).await;
                }
            }
            Err(error) => tracing::warn!("the reactor cannot read event {seq}: {error:#}"),
        }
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
        let are_jobs_done = trigger.seq <= self.from.jobs;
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
                    master.reactor.0.chores.add(chore).await;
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
