//! The state functions of an orchestration. To add one, write a file and add a line to `STEPS`.

mod function;
mod local;
mod runners;
mod state;
mod targets;
mod wait;

use anyhow::Result;
use brine_runtime::arguments::bind_named;
use brine_states::{Chunk, StateDef, StateFunction, StateTable, has_slot, test_states};
use brine_wire::Call;
use serde::de::DeserializeOwned;

use crate::host::{ActionKind, Host};
use crate::rollout::Rollout;
use crate::step::Step;

const STEPS: &[StateDef<Step>] = &[
    StateDef::of::<function::RunFunction>(),
    StateDef::of::<Rollout>(),
    StateDef::of::<runners::ParallelRunners>(),
    StateDef::of::<runners::Runner>(),
    StateDef::of::<runners::Wheel>(),
    StateDef::of::<state::ApplyStates>(),
    StateDef::of::<wait::WaitForEvent>(),
];

const TEST_STATES: &[StateDef<Step>] = &test_states();

pub(crate) fn find(name: &str, step: &Step) -> Result<Box<dyn StateFunction>> {
    if name.starts_with("salt.") || name.starts_with("test.") {
        return StateTable::new(STEPS.iter().chain(TEST_STATES).collect()).find(name, step);
    }
    step.execution().inputs.local(&format!("the state {name}"))?;
    Ok(Box::new(local::LocalState(step.clone())))
}

/// The calls that a step will make, as far as they are known before it runs.
pub(crate) fn actions(chunk: &Chunk, test: bool) -> Vec<(ActionKind, Call)> {
    if chunk.arguments.values().any(has_slot) {
        return Vec::new();
    }
    let (kind, calls) = match chunk.full_function().as_str() {
        "salt.state" => {
            let step = own_arguments::<state::ApplyStates>(chunk);
            (ActionKind::Job, Vec::from_iter(step.and_then(|it| it.call(chunk, test).ok())))
        }
        "salt.function" => {
            let step = own_arguments::<function::RunFunction>(chunk);
            (ActionKind::Job, Vec::from_iter(step.map(|it| it.call(chunk))))
        }
        "salt.rollout" => {
            let step = own_arguments::<Rollout>(chunk);
            (ActionKind::Job, step.map(|it| it.calls(chunk)).unwrap_or_default())
        }
        "salt.runner" => (ActionKind::Runner, Vec::from_iter(runners::call_of(chunk).ok())),
        "salt.wheel" => (ActionKind::Wheel, Vec::from_iter(runners::call_of(chunk).ok())),
        "salt.parallel_runners" => {
            let step = own_arguments::<runners::ParallelRunners>(chunk);
            let calls = step.and_then(|it| it.calls().ok()).unwrap_or_default();
            (ActionKind::Runner, calls.into_iter().map(|(_, call)| call).collect())
        }
        _ => return Vec::new(),
    };
    calls.into_iter().map(|call| (kind, call)).collect()
}

/// Fails if a step names a file that the file server does not have, and that it needs only later.
pub(crate) fn ensure_files(chunk: &Chunk, host: &dyn Host) -> Result<()> {
    if chunk.full_function() != "salt.rollout"
        || chunk.arguments.get("rollback").is_some_and(has_slot)
    {
        return Ok(());
    }
    own_arguments::<Rollout>(chunk).map_or(Ok(()), |it| it.ensure_rollback_exists(host))
}

fn own_arguments<S: DeserializeOwned>(chunk: &Chunk) -> Option<S> {
    let mut arguments = chunk.arguments.clone();
    let parameters = brine_runtime::arguments::names::<S>();
    arguments.retain(|name, _| parameters.contains(&name.as_str()));
    bind_named(&chunk.full_function(), &arguments).ok()
}
