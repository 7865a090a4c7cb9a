//! Runs one state: its guards, its slots, its function, `check_cmd` and retries.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use brine_runtime::python;
use brine_wire::value::{Map, Value};

use super::common_args::BoundChunk;
use super::slots;
use crate::compile::Chunk;
use crate::context::Context;
use crate::runtime::Runtime;
use crate::state::{Outcome, StateFunction};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallMode {
    Apply,
    /// Applies the state, then reacts only if it neither changed anything nor failed.
    ApplyThenReact,
    React,
    /// Evaluates the guards, and does not call the function.
    Mock,
}

/// A state that is ready to be called, on this thread or on another.
pub(super) struct StateCall {
    bound: Result<BoundChunk>,
    mode: CallMode,
    /// The guards' result for the first attempt, if they were evaluated early.
    first_guards: Option<Result<Option<Outcome>>>,
    /// See [`Runtime::for_state`].
    own_runtime: Option<Arc<dyn Runtime>>,
    /// See [`Runtime::earlier_result`].
    earlier: Option<Outcome>,
}

pub(super) struct Called {
    pub(super) outcome: Outcome,
    /// The chunk with the values of its slots, if it has any.
    pub(super) resolved: Option<Box<Chunk>>,
    /// The state was applied without changes, and then reacted to a watch.
    pub(super) was_called_twice: bool,
}

impl From<Outcome> for Called {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, resolved: None, was_called_twice: false }
    }
}

impl StateCall {
    pub(super) fn new(chunk: &Chunk, mode: CallMode, runtime: &dyn Runtime) -> Self {
        Self::of(BoundChunk::new(chunk, runtime), mode)
    }

    /// A call that the runtime knows by `key`.
    pub(super) fn named(chunk: &Chunk, mode: CallMode, runtime: &dyn Runtime, key: &str) -> Self {
        if let Some(result) = runtime.earlier_result(key) {
            let earlier = Some(Outcome::of_result(&result));
            return Self { earlier, ..Self::new(chunk, mode, runtime) };
        }
        match runtime.for_state(key) {
            Ok(None) => Self::new(chunk, mode, runtime),
            Ok(Some(own)) => {
                let call = Self::new(chunk, mode, &*own);
                Self { own_runtime: Some(own), ..call }
            }
            Err(error) => Self::of(Err(error), mode),
        }
    }

    fn of(bound: Result<BoundChunk>, mode: CallMode) -> Self {
        Self { bound, mode, first_guards: None, own_runtime: None, earlier: None }
    }

    /// Evaluates the guards now, so that they do not see the effects of later states. Returns false
    /// if the function will not be called.
    pub(super) fn evaluate_guards(&mut self, runtime: &dyn Runtime, test: bool) -> bool {
        let (Ok(bound), None) = (&self.bound, &self.earlier) else { return false };
        let runtime: &dyn Runtime = match &self.own_runtime {
            Some(own) => &**own,
            None => runtime,
        };
        let guards = bound.guards.evaluate(runtime, test || bound.common.test);
        !matches!(self.first_guards.insert(guards), Ok(Some(_)))
    }

    /// Makes as many attempts as `retry` allows.
    pub(super) fn run(mut self, runtime: &dyn Runtime, context: Context<'_>) -> Called {
        if let Some(earlier) = self.earlier {
            return earlier.into();
        }
        let runtime: &dyn Runtime = match &self.own_runtime {
            Some(own) => &**own,
            None => runtime,
        };
        let bound = match self.bound {
            Ok(bound) => bound,
            Err(error) => return failure(error).into(),
        };
        let test = context.test || bound.common.test;
        let context = Context { test, extra: &bound.extra, ..context };
        let (retry, mut earlier) = (bound.common.retry.as_ref().filter(|_| !test), String::new());
        let mut number = 1;
        loop {
            let guards =
                self.first_guards.take().unwrap_or_else(|| bound.guards.evaluate(runtime, test));
            let called =
                guards.and_then(|skipped| attempt(runtime, &bound, &context, self.mode, skipped));
            let mut called = called.unwrap_or_else(|error| failure(error).into());
            let outcome = &mut called.outcome;
            let Some(retry) =
                retry.filter(|it| number < it.attempts && outcome.result != Some(it.until))
            else {
                outcome.comment.insert_str(0, &earlier);
                outcome.warnings.extend(bound.warnings.iter().cloned());
                return called;
            };
            earlier += &format!(
                "Attempt {number} gave {}: {}\n",
                python::repr(&outcome.result.into()),
                outcome.comment
            );
            if let Err(error) = runtime.sleep(retry.delay()) {
                return failure(error).into();
            }
            number += 1;
        }
    }
}

/// `skipped` is the outcome if a guard skips the state.
fn attempt(
    runtime: &dyn Runtime,
    bound: &BoundChunk,
    context: &Context<'_>,
    mode: CallMode,
    skipped: Option<Outcome>,
) -> Result<Called> {
    let mut called: Called = match skipped {
        Some(skipped) => skipped.into(),
        None if mode == CallMode::Mock => Outcome::unchanged("Not called, mocked").into(),
        None if bound.slot_functions.is_empty() => {
            invoke(runtime, (&*bound.function, &bound.arguments), context, mode)
        }
        None => invoke_with_slots(runtime, bound, context, mode)?,
    };
    // If the function has no `check_cmd` parameter, these commands decide the result.
    for command in &bound.common.check_cmd.0 {
        let (has_passed, comment) = match runtime.command_succeeds(command, &Map::new()) {
            Ok(true) => (true, "check_cmd determined the state succeeded".into()),
            Ok(false) => (false, "check_cmd determined the state failed".into()),
            Err(error) => (false, format!("`check_cmd` could not be run: {error:#}")),
        };
        (called.outcome.result, called.outcome.comment) = (Some(has_passed), comment);
        if !has_passed {
            break;
        }
    }
    Ok(called)
}

fn invoke_with_slots(
    runtime: &dyn Runtime,
    bound: &BoundChunk,
    context: &Context<'_>,
    mode: CallMode,
) -> Result<Called> {
    let (mut chunk, mut arguments) = (context.chunk.clone(), bound.arguments.clone());
    let mut extra = bound.extra.clone();
    let mut resolve = |name: &str, value: &mut Value| -> Result<()> {
        *value = slots::resolve_named(name, value, runtime, context.test)?;
        chunk.arguments.insert(name, value.clone());
        Ok(())
    };
    arguments.iter_mut().try_for_each(|(name, value)| resolve(name, value))?;
    extra.iter_mut().try_for_each(|(name, value)| resolve(name, value))?;
    chunk.name = python::text(&chunk.arguments["name"]);
    let context = Context { chunk: &chunk, extra: &extra, ..*context };
    let called = invoke(runtime, (&*bound.function, &arguments), &context, mode);
    Ok(Called { resolved: Some(chunk.into()), ..called })
}

fn invoke(
    runtime: &dyn Runtime,
    (function, arguments): (&dyn StateFunction, &Map),
    context: &Context<'_>,
    mode: CallMode,
) -> Called {
    let was_called_twice = Cell::new(false);
    let react = || function.react(arguments, context).map(|it| it.unwrap_or_else(failure));
    let outcome = runtime.track_effects(context.chunk, &|| {
        if mode == CallMode::React {
            return react().unwrap_or_else(|| {
                failure(anyhow!("{} has nothing to do for `listen`", context.chunk.full_function()))
            });
        }
        let applied = function.apply(arguments, context).unwrap_or_else(failure);
        let should_react =
            mode == CallMode::ApplyThenReact && !applied.has_changes() && !applied.has_failed();
        let reacted = should_react.then(react).flatten();
        was_called_twice.set(reacted.is_some());
        reacted.unwrap_or(applied)
    });
    Called { was_called_twice: was_called_twice.get(), ..outcome.into() }
}

pub(super) fn failure(error: anyhow::Error) -> Outcome {
    Outcome::failed(format!("{error:#}"))
}
