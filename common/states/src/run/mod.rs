//! Executes a plan step by step.
//!
//! `decision` uses a step's requisites to decide whether it runs. If so, `common_args` splits off
//! the arguments that all states accept, `guards` evaluates its conditions, and `call` calls its
//! function, on one of the `workers` if it has `parallel`. Every decision is made, and every result
//! is recorded, on the run's own thread.

mod aggregate;
mod call;
mod common_args;
mod decision;
mod guards;
mod listeners;
mod nested;
mod results;
mod slots;
mod workers;

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock};

use anyhow::Result;
use brine_matchers::Pattern;
use brine_runtime::python;
use brine_wire::value::{Map, Value};

use self::call::{CallMode, Called, StateCall};
use self::decision::{Decision, StepResult, StepResults};
use self::results::{Results, Timer};
use self::workers::Workers;
use super::compile::{Chunk, Plan, RequisiteKind, Step};
use super::loader::SlsLoader;
use crate::compiled_run::RunOptions;
use crate::context::{Context, OnceFlags};
use crate::runtime::Runtime;
use crate::state::Outcome;
use crate::url::Url;

pub use common_args::is_engine_argument;
pub(crate) use common_args::{BoundChunk, ignored, unsupported};
pub use slots::has_slot;

/// The data that the threads of a run borrow.
struct Shared<'a> {
    chunks: &'a [Chunk],
    results: Mutex<Map>,
    once_flags: OnceFlags,
    /// For each chunk that has run with slots, the chunk with their values.
    resolved: Vec<OnceLock<Box<Chunk>>>,
}

struct Run<'scope, 'env> {
    plan: &'env Plan,
    loader: &'env SlsLoader,
    options: &'env RunOptions,
    shared: &'env Shared<'env>,
    workers: Workers<'scope, 'env, (Step, Called, Timer)>,
    /// The parallel steps that wait for their requisites or for a worker, in the plan's order.
    deferred: Vec<Step>,
    step_results: StepResults,
    shares: aggregate::Shares,
    results: Results<'env>,
    /// Set when no more steps may start.
    is_stopped: bool,
}

/// The parts of a state's [`Context`] that can be sent to another thread.
struct Task<'a> {
    chunk: &'a Chunk,
    test: bool,
    required: Vec<&'a Chunk>,
    changed: Vec<&'a Chunk>,
}

/// Runs the plan, and returns each state's result by its tag. Fails only if it is cancelled.
pub(crate) fn apply(plan: &Plan, loader: &SlsLoader, options: &RunOptions) -> Result<Map> {
    let sources =
        Vec::from_iter(plan.steps.iter().flat_map(|step| sources(&plan.chunks[step.chunk])));
    let environments = plan.chunks.iter().map(|chunk| chunk.environment.as_str());
    let environments =
        BTreeSet::from_iter(environments.chain(sources.iter().map(|url| &*url.environment)));
    let revision = loader.revision(environments);
    // Prefetch, so that the run still has its small files if it loses its master.
    loader.runtime.prefetch(sources);

    let resolved = vec![OnceLock::new(); plan.chunks.len()];
    let (once_flags, results) = Default::default();
    let shared = &Shared { chunks: &plan.chunks, results, once_flags, resolved };
    let results = Results::new(&*loader.runtime, revision, &shared.results);
    std::thread::scope(|scope| {
        let workers = Workers::new(scope, options.max_parallel);
        let step_results = StepResults::new(plan.chunks.len());
        let (deferred, shares, is_stopped) = Default::default();
        let mut run = Run {
            plan,
            loader,
            options,
            shared,
            workers,
            deferred,
            step_results,
            shares,
            results,
            is_stopped,
        };
        run.run_steps()?;
        run.run_listeners()?;
        Ok(run.results.into_map())
    })
}

impl<'env> Run<'_, 'env> {
    /// A parallel step that cannot start yet is passed over. Any other step holds up the run.
    fn run_steps(&mut self) -> Result<()> {
        for &step in &self.plan.steps {
            let is_parallel = self.is_parallel(step);
            self.deferred.extend(is_parallel.then_some(step));
            self.advance(false)?;
            while !(is_parallel || self.is_stopped || self.workers.is_idle() || self.is_ready(step))
            {
                self.advance(true)?;
            }
            if self.is_stopped {
                break;
            }
            if !is_parallel {
                self.start(step);
            }
        }
        while !self.workers.is_idle() {
            self.advance(true)?;
        }
        Ok(())
    }

    /// Records the parallel steps that have ended, and starts the deferred ones that can start.
    /// Afterwards, a step is still deferred only if a worker is busy or the run has stopped.
    fn advance(&mut self, mut waits: bool) -> Result<()> {
        while let Some((step, called, timer)) = self.workers.next(std::mem::take(&mut waits)) {
            self.finish(step, called, &timer);
        }
        for step in std::mem::take(&mut self.deferred) {
            self.runtime().check_cancelled()?;
            match !self.is_stopped && self.workers.has_room() && self.is_ready(step) {
                true => self.start(step),
                false => self.deferred.push(step),
            }
        }
        self.runtime().check_cancelled()
    }

    /// Runs or skips a step whose dependencies have ended, or hands it to a worker.
    fn start(&mut self, step: Step) {
        if self.step_results.has(step) {
            return;
        }
        let (chunk, timer) = (&self.plan.chunks[step.chunk], Timer::start());
        if let Some(outcome) = self.disabled_by(chunk) {
            return self.record(step, StepResult::skipped(outcome), &timer);
        }
        let mode = match self.decide(step) {
            Decision::Skip(why) => {
                return self.record(step, StepResult::skipped(Outcome::unchanged(why)), &timer);
            }
            Decision::Fail => {
                let failed = self.dependencies(step, &|_, outcome| outcome.has_failed());
                let names =
                    BTreeSet::from_iter(failed.iter().map(|it| format!("{}.{}", it.sls, it.id)));
                let names = Vec::from_iter(names).join(", ");
                let outcome = Outcome::failed(format!("One or more requisite failed: {names}"));
                return self.record(step, StepResult::skipped(outcome), &timer);
            }
            _ if self.options.mock => CallMode::Mock,
            Decision::React if !step.is_probe => CallMode::ApplyThenReact,
            Decision::Apply | Decision::React => CallMode::Apply,
        };
        let task = self.task(step);
        if mode == CallMode::Apply && !task.test {
            self.aggregate(step);
        }
        let mut call = match step.is_probe {
            true => StateCall::named(chunk, mode, self.runtime(), &(chunk.tag() + "|probe")),
            false => StateCall::named(chunk, mode, self.runtime(), &chunk.tag()),
        };
        if !self.is_parallel(step) || !call.evaluate_guards(self.runtime(), task.test) {
            return self.finish(step, task.run(call, self.loader, self.shared), &timer);
        }
        let (loader, shared, own_timer) = (self.loader.for_thread(), self.shared, timer.clone());
        self.results.reserve(chunk);
        let spawned = self.workers.spawn(move || {
            let loader = loader();
            let _entered = loader.runtime.enter_thread();
            (step, task.run(call, &loader, shared), own_timer.stop_parallel())
        });
        if let Err(error) = spawned {
            self.finish(step, call::failure(error).into(), &timer);
        }
    }

    /// Records a step that was called.
    fn finish(&mut self, step: Step, called: Called, timer: &Timer) {
        let Called { mut outcome, resolved, was_called_twice } = called;
        if step.is_probe {
            self.step_results.insert(step, StepResult::executed(outcome));
            return;
        }
        if let Some(chunk) = resolved {
            self.shared.resolved[step.chunk].get_or_init(|| chunk);
        }
        if was_called_twice {
            self.results.skip_number();
        }
        self.add_share(step.chunk, &mut outcome);
        self.reload(&self.plan.chunks[step.chunk], &mut outcome);
        self.record(step, StepResult::executed(outcome), timer);
    }

    /// Applies a state's `reload_modules`, `reload_grains` and `reload_pillar`. Without the new
    /// pillar, the state fails and the run stops, since later states would use outdated values.
    fn reload(&mut self, chunk: &Chunk, outcome: &mut Outcome) {
        if chunk.has_flag("force_reload_modules") || outcome.has_changes() && affects_modules(chunk)
        {
            self.runtime().reload_modules();
        }
        if chunk.has_flag("reload_grains") {
            self.runtime().invalidate_grains();
        }
        if chunk.has_flag("reload_pillar")
            && let Err(error) = self.loader.reload_pillar()
        {
            outcome.result = Some(false);
            outcome.comment += &format!("\n`reload_pillar` failed, so the run stops: {error:#}");
            self.is_stopped = true;
        }
    }

    fn record(&mut self, step: Step, step_result: StepResult, timer: &Timer) {
        // As in Salt, a state whose requisites fail after its probe reports the probe's result. Its
        // dependants still see a failure, unless the probe found nothing to do.
        let mut reported = step_result.clone();
        if let Some(probe) = self.step_results.get(Step { is_probe: true, ..step })
            && !step_result.has_run
            && step_result.outcome.has_failed()
        {
            reported.outcome.result = probe.outcome.result;
        }
        let (chunk, name) = (&self.plan.chunks[step.chunk], &self.chunk(step.chunk).name);
        self.results.add((chunk, name), &reported, timer);
        self.is_stopped |=
            reported.outcome.has_failed() && !self.loader.test && self.fails_hard(chunk);
        let step_result = match reported.outcome.result {
            Some(_) => reported,
            // In a real run, a state with `test: True` has neither changed anything nor failed.
            None if step_result.has_run && !self.loader.test => {
                StepResult::executed(Outcome::unchanged(""))
            }
            None => step_result,
        };
        // If requisites skip the probe, that result also stands for the real step.
        if step.is_probe {
            self.step_results.insert(Step { is_probe: false, ..step }, step_result.clone());
        }
        self.step_results.insert(step, step_result);
    }

    fn runtime(&self) -> &'env dyn Runtime {
        &*self.loader.runtime
    }

    /// The chunk, with the values of its slots if it has run.
    fn chunk(&self, index: usize) -> &'env Chunk {
        self.shared.resolved[index].get().map_or(&self.plan.chunks[index], |chunk| chunk)
    }

    fn is_parallel(&self, step: Step) -> bool {
        !step.is_probe && self.plan.chunks[step.chunk].has_flag("parallel")
    }

    fn fails_hard(&self, chunk: &Chunk) -> bool {
        chunk.arguments.get("failhard").map_or(self.options.failhard, python::is_true)
    }

    /// The outcome of a state whose function `state.disable` has turned off.
    fn disabled_by(&self, chunk: &Chunk) -> Option<Outcome> {
        let glob =
            self.options.disabled.iter().find(|glob| {
                matches!(Pattern::glob(glob).matches(&chunk.full_function()), Ok(true))
            })?;
        let function = chunk.full_function();
        Some(Outcome::failed(format!(
            "{function} is disabled; to allow it, run state.enable {glob}"
        )))
    }

    fn is_ready(&self, step: Step) -> bool {
        self.plan.dependencies(step).iter().all(|(_, it)| self.step_results.has(*it))
    }

    /// The step must be [ready](Self::is_ready).
    fn decide(&self, step: Step) -> Decision {
        let dependencies = self.plan.dependencies(step).into_iter();
        decision::evaluate(&Vec::from_iter(
            dependencies.map(|(kind, step)| (kind, &self.step_results[step])),
        ))
    }

    /// The chunks of a ready step's dependencies that are `wanted`.
    fn dependencies(
        &self,
        step: Step,
        wanted: &dyn Fn(RequisiteKind, &Outcome) -> bool,
    ) -> Vec<&'env Chunk> {
        let all = self.plan.dependencies(step).into_iter();
        let found = all.filter(|(kind, step)| wanted(*kind, &self.step_results[*step].outcome));
        found.map(|(_, step)| self.chunk(step.chunk)).collect()
    }

    fn task(&self, step: Step) -> Task<'env> {
        use RequisiteKind::{Require, Watch, WatchAny};
        Task {
            chunk: &self.plan.chunks[step.chunk],
            test: self.loader.test || step.is_probe,
            required: self.dependencies(step, &|kind, _| matches!(kind, Require | Watch)),
            changed: self.dependencies(step, &|kind, outcome| {
                matches!(kind, Watch | WatchAny) && outcome.has_changes()
            }),
        }
    }
}

impl Task<'_> {
    fn run(&self, call: StateCall, loader: &SlsLoader, shared: &Shared<'_>) -> Called {
        let context = Context {
            host: &(),
            test: self.test,
            inputs: loader,
            once_flags: &shared.once_flags,
            chunks: shared.chunks,
            results: &shared.results,
            chunk: self.chunk,
            extra: &[],
            required: &self.required,
            changed: &self.changed,
        };
        call.run(&*loader.runtime, context)
    }
}

/// Whether the state's changes may decide which Python modules load, as Salt assumes.
fn affects_modules(chunk: &Chunk) -> bool {
    let installs = match (&*chunk.module, &*chunk.function) {
        ("pkg" | "pip", _) | ("file", "recurse") => true,
        ("file", "managed") => [".py", ".pyc", ".so"].iter().any(|it| chunk.name.ends_with(it)),
        ("file", "symlink") => chunk.name.contains("bin"),
        _ => false,
    };
    let flags = ["reload_modules", "reload_grains", "reload_pillar"];
    installs || flags.iter().any(|flag| chunk.has_flag(flag))
}

/// The `salt://` files that a state may read.
pub fn sources(chunk: &Chunk) -> Vec<Url> {
    let given =
        ["source", "sources", "name"].into_iter().filter_map(|name| chunk.arguments.get(name));
    let each = given.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    let urls = each.filter_map(Value::as_str).filter(|text| text.starts_with("salt://"));
    // A script's name may be followed by its arguments.
    let is_script = chunk.module == "cmd" && !chunk.arguments.contains_key("source");
    let urls = urls.map(|text| text.split_once(' ').filter(|_| is_script).map_or(text, |it| it.0));
    urls.flat_map(|text| Url::parse(text, Some(chunk.environment.clone()))).collect()
}
