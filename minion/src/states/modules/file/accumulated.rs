//! The `file.accumulated` state, which collects text for a later state of the same run.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::AbsolutePath;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Accumulated {
    name: String,
    filename: AbsolutePath,
    text: OneOrMany<Value>,
}

impl State<BlockingContext> for Accumulated {
    const NAME: &str = "file.accumulated";
    const HELP: &str = "Collects text for a later file.blockreplace of `filename`, or for the \
        variable `accumulator` in its template.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);

    fn check(&self) -> Result<()> {
        ensure!(!self.name.is_empty(), "`name` is empty");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, filename, text } = self;
        let mut all = context.accumulators();
        let list = all.entry(filename.to_string()).or_default().entry(&name).or_insert(json!([]));
        for item in text.0 {
            if let Some(list) = list.as_array_mut().filter(|list| !list.contains(&item)) {
                list.push(item);
            }
        }
        Ok(Outcome::unchanged(format!("The accumulator {name} of {filename} has the text")))
    }
}

/// The items of each accumulator of a file.
pub(super) fn of_file(path: &Path, context: &Context<'_>) -> Option<Map> {
    context.accumulators().get(&*path.to_string_lossy()).cloned()
}

/// The lines for a `file.blockreplace`: those of the accumulators that it requires, or else those
/// of all the file's accumulators.
pub(super) fn lines(path: &Path, context: &Context<'_>) -> Vec<String> {
    let mut all = of_file(path, context).unwrap_or_default();
    let is_required = |name: &str| {
        let mut required = context.required.iter();
        required.any(|it| it.name == name && it.full_function() == Accumulated::NAME)
    };
    if all.keys().any(|name| is_required(name)) {
        all.retain(|name, _| is_required(name));
    }
    all.values().filter_map(Value::as_array).flatten().map(python::text).collect()
}
