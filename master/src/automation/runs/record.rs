//! The record of a run, and the entries of its journal, each of which changes it.
//!
//! Users' values are kept as [`text`], which preserves numeric keys and integers of any size.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use brine_access::Principal;
use brine_orchestration::{ActionKey, StepInfo, Verdict};
use brine_runtime::clock::Timestamp;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::peer::banks::Name;
use brine_wire::value::{Value, text};
use serde::{Deserialize, Serialize};

use super::view::RunStatus;
use crate::cluster::ownership::Owner;
use crate::content::git::Commits;
use crate::jobs::{JobKey, JobTarget};

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) jid: Jid,
    pub(super) owner: Owner,
    /// The owner's name.
    pub(super) master: String,
    pub(super) principal: Principal,
    pub(super) call: Call,
    pub(super) commits: Commits,
    pub(super) started: Timestamp,
    pub(super) test: bool,
    /// The encoded [`Orchestration`](brine_orchestration::Orchestration).
    pub(super) compiled: Name,
    pub(super) order: Vec<StepInfo>,
    /// How many times it has been resumed after its end.
    pub(super) round: u32,
    pub(super) status: RunStatus,
    pub(super) end: Option<RunEnd>,
    /// A step has called a function whose answer must stay out of the job cache and the event log.
    pub(super) has_secrets: bool,
    /// By tag.
    pub(super) steps: BTreeMap<String, StepRecord>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RunEnd {
    pub(super) time: Timestamp,
    pub(super) reason: Option<String>,
    /// The return of `state.orchestrate`.
    pub(super) answer: String,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct StepRecord {
    pub(super) started: Option<Timestamp>,
    pub(super) end: Option<StepEnd>,
    /// By attempt and place.
    values: BTreeMap<String, String>,
    /// By place, the action of each attempt.
    pub(super) actions: BTreeMap<String, Vec<Action>>,
    /// By place, the latest action before the step was resumed.
    earlier: BTreeMap<String, Action>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StepEnd {
    pub(super) time: Timestamp,
    pub(super) has_failed: bool,
    pub(super) is_cancelled: bool,
    /// Shortened, and without secrets.
    pub(super) comment: String,
    pub(super) result: String,
    pub(super) progress: Option<String>,
}

/// A job, a runner or a wheel function that may have started.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Action {
    pub(super) attempt: u32,
    pub(super) jid: Jid,
    pub(super) kind: ActionKind,
    /// By a target's label, or by the function's name.
    pub(super) verdicts: Verdicts,
    /// More verdicts may come.
    pub(super) is_open: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum ActionKind {
    Job(JobKey, Vec<JobTarget>),
    Call(String),
    /// A runner that starts another run, under the action's jid.
    Run(String),
}

pub(super) type Verdicts = BTreeMap<String, StoredVerdict>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum StoredVerdict {
    Succeeded(String),
    Failed(i32, String),
    NotRun(String),
    /// It has not run, because of a user or a master.
    CalledOff(String),
    Unknown(String),
    Skipped,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    Status(RunStatus),
    BeginStep(String, Timestamp),
    EndStep(String, StepEnd),
    Value(ActionKey, String),
    Intent(ActionKey, Action),
    Outcome { key: ActionKey, verdicts: Verdicts, is_open: bool },
    HasSecrets,
    End(RunStatus, RunEnd),
}

impl Record {
    pub(super) fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Status(status) => self.status = status,
            Entry::BeginStep(tag, time) => {
                let step = self.steps.entry(tag).or_default();
                (step.started, step.end) = (step.started.or(Some(time)), None);
            }
            Entry::EndStep(tag, end) => self.steps.entry(tag).or_default().end = Some(end),
            Entry::Value(key, value) => {
                let name = value_name(&key);
                self.steps.entry(key.step).or_default().values.insert(name, value);
            }
            Entry::Intent(key, action) => {
                let step = self.steps.entry(key.step).or_default();
                step.actions.entry(key.place).or_default().push(action);
            }
            Entry::Outcome { key, verdicts, is_open } => {
                let actions = self.steps.entry(key.step).or_default().actions.entry(key.place);
                if let Some(action) =
                    actions.or_default().iter_mut().find(|it| it.attempt == key.attempt)
                {
                    action.verdicts.extend(verdicts);
                    action.is_open = is_open;
                }
            }
            Entry::HasSecrets => self.has_secrets = true,
            Entry::End(status, end) => (self.status, self.end) = (status, Some(end)),
        }
    }

    pub(super) fn value(&self, key: &ActionKey) -> Option<&str> {
        self.steps.get(&key.step)?.values.get(&value_name(key)).map(String::as_str)
    }

    pub(super) fn action(&self, key: &ActionKey) -> Option<&Action> {
        self.steps
            .get(&key.step)?
            .actions
            .get(&key.place)?
            .iter()
            .find(|it| it.attempt == key.attempt)
    }

    /// What the step did at this place before it was resumed.
    pub(super) fn earlier_action(&self, key: &ActionKey) -> Option<&Action> {
        self.steps.get(&key.step)?.earlier.get(&key.place)
    }

    pub(super) fn open_actions(&self) -> impl Iterator<Item = &Action> {
        self.steps.values().flat_map(|step| step.actions.values().flatten()).filter(|it| it.is_open)
    }

    /// The results of the steps that have ended, by tag.
    pub(super) fn results(&self) -> Value {
        let ends = self.steps.iter().filter_map(|(tag, step)| Some((tag, step.end.as_ref()?)));
        ends.map(|(tag, end)| (tag.as_str(), text::decode(&end.result).unwrap_or_default()))
            .collect()
    }

    /// Starts a new round, in which the steps that did not succeed run again. So do those that
    /// handled their failures, should they fail again.
    pub(super) fn reopen(&mut self) {
        let has_succeeded = |step: &StepRecord| {
            step.started.is_some() && step.end.as_ref().is_some_and(|end| !end.has_failed)
        };
        let succeeded = BTreeSet::from_iter(
            self.steps.iter().filter(|(_, step)| has_succeeded(step)).map(|(tag, _)| tag.clone()),
        );
        let mut handlers = BTreeSet::<&str>::new();
        for step in self.order.iter().filter(|step| succeeded.contains(&step.tag)) {
            let handles_failure =
                step.is_on_failure && step.after.iter().any(|tag| !succeeded.contains(tag));
            if handles_failure || step.after.iter().any(|tag| handlers.contains(tag.as_str())) {
                handlers.insert(step.tag.as_str());
            }
        }
        for (key, step) in self.steps.iter_mut().filter(|(key, _)| !key.is_empty()) {
            let tag = key.strip_suffix("|probe").unwrap_or(key);
            if handlers.contains(tag) {
                *step = StepRecord::default();
            } else if !succeeded.contains(tag) {
                let StepRecord { actions, mut earlier, .. } = std::mem::take(step);
                earlier.extend(
                    actions.into_iter().filter_map(|(place, mut all)| Some((place, all.pop()?))),
                );
                step.earlier = earlier;
            }
        }
        (self.round, self.status, self.end) = (self.round + 1, RunStatus::Running, None);
    }
}

fn value_name(key: &ActionKey) -> String {
    format!("{}/{}", key.attempt, key.place)
}

impl Action {
    /// The labels whose outcome is not known, or not yet.
    pub(super) fn undecided(&self) -> Vec<&str> {
        let labels: Vec<&str> = match &self.kind {
            ActionKind::Job(_, targets) => targets.iter().map(|it| it.label.as_str()).collect(),
            ActionKind::Call(function) | ActionKind::Run(function) => vec![function.as_str()],
        };
        let is_undecided = |label: &&str| {
            matches!(self.verdicts.get(*label), None | Some(StoredVerdict::Unknown(_)))
        };
        labels.into_iter().filter(is_undecided).collect()
    }
}

impl StoredVerdict {
    pub(super) fn has_succeeded(&self) -> bool {
        matches!(self, Self::Succeeded(_))
    }

    pub(super) fn returned(retcode: i32, value: Value) -> Self {
        let json = text::encode(&value);
        match (Verdict::Returned { retcode, value }).succeeded() {
            true => Self::Succeeded(json),
            false => Self::Failed(retcode, json),
        }
    }

    pub(super) fn decode(&self) -> Result<Verdict> {
        Ok(match self {
            Self::Succeeded(json) => Verdict::Returned { retcode: 0, value: text::decode(json)? },
            Self::Failed(retcode, json) => {
                Verdict::Returned { retcode: *retcode, value: text::decode(json)? }
            }
            Self::NotRun(why) | Self::CalledOff(why) => Verdict::NotRun(why.clone()),
            Self::Unknown(why) => Verdict::Unknown(why.clone()),
            Self::Skipped => Verdict::Skipped,
        })
    }
}
