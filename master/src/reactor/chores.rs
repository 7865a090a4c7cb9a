//! Reactions that run on a master. Each is claimed by consensus just before it starts, so one member
//! runs it, at most once. They wait apart from jobs, which need no quorum.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use brine_common::clock::Timestamp;
use brine_common::control::Outlet;
use brine_common::service::Complaint;
use brine_wire::jobs::Jid;
use brine_wire::reactions::{Once, ReactionKey};
use brine_wire::value::{Value, json};
use brine_wire::{InstanceId, StoreId, codec};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::claims::{Claim, ClaimDecree, Claims};
use super::follower::USER;
use super::place::Place;
use super::queue::FairQueue;
use super::rules::{Cause, REPORTS, Rule};
use super::trigger::Trigger;
use super::{Kind, PAUSE, Reaction};
use crate::cluster::View;
use crate::consensus::{Decree, Petition};
use crate::runners::{self, Piece};
use crate::service::Master;

/// How many run at a time on one master, and for how long each may. A sender starts one only while
/// more places are free than it has, so it has half at most, and leaves some to the next.
const RUNNING: usize = 32;
const LONGEST_RUN: Duration = Duration::from_secs(60 * 60);

/// How much may wait, which is shared in the same way, and what each takes beside its arguments.
const WAITING_BYTES: usize = 64 << 20;
const OVERHEAD_BYTES: usize = 1024;

/// The most that an event carries of a return.
const RETURN_BYTES: usize = 512 << 10;

/// How long a member is out of the leader's reach before what it was running counts as lost.
const ABSENCE: Duration = Duration::from_secs(10);

pub(super) struct Chore {
    reaction: Reaction,
    once: Once,
    rule: Arc<Rule>,
    cause: Cause,
    sender: String,
    seq: u64,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Chores(watch::Sender<Waiting>);

/// Those that nobody is known to have claimed. Each sender's are in the order of their events.
#[derive(Default)]
pub(super) struct Waiting {
    chores: FairQueue<Arc<Chore>>,
    bytes: usize,
    bytes_by_sender: HashMap<String, usize>,
}

impl Waiting {
    fn remove(&mut self, chore: &Chore) {
        self.chores.pop_of(&chore.sender);
        self.bytes -= chore.bytes;
        subtract(&mut self.bytes_by_sender, &chore.sender, chore.bytes);
    }
}

impl Chores {
    /// The caller has asked for room before it read the event.
    pub(super) fn add(&self, chore: Chore) {
        self.0.send_modify(|waiting| {
            waiting.bytes += chore.bytes;
            *waiting.bytes_by_sender.entry(chore.sender.clone()).or_default() += chore.bytes;
            waiting.chores.push(&chore.sender.clone(), Arc::new(chore));
        });
    }

    pub(super) fn has_room_for(&self, sender: &str) -> bool {
        let waiting = self.0.borrow();
        waiting.bytes + waiting.bytes_by_sender.get(sender).unwrap_or(&0) < WAITING_BYTES
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Waiting> {
        self.0.subscribe()
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&FairQueue<Arc<Chore>>) -> T) -> T {
        look(&self.0.borrow().chores)
    }

    /// Moves the place back to before each chore that waits.
    pub(super) fn hold_back(&self, place: &mut Place) {
        self.0
            .borrow()
            .chores
            .heads()
            .for_each(|head| place.hold_chores(head.sender, head.item.seq));
    }

    pub(super) async fn work(&self, master: &Master) {
        let instance = InstanceId::new(Timestamp::now().0);
        tokio::join!(self.start_each(instance, master), report_losses(instance, master));
    }

    async fn start_each(&self, instance: InstanceId, master: &Master) {
        let (mut waiting, mut running) = (self.0.subscribe(), JoinSet::new());
        let (mut senders, mut counts) = (HashMap::new(), HashMap::<String, usize>::new());
        loop {
            let next = choose(&waiting.borrow_and_update().chores, &counts);
            let mut ended = Vec::new();
            if next.is_empty() {
                tokio::select! {
                    _ = waiting.changed() => {}
                    Some(outcome) = running.join_next_with_id() => ended.push(outcome),
                }
            } else {
                for chore in claim(&next, instance, master).await {
                    let sender = chore.sender.clone();
                    *counts.entry(sender.clone()).or_default() += 1;
                    senders.insert(running.spawn(chore.run(master.clone())).id(), sender);
                }
                self.0.send_modify(|waiting| next.iter().for_each(|chore| waiting.remove(chore)));
            }
            ended.extend(std::iter::from_fn(|| running.try_join_next_with_id()));
            for outcome in ended {
                let task = outcome.map_or_else(|panic| panic.id(), |(task, ())| task);
                senders.remove(&task).inspect(|sender| subtract(&mut counts, sender, 1));
            }
        }
    }
}

/// The chores to start now, one of each sender in turn. `running` counts those that have started.
fn choose(queue: &FairQueue<Arc<Chore>>, running: &HashMap<String, usize>) -> Vec<Arc<Chore>> {
    let (free, mut chosen) = (RUNNING - running.values().sum::<usize>(), Vec::new());
    for depth in 0..free {
        for (sender, chore) in queue.nth_of_each(depth) {
            if running.get(sender).unwrap_or(&0) + depth + chosen.len() < free {
                chosen.push(chore.clone());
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

impl Chore {
    pub(super) fn new(reaction: Reaction, trigger: &Trigger, rule: Arc<Rule>) -> Self {
        Self {
            once: trigger.once(&reaction.name),
            bytes: OVERHEAD_BYTES + reaction.id.len() + codec::encode(&reaction.call).len(),
            reaction,
            rule,
            cause: trigger.into(),
            sender: trigger.sender().to_owned(),
            seq: trigger.seq,
        }
    }

    async fn run(self: Arc<Self>, master: Master) {
        let jid = Jid(Timestamp::now().0);
        let outcome = timeout(LONGEST_RUN, self.answer(&master)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("it was stopped after an hour")));
        enact(ClaimDecree::Settle(self.once.key), &master).await;
        let (success, value) = match outcome {
            Ok(value) => (true, value),
            Err(error) => {
                let value = format!("{error:#}").into();
                self.fail(error, &master);
                (false, value)
            }
        };
        let family = if matches!(self.reaction.kind, Kind::Runner) { "run" } else { "wheel" };
        let body = json!({
            "fun": self.reaction.function(), "fun_args": self.reaction.call.as_list(), "user": USER,
            "jid": jid.to_string(), "success": success, "return": value, "reaction_depth": self.once.depth,
        });
        master.events.publish(format!("salt/{family}/{jid}/ret"), body);
    }

    async fn answer(&self, master: &Master) -> Result<Value> {
        let Reaction { kind, call, .. } = &self.reaction;
        let answer = async move |outlet| match kind {
            Kind::Wheel(change) => change.make(master, outlet).await,
            _ => runners::run(call, false, master.clone(), outlet).await,
        };
        // Pillar goes to no log.
        let mut room = if call.function.starts_with("pillar.") { None } else { Some(RETURN_BYTES) };
        let mut value = Value::Null;
        let take = |piece: Piece| {
            room = room.and_then(|room| room.checked_sub(codec::encode(&piece).len()));
            match piece {
                _ if room.is_none() => value = "VALUE_TRIMMED".into(),
                Piece::Value(whole) => value = whole.0,
                Piece::Entries(some) => some.into_iter().for_each(|(key, it)| value[&*key] = it.0),
                Piece::Text(more) => value = [value.as_str().unwrap_or(""), &more].concat().into(),
            }
        };
        Outlet::gather(answer, take).await.map(|()| value)
    }

    fn fail(&self, error: anyhow::Error, master: &Master) {
        let error = error.context(format!("reaction `{}`", self.reaction.id));
        self.rule.fail(&self.cause, error, &master.events);
    }
}

/// Returns those that are this master's to run.
async fn claim(chores: &[Arc<Chore>], instance: InstanceId, master: &Master) -> Vec<Arc<Chore>> {
    let (member, store) = master.cluster.look(|view| (view.member.clone(), view.store));
    let mut wanted = BTreeMap::from_iter(chores.iter().map(|chore| (chore.once.key, chore)));
    master.council.facts(|facts| wanted.retain(|key, _| !facts.claims.keys.contains(key)));
    if wanted.is_empty() {
        return Vec::new();
    }
    let claims = wanted.iter().map(|(key, chore)| {
        let (file, event) = (chore.rule.file.clone(), chore.cause.id.clone());
        let (member, function) = (member.clone(), chore.reaction.function());
        (*key, Claim { member, store, instance, file, function, event })
    });
    enact(ClaimDecree::Claim(claims.collect()), master).await;
    let is_own = |chore: &&Arc<Chore>| {
        let key = chore.once.key;
        let (claimant, is_forgotten) = master.council.facts(|facts| {
            (facts.claims.head.open.get(&key).map(|it| it.instance), facts.claims.is_forgotten(key))
        });
        if wanted.remove(&key).is_none() {
            return false;
        }
        if claimant.is_none() && is_forgotten {
            chore.fail(anyhow!("it is too late to tell whether it has run, so it is not"), master);
        }
        claimant == Some(instance)
    };
    chores.iter().filter(is_own).cloned().collect()
}

/// Tries until there is a quorum.
async fn enact(decree: ClaimDecree, master: &Master) {
    let (petition, mut complaint) = (Petition::Enact(Decree::Claim(decree)), Complaint::default());
    while let Err(why) = master.council.petition(petition.clone()).await {
        complaint.warn(format!("the reactor's runners wait: {why:#}"));
        sleep(PAUSE).await;
    }
}

/// A master reports what its last run has left open, and the leader what an absent member has.
async fn report_losses(instance: InstanceId, master: &Master) {
    let mut missed = HashMap::<StoreId, Instant>::new();
    loop {
        let open = master.council.facts(|facts| facts.claims.head.open.clone());
        let (own, leads) = master.cluster.look(|view: &View| {
            let absent = open.values().map(|claim| claim.store).filter(|&it| !view.reaches(it));
            let since = |store| (store, missed.get(&store).copied().unwrap_or_else(Instant::now));
            missed = absent.map(since).collect();
            (view.store, view.is_alone() || view.leader() == Ok(view.store))
        });
        for (key, claim) in open {
            let is_absent = missed.get(&claim.store).is_some_and(|it| it.elapsed() > ABSENCE);
            if (claim.store == own && claim.instance != instance) || (leads && is_absent) {
                // Without a quorum or a disk it is tried again in the next round.
                let _ = report_loss(key, claim, master).await;
            }
        }
        sleep(PAUSE).await;
    }
}

async fn report_loss(key: ReactionKey, claim: Claim, master: &Master) -> Result<()> {
    let is_open = |claims: &Claims| claims.head.open.contains_key(&key);
    if master.council.current(|facts| is_open(&facts.claims)).await? {
        let Claim { member, file, function, event, .. } = claim;
        tracing::warn!("the reaction {function} of {file} was cut off on master {member}");
        let body = json!({"file": file, "event": event, "fun": function, "master": member});
        master.events.publish(format!("{REPORTS}lost"), body);
        master.events.flush().await?;
        enact(ClaimDecree::Settle(key), master).await;
    }
    Ok(())
}
