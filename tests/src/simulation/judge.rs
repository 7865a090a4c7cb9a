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

/// `masters` has the stores of each master, and `histories` those of the minions still alive. All
/// masters but the first count as one.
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
    let (lone, members) = (masters[0], &masters[1..]);
    let is_with_members = |event| members.iter().any(|stores| has(stores, event));
    let is_with_both = |&&event: &&u64| has(lone, event) && is_with_members(event);
    if let Some(event) = sent.for_one_master.iter().find(is_with_both) {
        return Err(Violation::Repeated(format!("{event} went to several masters")));
    }
    let queued: BTreeSet<u64> = histories.iter().flat_map(History::values).copied().collect();
    for (place, &stores) in masters.iter().enumerate() {
        // A member with a new disk must get back all that it had.
        let stores =
            if scenario.cluster && place > 0 { &stores[stores.len() - 1..] } else { stores };
        let lacks = |&event: &u64| {
            let is_for_one = scenario.failover || sent.for_one_master.contains(&event);
            let is_elsewhere = if place == 0 { is_with_members(event) } else { has(lone, event) };
            !(has(stores, event) || (is_for_one && is_elsewhere))
        };
        let lacking: Vec<u64> = queued.iter().copied().filter(lacks).collect();
        let told: u64 = stores.iter().map(|store| store.missed).sum();
        if lacking.len() as u64 > told {
            return Err(Violation::Lost(format!(
                "m{place} lacks {lacking:?}, with gaps of {told}"
            )));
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
    if store.missed > 0 && !scenario.drops_events() {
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
