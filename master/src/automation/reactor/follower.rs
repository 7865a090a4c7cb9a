//! Reads the event log, queues each event that matches a rule under its sender, and starts
//! reactions round-robin by sender. A sender at its limit of open reactions is skipped.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_eventlog::LogItem;
use brine_matchers::TargetSpec;
use brine_runtime::daemon::WarnOnce;
use brine_runtime::locked::Locked;
use brine_wire::Call;
use brine_wire::minion::reactions::{Dedup, SenderId};
use brine_wire::value::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::breaker::WINDOW;
use super::cursor::Cursor;
use super::queue::FairQueue;
use super::rules::{Cause, REPORT_TAG_PREFIX, Rule, Rules};
use super::runner_queue::RunnerReaction;
use super::trigger::Trigger;
use super::{RETRY_DELAY, Reaction, ReactionKind, Reactor, ReactorDeps};
use crate::events::Subscription;
use crate::jobs::RecentKeys;

/// How many jobs may be submitted but not yet durable. They share fsyncs.
const MAX_UNSTORED_JOBS: usize = 64;

/// Limits on the number of events and the time in one round, after which the log is read again.
const ROUND_EVENTS: usize = 64;
const ROUND_TIME: Duration = Duration::from_millis(100);

/// The limit on queued events. Beyond it, the longest queue loses its older half.
const MAX_PENDING: usize = 1_000_000;

/// The minimum interval between a rule's loop reports, since a report can itself trigger a loop.
const LOOP_REPORT_INTERVAL: Duration = Duration::from_secs(60);

/// Events that have been read but whose reactions have not started.
#[derive(Default)]
pub(super) struct Pending {
    /// Each event's `seq`. The event is read again when its turn comes.
    pub(super) events: FairQueue<u64>,
    /// The `seq` up to which the log has been read.
    pub(super) read: u64,
}

pub(super) async fn follow(reactor: &Reactor, deps: &ReactorDeps) {
    let (mut read, mut warning) = (reactor.0.progress.subscribe(), WarnOnce::default());
    while let Ok(Some(from)) = read.wait_for(Option::is_some).await.map(|cursor| cursor.clone()) {
        let (unstored, seen_runs, missed) = Default::default();
        let mut follower = Follower { reactor, deps, from, unstored, seen_runs, missed };
        let failure = tokio::select! {
            Err(error) = follower.run() => Some(error),
            () = async { drop(read.wait_for(Option::is_none).await) } => None,
        };
        *reactor.0.pending.locked() = Pending::default();
        if let Some(error) = failure {
            warning.warn(format!("the reactor cannot read the event log: {error:#}"));
            sleep(RETRY_DELAY).await;
        }
    }
}

struct Follower<'a> {
    reactor: &'a Reactor,
    deps: &'a ReactorDeps,
    from: Cursor,
    unstored: JoinSet<()>,
    /// Deduplicates the events of jobs that several members started for the same run.
    seen_runs: RecentKeys,
    /// How many events the reactor has missed since it last reported that.
    missed: u64,
}

impl Follower<'_> {
    async fn run(&mut self) -> Result<Infallible> {
        let (reactor, ReactorDeps { events, jobs, .. }) = (self.reactor, self.deps);
        let mut subscription = events.subscribe(Some(self.from.start()));
        let (mut open, mut runners) = (jobs.open_reactions(), reactor.0.runners.subscribe());
        loop {
            let end = events.end();
            while subscription.position() < end {
                self.read(&mut subscription).await?;
            }
            open.mark_unchanged();
            runners.mark_unchanged();
            let is_busy = self.process_round().await?;
            self.record_progress(subscription.position());
            if !is_busy {
                let is_blocked = reactor.0.pending.locked().events.len() > 0;
                tokio::select! {
                    read = self.read(&mut subscription) => read?,
                    _ = open.changed(), if is_blocked => {}
                    _ = runners.changed(), if is_blocked => {}
                }
            }
        }
    }

    /// Reads and queues the next events of the log. Cancel-safe.
    async fn read(&mut self, subscription: &mut Subscription) -> Result<()> {
        let Some(items) = subscription.next_batch(true).await? else {
            return std::future::pending().await;
        };
        let reactor = self.reactor;
        let rules = reactor.rules();
        for item in items {
            match item {
                LogItem::Event { tag, .. } if rules.matching(&tag).is_empty() => {}
                LogItem::Event { seq, tag, json } => {
                    trigger(seq, tag, &json).inspect(|trigger| self.enqueue(trigger));
                }
                LogItem::Missed { count } => self.missed += count,
            }
        }
        reactor.0.pending.locked().read = subscription.position();
        Ok(())
    }

    fn enqueue(&mut self, trigger: &Trigger) {
        // Without deduplication, each reaction in a chain would multiply the jobs by the number of
        // members.
        let is_duplicate = trigger.may_have_duplicates() && !self.seen_runs.insert(trigger.key);
        if is_duplicate || trigger.seq <= self.from.of(trigger.sender()).runners {
            return;
        }
        let events = &mut self.reactor.0.pending.locked().events;
        events.push(trigger.sender(), trigger.seq);
        if events.len() > MAX_PENDING {
            self.missed += events.halve_longest() as u64;
        }
    }

    /// Handles one round of queued events, and waits until the jobs it started are durable. Returns
    /// whether more events may be ready.
    async fn process_round(&mut self) -> Result<bool> {
        let (reactor, ReactorDeps { events, jobs, .. }) = (self.reactor, self.deps);
        let (open, rules, began) = (jobs.open_reactions(), reactor.rules(), Instant::now());
        let has_room = |sender: &str| {
            open.borrow().has_room_for(SenderId::of(sender))
                && reactor.0.runners.has_room_for(sender)
        };
        let mut is_busy = true;
        for _ in (0..ROUND_EVENTS).take_while(|_| began.elapsed() < ROUND_TIME) {
            let Some(seq) = reactor.0.pending.locked().events.pop(has_room) else {
                is_busy = false;
                break;
            };
            let Some((tag, json)) = events.get(seq).await? else {
                self.missed += 1;
                continue;
            };
            let Some(trigger) = trigger(seq, tag, &json) else { continue };
            for rule in rules.applying(&trigger.tag, &trigger.data) {
                self.apply(rule, &trigger, &rules).await;
            }
        }
        self.await_stored(0).await;
        Ok(is_busy)
    }

    fn record_progress(&mut self, read: u64) {
        let (reactor, ReactorDeps { events, .. }) = (self.reactor, self.deps);
        let count = std::mem::take(&mut self.missed);
        if count > 0 {
            tracing::warn!("{count} events were removed from the log before the reactor read them");
            events.publish(format!("{REPORT_TAG_PREFIX}missed"), json!({"count": count}));
        }
        let cursor = {
            let pending = reactor.0.pending.locked();
            self.from.advanced(read, pending.events.heads().map(|head| (head.sender, *head.item)))
        };
        reactor.0.progress.send_modify(|read| *read = read.is_some().then_some(cursor));
    }

    async fn apply(&mut self, rule: &Arc<Rule>, trigger: &Trigger, rules: &Rules) {
        let (deps, cause) = (self.deps, Cause::from(trigger));
        // A loop through many minions grows exponentially, so from depth 2 they share one counter.
        let source = trigger.minion().filter(|_| trigger.depth < 2).or(trigger.hook_sender());
        let time = trigger.time();
        {
            let state = &mut *rule.state();
            state.stats.events += 1;
            if state.breaker.is_tripped(source, time, rules.storm_limit) {
                return state.stats.cut_off += 1;
            }
        }
        let reactions =
            rule.reactions(&trigger.tag, &trigger.data, &deps.files, deps.runner_exists).await;
        if reactions.is_empty() {
            return;
        }
        if trigger.depth >= rules.max_depth {
            return self.suppress_loop(rule, trigger);
        }
        if !rule.state().breaker.admit(source, time, reactions.len(), rules.storm_limit) {
            return self.suppress_storm(rule, &cause, source, rules.storm_limit);
        }
        if let Err(why) = trigger.check_time() {
            return rule.fail(&cause, why, &deps.events);
        }
        // After a restart, this event's jobs may have started already, leaving only its runner
        // reactions.
        let are_jobs_done = trigger.seq <= self.from.of(trigger.sender()).jobs;
        for reaction in reactions {
            let started = match reaction {
                Ok(Reaction { kind: ReactionKind::Local(_), .. }) | Err(_) if are_jobs_done => {
                    continue;
                }
                Ok(Reaction { kind: ReactionKind::Local(target), call, name, id }) => {
                    let dedup = trigger.dedup(&name);
                    let started = self.start_job((target, call, dedup), rule, trigger, rules).await;
                    started.map_err(|error| error.context(format!("reaction `{id}`")))
                }
                Ok(reaction) => {
                    let task = RunnerReaction::new(reaction, trigger, rule.clone(), rules.queue);
                    self.reactor.0.runners.add(task);
                    Ok(())
                }
                Err(error) => Err(error),
            };
            match started {
                Ok(()) => rule.state().stats.reactions += 1,
                Err(error) => rule.fail(&cause, error, &deps.events),
            }
        }
    }

    async fn start_job(
        &mut self,
        (target, call, dedup): (TargetSpec, Call, Dedup),
        rule: &Rule,
        trigger: &Trigger,
        rules: &Rules,
    ) -> Result<()> {
        let deps = self.deps;
        self.await_stored(MAX_UNSTORED_JOBS).await;
        deps.jobs.wait_for_reaction_capacity().await;
        let job = trigger.job((target, call, dedup), None, rules.queue);
        let stored = deps.client.job(rule.principal(trigger), job).await?;
        self.unstored.spawn(stored);
        Ok(())
    }

    async fn await_stored(&mut self, max_unstored: usize) {
        while self.unstored.len() > max_unstored {
            self.unstored.join_next().await;
        }
    }

    fn suppress_loop(&self, rule: &Rule, trigger: &Trigger) {
        let state = &mut *rule.state();
        state.stats.cut_off += 1;
        if state.loop_reported.is_none_or(|last| last.elapsed() > LOOP_REPORT_INTERVAL) {
            state.loop_reported = Some(Instant::now());
            tracing::warn!(
                "the reactor's rule {} is in a loop, so its reactions are suppressed",
                rule.file
            );
            let body = json!({"depth": trigger.depth});
            rule.publish("loop", &trigger.into(), body, &self.deps.events);
        }
    }

    fn suppress_storm(&self, rule: &Rule, cause: &Cause, minion: Option<&str>, limit: usize) {
        rule.state().stats.cut_off += 1;
        tracing::warn!("the reactor's rule {} has exceeded reactor_storm_limit", rule.file);
        let body = json!({"minion": minion, "limit": limit, "seconds": WINDOW.as_secs()});
        rule.publish("storm", cause, body, &self.deps.events);
    }
}

/// Parses an event. `None` if it is history or cannot be parsed.
fn trigger(seq: u64, tag: String, json: &str) -> Option<Trigger> {
    Trigger::new(seq, tag, json).unwrap_or_else(|error| {
        tracing::warn!("the reactor cannot read event {seq}: {error:#}");
        None
    })
}
