//! The thread that runs every open job: it takes new ones, claims and returns, stores what they
//! change in one commit for each group, and only then answers, nudges and fires events.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_common::clock::Timestamp;
use brine_common::service::Complaint;
use brine_common::transport::Responder;
use brine_wire::jobs::{
    Claim, Content, Jid, Nudge, Order, PIECE_BYTES, Parcel, PartId, RETURN_BYTES, Returns,
};
use brine_wire::{Epoch, InstanceId, MinionId, codec};
use tokio::sync::{oneshot, watch};

use super::announce::{self, Announcement};
use super::job::Job;
use super::plan::Plan;
use super::report::Report;
use super::schedule::Presence;
use super::store::{Store, Write};
use crate::events::EventLog;
use crate::keys::Epochs;
use crate::sessions::Roster;

pub(super) const TICK: Duration = Duration::from_millis(100);

/// How often jobs past their time are deleted, if they are kept for longer than this.
const PRUNING: Duration = Duration::from_secs(60);

/// No part is added to a claim's reply that has this much.
const ORDER_BYTES: usize = 1 << 20;

/// The most that is kept of a minion's own words about a lost part.
const REASON_BYTES: usize = 500;

pub(super) enum Command {
    Submit(Plan, oneshot::Sender<Result<Jid, String>>),
    Claim(Sender, InstanceId, Claim, Responder),
    Returns(Sender, Returns, Responder),
}

/// The minion that a request came from.
pub(super) type Sender = (MinionId, Epoch);

/// What is answered once the group is on disk.
enum Reply {
    Submitted(Jid, oneshot::Sender<Result<Jid, String>>),
    Orders(Vec<(Order, Vec<u32>)>, Responder),
    Stored(Responder),
}

/// The other parts of the master that jobs need.
pub(super) struct Surroundings {
    pub(super) roster: Roster,
    pub(super) epochs: Epochs,
    pub(super) events: EventLog,
}

pub(super) struct Dispatcher {
    store: Arc<Store>,
    around: Surroundings,
    keep: Option<Duration>,
    committed: watch::Sender<()>,
    /// The open jobs, and during a group any closed one that got a late return.
    jobs: BTreeMap<Jid, Job>,
    /// After a failed write, memory is ahead of the disk, and is read from it again.
    is_loaded: bool,
    last_jid: Jid,
    last_tick: Instant,
    last_pruning: Instant,
    nudges: Vec<MinionId>,
    announcements: Vec<Announcement>,
    complaint: Complaint,
}

impl Dispatcher {
    pub(super) fn new(
        store: Arc<Store>,
        around: Surroundings,
        keep: Option<Duration>,
        committed: watch::Sender<()>,
    ) -> Result<Self> {
        let now = Instant::now();
        let (jobs, nudges, announcements, complaint) = Default::default();
        let mut dispatcher = Self {
            store,
            around,
            keep,
            committed,
            jobs,
            is_loaded: false,
            last_jid: Jid(0),
            last_tick: now,
            last_pruning: now,
            nudges,
            announcements,
            complaint,
        };
        dispatcher.load(now).map(|()| dispatcher)
    }

    pub(super) fn handle(&mut self, group: Vec<Command>) {
        let now = Instant::now();
        let mut outcome = self.load(now);
        let replies: Vec<_> =
            group.into_iter().map(|command| self.apply(command, now, &mut outcome)).collect();
        let outcome = outcome.and_then(|()| self.commit(now)).map_err(|error| {
            (self.is_loaded, self.nudges, self.announcements) = Default::default();
            let why = format!("the master cannot store jobs: {error:#}");
            self.complaint.warn(why.clone());
            why
        });
        replies.into_iter().for_each(|reply| self.answer(reply, outcome.clone()));
        self.nudges.sort_unstable();
        self.nudges.dedup();
        for service in self.nudges.drain(..).filter_map(|minion| self.around.roster.sender(&minion))
        {
            service.notify(Nudge {});
        }
        for announcement in self.announcements.drain(..) {
            if let Err(error) = announcement.fire(&self.jobs, &self.store, &self.around.events) {
                tracing::warn!("cannot fire a job's event: {error:#}");
            }
        }
        self.jobs.retain(|_, job| !job.schedule.is_finished());
        if let Err(error) = self.prune(now) {
            self.complaint.warn(format!("cannot delete old jobs: {error:#}"));
        }
    }

    fn load(&mut self, now: Instant) -> Result<()> {
        if self.is_loaded {
            return Ok(());
        }
        self.jobs.clear();
        self.store.read(|view| {
            for (jid, activity) in view.jobs()? {
                self.last_jid = self.last_jid.max(jid);
                if activity.is_open {
                    self.jobs.extend(Job::load(jid, view, now)?.map(|job| (jid, job)));
                }
            }
            Ok(())
        })?;
        self.is_loaded = true;
        Ok(())
    }

    fn apply(&mut self, command: Command, now: Instant, outcome: &mut Result<()>) -> Reply {
        match command {
            Command::Submit(plan, reply) => {
                self.last_jid = Jid(Timestamp::now().0.max(self.last_jid.0 + 1));
                self.announcements.push(announce::new_job(self.last_jid, &plan));
                let mut job = Job::begin(self.last_jid, plan, now);
                job.schedule.handle_tick(now, |minion, epoch| self.around.presence(minion, epoch));
                self.jobs.insert(job.jid, job);
                Reply::Submitted(self.last_jid, reply)
            }
            Command::Claim(sender, instance, claim, responder) => {
                Reply::Orders(self.claim(&sender, instance, &claim, now), responder)
            }
            Command::Returns(sender, Returns(parcels), responder) => {
                if let Err(error) =
                    parcels.into_iter().try_for_each(|parcel| self.take(&sender, parcel, now))
                {
                    *outcome = Err(error);
                }
                Reply::Stored(responder)
            }
        }
    }

    fn claim(
        &mut self,
        (minion, epoch): &Sender,
        instance: InstanceId,
        claim: &Claim,
        now: Instant,
    ) -> Vec<(Order, Vec<u32>)> {
        let (mut orders, mut bytes, mut is_cut_short) = (Vec::new(), 0, false);
        for Job { jid, header, schedule, part_bytes, .. } in self.jobs.values_mut() {
            let holding: HashSet<_> =
                claim.holding.iter().filter(|part| part.0 == *jid).map(|part| part.1).collect();
            let fits = |number: u32| {
                is_cut_short |= bytes >= ORDER_BYTES;
                bytes += part_bytes[number as usize] as usize;
                !is_cut_short
            };
            let numbers = schedule.handle_claim((minion, *epoch, instance), &holding, fits, now);
            if !numbers.is_empty() {
                let (call, about, valid_ms) = (
                    header.call.clone(),
                    header.about.clone(),
                    header.pace.timeout.as_millis() as u64,
                );
                let order = Order { jid: *jid, call, about, valid_ms, parts: Vec::new() };
                bytes += codec::encode(&order).len();
                orders.push((order, numbers));
            }
        }
        self.nudges.extend(is_cut_short.then(|| minion.clone()));
        orders
    }

    /// Whatever is not awaited from this minion is passed over: a repeat, or another's part.
    fn take(
        &mut self,
        (minion, epoch): &Sender,
        Parcel { part, content }: Parcel,
        now: Instant,
    ) -> Result<()> {
        let PartId(jid, number) = part;
        let job = match self.jobs.entry(jid) {
            Entry::Occupied(job) => job.into_mut(),
            Entry::Vacant(closed) => match self.store.read(|view| Job::load(jid, view, now))? {
                Some(job) => closed.insert(job),
                None => return Ok(()),
            },
        };
        let awaits = |job: &Job, index| job.schedule.awaits(minion, *epoch, number, index);
        match content {
            _ if !awaits(job, None) => {}
            Content::Answers(mut answers) => {
                answers.retain(|answer| {
                    let is_new = awaits(job, Some(answer.index));
                    if is_new {
                        job.schedule.handle_answer(number, answer.index, answer.retcode != 0, now);
                    }
                    is_new
                });
                if !answers.is_empty() {
                    self.announcements.push(announce::answers(part, &answers));
                    job.report(Report::Answers(number, answers));
                }
            }
            Content::Piece { index, number, json } => {
                let is_within_limit =
                    json.len() <= PIECE_BYTES && usize::from(number) < RETURN_BYTES / PIECE_BYTES;
                if is_within_limit && awaits(job, Some(index)) {
                    job.write(Write::Piece(part, index, number, json));
                }
            }
            Content::Lacking => job.schedule.handle_lacking(number, now),
            Content::Lost(why) => {
                job.schedule.lose(number, now, &why[..why.floor_char_boundary(REASON_BYTES)])
            }
        }
        Ok(())
    }

    fn commit(&mut self, now: Instant) -> Result<()> {
        let is_tick = now >= self.last_tick + TICK;
        if is_tick {
            self.last_tick = now;
        }
        let mut writes = Vec::new();
        for job in self.jobs.values_mut() {
            if is_tick {
                job.schedule.handle_tick(now, |minion, epoch| self.around.presence(minion, epoch));
            }
            job.conclude(now, &mut writes, &mut self.nudges);
        }
        if !writes.is_empty() {
            self.store.write(writes)?;
            self.complaint.clear();
            self.committed.send_replace(());
        }
        Ok(())
    }

    fn answer(&self, reply: Reply, outcome: Result<(), String>) {
        match (reply, outcome) {
            (Reply::Submitted(jid, reply), outcome) => drop(reply.send(outcome.map(|()| jid))),
            (Reply::Orders(_, responder), Err(why)) => responder.fail(why),
            (Reply::Orders(orders, responder), Ok(())) => {
                responder.finish::<Claim>(self.store.read(|view| {
                    let fill = |(order, numbers): (Order, Vec<u32>)| {
                        let parts = numbers
                            .into_iter()
                            .map(|number| Ok(view.part(PartId(order.jid, number))?.part));
                        Ok(Order { parts: parts.collect::<Result<_>>()?, ..order })
                    };
                    orders.into_iter().map(fill).collect()
                }))
            }
            (Reply::Stored(responder), outcome) => responder.finish::<Returns>(outcome),
        }
    }

    fn prune(&mut self, now: Instant) -> Result<()> {
        let Some(keep) = self.keep.filter(|&keep| now >= self.last_pruning + keep.min(PRUNING))
        else {
            return Ok(());
        };
        self.last_pruning = now;
        let mut jobs = self.store.read(|view| view.jobs())?;
        jobs.retain(|(_, activity)| {
            !activity.is_open && Timestamp::now().since(activity.last) >= keep
        });
        let old: Vec<_> = jobs.into_iter().map(|(jid, _)| jid).collect();
        if old.is_empty() { Ok(()) } else { self.store.delete(&old) }
    }
}

impl Surroundings {
    fn presence(&self, minion: &MinionId, epoch: Epoch) -> Presence {
        match self.roster.sender(minion) {
            _ if self.epochs.of(minion) != Some(epoch) => Presence::Gone,
            Some(_) => Presence::Connected,
            None => Presence::Away,
        }
    }
}
