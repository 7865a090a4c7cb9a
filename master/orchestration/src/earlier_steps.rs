//! The functions through which a slot or a guard reads the result of an earlier step.

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::arguments::bind;
use brine_wire::Call;
use brine_wire::value::Value;
use serde::Deserialize;

use crate::step::Step;

pub(crate) const FUNCTIONS: &[&str] = &["orchestrate.result", "orchestrate.returned"];

#[derive(Deserialize)]
struct Arguments {
    id: String,
    target: Option<String>,
}

/// `orchestrate.result` is a step's whole result. `orchestrate.returned` is what its runner or one of
/// its targets returned, and fails if there is no such return.
pub(crate) fn call(step: &Step, call: &Call) -> Result<Value> {
    let Arguments { id, target } = bind(call)?;
    let result = step.result_of(&id)?;
    if call.function == "orchestrate.result" {
        return Ok(result);
    }
    if step.execution().inputs.options.test && result["result"].is_null() {
        return Ok(format!("RETURN_OF_{id}").into());
    }
    ensure!(result["result"] == true, "the step `{id}` has not succeeded");
    if let Some(value) = result["changes"].get("return") {
        return Ok(value.clone());
    }
    let returns = result["changes"]["ret"].as_object();
    let returns = returns.with_context(|| format!("the step `{id}` has no return"))?;
    let value = match target {
        Some(target) => returns.get(&target),
        None if returns.len() == 1 => returns.values().next(),
        None => bail!("the step `{id}` has {} targets; name one after its id", returns.len()),
    };
    value.cloned().with_context(|| format!("the step `{id}` has no return of that target"))
}
