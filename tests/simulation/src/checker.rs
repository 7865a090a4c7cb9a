//! Checks the delivery guarantee, by comparing the masters' logs with what the outbox accepted.
//!
//! Each event is identified by a unique number, which is also its data.

use std::collections::{BTreeMap, BTreeSet};

use crate::Scenario;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Violation {
    #[error("lost: {0}")]
    Lost(String),
    #[error("repeated: {0}")]
    Repeated(String),
    #[error("out of order: {0}")]
    Reordered(String),
    #[error("false report: {0}")]
    FalseReport(String),
    #[error("the outbox does not drain")]
    Stuck,
}

/// Everything that one event store has ever logged.
#[derive(Default)]
pub(crate) struct StoreLog {
    pub(crate) events: Vec<u64>,
    /// The total number of events reported missing in gaps.
    pub(crate) missed: u64,
}

/// The events that an outbox reported as queued, by queue position. A call that failed or was
/// killed may have queued its event too.
pub(crate) type History = BTreeMap<u64, u64>;

/// What the senders know about their events, across all clones of the minion.
#[derive(Default)]
pub(crate) struct Sent {
    pub(crate) for_one_master: BTreeSet<u64>,
    pub(crate) refused: BTreeSet<u64>,
}

/// `masters` has each master's successive stores, and `histories` has one entry per surviving
/// minion. All masters but the first count as one.
pub(crate) fn check(
    scenario: Scenario,
    sent: &Sent,
    histories: &[History],
    masters: &[&[StoreLog]],
) -> Result<(), Violation> {
    for (wipes, store) in masters.iter().flat_map(|stores| stores.iter().enumerate()) {
        // One clone may send a new store, out of order, events that the other clone had delivered
        // to the old store.
        let ordered = if scenario.images && wipes > 0 { &[] } else { histories };
        check_log(scenario, sent, ordered, store)?;
    }
    let has = |stores: &[StoreLog], event| stores.iter().any(|store| store.events.contains(&event));
    let (standalone, members) = (masters[0], &masters[1..]);
    let is_with_members = |event| members.iter().any(|stores| has(stores, event));
    let is_with_both = |&&event: &&u64| has(standalone, event) && is_with_members(event);
    if let Some(event) = sent.for_one_master.iter().find(is_with_both) {
        return Err(Violation::Repeated(format!("{event} went to several masters")));
    }
    let queued: BTreeSet<u64> = histories.iter().flat_map(History::values).copied().collect();
    for (index, &stores) in masters.iter().enumerate() {
        // A member with a new disk must recover everything that it had.
        let stores =
            if scenario.cluster && index > 0 { &stores[stores.len() - 1..] } else { stores };
        let is_missing = |&event: &u64| {
            let is_for_one = scenario.failover || sent.for_one_master.contains(&event);
            let is_elsewhere =
                if index == 0 { is_with_members(event) } else { has(standalone, event) };
            !(has(stores, event) || (is_for_one && is_elsewhere))
        };
        let missing: Vec<u64> = queued.iter().copied().filter(is_missing).collect();
        let reported: u64 = stores.iter().map(|store| store.missed).sum();
        if missing.len() as u64 > reported {
            return Err(Violation::Lost(format!(
                "m{index} is missing {missing:?}, with gaps of {reported}"
            )));
        }
    }
    Ok(())
}

fn check_log(
    scenario: Scenario,
    sent: &Sent,
    histories: &[History],
    store: &StoreLog,
) -> Result<(), Violation> {
    let mut positions = BTreeMap::new();
    for (index, event) in store.events.iter().enumerate() {
        if positions.insert(event, index).is_some() {
            return Err(Violation::Repeated(format!("{event} in {:?}", store.events)));
        }
        if sent.refused.contains(event) {
            return Err(Violation::FalseReport(format!("{event} was refused, and is logged")));
        }
    }
    if store.missed > 0 && !scenario.drops_events() {
        return Err(Violation::FalseReport("a gap was declared where nothing was dropped".into()));
    }
    for history in histories {
        let logged: Vec<_> =
            history.values().filter(|event| positions.contains_key(event)).collect();
        if let Some(pair) = logged.windows(2).find(|pair| positions[pair[0]] >= positions[pair[1]])
        {
            return Err(Violation::Reordered(format!("{pair:?} in {:?}", store.events)));
        }
    }
    Ok(())
}
