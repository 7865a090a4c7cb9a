//! Whether a return means success. Many functions report a failure only in their value.

use brine_runtime::python;
use brine_wire::value::Value;

use crate::journal::Verdict;

const MAX_REASON_CHARS: usize = 300;

#[derive(Debug, Clone)]
pub(super) enum Judgement {
    Passed(Value),
    Failed(String, Value),
    NotRun(String),
    Unknown(String),
    /// A resource that the target does not name lacks the function.
    Skipped,
}

impl Judgement {
    /// A check is held to more: it also fails by returning nothing, or a map of booleans of which one
    /// is false, as `service.status` does for a glob.
    pub(super) fn of(verdict: Verdict, function: &str, is_check: bool) -> Self {
        match verdict {
            Verdict::Returned { retcode, value } => {
                let unhealthy = || unhealthy(&value).filter(|_| is_check);
                match failure(function, retcode, &value).or_else(unhealthy) {
                    Some(why) => Self::Failed(shortened(&why), value),
                    None => Self::Passed(value),
                }
            }
            Verdict::NotRun(why) => Self::NotRun(why),
            Verdict::Unknown(why) => Self::Unknown(why),
            Verdict::Skipped => Self::Skipped,
        }
    }

    /// The same judgement of a job that ran on another host.
    pub(super) fn on(self, host: &str) -> Self {
        match self {
            Self::Failed(why, value) => Self::Failed(format!("on {host}: {why}"), value),
            Self::NotRun(why) => Self::NotRun(format!("on {host}: {why}")),
            Self::Unknown(why) => Self::Unknown(format!("on {host}: {why}")),
            other => other,
        }
    }

    pub(super) fn has_passed(&self) -> bool {
        matches!(self, Self::Passed(_))
    }

    /// What went wrong with the action of this name. `with_output` lets it quote the return.
    pub(super) fn problem(&self, name: &str, with_output: bool) -> Option<String> {
        Some(match self {
            Self::Passed(_) => return None,
            Self::Failed(why, _) if with_output => format!("{name} failed: {why}"),
            Self::Failed(..) => format!("{name} failed"),
            Self::NotRun(why) => format!("{name} did not run: {why}"),
            Self::Unknown(why) => format!("the outcome of {name} is unknown: {why}"),
            Self::Skipped => format!("{name} did not run: the resource's type lacks the function"),
        })
    }
}

fn failure(function: &str, retcode: i32, value: &Value) -> Option<String> {
    if function.starts_with("state.") {
        let mut results = value.as_object().into_iter().flat_map(|states| states.values());
        if let Some(failed) = results.find(|result| result["result"] == false) {
            let [id, comment] = ["__id__", "comment"].map(|key| python::text(&failed[key]));
            return Some(format!("the state {id}: {comment}"));
        }
    }
    if function.starts_with("http.") {
        let status = value["status"].as_u64().filter(|status| !(200..300).contains(status));
        let error = value.get("error").map(python::text);
        if let Some(why) = error.or(status.map(|status| format!("HTTP {status}"))) {
            return Some(why);
        }
    }
    let reported = if function.ends_with("retcode") { value } else { &value["retcode"] };
    let status = reported.as_i64().filter(|status| *status != 0).unwrap_or(retcode.into());
    if status != 0 {
        let output = match value {
            Value::Object(_) if python::is_true(&value["stderr"]) => python::text(&value["stderr"]),
            Value::Object(_) if value["stdout"].is_string() => python::text(&value["stdout"]),
            Value::Array(lines) => Vec::from_iter(lines.iter().map(python::text)).join("; "),
            Value::Null | Value::Number(_) => String::new(),
            other => python::text(other),
        };
        let separator = if output.trim().is_empty() { "" } else { ": " };
        return Some(format!("status {status}{separator}{output}"));
    }
    let is_false = *value == false || value["result"] == false;
    is_false.then(|| format!("it returned {}", python::text(value)))
}

fn unhealthy(value: &Value) -> Option<String> {
    let has_false_flag = value.as_object().is_some_and(|flags| {
        flags.values().all(Value::is_boolean) && flags.values().any(|flag| *flag == false)
    });
    (value.is_null() || has_false_flag).then(|| format!("it returned {}", python::text(value)))
}

/// The start of the text, on one line.
fn shortened(text: &str) -> String {
    let mut characters = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
    let start = String::from_iter(characters.by_ref().skip(1).take(MAX_REASON_CHARS));
    if characters.next().is_some() { start + "..." } else { start }
}
