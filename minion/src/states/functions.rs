//! `state.*`

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::{self, Keywords};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Return;
use brine_sls::data::text;
use brine_states::{Options, Runtime, Selection, StateCommand};
use brine_wire::value::{Map, Value};

use super::lock;
use super::runtime::HostRuntime;
use crate::exec::{BlockingContext, CallContext, PILLAR_FAILURE, SnapshotError, functions};

/// SLS names, as a list or a comma-separated string.
type Mods = OneOrMany<String>;

functions! {
    /// Applies the named SLS files, or else the highstate. Its keywords are test, pillar, saltenv,
    /// pillarenv, exclude, failhard and queue.
    async "state.apply"(ctx, mods: Option<Mods>, kwargs: Keywords) -> Return {
        run(StateCommand::Apply(mods.map_or(Selection::Top, named)), kwargs, ctx).await
    }

    /// Applies every SLS that the top file assigns to this minion. Its keywords are test, pillar,
    /// saltenv, pillarenv, exclude, failhard and queue.
    async "state.highstate"(ctx, kwargs: Keywords) -> Return {
        run(StateCommand::Apply(Selection::Top), kwargs, ctx).await
    }

    /// Shows the states that the top file assigns to this minion. Its keywords are test, pillar,
    /// saltenv, pillarenv, exclude, failhard and queue.
    async "state.show_highstate"(ctx, kwargs: Keywords) -> Return {
        run(StateCommand::ShowHigh(Selection::Top), kwargs, ctx).await
    }

    /// Lists the states of SLS files in the order in which they would run. Its keywords are test,
    /// pillar, saltenv, pillarenv, exclude, failhard and queue.
    async "state.show_low_sls"(ctx, mods: Mods, kwargs: Keywords) -> Return {
        run(StateCommand::ShowLow(named(mods)), kwargs, ctx).await
    }

    /// Lists this minion's states in the order in which they would run. Its keywords are test,
    /// pillar, saltenv, pillarenv, exclude, failhard and queue.
    async "state.show_lowstate"(ctx, kwargs: Keywords) -> Return {
        run(StateCommand::ShowLow(Selection::Top), kwargs, ctx).await
    }

    /// Shows the states of SLS files, and of those that they include. Its keywords are test,
    /// pillar, saltenv, pillarenv, exclude, failhard and queue.
    async "state.show_sls"(ctx, mods: Mods, kwargs: Keywords) -> Return {
        run(StateCommand::ShowHigh(named(mods)), kwargs, ctx).await
    }

    /// Shows the SLS names that the top file assigns to this minion, by environment. Its keywords
    /// are test, pillar, saltenv, pillarenv, exclude, failhard and queue.
    async "state.show_top"(ctx, kwargs: Keywords) -> Return {
        run(StateCommand::ShowTop, kwargs, ctx).await
    }

    /// Applies the named SLS files. Its keywords are test, pillar, saltenv, pillarenv, exclude,
    /// failhard and queue.
    async "state.sls"(ctx, mods: Mods, kwargs: Keywords) -> Return {
        run(StateCommand::Apply(named(mods)), kwargs, ctx).await
    }

    /// Applies one state id from SLS files, after its requisites. Its keywords are test, pillar,
    /// saltenv, pillarenv, exclude, failhard and queue.
    async "state.sls_id"(ctx, id_: String, mods: Mods, kwargs: Keywords) -> Return {
        run(StateCommand::ApplyId(id_, named(mods)), kwargs, ctx).await
    }

    /// Applies one state, such as `file.absent /tmp/old`. Keywords are its arguments, except those
    /// of state.apply.
    async "state.single"(ctx, fun: String, name: String, kwargs: Keywords) -> Return {
        let (sls, kwargs) = single_state(fun, name, kwargs)?;
        run(StateCommand::Apply(Selection::Data(sls)), kwargs, ctx).await
    }

    /// The same as state.apply with test=True.
    async "state.test"(ctx, mods: Option<Mods>, kwargs: Keywords) -> Return {
        let mut options = options(kwargs, &ctx)?;
        options.test = Some(true);
        let command = StateCommand::Apply(mods.map_or(Selection::Top, named));
        run_command(command, options, ctx, |_, _, _| Ok(())).await
    }
}

/// Returns an SLS with one state, and the keywords that are options of the run.
fn single_state(fun: String, name: String, kwargs: Keywords) -> Result<(Value, Keywords)> {
    let is_option = |name: &str| arguments::names::<Options>().contains(&name);
    let (given, state_args): (Vec<_>, Vec<_>) =
        kwargs.0.into_iter().partition(|it| is_option(&it.0));
    let state_args =
        state_args.into_iter().map(|(name, argument)| Value::from_iter([(name, argument.value)]));
    fun.split_once('.').context("`fun` must be a state function, such as file.managed")?;
    let state = Value::from_iter([(fun, Value::from_iter(state_args))]);
    Ok((Value::from_iter([(name, state)]), Keywords(given)))
}

fn named(OneOrMany(mods): Mods) -> Selection {
    Selection::Named(
        mods.iter().flat_map(|it| it.split(',')).map(|it| it.trim().to_owned()).collect(),
    )
}

pub(crate) fn options(Keywords(given): Keywords, ctx: &CallContext) -> Result<Options> {
    let given = given.into_iter().map(|(name, argument)| {
        // An environment name such as 1.10 must stay a string.
        let is_name = name.ends_with("env") && !argument.value.is_null();
        (name, if is_name { text(&argument).into() } else { argument.value })
    });
    Ok(arguments::bind_named(ctx.function_name(), &Map::from_iter(given))?)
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
    let state_lock = match command.applies_states() {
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
        let (saltenv, pillarenv) =
            (options.saltenv(&command, settings), options.pillarenv(settings));
        let runtime = match HostRuntime::open(ctx, saltenv, pillarenv.as_deref(), &options) {
            Ok(runtime) => Arc::new(runtime),
            Err(error @ SnapshotError::NoPillar(_)) => {
                return Ok(not_run(vec![error.to_string()], PILLAR_FAILURE));
            }
            Err(SnapshotError::Other(error)) => return Ok(not_run(vec![format!("{error:#}")], 1)),
        };
        match brine_states::execute(&command, &options, settings, runtime.clone()) {
            Ok(mut outcome) => {
                amend(&mut outcome, &ctx.call_ctx, runtime.pillar()).map(|()| outcome)
            }
            Err(error) => Ok(not_run(error.into_messages(), 1)),
        }
    };
    ctx.blocking(run).await
}

fn not_run(messages: Vec<String>, retcode: i32) -> Return {
    Return { value: messages.into(), retcode }
}
