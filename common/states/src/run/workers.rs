//! The threads of the states that have `parallel`.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope};

use anyhow::{Context, Result};

/// The most threads at once, if `state_max_parallel` is 0.
const DEFAULT_LIMIT: usize = 64;

/// Runs tasks that return a `T`. The scope joins any that are left.
pub(super) struct Workers<'scope, 'env, T> {
    scope: &'scope Scope<'scope, 'env>,
    limit: usize,
    running: usize,
    sender: Sender<thread::Result<T>>,
    finished: Receiver<thread::Result<T>>,
}

impl<'scope, 'env, T: Send + 'scope> Workers<'scope, 'env, T> {
    pub(super) fn new(scope: &'scope Scope<'scope, 'env>, limit: usize) -> Self {
        let (sender, finished) = channel();
        let limit = if limit == 0 { DEFAULT_LIMIT } else { limit };
        Self { scope, limit, running: 0, sender, finished }
    }

    pub(super) fn has_room(&self) -> bool {
        self.running < self.limit
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running == 0
    }

    pub(super) fn spawn(&mut self, task: impl FnOnce() -> T + Send + 'scope) -> Result<()> {
        let sender = self.sender.clone();
        // Nothing receives the result if the run was cancelled.
        let report = move || _ = sender.send(catch_unwind(AssertUnwindSafe(task)));
        let spawned = thread::Builder::new().spawn_scoped(self.scope, report);
        spawned.context("cannot start a thread for `parallel`")?;
        self.running += 1;
        Ok(())
    }

    /// Returns the result of a task that has ended. With `waits`, blocks unless none is running.
    pub(super) fn next(&mut self, waits: bool) -> Option<T> {
        if self.is_idle() {
            return None;
        }
        let result = if waits { self.finished.recv().ok() } else { self.finished.try_recv().ok() }?;
        self.running -= 1;
        Some(result.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}
