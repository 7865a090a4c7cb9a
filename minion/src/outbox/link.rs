//! Runs one master's [`Delivery`] on a session.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use brine_common::service::blocking;
use brine_common::transport::{Address, Backoff, CallError, LinkError, PendingReply, Sender};
use brine_wire::events::{EventBatch, EventReply};
use brine_wire::{MasterIdentity, ToMaster};
use tokio::time::sleep;

use super::queue::{Delivery, Queued, Receipt};
use super::{Outbox, lock};

/// How many batches may await their replies.
const WINDOW: usize = 4;

/// How often to look for what other processes have done.
pub(super) const POLL: Duration = Duration::from_millis(250);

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
        let mut link = Link { outbox: self, sender, delivery, failing: None };
        if let Until::Delivered(event) = until {
            return link.run(Some(event)).await;
        }
        while let Err(error) = link.run(None).await
            && !sender.is_closed()
        {
            let backoff = link.failing.get_or_insert_with(|| {
                tracing::warn!("events for master {address} stay queued: {error:#}");
                Backoff::default()
            });
            sleep(backoff.next_wait()).await;
            lock(&link.delivery).start_over();
        }
        Ok(())
    }
}

struct Link<'a> {
    outbox: &'a Outbox,
    sender: &'a Sender<ToMaster>,
    delivery: Arc<Mutex<Delivery>>,
    /// Set from a failure until the next reply.
    failing: Option<Backoff>,
}

impl Link<'_> {
    /// Ends when `goal` is delivered, or with the first failure.
    async fn run(&mut self, goal: Option<Queued>) -> Result<()> {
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
                self.failing = None;
            }
            for (batch, receipt) in batches {
                sent.push_back((self.sender.start(batch).await?, receipt));
            }
            if sent.is_empty() && self.sender.is_closed() {
                return Err(CallError::Link(LinkError::Closed).into());
            }
            let room = sent.len() < WINDOW;
            tokio::select! {
                biased;
                Some(reply) = async { Some((&mut sent.front_mut()?.0).await) } => {
                    answered = sent.pop_front().map(|(_, receipt)| receipt).zip(Some(reply?));
                }
                _ = changed.changed(), if room => {}
                () = sleep(POLL) => {}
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
        let step = move || {
            outbox.with_queue(|queue, now| {
                let mut delivery = lock(&delivery);
                if let Some((receipt, reply)) = answered {
                    delivery.handle_reply(queue, now, receipt, reply)?;
                }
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
