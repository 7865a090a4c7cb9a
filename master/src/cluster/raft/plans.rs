//! The plans in the Raft state machine, and the commands that change them.

use std::collections::BTreeMap;

use brine_matchers::TargetSpec;
use brine_wire::value::{Value, json};
use brine_wire::{MinionId, PlanName, ScopeVersion};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Plans(BTreeMap<PlanName, Plan>);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) units: u32,
    pub(crate) target: TargetSpec,
    pub(crate) joined: Units,
    pub(crate) leader: Option<MinionId>,
}

/// Each unit, with the version of its grains when it joined. A master that has only older grains
/// must not conclude that the unit has left.
pub(crate) type Units = BTreeMap<MinionId, Option<ScopeVersion>>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum PlanCommand {
    Set {
        name: PlanName,
        units: u32,
        #[serde(rename = "muster")]
        update: UnitUpdate,
    },
    /// Ignored if the plan's target has changed meanwhile.
    #[serde(rename = "Muster")]
    UpdateUnits {
        name: PlanName,
        #[serde(rename = "muster")]
        update: UnitUpdate,
    },
    Delete(PlanName),
}

/// The units that joined and left, and the target that was evaluated to find them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct UnitUpdate {
    pub(crate) target: TargetSpec,
    pub(crate) joining: Units,
    pub(crate) leaving: Vec<MinionId>,
}

/// The result of `plan.show`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub(crate) struct Summary {
    pub(crate) planned: u32,
    pub(crate) joined: u32,
    pub(crate) quorum: bool,
    complete: bool,
    leader: Option<MinionId>,
}

/// A change to a plan's counts or leader. The summary is `None` if the plan was deleted.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct PlanChange(pub(crate) PlanName, pub(crate) Option<Summary>);

impl Plans {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&PlanName, &Plan)> {
        self.0.iter()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Plan> {
        self.0.get(name)
    }

    pub(crate) fn apply(&mut self, command: PlanCommand) -> Option<PlanChange> {
        let (PlanCommand::Set { name, .. }
        | PlanCommand::UpdateUnits { name, .. }
        | PlanCommand::Delete(name)) = &command;
        let (name, before) = (name.clone(), self.0.get(name).map(Plan::summary));
        match command {
            PlanCommand::Set { name, units, update } => {
                let (target, joined) = (update.target.clone(), Units::new());
                let plan =
                    self.0.entry(name).or_insert(Plan { units, target, joined, leader: None });
                (plan.units, plan.target) = (units, update.target.clone());
                plan.update_units(update);
            }
            PlanCommand::UpdateUnits { name, update } => {
                self.0
                    .get_mut(&name)
                    .filter(|plan| plan.target == update.target)?
                    .update_units(update);
            }
            PlanCommand::Delete(name) => drop(self.0.remove(&name)),
        }
        let after = self.0.get(&name).map(Plan::summary);
        (after != before).then_some(PlanChange(name, after))
    }

    pub(crate) fn changes_since(&self, before: &Self) -> Vec<PlanChange> {
        let summary = |plans: &Self, name| plans.0.get::<PlanName>(name).map(Plan::summary);
        let deleted = before.0.keys().filter(|name| !self.0.contains_key(*name));
        let names = self.0.keys().chain(deleted);
        let changed = names.filter(|name| summary(self, name) != summary(before, name));
        changed.map(|name| PlanChange(name.clone(), summary(self, name))).collect()
    }
}

impl Plan {
    pub(crate) fn summary(&self) -> Summary {
        let (planned, joined) = (self.units, self.joined.len() as u32);
        let (quorum, complete) = (joined > planned / 2, joined >= planned);
        Summary { planned, joined, quorum, complete, leader: self.leader.clone() }
    }

    /// The summary plus the plan's target, as JSON.
    pub(crate) fn with_target(&self) -> Value {
        let mut shown = json!(self.summary());
        shown["tgt"] = self.target.text.as_str().into();
        shown["tgt_type"] = self.target.kind.to_string().into();
        shown
    }

    fn update_units(&mut self, UnitUpdate { joining, leaving, .. }: UnitUpdate) {
        for unit in &leaving {
            self.joined.remove(unit);
        }
        self.joined.extend(joining);
        let staying = self.leader.take().filter(|leader| self.joined.contains_key(leader));
        self.leader = staying.or_else(|| self.joined.keys().next().cloned());
    }
}

#[cfg(test)]
mod tests {
    use brine_matchers::TargetKind;

    use super::*;

    fn update(target: &str, joining: &[&str], leaving: &[&str]) -> UnitUpdate {
        UnitUpdate {
            target: TargetSpec::new(TargetKind::Compound, target),
            joining: joining.iter().map(|id| (id.parse().unwrap(), None)).collect(),
            leaving: leaving.iter().map(|id| id.parse().unwrap()).collect(),
        }
    }

    #[test]
    fn the_leader_stays_until_it_leaves_and_an_update_for_an_old_target_is_ignored() {
        let (mut plans, name) = (Plans::default(), "db".parse::<PlanName>().unwrap());
        plans.apply(PlanCommand::Set {
            name: name.clone(),
            units: 4,
            update: update("*", &["m"], &[]),
        });
        let mut then = |update| {
            let change = plans.apply(PlanCommand::UpdateUnits { name: name.clone(), update });
            let summary = change?.1?;
            Some((summary.joined, summary.quorum, summary.leader?.to_string()))
        };
        assert_eq!(then(update("*", &["a"], &[])), Some((2, false, "m".into())));
        assert_eq!(then(update("*", &["b", "z"], &[])), Some((4, true, "m".into())));
        assert_eq!(then(update("old", &[], &["m"])), None);
        assert_eq!(then(update("*", &[], &["m"])), Some((3, true, "a".into())));
    }
}
