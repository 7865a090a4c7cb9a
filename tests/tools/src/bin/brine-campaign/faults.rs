//! Injects overlapping faults, and heals each after a random time.

use std::time::{Duration, Instant};

use brine_harness::{Daemon, Relay};
use fastrand::Rng;

use crate::history::{History, Observation};
use crate::testbed::{Disk, Testbed};

const MAX_CONCURRENT: usize = 4;

/// The maximum time between two faults, in milliseconds.
const MAX_GAP_MS: u64 = 1000;

/// Fault durations in milliseconds. One fault in twenty is long enough for every connection to time
/// out.
const SHORT: std::ops::Range<u64> = 50..2500;
const LONG: std::ops::Range<u64> = 9000..12_000;

#[derive(Debug, Clone, Copy)]
enum Kind {
    Kill,
    Stop,
    Pause,
    FillDisk,
    Cut,
    /// The connection stays open but forwards nothing.
    Stall,
    Delay,
}

#[derive(Clone, Copy, PartialEq)]
enum Victim {
    /// An index into [`Testbed::daemons`].
    Daemon(usize),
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

/// Injects faults for `length`, and heals them all before returning. In a soak only the links and
/// some of the minions are affected.
pub(crate) fn inject(
    testbed: &mut Testbed,
    history: &History,
    mut rng: Rng,
    length: Duration,
    is_soak: bool,
) {
    let (end, mut active) = (Instant::now() + length, Vec::<Fault>::new());
    let mut next = Instant::now();
    while Instant::now() < end || !active.is_empty() {
        let now = Instant::now();
        active
            .extract_if(.., |fault| fault.until <= now || end <= now)
            .for_each(|it| it.heal(testbed));
        testbed.restart_dead(history);
        if next <= now && now < end && active.len() < MAX_CONCURRENT {
            let fault = Fault::choose(testbed, &mut rng, is_soak);
            if active.iter().all(|other| other.victim != fault.victim) {
                history.record(Observation::Fault {
                    kind: format!("{:?}", fault.kind),
                    of: fault.inject(testbed),
                });
                active.push(fault);
                next = now + Duration::from_millis(rng.u64(..MAX_GAP_MS));
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Fault {
    fn choose(testbed: &Testbed, rng: &mut Rng, is_soak: bool) -> Self {
        let minions = 3..3 + testbed.minions.len();
        let victim = match rng.u8(if is_soak { 4 } else { 0 }..10) {
            0..4 => Victim::Daemon(rng.usize(..3)),
            // A soak measures the first minion, so leave it running.
            4..6 => Victim::Daemon(rng.usize(minions.start + usize::from(is_soak)..minions.end)),
            6 => Victim::Peers(rng.usize(..3)),
            7 => Victim::PeerLink(rng.usize(..testbed.mesh.links().len())),
            _ => Victim::MinionLink(rng.usize(..testbed.links.len())),
        };
        let kinds: &[Kind] = match victim {
            Victim::Daemon(_) => &[Kind::Kill, Kind::Kill, Kind::Stop, Kind::Pause, Kind::FillDisk],
            _ => &[Kind::Cut, Kind::Stall, Kind::Delay],
        };
        let span = if rng.u8(..20) == 0 { LONG } else { SHORT };
        let until = Instant::now() + Duration::from_millis(rng.u64(span));
        Self { kind: kinds[rng.usize(..kinds.len())], victim, until }
    }

    /// Returns the victim's name.
    fn inject(&self, testbed: &mut Testbed) -> String {
        let relays = self.relays(testbed);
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
        let Some(daemon) = self.daemon(testbed) else { return links };
        match self.kind {
            Kind::Kill => daemon.kill(),
            Kind::Stop => drop(daemon.stop()),
            Kind::Pause => daemon.pause(),
            _ => Disk::of(daemon).fill(),
        }
        daemon.id().into()
    }

    fn heal(&self, testbed: &mut Testbed) {
        self.relays(testbed).iter().for_each(|(_, relay)| relay.heal());
        let Some(daemon) = self.daemon(testbed) else { return };
        match self.kind {
            Kind::Kill | Kind::Stop => daemon.start(),
            Kind::Pause => daemon.resume(),
            _ => Disk::of(daemon).free_space(),
        }
    }

    fn daemon<'a>(&self, testbed: &'a mut Testbed) -> Option<&'a mut Daemon> {
        let Victim::Daemon(index) = self.victim else { return None };
        testbed.daemons().nth(index)
    }

    fn relays<'a>(&self, testbed: &'a Testbed) -> Vec<(String, &'a Relay)> {
        let is_hit = |index, ends: [&str; 2]| match self.victim {
            Victim::Peers(master) => ends.contains(&testbed.masters[master].id()),
            victim => victim == Victim::PeerLink(index),
        };
        let peers = testbed.mesh.links().iter().enumerate();
        let peers = peers.filter(|(index, (from, to, _))| is_hit(*index, [from, to]));
        let minions =
            testbed.links.iter().enumerate().filter(|it| self.victim == Victim::MinionLink(it.0));
        let peers = peers.map(|(_, (from, to, relay))| (format!("{from} to {to}"), relay));
        peers.chain(minions.map(|(_, (name, relay))| (name.clone(), relay))).collect()
    }
}
