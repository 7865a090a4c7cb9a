//! Counts the changes for the `registered` events that would delay the registry's thread.

use brine_history::Spill;
use brine_runtime::daemon::blocking;
use tokio::sync::mpsc;

use super::History;
use crate::events::EventLog;
use crate::inventory::registry::Registered;

impl History {
    /// Publishes the events in order, forever.
    pub(crate) async fn publish_counted(
        self,
        mut queue: mpsc::UnboundedReceiver<Registered>,
        events: EventLog,
    ) {
        while let Some(event) = queue.recv().await {
            let (history, events) = (self.clone(), events.clone());
            blocking(move || {
                let read = |name| history.read_chunk(&event.local, name);
                event.publish(&events, &read, Spill::to(history.registry.scratch()));
            })
            .await;
        }
    }
}
