//! The scheduler: runs functions in the daemon at set times, with or without a master.
//!
//! [`job`] parses a job's definition, and [`calendar`] gives its run times. The [`timetable`] is
//! the state machine, and this module supplies its clocks and its state file. A function
//! in [`editing`] plans a [`change`], and saves it in a [`file`](mod@file) of the settings.

mod calendar;
mod change;
mod editing;
mod file;
mod functions;
mod job;
mod startup;
#[cfg(test)]
mod tests;
mod timetable;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::{WarnOnce, blocking};
use brine_runtime::locked::Locked;
use brine_runtime::storage::Format;
use brine_wire::value::Map;
use jiff::ZonedDateTime;
use nix::time::ClockId;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::entries::{ConfigEntries, ConfigEntry};
use crate::client::{Links, Masters};
use crate::exec::{CallContext, PillarCache};
use crate::jobs::LocalRuns;
use file::ScheduleFile;
use timetable::{Now, Timetable};

pub(crate) use functions::register_functions;
pub(crate) use job::ScheduledJob;
pub(crate) use startup::Startup;

const FORMAT: Format = Format::SCHEDULE_MARKS;

/// How long the first runs wait for masters that have neither accepted nor rejected the minion.
const SIGN_ON_TIMEOUT: Duration = Duration::from_secs(5);

/// There is no notification of a suspend or a clock change, so the clocks are read at least this
/// often.
const MAX_SLEEP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Schedule {
    entries: Arc<Mutex<ConfigEntries<ScheduledJob>>>,
    /// Held while a change is planned, saved and applied.
    edit_lock: Arc<tokio::sync::Mutex<()>>,
    edited: Arc<Notify>,
    local_runs: LocalRuns,
    links: Links,
    pillar: PillarCache,
}

impl Schedule {
    pub(crate) fn new(
        entries: ConfigEntries<ScheduledJob>,
        local_runs: LocalRuns,
        links: Links,
        pillar: PillarCache,
    ) -> Self {
        let (edit_lock, edited) = Default::default();
        Self {
            entries: Arc::new(Mutex::new(entries)),
            edit_lock,
            edited,
            local_runs,
            links,
            pillar,
        }
    }

    pub(crate) fn start(&self, startup: Startup, ctx: &CallContext) {
        tokio::spawn(run(self.clone(), ctx.clone()));
        tokio::spawn(startup::run(startup, self.clone(), ctx.clone()));
    }

    /// The scheduled jobs, updated from the latest pillar.
    pub(crate) fn entries(&self, ctx: &CallContext) -> MutexGuard<'_, ConfigEntries<ScheduledJob>> {
        let mut entries = self.entries.locked();
        entries.update_from_pillar(self.pillar.get_key(ScheduledJob::KEY), &ctx.catalog());
        entries
    }

    fn replace_settings(&self, settings: Map, ctx: &CallContext) {
        self.entries(ctx).replace_settings(settings, &ctx.catalog());
        self.edited.notify_one();
    }

    fn enabled_jobs(&self, ctx: &CallContext) -> Vec<Arc<ScheduledJob>> {
        let entries = self.entries(ctx);
        let jobs = entries.valid().map(|(_, job)| job.clone());
        jobs.filter(|job| job.is_enabled && entries.is_enabled()).collect()
    }
}

/// The jobs that a daemon would have if it started now. With `offline`, the pillar is not used.
async fn saved_entries(ctx: &CallContext, offline: bool) -> Result<ConfigEntries<ScheduledJob>> {
    let file = ScheduleFile::new(&ctx.settings.raw);
    let entries = ConfigEntries::new(blocking(move || file.effective()).await?, &ctx.catalog());
    Ok(if offline { entries } else { entries.with_current_pillar(ctx).await })
}

async fn run(schedule: Schedule, ctx: CallContext) {
    let (path, mut warn_once) =
        (ctx.settings.paths.data.join("schedule/marks"), WarnOnce::default());
    let file = path.clone();
    let mut saved = blocking(move || FORMAT.load(&file))
        .await
        .unwrap_or_else(|error| {
            tracing::warn!("the schedule cannot load its last run times: {error:#}");
            None
        })
        .unwrap_or_default();
    let mut timetable = Timetable::new(Clone::clone(&saved), fastrand::Rng::new());
    let mut pillars = schedule.pillar.subscribe();
    // Set the jobs before waiting, so that a run that comes due during the wait happens after it.
    timetable.set_jobs(schedule.enabled_jobs(&ctx), &now());
    await_masters(&schedule.links, &ctx.settings.masters).await;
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
        for job in due.iter().filter(|job| !schedule.local_runs.start(&job.local_run, &ctx)) {
            tracing::info!(
                "a run of the scheduled job `{}` is skipped because of maxrunning",
                job.key
            );
        }
        let wait = timetable.wait_for_timer(&now()).map(|wait| wait.min(MAX_SLEEP));
        tokio::select! {
            () = sleep(wait.unwrap_or_default()), if wait.is_some() => {}
            _ = pillars.changed() => timetable.set_jobs(schedule.enabled_jobs(&ctx), &now()),
            () = schedule.edited.notified() => timetable.set_jobs(schedule.enabled_jobs(&ctx), &now()),
        }
    }
}

/// Waits for sign-on, because a run at startup may need a master's files, and its return goes only
/// to known masters.
async fn await_masters(links: &Links, masters: &Masters) {
    let tried = async {
        tokio::select! {
            () = links.wait_for_each(&masters.addresses) => {}
            () = links.wait_for_any(), if masters.uses_failover() => {}
        }
    };
    let _ = timeout(SIGN_ON_TIMEOUT, tried).await;
}

fn now() -> Now {
    let monotonic = ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock");
    Now { wall: ZonedDateTime::now(), monotonic: monotonic.into() }
}
