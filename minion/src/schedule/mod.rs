//! The scheduler: runs functions in the daemon at set times, with or without a master.
//!
//! A [`task`] is a configured job, and its [`calendar`] gives its run times. The [`timetable`] is
//! the state machine, and this module supplies its clocks and its state file.

mod calendar;
mod startup;
mod task;
#[cfg(test)]
mod tests;
mod timetable;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::locked::Locked;
use brine_runtime::storage::Format;
use jiff::ZonedDateTime;
use nix::time::ClockId;
pub(crate) use startup::Startup;
pub(crate) use task::Task;
use tokio::time::{sleep, timeout};

use crate::config::Config;
use crate::daemon::Minion;
use crate::orders::{ConfigEntries, ConfigEntry};
use timetable::{Now, Timetable};

const FORMAT: Format = Format::SCHEDULE_MARKS;

/// How long the first runs wait for masters that have neither accepted nor rejected the minion.
const SIGN_ON_TIMEOUT: Duration = Duration::from_secs(5);

/// There is no notification of a suspend or a clock change, so the clocks are read at least this
/// often.
const MAX_SLEEP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Schedule(Arc<Mutex<ConfigEntries<Task>>>);

impl Schedule {
    pub(crate) fn new(config: &Config) -> Self {
        Self(Arc::new(Mutex::new(config.schedule.without_pillar())))
    }

    pub(crate) fn start(minion: &Minion) {
        tokio::spawn(run(minion.clone()));
        tokio::spawn(startup::run(minion.clone()));
    }

    /// The scheduled jobs, updated from the latest pillar.
    pub(crate) fn entries(&self, minion: &Minion) -> MutexGuard<'_, ConfigEntries<Task>> {
        let mut entries = self.0.locked();
        entries.update_from_pillar(minion.pillar.get_key(Task::KEY));
        entries
    }

    fn enabled(&self, minion: &Minion) -> Vec<Arc<Task>> {
        let entries = self.entries(minion);
        let tasks = entries.valid().map(|(_, task)| task.clone());
        tasks.filter(|task| task.is_enabled && entries.is_enabled()).collect()
    }
}

async fn run(minion: Minion) {
    let (path, mut warn_once) =
        (minion.config.paths.data.join("schedule/marks"), WarnOnce::default());
    let file = path.clone();
    let mut saved = blocking(move || FORMAT.load(&file))
        .await
        .unwrap_or_else(|error| {
            tracing::warn!("the schedule cannot load its last run times: {error:#}");
            None
        })
        .unwrap_or_default();
    let mut timetable = Timetable::new(Clone::clone(&saved), fastrand::Rng::new());
    let mut pillars = minion.pillar.subscribe();
    // Set the jobs before waiting, so that a run that comes due during the wait happens after it.
    timetable.set(minion.schedule.enabled(&minion), &now());
    await_masters(&minion).await;
    loop {
        let due = timetable.poll(&now());
        if *timetable.last_runs() != saved {
            saved = timetable.last_runs().clone();
            let (path, last_runs) = (path.clone(), saved.clone());
            match blocking(move || FORMAT.save(&path, &last_runs)).await {
                Ok(()) => warn_once.clear(),
                Err(error) => warn_once
                    .warn(format!("the schedule cannot save its last run times: {error:#}")),
            }
        }
        for task in due.iter().filter(|task| !task.start(&minion)) {
            tracing::info!(
                "a run of the scheduled job `{}` is skipped because of maxrunning",
                task.key
            );
        }
        let wait = timetable.wait(&now()).map(|wait| wait.min(MAX_SLEEP));
        tokio::select! {
            () = sleep(wait.unwrap_or_default()), if wait.is_some() => {}
            _ = pillars.changed() => timetable.set(minion.schedule.enabled(&minion), &now()),
        }
    }
}

/// Waits for sign-on, because a run at startup may need a master's files, and its return goes only
/// to known masters.
async fn await_masters(minion: &Minion) {
    let masters = &minion.config.masters;
    let tried = async {
        tokio::select! {
            () = minion.links.wait_for_each(&masters.addresses) => {}
            () = minion.links.wait_for_any(), if masters.one_at_a_time() => {}
        }
    };
    let _ = timeout(SIGN_ON_TIMEOUT, tried).await;
}

fn now() -> Now {
    let monotonic = ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock");
    Now { wall: ZonedDateTime::now(), monotonic: monotonic.into() }
}
