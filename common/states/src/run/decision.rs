//! Decides from a step's requisites whether it runs.

use std::ops::Index;

use crate::compile::{RequisiteKind, Step};
use crate::state::Outcome;

#[derive(Clone)]
pub(super) struct StepResult {
    pub(super) outcome: Outcome,
    /// False if the step's requisites kept it from running.
    pub(super) has_run: bool,
}

/// The results of the steps that have ended: for each chunk, its real step's and its probe's.
pub(super) struct StepResults(Vec<[Option<StepResult>; 2]>);

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Apply,
    /// Apply, and react to a watched change.
    React,
    /// The state does not need to run, which counts as success.
    Skip(&'static str),
    Fail,
}

impl StepResult {
    pub(super) fn executed(outcome: Outcome) -> Self {
        Self { outcome, has_run: true }
    }

    pub(super) fn skipped(outcome: Outcome) -> Self {
        Self { outcome, has_run: false }
    }
}

impl StepResults {
    pub(super) fn new(chunks: usize) -> Self {
        Self(vec![[None, None]; chunks])
    }

    pub(super) fn get(&self, step: Step) -> Option<&StepResult> {
        self.0[step.chunk][usize::from(step.is_probe)].as_ref()
    }

    pub(super) fn has(&self, step: Step) -> bool {
        self.get(step).is_some()
    }

    pub(super) fn insert(&mut self, step: Step, result: StepResult) {
        self.0[step.chunk][usize::from(step.is_probe)] = Some(result);
    }
}

impl Index<Step> for StepResults {
    type Output = StepResult;

    fn index(&self, step: Step) -> &StepResult {
        self.get(step).expect("a step starts after its dependencies have ended")
    }
}

pub(super) fn evaluate(requisites: &[(RequisiteKind, &StepResult)]) -> Decision {
    use RequisiteKind::{
        Onchanges, OnchangesAny, Onfail, OnfailAll, OnfailAny, Prereq, Require, RequireAny, Watch,
        WatchAny,
    };

    let any = |kinds: &[RequisiteKind], test: fn(&StepResult) -> bool| {
        requisites.iter().any(|(kind, step_result)| kinds.contains(kind) && test(step_result))
    };
    let failed = |step_result: &StepResult| step_result.outcome.has_failed();
    let succeeded = |step_result: &StepResult| step_result.outcome.result == Some(true);
    let changed = |step_result: &StepResult| {
        step_result.outcome.has_changes() && !step_result.outcome.has_failed()
    };

    let none_worked =
        |kind| any(&[kind], failed) && !any(&[kind], |it| it.has_run && !it.outcome.has_failed());
    if any(&[Require, Watch, Prereq], failed) || none_worked(RequireAny) || none_worked(WatchAny) {
        return Decision::Fail;
    }
    if any(&[Prereq], succeeded) && !any(&[Prereq], |it| it.outcome.result.is_none()) {
        return Decision::Skip("No changes detected");
    }
    // In test mode, a state that would run might fail.
    let none_failed = |kind| {
        any(&[kind], succeeded) && !any(&[kind], |it| it.has_run && it.outcome.result != Some(true))
    };
    let onfail_unmet =
        none_failed(Onfail) || none_failed(OnfailAny) || any(&[OnfailAll], succeeded);
    let follows_a_change = any(&[Onchanges, OnchangesAny], changed);
    let watches_a_change = any(&[Watch, WatchAny], changed);
    if onfail_unmet && !(follows_a_change && watches_a_change) {
        Decision::Skip("State was not run because onfail req did not change")
    } else if any(&[Onchanges, OnchangesAny], |_| true) && !follows_a_change {
        Decision::Skip("State was not run because none of the onchanges reqs changed")
    } else if watches_a_change {
        Decision::React
    } else {
        Decision::Apply
    }
}
