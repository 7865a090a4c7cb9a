//! Publishes Salt's presence events.

use std::collections::BTreeSet;
use std::time::Duration;

use brine_wire::value::json;
use tokio::time::{Instant, sleep, timeout_at};

use super::Connections;
use crate::events::EventLog;

/// Changes are batched for this long, so that a fleet signing on produces a few full lists and not
/// one per minion.
const DEBOUNCE: Duration = Duration::from_secs(1);

/// Publishes each change, and the list of present minions after a change or after `interval`
/// without one.
pub(super) async fn publish_events(connections: Connections, events: EventLog, interval: Duration) {
    let (mut known, mut deadline) = (BTreeSet::new(), Instant::now() + interval);
    loop {
        if timeout_at(deadline, connections.changed()).await.is_ok() {
            sleep(DEBOUNCE).await;
        }
        let present = connections.present();
        if present != known {
            let new = Vec::from_iter(present.difference(&known));
            let lost = Vec::from_iter(known.difference(&present));
            events.publish("salt/presence/change".into(), json!({"new": new, "lost": lost}));
        } else if Instant::now() < deadline {
            continue;
        }
        events.publish("salt/presence/present".into(), json!({"present": present}));
        (known, deadline) = (present, Instant::now() + interval);
    }
}
