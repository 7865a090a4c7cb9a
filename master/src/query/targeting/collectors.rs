//! Groups of minions that collect the same inventory, so that any of them can serve its resources.
//!
//! Groups are declared on the master by exact id, so a minion cannot add itself to one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use brine_runtime::config::Shown;
use brine_wire::value::Value;
use brine_wire::{MinionId, ResourceType, Scope};
use serde::Deserialize;

const FORMAT_HINT: &str = "write a list of two or more minions' ids, or a list of such lists";

/// The `resource_collectors` setting: for each type, each collector's group and its position in the
/// group.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "BTreeMap<ResourceType, Value>")]
pub(crate) struct Collectors(BTreeMap<ResourceType, BTreeMap<MinionId, (usize, usize)>>);

impl Shown for Collectors {
    fn shown(&self) -> String {
        self.0.shown()
    }
}

impl TryFrom<BTreeMap<ResourceType, Value>> for Collectors {
    type Error = String;

    fn try_from(raw: BTreeMap<ResourceType, Value>) -> Result<Self, String> {
        let types = raw.into_iter().map(|(rtype, groups)| match positions(&groups) {
            _ if rtype.is_minion() => Err("the type minion has no collectors".to_owned()),
            Ok(positions) => Ok((rtype, positions)),
            Err(why) => Err(format!("{rtype}: {why}")),
        });
        types.collect::<Result<_, _>>().map(Self)
    }
}

fn positions(raw: &Value) -> Result<BTreeMap<MinionId, (usize, usize)>, String> {
    let groups = match raw.as_array() {
        Some(groups) if groups.iter().all(Value::is_array) => groups,
        _ => std::slice::from_ref(raw),
    };
    let mut positions = BTreeMap::new();
    for (group, ids) in groups.iter().enumerate() {
        for (position, id) in
            ids.as_array().filter(|ids| ids.len() > 1).ok_or(FORMAT_HINT)?.iter().enumerate()
        {
            let id = match id {
                Value::String(id) if id.contains(['*', '?']) => {
                    return Err(format!("{id:?} is a pattern; name each minion by its exact id"));
                }
                Value::String(id) => id.clone(),
                Value::Number(id) if !id.is_f64() => id.to_string(),
                _ => return Err(FORMAT_HINT.into()),
            };
            let minion =
                id.parse().map_err(|why| format!("{id:?} is not a valid minion id: {why}"))?;
            if positions.insert(minion, (group, position)).is_some() {
                return Err(format!("{id} is named twice"));
            }
        }
    }
    Ok(positions)
}

/// The collectors, with a snapshot of which are connected.
#[derive(Default)]
pub(crate) struct CollectorStatus {
    collectors: Arc<Collectors>,
    connected: BTreeSet<MinionId>,
}

impl CollectorStatus {
    pub(crate) fn new(
        collectors: Arc<Collectors>,
        is_connected: impl Fn(&MinionId) -> bool,
    ) -> Self {
        let minions = collectors.0.values().flat_map(BTreeMap::keys);
        let connected = minions.filter(|minion| is_connected(minion)).cloned().collect();
        Self { collectors, connected }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.collectors.0.is_empty()
    }

    /// If all claims on a name come from one collector group, sorts them by priority and returns
    /// true. Connected collectors come first, and ties are in declared order.
    pub(crate) fn sort_by_priority<T>(
        &self,
        claims: &mut [T],
        scope: impl Fn(&T) -> &Scope,
    ) -> bool {
        let position = |claim: &T| {
            let Scope { minion, rtype } = scope(claim);
            self.collectors.0.get(rtype)?.get(minion).copied()
        };
        let group = |claim: &T| position(claim).map(|(group, _)| group);
        let first = claims.first().and_then(group);
        let is_one_group = first.is_some() && claims.iter().all(|claim| group(claim) == first);
        if is_one_group {
            claims.sort_by_key(|claim| {
                (!self.connected.contains(&scope(claim).minion), position(claim))
            });
        }
        is_one_group
    }
}
