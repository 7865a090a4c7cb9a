//! Runs one state: its guards, its function, `check_cmd` and retries.

use anyhow::{Result, anyhow};
use brine_runtime::python;
use brine_wire::value::Map;

use super::common_args::BoundChunk;
use crate::context::Context;
use crate::runtime::Runtime;
use crate::state::Outcome;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallMode {
    Apply,
    /// Applies the state, then reacts only if it neither changed anything nor failed.
    ApplyThenReact,
    React,
}

pub(super) fn call(runtime: &dyn Runtime, context: Context<'_>, mode: CallMode) -> Outcome {
    let outcome = BoundChunk::new(context.chunk, runtime).and_then(|bound| {
        let test = context.test || bound.common.test;
        let context = Context { test, extra: &bound.extra, ..context };
        let mut outcome = call_with_retry(runtime, &bound, &context, mode);
        if let Ok(outcome) = &mut outcome {
            outcome.warnings.extend(bound.ignored.iter().map(|argument| {
                format!("The argument `{argument}` has no effect, and was ignored.")
            }));
        }
        if bound.common.reload_grains {
            runtime.invalidate_grains();
        }
        outcome
    });
    outcome.unwrap_or_else(failure)
}

/// Makes as many attempts as `retry` allows.
fn call_with_retry(
    runtime: &dyn Runtime,
    bound: &BoundChunk,
    context: &Context<'_>,
    mode: CallMode,
) -> Result<Outcome> {
    let (retry, mut earlier) =
        (bound.common.retry.as_ref().filter(|_| !context.test), String::new());
    let mut number = 1;
    loop {
        let mut outcome = attempt(runtime, bound, context, mode).unwrap_or_else(failure);
        let Some(retry) =
            retry.filter(|it| number < it.attempts && outcome.result != Some(it.until))
        else {
            outcome.comment.insert_str(0, &earlier);
            return Ok(outcome);
        };
        earlier += &format!(
            "Attempt {number} gave {}: {}\n",
            python::repr(&outcome.result.into()),
            outcome.comment
        );
        runtime.sleep(retry.delay())?;
        number += 1;
    }
}

fn attempt(
    runtime: &dyn Runtime,
    bound: &BoundChunk,
    context: &Context<'_>,
    mode: CallMode,
) -> Result<Outcome> {
    let mut outcome = match bound.guards.evaluate(runtime, context.test)? {
        Some(skipped) => skipped,
        None => runtime.track_effects(context.chunk, &|| invoke(bound, context, mode)),
    };
    // If the function has no `check_cmd` parameter, these commands decide the result.
    for command in &bound.common.check_cmd.0 {
        let (has_passed, comment) = match runtime.command_succeeds(command, &Map::new()) {
            Ok(true) => (true, "check_cmd determined the state succeeded".into()),
            Ok(false) => (false, "check_cmd determined the state failed".into()),
            Err(error) => (false, format!("`check_cmd` could not be run: {error:#}")),
        };
        (outcome.result, outcome.comment) = (Some(has_passed), comment);
        if !has_passed {
            break;
        }
    }
    Ok(outcome)
}

fn invoke(
    BoundChunk { function, arguments, .. }: &BoundChunk,
    context: &Context<'_>,
    mode: CallMode,
) -> Outcome {
    let react = || function.react(arguments, context).map(|it| it.unwrap_or_else(failure));
    if mode == CallMode::React {
        return react().unwrap_or_else(|| {
            failure(anyhow!("{} has nothing to do for `listen`", context.chunk.full_function()))
        });
    }
    let applied = function.apply(arguments, context).unwrap_or_else(failure);
    let should_react =
        mode == CallMode::ApplyThenReact && !applied.has_changes() && !applied.has_failed();
    should_react.then(react).flatten().unwrap_or(applied)
}

fn failure(error: anyhow::Error) -> Outcome {
    Outcome::failed(format!("{error:#}"))
}
