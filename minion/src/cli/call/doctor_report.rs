//! Formats the return of `doctor` as a readable report.

use std::fmt::Write;

use brine_runtime::terminal::sanitize;
use brine_wire::value::Value;
use indexmap::IndexMap;
use serde::Deserialize;

use crate::client::Finding;

/// Returns `None` if the value is an error instead of findings.
pub(super) fn render(value: &Value) -> Option<String> {
    let mut all = IndexMap::new();
    for (subject, findings) in value.as_object()? {
        all.insert(subject, Vec::<Finding>::deserialize(findings.clone()).ok()?);
    }
    let width = all.values().flatten().map(|finding| finding.check.chars().count()).max()?;
    let mut text = String::new();
    for (subject, findings) in all {
        let _ = writeln!(text, "{}", sanitize(subject));
        for Finding { check, ok, found, advice } in findings {
            let (status, check) = (if ok { "ok" } else { "FAILED" }, sanitize(&check));
            let _ = writeln!(text, "  {status:6}  {check:width$}  {}", sanitize(&found));
            if let Some(advice) = advice {
                let _ = writeln!(text, "  {:6}  {:width$}  -> {}", "", "", sanitize(&advice));
            }
        }
    }
    Some(text)
}
