//! Decides which targets a wave may take, from how the fleet is at that moment.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_wire::MinionId;
use serde::{Deserialize, Serialize};

use super::ledger::{Phase, Standing};
use super::quorum::Quorums;
use super::waves::Spread;
use crate::fleet::{Fleet, Hold, PlanUnits};
use crate::journal::{Journal, Target};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

const NOT_CONNECTED: &str = "it is not connected";

/// Targets are given by their index.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Admitted {
    pub(super) wave: Vec<usize>,
    /// Those that cannot be changed, each with the reason.
    pub(super) refused: Vec<(usize, String)>,
}

pub(super) struct Admission<'a> {
    pub(super) fleet: &'a dyn Fleet,
    pub(super) journal: &'a dyn Journal,
    pub(super) tag: &'a str,
    pub(super) targets: &'a [Target],
    pub(super) standings: &'a [Standing],
    pub(super) spread: &'a Spread,
    pub(super) keeps_quorum: bool,
    /// Shows what the rollout waits for.
    pub(super) show_wait: &'a dyn Fn(&str),
}

/// The time that is left for minions to reconnect.
struct Patience {
    left: Duration,
    since: Instant,
}

impl Admission<'_> {
    /// Finds the candidates that no wave could take as things are.
    pub(super) fn survey(
        &self,
        candidates: &[usize],
        timeout: Duration,
    ) -> Result<Vec<(usize, String)>> {
        let mut patience = Patience::new(timeout);
        loop {
            let absent = self.fleet.absent(self.minions(candidates));
            let quorums = self.quorums(false)?;
            let reason = |index: usize| match absent.contains(&self.targets[index].scope.minion) {
                true => Some(NOT_CONNECTED.to_owned()),
                false => quorums.objection(self.unit(index)?),
            };
            let refused =
                Vec::from_iter(candidates.iter().filter_map(|&it| Some((it, reason(it)?))));
            if refused.is_empty() || !self.wait_for_minions(&mut patience)? {
                return Ok(refused);
            }
        }
    }

    /// Picks the next wave, and holds its units. It admits or refuses at least one candidate.
    pub(super) fn admit(
        &self,
        candidates: &[usize],
        size: usize,
        timeout: Duration,
    ) -> Result<Admitted> {
        let mut patience = Patience::new(timeout);
        loop {
            self.hold(&[])?;
            self.journal.wait_while_paused()?;
            self.journal.check()?;
            let mut quorums = self.quorums(true)?;
            let picked = self.spread.pick(candidates, size, |index| self.take(&mut quorums, index));
            if picked.is_empty() && quorums.has_busy_units() {
                (self.show_wait)("another rollout has units of the same plan out of service");
                self.journal.sleep(POLL_INTERVAL)?;
                patience = Patience::new(timeout);
                continue;
            }
            let absent = self.fleet.absent(self.minions(&picked));
            if (picked.is_empty() || !absent.is_empty()) && self.wait_for_minions(&mut patience)? {
                continue;
            }
            if picked.is_empty() {
                let reason = |&index: &usize| Some((index, quorums.objection(self.unit(index)?)?));
                let refused = candidates.iter().filter_map(reason).collect();
                return Ok(Admitted { wave: Vec::new(), refused });
            }
            let (down, wave): (Vec<usize>, Vec<usize>) =
                picked.iter().partition(|&&it| absent.contains(&self.targets[it].scope.minion));
            // Of two rollouts that both hold and then look, at least one sees the other.
            self.hold(&wave)?;
            let mut quorums = self.quorums(true)?;
            if wave.iter().all(|&index| self.take(&mut quorums, index)) {
                let refused = down.into_iter().map(|it| (it, NOT_CONNECTED.to_owned())).collect();
                return Ok(Admitted { wave, refused });
            }
            self.hold(&[])?;
            let [jitter] = brine_wire::random::<1>();
            self.journal.sleep(Duration::from_millis(jitter.into()))?;
        }
    }

    /// Tells other rollouts of the units in this wave, and of those that earlier waves have left out
    /// of service.
    pub(super) fn hold(&self, wave: &[usize]) -> Result<()> {
        let plans = self.plans();
        let is_joined = |unit: &&MinionId| plans.iter().any(|plan| plan.joined.contains(*unit));
        let busy = wave.iter().filter_map(|&index| self.unit(index)).filter(is_joined).cloned();
        let failed = self.units_where(|it| it.is_out).filter(is_joined).cloned();
        let hold = Hold { busy: busy.collect(), failed: failed.collect() };
        self.persist(|| self.fleet.hold(self.tag, &hold))
    }

    /// `is_now` also counts as down the units that this or another rollout is about to put back.
    pub(super) fn quorums(&self, is_now: bool) -> Result<Quorums> {
        let mut plans = self.plans();
        // A plan that too few units have joined has no quorum to lose.
        plans.retain(|plan| self.keeps_quorum && plan.joined.len() > plan.planned / 2);
        if plans.is_empty() {
            return Ok(Quorums::default());
        }
        let (mut down, mut busy) = (BTreeSet::new(), BTreeSet::new());
        for hold in self.persist(|| self.fleet.other_holds(self.tag))? {
            down.extend(hold.failed);
            busy.extend(hold.busy.into_iter().filter(|_| is_now));
        }
        for repaired in self.units_where(|it| matches!(it.phase, Phase::Done | Phase::RolledBack)) {
            down.remove(repaired);
        }
        down.extend(self.units_where(|it| it.is_out).filter(|_| is_now).cloned());
        down.extend(self.fleet.absent(plans.iter().flat_map(|it| it.joined.clone()).collect()));
        Ok(Quorums::new(plans, down, busy))
    }

    pub(super) fn take(&self, quorums: &mut Quorums, index: usize) -> bool {
        self.unit(index).is_none_or(|unit| quorums.take(unit))
    }

    /// The plans that have a target as a unit.
    fn plans(&self) -> Vec<PlanUnits> {
        let mut plans = self.fleet.plans();
        plans.retain(|plan| self.units_where(|_| true).any(|unit| plan.joined.contains(unit)));
        plans
    }

    /// Only a minion can be a unit.
    fn unit(&self, index: usize) -> Option<&MinionId> {
        let scope = &self.targets[index].scope;
        scope.rtype.is_minion().then_some(&scope.minion)
    }

    fn units_where(&self, is_wanted: fn(&Standing) -> bool) -> impl Iterator<Item = &MinionId> {
        let wanted =
            (0..self.targets.len()).filter(move |&index| is_wanted(&self.standings[index]));
        wanted.filter_map(|index| self.unit(index))
    }

    /// The minions that run these targets' jobs.
    fn minions(&self, indices: &[usize]) -> BTreeSet<MinionId> {
        indices.iter().map(|&index| self.targets[index].scope.minion.clone()).collect()
    }

    /// Returns false once the time is up.
    fn wait_for_minions(&self, patience: &mut Patience) -> Result<bool> {
        if patience.left.is_zero() {
            return Ok(false);
        }
        (self.show_wait)("a target is not connected, or its plan cannot do without it");
        self.journal.sleep(POLL_INTERVAL)?;
        let left = patience.left.saturating_sub(patience.since.elapsed().max(POLL_INTERVAL));
        *patience = Patience::new(left);
        Ok(true)
    }

    /// Repeats a request that fails while the masters have no quorum.
    fn persist<T>(&self, request: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            self.journal.check()?;
            match request() {
                Ok(answer) => return Ok(answer),
                Err(error) => (self.show_wait)(&format!("{error:#}")),
            }
            self.journal.sleep(POLL_INTERVAL)?;
        }
    }
}

impl Patience {
    fn new(left: Duration) -> Self {
        Self { left, since: Instant::now() }
    }
}
