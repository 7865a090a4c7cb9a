//! The table of the built-in runners, each with what it requires of its caller.

use std::ops::Deref;

use anyhow::Result;
use brine_access::Need;
use brine_runtime::function::{Function, FunctionDef, FunctionFuture, not_available};
use brine_wire::Call;

use super::RunnerContext;

pub(crate) struct Runner {
    function: FunctionDef<RunnerContext, ()>,
    pub(crate) need: Need,
}

impl Runner {
    /// Use [`Need::Granted`] only for a runner that limits what it reads and starts to its caller's
    /// rights.
    pub(super) const fn of<F: Function<RunnerContext, ()>>(need: Need) -> Self {
        Self { function: FunctionDef::of::<F>(), need }
    }
}

impl Deref for Runner {
    type Target = FunctionDef<RunnerContext, ()>;

    fn deref(&self) -> &Self::Target {
        &self.function
    }
}

/// One slice for each module.
pub(crate) struct Runners(pub(super) &'static [&'static [Runner]]);

impl Runners {
    pub(crate) fn entries(&self) -> impl Iterator<Item = &'static Runner> + use<> {
        self.0.iter().copied().flatten()
    }

    pub(crate) fn find(&self, name: &str) -> Result<&'static Runner> {
        let found = self.entries().find(|runner| runner.name == name);
        found.ok_or_else(|| not_available(name, self.entries().map(|runner| runner.name)))
    }

    /// Finds the runner and binds its arguments. An error here means that nothing has run.
    pub(super) fn start(&self, call: &Call, context: RunnerContext) -> Result<FunctionFuture<()>> {
        self.find(&call.function)?.start(call, context)
    }
}
