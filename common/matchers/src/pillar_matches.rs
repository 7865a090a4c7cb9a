//! Precomputed results of a target's pillar terms, for matching where the pillars are not
//! available.

use std::collections::BTreeMap;

use brine_wire::MinionId;
use serde::{Deserialize, Serialize};

/// For each minion with a known pillar, the result of each pillar term from left to right.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PillarMatches(BTreeMap<MinionId, Vec<bool>>);

impl PillarMatches {
    pub(crate) fn insert(&mut self, minion: MinionId, results: Vec<bool>) {
        self.0.insert(minion, results);
    }

    pub fn contains(&self, minion: &MinionId) -> bool {
        self.0.contains_key(minion)
    }

    /// The result of the pillar term at `index`.
    pub fn get(&self, minion: &MinionId, index: usize) -> Option<bool> {
        self.0.get(minion)?.get(index).copied()
    }
}
