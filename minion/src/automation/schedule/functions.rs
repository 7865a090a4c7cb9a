//! The `schedule.*` functions that show, reload and run jobs.

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::function::{Function, Return};
use brine_wire::Call;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::{Schedule, ScheduledJob, editing, saved_entries};
use crate::automation::entries::{ConfigEntries, ENABLED, Source};
use crate::exec::{CallContext, HostRegistry, pillar};

/// Registers these functions. `schedule` is `None` in a one-shot call.
pub(crate) fn register_functions(registry: &HostRegistry, schedule: Option<&Schedule>) {
    registry.add_with::<List, _>(schedule.cloned());
    registry.add_with::<IsEnabled, _>(schedule.cloned());
    registry.add_with::<Reload, _>(schedule.cloned());
    registry.add_with::<RunJob, _>(schedule.cloned());
    editing::register_functions(registry, schedule);
}

#[derive(Deserialize)]
struct List {
    /// Ignored: Brine has no hidden jobs of its own.
    #[serde(rename = "show_all")]
    _show_all: Option<bool>,
    show_disabled: Option<bool>,
    r#where: Option<Location>,
    return_yaml: Option<bool>,
    /// Shows only the saved schedule.
    #[serde(default)]
    offline: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Location {
    Opts,
    Pillar,
}

impl Function<(CallContext, Option<Schedule>), Return> for List {
    const NAME: &str = "schedule.list";
    const HELP: &str = "Shows the scheduled jobs of the settings and of pillar, each with its error if it has one.";

    async fn run(self, (ctx, schedule): (CallContext, Option<Schedule>)) -> Result<Return> {
        if !self.offline
            && let Some(ret) = ctx.forward_to_daemon_unless_local().await?
        {
            return Ok(ret);
        }
        let sources: &[_] = match self.r#where {
            Some(Location::Opts) => &[Source::Settings],
            Some(Location::Pillar) => &[Source::Pillar],
            None => &[Source::Settings, Source::Pillar],
        };
        let show = |_: &str, job: &ScheduledJob, added: &mut Map| {
            added.insert("name", job.local_run.name.clone().into());
            added.insert("enabled", job.is_enabled.into());
            job.is_enabled || self.show_disabled != Some(false)
        };
        let list = |entries: &ConfigEntries<ScheduledJob>| {
            entries.list(sources, self.return_yaml != Some(false), show)
        };
        Ok(Return::ok(match schedule.filter(|_| !self.offline) {
            Some(schedule) => list(&schedule.entries(&ctx)),
            None => list(&saved_entries(&ctx, self.offline).await?),
        }))
    }
}

#[derive(Deserialize)]
struct IsEnabled {
    name: Option<String>,
}

impl Function<(CallContext, Option<Schedule>), Return> for IsEnabled {
    const NAME: &str = "schedule.is_enabled";
    const HELP: &str = "Returns whether the schedule is enabled. With `name` it returns that job as \
        schedule.list shows it, or an empty map.";

    async fn run(self, (ctx, _): (CallContext, Option<Schedule>)) -> Result<Return> {
        let kwargs = vec![("return_yaml".into(), json!(false).into())];
        let list =
            ctx.start(&Call { function: List::NAME.into(), args: Vec::new(), kwargs })?.await?;
        if list.retcode != 0 {
            return Ok(list);
        }
        let (key, default) =
            self.name.map_or((ENABLED.into(), json!(true)), |name| (name, json!({})));
        Ok(Return::ok(list.value.get(&key).cloned().unwrap_or(default)))
    }
}

#[derive(Deserialize)]
struct Reload {}

impl Function<(CallContext, Option<Schedule>), Return> for Reload {
    const NAME: &str = "schedule.reload";
    const HELP: &str = "Makes the daemon read the schedule from its settings and its pillar again. \
        Changes made with persist=False are dropped.";

    async fn run(self, (ctx, schedule): (CallContext, Option<Schedule>)) -> Result<Return> {
        let Some(schedule) = schedule else {
            let ret = ctx.forward_to_daemon().await?;
            return ret.context("brine-minion is not running; it reads the schedule as it starts");
        };
        let _guard = schedule.edit_lock.lock().await;
        let saved = saved_entries(&ctx, true).await?;
        if let Some((path, problem)) = saved.errors().next() {
            bail!("the schedule was not reloaded: {path}: {problem}");
        }
        schedule.replace_settings(saved.settings().clone(), &ctx);
        pillar::refresh(&ctx).await.context("only the jobs of the settings were reloaded")?;
        Ok(Return::ok(json!({"result": true, "comment": ["The schedule was reloaded."]})))
    }
}

#[derive(Deserialize)]
struct RunJob {
    name: String,
    #[serde(default)]
    force: bool,
}

impl Function<(CallContext, Option<Schedule>), Return> for RunJob {
    const NAME: &str = "schedule.run_job";
    const HELP: &str = "Starts a scheduled job in the daemon now. A disabled job needs force=True.";

    async fn run(self, (ctx, schedule): (CallContext, Option<Schedule>)) -> Result<Return> {
        let Some(schedule) = schedule else {
            ensure!(
                !ctx.is_local(),
                "scheduled jobs run in the daemon, and --local does not use it"
            );
            let ret = ctx.forward_to_daemon().await?;
            return ret.context("brine-minion is not running, and scheduled jobs run in it");
        };
        let (name, entries) = (&self.name, schedule.entries(&ctx));
        let (result, comment) = match entries.get(name) {
            None => (false, format!("Job {name} does not exist.")),
            Some(Err(error)) => {
                (false, format!("Job {name} is invalid: {name}{}: {}", error.path, error.problem))
            }
            Some(Ok(job)) if !(self.force || job.is_enabled && entries.is_enabled()) => {
                (true, format!("Job {name} is disabled."))
            }
            Some(Ok(job)) => match schedule.local_runs.start(&job.local_run, &ctx) {
                true => (true, format!("Scheduling Job {name} on minion.")),
                false => (false, format!("Job {name} has as many runs as maxrunning allows.")),
            },
        };
        Ok(Return {
            value: json!({"comment": comment, "result": result}),
            retcode: (!result).into(),
        })
    }
}
