//! Runs one master's [`Delivery`] on a session.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_transport::{Address, Backoff, CallError, LinkError, PendingReply, Sender};
use brine_wire::minion::events::{ConfirmReplication, EventBatch, EventReply};
use brine_wire::{MasterIdentity, ToMaster};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Outbox;
use super::queue::{BatchToken, Delivery, QueuedEvent, Unconfirmed};

/// The maximum number of batches awaiting a reply.
const MAX_IN_FLIGHT: usize = 4;

/// How often to check the queue for changes made by other processes.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The poll interval of an idle daemon. A one-shot call delivers its own event, so polling only
/// picks up those that a call failed to deliver, and wakeups are most of an idle minion's cost.
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// How long a one-shot call waits for confirmation that the whole cluster has its event. Without
/// it, the event stays queued until the daemon or the next call gets the confirmation.
const LINGER: Duration = Duration::from_millis(100);

/// When a delivery stops.
#[derive(Debug, Clone, Copy)]
pub enum Until {
    /// Runs until the session ends, which is not an error. Failures are logged and retried.
    SessionEnds,
    /// Runs until the master has this event and all earlier ones. Returns the first failure.
    Delivered(QueuedEvent),
}

#[derive(Debug, thiserror::Error)]
pub enum DeliveryError {
    /// A request to the master failed.
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl Outbox {
    /// Records that `address` leads to a master that is already connected under another address, so
    /// that no event waits for this address.
    pub async fn record_alias(&self, address: &Address, master: &MasterIdentity) -> Result<()> {
        let (outbox, delivery) = (self.clone(), Delivery::new(address, master));
        blocking(move || outbox.with_queue(|queue, now| delivery.record_alias(queue, now))).await
    }

    /// Sends a master the events that it is missing. Deliveries are independent of each other, and
    /// cancel-safe.
    pub async fn deliver(
        &self,
        address: &Address,
        master: &MasterIdentity,
        sender: &Sender<ToMaster>,
        until: Until,
    ) -> Result<(), DeliveryError> {
        let delivery = Arc::new(Mutex::new(Delivery::new(address, master)));
        let link = Link { outbox: self, sender, delivery, unconfirmed: watch::Sender::new(None) };
        let Until::Delivered(event) = until else {
            tokio::select! {
                () = link.send_loop(address) => {}
                () = link.confirm_loop() => {}
            }
            return Ok(());
        };
        link.run(Some(event), &mut None).await?;
        let _ = timeout(LINGER, link.confirm()).await;
        Ok(())
    }
}

struct Link<'a> {
    outbox: &'a Outbox,
    sender: &'a Sender<ToMaster>,
    delivery: Arc<Mutex<Delivery>>,
    /// The position that this member has acknowledged but not yet confirmed as replicated, as of
    /// the last step.
    unconfirmed: watch::Sender<Option<Unconfirmed>>,
}

impl Link<'_> {
    /// Sends batches, retrying after failures, until the session ends.
    async fn send_loop(&self, address: &Address) {
        let mut retry = None;
        while let Err(error) = self.run(None, &mut retry).await
            && !self.sender.is_closed()
        {
            let backoff = retry.get_or_insert_with(|| {
                tracing::warn!("events for master {address} stay queued: {error:#}");
                Backoff::default()
            });
            sleep(backoff.next_wait()).await;
            self.delivery.locked().reset();
        }
    }

    /// Confirms replication concurrently with sending, so that sending never waits for the rest of
    /// the cluster.
    async fn confirm_loop(&self) {
        let (mut unconfirmed, mut backoff) = (self.unconfirmed.subscribe(), Backoff::default());
        while unconfirmed.wait_for(Option::is_some).await.is_ok() {
            if self.confirm().await.is_ok_and(|confirmed| confirmed) {
                backoff = Backoff::default();
            }
            sleep(backoff.next_wait()).await;
        }
    }

    /// Returns whether the whole cluster has what this member has acknowledged.
    async fn confirm(&self) -> Result<bool> {
        let Some(pending) = *self.unconfirmed.borrow() else { return Ok(true) };
        if !self.sender.call(ConfirmReplication {}).await? {
            return Ok(false);
        }
        let (outbox, delivery) = (self.outbox.clone(), self.delivery.clone());
        let record = move || {
            outbox
                .with_queue(|queue, now| delivery.locked().handle_confirmation(queue, now, pending))
        };
        blocking(record).await?;
        self.outbox.0.changed.send_replace(());
        Ok(true)
    }

    /// Sends batches until `goal` is delivered or something fails. Each reply resets `retry`.
    async fn run(
        &self,
        goal: Option<QueuedEvent>,
        retry: &mut Option<Backoff>,
    ) -> Result<(), DeliveryError> {
        let mut changed = self.outbox.0.changed.subscribe();
        let mut sent = VecDeque::<(PendingReply<EventReply>, BatchToken)>::new();
        let mut last_reply = None;
        loop {
            changed.mark_unchanged();
            let replied = last_reply.is_some();
            let Some(batches) =
                self.step(last_reply.take(), MAX_IN_FLIGHT - sent.len(), goal).await?
            else {
                self.outbox.0.changed.send_replace(());
                return Ok(());
            };
            if replied {
                // Wake the other links: one may be waiting for a single-master event that this
                // master had claimed.
                self.outbox.0.changed.send_replace(());
                *retry = None;
            }
            for (batch, token) in batches {
                sent.push_back((self.sender.start(batch).await?, token));
            }
            if sent.is_empty() && self.sender.is_closed() {
                return Err(CallError::Link(LinkError::Closed).into());
            }
            let has_capacity = sent.len() < MAX_IN_FLIGHT;
            let poll =
                if sent.is_empty() && goal.is_none() { IDLE_POLL_INTERVAL } else { POLL_INTERVAL };
            tokio::select! {
                biased;
                Some(reply) = async { Some((&mut sent.front_mut()?.0).await) } => {
                    last_reply = sent.pop_front().map(|(_, token)| token).zip(Some(reply?));
                }
                _ = changed.changed(), if has_capacity => {}
                () = sleep(poll) => {}
            }
        }
    }

    /// Handles a reply, and returns the next batches to send, or `None` if `goal` is delivered.
    async fn step(
        &self,
        last_reply: Option<(BatchToken, EventReply)>,
        capacity: usize,
        goal: Option<QueuedEvent>,
    ) -> Result<Option<Vec<(EventBatch, BatchToken)>>> {
        let (outbox, delivery) = (self.outbox.clone(), self.delivery.clone());
        let unconfirmed = self.unconfirmed.clone();
        let step = move || {
            outbox.with_queue(|queue, now| {
                let mut delivery = delivery.locked();
                if let Some((token, reply)) = last_reply {
                    delivery.handle_reply(queue, now, token, reply)?;
                }
                unconfirmed.send_replace(delivery.unconfirmed(queue));
                let delivered = |delivery: &Delivery, queue: &_| {
                    goal.map_or(Ok(false), |goal| delivery.has_delivered(queue, goal))
                };
                // Check before polling too, so that no event is claimed and then left unsent.
                if delivered(&delivery, queue)? {
                    return Ok(None);
                }
                let mut batches = Vec::new();
                while batches.len() < capacity
                    && let Some(batch) = delivery.poll_batch(queue, now)?
                {
                    batches.push(batch);
                }
                Ok((!batches.is_empty() || !delivered(&delivery, queue)?).then_some(batches))
            })
        };
        tokio::task::spawn_blocking(step).await?
    }
}
