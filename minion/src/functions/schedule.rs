//! `schedule.list` and `schedule.run_job`

use anyhow::{Context, Result, ensure};
use brine_common::function::Function;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::beacons::with_pillar;
use super::{Host, HostFunction, Process, Return};
use crate::orders::{Orders, Source};
use crate::schedule::Task;

pub(super) const FUNCTIONS: &[HostFunction] =
    &[HostFunction::of::<List>(), HostFunction::of::<RunJob>()];

#[derive(Deserialize)]
struct List {
    /// Brine schedules nothing of its own, so none is hidden.
    #[serde(rename = "show_all")]
    _show_all: Option<bool>,
    show_disabled: Option<bool>,
    r#where: Option<Place>,
    return_yaml: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Opts,
    Pillar,
}

impl Function<Host, Return> for List {
    const NAME: &str = "schedule.list";
    const HELP: &str = "Shows the scheduled jobs of the settings and of pillar, each with its error if it has one.";

    async fn run(self, host: Host) -> Result<Return> {
        if let Some(answer) = host.ask_service_unless_local().await? {
            return Ok(answer);
        }
        let sources: &[_] = match self.r#where {
            Some(Place::Opts) => &[Source::Settings],
            Some(Place::Pillar) => &[Source::Pillar],
            None => &[Source::Settings, Source::Pillar],
        };
        let show = |_: &str, task: &Task, added: &mut Map| {
            added.insert("name", task.assignment.name.clone().into());
            added.insert("enabled", task.is_enabled.into());
            task.is_enabled || self.show_disabled != Some(false)
        };
        let list =
            |orders: &Orders<Task>| orders.list(sources, self.return_yaml != Some(false), show);
        Ok(Return::ok(match &host.process {
            Process::Service(minion) => list(&minion.schedule.orders(minion)),
            Process::OneShot { .. } => list(&with_pillar(&host.config.schedule, &host).await),
        }))
    }
}

#[derive(Deserialize)]
struct RunJob {
    name: String,
    #[serde(default)]
    force: bool,
}

impl Function<Host, Return> for RunJob {
    const NAME: &str = "schedule.run_job";
    const HELP: &str =
        "Has the service start a scheduled job now. One that is disabled needs force=True.";

    async fn run(self, host: Host) -> Result<Return> {
        let Process::Service(minion) = &host.process else {
            ensure!(
                !host.is_local(),
                "scheduled jobs run in the service, and --local does not use it"
            );
            let answer = host.ask_service().await?;
            return answer.context("brine-minion is not running, and scheduled jobs run in it");
        };
        let (name, orders) = (&self.name, minion.schedule.orders(minion));
        let (result, comment) = match orders.get(name) {
            None => (false, format!("Job {name} does not exist.")),
            Some(Err(misfit)) => {
                (false, format!("Job {name} is wrong: {name}{}: {}", misfit.path, misfit.problem))
            }
            Some(Ok(task)) if !(self.force || task.is_enabled && orders.is_enabled()) => {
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
