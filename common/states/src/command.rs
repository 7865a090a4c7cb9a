//! The `state.*` commands, from their options to their returns.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use brine_runtime::function::Return;
use brine_wire::value::{Map, Value, json};
use indexmap::IndexSet;

use crate::compile::{Chunk, HighState, Plan, SlsSource};
use crate::compiled_run::{CompiledRun, RunOptions};
use crate::disabled::Disabled;
use crate::error::StateError;
use crate::loader::SlsLoader;
use crate::options::{Options, StateSettings};
use crate::report::ReportOptions;
use crate::runtime::Runtime;
use crate::{check, run, top};

/// Salt's return code for a run in which a state failed.
const STATE_FAILURE: i32 = 2;

pub enum StateCommand {
    Apply(Selection),
    ApplyId(String, Selection),
    /// Whether all of these ids are declared.
    HasIds(Vec<String>, Selection),
    ShowHigh(Selection),
    ShowLow(Selection),
    /// The names of the highstate's SLS files that have states, in run order.
    ShowStates,
    ShowTop,
    /// The SLS names that the top file assigns and those that it does not.
    ShowUsage,
    Check,
}

pub enum Selection {
    Top,
    /// SLS names, or globs of them.
    Named(Vec<String>),
    /// High data passed in the call, as an SLS would render it.
    Data(Value),
    /// The source of an SLS that is not on the file server. `path` names it in errors.
    Source {
        path: String,
        bytes: Vec<u8>,
    },
}

impl StateCommand {
    /// Whether the command runs states, as opposed to showing or checking them.
    pub fn applies_states(&self) -> bool {
        matches!(self, Self::Apply(_) | Self::ApplyId(..))
    }

    /// The SLS files that the command reads, unless it always reads the top file or every file.
    pub fn selection(&self) -> Option<&Selection> {
        match self {
            Self::Apply(it) | Self::ApplyId(_, it) | Self::HasIds(_, it) => Some(it),
            Self::ShowHigh(it) | Self::ShowLow(it) => Some(it),
            Self::ShowStates | Self::ShowTop | Self::ShowUsage | Self::Check => None,
        }
    }

    /// The file environment that the run is restricted to, if any.
    pub fn saltenv(&self, options: &Options, settings: &StateSettings) -> Option<String> {
        let names_files = matches!(self.selection(), Some(Selection::Named(_)));
        options.saltenv(settings).or_else(|| names_files.then(|| "base".into()))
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
    let (mut tree, disabled) = (runtime.tree_settings(), Disabled::read(&*runtime.grains()?));
    tree.state_top = options.top_file.clone().unwrap_or(tree.state_top);
    let mut loader = SlsLoader::new(runtime, tree);
    let collect = |selection: &Selection| collect(&loader, selection, options);
    let plan = match command {
        StateCommand::Check => return Ok(check::scan(&mut loader, options)?),
        StateCommand::ShowTop => return Ok(Return::ok(Value::from_iter(top::select(&loader)?))),
        StateCommand::ShowUsage => return Ok(Return::ok(usage(&loader)?)),
        StateCommand::ShowHigh(selection) => return Ok(Return::ok(collect(selection)?.show())),
        StateCommand::ShowLow(selection) => {
            return Ok(Return::ok(loader.compile(collect(selection)?)?.show()));
        }
        StateCommand::ShowStates => {
            let plan = loader.compile(collect(&Selection::Top)?)?;
            let steps = plan.steps.iter().filter(|step| !step.is_probe);
            let names = IndexSet::<&str>::from_iter(steps.map(|it| &*plan.chunks[it.chunk].sls));
            return Ok(Return::ok(Value::from_iter(names)));
        }
        StateCommand::HasIds(ids, selection) => {
            let chunks = loader.compile(collect(selection)?)?.chunks;
            return Ok(Return::ok(ids.iter().all(|id| chunks.iter().any(|it| it.id == *id))));
        }
        StateCommand::ApplyId(id, selection) => {
            loader.compile(collect(selection)?)?.retain_id(id)?
        }
        StateCommand::Apply(Selection::Top) if disabled.has_highstate() => {
            let name = "The highstate is disabled; to allow it, run state.enable highstate";
            let value = json!({"name": name, "result": false, "comment": "Disabled"});
            return Ok(Return { value, retcode: 1 });
        }
        StateCommand::Apply(Selection::Named(names)) if !disabled.sls_errors(names).is_empty() => {
            return Err(StateError::Compile(disabled.sls_errors(names)));
        }
        StateCommand::Apply(selection) => match collect(selection) {
            Err(error @ StateError::TopFile(_)) => return Ok(no_states(&error.to_string())),
            Ok(high) if high.is_empty() && matches!(selection, Selection::Top) => {
                return Ok(no_states("No top file gives this minion any state"));
            }
            high => loader.compile(high?)?,
        },
    };
    let run = CompiledRun::new(plan, options, settings, disabled.0);
    Ok(loader.runtime.apply_elsewhere(&run).unwrap_or_else(|| run.apply_with(&loader))?)
}

/// Compiles a run, to apply later. No grain disables any of its states.
pub fn compile(
    selection: &Selection,
    options: &Options,
    settings: &StateSettings,
    runtime: Arc<dyn Runtime>,
) -> Result<CompiledRun, StateError> {
    let tree = runtime.tree_settings();
    let loader = SlsLoader::new(runtime, tree);
    let plan = loader.compile(collect(&loader, selection, options)?)?;
    Ok(CompiledRun::new(plan, options, settings, Vec::new()))
}

impl CompiledRun {
    fn new(plan: Plan, options: &Options, settings: &StateSettings, disabled: Vec<String>) -> Self {
        Self {
            plan,
            options: RunOptions {
                failhard: options.failhard.unwrap_or(settings.failhard),
                mock: options.mock,
                max_parallel: settings.state_max_parallel,
                disabled,
            },
            terse: options.terse,
            returns_unchanged: options.returns_unchanged,
        }
    }

    /// Binds a state's arguments without applying it. Returns the names of those that are ignored.
    /// `check_function` gets each function that its guards and slots call.
    pub fn check_state<'a>(
        chunk: &'a Chunk,
        runtime: &dyn Runtime,
        check_function: &dyn Fn(&str) -> Result<()>,
    ) -> Result<Vec<&'a str>> {
        let bound = run::BoundChunk::new(chunk, runtime)?;
        let called = bound.guards.functions.iter().chain(&bound.slot_functions);
        called.map(String::as_str).try_for_each(check_function)?;
        let function = runtime.find_state(&chunk.full_function())?;
        Ok(run::ignored(chunk, &*function).into_iter().map(|(name, _)| name).collect())
    }

    /// Applies a run that another process has compiled. Blocks until it ends.
    pub fn apply(&self, runtime: Arc<dyn Runtime>) -> Result<Return> {
        let tree = runtime.tree_settings();
        self.apply_with(&SlsLoader::new(runtime, tree))
    }

    fn apply_with(&self, loader: &SlsLoader) -> Result<Return> {
        let mut report = ReportOptions::read(&*loader.runtime)?;
        report.state_data = self.terse.then(|| "terse".into()).or(report.state_data);
        if self.returns_unchanged {
            report.state_data = None;
        }
        let mut results = run::apply(&self.plan, loader, &self.options)?;
        let retcode = if has_failed(&self.plan, &results) { STATE_FAILURE } else { 0 };
        report.trim(&self.plan, &mut results);
        Ok(Return { value: results.into(), retcode })
    }
}

/// A failure does not count if it has handlers with `onfail_stop: False`, and they all succeeded.
fn has_failed(plan: &Plan, results: &Map) -> bool {
    results.iter().filter(|(_, result)| result["result"] == false).any(|(tag, _)| {
        let handlers = plan.onfail_handlers(tag);
        handlers.is_empty() || handlers.iter().any(|it| results[&*it.tag()]["result"] != true)
    })
}

fn collect(
    loader: &SlsLoader,
    selection: &Selection,
    options: &Options,
) -> Result<HighState, StateError> {
    let mut high = match selection {
        Selection::Top => {
            let mut selected =
                options.top_selection.clone().map_or_else(|| top::select(loader), Ok)?;
            let allowed = Vec::from_iter(options.whitelist.0.iter().flat_map(|it| it.split(',')));
            for (_, names) in selected.iter_mut().filter(|_| !allowed.is_empty()) {
                names.retain(|name| allowed.contains(&name.as_str()));
            }
            HighState::collect(loader, &selected)
        }
        Selection::Named(names) if names.is_empty() => {
            Err(anyhow!("the list of SLS names is empty").into())
        }
        Selection::Named(names) => {
            HighState::collect(loader, &[(loader.environment(), names.clone())])
        }
        Selection::Data(data) => HighState::from_data(data, &loader.environment()),
        Selection::Source { path, bytes } => {
            let (file, data) = loader.render_source(path, bytes)?;
            HighState::from_document(loader, &loader.environment(), file, &data)
        }
    }?;
    high.exclude(&options.exclude.0)?;
    Ok(high)
}

fn usage(loader: &SlsLoader) -> Result<Value, StateError> {
    let (selected, mut usage) = (top::evaluate(loader)?.names, Map::new());
    for environment in loader.runtime.environments() {
        let is_used = |name: &String| selected.get(environment).is_some_and(|it| it.contains(name));
        let (used, unused): (Vec<_>, Vec<_>) =
            loader.names(environment)?.into_iter().partition(is_used);
        let entry = json!({
            "used": used, "unused": unused, "count_all": used.len() + unused.len(),
            "count_used": used.len(), "count_unused": unused.len(),
        });
        usage.insert(environment, entry);
    }
    Ok(usage.into())
}

/// The failed state that Salt reports for a highstate with nothing to apply.
fn no_states(comment: &str) -> Return {
    let result = json!({
        "name": "No States", "result": false, "comment": comment, "changes": {}, "__run_num__": 0,
    });
    Return { value: json!({"no_|-states_|-states_|-None": result}), retcode: STATE_FAILURE }
}
