//! Compiles a request into an orchestration, and executes that over a journal.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use brine_runtime::arguments::bind_named;
use brine_runtime::function::Return;
use brine_runtime::locked::Locked;
use brine_runtime::spelling;
use brine_states::{Chunk, CompiledRun, Options, StateCommand, StateError, StateSettings};
use brine_wire::value::{Map, Value, json};
use serde::{Deserialize, Serialize};

use crate::compile_error::CompileError;
use crate::host::Host;
use crate::inputs::Inputs;
use crate::journal::Journal;
use crate::request::{Request, RunOptions, takes_files};
use crate::runtime::MasterRuntime;
use crate::step::{Execution, Step};
use crate::{steps, untrusted_pillar};

/// Salt ignores an unknown argument. A step that lost one of these to a typing error would act on
/// more hosts or sooner than its author meant.
const LIMITING: &[&str] = &[
    "batch",
    "exclude",
    "failhard",
    "onchanges",
    "onfail",
    "onlyif",
    "require",
    "subset",
    "test",
    "tgt_type",
    "unless",
];

/// A compiled run. It may hold secrets.
#[derive(Serialize, Deserialize)]
pub struct Orchestration {
    pub test: bool,
    /// For whoever starts the run.
    pub warnings: Vec<String>,
    options: RunOptions,
    states: CompiledRun,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepInfo {
    /// The key of its result.
    pub tag: String,
    pub id: String,
    pub function: String,
    pub name: String,
    pub sls: String,
    /// The tags of the steps that its requisites name.
    pub after: Vec<String>,
    /// It runs when one of those fails.
    pub is_on_failure: bool,
}

/// Renders and compiles a request, and checks every step. It fails with a [`CompileError`], or with
/// the host's refusal of a step.
pub fn compile(request: &Request, host: Arc<dyn Host>) -> Result<Orchestration> {
    let trust = host.trust()?;
    let inputs = Inputs::new(host.clone(), request.options.clone())?;
    let runtime = Arc::new(MasterRuntime::new(Execution::new(inputs.clone(), None), ""));
    let states = compile_states(request, &*host, runtime.clone())?;
    if trust.has_untrusted_arguments {
        let again = |pillar| compile_again(request, &host, &runtime, pillar);
        untrusted_pillar::ensure_data(&request.options.pillar, &states, &again)?;
    }
    let (mut errors, mut warnings) = (Vec::new(), Vec::new());
    for (chunk, _) in states.with_requisites() {
        if let Err(error) = check(chunk, &runtime, &inputs) {
            errors.push(format!("{}: {error:#}", chunk.location()));
        }
    }
    ensure!(errors.is_empty(), CompileError(errors));
    for chunk in states.chunks() {
        for (kind, call) in steps::actions(chunk, request.options.test) {
            host.admit(kind, &call)?;
        }
        steps::ensure_files(chunk, &*host)
            .map_err(|error| CompileError(vec![format!("{}: {error:#}", chunk.location())]))?;
    }
    if !trust.sees_pillar && inputs.has_read_data() {
        warnings.push(
            "templates have only the `pillar` argument: the master's pillar needs a rule for \
             pillar.items on all hosts"
                .into(),
        );
    }
    Ok(Orchestration {
        test: request.options.test,
        warnings,
        options: request.options.clone(),
        states,
    })
}

/// The high data of a request's files. It fails with a [`CompileError`].
pub fn show(request: &Request, host: Arc<dyn Host>) -> Result<Value> {
    let (command, options) =
        (StateCommand::ShowHigh(request.selection()), options(request, &*host)?);
    let mut runtime =
        MasterRuntime::new(Execution::new(Inputs::new(host, request.options.clone())?, None), "");
    runtime.is_read_only = true;
    let shown =
        brine_states::execute(&command, &options, &StateSettings::default(), Arc::new(runtime));
    Ok(shown.map_err(compile_error)?.value)
}

/// The return of `state.orchestrate`. `results` are by tag, or are the list of compile errors.
pub fn answer(master_id: &str, results: Value, succeeded: bool) -> Value {
    let data = Value::from_iter([(master_id, results)]);
    json!({"data": data, "outputter": "highstate", "retcode": i32::from(!succeeded)})
}

/// What a starter returns, given the run's [`answer`]. As in Salt, those that take no files return
/// only its `data`.
pub fn return_of(starter: &str, mut answer: Value) -> Value {
    if takes_files(starter) { answer } else { answer["data"].take() }
}

impl Orchestration {
    /// The steps, in the order in which they start.
    pub fn steps(&self) -> Vec<StepInfo> {
        let info = |(chunk, after): (&Chunk, Vec<&Chunk>)| StepInfo {
            tag: chunk.tag(),
            id: chunk.id.clone(),
            function: chunk.full_function(),
            name: chunk.name.clone(),
            sls: chunk.sls.clone(),
            after: after.into_iter().map(Chunk::tag).collect(),
            is_on_failure: ["onfail", "onfail_any", "onfail_all"]
                .into_iter()
                .any(|name| chunk.arguments.get(name).is_some()),
        };
        self.states.with_requisites().into_iter().map(info).collect()
    }

    /// Executes what the journal has not finished, and returns every step's result by its tag.
    pub fn run(&self, host: Arc<dyn Host>, journal: Arc<dyn Journal>) -> Result<Return> {
        let execution =
            Execution::new(Inputs::new(host.clone(), self.options.clone())?, Some(journal));
        if !self.test && self.states.chunks().any(|it| it.full_function() == "salt.wait_for_event")
        {
            Step::new(execution.clone(), "")
                .remember("start", || host.mark_start().map(|()| true))?;
        }
        self.states.apply(Arc::new(MasterRuntime::new(execution, "")))
    }
}

fn options(request: &Request, host: &dyn Host) -> Result<Options> {
    let exclude = Value::from(request.exclude.clone());
    let given =
        Map::from_iter([("exclude", exclude), ("failhard", host.settings().failhard.into())]);
    Ok(bind_named("state.orchestrate", &given)?)
}

fn compile_states(
    request: &Request,
    host: &dyn Host,
    runtime: Arc<MasterRuntime>,
) -> Result<CompiledRun> {
    let (selection, options) = (request.selection(), options(request, host)?);
    let states = brine_states::compile(&selection, &options, &StateSettings::default(), runtime);
    Ok(states.map_err(compile_error)?)
}

fn compile_error(error: StateError) -> CompileError {
    CompileError(error.into_messages())
}

fn check(chunk: &Chunk, runtime: &MasterRuntime, inputs: &Inputs) -> Result<()> {
    for name in CompiledRun::check_state(chunk, runtime, &|name| runtime.ensure_function(name))? {
        if let Some(meant) = spelling::nearest(name, LIMITING.iter().copied()) {
            bail!("the argument `{name}` is not supported; did you mean `{meant}`?");
        }
    }
    for guard in ["creates", "check_cmd"].into_iter().filter(|guard| chunk.has_flag(guard)) {
        inputs.local(&format!("`{guard}`"))?;
    }
    Ok(())
}

/// Compiles the request with another `pillar=`. Templates get the `first` compilation's answers, so no
/// call is made twice.
fn compile_again(
    request: &Request,
    host: &Arc<dyn Host>,
    first: &MasterRuntime,
    pillar: Map,
) -> Result<CompiledRun> {
    let options = RunOptions { pillar, ..request.options.clone() };
    let mut runtime =
        MasterRuntime::new(Execution::new(Inputs::new(host.clone(), options)?, None), "");
    (runtime.repeats_answers, runtime.answers) = (true, first.answers.locked().clone().into());
    compile_states(request, &**host, Arc::new(runtime))
}
