//! The state system: applies a tree of SLS files to the host.
//!
//! A run reads a snapshot of its pillar and files through a `loader`. The `top` file selects SLS
//! files, which `compile` turns into a plan without touching the host. `run` executes the plan step
//! by step, and calls the state functions in `modules`.

mod check;
mod check_settings;
mod compile;
mod context;
mod loader;
mod lock;
mod marker;
mod modules;
mod report;
mod run;
mod state;
mod top;

use std::sync::Arc;

use anyhow::{Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_wire::value::{Map, Value, json};
pub(crate) use compile::CompileErrors;
use compile::{HighState, Plan};
pub(crate) use context::Context;
use loader::SlsLoader;
pub(crate) use lock::activity;
pub(crate) use marker::RunMarker;
pub(crate) use modules::functions;
pub(crate) use report::Report;
use serde::Deserialize;
pub(crate) use state::{Outcome, State, StateFunction};

use crate::modules::{BlockingContext, CallContext, Return};

/// Salt's return code for a run in which a state failed.
const STATE_FAILURE: i32 = 2;

brine_runtime::settings! {
    pub(crate) struct StateSettings {
        /// The only file server environment to use. The default is base, or all environments for a
        /// highstate.
        saltenv: Option<String> = None,
        /// The only environment whose top file is used.
        state_top_saltenv: Option<String> = None,
        /// Take the pillar from the environment that the files come from.
        pillarenv_from_saltenv: bool = false,
        /// Run states in test mode, unless a call says test=False.
        test: bool = false,
        /// End a run at the first state that fails.
        failhard: bool = false,
        /// Queue a run behind one that is in progress, unless a call says queue=False.
        state_queue: bool = false,
    }
}

pub(crate) enum StateCommand {
    Apply(Selection),
    ApplyId(String, Selection),
    ShowHigh(Selection),
    ShowLow(Selection),
    ShowTop,
    Check,
}

pub(crate) enum Selection {
    Top,
    /// SLS names, or globs of them.
    Named(Vec<String>),
    /// High data passed in the call, as an SLS would render it.
    Data(Value),
}

/// The keyword arguments of `state.*`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    pub(crate) test: Option<bool>,
    pillar: Map,
    saltenv: Option<String>,
    pillarenv: Option<String>,
    exclude: OneOrMany<Value>,
    failhard: Option<bool>,
    queue: Option<Value>,
}

/// Runs a `state.*` command. An error means that no state has run, unless the job was stopped.
pub(crate) async fn run(
    command: StateCommand,
    options: Options,
    call_ctx: CallContext,
) -> Result<Return> {
    let queue = options.queue.as_ref().map_or(call_ctx.config.states.state_queue, python::is_true);
    let state_lock = match command {
        StateCommand::Apply(_) | StateCommand::ApplyId(..) => {
            Some(lock::acquire(&call_ctx, queue).await?)
        }
        _ => None,
    };
    // The thread owns the lock, because it outlives a killed job.
    call_ctx
        .ctx(move |exec_ctx| {
            let _state_lock = state_lock;
            run_blocking(command, options, exec_ctx)
        })
        .await
}

fn run_blocking(
    command: StateCommand,
    options: Options,
    exec_ctx: &BlockingContext,
) -> Result<Return> {
    let settings = &exec_ctx.call_ctx.config.states;
    let saltenv = options.saltenv.or_else(|| settings.saltenv.clone());
    let pillarenv =
        options.pillarenv.or(saltenv.clone().filter(|_| settings.pillarenv_from_saltenv));
    let is_named = matches!(
        &command,
        StateCommand::Apply(it) | StateCommand::ApplyId(_, it) | StateCommand::ShowHigh(it) | StateCommand::ShowLow(it)
            if matches!(it, Selection::Named(_))
    );
    let saltenv = saltenv.or_else(|| is_named.then(|| "base".into()));
    let exec_ctx =
        exec_ctx.with_snapshot(saltenv, pillarenv.as_deref(), &options.pillar, options.test)?;
    let mut loader = SlsLoader::new(&exec_ctx, Arc::new(exec_ctx.clone()))?;
    let failhard = options.failhard.unwrap_or(settings.failhard);

    let collect = |selection: &Selection| {
        let mut high = match selection {
            Selection::Top => HighState::collect(&loader, &top::select(&loader)?),
            Selection::Named(names) => {
                ensure!(!names.is_empty(), "the list of SLS names is empty");
                HighState::collect(&loader, &[(loader.environment(), names.clone())])
            }
            Selection::Data(data) => HighState::from_data(data, &loader.environment()),
        }?;
        high.exclude(&options.exclude.0)?;
        anyhow::Ok(high)
    };
    let plan = match &command {
        StateCommand::Check => {
            return check::scan(&mut loader).map(|it| check_settings::add(&loader, it));
        }
        StateCommand::ShowTop => return Ok(Return::ok(Value::from_iter(top::select(&loader)?))),
        StateCommand::ShowHigh(selection) => return Ok(Return::ok(collect(selection)?.show())),
        StateCommand::ShowLow(selection) => {
            return Ok(Return::ok(Plan::compile(collect(selection)?)?.show()));
        }
        StateCommand::ApplyId(id, selection) => {
            Plan::compile(collect(selection)?)?.retain_id(id)?
        }
        StateCommand::Apply(selection) => match collect(selection) {
            Err(error) if error.is::<top::TopFileError>() => {
                return Ok(no_states(&format!("{error:#}")));
            }
            Ok(high) if high.is_empty() && matches!(selection, Selection::Top) => {
                return Ok(no_states("No top file gives this minion any state"));
            }
            high => Plan::compile(high?)?,
        },
    };
    let report = Report::from_options(&exec_ctx)?;
    let mut results = run::apply(&plan, &loader, failhard)?;
    report.trim(&plan, &mut results);
    let has_failed = results.values().any(|result| result["result"] == false);
    Ok(Return { value: results.into(), retcode: if has_failed { STATE_FAILURE } else { 0 } })
}

/// The failed state that Salt reports for a highstate with nothing to apply.
fn no_states(comment: &str) -> Return {
    let result = json!({
        "name": "No States", "result": false, "comment": comment, "changes": {}, "__run_num__": 0,
    });
    Return { value: json!({"no_|-states_|-states_|-None": result}), retcode: STATE_FAILURE }
}
