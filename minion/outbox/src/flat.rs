//! Queues flat events, whose data is the whole event body. Beacons send these.

use anyhow::{Context, Result};
use brine_wire::minion::events::EventContent;
use brine_wire::value::Value;
use tokio::sync::oneshot;

use super::{CheckedEvent, OVERHEAD_BYTES, Outbox, Waiter, mask_secrets};

impl Outbox {
    /// Queues the events in order, sharing syncs between them. A failed event does not stop the
    /// others.
    pub async fn enqueue_flat(&self, events: Vec<(String, Value)>) -> Result<()> {
        let (mut outcome, mut replies) = (Ok(()), Vec::new());
        for (mut tag, mut body) in events {
            mask_secrets(&mut tag, &mut body);
            let content = EventContent { is_flat: true, ..EventContent::new(tag, &body, None) };
            if let Err(error) = content.check(None) {
                outcome = Err(error.into());
                continue;
            }
            let cost = (OVERHEAD_BYTES + content.bytes()) as u32;
            let permit = self.0.capacity.clone().acquire_many_owned(cost).await?;
            let (reply, queued) = oneshot::channel();
            self.submit(CheckedEvent { content, one_master: false }, Waiter { reply, permit });
            replies.push(queued);
        }
        for queued in replies {
            outcome = outcome.and(queued.await.context("the process is stopping")?.map(drop));
        }
        outcome
    }
}
