//! The last line of `state.check`, which says whether the tree will run.

use brine_runtime::function::Return;
use brine_wire::value::Value;

/// It sorts after the report's other keys, so it is last in every output format.
const KEY: &str = "will_run";

/// Starts an entry of `unchecked` that the check itself may have caused.
pub(crate) const MAY_BE_WITHHELD: &str = "without what is in `not_run`, ";

/// Sets a report's verdict and retcode from its findings. Call it again after adding one.
pub fn conclude_check(report: &mut Return) {
    let count = |key: &str| match &report.value[key] {
        Value::Array(entries) => entries.len(),
        other => other.as_object().map_or(0, |entries| entries.len()),
    };
    let counts = ["lacking", "unchecked", "differences", "warnings"].map(|key| (key, count(key)));
    let is_doubtful =
        |error: &Value| error.as_str().is_some_and(|it| it.starts_with(MAY_BE_WITHHELD));
    let is_unknown =
        report.value["unchecked"].as_array().is_some_and(|it| it.iter().all(is_doubtful));
    let (answer, retcode) = match counts.map(|(_, count)| count) {
        [0, 0, 0, _] => ("Yes, the tree will run", 0),
        [0, 0, ..] => ("Yes, the tree will run, but not with Salt's results", 1),
        [0, ..] if is_unknown => ("Unknown, since some files need what a check does not run", 1),
        _ => ("No, the tree will not run unchanged", 1),
    };
    let found = counts.iter().filter(|(_, count)| *count > 0);
    let found = Vec::from_iter(found.map(|(key, count)| format!("{key} {count}"))).join(", ");
    let found = if found.is_empty() { found } else { format!(" ({found})") };
    report.value[KEY] = format!("{answer}{found}.").into();
    report.retcode = retcode;
}
