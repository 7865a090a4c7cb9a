//! A run that is compiled and ready to apply, in this process or in another.

use std::sync::Arc;

use anyhow::Result;
use brine_runtime::function::Return;
use brine_wire::value::Map;
use serde::{Deserialize, Serialize};

use crate::compile::{Chunk, Plan};
use crate::loader::SlsLoader;
use crate::report::ReportOptions;
use crate::run::{self, RunOptions};
use crate::runtime::Runtime;

/// Salt's return code for a run in which a state failed.
pub(crate) const STATE_FAILURE: i32 = 2;

/// Its serialized form is only for the same release.
#[derive(Serialize, Deserialize)]
pub struct CompiledRun {
    pub(crate) plan: Plan,
    pub(crate) options: RunOptions,
    pub(crate) terse: bool,
    pub(crate) returns_unchanged: bool,
}

impl CompiledRun {
    /// The states that will run.
    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.plan.steps.iter().map(|step| &self.plan.chunks[step.chunk])
    }

    /// Applies a run that another process has compiled. Blocks until it ends.
    pub fn apply(&self, runtime: Arc<dyn Runtime>) -> Result<Return> {
        let tree = runtime.tree_settings();
        self.apply_with(&SlsLoader::new(runtime, tree))
    }

    pub(crate) fn apply_with(&self, loader: &SlsLoader) -> Result<Return> {
        let mut report = ReportOptions::read(&*loader.runtime)?;
        report.state_data = self.terse.then(|| "terse".into()).or(report.state_data);
        if self.returns_unchanged {
            report.state_data = None;
        }
        let mut results = run::apply(&self.plan, loader, &self.options)?;
        let retcode = if has_failed(&self.plan, &results) { STATE_FAILURE } else { 0 };
        report.trim(&self.plan, &mut results);
        Ok(Return { value: results.into(), retcode })
    }
}

/// A failure does not count if it has handlers with `onfail_stop: False`, and they all succeeded.
fn has_failed(plan: &Plan, results: &Map) -> bool {
    results.iter().filter(|(_, result)| result["result"] == false).any(|(tag, _)| {
        let handlers = plan.onfail_handlers(tag);
        handlers.is_empty() || handlers.iter().any(|it| results[&*it.tag()]["result"] != true)
    })
}
