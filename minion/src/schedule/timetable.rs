//! Which jobs are due, as a state machine that is given both clocks.
//!
//! Intervals and splay go by the steady clock alone. Set times go by the wall clock: those that it
//! passes between two looks make one run, and a *mark* of the last such look keeps them from making
//! another if the clock is set back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use super::calendar::Calendar;
use super::task::{Task, Timing};

/// A mark that is ahead of the clock holds its job back for this long, or for one of its periods.
const SHORTEST_HOLD: SignedDuration = SignedDuration::from_mins(65);

/// For how long the mark of a job that has gone is kept. It may be in a pillar that is yet to come.
const KEPT_SECONDS: u64 = 31 * 86_400;

pub(super) struct Now {
    pub(super) wall: ZonedDateTime,
    /// Never set, and counts the time that the host is suspended.
    pub(super) steady: Duration,
}

/// In seconds since 1970, by a hash of the job's key and times, so that no pillar goes to disk.
pub(super) type Marks = BTreeMap<u64, i64>;

pub(super) struct Timetable {
    timers: BTreeMap<String, Timer>,
    marks: Marks,
    random: fastrand::Rng,
}

struct Timer {
    task: Arc<Task>,
    /// The name of its mark.
    mark: u64,
    /// The wall clock at the last look.
    seen: Timestamp,
    /// The next run, by the steady clock, once that is decided.
    due: Option<Duration>,
}

impl Timetable {
    pub(super) fn new(marks: Marks, random: fastrand::Rng) -> Self {
        Self { timers: BTreeMap::new(), marks, random }
    }

    /// They must be on disk before the runs of a [`poll`](Self::poll) start.
    pub(super) fn marks(&self) -> &Marks {
        &self.marks
    }

    /// Makes these the jobs. One that was there already keeps its timer.
    pub(super) fn set(&mut self, tasks: Vec<Arc<Task>>, now: &Now) {
        let mut before = std::mem::take(&mut self.timers);
        for task in tasks {
            let kept = before.remove(&task.key).filter(|timer| Arc::ptr_eq(&timer.task, &task));
            let timer = kept.unwrap_or_else(|| Timer::new(task, now, &mut self.random));
            self.timers.insert(timer.task.key.clone(), timer);
        }
    }

    /// The jobs to start now.
    pub(super) fn poll(&mut self, now: &Now) -> Vec<Arc<Task>> {
        let (wall, mut due) = (now.wall.timestamp(), Vec::new());
        let count = self.marks.len();
        for timer in self.timers.values_mut() {
            if timer.next_time(&self.marks, now).is_some_and(|time| time <= wall) {
                self.marks.insert(timer.mark, wall.as_second());
                timer.due.get_or_insert_with(|| now.steady + splay(&timer.task, &mut self.random));
            }
            timer.seen = wall;
            let Some(was_due) = timer.due.take_if(|due| *due <= now.steady) else { continue };
            if let Timing::Every(period) = timer.task.timing {
                // It keeps its pace unless it is far behind, and never hurries to make up for that.
                let from = if now.steady - was_due < period / 10 { was_due } else { now.steady };
                timer.due = Some(from + period + splay(&timer.task, &mut self.random));
            }
            due.push(timer.task.clone());
        }
        if self.marks.len() > count {
            let is_used = |mark: u64| self.timers.values().any(|timer| timer.mark == mark);
            self.marks
                .retain(|mark, at| at.abs_diff(wall.as_second()) < KEPT_SECONDS || is_used(*mark));
        }
        due
    }

    /// How long until the next poll if the clocks run true. `None` if there are no jobs.
    pub(super) fn wait(&self, now: &Now) -> Option<Duration> {
        let wait = |timer: &Timer| {
            let time = timer
                .next_time(&self.marks, now)
                .map(|time| time.duration_since(now.wall.timestamp()));
            let by_wall = time.map_or(Duration::MAX, |wait| wait.try_into().unwrap_or_default());
            timer.due.map_or(by_wall, |due| due.saturating_sub(now.steady).min(by_wall))
        };
        self.timers.values().map(wait).min()
    }
}

impl Timer {
    fn new(task: Arc<Task>, now: &Now, random: &mut fastrand::Rng) -> Self {
        let (due, times) = match &task.timing {
            Timing::Every(period) => (Some(now.steady + *period + splay(&task, random)), ""),
            Timing::At(calendar) => (None, calendar.text.as_str()),
            Timing::Never => (None, ""),
        };
        let hash = blake3::hash(format!("{}\0{times}", task.key).as_bytes());
        let mark = u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]));
        let due = task.run_on_start.then_some(now.steady).or(due);
        Self { mark, seen: now.wall.timestamp(), due, task }
    }

    /// The first set time since the last look that has not been run.
    fn next_time(&self, marks: &Marks, now: &Now) -> Option<Timestamp> {
        let Timing::At(calendar) = &self.task.timing else { return None };
        let (wall, zone) = (now.wall.timestamp(), now.wall.time_zone());
        let mark = marks.get(&self.mark).and_then(|&second| Timestamp::from_second(second).ok());
        let mark = mark.filter(|&mark| {
            mark <= wall || mark.duration_since(wall) <= hold(calendar, mark, zone)
        });
        calendar.next(self.seen.max(mark.unwrap_or(self.seen)), zone)
    }
}

/// A clock that is behind a mark by more than this is believed, and the mark is not.
fn hold(calendar: &Calendar, mark: Timestamp, zone: &TimeZone) -> SignedDuration {
    let next = calendar.next(mark, zone);
    let period = next.and_then(|next| Some(calendar.next(next, zone)?.duration_since(next)));
    period.unwrap_or(SignedDuration::MAX).max(SHORTEST_HOLD)
}

fn splay(task: &Task, random: &mut fastrand::Rng) -> Duration {
    Duration::from_millis(random.u64(task.splay.clone()))
}
