//! Work that waits on disks and programs, written as plain code for a thread of its own.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_wire::Call;
use brine_wire::value::{Key, Value};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::cmd::{Ran, Tool};
use super::{Host, Return};

const STOPPED: &str = "the job was stopped";

/// What such code runs in.
#[derive(Clone)]
pub(crate) struct Work {
    pub(crate) host: Host,
    pub(crate) waiter: Waiter,
}

/// Waits on the working thread for what the I/O thread does.
#[derive(Clone)]
pub(crate) struct Waiter {
    runtime: Handle,
    /// Its sender lives as long as somebody wants the work.
    wanted: watch::Receiver<()>,
}

/// A function that is plain code. Its line in a table is `HostFunction::of::<Blocking<It>>()`.
pub(crate) trait Task: DeserializeOwned + Send + 'static {
    const NAME: &'static str;
    const HELP: &'static str;

    fn run(self, work: &Work) -> Result<Return>;
}

#[derive(Deserialize)]
#[serde(transparent)]
pub(crate) struct Blocking<T>(T);

impl<T: Task> Function<Host, Return> for Blocking<T> {
    const NAME: &'static str = T::NAME;
    const HELP: &'static str = T::HELP;

    async fn run(self, host: Host) -> Result<Return> {
        host.work(move |work| self.0.run(work)).await
    }
}

impl Host {
    /// Dropping the future makes whatever `task` waits for fail, then and afterwards.
    pub(crate) async fn work<T: Send + 'static>(
        self,
        task: impl FnOnce(&Work) -> T + Send + 'static,
    ) -> T {
        let (_wanting, wanted) = watch::channel(());
        let work = Work { host: self, waiter: Waiter { runtime: Handle::current(), wanted } };
        blocking(move || task(&work)).await
    }
}

impl Waiter {
    pub(crate) fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let mut wanted = self.wanted.clone();
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = wanted.changed() => bail!(STOPPED),
                outcome = future => outcome,
            }
        })
    }

    /// For a long loop that never waits.
    pub(crate) fn go_on(&self) -> Result<()> {
        ensure!(self.wanted.has_changed().is_ok(), STOPPED);
        Ok(())
    }
}

impl Work {
    pub(crate) fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        self.waiter.wait(future)
    }

    /// Runs one of the minion's functions.
    pub(crate) fn call(&self, call: &Call) -> Result<Return> {
        self.wait(super::start(call, self.host.clone())?)
    }

    /// The same, with arguments by position and by name.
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

    /// Runs a program. It is an error only if that cannot be started.
    pub(crate) fn run(&self, tool: Tool) -> Result<Ran> {
        self.wait(tool.run())
    }

    /// What a program prints. Any status but 0 is an error, which has what it complained of.
    pub(crate) fn output(&self, tool: Tool) -> Result<String> {
        let program = tool.program().to_owned();
        let ran = self.run(tool)?;
        let complaint = if ran.stderr.is_empty() { &ran.stdout } else { &ran.stderr };
        ensure!(ran.succeeded(), "{program} failed with status {}: {complaint}", ran.verdict);
        Ok(ran.stdout)
    }
}
