//! Runner and wheel reactions, which run on a master, and batches. Each is claimed through Raft just
//! before it starts, so it runs on one member, at most once. They are queued separately from other
//! jobs, which need no quorum.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use brine_access::Principal;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::WarnOnce;
use brine_wire::minion::jobs::Jid;
use brine_wire::minion::reactions::{Dedup, ReactionKey};
use brine_wire::value::{Value, json};
use brine_wire::{InstanceId, StoreId, codec};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::cursor::Cursor;
use super::queue::FairQueue;
use super::rules::{Cause, REPORT_TAG_PREFIX, Rule};
use super::trigger::Trigger;
use super::{RETRY_DELAY, Reaction, ReactionKind, ReactorDeps};
use crate::audit::masked_arguments;
use crate::automation::wheel::WheelCall;
use crate::cluster::membership::View;
use crate::cluster::raft::claims::{Claim, ClaimCommand, Claims, HOLD, TAKEOVER};
use crate::cluster::raft::{Proposal, RaftCommand};
use crate::jobs::{ReactionJob, has_secret_answer};

/// How many reactions run at once on one master. A sender may start one only while there are more
/// free slots than it occupies, so it gets at most half and leaves some for others.
const MAX_RUNNING: usize = 32;
const RUN_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// The queue's size limit, which is shared among senders in the same way.
const MAX_QUEUED_BYTES: usize = 64 << 20;
const OVERHEAD_BYTES: usize = 1024;

/// The largest return that is included in an event.
const MAX_RETURN_BYTES: usize = 512 << 10;

/// How long a member must be unreachable from the leader before its running reactions are reported
/// lost.
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct RunnerReaction {
    reaction: Reaction,
    /// Present for a batch.
    job: Option<ReactionJob>,
    dedup: Dedup,
    rule: Arc<Rule>,
    principal: Principal,
    cause: Cause,
    sender: String,
    seq: u64,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct RunnerQueue(watch::Sender<QueueState>);

/// The reactions not known to be claimed by any member. Each sender's are in event order.
#[derive(Default)]
pub(super) struct QueueState {
    tasks: FairQueue<Arc<RunnerReaction>>,
    bytes: usize,
    bytes_by_sender: HashMap<String, usize>,
}

impl QueueState {
    fn remove(&mut self, task: &RunnerReaction) {
        self.tasks.pop_from(&task.sender);
        self.bytes -= task.bytes;
        subtract(&mut self.bytes_by_sender, &task.sender, task.bytes);
    }
}

impl RunnerQueue {
    /// Queues a reaction unconditionally. The caller checks [`Self::has_room_for`] before it
    /// handles the event.
    pub(super) fn add(&self, task: RunnerReaction) {
        self.0.send_modify(|queue| {
            queue.bytes += task.bytes;
            *queue.bytes_by_sender.entry(task.sender.clone()).or_default() += task.bytes;
            queue.tasks.push(&task.sender.clone(), Arc::new(task));
        });
    }

    pub(super) fn has_room_for(&self, sender: &str) -> bool {
        let queue = self.0.borrow();
        queue.bytes + queue.bytes_by_sender.get(sender).unwrap_or(&0) < MAX_QUEUED_BYTES
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<QueueState> {
        self.0.subscribe()
    }

    pub(super) fn inspect<T>(
        &self,
        inspect: impl FnOnce(&FairQueue<Arc<RunnerReaction>>) -> T,
    ) -> T {
        inspect(&self.0.borrow().tasks)
    }

    /// Moves the cursor back to before every queued reaction.
    pub(super) fn hold_back(&self, cursor: &mut Cursor) {
        self.0
            .borrow()
            .tasks
            .heads()
            .for_each(|head| cursor.hold_back_runners(head.sender, head.item.seq));
    }

    pub(super) async fn run(&self, deps: &ReactorDeps) {
        let instance = InstanceId::new(Timestamp::now().0);
        tokio::join!(self.start_tasks(instance, deps), report_losses(instance, deps));
    }

    async fn start_tasks(&self, instance: InstanceId, deps: &ReactorDeps) {
        let (mut queue, mut running) = (self.0.subscribe(), JoinSet::new());
        let (mut senders, mut counts) = (HashMap::new(), HashMap::<String, usize>::new());
        loop {
            let next = choose(&queue.borrow_and_update().tasks, &counts);
            let mut ended = Vec::new();
            if next.is_empty() {
                tokio::select! {
                    _ = queue.changed() => {}
                    Some(outcome) = running.join_next_with_id() => ended.push(outcome),
                }
            } else {
                for reaction in claim(&next, instance, deps).await {
                    let sender = reaction.sender.clone();
                    *counts.entry(sender.clone()).or_default() += 1;
                    senders.insert(running.spawn(reaction.run(deps.clone())).id(), sender);
                }
                self.0.send_modify(|queue| next.iter().for_each(|reaction| queue.remove(reaction)));
            }
            ended.extend(std::iter::from_fn(|| running.try_join_next_with_id()));
            for outcome in ended {
                let task = outcome.map_or_else(|panic| panic.id(), |(task, ())| task);
                senders.remove(&task).inspect(|sender| subtract(&mut counts, sender, 1));
            }
        }
    }
}

/// Picks the reactions to start now, round-robin by sender. `running` counts each sender's running
/// reactions.
fn choose(
    queue: &FairQueue<Arc<RunnerReaction>>,
    running: &HashMap<String, usize>,
) -> Vec<Arc<RunnerReaction>> {
    let (free, mut chosen) = (MAX_RUNNING - running.values().sum::<usize>(), Vec::new());
    for depth in 0..free {
        for (sender, task) in queue.nth_of_each(depth) {
            if running.get(sender).unwrap_or(&0) + depth + chosen.len() < free {
                chosen.push(task.clone());
            } else if chosen.len() == free {
                return chosen;
            }
        }
    }
    chosen
}

fn subtract(counts: &mut HashMap<String, usize>, sender: &str, amount: usize) {
    match counts.get_mut(sender) {
        Some(count) if *count > amount => *count -= amount,
        _ => _ = counts.remove(sender),
    }
}

impl RunnerReaction {
    pub(super) fn new(
        reaction: Reaction,
        trigger: &Trigger,
        rule: Arc<Rule>,
        queue: Duration,
    ) -> Self {
        let dedup = trigger.dedup(&reaction.name);
        let job = match &reaction.kind {
            ReactionKind::Batch(target, batch) => Some(trigger.job(
                (target.clone(), reaction.call.clone(), dedup),
                Some(*batch),
                queue,
            )),
            _ => None,
        };
        Self {
            job,
            dedup,
            bytes: OVERHEAD_BYTES + reaction.id.len() + codec::encode(&reaction.call).len(),
            reaction,
            principal: rule.principal(trigger),
            rule,
            cause: trigger.into(),
            sender: trigger.sender().to_owned(),
            seq: trigger.seq,
        }
    }

    async fn run(self: Arc<Self>, deps: ReactorDeps) {
        let jid = deps.jobs.new_jid();
        let outcome = timeout(RUN_TIMEOUT, self.execute(jid, &deps)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("it was stopped after an hour")));
        commit(ClaimCommand::Finish(self.dedup.key), &deps).await;
        let (success, value) = match outcome {
            Ok(value) => (true, value),
            Err(error) => {
                let value = format!("{error:#}").into();
                self.fail(error, &deps);
                (false, value)
            }
        };
        // A run that has started publishes its own events.
        let is_run = success && brine_orchestration::starts_run(&self.reaction.call.function);
        if is_run || !matches!(self.reaction.kind, ReactionKind::Runner) {
            return;
        }
        let user = self.principal.user();
        let body = json!({
            "fun": self.reaction.function(), "fun_args": masked_arguments(&self.reaction.call), "user": user,
            "account": self.principal.account(),
            "jid": jid.to_string(), "success": success, "return": value, "reaction_depth": self.dedup.depth,
        });
        deps.events.publish(format!("salt/run/{jid}/ret"), body);
    }

    async fn execute(&self, jid: Jid, deps: &ReactorDeps) -> Result<Value> {
        let (Reaction { kind, call, .. }, principal) = (&self.reaction, self.principal.clone());
        if let Some(job) = self.job.clone() {
            deps.jobs.wait_for_reaction_capacity().await;
            deps.client.job(principal, job).await?.await;
            return Ok(Value::Null);
        }
        // Pillar data and credentials must never reach the event log.
        let max_bytes = (!has_secret_answer(call)).then_some(MAX_RETURN_BYTES);
        match kind {
            ReactionKind::Wheel(WheelCall { is_exact, .. }) => {
                let wheel = WheelCall { call: call.clone(), jid, is_exact: *is_exact };
                deps.client.wheel(principal, wheel).await
            }
            _ => deps.client.runner(principal, (call.clone(), Some(jid)), max_bytes).await,
        }
    }

    fn fail(&self, error: anyhow::Error, deps: &ReactorDeps) {
        let error = error.context(format!("reaction `{}`", self.reaction.id));
        self.rule.fail(&self.cause, error, &deps.events);
    }
}

/// Claims the reactions through Raft, and returns the ones that this master won.
async fn claim(
    tasks: &[Arc<RunnerReaction>],
    instance: InstanceId,
    deps: &ReactorDeps,
) -> Vec<Arc<RunnerReaction>> {
    let (member, store) = deps.cluster.with_view(|view| (view.member.clone(), view.store));
    let mut wanted = BTreeMap::from_iter(tasks.iter().map(|task| (task.dedup.key, task)));
    deps.raft.with_state(|state| wanted.retain(|key, _| !state.claims.keys.contains(key)));
    if wanted.is_empty() {
        return Vec::new();
    }
    let claims = wanted.iter().map(|(key, task)| {
        let (file, event) = (task.rule.file.clone(), task.cause.id.clone());
        let (member, function) = (member.clone(), task.reaction.function());
        (*key, Claim { member, store, instance, file, function, event })
    });
    commit(ClaimCommand::Claim(claims.collect()), deps).await;
    let is_own = |task: &&Arc<RunnerReaction>| {
        let key = task.dedup.key;
        let (claimant, is_forgotten) = deps.raft.with_state(|state| {
            (state.claims.head.open.get(&key).map(|it| it.instance), state.claims.is_forgotten(key))
        });
        if wanted.remove(&key).is_none() {
            return false;
        }
        if claimant.is_none() && is_forgotten {
            task.fail(anyhow!("it is too late to tell whether it has run, so it is skipped"), deps);
        }
        claimant == Some(instance)
    };
    tasks.iter().filter(is_own).cloned().collect()
}

/// Commits a command, retrying until there is a quorum.
async fn commit(command: ClaimCommand, deps: &ReactorDeps) {
    let (proposal, mut warning) =
        (Proposal::Commit(RaftCommand::Claim(command)), WarnOnce::default());
    while let Err(why) = deps.raft.propose(proposal.clone()).await {
        warning.warn(format!("the reactor's runners are waiting: {why:#}"));
        sleep(RETRY_DELAY).await;
    }
}

/// Reports claimed reactions that will never finish. Each master reports those of its own earlier
/// process, and the leader those of unreachable members.
async fn report_losses(instance: InstanceId, deps: &ReactorDeps) {
    let mut unreachable_since = HashMap::<StoreId, Instant>::new();
    loop {
        let open = deps.raft.with_state(|state| state.claims.head.open.clone());
        let (own_store, is_leader) = deps.cluster.with_view(|view: &View| {
            let unreachable =
                open.values().map(|claim| claim.store).filter(|&it| !view.is_reachable(it));
            let since = |store| {
                (store, unreachable_since.get(&store).copied().unwrap_or_else(Instant::now))
            };
            unreachable_since = unreachable.map(since).collect();
            (view.store, view.is_standalone() || view.leader() == Ok(view.store))
        });
        // A hold outlives its member, as its run does.
        for (key, claim) in open.into_iter().filter(|(_, claim)| claim.function != HOLD) {
            let is_unreachable = unreachable_since
                .get(&claim.store)
                .is_some_and(|it| it.elapsed() > UNREACHABLE_TIMEOUT);
            if claim.function == TAKEOVER {
                // Its member stopped before it could finish the claim. No reaction was lost.
                if is_leader && is_unreachable {
                    commit(ClaimCommand::Finish(key), deps).await;
                }
            } else if (claim.store == own_store && claim.instance != instance)
                || (is_leader && is_unreachable)
            {
                // On failure (no quorum, or a disk error) the next iteration retries.
                let _ = report_loss(key, claim, deps).await;
            }
        }
        sleep(RETRY_DELAY).await;
    }
}

async fn report_loss(key: ReactionKey, claim: Claim, deps: &ReactorDeps) -> Result<()> {
    let is_open = |claims: &Claims| claims.head.open.contains_key(&key);
    if deps.raft.read_linearizable(|state| is_open(&state.claims)).await? {
        let Claim { member, file, function, event, .. } = claim;
        tracing::warn!("the reaction {function} of {file} was interrupted on master {member}");
        let body = json!({"file": file, "event": event, "fun": function, "master": member});
        deps.events.publish(format!("{REPORT_TAG_PREFIX}lost"), body);
        deps.events.flush().await?;
        commit(ClaimCommand::Finish(key), deps).await;
    }
    Ok(())
}
