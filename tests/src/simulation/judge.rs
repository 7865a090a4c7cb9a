//! The promise, as a check of what the masters logged against what the minion was told.
//!
//! An event is known here by a number of its own, which is its data.

use std::collections::{BTreeMap, BTreeSet};

use super::Scenario;

#[derive(Debug, thiserror::Error)]
pub(super) enum Violation {
    #[error("lost: {0}")]
    Lost(String),
    #[error("repeated: {0}")]
    Repeated(String),
    #[error("out of order: {0}")]
    Reordered(String),
    #[error("untrue: {0}")]
    Untrue(String),
    #[error("the outbox does not drain")]
    Stuck,
}

/// All that one store has ever logged.
#[derive(Default)]
pub(super) struct Heard {
    pub(super) events: Vec<u64>,
    /// The sum of its gaps.
    pub(super) missed: u64,
}

/// The events that an outbox said it had queued, by their places in it. A call that failed or was
/// killed may have queued its event too.
pub(super) type History = BTreeMap<u64, u64>;

/// What the senders know, across all copies of the minion.
#[derive(Default)]
pub(super) struct Sent {
    pub(super) for_one_master: BTreeSet<u64>,
    pub(super) refused: BTreeSet<u64>,
}

/// `masters` has the stores of each master, and `histories` those of the minions still alive.
pub(super) fn judge(
    scenario: Scenario,
    sent: &Sent,
    histories: &[History],
    masters: &[&[Heard]],
) -> Result<(), Violation> {
    for (wipes, store) in masters.iter().flat_map(|stores| stores.iter().enumerate()) {
        // To a new store, one clone may send late what the other had given to the old store.
        let ordered = if scenario.images && wipes > 0 { &[] } else { histories };
        judge_log(scenario, sent, ordered, store)?;
    }
    let has = |stores: &[Heard], event| stores.iter().any(|store| store.events.contains(&event));
    let holders = |event| masters.iter().filter(|stores| has(stores, event)).count();
    if let Some(event) = sent.for_one_master.iter().find(|&&event| holders(event) > 1) {
        return Err(Violation::Repeated(format!("{event} went to several masters")));
    }
    let queued: BTreeSet<u64> = histories.iter().flat_map(History::values).copied().collect();
    for stores in masters {
        let lacks = |&event: &u64| match scenario.failover || sent.for_one_master.contains(&event) {
            true => holders(event) == 0,
            false => !has(stores, event),
        };
        let lacking: Vec<u64> = queued.iter().copied().filter(lacks).collect();
        let told: u64 = stores.iter().map(|store| store.missed).sum();
        if lacking.len() as u64 > told {
            return Err(Violation::Lost(format!("{lacking:?}, with gaps of {told}")));
        }
    }
    Ok(())
}

fn judge_log(
    scenario: Scenario,
    sent: &Sent,
    histories: &[History],
    store: &Heard,
) -> Result<(), Violation> {
    let mut places = BTreeMap::new();
    for (place, event) in store.events.iter().enumerate() {
        if places.insert(event, place).is_some() {
            return Err(Violation::Repeated(format!("{event} in {:?}", store.events)));
        }
        if sent.refused.contains(event) {
            return Err(Violation::Untrue(format!("{event} was refused, and is logged")));
        }
    }
    if store.missed > 0 && !scenario.tight_outbox {
        return Err(Violation::Untrue("a gap was declared where nothing was dropped".into()));
    }
    for history in histories {
        let logged: Vec<_> = history.values().filter(|event| places.contains_key(event)).collect();
        if let Some(pair) = logged.windows(2).find(|pair| places[pair[0]] >= places[pair[1]]) {
            return Err(Violation::Reordered(format!("{pair:?} in {:?}", store.events)));
        }
    }
    Ok(())
}
