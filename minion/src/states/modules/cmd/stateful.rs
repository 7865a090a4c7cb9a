//! The `stateful` argument: the command's output reports whether it changed anything.

use anyhow::{Result, bail};
use brine_runtime::python;
use brine_states::Outcome;
use brine_system::command::split_words;
use brine_wire::value::{Map, Value, json, text};

pub(super) struct Stateful {
    /// What to run instead in test mode.
    pub(super) test_name: Option<String>,
}

impl Stateful {
    pub(super) fn read(written: &Value) -> Result<Option<Self>> {
        match (written, written[0].get("test_name")) {
            (Value::Null | Value::Bool(false), _) => Ok(None),
            (Value::Bool(true), _) => Ok(Some(Self { test_name: None })),
            (_, Some(Value::String(name))) => Ok(Some(Self { test_name: Some(name.clone()) })),
            _ => bail!("`stateful` takes True, or a list with `test_name`"),
        }
    }
}

/// Parses the output of a `stateful` command: a JSON object, or text that ends with a line such as
/// `changed=yes comment='Done'`.
pub(super) fn parse_stateful_output(executed: Outcome, stdout: &str) -> Outcome {
    let (before, last) = stdout.rsplit_once('\n').unwrap_or(("", stdout));
    let pair =
        |word: String| word.split_once('=').map(|(key, value)| (key.to_owned(), value.into()));
    let report = match text::parse(stdout) {
        Ok(Value::Object(report)) => Some((report, "")),
        Ok(_) => None,
        Err(_) => split_words(last)
            .ok()
            .and_then(|words| words.into_iter().map(pair).collect())
            .zip(Some(before)),
    };
    let Some((mut report, stdout)): Option<(Map, _)> = report else {
        return Outcome::failed(
            "The output is not a JSON object, and does not end in NAME=VALUE pairs",
        )
        .with_changes(executed.changes);
    };
    let comment =
        report.remove("comment").as_ref().or(executed.changes.get("stderr")).map(python::text);
    let outcome =
        Outcome { result: executed.result, ..Outcome::unchanged(comment.unwrap_or_default()) };
    let changed = report.get("changed").map(python::text).unwrap_or_default().to_lowercase();
    match changed.as_str() {
        "yes" | "true" | "1" => outcome
            .with_changes(executed.changes)
            .with_changes(json!({"stdout": stdout}))
            .with_changes(report),
        "" | "no" | "false" | "0" => outcome,
        _ => Outcome::failed("`changed` in the output must be yes or no")
            .with_changes(executed.changes),
    }
}
