//! Runs one master's [`Delivery`] on a session.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use brine_common::locked::Locked;
use brine_common::service::blocking;
use brine_common::transport::{Address, Backoff, CallError, LinkError, PendingReply, Sender};
use brine_wire::events::{ConfirmCopies, EventBatch, EventReply};
use brine_wire::{MasterIdentity, ToMaster};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Outbox;
use super::queue::{Delivery, Queued, Receipt, Unconfirmed};

/// How many batches may await their replies.
const WINDOW: usize = 4;

/// How often to look for what other processes have done.
pub(super) const POLL: Duration = Duration::from_millis(250);

/// The same for a service with nothing under way. A call delivers its own event, so this only
/// finds what one has failed to deliver, and waking is most of what an idle minion costs.
const IDLE_POLL: Duration = Duration::from_secs(2);

/// How long a call stays to hear that the rest of a cluster has its event. Without that word, the
/// event stays queued until the service or the next call hears it.
const LINGER: Duration = Duration::from_millis(100);

/// When a delivery is over.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Until {
    /// Failures are logged and tried again, and the end of the session is no error.
    SessionEnds,
    /// The master has this event and all before it. The first failure is returned.
    Delivered(Queued),
}

impl Outbox {
    /// Records that an address leads to a master that is served by another of its names, so that
    /// no event waits for this one.
    pub(crate) async fn meet(&self, address: &Address, master: &MasterIdentity) -> Result<()> {
        let (outbox, delivery) = (self.clone(), Delivery::new(address, master));
        blocking(move || outbox.with_queue(|queue, now| delivery.meet(queue, now))).await
    }

    /// Sends a master what it lacks. Deliveries do not wait for each other, and can be cancelled
    /// at any point.
    pub(crate) async fn deliver(
        &self,
        address: &Address,
        master: &MasterIdentity,
        sender: &Sender<ToMaster>,
        until: Until,
    ) -> Result<()> {
        let delivery = Arc::new(Mutex::new(Delivery::new(address, master)));
        let link = Link { outbox: self, sender, delivery, unconfirmed: watch::Sender::new(None) };
        let Until::Delivered(event) = until else {
            tokio::select! {
                () = link.keep_sending(address) => {}
                () = link.keep_confirming() => {}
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
    /// What this member has and the others may not, as of the last step.
    unconfirmed: watch::Sender<Option<Unconfirmed>>,
}

impl Link<'_> {
    /// Ends with the session.
    async fn keep_sending(&self, address: &Address) {
        let mut failing = None;
        while let Err(error) = self.run(None, &mut failing).await
            && !self.sender.is_closed()
        {
            let backoff = failing.get_or_insert_with(|| {
                tracing::warn!("events for master {address} stay queued: {error:#}");
                Backoff::default()
            });
            sleep(backoff.next_wait()).await;
            self.delivery.locked().start_over();
        }
    }

    /// Runs beside the sending, which never waits for the rest of a cluster.
    async fn keep_confirming(&self) {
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
        let Some(asked) = *self.unconfirmed.borrow() else { return Ok(true) };
        if !self.sender.call(ConfirmCopies {}).await? {
            return Ok(false);
        }
        let (outbox, delivery) = (self.outbox.clone(), self.delivery.clone());
        let record = move || {
            outbox.with_queue(|queue, now| delivery.locked().handle_confirmation(queue, now, asked))
        };
        blocking(record).await?;
        self.outbox.0.changed.send_replace(());
        Ok(true)
    }

    /// Ends when `goal` is delivered, or with the first failure. Each reply clears `failing`.
    async fn run(&self, goal: Option<Queued>, failing: &mut Option<Backoff>) -> Result<()> {
        let mut changed = self.outbox.0.changed.subscribe();
        let mut sent = VecDeque::<(PendingReply<EventReply>, Receipt)>::new();
        let mut answered = None;
        loop {
            changed.mark_unchanged();
            let replied = answered.is_some();
            let Some(batches) = self.step(answered.take(), WINDOW - sent.len(), goal).await? else {
                self.outbox.0.changed.send_replace(());
                return Ok(());
            };
            if replied {
                // Another link may be waiting for an event that was this master's alone.
                self.outbox.0.changed.send_replace(());
                *failing = None;
            }
            for (batch, receipt) in batches {
                sent.push_back((self.sender.start(batch).await?, receipt));
            }
            if sent.is_empty() && self.sender.is_closed() {
                return Err(CallError::Link(LinkError::Closed).into());
            }
            let room = sent.len() < WINDOW;
            let poll = if sent.is_empty() && goal.is_none() { IDLE_POLL } else { POLL };
            tokio::select! {
                biased;
                Some(reply) = async { Some((&mut sent.front_mut()?.0).await) } => {
                    answered = sent.pop_front().map(|(_, receipt)| receipt).zip(Some(reply?));
                }
                _ = changed.changed(), if room => {}
                () = sleep(poll) => {}
            }
        }
    }

    /// Takes in a reply, and returns the batches to send next, or `None` if `goal` is delivered.
    async fn step(
        &self,
        answered: Option<(Receipt, EventReply)>,
        room: usize,
        goal: Option<Queued>,
    ) -> Result<Option<Vec<(EventBatch, Receipt)>>> {
        let (outbox, delivery) = (self.outbox.clone(), self.delivery.clone());
        let unconfirmed = self.unconfirmed.clone();
        let step = move || {
            outbox.with_queue(|queue, now| {
                let mut delivery = delivery.locked();
                if let Some((receipt, reply)) = answered {
                    delivery.handle_reply(queue, now, receipt, reply)?;
                }
                unconfirmed.send_replace(delivery.unconfirmed(queue));
                let delivered = |delivery: &Delivery, queue: &_| {
                    goal.map_or(Ok(false), |goal| delivery.has_delivered(queue, goal))
                };
                // Asked first as well, so that no event is claimed and then left unsent.
                if delivered(&delivery, queue)? {
                    return Ok(None);
                }
                let mut batches = Vec::new();
                while batches.len() < room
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
