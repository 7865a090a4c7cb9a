//! Takes the targets through their waves, and back if too many fail.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_matchers::TargetSpec;
use brine_runtime::python;
use brine_states::Outcome;
use brine_wire::value::{Value, to_value};

use super::action::{Action, Jobs, Role};
use super::admission::Admission;
use super::judgement::Judgement;
use super::ledger::{Entry, Ledger, Phase, Standing};
use super::progress::{TargetProgress, WaveProgress};
use super::report::{Ending, Report};
use super::waves::{Size, Spread, size_after};
use crate::journal::Target;
use crate::step::Step;

/// The step's arguments, checked.
pub(super) struct Settings {
    pub(super) spec: TargetSpec,
    pub(super) change: Action,
    pub(super) before: Option<Action>,
    pub(super) check: Option<Action>,
    pub(super) after: Option<Action>,
    pub(super) rollback: Option<Action>,
    pub(super) sizes: Vec<Size>,
    pub(super) max_failures: Size,
    pub(super) spread_by: Option<String>,
    pub(super) timeout: Duration,
    pub(super) keeps_quorum: bool,
    pub(super) hides_output: bool,
}

/// One round of a rollout: its first, or one after a resume. Targets are given by their index.
pub(super) struct Driver<'a> {
    jobs: Jobs<'a>,
    tag: String,
    settings: &'a Settings,
    ledger: Ledger<'a>,
    /// Starts the place of each job, so that none takes the outcome of an earlier round's.
    round: usize,
    spread: Spread,
    report: Report,
}

impl Settings {
    pub(super) fn actions(&self) -> impl Iterator<Item = &Action> {
        let optional = [&self.before, &self.check, &self.after, &self.rollback];
        std::iter::once(&self.change).chain(optional.into_iter().flatten())
    }
}

impl<'a> Driver<'a> {
    /// Finds the targets, and fails if the rollout cannot work. It changes nothing.
    pub(super) fn start(step: &'a Step, tag: &str, settings: &'a Settings) -> Result<Self> {
        let jobs = Jobs { step, spec: &settings.spec, timeout: settings.timeout };
        let (ledger, mut earlier) = Ledger::open(step, tag)?;
        let selected = step.targets("targets", &settings.spec, &settings.change.call, None)?;
        if let Some(id) = selected.unknown.first() {
            bail!("The target lists {id}, which does not exist.");
        }
        let (mut targets, mut standings) = (selected.found, Vec::new());
        for target in &targets {
            let standing = earlier.remove(&target.label).map(|entry| entry.standing);
            standings.push(standing.map_or_else(Standing::default, resumed));
        }
        for entry in earlier.into_values().filter(|entry| entry.standing.is_applied) {
            standings.extend(entry.target.is_some().then(|| resumed(entry.standing)));
            targets.extend(entry.target);
        }
        ensure!(!targets.is_empty(), "The target `{}` matches nothing.", settings.spec.text);
        settings.actions().try_for_each(|action| action.verify(&jobs))?;
        let values = match &settings.spread_by {
            Some(grain) => step.remember("spread", || grain_values(&jobs, grain, &targets))?,
            None => vec![String::new(); targets.len()],
        };
        let max_failures = settings.max_failures.of(targets.len());
        let report = Report::new(targets, standings, max_failures, settings.before.is_some());
        let (round, spread) = (ledger.length(), Spread::new(&values));
        Ok(Self { jobs, tag: tag.into(), settings, ledger, round, spread, report })
    }

    /// The waves that the rollout would have if nothing failed.
    pub(super) fn preview(&mut self) -> Result<Outcome> {
        self.survey(Duration::ZERO)?;
        let (mut left, mut waves) = (self.candidates(Role::Change), Vec::new());
        self.with_admission(|admission| {
            let quorums = admission.quorums(false)?;
            while !left.is_empty() {
                let size = size_after(&self.settings.sizes, waves.len(), self.report.targets.len());
                let mut quorums = quorums.clone();
                let wave = self.spread.pick(&left, size, |it| admission.take(&mut quorums, it));
                ensure!(!wave.is_empty(), "The other targets cannot be taken down at the moment.");
                left.retain(|index| wave.binary_search(index).is_err());
                waves.push(wave);
            }
            Ok(())
        })?;
        Ok(self.report.preview(&self.settings.change.call.function, &waves))
    }

    pub(super) fn run(&mut self) -> Outcome {
        let ending = self.roll().unwrap_or_else(|error| Ending::Interrupted(format!("{error:#}")));
        // It fails only once the run has ended or has another owner, and then the hold is not ours.
        let _ = self.with_admission(|admission| admission.hold(&[]));
        self.show(None);
        self.report.outcome(&ending)
    }

    fn roll(&mut self) -> Result<Ending> {
        let settings = self.settings;
        self.survey(settings.timeout)?;
        let is_within_budget = self.pass(&settings.change)?;
        // Targets that a cancellation has cut off are still to do, whatever the budget.
        if self.report.failures > 0 {
            self.jobs.step.journal().check()?;
        }
        Ok(match &settings.rollback {
            _ if is_within_budget => Ending::Finished,
            Some(rollback) if !self.pass(rollback)? => Ending::RollbackStopped,
            _ => Ending::Stopped,
        })
    }

    /// Fails the targets that are known not to work before any is changed.
    fn survey(&mut self, timeout: Duration) -> Result<()> {
        let candidates = self.candidates(Role::Change);
        let survey = || self.with_admission(|admission| admission.survey(&candidates, timeout));
        for (index, reason) in self.jobs.step.remember("survey", survey)? {
            self.report.fail(index, Role::Change, reason);
        }
        Ok(())
    }

    /// The targets that the change or the rollback has yet to reach. Those that are out of service
    /// come first, since they cost no capacity.
    fn candidates(&self, role: Role) -> Vec<usize> {
        let standings = &self.report.standings;
        let mut candidates = self.spread.order();
        candidates.retain(|&index| match role {
            Role::Rollback => standings[index].is_touched,
            _ => standings[index].phase == Phase::Pending,
        });
        candidates.sort_by_key(|&index| !standings[index].is_out);
        candidates
    }

    /// Applies the change or the rollback in waves. Returns false if too many targets have failed.
    fn pass(&mut self, action: &Action) -> Result<bool> {
        let (settings, role) = (self.settings, action.role);
        let (mut left, budget) = (self.candidates(role), self.report.max_failures);
        let mut failures = if role == Role::Change { self.report.failures } else { 0 };
        let (mut turn, mut number, mut grown) = (0, 0, 0);
        while !left.is_empty() && failures <= budget {
            turn += 1;
            let place = format!("{}/{}/{turn}", self.round, role.name());
            let size = size_after(&settings.sizes, grown, self.report.targets.len());
            let is_out = |index: &usize| self.report.standings[*index].is_out;
            // The rollback repairs what is out of service before it takes more out.
            let pool = match left.iter().copied().take_while(is_out).count() {
                out if out > 0 && role == Role::Rollback => &left[..out],
                _ => &left[..],
            };
            let admit = || self.with_admission(|it| it.admit(pool, size, settings.timeout));
            let admitted = self.jobs.step.remember(&place, admit)?;
            let (wave, refused) = (admitted.wave, admitted.refused);
            let serving = Vec::from_iter(wave.iter().copied().filter(|index| !is_out(index)));
            let gone = BTreeSet::from_iter(wave.iter().chain(refused.iter().map(|it| &it.0)));
            left.retain(|index| !gone.contains(index));
            if role == Role::Change {
                failures += refused.len();
            }
            for (index, reason) in refused {
                self.report.fail(index, role, reason);
            }
            if wave.is_empty() || failures > budget {
                continue;
            }
            number += 1;
            self.run_wave(action, &place, number, &wave)?;
            let has_failed = |index: &&usize| self.report.standings[**index].phase == Phase::Failed;
            // A canary that fails is followed by another canary.
            grown += usize::from(wave.iter().filter(has_failed).count() < wave.len());
            // A rollback is charged only for the capacity that it loses.
            let charged = if role == Role::Change { &wave } else { &serving };
            failures += charged.iter().filter(has_failed).count();
        }
        Ok(failures <= budget)
    }

    fn run_wave(
        &mut self,
        action: &Action,
        place: &str,
        number: usize,
        wave: &[usize],
    ) -> Result<()> {
        let (settings, pass) = (self.settings, action.role);
        let targets = wave.iter().map(|&index| {
            self.report.standings[index].phase = Phase::Pending;
            TargetProgress { id: self.report.targets[index].label.clone(), phase: Phase::Pending }
        });
        let (targets, is_rollback, size) = (targets.collect(), pass == Role::Rollback, wave.len());
        let progress =
            WaveProgress { number, is_rollback, size, failed: 0, has_ended: false, targets };
        self.report.begin_wave(wave, progress);

        // A resumed target on which the change has succeeded goes on with its check.
        let needs_change = |it: &Standing| is_rollback || !it.is_applied;
        if let Some(before) = &settings.before {
            self.stage(before, pass, place, wave, |it| needs_change(it) && !it.is_drained)?;
        }
        self.stage(action, pass, place, wave, needs_change)?;
        if let Some(check) = &settings.check {
            self.stage(check, pass, place, wave, |it| it.is_touched)?;
        }
        if let Some(after) = &settings.after {
            self.stage(after, pass, place, wave, |_| true)?;
        }
        for &index in wave {
            let standing = &mut self.report.standings[index];
            if standing.phase != Phase::Failed {
                standing.phase = match (is_rollback, standing.is_touched) {
                    (true, _) => Phase::RolledBack,
                    (false, true) => Phase::Done,
                    (false, false) => Phase::Skipped,
                };
                standing.is_touched &= !is_rollback;
                (standing.is_out, standing.is_drained) = (false, false);
            }
        }
        self.report.end_wave();
        self.save(wave, false)
    }

    /// Runs an action for those of the wave that have not failed, and that need it.
    fn stage(
        &mut self,
        action: &Action,
        pass: Role,
        place: &str,
        wave: &[usize],
        needs_it: impl Fn(&Standing) -> bool,
    ) -> Result<()> {
        let standings = &mut self.report.standings;
        let is_due = |index: &usize| {
            standings[*index].phase != Phase::Failed && needs_it(&standings[*index])
        };
        let due = Vec::from_iter(wave.iter().copied().filter(is_due));
        if due.is_empty() {
            return Ok(());
        }
        self.jobs.step.journal().check()?;
        let earlier = Vec::from_iter(due.iter().map(|&index| standings[index]));
        due.iter().for_each(|&index| begin(&mut standings[index], action.role));
        self.save(&due, action.role == Role::Change)?;
        let targets = Vec::from_iter(due.iter().map(|&index| &self.report.targets[index]));
        let judgements = action.run(&self.jobs, place, &targets)?;
        for ((&index, earlier), judgement) in due.iter().zip(earlier).zip(judgements) {
            let standing = &mut self.report.standings[index];
            if matches!(judgement, Judgement::NotRun(_) | Judgement::Skipped) && action.role == pass
            {
                *standing = Standing { phase: standing.phase, ..earlier };
            }
            match action.role {
                Role::Before => standing.is_drained = judgement.has_passed(),
                Role::Change => standing.is_applied = judgement.has_passed(),
                // A cancel may have kept the check from running, which says nothing of the change.
                Role::Check => standing.is_applied &= !matches!(judgement, Judgement::Failed(..)),
                Role::After | Role::Rollback => {}
            }
            let is_excused = action.role == Role::Change && matches!(judgement, Judgement::Skipped);
            let problem = judgement.problem(&action.name(), !self.settings.hides_output);
            if let Some(problem) = problem.filter(|_| !is_excused) {
                self.report.fail(index, pass, problem);
            }
            if let Judgement::Passed(value) | Judgement::Failed(_, value) = judgement {
                self.report.add_return(index, action.role, value);
            }
        }
        if action.role == Role::Change { self.save(&due, false) } else { Ok(()) }
    }

    fn save(&mut self, indices: &[usize], with_targets: bool) -> Result<()> {
        let entry = |&index: &usize| {
            let (target, standing) = (&self.report.targets[index], self.report.standings[index]);
            Entry {
                label: target.label.clone(),
                standing,
                target: with_targets.then(|| target.clone()),
            }
        };
        self.ledger.append(indices.iter().map(entry).collect())?;
        self.show(None);
        Ok(())
    }

    fn show(&self, waiting: Option<&str>) {
        self.jobs.step.progress(to_value(self.report.progress(waiting)).unwrap_or(Value::Null));
    }

    fn with_admission<T>(&self, act: impl FnOnce(&Admission<'_>) -> Result<T>) -> Result<T> {
        act(&Admission {
            fleet: self.jobs.step.host().fleet(),
            journal: self.jobs.step.journal(),
            tag: &self.tag,
            targets: &self.report.targets,
            standings: &self.report.standings,
            spread: &self.spread,
            keeps_quorum: self.settings.keeps_quorum,
            show_wait: &|reason| self.show(Some(reason)),
        })
    }
}

/// Assumes the worst of an action that is about to start.
fn begin(standing: &mut Standing, role: Role) {
    standing.is_out = true;
    match role {
        Role::Before => standing.phase = Phase::Draining,
        Role::Change | Role::Rollback => {
            (standing.phase, standing.is_touched, standing.is_applied) =
                (Phase::Applying, true, false);
        }
        Role::Check => standing.phase = Phase::Checking,
        Role::After => (standing.phase, standing.is_drained) = (Phase::Restoring, false),
    }
}

/// Since the last round, someone may have put a drained target back in service.
fn resumed(standing: Standing) -> Standing {
    let is_done = standing.is_applied && !standing.is_out;
    let phase = if is_done { Phase::Done } else { Phase::Pending };
    Standing { phase, is_drained: false, ..standing }
}

/// Each target's value of the grain, as text. Those without the grain share the empty text.
fn grain_values(jobs: &Jobs<'_>, grain: &str, targets: &[Target]) -> Result<Vec<String>> {
    let values = jobs.step.host().fleet().grain(jobs.spec, grain)?;
    let value = |target: &Target| values.get(&(target.scope.rtype.clone(), target.id.clone()));
    ensure!(
        targets.iter().any(|target| value(target).is_some()),
        "No target has the grain `{grain}`, which `spread_by` names."
    );
    Ok(targets.iter().map(|target| value(target).map(python::text).unwrap_or_default()).collect())
}
