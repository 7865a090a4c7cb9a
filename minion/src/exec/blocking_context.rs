//! Support for functions written as blocking code, which run on their own thread.

use std::path::{Path, PathBuf};

use anyhow::Result;
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_system::command::{CommandOutput, SystemCommand};
use brine_system::{Cancellation, Exec};
use brine_wire::Call;
use brine_wire::value::{Key, Value};

use super::CallContext;

/// The context of a blocking function.
#[derive(Clone)]
pub(crate) struct BlockingContext {
    pub(crate) call_ctx: CallContext,
    pub(crate) cancellation: Cancellation,
}

impl CallContext {
    /// Runs `task` on a blocking thread. Dropping the future makes the task's current and future
    /// waits fail.
    pub(crate) async fn blocking<T: Send + 'static>(
        self,
        task: impl FnOnce(&BlockingContext) -> T + Send + 'static,
    ) -> T {
        Cancellation::run_blocking(move |cancellation| {
            task(&BlockingContext { call_ctx: self, cancellation })
        })
        .await
    }
}

impl BlockingContext {
    pub(crate) fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancellation.wait(future)
    }

    /// Runs one of the minion's functions.
    pub(crate) fn call(&self, call: &Call) -> Result<Return> {
        if let Some(managed) = self.call_ctx.managed() {
            return managed.call(self, call);
        }
        self.call_ctx.settings.disabled.check(&call.function)?;
        match self.call_python(call)? {
            Some(outcome) => Ok(outcome),
            None => self.wait(self.call_ctx.start_builtin(call)?),
        }
    }

    /// Like [`call`](Self::call), with positional and keyword arguments.
    pub(crate) fn call_with(
        &self,
        function: &str,
        args: impl IntoIterator<Item = Value>,
        kwargs: impl IntoIterator<Item = (Key, Value)>,
    ) -> Result<Return> {
        self.call(&Call {
            function: function.into(),
            args: args.into_iter().map(Into::into).collect(),
            kwargs: kwargs.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        })
    }
}

impl Exec for BlockingContext {
    fn cancellation(&self) -> &Cancellation {
        &self.cancellation
    }

    fn data_dir(&self) -> &Path {
        &self.call_ctx.settings.paths.data
    }

    fn run(&self, command: SystemCommand) -> Result<CommandOutput> {
        self.wait(command.inheriting(&self.call_ctx.environment).run())
    }

    fn fetch(&self, url: &str) -> Result<PathBuf> {
        Ok(python::text(&self.call_with("cp.cache_file", [url.into()], [])?.value).into())
    }
}
