//! The schedule: functions that the service runs by itself, with or without a master.
//!
//! A [`task`] is a job as it is written, and its [`calendar`] the times that it names. The
//! [`timetable`] is the state machine, and this module gives it clocks and a file.

mod calendar;
mod startup;
mod task;
#[cfg(test)]
mod tests;
mod timetable;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use brine_common::locked::Locked;
use brine_common::service::{Complaint, blocking};
use brine_common::stored::Format;
use jiff::ZonedDateTime;
use nix::time::ClockId;
pub(crate) use startup::Startup;
pub(crate) use task::Task;
use timetable::{Now, Timetable};
use tokio::time::{sleep, timeout};

use crate::config::Config;
use crate::orders::{Order, Orders};
use crate::service::Minion;

const FORMAT: Format = Format::SCHEDULE_MARKS;

/// How long the first runs wait for masters that neither let the minion in nor refuse.
const SIGNING_ON: Duration = Duration::from_secs(5);

/// Nothing tells of a suspend or of a clock that is set, so the clocks are read this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Schedule(Arc<Mutex<Orders<Task>>>);

impl Schedule {
    pub(crate) fn new(config: &Config) -> Self {
        Self(Arc::new(Mutex::new(config.schedule.afresh())))
    }

    pub(crate) fn start(minion: &Minion) {
        tokio::spawn(keep(minion.clone()));
        tokio::spawn(startup::run(minion.clone()));
    }

    /// The jobs, as the latest pillar has them.
    pub(crate) fn orders(&self, minion: &Minion) -> MutexGuard<'_, Orders<Task>> {
        let mut orders = self.0.locked();
        orders.follow(minion.pillar.part(Task::KEY));
        orders
    }

    fn enabled(&self, minion: &Minion) -> Vec<Arc<Task>> {
        let orders = self.orders(minion);
        let tasks = orders.sound().map(|(_, task)| task.clone());
        tasks.filter(|task| task.is_enabled && orders.is_enabled()).collect()
    }
}

async fn keep(minion: Minion) {
    let (path, mut complaint) =
        (minion.config.paths.data.join("schedule/marks"), Complaint::default());
    let file = path.clone();
    let mut saved = blocking(move || FORMAT.load(&file))
        .await
        .unwrap_or_else(|error| {
            tracing::warn!("the schedule has forgotten its last runs: {error:#}");
            None
        })
        .unwrap_or_default();
    let mut timetable = Timetable::new(Clone::clone(&saved), fastrand::Rng::new());
    let mut pillars = minion.pillar.subscribe();
    // A time that comes during the wait is run after it.
    timetable.set(minion.schedule.enabled(&minion), &now());
    await_masters(&minion).await;
    loop {
        let due = timetable.poll(&now());
        if *timetable.marks() != saved {
            saved = timetable.marks().clone();
            let (path, marks) = (path.clone(), saved.clone());
            match blocking(move || FORMAT.save(&path, &marks)).await {
                Ok(()) => complaint.clear(),
                Err(error) => {
                    complaint.warn(format!("the schedule cannot note its runs: {error:#}"))
                }
            }
        }
        for task in due.iter().filter(|task| !task.start(&minion)) {
            tracing::info!("a run of the scheduled job `{}` is left out for maxrunning", task.key);
        }
        let wait = timetable.wait(&now()).map(|wait| wait.min(LONGEST_SLEEP));
        tokio::select! {
            () = sleep(wait.unwrap_or_default()), if wait.is_some() => {}
            _ = pillars.changed() => timetable.set(minion.schedule.enabled(&minion), &now()),
        }
    }
}

/// A run at the start may need a master's files, and its return goes to the masters that are known.
async fn await_masters(minion: &Minion) {
    let masters = &minion.config.masters;
    let tried = async {
        tokio::select! {
            () = minion.links.wait_for_each(&masters.addresses) => {}
            () = minion.links.wait_for_any(), if masters.one_at_a_time() => {}
        }
    };
    let _ = timeout(SIGNING_ON, tried).await;
}

fn now() -> Now {
    let steady = ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock");
    Now { wall: ZonedDateTime::now(), steady: steady.into() }
}
