//! The answer of `doctor`, for a person.

use std::fmt::Write;

use brine_common::terminal::neutralise;
use brine_wire::value::Value;
use indexmap::IndexMap;
use serde::Deserialize;

use crate::functions::Finding;

/// `None` if the answer is an error, and not findings.
pub(super) fn render(answer: &Value) -> Option<String> {
    let mut all = IndexMap::new();
    for (whose, findings) in answer.as_object()? {
        all.insert(whose, Vec::<Finding>::deserialize(findings.clone()).ok()?);
    }
    let width = all.values().flatten().map(|finding| finding.check.chars().count()).max()?;
    let mut text = String::new();
    for (whose, findings) in all {
        let _ = writeln!(text, "{}", neutralise(whose));
        for Finding { check, ok, found, mend } in findings {
            let (verdict, check) = (if ok { "ok" } else { "FAILED" }, neutralise(&check));
            let _ = writeln!(text, "  {verdict:6}  {check:width$}  {}", neutralise(&found));
            if let Some(mend) = mend {
                let _ = writeln!(text, "  {:6}  {:width$}  -> {}", "", "", neutralise(&mend));
            }
        }
    }
    Some(text)
}
