use std::collections::HashSet;
use std::time::{Duration, Instant};

use brine_wire::{Epoch, InstanceId, MinionId, ResourceType, Scope};

use super::report::{Miss, Rest};
use super::schedule::{Phase, Presence, Schedule, Terms};

const SECOND: Duration = Duration::from_secs(1);

/// A job on minions `0`, `1`... with one part each, under a virtual clock.
struct Job {
    schedule: Schedule,
    now: Instant,
    away: HashSet<u32>,
}

fn id(minion: u32) -> MinionId {
    minion.to_string().parse().unwrap()
}

impl Job {
    fn start(minions: u32, away: &[u32], set: impl FnOnce(&mut Terms, Instant)) -> Self {
        let now = Instant::now();
        let mut terms = Terms {
            patience: 5 * SECOND,
            hold_until: None,
            batch: None,
            batch_wait: Duration::ZERO,
            failhard: false,
            is_keyed: false,
        };
        set(&mut terms, now);
        let mut schedule = Schedule::new(terms);
        for minion in 0..minions {
            let scope = Scope { minion: id(minion), rtype: ResourceType::minion() };
            schedule.add(&scope, Epoch(1), 1, (Phase::Waiting, Default::default()), now);
        }
        let mut job = Self { schedule, now, away: away.iter().copied().collect() };
        job.pass(0);
        job
    }

    fn pass(&mut self, seconds: u32) {
        self.now += seconds * SECOND;
        let is_away = |minion: &MinionId| self.away.contains(&minion.as_str().parse().unwrap());
        self.schedule.handle_tick(self.now, |minion, _| {
            if is_away(minion) { Presence::Away } else { Presence::Connected }
        });
        self.schedule.offer(self.now);
    }

    /// Whether the minion, in its `run`th process, is given its part.
    fn claims(&mut self, minion: u32, run: u8, holding: bool) -> bool {
        let holding = HashSet::from_iter(holding.then_some(minion));
        !self
            .schedule
            .handle_claim(
                (&id(minion), Epoch(1), InstanceId([run; 16])),
                &holding,
                |_| true,
                self.now,
            )
            .is_empty()
    }

    fn answer(&mut self, minion: u32, failed: bool) -> bool {
        let awaited = self.schedule.awaits(&id(minion), Epoch(1), minion, Some(0));
        if awaited {
            self.schedule.handle_answer(minion, 0, failed, self.now);
            self.schedule.offer(self.now);
        }
        awaited
    }

    fn misses(&mut self) -> Vec<(u32, &'static str)> {
        let name = |rest| match rest {
            Rest::Missing(Miss::Held) => "held",
            Rest::Missing(miss) => miss.state(),
            _ => "other",
        };
        self.schedule
            .take_effects()
            .rests
            .into_iter()
            .map(|(part, rest)| (part, name(rest)))
            .collect()
    }
}

#[test]
fn the_absent_are_named_at_once_the_silent_expire_and_the_busy_are_waited_for() {
    let mut job = Job::start(3, &[0], |_, _| {});
    assert_eq!(job.misses(), [(0, "not connected")]);
    assert!(job.claims(2, 1, false));
    job.pass(3600);
    assert_eq!(job.misses(), [(1, "expired")]);
    assert!(!job.claims(0, 1, false) && !job.claims(1, 1, false) && !job.schedule.is_finished());
    assert!(!job.schedule.awaits(&id(1), Epoch(1), 2, Some(0)), "one minion answered for another");
    assert!(job.answer(2, false) && !job.answer(2, false) && job.schedule.is_finished());
}

#[test]
fn a_job_on_thousands_starts_at_its_first_tick_and_still_gives_up_on_the_silent() {
    let mut job = Job::start(10_000, &[], |_, _| {});
    assert_eq!(job.schedule.take_effects().nudge.len(), 10_000);
    (0..10).for_each(|_| job.pass(1));
    assert_eq!(job.misses(), Vec::from_iter((0..10_000).map(|part| (part, "expired"))));
}

#[test]
fn a_part_is_given_again_only_to_the_process_that_never_got_it() {
    let mut job = Job::start(1, &[], |_, _| {});
    assert!(job.claims(0, 1, false));
    assert!(!job.claims(0, 1, true));
    assert!(job.claims(0, 1, false));
    assert!(!job.claims(0, 2, true), "a restarted minion may still have the return queued");
    assert_eq!(job.misses(), []);
    assert!(!job.claims(0, 2, false));
    assert_eq!(job.misses(), [(0, "lost")]);
}

#[test]
fn a_broken_link_is_borne_for_a_while_and_a_late_answer_still_counts() {
    let mut job = Job::start(1, &[], |_, _| {});
    assert!(job.claims(0, 1, false));
    job.away.insert(0);
    job.pass(60);
    job.pass(4);
    assert_eq!(job.misses(), []);
    job.pass(1);
    assert_eq!(job.misses(), [(0, "lost")]);
    assert!(!job.claims(0, 1, false) && job.answer(0, false));
}

#[test]
fn a_held_job_runs_for_one_who_returns_in_time_and_never_after() {
    let mut job = Job::start(2, &[0, 1], |terms, now| terms.hold_until = Some(now + 60 * SECOND));
    job.pass(59);
    assert_eq!(job.misses(), [(0, "held"), (1, "held")]);
    assert!(job.claims(0, 1, false));
    job.now += SECOND;
    assert!(!job.claims(1, 1, false));
    assert_eq!(job.misses(), [(1, "expired")]);
}

#[test]
fn a_batch_waits_between_targets_and_failhard_reports_those_not_started() {
    let mut job = Job::start(4, &[], |terms, _| {
        (terms.batch, terms.batch_wait, terms.failhard) = (Some(2), 3 * SECOND, true)
    });
    assert_eq!([0, 1, 2].map(|minion| job.claims(minion, 1, false)), [true, true, false]);
    job.answer(0, false);
    job.pass(2);
    assert!(!job.claims(2, 1, false));
    job.pass(1);
    assert!(job.claims(2, 1, false));
    job.answer(1, true);
    assert_eq!(job.misses(), [(3, "expired")]);
    assert!(job.answer(2, false) && job.schedule.is_finished());
}

#[test]
fn whatever_happens_a_batch_keeps_its_size_runs_nothing_twice_and_accounts_for_all() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let hold = random.bool().then_some(40 * SECOND);
        let mut job = Job::start(12, &[], |terms, now| {
            (terms.batch, terms.hold_until) = (Some(3), hold.map(|hold| now + hold))
        });
        let (mut runs, mut running, mut ran, mut settled) =
            ([1; 12], HashSet::new(), HashSet::new(), HashSet::new());
        while !job.schedule.is_finished() {
            let minion = random.u32(..12);
            match random.u8(..20) {
                0 => job.pass(1),
                1 if !job.away.remove(&minion) => drop(job.away.insert(minion)),
                2 => {
                    (runs[minion as usize], _) =
                        (runs[minion as usize] + 1, running.remove(&minion))
                }
                _ if job.away.contains(&minion) => {}
                3..8 if running.remove(&minion) => {
                    settled.extend(job.answer(minion, false).then_some(minion))
                }
                // One reply in ten is lost on the way.
                _ if job.claims(minion, runs[minion as usize], running.contains(&minion))
                    && random.u8(..10) > 0 =>
                {
                    assert!(ran.insert(minion), "seed {seed}: {minion} ran twice");
                    running.insert(minion);
                }
                _ => {}
            }
            settled.extend(
                job.misses()
                    .into_iter()
                    .filter(|(_, state)| *state != "held")
                    .map(|(part, _)| part),
            );
            assert!(running.difference(&settled).count() <= 3, "seed {seed}");
        }
        assert_eq!(settled.len(), 12, "seed {seed}");
    }
}
