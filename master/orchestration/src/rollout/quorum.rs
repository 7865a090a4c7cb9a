//! Which units of plans a rollout may take down.

use std::collections::BTreeSet;

use brine_wire::MinionId;

use crate::fleet::PlanUnits;

/// How many more units each plan can do without.
#[derive(Clone, Default)]
pub(super) struct Quorums {
    plans: Vec<(PlanUnits, usize)>,
    down: BTreeSet<MinionId>,
    /// The units in the waves of other rollouts.
    busy: BTreeSet<MinionId>,
}

impl Quorums {
    pub(super) fn new(
        plans: Vec<PlanUnits>,
        down: BTreeSet<MinionId>,
        mut busy: BTreeSet<MinionId>,
    ) -> Self {
        busy.retain(|unit| plans.iter().any(|plan| plan.joined.contains(unit)));
        let with_spare = |plan: PlanUnits| {
            let up = plan.joined.iter().filter(|it| !down.contains(*it) && !busy.contains(*it));
            let spare = up.count().saturating_sub(plan.planned / 2 + 1);
            (plan, spare)
        };
        let plans = plans.into_iter().map(with_spare).collect();
        Self { plans, down, busy }
    }

    pub(super) fn has_busy_units(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Why the minion must stay up, if it must.
    pub(super) fn objection(&self, minion: &MinionId) -> Option<String> {
        if self.busy.contains(minion) {
            return Some("another rollout is changing it".into());
        }
        let needs_it =
            |(plan, spare): &&(PlanUnits, usize)| *spare == 0 && plan.joined.contains(minion);
        let (plan, _) = self.plans.iter().find(needs_it).filter(|_| !self.down.contains(minion))?;
        Some(format!(
            "taking it down would cost the plan {} its quorum of {} of {} units",
            plan.name,
            plan.planned / 2 + 1,
            plan.planned
        ))
    }

    /// Counts the minion as down, unless there is an [`objection`](Self::objection).
    pub(super) fn take(&mut self, minion: &MinionId) -> bool {
        if self.objection(minion).is_some() {
            return false;
        }
        if self.down.insert(minion.clone()) {
            for (_, spare) in self.plans.iter_mut().filter(|it| it.0.joined.contains(minion)) {
                *spare -= 1;
            }
        }
        true
    }
}
