//! What a step's requisites say about running it.

use crate::states::Outcome;
use crate::states::compile::Kind;

/// How a step ended.
#[derive(Clone)]
pub(super) struct Record {
    pub(super) outcome: Outcome,
    /// It is false if its requisites kept it from running.
    pub(super) has_run: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Apply,
    /// Apply, and react to a watched change.
    React,
    /// It is not needed, which counts as success.
    Skip(&'static str),
    Fail,
}

impl Record {
    pub(super) fn ran(outcome: Outcome) -> Self {
        Self { outcome, has_run: true }
    }

    pub(super) fn skipped(outcome: Outcome) -> Self {
        Self { outcome, has_run: false }
    }
}

pub(super) fn judge(needs: &[(Kind, &Record)]) -> Verdict {
    use Kind::{Onchanges, OnchangesAny, Onfail, OnfailAll, OnfailAny, Prereq};
    use Kind::{Require, RequireAny, Watch, WatchAny};

    let any = |kinds: &[Kind], test: fn(&Record) -> bool| {
        needs.iter().any(|(kind, record)| kinds.contains(kind) && test(record))
    };
    let failed = |record: &Record| record.outcome.has_failed();
    let succeeded = |record: &Record| record.outcome.result == Some(true);
    let changed = |record: &Record| record.outcome.has_changes() && !record.outcome.has_failed();

    let none_worked =
        |kind| any(&[kind], failed) && !any(&[kind], |it| it.has_run && !it.outcome.has_failed());
    if any(&[Require, Watch, Prereq], failed) || none_worked(RequireAny) || none_worked(WatchAny) {
        return Verdict::Fail;
    }
    if any(&[Prereq], succeeded) && !any(&[Prereq], |it| it.outcome.result.is_none()) {
        return Verdict::Skip("No changes detected");
    }
    // In test mode, a state that would run might fail.
    let none_failed = |kind| {
        any(&[kind], succeeded) && !any(&[kind], |it| it.has_run && it.outcome.result != Some(true))
    };
    let has_nothing_to_rescue =
        none_failed(Onfail) || none_failed(OnfailAny) || any(&[OnfailAll], succeeded);
    let follows_a_change = any(&[Onchanges, OnchangesAny], changed);
    let watches_a_change = any(&[Watch, WatchAny], changed);
    if has_nothing_to_rescue && !(follows_a_change && watches_a_change) {
        Verdict::Skip("State was not run because onfail req did not change")
    } else if any(&[Onchanges, OnchangesAny], |_| true) && !follows_a_change {
        Verdict::Skip("State was not run because none of the onchanges reqs changed")
    } else if watches_a_change {
        Verdict::React
    } else {
        Verdict::Apply
    }
}
