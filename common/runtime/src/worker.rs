//! An actor: a component that owns its state on a dedicated thread.
//!
//! Commands are handled in groups, so one fsync covers everything that arrived during the previous
//! one. The queue is unbounded, because every sender either waits for its reply or counts the bytes
//! against its connection's limit.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::oneshot;

const MAX_GROUP: usize = 4096;

/// A handle for sending commands to the thread.
pub struct Worker<Command>(mpsc::Sender<Command>);

impl<Command> Clone for Worker<Command> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Command: Send + 'static> Worker<Command> {
    /// Starts the thread. `handle` receives each group in order, and an empty group after `idle`
    /// without commands.
    pub fn spawn(
        name: &str,
        idle: Duration,
        mut handle: impl FnMut(Vec<Command>) + Send + 'static,
    ) -> Result<Self> {
        let (sender, commands) = mpsc::channel();
        let run = move || {
            loop {
                let first = match commands.recv_timeout(idle) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    received => received.ok(),
                };
                handle(first.into_iter().chain(commands.try_iter()).take(MAX_GROUP).collect());
            }
        };
        std::thread::Builder::new()
            .name(name.to_owned())
            .spawn(run)
            .context("cannot start a thread")?;
        Ok(Self(sender))
    }

    pub fn send(&self, command: Command) {
        // This cannot fail: the thread exits only when the last handle is dropped, or with the
        // process.
        let _ = self.0.send(command);
    }

    pub async fn call<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> T {
        let (reply, answer) = oneshot::channel();
        self.send(command(reply));
        answer.await.expect("a worker answers every command")
    }
}
