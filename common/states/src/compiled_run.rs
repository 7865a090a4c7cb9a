//! A run that is compiled and ready to apply, in this process or in another.

use serde::{Deserialize, Serialize};

use crate::compile::{Chunk, Plan};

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
