//! The `module` states, which call an execution function.

use anyhow::{Result, bail, ensure};
use brine_python::Kind;
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_states::{Chunk, Outcome, State};
use brine_wire::value::{Key, Map, Value};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states, waiting};

states!(Run, Wait, Watch);

#[derive(Deserialize)]
#[serde(transparent)]
struct Run(Map);

#[derive(Default)]
struct PlannedCall {
    /// The key of the call's result in the changes.
    key: String,
    function: String,
    args: Vec<Value>,
    kwargs: Map,
}

impl State<BlockingContext> for Run {
    const NAME: &str = "module.run";
    const HELP: &str = "Calls functions, each written as an argument with a list of its own \
        arguments. In the older form, `name` is the function and the other arguments are its own.";
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let calls = self.calls()?;
        for call in &calls {
            context.host.resolve(Kind::Modules, &call.function)?;
        }
        let names = Vec::from_iter(calls.iter().map(|call| call.function.as_str())).join(", ");
        if context.test {
            return Ok(Outcome::would_change(format!("{names} would be called"), Value::Null));
        }
        let (mut outcome, mut failures) =
            (Outcome::unchanged(format!("{names} was called")), Vec::new());
        for PlannedCall { key, function, args, kwargs } in calls {
            match context.host.call_with(&function, args, kwargs) {
                Err(error) => failures.push(format!("{function} failed: {error:#}")),
                Ok(answer) => {
                    let has_failed = is_failure(&function, &answer);
                    failures
                        .extend(has_failed.then(|| {
                            format!("{function} failed: {}", python::text(&answer.value))
                        }));
                    if !has_failed || key == "ret" {
                        outcome.changes.insert(key, answer.value);
                    }
                }
            }
        }
        Ok(if failures.is_empty() {
            outcome
        } else {
            Outcome::failed(failures.join("\n")).with_changes(outcome.changes)
        })
    }

    fn check(&self) -> Result<()> {
        self.calls().map(drop)
    }
}

waiting!(
    Wait(Run),
    "module.wait",
    "Like module.run, but runs only when a watched state has changed."
);
waiting!(Watch(Run), "module.watch", "An alias of module.wait.");

impl Run {
    fn calls(&self) -> Result<Vec<PlannedCall>> {
        if !self.0.keys().any(|key| key.contains('.')) {
            return Ok(vec![self.legacy_call()?]);
        }
        let call = |(key, given): (&Key, &Value)| {
            ensure!(
                key.contains('.'),
                "the argument `{key}` is not supported; put it under its function"
            );
            let mut call = PlannedCall {
                key: key.to_string(),
                function: function_of(key),
                ..PlannedCall::default()
            };
            for line in given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice) {
                match line {
                    Value::Object(named) => call.kwargs.extend(named.clone()),
                    Value::Null if given.is_null() => {}
                    _ => call.args.push(line.clone()),
                }
            }
            Ok(call)
        };
        self.0.iter().filter(|(key, _)| *key != "name").map(call).collect()
    }

    /// Parses the legacy syntax, where an argument whose name is reserved by states is prefixed
    /// with `m_`.
    fn legacy_call(&self) -> Result<PlannedCall> {
        let mut call = PlannedCall { key: "ret".into(), ..PlannedCall::default() };
        for (key, value) in self.0.clone() {
            match (key.as_str(), value) {
                ("name", name) => call.function = python::text(&name),
                ("args", Value::Array(args)) => call.args = args,
                ("kwargs", Value::Object(kwargs)) => call.kwargs.extend(kwargs),
                ("args" | "kwargs", Value::Null) => {}
                ("kwargs", _) => bail!("`kwargs` takes a map"),
                ("m_name" | "m_names" | "m_fun" | "m_state" | "m_saltenv", value) => {
                    call.kwargs.insert(&key["m_".len()..], value);
                }
                (_, value) => drop(call.kwargs.insert(key, value)),
            }
        }
        Ok(call)
    }
}

/// The functions that a chunk of this module would call.
pub(crate) fn called_functions(chunk: &Chunk) -> Vec<String> {
    let named = Vec::from_iter(
        chunk.arguments.keys().filter(|key| key.contains('.')).map(|key| function_of(key)),
    );
    match chunk.module.as_str() {
        "module" if named.is_empty() => vec![chunk.name.clone()],
        "module" => named,
        _ => Vec::new(),
    }
}

/// Strips the suffix that lets a state call one function twice, as in `test.echo:1` and
/// `test.echo:2`.
fn function_of(key: &str) -> String {
    key.split(':').next().unwrap_or_default().into()
}

/// As in Salt, a command's exit status counts only if it is part of the returned value.
fn is_failure(function: &str, Return { value, retcode }: &Return) -> bool {
    fn reports_failure(value: &Value) -> bool {
        value.as_object().into_iter().flatten().any(|(key, value)| {
            key == "result" && *value == false
                || key == "retcode" && python::is_true(value)
                || reports_failure(value)
        })
    }
    *value == false || reports_failure(value) || *retcode != 0 && !function.starts_with("cmd.")
}
