//! Salt's presence events.

use std::collections::BTreeSet;
use std::time::Duration;

use brine_wire::value::json;
use tokio::time::{Instant, sleep, timeout_at};

use super::Roster;
use crate::events::EventLog;

/// Changes are gathered for this long, so that a fleet that signs on makes a few lists of all its
/// minions, and not one for each.
const GATHERING: Duration = Duration::from_secs(1);

/// Logs each change, and lists who is present after it and whenever `interval` passes without one.
pub(super) async fn announce(roster: Roster, events: EventLog, interval: Duration) {
    let (mut known, mut due) = (BTreeSet::new(), Instant::now() + interval);
    loop {
        if timeout_at(due, roster.changed()).await.is_ok() {
            sleep(GATHERING).await;
        }
        let present = roster.present();
        if present != known {
            let new = Vec::from_iter(present.difference(&known));
            let lost = Vec::from_iter(known.difference(&present));
            events.publish("salt/presence/change".into(), json!({"new": new, "lost": lost}));
        } else if Instant::now() < due {
            continue;
        }
        events.publish("salt/presence/present".into(), json!({"present": present}));
        (known, due) = (present, Instant::now() + interval);
    }
}
