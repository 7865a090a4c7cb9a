//! A part of the master that owns its state on a thread of its own.
//!
//! Its commands are taken in groups, so that one sync of the disk serves all that arrived during
//! the one before. The queue has no bound of its own: every sender waits for its answer, or holds
//! the bytes against its connection's bound.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::oneshot;

const LARGEST_GROUP: usize = 4096;

/// The handle by which commands reach the thread.
pub(crate) struct Worker<Command>(mpsc::Sender<Command>);

impl<Command> Clone for Worker<Command> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Command: Send + 'static> Worker<Command> {
    /// `handle` gets each group in order, and an empty one after `idle` without any.
    pub(crate) fn spawn(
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
                handle(first.into_iter().chain(commands.try_iter()).take(LARGEST_GROUP).collect());
            }
        };
        std::thread::Builder::new()
            .name(name.to_owned())
            .spawn(run)
            .context("cannot start a thread")?;
        Ok(Self(sender))
    }

    pub(crate) fn tell(&self, command: Command) {
        // The thread ends only with its last handle, or with the process.
        let _ = self.0.send(command);
    }

    pub(crate) async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> T {
        let (reply, answer) = oneshot::channel();
        self.tell(command(reply));
        answer.await.expect("a worker answers every command")
    }
}
