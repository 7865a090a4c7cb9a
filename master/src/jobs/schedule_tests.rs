use std::collections::HashSet;
use std::time::{Duration, Instant};

use brine_wire::{Epoch, InstanceId, MinionId, ResourceType, Scope};

use super::report::{NoReturn, PartStatus};
use super::schedule::{Phase, Presence, Schedule, ScheduleOptions};

const SECOND: Duration = Duration::from_secs(1);

/// A job on minions `0`, `1`, ... with one part each, on a virtual clock.
struct Job {
    schedule: Schedule,
    now: Instant,
    disconnected: HashSet<u32>,
}

fn id(minion: u32) -> MinionId {
    minion.to_string().parse().unwrap()
}

impl Job {
    fn start(
        minions: u32,
        disconnected: &[u32],
        set: impl FnOnce(&mut ScheduleOptions, Instant),
    ) -> Self {
        let now = Instant::now();
        let mut options = ScheduleOptions {
            timeout: 5 * SECOND,
            queued_until: None,
            batch: None,
            batch_wait: Duration::ZERO,
            failhard: false,
            is_deduplicated: false,
        };
        set(&mut options, now);
        let mut schedule = Schedule::new(options);
        for minion in 0..minions {
            let scope = Scope { minion: id(minion), rtype: ResourceType::minion() };
            schedule.add(&scope, Epoch(1), 1, (Phase::Waiting, Default::default()), now);
        }
        let mut job = Self { schedule, now, disconnected: disconnected.iter().copied().collect() };
        job.advance(0);
        job
    }

    fn advance(&mut self, seconds: u32) {
        self.now += seconds * SECOND;
        let is_disconnected =
            |minion: &MinionId| self.disconnected.contains(&minion.as_str().parse().unwrap());
        self.schedule.handle_tick(self.now, |minion, _| {
            if is_disconnected(minion) { Presence::Disconnected } else { Presence::Connected }
        });
        self.schedule.offer(self.now);
    }

    /// Claims as the minion's `run`th process, and returns whether it got its part.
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

    fn send_return(&mut self, minion: u32, failed: bool) -> bool {
        let awaited = self.schedule.expects(&id(minion), Epoch(1), minion, Some(0));
        if awaited {
            self.schedule.handle_return(minion, 0, failed, self.now);
            self.schedule.offer(self.now);
        }
        awaited
    }

    fn take_no_returns(&mut self) -> Vec<(u32, &'static str)> {
        let name = |part_status| match part_status {
            PartStatus::Missing(NoReturn::Queued) => "held",
            PartStatus::Missing(reason) => reason.state(),
            _ => "other",
        };
        self.schedule
            .take_effects()
            .statuses
            .into_iter()
            .map(|(part, part_status)| (part, name(part_status)))
            .collect()
    }
}

#[test]
fn disconnected_minions_fail_at_once_silent_ones_expire_and_running_ones_are_waited_for() {
    let mut job = Job::start(3, &[0], |_, _| {});
    assert_eq!(job.take_no_returns(), [(0, "not connected")]);
    assert!(job.claims(2, 1, false));
    job.advance(3600);
    assert_eq!(job.take_no_returns(), [(1, "expired")]);
    assert!(!job.claims(0, 1, false) && !job.claims(1, 1, false) && !job.schedule.is_finished());
    assert!(!job.schedule.expects(&id(1), Epoch(1), 2, Some(0)), "one minion answered for another");
    assert!(job.send_return(2, false) && !job.send_return(2, false) && job.schedule.is_finished());
}

#[test]
fn a_job_on_thousands_starts_at_its_first_tick_and_still_times_out_silent_minions() {
    let mut job = Job::start(10_000, &[], |_, _| {});
    assert_eq!(job.schedule.take_effects().notify.len(), 10_000);
    (0..10).for_each(|_| job.advance(1));
    assert_eq!(job.take_no_returns(), Vec::from_iter((0..10_000).map(|part| (part, "expired"))));
}

#[test]
fn a_part_is_redispatched_only_to_the_process_that_never_received_it() {
    let mut job = Job::start(1, &[], |_, _| {});
    assert!(job.claims(0, 1, false));
    assert!(!job.claims(0, 1, true));
    assert!(job.claims(0, 1, false));
    assert!(!job.claims(0, 2, true), "a restarted minion may still have the return queued");
    assert_eq!(job.take_no_returns(), []);
    assert!(!job.claims(0, 2, false));
    assert_eq!(job.take_no_returns(), [(0, "lost")]);
}

#[test]
fn a_disconnect_is_tolerated_until_the_timeout_and_a_late_return_still_counts() {
    let mut job = Job::start(1, &[], |_, _| {});
    assert!(job.claims(0, 1, false));
    job.disconnected.insert(0);
    job.advance(60);
    job.advance(4);
    assert_eq!(job.take_no_returns(), []);
    job.advance(1);
    assert_eq!(job.take_no_returns(), [(0, "lost")]);
    assert!(!job.claims(0, 1, false) && job.send_return(0, false));
}

#[test]
fn a_queued_job_runs_only_on_minions_that_reconnect_in_time() {
    let mut job =
        Job::start(2, &[0, 1], |options, now| options.queued_until = Some(now + 60 * SECOND));
    job.advance(59);
    assert_eq!(job.take_no_returns(), [(0, "held"), (1, "held")]);
    assert!(job.claims(0, 1, false));
    job.now += SECOND;
    assert!(!job.claims(1, 1, false));
    assert_eq!(job.take_no_returns(), [(1, "expired")]);
}

#[test]
fn a_batch_waits_between_targets_and_failhard_reports_unstarted_ones() {
    let mut job = Job::start(4, &[], |options, _| {
        (options.batch, options.batch_wait, options.failhard) = (Some(2), 3 * SECOND, true)
    });
    assert_eq!([0, 1, 2].map(|minion| job.claims(minion, 1, false)), [true, true, false]);
    job.send_return(0, false);
    job.advance(2);
    assert!(!job.claims(2, 1, false));
    job.advance(1);
    assert!(job.claims(2, 1, false));
    job.send_return(1, true);
    assert_eq!(job.take_no_returns(), [(3, "expired")]);
    assert!(job.send_return(2, false) && job.schedule.is_finished());
}

#[test]
fn whatever_happens_a_batch_keeps_its_size_runs_nothing_twice_and_accounts_for_all() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let queue = random.bool().then_some(40 * SECOND);
        let mut job = Job::start(12, &[], |options, now| {
            (options.batch, options.queued_until) = (Some(3), queue.map(|queue| now + queue))
        });
        let (mut runs, mut running, mut ran, mut settled) =
            ([1; 12], HashSet::new(), HashSet::new(), HashSet::new());
        while !job.schedule.is_finished() {
            let minion = random.u32(..12);
            match random.u8(..20) {
                0 => job.advance(1),
                1 if !job.disconnected.remove(&minion) => drop(job.disconnected.insert(minion)),
                2 => {
                    (runs[minion as usize], _) =
                        (runs[minion as usize] + 1, running.remove(&minion))
                }
                _ if job.disconnected.contains(&minion) => {}
                3..8 if running.remove(&minion) => {
                    settled.extend(job.send_return(minion, false).then_some(minion))
                }
                // Drop one reply in ten.
                _ if job.claims(minion, runs[minion as usize], running.contains(&minion))
                    && random.u8(..10) > 0 =>
                {
                    assert!(ran.insert(minion), "seed {seed}: {minion} ran twice");
                    running.insert(minion);
                }
                _ => {}
            }
            settled.extend(
                job.take_no_returns()
                    .into_iter()
                    .filter(|(_, state)| *state != "held")
                    .map(|(part, _)| part),
            );
            assert!(running.difference(&settled).count() <= 3, "seed {seed}");
        }
        assert_eq!(settled.len(), 12, "seed {seed}");
    }
}
