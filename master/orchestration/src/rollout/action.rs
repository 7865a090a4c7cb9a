//! What a rollout does to each target: the change, a hook, the check or the rollback.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::config::OneOrMany;
use brine_wire::Call;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::judgement::Judgement;
use super::placeholder;
use crate::journal::{Job, Target, Verdict};
use crate::salt_arguments;
use crate::step::Step;

/// The most jobs at once, of an action that needs a job for each target.
const MAX_PARALLEL_JOBS: usize = 32;

/// A job on more targets is recorded under the rollout's target, and not under their list.
const MAX_LISTED_TARGETS: usize = 100;

const MAX_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);

/// The argument `before`, `check` or `after`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Hook {
    fun: String,
    #[serde(default)]
    arg: OneOrMany<Value>,
    kwarg: Option<Map>,
    tgt: Option<OneOrMany<String>>,
    tgt_type: Option<TargetKind>,
    retry: Option<Retry>,
    #[serde(default)]
    parallel: bool,
}

/// It has the defaults of a state's `retry`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Retry {
    attempts: Option<u32>,
    interval: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Before,
    Change,
    Check,
    After,
    Rollback,
}

pub(super) struct Action {
    pub(super) role: Role,
    pub(super) call: Call,
    /// Where it runs for a target, if not on that target.
    hosts: Option<TargetSpec>,
    attempts: u32,
    interval: Duration,
    is_parallel: bool,
}

/// What the jobs of a rollout have in common.
pub(super) struct Jobs<'a> {
    pub(super) step: &'a Step,
    pub(super) spec: &'a TargetSpec,
    pub(super) timeout: Duration,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Before => "before",
            Self::Change => "change",
            Self::Check => "check",
            Self::After => "after",
            Self::Rollback => "rollback",
        }
    }

    fn is_hook(self) -> bool {
        !matches!(self, Self::Change | Self::Rollback)
    }
}

impl Hook {
    pub(super) fn action(&self, role: Role) -> Result<Action> {
        ensure!(self.fun.contains('.'), "`fun` must be a function, such as cmd.run");
        ensure!(self.tgt.is_some() || self.tgt_type.is_none(), "`tgt_type` needs `tgt`");
        let mut call =
            salt_arguments::call(self.fun.clone(), self.arg.0.clone(), self.kwarg.clone());
        if self.fun.starts_with("http.") {
            // It would hide the status of a failed request.
            call.kwargs.retain(|(name, _)| name != "raise_error");
        }
        let has_no_shell =
            call.kwargs.iter().any(|(name, it)| name == "python_shell" && it.value == false);
        ensure!(
            !has_no_shell || !placeholder::is_mentioned(&placeholder::fill(&call, "id")?),
            "$target in a command is a variable, which needs a shell: remove `python_shell`"
        );
        let kind = self.tgt_type.unwrap_or_default();
        let hosts = self.tgt.as_ref().map(|tgt| salt_arguments::target_spec(&tgt.0, kind));
        let is_target_itself = |spec: &TargetSpec| {
            matches!(kind, TargetKind::Glob | TargetKind::List)
                && ["$target", "${target}"].contains(&spec.text.as_str())
        };
        let hosts = hosts.transpose()?.filter(|spec| !is_target_itself(spec));
        let (attempts, interval) = match &self.retry {
            Some(retry) => (retry.attempts.unwrap_or(2), retry.interval.unwrap_or(30.0)),
            None => (1, 0.0),
        };
        ensure!(attempts > 0, "`attempts` must be at least 1");
        let interval = Duration::try_from_secs_f64(interval).ok().filter(|it| *it <= MAX_INTERVAL);
        let interval =
            interval.context("`interval` must be a number of seconds, from 0 to a day")?;
        // Hooks that share a host may edit the same file there.
        let is_parallel = self.parallel || hosts.is_none();
        Ok(Action { role, call, hosts, attempts, interval, is_parallel })
    }
}

impl Action {
    pub(super) fn on_target(role: Role, call: Call) -> Self {
        Self { role, call, hosts: None, attempts: 1, interval: Duration::ZERO, is_parallel: true }
    }

    /// Its call, if that is the same for every target.
    pub(super) fn fixed_call(&self) -> Option<&Call> {
        (!self.role.is_hook() || !placeholder::is_filled(&self.call)).then_some(&self.call)
    }

    /// What messages call it.
    pub(super) fn name(&self) -> String {
        match self.role {
            Role::Change => self.call.function.clone(),
            Role::Check | Role::Rollback => format!("the {}", self.role.name()),
            Role::Before | Role::After => format!("the hook `{}`", self.role.name()),
        }
    }

    /// Fails if its hosts do not exist, or if the run's user may not run it there.
    pub(super) fn verify(&self, jobs: &Jobs<'_>) -> Result<()> {
        match (&self.hosts, self.fixed_call()) {
            (Some(spec), _) if placeholder::is_in_text(&spec.text) => Ok(()),
            (Some(spec), Some(call)) => self.find_hosts(jobs, spec, call)?.map(drop),
            (Some(spec), None) => {
                self.find_hosts(jobs, spec, &placeholder::fill(&self.call, "target")?)?.map(drop)
            }
            (None, Some(call)) if self.role != Role::Change => {
                let admit = || jobs.step.journal().targets(jobs.spec, call, None).map(|_| true);
                jobs.step.remember(&format!("verified/{}", self.role.name()), admit).map(drop)
            }
            (None, _) => Ok(()),
        }
    }

    /// Runs it for each target, and returns their judgements in the same order. An error means that
    /// the run cannot go on.
    pub(super) fn run(
        &self,
        jobs: &Jobs<'_>,
        place: &str,
        targets: &[&Target],
    ) -> Result<Vec<Judgement>> {
        let place = format!("{place}/{}", self.role.name());
        let mut judgements = self.attempt(jobs, &format!("{place}/1"), targets)?;
        for attempt in 2..=self.attempts {
            let again = Vec::from_iter((0..targets.len()).filter(|&at| match judgements[at] {
                Judgement::Passed(_) | Judgement::Skipped => false,
                Judgement::Unknown(_) => self.role == Role::Check,
                Judgement::Failed(..) | Judgement::NotRun(_) => true,
            }));
            if again.is_empty() {
                break;
            }
            let place = format!("{place}/{attempt}");
            jobs.step.sleep(&format!("{place}/interval"), self.interval)?;
            let retried = Vec::from_iter(again.iter().map(|&at| targets[at]));
            for (at, judgement) in again.into_iter().zip(self.attempt(jobs, &place, &retried)?) {
                judgements[at] = judgement;
            }
        }
        Ok(judgements)
    }

    fn attempt(&self, jobs: &Jobs<'_>, place: &str, targets: &[&Target]) -> Result<Vec<Judgement>> {
        let may_read_variable = self.role.is_hook() || self.call.function.starts_with("cmd.");
        if self.hosts.is_none() && !(may_read_variable && placeholder::is_mentioned(&self.call)) {
            let targets = Vec::from_iter(targets.iter().map(|&target| target.clone()));
            return self.judge(jobs, place, jobs.job(targets, self.call.clone()));
        }
        let run = |at: usize| self.run_for(jobs, &format!("{place}/{at}"), targets[at]);
        if !self.is_parallel {
            return (0..targets.len()).map(run).collect();
        }
        let (mut judgements, run) = (Vec::new(), &run);
        for first in (0..targets.len()).step_by(MAX_PARALLEL_JOBS) {
            let group = first..targets.len().min(first + MAX_PARALLEL_JOBS);
            judgements.extend(thread::scope(|scope| {
                let threads = Vec::from_iter(group.map(|at| scope.spawn(move || run(at))));
                let ended = threads.into_iter().map(|thread| thread.join());
                ended
                    .map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                    .collect::<Result<Vec<_>>>()
            })?);
        }
        Ok(judgements)
    }

    /// Runs one job for one target. It must pass on each of its hosts.
    fn run_for(&self, jobs: &Jobs<'_>, place: &str, target: &Target) -> Result<Judgement> {
        let id = target.id.as_str();
        let prepared = match self.role.is_hook() {
            true => placeholder::fill(&self.call, id),
            false => Ok(self.call.clone()),
        };
        let found = match (prepared, &self.hosts) {
            (Err(error), _) => Err(error),
            (Ok(call), None) => Ok((call, vec![target.clone()])),
            (Ok(call), Some(spec)) => match placeholder::fill_text(&spec.text, id) {
                Ok(text) => {
                    let hosts =
                        self.find_hosts(jobs, &TargetSpec { text, ..spec.clone() }, &call)?;
                    hosts.map(|hosts| (call, hosts))
                }
                Err(error) => Err(error),
            },
        };
        let mut job = match found {
            Ok((call, hosts)) => jobs.job(hosts, call),
            Err(error) => return Ok(Judgement::NotRun(format!("{error:#}"))),
        };
        let is_command = job.call.function.starts_with("cmd.");
        let are_minions = job.targets.iter().all(|host| host.scope.rtype.is_minion());
        // A resource takes no variables, and `clean_env` would drop them.
        if is_command && (!are_minions || job.call.kwargs.iter().any(|it| it.0 == "clean_env")) {
            placeholder::add_to_env(&mut job.call, id);
        } else if are_minions {
            job.variables.insert(placeholder::VARIABLE.into(), id.into());
        }
        let labels = Vec::from_iter(job.targets.iter().map(|host| host.label.clone()));
        let mut judged = Vec::from_iter(self.judge(jobs, place, job)?.into_iter().zip(labels));
        // The worst decides. An unknown outcome is the worst, since it must not be retried.
        judged.sort_by_key(|(judgement, _)| match judgement {
            Judgement::Unknown(_) => 0,
            Judgement::Failed(..) | Judgement::NotRun(_) => 1,
            Judgement::Passed(_) => 2,
            Judgement::Skipped => 3,
        });
        let (worst, host) = judged.swap_remove(0);
        Ok(if self.hosts.is_some() { worst.on(&host) } else { worst })
    }

    /// The inner error says that the hosts do not exist.
    fn find_hosts(
        &self,
        jobs: &Jobs<'_>,
        spec: &TargetSpec,
        call: &Call,
    ) -> Result<Result<Vec<Target>>> {
        let (name, text) = (self.role.name(), &spec.text);
        let hosts = jobs.step.targets(&format!("hosts/{name}/{text}"), spec, call, None)?;
        Ok(match hosts.unknown.first() {
            Some(id) => Err(anyhow!("the target of `{name}` lists {id}, which does not exist")),
            None if hosts.found.is_empty() => {
                Err(anyhow!("the target `{text}` of `{name}` matches nothing"))
            }
            None => Ok(hosts.found),
        })
    }

    fn judge(&self, jobs: &Jobs<'_>, place: &str, job: Job) -> Result<Vec<Judgement>> {
        let mut verdicts = jobs.step.job(place, &job)?.verdicts;
        let judge = |target: &Target| {
            let verdict = verdicts.remove(&target.label);
            let verdict = verdict.unwrap_or_else(|| Verdict::Unknown("it has no return".into()));
            Judgement::of(verdict, &job.call.function, self.role == Role::Check)
        };
        Ok(job.targets.iter().map(judge).collect())
    }
}

impl Jobs<'_> {
    /// The job waits for a minion that is reconnecting, as all are after a restart of their master.
    fn job(&self, targets: Vec<Target>, call: Call) -> Job {
        let labels = Vec::from_iter(targets.iter().map(|target| target.label.as_str()));
        let spec = match labels.len() <= MAX_LISTED_TARGETS {
            true => TargetSpec::new(TargetKind::List, labels.join(",")),
            false => self.spec.clone(),
        };
        Job {
            timeout: Some(self.timeout),
            queue: Some(self.timeout),
            ..Job::new(spec, targets, call)
        }
    }
}
