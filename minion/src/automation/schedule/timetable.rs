//! The state machine that decides which jobs to run, given the wall and monotonic clocks.
//!
//! Intervals and splay use only the monotonic clock. Calendar times use the wall clock: all that
//! pass between two polls cause one run. The time of that poll is saved as the job's last run, so
//! that setting the clock back does not repeat it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use super::calendar::Calendar;
use super::job::{ScheduledJob, Timing};

/// If the clock is set back, a job is held until its last run time only if that is at most this far
/// ahead, or one period of the job if that is longer.
const MIN_HOLD: SignedDuration = SignedDuration::from_mins(65);

/// How long the last run time of a removed job is kept. The job may be in a pillar that has not
/// loaded yet.
const RETENTION_SECONDS: u64 = 31 * 86_400;

pub(super) struct Now {
    pub(super) wall: ZonedDateTime,
    /// A clock that is never set, and that includes time spent suspended.
    pub(super) monotonic: Duration,
}

/// Each job's last run in Unix seconds. The key is a hash of the job's key and times, so that no
/// pillar data is written to disk.
pub(super) type LastRuns = BTreeMap<u64, i64>;

pub(super) struct Timetable {
    timers: BTreeMap<String, Timer>,
    last_runs: LastRuns,
    random: fastrand::Rng,
}

struct Timer {
    job: Arc<ScheduledJob>,
    /// The job's key in [`LastRuns`].
    id: u64,
    /// The wall clock at the last poll.
    last_poll: Timestamp,
    /// The time of the next run on the monotonic clock, once it is known.
    next_run: Option<Duration>,
}

impl Timetable {
    pub(super) fn new(last_runs: LastRuns, random: fastrand::Rng) -> Self {
        Self { timers: BTreeMap::new(), last_runs, random }
    }

    /// The last run times. They must be saved before the jobs returned by [`poll`](Self::poll)
    /// start.
    pub(super) fn last_runs(&self) -> &LastRuns {
        &self.last_runs
    }

    /// Replaces the set of jobs. An unchanged job keeps its timer.
    pub(super) fn set_jobs(&mut self, jobs: Vec<Arc<ScheduledJob>>, now: &Now) {
        let mut before = std::mem::take(&mut self.timers);
        for job in jobs {
            let kept = before.remove(&job.key).filter(|timer| Arc::ptr_eq(&timer.job, &job));
            let timer = kept.unwrap_or_else(|| Timer::new(job, now, &mut self.random));
            self.timers.insert(timer.job.key.clone(), timer);
        }
    }

    /// Returns the jobs to start now.
    pub(super) fn poll(&mut self, now: &Now) -> Vec<Arc<ScheduledJob>> {
        let (wall, mut due) = (now.wall.timestamp(), Vec::new());
        let count = self.last_runs.len();
        for timer in self.timers.values_mut() {
            if timer.next_time(&self.last_runs, now).is_some_and(|time| time <= wall) {
                self.last_runs.insert(timer.id, wall.as_second());
                timer
                    .next_run
                    .get_or_insert_with(|| now.monotonic + splay(&timer.job, &mut self.random));
            }
            timer.last_poll = wall;
            let Some(was_due) = timer.next_run.take_if(|due| *due <= now.monotonic) else {
                continue;
            };
            if let Timing::Every(period) = timer.job.timing {
                // Keep a fixed rate unless the run is late by a tenth of the period or more. Never
                // run extra times to catch up.
                let from =
                    if now.monotonic - was_due < period / 10 { was_due } else { now.monotonic };
                timer.next_run = Some(from + period + splay(&timer.job, &mut self.random));
            }
            due.push(timer.job.clone());
        }
        if self.last_runs.len() > count {
            let is_used = |id: u64| self.timers.values().any(|timer| timer.id == id);
            self.last_runs
                .retain(|id, at| at.abs_diff(wall.as_second()) < RETENTION_SECONDS || is_used(*id));
        }
        due
    }

    /// The time until the next poll, assuming no clock change. `None` if there are no jobs.
    pub(super) fn wait_for_timer(&self, now: &Now) -> Option<Duration> {
        let wait_for_timer = |timer: &Timer| {
            let time = timer
                .next_time(&self.last_runs, now)
                .map(|time| time.duration_since(now.wall.timestamp()));
            let by_wall = time.map_or(Duration::MAX, |wait_for_timer| {
                wait_for_timer.try_into().unwrap_or_default()
            });
            timer.next_run.map_or(by_wall, |due| due.saturating_sub(now.monotonic).min(by_wall))
        };
        self.timers.values().map(wait_for_timer).min()
    }
}

impl Timer {
    fn new(job: Arc<ScheduledJob>, now: &Now, random: &mut fastrand::Rng) -> Self {
        let (due, times) = match &job.timing {
            Timing::Every(period) => (Some(now.monotonic + *period + splay(&job, random)), ""),
            Timing::At(calendar) => (None, calendar.text.as_str()),
            Timing::Never => (None, ""),
        };
        let hash = blake3::hash(format!("{}\0{times}", job.key).as_bytes());
        let id = u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]));
        let next_run = job.run_on_start.then_some(now.monotonic).or(due);
        Self { id, last_poll: now.wall.timestamp(), next_run, job }
    }

    /// The first calendar time after the last poll that has not already run.
    fn next_time(&self, last_runs: &LastRuns, now: &Now) -> Option<Timestamp> {
        let Timing::At(calendar) = &self.job.timing else { return None };
        let (wall, zone) = (now.wall.timestamp(), now.wall.time_zone());
        let last_run =
            last_runs.get(&self.id).and_then(|&second| Timestamp::from_second(second).ok());
        let last_run = last_run.filter(|&last_run| {
            last_run <= wall || last_run.duration_since(wall) <= max_hold(calendar, last_run, zone)
        });
        calendar.next(self.last_poll.max(last_run.unwrap_or(self.last_poll)), zone)
    }
}

/// How far the clock may be behind a job's last run time before that time is ignored as wrong.
fn max_hold(calendar: &Calendar, last_run: Timestamp, zone: &TimeZone) -> SignedDuration {
    let next = calendar.next(last_run, zone);
    let period = next.and_then(|next| Some(calendar.next(next, zone)?.duration_since(next)));
    period.unwrap_or(SignedDuration::MAX).max(MIN_HOLD)
}

fn splay(job: &ScheduledJob, random: &mut fastrand::Rng) -> Duration {
    Duration::from_millis(random.u64(job.splay.clone()))
}
