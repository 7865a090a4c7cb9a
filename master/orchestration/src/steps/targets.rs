//! What `salt.state` and `salt.function` share: their job, and the judging of its targets.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::config::{OneOrMany, Seconds};
use brine_states::{Context, Outcome};
use brine_wire::Call;
use brine_wire::value::{Value, json};

use crate::journal::{Job, Verdict};
use crate::salt_arguments::target_spec;
use crate::step::Step;

/// The arguments that say where and how a job runs.
pub(super) struct Dispatch<'a> {
    pub(super) tgt: &'a OneOrMany<String>,
    pub(super) tgt_type: Option<TargetKind>,
    /// Only the hosts of rosters are targets.
    pub(super) ssh: bool,
    pub(super) timeout: Option<Seconds>,
    pub(super) batch: Option<&'a str>,
    pub(super) subset: Option<u64>,
    pub(super) failhard: Option<bool>,
}

/// The targets of a job, by how they have ended.
#[derive(Default)]
pub(super) struct Tally {
    /// The return and retcode of each target that has one.
    pub(super) returns: BTreeMap<String, (Value, i32)>,
    /// The targets without a return that count as failures, each with a sentence that says why.
    pub(super) missing: BTreeMap<String, String>,
    pub(super) warnings: Vec<String>,
    /// The job or the run was cancelled, so the missing targets are still to do.
    is_cut_short: bool,
}

impl Dispatch<'_> {
    pub(super) fn check(&self) -> Result<()> {
        self.spec()?;
        ensure!(self.subset != Some(0), "`subset` must be at least 1");
        ensure!(!self.ssh || self.subset.is_none(), "`subset` cannot go with `ssh`; target T@ssh");
        if let Some(batch) = self.batch {
            let is_valid = match batch.strip_suffix('%') {
                Some(share) => share.parse::<f64>().is_ok_and(|it| it > 0.0 && it <= 100.0),
                None => batch.parse::<u64>().is_ok_and(|count| count > 0),
            };
            ensure!(is_valid, "`batch` must be a number of targets or a percentage, such as 10%");
        }
        Ok(())
    }

    pub(super) fn spec(&self) -> Result<TargetSpec> {
        target_spec(&self.tgt.0, self.tgt_type.unwrap_or_default())
    }

    /// Runs the job. `kind` names the step in its event. `expects` is the step's `expect_minions`:
    /// without it, a target that has not run the job is no failure, but one that may have is.
    pub(super) fn run(
        &self,
        context: &Context<'_, Step>,
        (kind, call): (&str, Call),
        expects: Option<bool>,
    ) -> Result<Tally> {
        let (step, spec) = (context.host, self.spec()?);
        let mut targets = step.targets("targets", &spec, &call, self.subset)?;
        targets.found.retain(|target| !self.ssh || target.scope.rtype.as_str() == "ssh");
        let mut tally = Tally::default();
        if targets.found.is_empty() {
            tally.warnings.push(format!("The target `{}` matches nothing.", spec.text));
            return Ok(tally);
        }
        if !context.chunk.has_flag("no_log") {
            let fields = json!({"type": kind, "tgt": spec.text.as_str(), "name": context.chunk.name.as_str()});
            step.remember("announced", || {
                step.host().publish_arguments(fields, &call);
                Ok(true)
            })?;
        }
        let job = Job {
            timeout: self.timeout.map(|it| it.0),
            batch: self.batch.map(String::from),
            failhard: self.failhard.unwrap_or(step.host().settings().failhard),
            ..Job::new(spec, targets.found, call)
        };
        let outcome = step.job("job", &job)?;
        step.report_jid(outcome.jid);
        tally.is_cut_short = outcome.is_cut_short || step.journal().check().is_err();
        let expects = if tally.is_cut_short { Some(true) } else { expects };
        let unknown = targets.unknown.into_iter();
        let unknown = unknown.map(|id| (id, Verdict::NotRun("there is no such minion".into())));
        for (label, verdict) in outcome.verdicts.into_iter().chain(unknown) {
            let (sentence, is_failure) = match verdict {
                Verdict::Returned { retcode, value } => {
                    tally.returns.insert(label, (value, retcode));
                    continue;
                }
                Verdict::Skipped => continue,
                Verdict::NotRun(why) => {
                    (format!("It did not run on {label}: {why}"), expects == Some(true))
                }
                Verdict::Unknown(why) => {
                    (format!("Its outcome on {label} is unknown: {why}"), expects != Some(false))
                }
            };
            match is_failure {
                true => _ = tally.missing.insert(label, sentence),
                false => tally.warnings.push(sentence),
            }
        }
        Ok(tally)
    }
}

impl Tally {
    /// How many targets may fail. A resume would skip a step that had been cut short and succeeded.
    pub(super) fn allowed_failures(&self, allow_fail: usize) -> usize {
        if self.is_cut_short && !self.missing.is_empty() { 0 } else { allow_fail }
    }

    /// The failure of a step on which no target has anything to report.
    pub(super) fn nobody(&self, comment: &str) -> Option<Outcome> {
        let is_empty = self.returns.is_empty() && self.missing.is_empty();
        is_empty.then(|| Outcome { warnings: self.warnings.clone(), ..Outcome::failed(comment) })
    }
}

/// Whether `fail_minions`, which is a list or a text with commas, has this target.
pub(super) fn may_fail(fail_minions: &OneOrMany<String>, label: &str) -> bool {
    fail_minions.0.iter().flat_map(|ids| ids.split(',')).any(|id| id.trim() == label)
}

pub(super) fn listed<'a>(labels: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(labels).join(", ")
}
