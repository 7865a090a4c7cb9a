//! The simulated fleet, and the random scheduler that drives it.
//!
//! A process can be paused before any system call, and the simulation then continues inside that
//! call. So nothing may stay borrowed while a process runs, and a running process is taken out of
//! its slot.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use brine_outbox::queue::{
    Backlog, BatchToken, Bounds, CheckedEvent, Delivery, Queue, QueuedEvent, Recipients,
    Unconfirmed,
};
use brine_transport::Address;
use brine_wire::minion::events::{ClockReading, EventBatch, EventContent, EventReply};
use brine_wire::value::json;
use brine_wire::{Epoch, MasterIdentity};
use fastrand::Rng;

use crate::checker::{History, Sent, Violation, check};
use crate::cluster::Masters;
use crate::minion_disk::{SimDir, SimIo, SyscallOutcome};
use crate::{InjectedBug, Scenario};

const STEPS: usize = 900;
const PROCESSES: usize = 3;
const SECOND: u64 = 1_000_000;
const YEAR: u64 = 365 * 24 * 3600 * SECOND;

/// The configured addresses. The last leads to the second master, or to any member of its cluster.
const ADDRESSES: [&str; 3] = ["m0", "m1", "m1.example"];

pub(crate) struct World {
    scenario: Scenario,
    rng: RefCell<Rng>,
    /// When set, no faults are injected, and everything queued must be delivered.
    faults_off: Cell<bool>,
    /// Whether a process is paused, with the simulation running inside its system call.
    paused: Cell<bool>,
    steady: Cell<u64>,
    wall: Cell<u64>,
    events: Cell<u64>,
    sent: RefCell<Sent>,
    machines: RefCell<Vec<Rc<Machine>>>,
    masters: RefCell<Masters>,
    /// The requests in flight to each master.
    network: RefCell<[Vec<Request>; Masters::MAX]>,
    violation: RefCell<Option<Violation>>,
}

/// One boot of one copy of the minion.
#[derive(Default)]
struct Machine {
    boot: u64,
    on: Cell<bool>,
    dir: Rc<SimDir>,
    history: RefCell<History>,
    /// Events with an idempotency key, which their senders may resend.
    retries: RefCell<Vec<u64>>,
    latest: Cell<Option<QueuedEvent>>,
    slots: [RefCell<Option<Process>>; PROCESSES],
}

struct Process {
    io: SimIo,
    queue: Queue<SimIo>,
    links: [Option<Link>; ADDRESSES.len()],
}

struct Link {
    delivery: Delivery,
    master: usize,
    /// The session ends when the master's identity or epoch no longer matches this.
    peer: (MasterIdentity, Epoch),
    sent: VecDeque<(BatchToken, ReplySlot)>,
    /// The pending confirmation request, and the end of the master's log when it was made.
    pending: Option<(Unconfirmed, u64)>,
}

/// Set when the reply arrives. An inner `None` means that the request failed.
type ReplySlot = Rc<Cell<Option<Option<EventReply>>>>;

#[derive(Clone)]
struct Request {
    epoch: Epoch,
    batch: EventBatch,
    answer: ReplySlot,
}

impl World {
    /// Returns the number of events reported missing in gaps.
    pub(crate) fn run(scenario: Scenario, seed: u64) -> Result<u64, Violation> {
        let mut rng = Rng::with_seed(seed);
        let dir = SimDir::new(scenario.bug == Some(InjectedBug::OutboxSyncLies)).into();
        let machine = Rc::new(Machine { on: true.into(), dir, ..Machine::default() });
        let world = Rc::new(Self {
            scenario,
            masters: Masters::new(scenario, &mut rng).into(),
            rng: rng.into(),
            faults_off: true.into(),
            paused: false.into(),
            steady: 0.into(),
            wall: (50 * YEAR).into(),
            events: 0.into(),
            sent: RefCell::default(),
            machines: vec![machine].into(),
            network: RefCell::default(),
            violation: None.into(),
        });
        world.drain()?;
        world.faults_off.set(false);
        (0..STEPS).for_each(|_| world.step());
        world.faults_off.set(true);
        let drained = world.drain();
        world.violation.take().map_or(drained, Err)?;

        let (machines, masters) = (world.machines.take(), world.masters.borrow());
        let histories: Vec<_> = machines.iter().map(|machine| machine.history.take()).collect();
        let logs = Vec::from_iter(masters.all.iter().map(|master| &master.logs[..]));
        check(scenario, &world.sent.borrow(), &histories, &logs)?;
        Ok(logs.into_iter().flatten().map(|store| store.missed).sum())
    }

    fn step(self: &Rc<Self>) {
        for clock in [&self.steady, &self.wall] {
            clock.update(|time| time + SECOND);
        }
        let index = self.below(self.machines.borrow().len());
        let machine = self.machines.borrow()[index].clone();
        let (slot, master) = (self.below(PROCESSES), self.below(self.masters.borrow().all.len()));
        if self.scenario.cluster && self.one_in(2) {
            self.step_cluster();
        }
        let Scenario { images, new_keys, wipes, .. } = self.scenario;
        match self.below(200) {
            0..35 => self.in_process(&machine, slot, |process| self.enqueue(&machine, process)),
            35..155 => {
                let address = self.below(ADDRESSES.len());
                self.in_process(&machine, slot, |process| self.deliver(&machine, process, address));
            }
            155..185 => self.serve(master),
            185..188 => drop(machine.slots[slot].take()),
            188..191 => self.boot(&machine, &machine, index),
            191..193 if !self.paused.get() => self.jump_clock(),
            193 => self
                .record_violation(self.masters.borrow_mut().all[master].restart(&mut self.fork())),
            194..197 if images => self.clone_or_destroy(&machine),
            197 | 198 if new_keys => self.masters.borrow_mut().all[master].epoch.0 += 1,
            199 if wipes => self.wipe(master),
            _ => {}
        }
    }

    /// Replicates rarely enough that events pile up at one member, and periodically partitions the
    /// second member.
    fn step_cluster(&self) {
        let members = self.masters.borrow().cluster_of(1);
        let [from, to] = [(); 2].map(|()| self.rng.borrow_mut().usize(members.clone()));
        let is_cut =
            (self.steady.get() / (100 * SECOND)).is_multiple_of(3) && (from == 2 || to == 2);
        match self.below(100) {
            0..2 => self.masters.borrow_mut().grow(&mut self.fork()),
            2..4 if self.scenario.wipes && members.len() > 1 => self.wipe(from),
            4..25 => self.serve(from),
            _ if !is_cut => self.replicate(from, to),
            _ => {}
        }
    }

    fn replicate(&self, from: usize, to: usize) {
        let (now, faults) = (self.now(0), (self.faults_off.get(), self.fault(15)));
        self.record_violation(self.masters.borrow_mut().replicate(
            (from, to),
            now,
            faults,
            &mut self.fork(),
        ));
    }

    fn wipe(&self, master: usize) {
        if self.masters.borrow_mut().wipe(master, &mut self.fork()) {
            self.network.borrow_mut()[master].clear();
        }
    }

    /// Starts a new process on each machine, sends one more event, and delivers until the outbox is
    /// empty.
    fn drain(self: &Rc<Self>) -> Result<(), Violation> {
        for machine in self.machines.borrow().clone() {
            let mut process = self.spawn(&machine).unwrap();
            self.enqueue(&machine, &mut process);
            let empty = Backlog { events: 0, bytes: 0, oldest: None };
            let mut round = || {
                (0..ADDRESSES.len())
                    .for_each(|address| self.deliver(&machine, &mut process, address));
                let members = self.masters.borrow().cluster_of(1);
                (0..members.end).for_each(|master| self.serve(master));
                for from in members.clone() {
                    members.clone().for_each(|to| self.replicate(from, to));
                }
                let idle = process.links.iter().flatten().all(|link| link.sent.is_empty());
                let now = self.now(machine.boot);
                idle && addresses().all(|to| process.queue.backlog(now, &to).unwrap() == empty)
            };
            if !(0..100).any(|_| round()) {
                return Err(Violation::Stuck);
            }
        }
        Ok(())
    }

    fn enqueue(&self, machine: &Machine, process: &mut Process) {
        let events: Vec<u64> = (0..=self.below(3)).map(|_| self.next_event(machine)).collect();
        let draft = |event: &u64| {
            let key = machine.retries.borrow().contains(event).then(|| event.to_string());
            let one_master = self.sent.borrow().for_one_master.contains(event);
            CheckedEvent {
                content: EventContent::new("t".into(), &json!(event), key.as_deref()),
                one_master,
            }
        };
        let drafts: Vec<_> = events.iter().map(draft).collect();
        let Ok(outcomes) = process.queue.enqueue(self.now(machine.boot), &drafts) else { return };
        for (event, outcome) in events.into_iter().zip(outcomes) {
            let Ok(queued) = outcome else {
                self.sent.borrow_mut().refused.insert(event);
                continue;
            };
            machine.latest.set(Some(queued));
            let earlier = machine.history.borrow_mut().insert(queued.number, event);
            if let Some(earlier) = earlier.filter(|&earlier| earlier != event) {
                self.record_violation(Err(Violation::Lost(format!(
                    "{event} took the place of {earlier}"
                ))));
            }
        }
    }

    fn next_event(&self, machine: &Machine) -> u64 {
        let mut retries = machine.retries.borrow_mut();
        if !retries.is_empty() && self.one_in(6) {
            return retries[self.below(retries.len())];
        }
        let event = self.events.replace(self.events.get() + 1);
        if self.scenario.one_master && self.one_in(4) {
            self.sent.borrow_mut().for_one_master.insert(event);
        }
        if !self.scenario.tight_outbox && self.one_in(4) {
            retries.push(event);
        }
        event
    }

    /// One iteration of the minion's delivery loop on one link.
    fn deliver(&self, machine: &Machine, process: &mut Process, address: usize) {
        let state = |master: usize| {
            let master = &self.masters.borrow().all[master];
            master.is_serving.then(|| (master.identity.clone(), master.epoch))
        };
        let is_over = |link: &mut Link| state(link.master).as_ref() != Some(&link.peer);
        process.links[address].take_if(|link| is_over(link) || self.fault(25));
        let (name, members) = (ADDRESSES[address], self.masters.borrow().cluster_of(1));
        let master = match &process.links[address] {
            Some(link) => link.master,
            None if address == 2 => self.rng.borrow_mut().usize(members),
            None => address,
        };
        let Some((identity, epoch)) = state(master) else { return };
        // In this scenario the minion fails over only among the cluster's members.
        if self.scenario.failover && self.scenario.cluster && master == 0 {
            return;
        }
        let link = process.links[address].get_or_insert_with(|| {
            let delivery = Delivery::new(&name.parse().unwrap(), &identity);
            let peer = (identity.clone(), epoch);
            Link { delivery, master, peer, sent: VecDeque::new(), pending: None }
        });
        let (queue, now) = (&mut process.queue, self.now(machine.boot));
        // This is all that the daemon does on a link to a master's second name.
        if self.fault(25) {
            let _ = link.delivery.record_alias(queue, now);
            return;
        }
        while let Some(reply) = link.sent.front().and_then(|(_, answer)| answer.get()) {
            let (receipt, _) = link.sent.pop_front().unwrap();
            if reply
                .is_none_or(|reply| link.delivery.handle_reply(queue, now, receipt, reply).is_err())
            {
                link.sent.clear();
                link.delivery.reset();
            }
        }
        if link.sent.len() < 3
            && let Ok(Some((batch, receipt))) = link.delivery.poll_batch(queue, now)
            && self.masters.borrow().all[master].identity == identity
        {
            let answer = ReplySlot::default();
            link.sent.push_back((receipt, answer.clone()));
            self.network.borrow_mut()[master].push(Request { epoch, batch, answer });
        }
        let confirms = |(_, seq): &mut (_, u64)| {
            let masters = self.masters.borrow();
            masters.all[master].identity == identity && masters.confirms(master, *seq)
        };
        if let Some((pending, _)) = link.pending.take_if(confirms) {
            let _ = link.delivery.handle_confirmation(queue, now, pending);
        }
        let seq = self.masters.borrow().all[master].end;
        link.pending =
            link.pending.or(link.delivery.unconfirmed(queue).map(|pending| (pending, seq)));
        let Some(queued) = machine.latest.get() else { return };
        let event = machine.history.borrow()[&queued.number];
        if link.delivery.has_delivered(queue, queued).unwrap_or(false) {
            self.check_delivered(event, None);
        }
        let Ok(status) = queue.delivery_status(queued) else { return };
        if status.delivered || queued.number < queue.delivered() {
            let is_for_all =
                !self.scenario.failover && !self.sent.borrow().for_one_master.contains(&event);
            let is_here = is_for_all && !status.is_pending_for(&name.parse().unwrap());
            self.check_delivered(event, is_here.then_some(master));
        }
    }

    /// Checks an event that was reported as delivered: to any master, or to master `at` or its
    /// cluster.
    fn check_delivered(&self, event: u64, at: Option<usize>) {
        let masters = self.masters.borrow();
        let among = at.map_or(0..masters.all.len(), |master| masters.cluster_of(master));
        let mut stores = masters.all[among].iter().flat_map(|master| &master.logs);
        if !self.scenario.drops_events() && !stores.any(|store| store.events.contains(&event)) {
            self.record_violation(Err(Violation::Lost(format!(
                "{event} was said to be delivered"
            ))));
        }
    }

    /// Lets a master process its incoming requests.
    fn serve(&self, master: usize) {
        let mut arrived = Vec::new();
        self.network.borrow_mut()[master].retain(|request| {
            if self.fault(15) {
                request.answer.set(Some(None));
                return false;
            }
            let delayed = self.fault(5);
            arrived.extend((!delayed).then(|| request.clone()));
            delayed || self.fault(5)
        });
        if arrived.is_empty() {
            return;
        }
        let batches = arrived.iter().map(|it| (it.epoch, it.batch.clone())).collect();
        let (now, dies) = (self.now(0), self.fault(15));
        let outcome =
            self.masters.borrow_mut().all[master].receive(batches, now, dies, &mut self.fork());
        let replies = outcome.unwrap_or_else(|violation| {
            self.record_violation(Err(violation));
            None
        });
        let mut replies = replies.into_iter().flatten();
        for Request { answer, .. } in arrived {
            let reply = replies.next().flatten().filter(|_| !self.fault(8));
            answer.set(answer.get().or(Some(reply)));
        }
    }

    /// Cuts the power to `replaced`, and boots a disk image of `source` at index `which`.
    fn boot(&self, source: &Machine, replaced: &Machine, index: usize) {
        replaced.on.set(false);
        let machine = Machine {
            boot: self.fork().u64(..),
            on: true.into(),
            dir: source.dir.after_power_cut(&mut self.fork()).into(),
            history: source.history.clone(),
            retries: source.retries.clone(),
            ..Machine::default()
        };
        let mut machines = self.machines.borrow_mut();
        machines.push(machine.into());
        if index + 1 < machines.len() {
            machines.swap_remove(index);
        }
    }

    /// Clones the machine if it is the only one. If there are two, destroys it, which leaves the
    /// other as if restored from an image.
    fn clone_or_destroy(&self, machine: &Rc<Machine>) {
        machine.retries.take();
        if self.machines.borrow().len() == 1 {
            return self.boot(machine, &Machine::default(), 1);
        }
        machine.on.set(false);
        self.machines.borrow_mut().retain(|other| !Rc::ptr_eq(other, machine));
    }

    /// Across a reboot a clock jump counts as elapsed time and expires idempotency keys. So no key
    /// is resent after a jump, and no process may be paused in the middle of resending one.
    fn jump_clock(&self) {
        self.wall.set(self.fork().u64(..99 * YEAR));
        self.machines.borrow().iter().for_each(|machine| drop(machine.retries.take()));
    }

    fn in_process(
        self: &Rc<Self>,
        machine: &Rc<Machine>,
        slot: usize,
        work: impl FnOnce(&mut Process),
    ) {
        if let Some(mut process) = machine.slots[slot].take().or_else(|| self.spawn(machine)) {
            work(&mut process);
            machine.slots[slot].replace((!process.io.is_dead()).then_some(process));
        }
    }

    fn spawn(self: &Rc<Self>, machine: &Rc<Machine>) -> Option<Process> {
        let (world, host) = (Rc::downgrade(self), Rc::downgrade(machine));
        let next_outcome =
            move || world.upgrade().unwrap().syscall_outcome(&host.upgrade().unwrap());
        let io = SimIo::new(machine.dir.clone(), self.fork(), next_outcome);
        let (bytes, age) = match self.scenario.tight_outbox {
            true => (8 << 10, Duration::from_secs(150)),
            false => (u64::MAX, Duration::MAX),
        };
        let bounds = Bounds { bytes, age, segment_bytes: 2 << 10 };
        let recipients = match self.scenario.failover {
            true => Recipients::AnyOne,
            false => Recipients::All(addresses().collect()),
        };
        let queue = Queue::open(io.clone(), bounds, recipients, self.now(machine.boot)).ok()?;
        Some(Process { io, queue, links: Default::default() })
    }

    fn syscall_outcome(self: &Rc<Self>, machine: &Machine) -> SyscallOutcome {
        if self.fault(100) && !self.paused.replace(true) {
            let steps = if self.one_in(10) { 150 } else { 5 };
            (0..steps).for_each(|_| self.step());
            self.paused.set(false);
        }
        if !machine.on.get() || self.fault(150) {
            return SyscallOutcome::Dies;
        }
        if self.fault(150) { SyscallOutcome::DiskFull } else { SyscallOutcome::Succeeds }
    }

    fn now(&self, run: u64) -> ClockReading {
        ClockReading { run, steady: self.steady.get(), wall: self.wall.get() }
    }

    fn record_violation(&self, outcome: Result<(), Violation>) {
        self.violation.replace(self.violation.take().or(outcome.err()));
    }

    fn fault(&self, odds: usize) -> bool {
        !self.faults_off.get() && self.one_in(odds)
    }

    fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    fn below(&self, end: usize) -> usize {
        self.rng.borrow_mut().usize(..end)
    }

    fn fork(&self) -> Rng {
        self.rng.borrow_mut().fork()
    }
}

fn addresses() -> impl Iterator<Item = Address> {
    ADDRESSES.iter().map(|name| name.parse().unwrap())
}
