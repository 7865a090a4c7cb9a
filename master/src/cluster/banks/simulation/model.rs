//! A reference model of a bank's contents, independent of the store's code.

use std::collections::BTreeMap;

use brine_wire::peer::banks::{RowStamp, Version};

/// The groups, by name.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Model(pub(super) BTreeMap<String, Group>);

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Group {
    pub(super) floor: Option<Version>,
    pub(super) rows: BTreeMap<Vec<u8>, (RowStamp, Vec<u8>)>,
}

impl Model {
    pub(super) fn put(&mut self, group: &str, key: &[u8], version: Version, value: &[u8]) {
        let group = self.0.entry(group.into()).or_default();
        let row = (RowStamp::new(key, version, value), value.to_vec());
        if Some(version) > group.floor && Some(&row) > group.rows.get(key) {
            group.rows.insert(key.into(), row);
        }
    }

    pub(super) fn delete(&mut self, group: &str, through: Option<Version>) {
        let Group { floor, rows } = self.0.entry(group.into()).or_default();
        *floor = through.max(*floor);
        rows.retain(|_, (stamp, _)| Some(stamp.0) > *floor);
    }

    pub(super) fn union(models: impl Iterator<Item = Self>) -> Self {
        let mut union = Self::default();
        for (name, group) in models.flat_map(|model| model.0) {
            union.delete(&name, group.floor);
            for (key, (stamp, value)) in group.rows {
                union.put(&name, &key, stamp.0, &value);
            }
        }
        union
    }

    pub(super) fn filter(mut self, keep: impl Fn(&str) -> bool) -> Self {
        self.0.retain(|name, _| keep(name));
        self
    }

    /// Finds a group for which `other` has a row that this model has deleted.
    pub(super) fn resurrected_in(&self, other: &Self) -> Option<&String> {
        let is_resurrected = |(name, group): &(&String, &Group)| {
            let mut rows = other.0.get(*name).into_iter().flat_map(|it| it.rows.values());
            rows.any(|(stamp, _)| Some(stamp.0) <= group.floor)
        };
        self.0.iter().find(is_resurrected).map(|(name, _)| name)
    }

    pub(super) fn difference(&self, other: &Self) -> Option<String> {
        let mut names = self.0.keys().chain(other.0.keys());
        let name = names.find(|name| self.0.get(*name) != other.0.get(*name))?;
        Some(format!("{name} should be {:?} and is {:?}", self.0.get(name), other.0.get(name)))
    }
}
