//! The `state.*` functions that compile or apply states.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brine_matchers::Pattern;
use brine_runtime::arguments::{self, Keywords, Rest};
use brine_runtime::config::OneOrMany;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Return;
use brine_sls::data::text;
use brine_sls::render::sls_names;
use brine_states::{Options, Runtime, Selection, StateCommand};
use brine_wire::value::{Map, Value};

use super::runtime::not_run;
use super::{lock, resources, sync};
use crate::exec::{BlockingContext, CallContext, PILLAR_FAILURE, SnapshotError, functions};

/// Names, as a list or a comma-separated string.
type Names = OneOrMany<String>;

/// The options that can follow a function's own arguments by position, in Salt's order.
const QUEUE: &[&str] = &["queue"];
const TEST_QUEUE: &[&str] = &["test", "queue"];
const TEST_QUEUE_EVENTS: &[&str] = &["test", "queue", "state_events"];
const SLS_OPTIONS: &[&str] = &["test", "exclude", "queue", "sync_mods", "state_events"];

/// The keywords of `state.single` that are options of the run. The others belong to the state.
const SINGLE_OPTIONS: &[&str] =
    &["concurrent", "failhard", "mock", "pillar", "pillarenv", "queue", "saltenv", "test"];

functions! {
    /// Applies the named SLS files, or else the highstate. Its keywords are test, pillar, saltenv,
    /// pillarenv, exclude, whitelist, failhard, queue, concurrent, mock, terse and sync_mods.
    async "state.apply"(ctx, mods: Option<Names>, kwargs: Keywords) -> Return {
        run(StateCommand::Apply(mods.map_or(Selection::Top, named)), kwargs, ctx).await
    }

    /// Applies high data, such as state.show_sls returns. It takes the keywords of state.apply.
    async "state.high"(ctx, data: Value, args: Rest, kwargs: Keywords) -> Return {
        let command = StateCommand::Apply(Selection::Data(data));
        run(command, keywords(TEST_QUEUE, args, kwargs)?, ctx).await
    }

    /// Applies every SLS that the top file assigns to this minion. It takes the keywords of
    /// state.apply.
    async "state.highstate"(ctx, args: Rest, kwargs: Keywords) -> Return {
        let command = StateCommand::Apply(Selection::Top);
        run(command, keywords(TEST_QUEUE_EVENTS, args, kwargs)?, ctx).await
    }

    /// Returns whether SLS files declare all of these ids. It takes the keywords of state.apply.
    async "state.id_exists"(ctx, ids: Names, mods: Names, args: Rest, kwargs: Keywords) -> Return {
        let command = StateCommand::HasIds(split(ids), named(mods));
        run(command, keywords(TEST_QUEUE, args, kwargs)?, ctx).await
    }

    /// Applies one state, given as a map of `state`, `fun`, `name` and its arguments, and returns
    /// its result. It takes the keywords of state.apply.
    async "state.low"(ctx, data: Map, args: Rest, kwargs: Keywords) -> Return {
        let mut options = options(keywords(QUEUE, args, kwargs)?, &ctx)?;
        options.returns_unchanged = true;
        let command = StateCommand::Apply(low_state(data)?);
        run_command(command, options, ctx, |outcome, _, _| {
            let only = outcome.value.as_object().and_then(|results| results.values().next());
            outcome.value = only.cloned().unwrap_or_default();
            Ok(())
        })
        .await
    }

    /// Shows the states that the top file assigns to this minion. It takes the keywords of
    /// state.apply.
    async "state.show_highstate"(ctx, args: Rest, kwargs: Keywords) -> Return {
        run(StateCommand::ShowHigh(Selection::Top), keywords(QUEUE, args, kwargs)?, ctx).await
    }

    /// Lists the states of SLS files in the order in which they would run. It takes the keywords of
    /// state.apply.
    async "state.show_low_sls"(ctx, mods: Names, args: Rest, kwargs: Keywords) -> Return {
        run(StateCommand::ShowLow(named(mods)), keywords(TEST_QUEUE, args, kwargs)?, ctx).await
    }

    /// Lists this minion's states in the order in which they would run. It takes the keywords of
    /// state.apply.
    async "state.show_lowstate"(ctx, args: Rest, kwargs: Keywords) -> Return {
        run(StateCommand::ShowLow(Selection::Top), keywords(QUEUE, args, kwargs)?, ctx).await
    }

    /// Shows the states of SLS files, and of those that they include. It takes the keywords of
    /// state.apply.
    async "state.show_sls"(ctx, mods: Names, args: Rest, kwargs: Keywords) -> Return {
        run(StateCommand::ShowHigh(named(mods)), keywords(TEST_QUEUE, args, kwargs)?, ctx).await
    }

    /// Lists the SLS names of each environment that the top file does and does not assign to this
    /// minion. It takes the keywords of state.apply.
    async "state.show_state_usage"(ctx, args: Rest, kwargs: Keywords) -> Return {
        run(StateCommand::ShowUsage, keywords(QUEUE, args, kwargs)?, ctx).await
    }

    /// Lists the SLS files whose states a highstate would run, in that order. It takes the keywords
    /// of state.apply.
    async "state.show_states"(ctx, args: Rest, kwargs: Keywords) -> Return {
        run(StateCommand::ShowStates, keywords(QUEUE, args, kwargs)?, ctx).await
    }

    /// Shows the SLS names that the top file assigns to this minion, by environment. It takes the
    /// keywords of state.apply.
    async "state.show_top"(ctx, args: Rest, kwargs: Keywords) -> Return {
        run(StateCommand::ShowTop, keywords(QUEUE, args, kwargs)?, ctx).await
    }

    /// Applies one state, such as `file.absent /tmp/old`. Keywords are its arguments, except test,
    /// pillar, saltenv, pillarenv, failhard, queue, concurrent and mock.
    async "state.single"(ctx, fun: String, name: String, args: Rest, kwargs: Keywords) -> Return {
        let Keywords(given) = keywords(TEST_QUEUE, args, kwargs)?;
        let (given, arguments): (Vec<_>, Vec<_>) =
            given.into_iter().partition(|it| SINGLE_OPTIONS.contains(&it.0.as_str()));
        ensure!(fun.contains('.'), "`fun` must be a state function, such as file.managed");
        let arguments = arguments.into_iter().map(|(name, it)| (name, it.value)).collect();
        run(StateCommand::Apply(one_state(name, fun, arguments)), Keywords(given), ctx).await
    }

    /// Applies the named SLS files. It takes the keywords of state.apply.
    async "state.sls"(ctx, mods: Names, args: Rest, kwargs: Keywords) -> Return {
        run(StateCommand::Apply(named(mods)), keywords(SLS_OPTIONS, args, kwargs)?, ctx).await
    }

    /// Returns whether every one of these SLS names or globs has a file, without rendering it.
    /// Templates can call it. Its keyword is saltenv.
    "state.sls_exists"(ctx, mods: Names, args: Rest, kwargs: Keywords) {
        let options = options(keywords(TEST_QUEUE, args, kwargs)?, &ctx.call_ctx)?;
        // The run's environment takes precedence over the setting.
        let names = sls_names(&ctx.list_files(options.saltenv(&Default::default()))?);
        Ok(split(mods).iter().all(|wanted| {
            let glob = Pattern::glob(&wanted.replace('/', "."));
            let is_match = |name: &str| matches!(glob.matches(name), Ok(true));
            let is_init = |name: &str| wanted.strip_suffix(".init") == Some(name);
            names.iter().any(|name| is_match(name) || is_init(name))
        }))
    }

    /// Applies one state id from SLS files, after its requisites. It takes the keywords of
    /// state.apply.
    async "state.sls_id"(ctx, id_: String, mods: Names, args: Rest, kwargs: Keywords) -> Return {
        let command = StateCommand::ApplyId(id_, named(mods));
        run(command, keywords(TEST_QUEUE_EVENTS, args, kwargs)?, ctx).await
    }

    /// Applies an SLS file on this host's disk, and adds `.sls` to its path if necessary. It takes
    /// the keywords of state.apply.
    async "state.template"(ctx, tem: String, args: Rest, kwargs: Keywords) -> Return {
        let path = if tem.ends_with(".sls") { tem } else { tem + ".sls" };
        let read = move || -> Result<Selection> {
            let bytes = std::fs::read(&path).with_context(|| format!("cannot read {path}"))?;
            Ok(Selection::Source { path, bytes })
        };
        run(StateCommand::Apply(blocking(read).await?), keywords(QUEUE, args, kwargs)?, ctx).await
    }

    /// Applies the text of an SLS file. It takes the keywords of state.apply.
    async "state.template_str"(ctx, tem: String, args: Rest, kwargs: Keywords) -> Return {
        let source = Selection::Source { path: "<template>".into(), bytes: tem.into() };
        run(StateCommand::Apply(source), keywords(QUEUE, args, kwargs)?, ctx).await
    }

    /// The same as state.apply with test=True.
    async "state.test"(ctx, mods: Option<Names>, kwargs: Keywords) -> Return {
        let mut options = options(kwargs, &ctx)?;
        options.test = Some(true);
        let command = StateCommand::Apply(mods.map_or(Selection::Top, named));
        run_command(command, options, ctx, |_, _, _| Ok(())).await
    }

    /// Applies the highstate of another top file, given by its path on the file server. It takes
    /// the keywords of state.apply.
    async "state.top"(ctx, topfn: String, args: Rest, kwargs: Keywords) -> Return {
        let mut options = options(keywords(TEST_QUEUE, args, kwargs)?, &ctx)?;
        options.top_file = Some(topfn);
        run_command(StateCommand::Apply(Selection::Top), options, ctx, |_, _, _| Ok(())).await
    }
}

fn one_state(id: String, function: String, arguments: Map) -> Selection {
    let lines = arguments.into_iter().map(|argument| Value::from_iter([argument]));
    let state = Value::from_iter([(function, Value::from_iter(lines))]);
    Selection::Data(Value::from_iter([(id, state)]))
}

/// Reads one chunk in the form that `state.show_lowstate` returns.
fn low_state(mut data: Map) -> Result<Selection> {
    let required = |key: &str| {
        let value = data[key].as_str().map(str::to_owned);
        value.with_context(|| format!("the low data has no `{key}`"))
    };
    let function = format!("{}.{}", required("state")?, required("fun")?);
    let id = required("__id__").or(required("name"))?;
    if let Some(environment) = data.remove("__env__") {
        data.entry("saltenv").or_insert(environment);
    }
    data.retain(|key, _| key != "state" && key != "fun" && !key.starts_with("__"));
    Ok(one_state(id, function, data))
}

fn split(OneOrMany(names): Names) -> Vec<String> {
    names.iter().flat_map(|it| it.split(',')).map(|it| it.trim().to_owned()).collect()
}

fn named(mods: Names) -> Selection {
    Selection::Named(split(mods))
}

/// Adds the positional arguments to the keywords, under these names.
fn keywords(names: &[&str], Rest(args): Rest, Keywords(mut kwargs): Keywords) -> Result<Keywords> {
    ensure!(args.len() <= names.len(), "there are too many positional arguments");
    for (&name, argument) in names.iter().zip(args) {
        ensure!(kwargs.iter().all(|(given, _)| given != name), "`{name}` is given twice");
        // Otherwise `state.sls a b`, a common mistake for `a,b`, would be a silent test run of `a`.
        ensure!(
            !["test", "queue"].contains(&name) || !argument.value.is_string(),
            "the positional argument `{name}` takes True or False; separate names with commas"
        );
        kwargs.push((name.into(), argument));
    }
    Ok(Keywords(kwargs))
}

pub(crate) fn options(Keywords(given): Keywords, ctx: &CallContext) -> Result<Options> {
    let given = given.into_iter().filter(|(_, argument)| !argument.value.is_null()).map(
        |(name, argument)| {
            // An environment name such as 1.10 must stay a string.
            let value = if name.ends_with("env") { text(&argument).into() } else { argument.value };
            (name, value)
        },
    );
    let options: Options = arguments::bind_named(ctx.function_name(), &Map::from_iter(given))?;
    options.check().map(|()| options)
}

async fn run(command: StateCommand, kwargs: Keywords, ctx: CallContext) -> Result<Return> {
    run_command(command, options(kwargs, &ctx)?, ctx, |_, _, _| Ok(())).await
}

/// Runs a state command. `amend` may add to its return, given the run's pillar. As in Salt, errors
/// that prevent the run are returned as a list of messages.
pub(crate) async fn run_command(
    command: StateCommand,
    options: Options,
    ctx: CallContext,
    amend: fn(&mut Return, &CallContext, &Map) -> Result<()>,
) -> Result<Return> {
    // Fail outright, since a template would mistake that list for a result.
    ensure!(ctx.snapshot.is_none(), "state.* cannot be called from within a state run");
    if ctx.managed().is_some() {
        let mut outcome = resources::run_command(command, options, ctx.clone()).await?;
        // An error that kept the run from starting is a list, and is not amended.
        if outcome.value.is_object() {
            amend(&mut outcome, &ctx, &Map::new())?;
        }
        return Ok(outcome);
    }
    let state_lock = match command.applies_states() && !options.concurrent {
        true => match lock::acquire(&ctx, options.queues(&ctx.settings.states)).await {
            Ok(state_lock) => Some(state_lock),
            Err(error) => return Ok(not_run(vec![format!("{error:#}")], 1)),
        },
        false => None,
    };
    let run = move |ctx: &BlockingContext| {
        // The thread owns the lock, because it outlives a killed job.
        let _state_lock = state_lock;
        let settings = &ctx.call_ctx.settings.states;
        let runtime = match sync::open_run(ctx, &command, &options) {
            Ok(runtime) => Arc::new(runtime),
            Err(error @ SnapshotError::NoPillar(_)) => {
                return Ok(not_run(vec![error.to_string()], PILLAR_FAILURE));
            }
            Err(SnapshotError::Other(error)) => return Ok(not_run(vec![format!("{error:#}")], 1)),
        };
        match brine_states::execute(&command, &options, settings, runtime.clone()) {
            Ok(mut outcome) => {
                add_warnings(&command, &mut outcome.value, runtime.warnings());
                amend(&mut outcome, &runtime.ctx.call_ctx, (*runtime.pillar()).as_ref())
                    .map(|()| outcome)
            }
            Err(error) => Ok(not_run(error.into_messages(), 1)),
        }
    };
    ctx.blocking(run).await
}

/// Reports the warnings about a whole run with its first state, or in the report of a check.
fn add_warnings(command: &StateCommand, value: &mut Value, warnings: Vec<String>) {
    if matches!(command, StateCommand::Check) {
        // The check has seen other grains than a run with working modules would.
        let own = value["unchecked"].as_array().cloned().unwrap_or_default();
        value["unchecked"] = own.into_iter().chain(warnings.into_iter().map(Value::from)).collect();
    } else if command.applies_states()
        && !warnings.is_empty()
        && let Value::Object(results) = value
        && let Some(first) = results.values_mut().find(|result| result.is_object())
    {
        let own = first["warnings"].as_array().cloned().unwrap_or_default();
        first["warnings"] = warnings.into_iter().map(Value::from).chain(own).collect();
    }
}
