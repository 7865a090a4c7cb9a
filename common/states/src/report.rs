//! Options that omit parts of a run's results. They come from a setting, a grain or the pillar.

use anyhow::Result;
use brine_runtime::python;
use brine_wire::value::{Map, Value};

use crate::compile::Plan;
use crate::runtime::Runtime;

brine_runtime::settings! {
    pub struct ReportOptions {
        /// `terse` leaves the states that succeeded and changed nothing out of a run's return. A grain or the pillar can set it too.
        state_data: Option<String> = None,
        /// Hide the diffs of files that are rendered from templates. A grain or the pillar can set
        /// it too.
        obfuscate_templates: bool = false,
    }
}

impl ReportOptions {
    pub(crate) fn read(runtime: &dyn Runtime) -> Result<Self> {
        let option = |name| runtime.call_with("config.option", name);
        Ok(Self {
            state_data: option("state_data")?.as_str().map(Into::into),
            obfuscate_templates: python::is_true(&option("obfuscate_templates")?),
        })
    }

    pub(crate) fn trim(&self, plan: &Plan, results: &mut Map) {
        if self.obfuscate_templates {
            let templated =
                plan.chunks.iter().filter(|it| python::is_true(&it.arguments["template"]));
            for chunk in templated.filter(|chunk| chunk.module == "file") {
                results.get_mut(&chunk.tag()).into_iter().for_each(hide_diffs);
            }
        }
        if self.state_data.as_deref() == Some("terse") {
            results.retain(|_, it| it["result"] != true || python::is_true(&it["changes"]));
        }
    }
}

/// Hides diffs recursively, because `file.recurse` has one for each file.
fn hide_diffs(result: &mut Value) {
    for (key, value) in result.as_object_mut().into_iter().flatten() {
        match value.as_str() {
            Some(diff) if key == "diff" && diff.contains('\n') => {
                *value = "<Obfuscated Template>".into()
            }
            _ => hide_diffs(value),
        }
    }
}
