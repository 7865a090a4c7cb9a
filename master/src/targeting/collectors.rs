//! Minions that collect one inventory, so that any of them can serve its resources.
//!
//! They are declared on the master and by exact id, so no minion can join a group by its own say.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use brine_common::config::Shown;
use brine_wire::value::Value;
use brine_wire::{MinionId, ResourceType, Scope};
use serde::Deserialize;

const FORM: &str = "write a list of two or more minions' ids, or a list of such lists";

/// The `resource_collectors` setting: for each type, each collector's group and its place in it.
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

    fn try_from(written: BTreeMap<ResourceType, Value>) -> Result<Self, String> {
        let types = written.into_iter().map(|(rtype, groups)| match places(&groups) {
            _ if rtype.is_minion() => Err("the type minion has no collectors".to_owned()),
            Ok(places) => Ok((rtype, places)),
            Err(why) => Err(format!("{rtype}: {why}")),
        });
        types.collect::<Result<_, _>>().map(Self)
    }
}

fn places(written: &Value) -> Result<BTreeMap<MinionId, (usize, usize)>, String> {
    let groups = match written.as_array() {
        Some(groups) if groups.iter().all(Value::is_array) => groups,
        _ => std::slice::from_ref(written),
    };
    let mut places = BTreeMap::new();
    for (group, ids) in groups.iter().enumerate() {
        for (place, id) in
            ids.as_array().filter(|ids| ids.len() > 1).ok_or(FORM)?.iter().enumerate()
        {
            let id = match id {
                Value::String(id) if id.contains(['*', '?']) => {
                    return Err(format!("{id:?} is a pattern; name each minion by its exact id"));
                }
                Value::String(id) => id.clone(),
                Value::Number(id) if !id.is_f64() => id.to_string(),
                _ => return Err(FORM.into()),
            };
            let minion = id.parse().map_err(|why| format!("{id:?} is no minion's id: {why}"))?;
            if places.insert(minion, (group, place)).is_some() {
                return Err(format!("{id} is named twice"));
            }
        }
    }
    Ok(places)
}

/// The collectors, and which of them are connected at one moment.
#[derive(Default)]
pub(crate) struct Serving {
    collectors: Arc<Collectors>,
    connected: BTreeSet<MinionId>,
}

impl Serving {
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

    /// If the claims on one name are all from collectors of one group, this puts them in the order
    /// in which they serve, and returns true. Those that are connected come first, as declared.
    pub(crate) fn sort<T>(&self, claims: &mut [T], scope: impl Fn(&T) -> &Scope) -> bool {
        let place = |claim: &T| {
            let Scope { minion, rtype } = scope(claim);
            self.collectors.0.get(rtype)?.get(minion).copied()
        };
        let group = |claim: &T| place(claim).map(|(group, _)| group);
        let first = claims.first().and_then(group);
        let is_one_group = first.is_some() && claims.iter().all(|claim| group(claim) == first);
        if is_one_group {
            claims.sort_by_key(|claim| {
                (!self.connected.contains(&scope(claim).minion), place(claim))
            });
        }
        is_one_group
    }
}
