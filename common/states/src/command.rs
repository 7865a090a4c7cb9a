//! The `state.*` commands, from their options to their returns.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::compile::HighState;
use crate::error::StateError;
use crate::loader::SlsLoader;
use crate::report::ReportOptions;
use crate::runtime::Runtime;
use crate::{check, run, top};

/// Salt's return code for a run in which a state failed.
const STATE_FAILURE: i32 = 2;

brine_runtime::settings! {
    pub struct StateSettings {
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

pub enum StateCommand {
    Apply(Selection),
    ApplyId(String, Selection),
    ShowHigh(Selection),
    ShowLow(Selection),
    ShowTop,
    Check,
}

pub enum Selection {
    Top,
    /// SLS names, or globs of them.
    Named(Vec<String>),
    /// High data passed in the call, as an SLS would render it.
    Data(Value),
}

/// The keyword arguments of `state.*`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Options {
    pub test: Option<bool>,
    /// Merged over the pillar.
    pub pillar: Map,
    saltenv: Option<String>,
    pillarenv: Option<String>,
    exclude: OneOrMany<Value>,
    failhard: Option<bool>,
    queue: Option<Value>,
}

impl StateCommand {
    /// Whether the command runs states, as opposed to showing or checking them.
    pub fn applies_states(&self) -> bool {
        matches!(self, Self::Apply(_) | Self::ApplyId(..))
    }

    fn names_files(&self) -> bool {
        matches!(
            self,
            Self::Apply(it) | Self::ApplyId(_, it) | Self::ShowHigh(it) | Self::ShowLow(it)
                if matches!(it, Selection::Named(_))
        )
    }
}

impl Options {
    /// Whether the run waits for one that is in progress.
    pub fn queues(&self, settings: &StateSettings) -> bool {
        self.queue.as_ref().map_or(settings.state_queue, python::is_true)
    }

    /// The file environment that the run is restricted to, if any.
    pub fn saltenv(&self, command: &StateCommand, settings: &StateSettings) -> Option<String> {
        self.chosen_saltenv(settings).or_else(|| command.names_files().then(|| "base".into()))
    }

    /// The pillar environment that the run asks for, if any.
    pub fn pillarenv(&self, settings: &StateSettings) -> Option<String> {
        let saltenv = self.chosen_saltenv(settings).filter(|_| settings.pillarenv_from_saltenv);
        self.pillarenv.clone().or(saltenv)
    }

    fn chosen_saltenv(&self, settings: &StateSettings) -> Option<String> {
        self.saltenv.clone().or_else(|| settings.saltenv.clone())
    }
}

/// Runs a command, and blocks until it ends. An error means that no state has run, unless the run
/// was cancelled.
pub fn execute(
    command: &StateCommand,
    options: &Options,
    settings: &StateSettings,
    runtime: Arc<dyn Runtime>,
) -> Result<Return, StateError> {
    let mut loader = SlsLoader::new(runtime, settings.state_top_saltenv.clone());
    let collect = |selection: &Selection| -> Result<_, StateError> {
        let mut high = match selection {
            Selection::Top => HighState::collect(&loader, &top::select(&loader)?),
            Selection::Named(names) if names.is_empty() => {
                Err(anyhow!("the list of SLS names is empty").into())
            }
            Selection::Named(names) => {
                HighState::collect(&loader, &[(loader.environment(), names.clone())])
            }
            Selection::Data(data) => HighState::from_data(data, &loader.environment()),
        }?;
        high.exclude(&options.exclude.0)?;
        Ok(high)
    };
    let plan = match command {
        StateCommand::Check => return Ok(check::scan(&mut loader)?),
        StateCommand::ShowTop => return Ok(Return::ok(Value::from_iter(top::select(&loader)?))),
        StateCommand::ShowHigh(selection) => return Ok(Return::ok(collect(selection)?.show())),
        StateCommand::ShowLow(selection) => {
            return Ok(Return::ok(loader.compile(collect(selection)?)?.show()));
        }
        StateCommand::ApplyId(id, selection) => {
            loader.compile(collect(selection)?)?.retain_id(id)?
        }
        StateCommand::Apply(selection) => match collect(selection) {
            Err(error @ StateError::TopFile(_)) => return Ok(no_states(&error.to_string())),
            Ok(high) if high.is_empty() && matches!(selection, Selection::Top) => {
                return Ok(no_states("No top file gives this minion any state"));
            }
            high => loader.compile(high?)?,
        },
    };
    let report = ReportOptions::read(&*loader.runtime)?;
    let mut results = run::apply(&plan, &loader, options.failhard.unwrap_or(settings.failhard))?;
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
