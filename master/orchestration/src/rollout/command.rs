//! The run of `brine --waves`, which has one step.

use anyhow::{Result, ensure};
use brine_matchers::TargetSpec;
use brine_runtime::arguments::bind_named;
use brine_runtime::python;
use brine_states::has_slot;
use brine_wire::value::{Map, Value, json};
use brine_wire::{Call, codec};

use super::Rollout;
use crate::request::Request;

/// The arguments of `salt.rollout` that the command may give. The others, such as `onlyif`, would
/// act on the master, for a user who may only run jobs.
const OPTIONS: &[&str] = &[
    "waves",
    "spread_by",
    "before",
    "check",
    "after",
    "max_failures",
    "rollback",
    "timeout",
    "ignore_quorum",
];

/// The request for a run that rolls out `call`.
pub fn rollout_request(spec: &TargetSpec, call: &Call, mut options: Map) -> Result<Request> {
    for (name, value) in &options {
        ensure!(OPTIONS.contains(&name.as_str()), "a rollout has no option `{name}`");
        ensure!(!has_slot(value), "the option `{name}` cannot have a slot");
    }
    ensure!(!has_slot(&call.function.as_str().into()), "the function cannot be a slot");
    let is_test = call.function.starts_with("state.")
        && call.kwargs.iter().any(|(name, it)| name == "test" && python::is_true(&it.value));
    options.insert("name", call.function.as_str().into());
    // Encoded, the arguments stay as they were typed, and none is taken for a slot.
    options.insert("encoded_job", codec::encode(&(spec, call)).into());
    // The compiler would name a file and a step that the user has not written.
    bind_named::<Rollout>("salt.rollout", &options)?.settings(None)?;
    let arguments = Value::from_iter(options.into_iter().map(|entry| Value::from_iter([entry])));
    let data = json!({"rollout": {"salt.rollout": arguments}});
    Request::parse(&Call {
        function: "state.orchestrate_high".into(),
        args: vec![data.into()],
        kwargs: vec![("test".into(), Value::from(is_test).into())],
    })
}
