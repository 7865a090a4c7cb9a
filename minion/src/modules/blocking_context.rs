//! Support for functions written as blocking code, which run on their own thread.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_wire::Call;
use brine_wire::value::{Key, Value};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::cmd::{CommandOutput, SystemCommand};
use super::{CallContext, Return};

const STOPPED: &str = "the job was stopped";

/// The context of a blocking function.
#[derive(Clone)]
pub(crate) struct BlockingContext {
    pub(crate) call_ctx: CallContext,
    pub(crate) cancellation: Cancellation,
}

/// Lets a blocking thread wait for futures on the runtime, and detect cancellation.
#[derive(Clone)]
pub(crate) struct Cancellation {
    runtime: Handle,
    /// The sender is dropped when the call is cancelled.
    alive: watch::Receiver<()>,
}

/// A function written as blocking code. Register it with `HostFunction::of::<Blocking<T>>()`.
pub(crate) trait BlockingFunction: DeserializeOwned + Send + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    fn run(self, ctx: &BlockingContext) -> Result<Return>;
}

#[derive(Deserialize)]
#[serde(transparent)]
pub(crate) struct Blocking<T>(T);

impl<T: BlockingFunction> Function<CallContext, Return> for Blocking<T> {
    const NAME: &'static str = T::NAME;
    const HELP: &'static str = T::HELP;

    async fn run(self, call_ctx: CallContext) -> Result<Return> {
        call_ctx.ctx(move |ctx| self.0.run(ctx)).await
    }
}

impl CallContext {
    /// Runs `task` on a blocking thread. Dropping the future makes the task's current and future
    /// waits fail.
    pub(crate) async fn ctx<T: Send + 'static>(
        self,
        task: impl FnOnce(&BlockingContext) -> T + Send + 'static,
    ) -> T {
        let (_alive_guard, alive) = watch::channel(());
        let ctx = BlockingContext {
            call_ctx: self,
            cancellation: Cancellation { runtime: Handle::current(), alive },
        };
        blocking(move || task(&ctx)).await
    }
}

impl Cancellation {
    pub(crate) fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let mut alive = self.alive.clone();
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = alive.changed() => bail!(STOPPED),
                outcome = future => outcome,
            }
        })
    }

    /// Fails if the call was cancelled. For long loops that never wait.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.alive.has_changed().is_ok(), STOPPED);
        Ok(())
    }
}

impl BlockingContext {
    pub(crate) fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancellation.wait(future)
    }

    /// Runs one of the minion's functions.
    pub(crate) fn call(&self, call: &Call) -> Result<Return> {
        self.wait(super::start(call, self.call_ctx.clone())?)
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

    pub(crate) fn sleep(&self, length: Duration) -> Result<()> {
        self.wait(async {
            tokio::time::sleep(length).await;
            Ok(())
        })
    }

    /// Runs a program. Fails only if it cannot be started.
    pub(crate) fn run(&self, command: SystemCommand) -> Result<CommandOutput> {
        self.wait(command.run())
    }

    /// Runs a program and returns its stdout. A nonzero status is an error that includes its
    /// stderr, or else its stdout.
    pub(crate) fn output(&self, command: SystemCommand) -> Result<String> {
        let program = command.program().to_owned();
        let result = self.run(command)?;
        let message = if result.stderr.is_empty() { &result.stdout } else { &result.stderr };
        ensure!(
            result.succeeded(),
            "{program} failed with status {}: {message}",
            result.function_retcode
        );
        Ok(result.stdout)
    }
}
