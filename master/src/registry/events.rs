//! The events about inventories. Every member logs its own, and the time that the minion gives for a
//! change or a failure makes them cause one reaction.

use std::time::Duration;

use brine_common::clock::Timestamp;
use brine_wire::register::removes_most;
use brine_wire::value::json;
use brine_wire::{Epoch, ManifestHash, Scope};

use super::manifests::Edition;
use crate::events::EventLog;

/// How far a minion's time may be from the master's. The reactor accepts somewhat more.
const OLDEST: Duration = Duration::from_secs(6 * 24 * 60 * 60);
const CLOSE: Duration = Duration::from_secs(30 * 60);

/// When a scope came to have `manifest`, if it had `before` and its minion says `since`.
pub(super) fn change_time(
    before: Option<&Edition>,
    manifest: ManifestHash,
    since: Option<u64>,
) -> u64 {
    let Timestamp(now) = Timestamp::now();
    match before {
        Some(same) if same.head.version.manifest == manifest => {
            changed(same).max(plausible(since, OLDEST).unwrap_or(0))
        }
        Some(_) => plausible(since, OLDEST).unwrap_or(now),
        // Records that the minion has long had are still news to a master that has just accepted it.
        None => plausible(since, CLOSE).unwrap_or(now),
    }
}

/// `previous` is the number of resources that the edition replaces.
pub(super) fn registered(events: &EventLog, edition: &Edition, previous: u64) {
    let (scope, version, count) = (edition.scope(), edition.head.version, edition.count);
    let most_removed = removes_most(previous, count);
    if most_removed {
        tracing::warn!(
            "most resources of {scope} are removed: it has {count} in place of {previous}"
        );
    }
    let body = json!({
        "id": scope.minion, "type": scope.rtype, "generation": version.generation,
        "count": count, "previous_count": previous, "most_removed": most_removed,
    });
    let change = format!("{} {}", version.epoch.0, version.manifest);
    events.publish_shared(tag(scope, "registered"), body, changed(edition), &change);
}

pub(super) fn failed(
    events: &EventLog,
    scope: &Scope,
    epoch: Epoch,
    error: &str,
    since: Option<u64>,
) {
    tracing::warn!("{scope} was not registered: {error}");
    let body = json!({"id": scope.minion, "type": scope.rtype, "error": error});
    let time = plausible(since, OLDEST).unwrap_or(Timestamp::now().0);
    events.publish_shared(tag(scope, "failed"), body, time, &epoch.0.to_string());
}

fn tag(scope: &Scope, what: &str) -> String {
    format!("brine/resource/{}/{}/{what}", scope.minion, scope.rtype)
}

fn changed(edition: &Edition) -> u64 {
    edition.head.changed.unwrap_or(edition.head.registered)
}

fn plausible(since: Option<u64>, oldest: Duration) -> Option<u64> {
    let now = Timestamp::now();
    since.filter(|&it| now.since(Timestamp(it)) <= oldest && Timestamp(it).since(now) <= CLOSE)
}
