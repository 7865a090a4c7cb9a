//! Publishes events about inventories. Every master logs its own event. They all use the minion's
//! timestamp for the change or failure, so that they trigger a single reaction.

use std::time::Duration;

use brine_runtime::clock::Timestamp;
use brine_wire::minion::register::removes_most;
use brine_wire::value::json;
use brine_wire::{Epoch, ManifestHash, Scope};

use super::manifests::InventoryVersion;
use crate::events::EventLog;

/// How far a minion's timestamp may be from the master's clock. The reactor accepts somewhat more.
const MAX_AGE: Duration = Duration::from_secs(6 * 24 * 60 * 60);
const MAX_SKEW: Duration = Duration::from_secs(30 * 60);

/// Returns the time at which a scope changed to `manifest`, given its previous inventory and the
/// time that the minion reports.
pub(super) fn change_time(
    before: Option<&InventoryVersion>,
    manifest: ManifestHash,
    since: Option<u64>,
) -> u64 {
    let Timestamp(now) = Timestamp::now();
    match before {
        Some(same) if same.head.version.manifest == manifest => {
            changed_at(same).max(if_plausible(since, MAX_AGE).unwrap_or(0))
        }
        Some(_) => if_plausible(since, MAX_AGE).unwrap_or(now),
        // A minion's old records are still new to a master that has only just accepted it.
        None => if_plausible(since, MAX_SKEW).unwrap_or(now),
    }
}

/// `previous` is the number of resources in the inventory being replaced.
pub(super) fn registered(events: &EventLog, inventory: &InventoryVersion, previous: u64) {
    let (scope, version, count) = (inventory.scope(), inventory.head.version, inventory.count);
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
    events.publish_shared(tag(scope, "registered"), body, changed_at(inventory), &change);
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
    let time = if_plausible(since, MAX_AGE).unwrap_or(Timestamp::now().0);
    events.publish_shared(tag(scope, "failed"), body, time, &epoch.0.to_string());
}

fn tag(scope: &Scope, what: &str) -> String {
    format!("brine/resource/{}/{}/{what}", scope.minion, scope.rtype)
}

fn changed_at(inventory: &InventoryVersion) -> u64 {
    inventory.head.changed.unwrap_or(inventory.head.registered)
}

fn if_plausible(since: Option<u64>, max_age: Duration) -> Option<u64> {
    let now = Timestamp::now();
    since.filter(|&it| now.since(Timestamp(it)) <= max_age && Timestamp(it).since(now) <= MAX_SKEW)
}
