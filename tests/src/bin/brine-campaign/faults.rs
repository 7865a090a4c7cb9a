//! Makes faults that overlap, and mends each after a while.

use std::time::{Duration, Instant};

use brine_tests::harness::{Relay, Service};
use fastrand::Rng;

use crate::history::{Fact, History};
use crate::stage::{Disk, Stage};

const AT_ONCE: usize = 4;

/// The most milliseconds from one fault to the next.
const GAP: u64 = 1000;

/// One fault in twenty lasts long enough for every side to give the other up.
const SHORT: std::ops::Range<u64> = 50..2500;
const LONG: std::ops::Range<u64> = 9000..12_000;

#[derive(Debug, Clone, Copy)]
enum Kind {
    Kill,
    Stop,
    Pause,
    FillDisk,
    Cut,
    /// The link stays open and passes nothing.
    Stall,
    Delay,
}

#[derive(Clone, Copy, PartialEq)]
enum Victim {
    /// Its place in [`Stage::services`].
    Service(usize),
    /// All links between this master and the others.
    Peers(usize),
    PeerLink(usize),
    MinionLink(usize),
}

struct Fault {
    kind: Kind,
    victim: Victim,
    until: Instant,
}

/// All are mended when it returns. In a soak they touch only the links and some of the minions.
pub(crate) fn make(
    stage: &mut Stage,
    history: &History,
    mut random: Rng,
    length: Duration,
    is_soak: bool,
) {
    let (end, mut open) = (Instant::now() + length, Vec::<Fault>::new());
    let mut next = Instant::now();
    while Instant::now() < end || !open.is_empty() {
        let now = Instant::now();
        open.extract_if(.., |fault| fault.until <= now || end <= now).for_each(|it| it.mend(stage));
        stage.revive(history);
        if next <= now && now < end && open.len() < AT_ONCE {
            let fault = Fault::choose(stage, &mut random, is_soak);
            if open.iter().all(|other| other.victim != fault.victim) {
                history
                    .note(Fact::Fault { kind: format!("{:?}", fault.kind), of: fault.make(stage) });
                open.push(fault);
                next = now + Duration::from_millis(random.u64(..GAP));
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Fault {
    fn choose(stage: &Stage, random: &mut Rng, is_soak: bool) -> Self {
        let minions = 3..3 + stage.minions.len();
        let victim = match random.u8(if is_soak { 4 } else { 0 }..10) {
            0..4 => Victim::Service(random.usize(..3)),
            // The first is watched in a soak.
            4..6 => {
                Victim::Service(random.usize(minions.start + usize::from(is_soak)..minions.end))
            }
            6 => Victim::Peers(random.usize(..3)),
            7 => Victim::PeerLink(random.usize(..stage.mesh.links().len())),
            _ => Victim::MinionLink(random.usize(..stage.links.len())),
        };
        let kinds: &[Kind] = match victim {
            Victim::Service(_) => {
                &[Kind::Kill, Kind::Kill, Kind::Stop, Kind::Pause, Kind::FillDisk]
            }
            _ => &[Kind::Cut, Kind::Stall, Kind::Delay],
        };
        let span = if random.u8(..20) == 0 { LONG } else { SHORT };
        let until = Instant::now() + Duration::from_millis(random.u64(span));
        Self { kind: kinds[random.usize(..kinds.len())], victim, until }
    }

    /// Returns the name of its victim.
    fn make(&self, stage: &mut Stage) -> String {
        let relays = self.relays(stage);
        for (_, relay) in &relays {
            match self.kind {
                Kind::Cut => relay.cut(),
                Kind::Stall => {
                    relay.hold_up_after(0);
                    relay.hold_down_after(0);
                }
                _ => relay.tamper(|_| std::thread::sleep(Duration::from_millis(150))),
            }
        }
        let links = Vec::from_iter(relays.into_iter().map(|(name, _)| name)).join(", ");
        let Some(service) = self.service(stage) else { return links };
        match self.kind {
            Kind::Kill => service.kill(),
            Kind::Stop => drop(service.stop()),
            Kind::Pause => service.pause(),
            _ => Disk::of(service).fill(),
        }
        service.id().into()
    }

    fn mend(&self, stage: &mut Stage) {
        self.relays(stage).iter().for_each(|(_, relay)| relay.mend());
        let Some(service) = self.service(stage) else { return };
        match self.kind {
            Kind::Kill | Kind::Stop => service.start(),
            Kind::Pause => service.resume(),
            _ => Disk::of(service).make_room(),
        }
    }

    fn service<'a>(&self, stage: &'a mut Stage) -> Option<&'a mut Service> {
        let Victim::Service(place) = self.victim else { return None };
        stage.services().nth(place)
    }

    fn relays<'a>(&self, stage: &'a Stage) -> Vec<(String, &'a Relay)> {
        let is_hit = |place, ends: [&str; 2]| match self.victim {
            Victim::Peers(master) => ends.contains(&stage.masters[master].id()),
            victim => victim == Victim::PeerLink(place),
        };
        let peers = stage.mesh.links().iter().enumerate();
        let peers = peers.filter(|(place, (from, to, _))| is_hit(*place, [from, to]));
        let minions =
            stage.links.iter().enumerate().filter(|it| self.victim == Victim::MinionLink(it.0));
        let peers = peers.map(|(_, (from, to, relay))| (format!("{from} to {to}"), relay));
        peers.chain(minions.map(|(_, (name, relay))| (name.clone(), relay))).collect()
    }
}
