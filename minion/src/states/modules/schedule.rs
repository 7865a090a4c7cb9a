//! The `schedule` states, which manage the daemon's scheduled jobs through `schedule.*`.

use anyhow::{Result, bail, ensure};
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_states::{ExtraArguments, Outcome, State};
use brine_wire::value::{Map, Value, to_value};
use serde::{Deserialize, Serialize};

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Present, Absent, Enabled, Disabled);

/// The fields other than `name` are passed to `schedule.add` or `schedule.modify`.
#[derive(Deserialize, Serialize)]
struct Present {
    #[serde(skip_serializing)]
    name: String,
    function: String,
    seconds: Option<Value>,
    minutes: Option<Value>,
    hours: Option<Value>,
    days: Option<Value>,
    cron: Option<String>,
    when: Option<Value>,
    once: Option<String>,
    once_fmt: Option<String>,
    job_args: Option<Vec<Value>>,
    job_kwargs: Option<Map>,
    splay: Option<Value>,
    maxrunning: Option<u32>,
    return_job: Option<bool>,
    run_on_start: Option<bool>,
    enabled: Option<bool>,
    jid_include: Option<bool>,
    metadata: Option<Map>,
    persist: Option<bool>,
    #[serde(default)]
    offline: bool,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "schedule.present";
    const HELP: &str = "Adds a scheduled job, or replaces its definition.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[
        "after",
        "range",
        "return_config",
        "return_kwargs",
        "returner",
        "skip_during_range",
        "until",
    ]);

    fn check(&self) -> Result<()> {
        let has_interval =
            [&self.seconds, &self.minutes, &self.hours, &self.days].iter().any(|it| it.is_some());
        let timings = [has_interval, self.cron.is_some(), self.when.is_some(), self.once.is_some()];
        ensure!(
            timings.into_iter().filter(|is_given| *is_given).count() <= 1,
            "give only one of an interval, `cron`, `when` and `once`"
        );
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Value::Object(keywords) = to_value(&self)? else { bail!("the job has no keys") };
        let exists = exists(&self.name, self.offline, context)?;
        call(if exists { "schedule.modify" } else { "schedule.add" }, &self.name, keywords, context)
    }
}

#[derive(Deserialize)]
struct Absent {
    name: String,
    persist: Option<bool>,
    #[serde(default)]
    offline: bool,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "schedule.absent";
    const HELP: &str = "Removes a scheduled job.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.call_if_present("schedule.delete", context)
    }
}

impl Absent {
    /// As in Salt, a job that does not exist is no failure.
    fn call_if_present(self, function: &str, context: &Context<'_>) -> Result<Outcome> {
        if !exists(&self.name, self.offline, context)? {
            return Ok(Outcome::unchanged(format!("Job {} is not in the schedule.", self.name)));
        }
        let keywords = [("persist", self.persist.into()), ("offline", self.offline.into())];
        call(function, &self.name, Map::from_iter(keywords), context)
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Enabled(Absent);

impl State<BlockingContext> for Enabled {
    const NAME: &str = "schedule.enabled";
    const HELP: &str = "Enables a scheduled job, if it exists.";
    const EXTRA: ExtraArguments = Absent::EXTRA;

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.0.call_if_present("schedule.enable_job", context)
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Disabled(Absent);

impl State<BlockingContext> for Disabled {
    const NAME: &str = "schedule.disabled";
    const HELP: &str = "Disables a scheduled job, if it exists.";
    const EXTRA: ExtraArguments = Absent::EXTRA;

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.0.call_if_present("schedule.disable_job", context)
    }
}

fn exists(name: &str, offline: bool, context: &Context<'_>) -> Result<bool> {
    let keywords = [("return_yaml".into(), false.into()), ("offline".into(), offline.into())];
    let Return { value, retcode } = context.host.call_with("schedule.list", [], keywords)?;
    ensure!(retcode == 0, python::text(&value));
    Ok(value.get(name).is_some())
}

fn call(function: &str, name: &str, mut keywords: Map, context: &Context<'_>) -> Result<Outcome> {
    keywords.retain(|_, value| !value.is_null());
    keywords.insert("test", context.test.into());
    let Return { mut value, retcode } =
        context.host.call_with(function, [name.into()], keywords)?;
    // An error in the daemon arrives as text.
    let comment = python::text(value.get("comment").unwrap_or(&value));
    ensure!(retcode == 0, comment);
    let outcome = Outcome::changed(comment, value["changes"].take());
    Ok(if context.test && outcome.has_changes() {
        Outcome { result: None, ..outcome }
    } else {
        outcome
    })
}
