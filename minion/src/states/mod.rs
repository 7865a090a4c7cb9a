//! States: from a tree of SLS files to a changed host.
//!
//! A run pins its pillar and files in a `library`. The `top` file selects SLS files, which `compile`
//! turns into a plan without touching the host. `run` then takes the plan step by step, and calls
//! the state functions in `modules`.

mod check;
mod check_settings;
mod compile;
mod context;
mod library;
mod lock;
mod mark;
mod modules;
mod report;
mod run;
mod state;
mod top;

use std::sync::Arc;

use anyhow::{Result, ensure};
use brine_common::config::OneOrMany;
use brine_common::python;
use brine_wire::value::{Map, Value, json};
pub(crate) use compile::Faults;
use compile::{High, Plan};
pub(crate) use context::Context;
use library::Library;
pub(crate) use lock::activity;
pub(crate) use mark::RunMark;
pub(crate) use modules::functions;
pub(crate) use report::Report;
use serde::Deserialize;
pub(crate) use state::{Outcome, State, StateFunction};

use crate::functions::{Host, Return, Work};

/// Salt's status for a run in which a state failed.
const STATE_FAILURE: i32 = 2;

brine_common::settings! {
    pub(crate) struct StateSettings {
        /// The only environment of files to use. The default is base, or for a highstate all.
        saltenv: Option<String> = None,
        /// The only environment whose top file counts.
        state_top_saltenv: Option<String> = None,
        /// Take the pillar from the environment that the files come from.
        pillarenv_from_saltenv: bool = false,
        /// Run states in test mode, unless a call says test=False.
        test: bool = false,
        /// End a run at the first state that fails.
        failhard: bool = false,
        /// Have a run wait for another to end, unless a call says queue=False.
        state_queue: bool = false,
    }
}

pub(crate) enum Goal {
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
    /// What an SLS would have rendered to.
    Given(Value),
}

/// The keywords of `state.*`.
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

/// An error means that no state has run, unless the job was stopped.
pub(crate) async fn pursue(goal: Goal, options: Options, host: Host) -> Result<Return> {
    let queue = options.queue.as_ref().map_or(host.config.states.state_queue, python::is_true);
    let turn = match goal {
        Goal::Apply(_) | Goal::ApplyId(..) => Some(lock::take_turn(&host, queue).await?),
        _ => None,
    };
    // The thread has the turn, since it outlives a job that is killed.
    host.work(move |work| {
        let _turn = turn;
        pursue_here(goal, options, work)
    })
    .await
}

fn pursue_here(goal: Goal, options: Options, work: &Work) -> Result<Return> {
    let settings = &work.host.config.states;
    let saltenv = options.saltenv.or_else(|| settings.saltenv.clone());
    let pillarenv =
        options.pillarenv.or(saltenv.clone().filter(|_| settings.pillarenv_from_saltenv));
    let is_named = matches!(
        &goal,
        Goal::Apply(it) | Goal::ApplyId(_, it) | Goal::ShowHigh(it) | Goal::ShowLow(it)
            if matches!(it, Selection::Named(_))
    );
    let saltenv = saltenv.or_else(|| is_named.then(|| "base".into()));
    let work = work.pin(saltenv, pillarenv.as_deref(), &options.pillar, options.test)?;
    let mut library = Library::new(&work, Arc::new(work.clone()))?;
    let failhard = options.failhard.unwrap_or(settings.failhard);

    let gather = |selection: &Selection| {
        let mut high = match selection {
            Selection::Top => High::gather(&library, &top::select(&library)?),
            Selection::Named(names) => {
                ensure!(!names.is_empty(), "the list of SLS names is empty");
                High::gather(&library, &[(library.environment(), names.clone())])
            }
            Selection::Given(data) => High::of(data, &library.environment()),
        }?;
        high.exclude(&options.exclude.0)?;
        anyhow::Ok(high)
    };
    let plan = match &goal {
        Goal::Check => {
            return check::survey(&mut library).map(|it| check_settings::add(&library, it));
        }
        Goal::ShowTop => return Ok(Return::ok(Value::from_iter(top::select(&library)?))),
        Goal::ShowHigh(selection) => return Ok(Return::ok(gather(selection)?.show())),
        Goal::ShowLow(selection) => return Ok(Return::ok(Plan::of(gather(selection)?)?.show())),
        Goal::ApplyId(id, selection) => Plan::of(gather(selection)?)?.only(id)?,
        Goal::Apply(selection) => match gather(selection) {
            Err(error) if error.is::<top::BadTop>() => return Ok(no_states(&format!("{error:#}"))),
            Ok(high) if high.is_empty() && matches!(selection, Selection::Top) => {
                return Ok(no_states("No top file gives this minion any state"));
            }
            high => Plan::of(high?)?,
        },
    };
    let report = Report::chosen(&work)?;
    let mut results = run::apply(&plan, &library, failhard)?;
    report.trim(&plan, &mut results);
    let has_failed = results.values().any(|result| result["result"] == false);
    Ok(Return { value: results.into(), retcode: if has_failed { STATE_FAILURE } else { 0 } })
}

/// Salt reports a highstate that has nothing to go by as this failed state.
fn no_states(comment: &str) -> Return {
    let result = json!({
        "name": "No States", "result": false, "comment": comment, "changes": {}, "__run_num__": 0,
    });
    Return { value: json!({"no_|-states_|-states_|-None": result}), retcode: STATE_FAILURE }
}
