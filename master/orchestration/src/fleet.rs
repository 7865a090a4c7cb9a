//! What a rollout asks about the fleet.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use brine_matchers::TargetSpec;
use brine_wire::value::Value;
use brine_wire::{MinionId, ResourceType};
use serde::{Deserialize, Serialize};

/// The fleet as the master knows it now. Every method may block.
pub trait Fleet: Send + Sync {
    /// By type and id, a grain of those that `spec` selects and that have it.
    fn grain(
        &self,
        spec: &TargetSpec,
        path: &str,
    ) -> Result<BTreeMap<(ResourceType, String), Value>>;

    /// Those of the minions that do not answer.
    fn absent(&self, minions: BTreeSet<MinionId>) -> BTreeSet<MinionId>;

    fn plans(&self) -> Vec<PlanUnits>;

    /// Replaces the hold of this run's `step`. Once it returns, every member's
    /// [`other_holds`](Self::other_holds) has it, for as long as the run has not ended.
    fn hold(&self, step: &str, hold: &Hold) -> Result<()>;

    /// The holds of all rollouts except this run's `step`.
    fn other_holds(&self, step: &str) -> Result<Vec<Hold>>;
}

#[derive(Debug, Clone)]
pub struct PlanUnits {
    pub name: String,
    pub planned: usize,
    pub joined: BTreeSet<MinionId>,
}

/// The units that a rollout has out of service.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    /// Those of its current wave, which are worth waiting for.
    pub busy: BTreeSet<MinionId>,
    pub failed: BTreeSet<MinionId>,
}
