//! Executes a plan step by step.
//!
//! `decision` uses a step's requisites to decide whether it runs. If so, `common_args` splits off
//! the arguments that all states accept, `guards` evaluates its conditions, and `call` calls its
//! function.

mod call;
mod common_args;
mod decision;
mod guards;

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use anyhow::Result;
use brine_runtime::python;
use brine_sls::pillar;
use brine_wire::value::{Map, Value, json};

use self::call::CallMode;
use super::compile::{Chunk, Plan, RequisiteKind, Step};
use super::loader::SlsLoader;
use crate::context::{Context, OnceFlags};
use crate::state::Outcome;
use crate::url::Url;
use decision::{Decision, StepResult};

pub(crate) use common_args::{BoundChunk, unsupported};

/// The maximum number of bytes of a state's name in an event tag. A name can be a whole script.
const MAX_NAME_IN_TAG: usize = 200;

struct Run<'a> {
    plan: &'a Plan,
    loader: &'a SlsLoader,
    once_flags: OnceFlags,
    step_results: HashMap<Step, StepResult>,
    /// The results to return, in execution order.
    results: Map,
    revision: Option<Value>,
}

/// Runs the plan, and returns each state's result by its tag. Fails only if it is cancelled.
pub(crate) fn apply(plan: &Plan, loader: &SlsLoader, failhard: bool) -> Result<Map> {
    let sources =
        Vec::from_iter(plan.steps.iter().flat_map(|step| sources(&plan.chunks[step.chunk])));
    let environments = plan.chunks.iter().map(|chunk| chunk.environment.as_str());
    let environments =
        BTreeSet::from_iter(environments.chain(sources.iter().map(|url| &*url.environment)));
    let revision = loader.revision(environments);
    // Prefetch, so that the run still has its small files if it loses its master.
    loader.runtime.prefetch(sources);

    let (once_flags, step_results, results) = Default::default();
    let mut run = Run { plan, loader, once_flags, step_results, results, revision };
    for &step in &plan.steps {
        loader.runtime.check_cancelled()?;
        let has_failed = run.run_step(step);
        let state_failhard = plan.chunks[step.chunk].arguments.get("failhard");
        if has_failed && !loader.test && state_failhard.map_or(failhard, python::is_true) {
            break;
        }
    }
    run.run_listeners()?;
    Ok(run.results)
}

impl Run<'_> {
    /// Returns whether a failure was reported.
    fn run_step(&mut self, step: Step) -> bool {
        if self.step_results.contains_key(&step) {
            return false;
        }
        let (chunk, dependencies, started) =
            (&self.plan.chunks[step.chunk], self.plan.dependencies(step), StartTime::now());
        let chunks = |wanted: &dyn Fn(RequisiteKind, &Step) -> bool| {
            let found = dependencies.iter().filter(|(kind, step)| wanted(*kind, step));
            Vec::from_iter(found.map(|(_, step)| &self.plan.chunks[step.chunk]))
        };
        let required =
            chunks(&|kind, _| matches!(kind, RequisiteKind::Require | RequisiteKind::Watch));
        let changed = chunks(&|kind, step| {
            matches!(kind, RequisiteKind::Watch | RequisiteKind::WatchAny)
                && self.step_results[step].outcome.has_changes()
        });
        let mut context = Context { required: &required, changed: &changed, ..self.context(chunk) };
        context.test |= step.is_probe;

        let requisite_results =
            dependencies.iter().map(|(kind, step)| (*kind, &self.step_results[step]));
        let step_result = match decision::evaluate(&Vec::from_iter(requisite_results)) {
            Decision::Apply => StepResult::executed(self.call(context, CallMode::Apply)),
            Decision::React if step.is_probe => {
                StepResult::executed(self.call(context, CallMode::Apply))
            }
            Decision::React => StepResult::executed(self.call(context, CallMode::ApplyThenReact)),
            Decision::Skip(why) => StepResult::skipped(Outcome::unchanged(why)),
            Decision::Fail => {
                let failed = chunks(&|_, step| self.step_results[step].outcome.has_failed());
                let names =
                    BTreeSet::from_iter(failed.iter().map(|it| format!("{}.{}", it.sls, it.id)));
                let names = Vec::from_iter(names).join(", ");
                StepResult::skipped(Outcome::failed(format!(
                    "One or more requisite failed: {names}"
                )))
            }
        };
        if step.is_probe && step_result.has_run {
            self.step_results.insert(step, step_result);
            return false;
        }
        // As in Salt, a state whose requisites fail after its probe reports the probe's result. Its
        // dependants still see a failure, unless the probe found nothing to do.
        let mut reported = step_result.clone();
        if let Some(probe) = self.step_results.get(&Step { is_probe: true, ..step })
            && !step_result.has_run
            && step_result.outcome.has_failed()
        {
            reported.outcome.result = probe.outcome.result;
        }
        self.report(chunk, &reported, &started);
        let has_failed = reported.outcome.has_failed();
        let step_result = match reported.outcome.result {
            Some(_) => reported,
            // In a real run, a state with `test: True` has neither changed anything nor failed.
            None if step_result.has_run && !self.loader.test => {
                StepResult::executed(Outcome::unchanged(""))
            }
            None => step_result,
        };
        // If requisites skip the probe, that result also stands for the real step.
        self.step_results.insert(Step { is_probe: false, ..step }, step_result.clone());
        self.step_results.insert(step, step_result);
        has_failed
    }

    /// At the end of the run, triggers each listening state once if any state that it listens to
    /// has changed.
    fn run_listeners(&mut self) -> Result<()> {
        let plan = self.plan;
        let has_changed = |chunk| {
            let step_result = self.step_results.get(&Step { chunk, is_probe: false });
            step_result.is_some_and(|step_result| step_result.outcome.has_changes())
        };
        for (listener, changed_chunks) in plan.listeners(has_changed) {
            let changed =
                Vec::from_iter(changed_chunks.into_iter().map(|chunk| &plan.chunks[chunk]));
            self.loader.runtime.check_cancelled()?;
            let (chunk, started) = (&plan.chunks[listener], StartTime::now());
            let outcome =
                self.call(Context { changed: &changed, ..self.context(chunk) }, CallMode::React);
            self.report(&chunk.as_listener(), &StepResult::executed(outcome), &started);
        }
        Ok(())
    }

    fn call(&self, context: Context<'_>, mode: CallMode) -> Outcome {
        call::call(&*self.loader.runtime, context, mode)
    }

    fn context<'a>(&'a self, chunk: &'a Chunk) -> Context<'a> {
        let (loader, once_flags) = (self.loader, &self.once_flags);
        Context {
            host: &(),
            test: loader.test,
            inputs: loader,
            once_flags,
            chunk,
            extra: &[],
            required: &[],
            changed: &[],
        }
    }

    fn report(
        &mut self,
        chunk: &Chunk,
        StepResult { outcome, has_run }: &StepResult,
        started: &StartTime,
    ) {
        let mut result = json!({
            "name": chunk.name, "changes": outcome.changes, "result": outcome.result, "comment": outcome.comment,
            "__sls__": chunk.sls, "__run_num__": self.results.len(),
            "start_time": started.clock, "duration": started.instant.elapsed().as_micros() as f64 / 1000.0,
            "__id__": chunk.id,
        });
        if !has_run {
            result["__state_ran__"] = false.into();
        }
        if let Some(revision) = &self.revision {
            result["__revision__"] = revision.clone();
        }
        if chunk.arguments.get("no_log").is_some_and(python::is_true) {
            ["changes", "comment"].into_iter().for_each(|part| pillar::mask(&mut result[part]));
        }
        let mut warnings = [&*chunk.warnings, &outcome.warnings].concat();
        if let Err(error) = self.fire_event(chunk, &result) {
            warnings.push(format!("`fire_event` sent nothing: {error:#}."));
        }
        if !warnings.is_empty() {
            result["warnings"] = warnings.into();
        }
        self.results.insert(chunk.tag(), result);
    }

    fn fire_event(&self, chunk: &Chunk, result: &Value) -> Result<()> {
        let name = match chunk.arguments.get("fire_event") {
            _ if self.loader.test => return Ok(()),
            Some(Value::Bool(true)) => chunk.name.clone(),
            Some(name) if python::is_true(name) => python::text(name),
            _ => return Ok(()),
        };
        self.loader.runtime.fire_event(&name[..name.floor_char_boundary(MAX_NAME_IN_TAG)], result)
    }
}

struct StartTime {
    instant: Instant,
    /// The local time of day.
    clock: String,
}

impl StartTime {
    fn now() -> Self {
        Self {
            instant: Instant::now(),
            clock: jiff::ZonedDateTime::now().strftime("%H:%M:%S%.6f").to_string(),
        }
    }
}

/// The `salt://` files that a state may read.
pub(crate) fn sources(chunk: &Chunk) -> Vec<Url> {
    let given =
        ["source", "sources", "name"].into_iter().filter_map(|name| chunk.arguments.get(name));
    let each = given.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    let urls = each.filter_map(Value::as_str).filter(|text| text.starts_with("salt://"));
    // A script's name may be followed by its arguments.
    let is_script = chunk.module == "cmd" && !chunk.arguments.contains_key("source");
    let urls = urls.map(|text| text.split_once(' ').filter(|_| is_script).map_or(text, |it| it.0));
    urls.flat_map(|text| Url::parse(text, Some(chunk.environment.clone()))).collect()
}
