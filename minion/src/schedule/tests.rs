//! The timetable on clocks that are set, suspended and changed for daylight saving.

use std::sync::Arc;
use std::time::Duration;

use brine_wire::value::{Value, json};
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, ZonedDateTime};

use super::LONGEST_SLEEP;
use super::task::Task;
use super::timetable::{Now, Timetable};
use crate::orders::Order;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

/// In 2030 it skips from 02:00 to 03:00 on 31 March, and repeats that hour on 27 October.
const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

/// A service with one job.
struct World {
    task: Arc<Task>,
    timetable: Timetable,
    now: Now,
    longest_sleep: Duration,
    runs: Vec<(ZonedDateTime, i64)>,
}

impl World {
    fn new(mut job: Value, start: &str, seed: u64) -> Self {
        job["function"] = "test.ping".into();
        let task = Arc::new(Task::parse("job", &job).unwrap());
        let wall =
            start.parse::<DateTime>().unwrap().to_zoned_datetime(TimeZone::posix(BERLIN).unwrap());
        let now = Now { wall: wall.unwrap(), steady: Duration::ZERO };
        let mut timetable = Timetable::new(Default::default(), fastrand::Rng::with_seed(seed));
        timetable.set(vec![task.clone()], &now);
        Self { task, timetable, now, longest_sleep: LONGEST_SLEEP * 60, runs: Vec::new() }
    }

    fn live(&mut self, seconds: i64) {
        let end = self.now.steady + Duration::from_secs(seconds as u64);
        loop {
            for _ in self.timetable.poll(&self.now) {
                self.runs.push((self.now.wall.clone(), self.now.steady.as_secs() as i64));
            }
            if self.now.steady == end {
                return;
            }
            let wait = self.timetable.wait(&self.now).unwrap();
            assert!(!wait.is_zero(), "it would spin at {}", self.now.wall);
            self.suspend(wait.min(self.longest_sleep).min(end - self.now.steady));
        }
    }

    fn suspend(&mut self, length: Duration) {
        self.now = Now { wall: &self.now.wall + length, steady: self.now.steady + length };
    }

    fn set_clock(&mut self, seconds: i64) {
        self.now.wall = &self.now.wall + SignedDuration::from_secs(seconds);
    }

    fn restart(&mut self) {
        self.timetable =
            Timetable::new(self.timetable.marks().clone(), fastrand::Rng::with_seed(0));
        self.timetable.set(vec![self.task.clone()], &self.now);
    }

    fn shown(&self) -> String {
        Vec::from_iter(self.runs.iter().map(|(wall, _)| wall.strftime("%d %H:%M").to_string()))
            .join(", ")
    }

    /// The seconds between runs, as they really passed.
    fn gaps(&self) -> Vec<i64> {
        self.runs.windows(2).map(|pair| pair[1].1 - pair[0].1).collect()
    }
}

fn runs(job: Value, start: &str, seconds: i64) -> String {
    let mut world = World::new(job, start, 0);
    world.live(seconds);
    world.shown()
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

    let mut world = World::new(json!({"cron": "*/20 * * * *"}), "2030-10-27T00:50", 0);
    world.live(5 * HOUR);
    assert_eq!(world.gaps(), [1200; 14]);

    let mut world = World::new(json!({"cron": "30 2 * * *"}), "2030-10-27T02:00", 0);
    world.live(70 * 60);
    world.restart();
    world.live(5 * HOUR);
    assert_eq!(world.shown(), "27 02:30");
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
        let mut world = World::new(job, "2030-10-27T00:00", seed);
        for _ in 0..20 {
            world.live(random.i64(0..HOUR));
            world.set_clock(random.i64(-9 * DAY..9 * DAY));
        }
        let gaps = world.gaps();
        assert!(gaps.iter().all(|gap| (605..=620).contains(gap)), "seed {seed}: {gaps:?}");
        assert!(world.runs[0].1 == 0 && gaps.iter().any(|gap| *gap != gaps[0]), "seed {seed}");

        world.runs.clear();
        world.suspend(Duration::from_secs(random.u64(700..900_000)));
        world.live(600);
        assert_eq!(world.runs.len(), 1, "seed {seed}");
    }
}

#[test]
fn no_time_runs_twice_or_is_missed_when_the_clock_steps_and_the_service_restarts() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let start = ["2030-03-30T12:05", "2030-10-26T12:05"][seed as usize % 2];
        let mut world = World::new(json!({"cron": "0 * * * *"}), start, seed);
        let (first, mut furthest) = (world.now.wall.timestamp(), world.now.wall.timestamp());
        for _ in 0..60 {
            world.live(random.i64(0..HOUR));
            furthest = furthest.max(world.now.wall.timestamp());
            let room = HOUR - furthest.duration_since(world.now.wall.timestamp()).as_secs();
            match random.u8(..3) {
                0 => world.set_clock(random.i64(0..HOUR)),
                _ if world.runs.is_empty() => {}
                1 => world.set_clock(-random.i64(0..=room)),
                _ => {
                    world.set_clock(-random.i64(0..=room));
                    world.restart();
                }
            }
        }
        world.live(2 * HOUR);
        let hour = |wall: &ZonedDateTime| wall.timestamp().as_second() / HOUR;
        let hours = Vec::from_iter(world.runs.iter().map(|(wall, _)| hour(wall)));
        assert_eq!(
            hours,
            Vec::from_iter(first.as_second() / HOUR + 1..=hour(&world.now.wall)),
            "seed {seed}"
        );
    }
}

#[test]
fn a_jump_forward_or_a_suspend_makes_one_run_for_all_that_it_passes() {
    let leaps: [fn(&mut World); 2] =
        [|it| it.set_clock(5 * DAY), |it| it.suspend(Duration::from_secs(5 * DAY as u64))];
    for leap in leaps {
        let mut world = World::new(json!({"cron": "0 4 * * *"}), "2030-06-01T12:00", 0);
        leap(&mut world);
        world.live(DAY);
        assert_eq!(world.shown(), "06 12:00, 07 04:00");
    }
}

#[test]
fn a_clock_that_is_set_far_back_holds_a_job_up_for_little_more_than_an_hour() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new(json!({"cron": "*/5 * * * *"}), "2030-06-01T12:00", seed);
        world.live(random.i64(600..HOUR));
        let most = [2 * HOUR, DAY, 9000 * DAY][seed as usize % 3];
        world.set_clock(-random.i64(0..most));
        if random.bool() {
            world.restart();
        }
        world.live(2 * HOUR);
        let (gaps, last) = (world.gaps(), world.runs.last().unwrap().1);
        assert!(gaps.iter().all(|gap| *gap <= 80 * 60) && last > 2 * HOUR, "seed {seed}: {gaps:?}");
    }
}

#[test]
fn a_daily_or_single_run_is_not_repeated_for_a_clock_that_is_set_back_by_hours() {
    for (job, expected) in [
        (json!({"cron": "0 4 * * *"}), "01 04:00, 02 04:00"),
        (json!({"once": "1.6.2030 4:00", "once_fmt": "%d.%m.%Y %H:%M"}), "01 04:00"),
    ] {
        let mut world = World::new(job, "2030-06-01T03:00", 0);
        world.live(2 * HOUR);
        world.set_clock(-12 * HOUR);
        world.restart();
        world.live(2 * DAY);
        assert_eq!(world.shown(), expected);
    }
}

#[test]
fn a_splayed_run_comes_once_whatever_the_clock_does_meanwhile() {
    for seed in 0..50 {
        let job = json!({"cron": "0 4 * * *", "splay": {"start": 60, "end": 600}});
        let mut world = World::new(job, "2030-06-01T03:59", seed);
        world.live(90);
        world.set_clock(fastrand::Rng::with_seed(seed).i64(-HOUR..HOUR));
        world.live(3 * HOUR);
        assert!(matches!(world.runs[..], [(_, 120..=660)]), "seed {seed}: {}", world.shown());
    }
}
