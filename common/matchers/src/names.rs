//! A set of minions and resources, each by its type and exact id, as an SQL query selects them.

use std::collections::{BTreeMap, BTreeSet};

use brine_wire::ResourceType;

#[derive(Debug, Clone, Default)]
pub struct Names(BTreeMap<ResourceType, BTreeSet<Box<str>>>);

impl Names {
    /// Returns whether the name is new.
    pub fn insert(&mut self, rtype: &ResourceType, id: &str) -> bool {
        self.0.entry(rtype.clone()).or_default().insert(id.into())
    }

    pub fn remove(&mut self, rtype: &ResourceType, id: &str) {
        self.0.get_mut(rtype).map(|ids| ids.remove(id));
    }

    pub fn contains(&self, rtype: &ResourceType, id: &str) -> bool {
        self.ids(rtype).is_some_and(|ids| ids.contains(id))
    }

    pub fn ids(&self, rtype: &ResourceType) -> Option<&BTreeSet<Box<str>>> {
        self.0.get(rtype)
    }

    pub fn count(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    /// Ordered by type, then id.
    pub fn iter(&self) -> impl Iterator<Item = (&ResourceType, &str)> {
        self.0.iter().flat_map(|(rtype, ids)| ids.iter().map(move |id| (rtype, &**id)))
    }
}
