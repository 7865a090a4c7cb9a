//! One state, from its guards to its last attempt.

use anyhow::{Result, anyhow};
use brine_common::python;
use brine_wire::value::Map;

use super::guards;
use super::shared::Bound;
use crate::filesystem::Effects;
use crate::states::{Context, Outcome};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Apply,
    /// It reacts only if it neither changed anything nor failed by itself.
    ApplyThenReact,
    React,
}

pub(super) fn call(context: Context<'_>, purpose: Purpose) -> Outcome {
    let outcome = Bound::new(context.chunk).and_then(|bound| {
        let context = Context { test: context.test || bound.shared.test, ..context };
        let outcome = persist(&bound, &context, purpose);
        if bound.shared.reload_grains {
            context.library.pinned().forget_grains();
        }
        outcome
    });
    outcome.unwrap_or_else(failure)
}

/// Makes as many attempts as `retry` allows.
fn persist(bound: &Bound, context: &Context<'_>, purpose: Purpose) -> Result<Outcome> {
    let (retry, mut earlier) =
        (bound.shared.retry.as_ref().filter(|_| !context.test), String::new());
    let mut number = 1;
    loop {
        let mut outcome = attempt(bound, context, purpose).unwrap_or_else(failure);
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
        context.work.sleep(retry.pause())?;
        number += 1;
    }
}

fn attempt(bound: &Bound, context: &Context<'_>, purpose: Purpose) -> Result<Outcome> {
    let mut outcome = match bound.guards.objection(context.work, context.test)? {
        Some(skipped) => skipped,
        None => {
            let (mut outcome, effects) = Effects::of(|| act(bound, context, purpose));
            // A file state that fails halfway still says what it has changed.
            if context.chunk.module == "file" && outcome.has_failed() && !outcome.has_changes() {
                outcome.changes = effects.changes;
            }
            outcome.warnings.extend(effects.warnings);
            outcome
        }
    };
    // Where the function has no `check_cmd` of its own, the commands decide the result.
    for command in &bound.shared.check_cmd.0 {
        let (has_passed, comment) = match guards::succeeds(context.work, command, &Map::new()) {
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

fn act(
    Bound { function, arguments, .. }: &Bound,
    context: &Context<'_>,
    purpose: Purpose,
) -> Outcome {
    let react = || (function.react)(arguments, context).map(|it| it.unwrap_or_else(failure));
    if purpose == Purpose::React {
        return react().unwrap_or_else(|| {
            failure(anyhow!("{} has nothing to do for `listen`", function.name))
        });
    }
    let applied = (function.apply)(arguments, context).unwrap_or_else(failure);
    let is_due =
        purpose == Purpose::ApplyThenReact && !applied.has_changes() && !applied.has_failed();
    is_due.then(react).flatten().unwrap_or(applied)
}

fn failure(error: anyhow::Error) -> Outcome {
    Outcome::failed(format!("{error:#}"))
}
