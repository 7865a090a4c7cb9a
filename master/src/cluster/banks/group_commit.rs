//! Commits queued writes to a bank in batches, with one fsync for each batch, and replies once the
//! batch has replicated.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;

use super::{Bank, Copies, Receipt};

const MAX_BATCH: usize = 4096;

/// How long a reply waits for the batch to replicate to the other masters.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(1);

/// Turns one bank's queued writes into rows, and answers their senders.
pub(crate) trait BatchWriter: Send + Sync + 'static {
    type Write: Send;
    /// A sender that awaits the outcome of its batch.
    type Waiter: Send;

    /// The start of the warning for a batch that failed.
    const FAILURE: &str;

    /// The pause after a commit with several waiters, which lets the next batch grow.
    const BATCH_DELAY: Option<Duration> = None;

    /// Writes a batch in one commit. The receipt is `None` if nothing had to be written.
    fn write(
        &self,
        bank: &Bank,
        batch: Vec<Self::Write>,
    ) -> impl Future<Output = (Result<Option<Receipt>>, Vec<Self::Waiter>)> + Send;

    fn reply(waiter: Self::Waiter, outcome: Result<(), &anyhow::Error>);
}

impl Bank {
    /// Starts a task that commits what is sent to the returned queue, until the queue is dropped.
    /// The queue is unbounded, so the caller must limit what it sends.
    pub(crate) fn start_group_commit<W: BatchWriter>(
        &self,
        writer: W,
    ) -> mpsc::UnboundedSender<W::Write> {
        let (writes, queue) = mpsc::unbounded_channel();
        tokio::spawn(run(self.clone(), writer, queue));
        writes
    }
}

async fn run<W: BatchWriter>(bank: Bank, writer: W, mut queue: mpsc::UnboundedReceiver<W::Write>) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, MAX_BATCH).await > 0 {
        let (written, waiters) = writer.write(&bank, std::mem::take(&mut batch)).await;
        let is_busy = waiters.len() > 1 && matches!(written, Ok(Some(_)));
        // The next batch does not wait for this one to replicate.
        tokio::spawn(reply_once_replicated::<W>(bank.clone(), written, waiters));
        if is_busy && let Some(delay) = W::BATCH_DELAY {
            tokio::time::sleep(delay).await;
        }
    }
}

async fn reply_once_replicated<W: BatchWriter>(
    bank: Bank,
    written: Result<Option<Receipt>>,
    waiters: Vec<W::Waiter>,
) {
    match &written {
        Ok(Some(receipt)) => {
            bank.wait_replicated(receipt, Copies::All, REPLICATION_TIMEOUT).await;
        }
        Ok(None) => {}
        Err(error) => tracing::warn!("{}: {error:#}", W::FAILURE),
    }
    for waiter in waiters {
        W::reply(waiter, written.as_ref().map(drop));
    }
}
