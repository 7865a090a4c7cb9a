//! Tests the timetable against clock changes, suspends and daylight saving.

use std::sync::Arc;
use std::time::Duration;

use brine_wire::value::{Value, json};
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, ZonedDateTime};

use super::MAX_SLEEP;
use super::job::ScheduledJob;
use super::timetable::{Now, Timetable};
use crate::automation::entries::ConfigEntry;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

/// In 2030 this zone skips from 02:00 to 03:00 on 31 March, and repeats that hour on 27 October.
const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

/// A daemon with one scheduled job, on simulated clocks.
struct Simulation {
    task: Arc<ScheduledJob>,
    timetable: Timetable,
    now: Now,
    max_sleep: Duration,
    runs: Vec<(ZonedDateTime, i64)>,
}

impl Simulation {
    fn new(mut job: Value, start: &str, seed: u64) -> Self {
        job["function"] = "test.ping".into();
        let task = Arc::new(
            ScheduledJob::parse(
                "job",
                &job,
                &crate::exec::Catalog::at_startup(
                    &crate::exec::registry::declared_functions(),
                    None,
                ),
            )
            .unwrap(),
        );
        let wall =
            start.parse::<DateTime>().unwrap().to_zoned_datetime(TimeZone::posix(BERLIN).unwrap());
        let now = Now { wall: wall.unwrap(), monotonic: Duration::ZERO };
        let mut timetable = Timetable::new(Default::default(), fastrand::Rng::with_seed(seed));
        timetable.set_jobs(vec![task.clone()], &now);
        Self { task, timetable, now, max_sleep: MAX_SLEEP * 60, runs: Vec::new() }
    }

    fn run_for(&mut self, seconds: i64) {
        let end = self.now.monotonic + Duration::from_secs(seconds as u64);
        loop {
            for _ in self.timetable.poll(&self.now) {
                self.runs.push((self.now.wall.clone(), self.now.monotonic.as_secs() as i64));
            }
            if self.now.monotonic == end {
                return;
            }
            let wait = self.timetable.wait_for_timer(&self.now).unwrap();
            assert!(!wait.is_zero(), "it would spin at {}", self.now.wall);
            self.suspend(wait.min(self.max_sleep).min(end - self.now.monotonic));
        }
    }

    fn suspend(&mut self, length: Duration) {
        self.now = Now { wall: &self.now.wall + length, monotonic: self.now.monotonic + length };
    }

    fn set_clock(&mut self, seconds: i64) {
        self.now.wall = &self.now.wall + SignedDuration::from_secs(seconds);
    }

    fn restart(&mut self) {
        self.timetable =
            Timetable::new(self.timetable.last_runs().clone(), fastrand::Rng::with_seed(0));
        self.timetable.set_jobs(vec![self.task.clone()], &self.now);
    }

    fn run_times(&self) -> String {
        Vec::from_iter(self.runs.iter().map(|(wall, _)| wall.strftime("%d %H:%M").to_string()))
            .join(", ")
    }

    /// The seconds between runs, by the monotonic clock.
    fn gaps(&self) -> Vec<i64> {
        self.runs.windows(2).map(|pair| pair[1].1 - pair[0].1).collect()
    }
}

fn runs(job: Value, start: &str, seconds: i64) -> String {
    let mut sim = Simulation::new(job, start, 0);
    sim.run_for(seconds);
    sim.run_times()
}

#[test]
fn the_times_of_a_skipped_hour_make_one_run() {
    let runs = |job, seconds| runs(job, "2030-03-31T01:20", seconds);
    assert_eq!(runs(json!({"cron": "30 2 * * *"}), 2 * DAY - HOUR), "31 03:00, 01 02:30");
    assert_eq!(runs(json!({"cron": "*/15 2 * * *"}), 5 * HOUR), "31 03:00");
    assert_eq!(runs(json!({"cron": "*/30 * * * *"}), 80 * 60), "31 01:30, 31 03:00, 31 03:30");
    assert_eq!(runs(json!({"once": "2030-03-31T02:10:00"}), DAY), "31 03:00");
}

#[test]
fn a_repeated_hour_runs_no_time_of_day_twice_and_stops_no_hourly_job() {
    let runs = |job, seconds| runs(job, "2030-10-27T01:50", seconds);
    assert_eq!(runs(json!({"cron": "30 2 * * *"}), 2 * DAY), "27 02:30, 28 02:30");
    assert_eq!(runs(json!({"cron": "*/30 2 * * *"}), 5 * HOUR), "27 02:00, 27 02:30");
    assert_eq!(runs(json!({"when": "2:30am"}), 5 * HOUR), "27 02:30");

    let mut sim = Simulation::new(json!({"cron": "*/20 * * * *"}), "2030-10-27T00:50", 0);
    sim.run_for(5 * HOUR);
    assert_eq!(sim.gaps(), [1200; 14]);

    let mut sim = Simulation::new(json!({"cron": "30 2 * * *"}), "2030-10-27T02:00", 0);
    sim.run_for(70 * 60);
    sim.restart();
    sim.run_for(5 * HOUR);
    assert_eq!(sim.run_times(), "27 02:30");
}

#[test]
fn when_takes_times_weekdays_and_dates() {
    let when = json!([
        "Tuesday 5:00pm",
        "wed 9 AM",
        "2030-06-04 08:15",
        "2030-06-05T23:00:00",
        "2020-01-01"
    ]);
    let expected = "04 08:15, 04 17:00, 05 09:00, 05 23:00, 11 17:00";
    assert_eq!(runs(json!({"when": when}), "2030-06-03T00:00", 9 * DAY), expected);
    assert_eq!(runs(json!({"when": "17:30"}), "2030-06-03T18:00", 2 * DAY), "04 17:30, 05 17:30");
}

#[test]
fn an_interval_ignores_the_wall_clock_and_makes_one_run_after_a_suspend() {
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let job = json!({"minutes": 9, "seconds": 60, "splay": {"start": 5, "end": 20}});
        let mut sim = Simulation::new(job, "2030-10-27T00:00", seed);
        for _ in 0..20 {
            sim.run_for(random.i64(0..HOUR));
            sim.set_clock(random.i64(-9 * DAY..9 * DAY));
        }
        let gaps = sim.gaps();
        assert!(gaps.iter().all(|gap| (605..=620).contains(gap)), "seed {seed}: {gaps:?}");
        assert!(sim.runs[0].1 == 0 && gaps.iter().any(|gap| *gap != gaps[0]), "seed {seed}");

        sim.runs.clear();
        sim.suspend(Duration::from_secs(random.u64(700..900_000)));
        sim.run_for(600);
        assert_eq!(sim.runs.len(), 1, "seed {seed}");
    }
}

#[test]
fn no_time_runs_twice_or_is_missed_when_the_clock_steps_and_the_daemon_restarts() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let start = ["2030-03-30T12:05", "2030-10-26T12:05"][seed as usize % 2];
        let mut sim = Simulation::new(json!({"cron": "0 * * * *"}), start, seed);
        let (first, mut furthest) = (sim.now.wall.timestamp(), sim.now.wall.timestamp());
        for _ in 0..60 {
            sim.run_for(random.i64(0..HOUR));
            furthest = furthest.max(sim.now.wall.timestamp());
            let room = HOUR - furthest.duration_since(sim.now.wall.timestamp()).as_secs();
            match random.u8(..3) {
                0 => sim.set_clock(random.i64(0..HOUR)),
                _ if sim.runs.is_empty() => {}
                1 => sim.set_clock(-random.i64(0..=room)),
                _ => {
                    sim.set_clock(-random.i64(0..=room));
                    sim.restart();
                }
            }
        }
        sim.run_for(2 * HOUR);
        let hour = |wall: &ZonedDateTime| wall.timestamp().as_second() / HOUR;
        let hours = Vec::from_iter(sim.runs.iter().map(|(wall, _)| hour(wall)));
        assert_eq!(
            hours,
            Vec::from_iter(first.as_second() / HOUR + 1..=hour(&sim.now.wall)),
            "seed {seed}"
        );
    }
}

#[test]
fn a_jump_forward_or_a_suspend_makes_one_run_for_all_that_it_passes() {
    let jumps: [fn(&mut Simulation); 2] =
        [|it| it.set_clock(5 * DAY), |it| it.suspend(Duration::from_secs(5 * DAY as u64))];
    for jump in jumps {
        let mut sim = Simulation::new(json!({"cron": "0 4 * * *"}), "2030-06-01T12:00", 0);
        jump(&mut sim);
        sim.run_for(DAY);
        assert_eq!(sim.run_times(), "06 12:00, 07 04:00");
    }
}

#[test]
fn a_clock_that_is_set_far_back_holds_a_job_up_for_little_more_than_an_hour() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sim = Simulation::new(json!({"cron": "*/5 * * * *"}), "2030-06-01T12:00", seed);
        sim.run_for(random.i64(600..HOUR));
        let most = [2 * HOUR, DAY, 9000 * DAY][seed as usize % 3];
        sim.set_clock(-random.i64(0..most));
        if random.bool() {
            sim.restart();
        }
        sim.run_for(2 * HOUR);
        let (gaps, last) = (sim.gaps(), sim.runs.last().unwrap().1);
        assert!(gaps.iter().all(|gap| *gap <= 80 * 60) && last > 2 * HOUR, "seed {seed}: {gaps:?}");
    }
}

#[test]
fn a_daily_or_single_run_is_not_repeated_for_a_clock_that_is_set_back_by_hours() {
    for (job, expected) in [
        (json!({"cron": "0 4 * * *"}), "01 04:00, 02 04:00"),
        (json!({"once": "1.6.2030 4:00", "once_fmt": "%d.%m.%Y %H:%M"}), "01 04:00"),
    ] {
        let mut sim = Simulation::new(job, "2030-06-01T03:00", 0);
        sim.run_for(2 * HOUR);
        sim.set_clock(-12 * HOUR);
        sim.restart();
        sim.run_for(2 * DAY);
        assert_eq!(sim.run_times(), expected);
    }
}

#[test]
fn a_splayed_run_comes_once_whatever_the_clock_does_meanwhile() {
    for seed in 0..50 {
        let job = json!({"cron": "0 4 * * *", "splay": {"start": 60, "end": 600}});
        let mut sim = Simulation::new(job, "2030-06-01T03:59", seed);
        sim.run_for(90);
        sim.set_clock(fastrand::Rng::with_seed(seed).i64(-HOUR..HOUR));
        sim.run_for(3 * HOUR);
        assert!(matches!(sim.runs[..], [(_, 120..=660)]), "seed {seed}: {}", sim.run_times());
    }
}
