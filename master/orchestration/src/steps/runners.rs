//! `salt.runner`, `salt.wheel` and `salt.parallel_runners`, which call the master.

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::arguments::bind_named;
use brine_runtime::python;
use brine_states::{Chunk, Context, ExtraArguments, Outcome, State};
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::journal::{CallOutcome, Verdict};
use crate::salt_arguments;
use crate::step::Step;

/// Each takes a thread.
const MAX_PARALLEL: usize = 64;

/// Its other arguments are the runner's keywords.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Runner(Map);

#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Wheel(Map);

#[derive(Deserialize)]
pub(super) struct ParallelRunners {
    #[serde(rename = "name")]
    _name: String,
    runners: Value,
}

#[derive(Deserialize)]
struct Listed {
    name: Option<String>,
    arg: Option<Vec<Value>>,
    kwarg: Option<Map>,
}

impl State<Step> for Runner {
    const NAME: &'static str = "salt.runner";
    const HELP: &'static str =
        "Calls a runner, with `arg`, `kwarg` and the step's other arguments.";

    fn check(&self) -> Result<()> {
        call(&self.0, None).map(drop)
    }

    fn apply(self, context: &Context<'_, Step>) -> Result<Outcome> {
        perform("Runner", &self.0, context, Step::runner)
    }
}

impl State<Step> for Wheel {
    const NAME: &'static str = "salt.wheel";
    const HELP: &'static str = "Calls a wheel function, with the step's other arguments.";

    fn check(&self) -> Result<()> {
        call(&self.0, None).map(drop)
    }

    fn apply(self, context: &Context<'_, Step>) -> Result<Outcome> {
        perform("Wheel", &self.0, context, Step::wheel)
    }
}

impl State<Step> for ParallelRunners {
    const NAME: &'static str = "salt.parallel_runners";
    const HELP: &'static str = "Calls the `runners` at once. Each has a `name`, `arg` and `kwarg`.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        self.calls().map(drop)
    }

    fn apply(self, context: &Context<'_, Step>) -> Result<Outcome> {
        let (step, calls) = (context.host, self.calls()?);
        if context.test {
            let ids = Vec::from_iter(calls.iter().map(|(id, _)| id.as_str())).join(", ");
            return Ok(Outcome::would_change(
                format!("Runners {ids} would be executed."),
                Value::Null,
            ));
        }
        let outcomes = std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (id, call) in &calls {
                let run = move || step.runner(&format!("runner/{id}"), call);
                threads.push(std::thread::Builder::new().spawn_scoped(scope, run));
            }
            Vec::from_iter(threads.into_iter().map(|thread| -> Result<CallOutcome> {
                thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }))
        });
        let (mut returns, mut failed) = (Map::new(), Vec::<&str>::new());
        for ((id, _), outcome) in calls.iter().zip(outcomes) {
            let (value, succeeded) = match outcome {
                Ok(outcome) => judge(outcome.verdict),
                Err(error) => (format!("{error:#}").into(), false),
            };
            failed.extend((!succeeded).then_some(id.as_str()));
            returns.insert(id.clone(), value);
        }
        let outcome = match failed[..] {
            [] => Outcome::unchanged("All runner functions executed successfully."),
            [one] => Outcome::failed(format!("Runner {one} failed.")),
            _ => Outcome::failed(format!("Runners {} failed.", failed.join(", "))),
        };
        // As in Salt, orchestrations report only their steps' changes.
        if failed.is_empty() && returns.values().all(|it| it["outputter"] == "highstate") {
            let changes = returns.iter().map(|(id, it)| (id, changes_in(&it["data"])));
            let changes = Map::from_iter(changes.filter(|(_, it)| python::is_true(it)));
            return Ok(outcome.with_changes(changes));
        }
        Ok(outcome.with_changes(json!({"ret": returns})))
    }
}

impl ParallelRunners {
    /// Each runner's id and call.
    pub(super) fn calls(&self) -> Result<Vec<(String, Call)>> {
        let runners = match &self.runners {
            Value::String(name) => Map::from_iter([(name.clone(), Value::Null)]),
            Value::Object(runners) => runners.clone(),
            _ => bail!("`runners` takes a map of runners, or the name of one"),
        };
        ensure!(
            runners.len() <= MAX_PARALLEL,
            "`runners` has more than the limit of {MAX_PARALLEL}"
        );
        let mut calls = Vec::new();
        for (id, lines) in &runners {
            let mut given = Map::new();
            let lines = lines.as_array().map_or(std::slice::from_ref(lines), Vec::as_slice);
            for line in lines.iter().filter(|line| !line.is_null()) {
                given
                    .extend(line.as_object().cloned().context("an argument is not `NAME: VALUE`")?);
            }
            let Listed { name, arg, kwarg } = bind_named(id.as_str(), &given)?;
            let name = name.unwrap_or_else(|| id.to_string());
            calls
                .push((id.to_string(), salt_arguments::call(name, arg.unwrap_or_default(), kwarg)));
        }
        Ok(calls)
    }
}

/// The call of a `salt.runner` or `salt.wheel`.
pub(super) fn call_of(chunk: &Chunk) -> Result<Call> {
    let mut arguments = chunk.arguments.clone();
    arguments.retain(|name, _| !brine_states::is_engine_argument(name.as_str()));
    call(&arguments, Some(chunk))
}

fn call(arguments: &Map, chunk: Option<&Chunk>) -> Result<Call> {
    let mut keywords = arguments.clone();
    let name = python::text(&keywords.remove("name").unwrap_or_default());
    ensure!(name.contains('.') || name == "status", "`name` must be a function, such as manage.up");
    let arg = match keywords.remove("arg").unwrap_or_default() {
        Value::Null => Vec::new(),
        Value::Array(arg) => arg,
        one => vec![one],
    };
    match keywords.remove("kwarg").unwrap_or_default() {
        Value::Null => {}
        Value::Object(kwarg) => keywords.extend(kwarg),
        _ => bail!("`kwarg` takes a map"),
    }
    if let Some(chunk) = chunk.filter(|chunk| chunk.names_environment) {
        keywords.insert("saltenv", chunk.environment.as_str().into());
    }
    Ok(salt_arguments::call(name, arg, Some(keywords)))
}

fn perform(
    kind: &str,
    arguments: &Map,
    context: &Context<'_, Step>,
    start: fn(&Step, &str, &Call) -> Result<CallOutcome>,
) -> Result<Outcome> {
    let call = call(arguments, Some(context.chunk))?;
    let subject = format!("{kind} function '{}'", call.function);
    if context.test {
        return Ok(Outcome::would_change(format!("{subject} would be executed."), Value::Null));
    }
    let CallOutcome { jid, verdict } = start(context.host, "call", &call)?;
    context.host.report_jid(jid);
    if let Verdict::Unknown(why) = &verdict {
        return Ok(Outcome::failed(format!("The outcome of {subject} is unknown: {why}")));
    }
    let (value, succeeded) = judge(verdict);
    let outcome = match succeeded {
        true => Outcome::unchanged(format!("{subject} executed.")),
        false => Outcome::failed(format!("{subject} failed.")),
    };
    Ok(outcome.with_changes(json!({"return": value})))
}

/// The call's return or why it has none, and whether it has succeeded.
fn judge(verdict: Verdict) -> (Value, bool) {
    match verdict {
        Verdict::Returned { retcode, value } => {
            let has_failed_steps =
                value["outputter"] == "highstate" && python::is_true(&value["retcode"]);
            let succeeded = retcode == 0 && !has_failed_steps && value.get("Error").is_none();
            (value, succeeded)
        }
        Verdict::NotRun(why) => (format!("It did not run: {why}").into(), false),
        Verdict::Unknown(why) => (format!("Its outcome is unknown: {why}").into(), false),
        Verdict::Skipped => (Value::Null, false),
    }
}

/// The changes of the states within a value, under the keys that lead to them.
fn changes_in(value: &Value) -> Value {
    match value.get("changes") {
        Some(changes) if changes["out"] == "highstate" => changes["ret"].clone(),
        Some(changes) => changes.clone(),
        None => {
            let inner = value.as_object().into_iter().flatten();
            let inner = inner.map(|(key, value)| (key, changes_in(value)));
            Map::from_iter(inner.filter(|(_, changes)| python::is_true(changes))).into()
        }
    }
}
