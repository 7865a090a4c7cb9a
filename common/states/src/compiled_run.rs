//! A run that is compiled and ready to apply, in this process or in another.

use serde::{Deserialize, Serialize};

use crate::compile::{Chunk, Plan, Step};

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

    /// Each state in the order of the run, with the states that its requisites name.
    pub fn with_requisites(&self) -> Vec<(&Chunk, Vec<&Chunk>)> {
        let chunks = &self.plan.chunks;
        let steps = self.plan.steps.iter().filter(|step| !step.is_probe);
        let entry = |step: &Step| {
            let earlier = self.plan.dependencies(*step).into_iter().filter(|(_, it)| !it.is_probe);
            (&chunks[step.chunk], earlier.map(|(_, it)| &chunks[it.chunk]).collect())
        };
        steps.map(entry).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RunOptions {
    pub(crate) failhard: bool,
    /// Report each state as successful instead of calling its function.
    pub(crate) mock: bool,
    /// See `state_max_parallel`.
    pub(crate) max_parallel: usize,
    /// Globs of the state functions that must not run.
    pub(crate) disabled: Vec<String>,
}
