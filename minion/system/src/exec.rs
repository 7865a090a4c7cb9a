//! What this crate needs from its caller, which is blocking code that may be cancelled.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_runtime::daemon::blocking;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::command::{CommandOutput, SystemCommand};

/// The context of an operation on the host.
pub trait Exec {
    fn cancellation(&self) -> &Cancellation;

    /// A private directory for lock files and downloads. It may not exist yet.
    fn data_dir(&self) -> &Path;

    /// Fetches a `salt://` file, and returns the path of the local copy.
    fn fetch(&self, url: &str) -> Result<PathBuf>;

    fn sleep(&self, length: Duration) -> Result<()> {
        self.cancellation().wait(async {
            tokio::time::sleep(length).await;
            Ok(())
        })
    }

    /// Runs a program. Fails only if it cannot be started.
    fn run(&self, command: SystemCommand) -> Result<CommandOutput> {
        self.cancellation().wait(command.run())
    }

    /// Runs a program and returns its stdout. A nonzero status is an error that includes its
    /// stderr, or else its stdout.
    fn output(&self, command: SystemCommand) -> Result<String> {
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

const STOPPED: &str = "the job was stopped";

/// Lets a blocking thread wait for futures on the runtime, and detect cancellation.
#[derive(Clone)]
pub struct Cancellation {
    runtime: Handle,
    /// The sender is dropped when the call is cancelled.
    alive: watch::Receiver<()>,
}

impl Cancellation {
    /// Runs `task` on a blocking thread. Dropping the future makes the task's current and future
    /// waits fail.
    pub async fn run_blocking<T: Send + 'static>(
        task: impl FnOnce(Self) -> T + Send + 'static,
    ) -> T {
        let (_alive_guard, alive) = watch::channel(());
        let cancellation = Self { runtime: Handle::current(), alive };
        blocking(move || task(cancellation)).await
    }

    /// Blocks until the future completes or the call is cancelled.
    pub fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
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
    pub fn check(&self) -> Result<()> {
        ensure!(self.alive.has_changed().is_ok(), STOPPED);
        Ok(())
    }
}
