//! The end of a run, when `listen` triggers states.

use anyhow::Result;

use super::call::{CallMode, Called, StateCall};
use super::decision::StepResult;
use super::results::Timer;
use super::{Run, Task};
use crate::compile::Step;

impl Run<'_, '_> {
    /// Triggers each listening state once if any state that it listens to has changed. Then reports
    /// the absent states that were listened to or would be triggered.
    pub(super) fn run_listeners(&mut self) -> Result<()> {
        let plan = self.plan;
        for (listener, changed) in plan.listeners(|chunk| self.has_changed(chunk) == Some(true)) {
            self.runtime().check_cancelled()?;
            let (chunk, timer) = (&plan.chunks[listener], Timer::start());
            if self.disabled_by(chunk).is_some() {
                continue;
            }
            let changed = Vec::from_iter(changed.into_iter().map(|chunk| self.chunk(chunk)));
            let task = Task { chunk, test: self.loader.test, required: Vec::new(), changed };
            let call = StateCall::named(
                chunk,
                CallMode::React,
                self.runtime(),
                &chunk.as_listener().tag(),
            );
            let Called { mut outcome, resolved, .. } = task.run(call, self.loader, self.shared);
            self.reload(chunk, &mut outcome);
            let name = &resolved.as_deref().unwrap_or(chunk).name;
            self.results.add((&chunk.as_listener(), name), &StepResult::executed(outcome), &timer);
        }
        for (index, chunk) in plan.chunks.iter().enumerate() {
            for absent in &chunk.absent_listens {
                if self.has_changed(index).is_some_and(|changed| changed || !absent.is_listener) {
                    self.results.add_absent(absent);
                }
            }
        }
        Ok(())
    }

    /// Returns `None` if the run did not reach the chunk.
    fn has_changed(&self, chunk: usize) -> Option<bool> {
        Some(self.step_results.get(Step { chunk, is_probe: false })?.outcome.has_changes())
    }
}
