//! Events whose data is their whole body, as beacons send them.

use anyhow::{Context, Result};
use brine_wire::events::Content;
use brine_wire::value::Value;
use tokio::sync::oneshot;

use super::{Caller, Draft, OVERHEAD_BYTES, Outbox, mask};

impl Outbox {
    /// Queues each tag with its map, in order and with few syncs. One that fails stops no other.
    pub(crate) async fn enqueue_flat(&self, events: Vec<(String, Value)>) -> Result<()> {
        let (mut outcome, mut answers) = (Ok(()), Vec::new());
        for (mut tag, mut body) in events {
            mask(&mut tag, &mut body);
            let content = Content { is_flat: true, ..Content::new(tag, &body, None) };
            if let Err(error) = content.check(None) {
                outcome = Err(error.into());
                continue;
            }
            let cost = (OVERHEAD_BYTES + content.bytes()) as u32;
            let room = self.0.room.clone().acquire_many_owned(cost).await?;
            let (answer, queued) = oneshot::channel();
            self.hand_over(Draft { content, one_master: false }, Caller { answer, room });
            answers.push(queued);
        }
        for queued in answers {
            outcome = outcome.and(queued.await.context("the process is stopping")?.map(drop));
        }
        outcome
    }
}
