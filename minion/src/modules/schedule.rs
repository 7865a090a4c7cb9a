//! `schedule.list` and `schedule.run_job`

use anyhow::{Context, Result, ensure};
use brine_runtime::function::Function;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::beacons::with_pillar;
use super::{CallContext, HostFunction, Process, Return};
use crate::orders::{ConfigEntries, Source};
use crate::schedule::Task;

pub(super) const FUNCTIONS: &[HostFunction] =
    &[HostFunction::of::<List>(), HostFunction::of::<RunJob>()];

#[derive(Deserialize)]
struct List {
    /// Ignored: Brine has no hidden jobs of its own.
    #[serde(rename = "show_all")]
    _show_all: Option<bool>,
    show_disabled: Option<bool>,
    r#where: Option<Location>,
    return_yaml: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Location {
    Opts,
    Pillar,
}

impl Function<CallContext, Return> for List {
    const NAME: &str = "schedule.list";
    const HELP: &str = "Shows the scheduled jobs of the settings and of pillar, each with its error if it has one.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        if let Some(ret) = ctx.forward_to_daemon_unless_local().await? {
            return Ok(ret);
        }
        let sources: &[_] = match self.r#where {
            Some(Location::Opts) => &[Source::Settings],
            Some(Location::Pillar) => &[Source::Pillar],
            None => &[Source::Settings, Source::Pillar],
        };
        let show = |_: &str, task: &Task, added: &mut Map| {
            added.insert("name", task.local_run.name.clone().into());
            added.insert("enabled", task.is_enabled.into());
            task.is_enabled || self.show_disabled != Some(false)
        };
        let list = |entries: &ConfigEntries<Task>| {
            entries.list(sources, self.return_yaml != Some(false), show)
        };
        Ok(Return::ok(match &ctx.process {
            Process::Daemon(minion) => list(&minion.schedule.entries(minion)),
            Process::OneShot { .. } => list(&with_pillar(&ctx.config.schedule, &ctx).await),
        }))
    }
}

#[derive(Deserialize)]
struct RunJob {
    name: String,
    #[serde(default)]
    force: bool,
}

impl Function<CallContext, Return> for RunJob {
    const NAME: &str = "schedule.run_job";
    const HELP: &str = "Starts a scheduled job in the daemon now. A disabled job needs force=True.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Process::Daemon(minion) = &ctx.process else {
            ensure!(
                !ctx.is_local(),
                "scheduled jobs run in the daemon, and --local does not use it"
            );
            let ret = ctx.forward_to_daemon().await?;
            return ret.context("brine-minion is not running, and scheduled jobs run in it");
        };
        let (name, entries) = (&self.name, minion.schedule.entries(minion));
        let (result, comment) = match entries.get(name) {
            None => (false, format!("Job {name} does not exist.")),
            Some(Err(error)) => {
                (false, format!("Job {name} is wrong: {name}{}: {}", error.path, error.problem))
            }
            Some(Ok(task)) if !(self.force || task.is_enabled && entries.is_enabled()) => {
                (true, format!("Job {name} is disabled."))
            }
            Some(Ok(task)) => match task.start(minion) {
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
