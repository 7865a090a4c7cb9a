//! The trait through which a run acts, so that another process can continue it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use brine_matchers::TargetSpec;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::Value;
use brine_wire::{Call, Scope};
use serde::{Deserialize, Serialize};

/// Names an action or a recorded value. Executing a run again gives the same keys.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ActionKey {
    /// The step's tag, which is the key of its result. It is empty for the run itself.
    pub step: String,
    /// Counts the calls of the step's function, from 1.
    pub attempt: u32,
    /// Unique within the attempt.
    pub place: String,
}

/// A minion or a resource that a target selects.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// The key of its return.
    pub label: String,
    pub id: String,
    pub scope: Scope,
    /// What else the journal needs to send it a job.
    pub detail: Value,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Targets {
    /// Sorted by id.
    pub found: Vec<Target>,
    /// The ids of a list that do not exist.
    pub unknown: BTreeSet<String>,
}

#[derive(Debug, Clone)]
pub struct Job {
    /// Only for the job cache and the audit log.
    pub spec: TargetSpec,
    pub targets: Vec<Target>,
    pub call: Call,
    /// `None` is the default of `brine`.
    pub timeout: Option<Duration>,
    /// How long to wait for a minion that is not connected.
    pub queue: Option<Duration>,
    /// A number or a percentage.
    pub batch: Option<String>,
    /// Whether a failure ends a batch.
    pub failhard: bool,
    /// The environment of the job's commands.
    pub variables: BTreeMap<String, String>,
}

/// How an action ended on one target, or on the master.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Returned {
        retcode: i32,
        value: Value,
    },
    /// It has certainly not run, for this reason.
    NotRun(String),
    /// It may have run.
    Unknown(String),
    /// A resource that the target does not name lacks the function.
    Skipped,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobOutcome {
    pub jid: Jid,
    /// By label, for every target.
    pub verdicts: BTreeMap<String, Verdict>,
    /// It was cancelled or refused before it reached some targets, through no fault of theirs.
    pub is_cut_short: bool,
}

/// The outcome of a runner or a wheel function. One that fails has the retcode 1, and its answer or
/// else its error as the value.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CallOutcome {
    pub jid: Jid,
    pub verdict: Verdict,
}

/// The stored record of one run. Every method may block, and `parallel` steps call from several
/// threads. An action whose key is known is never started again: it gives its outcome.
pub trait Journal: Send + Sync {
    /// Fails once the run is cancelled, or is no longer this process's to execute.
    fn check(&self) -> Result<()>;

    /// Sleeps, and fails as soon as [`check`](Self::check) would.
    fn sleep(&self, length: Duration) -> Result<()>;

    /// Returns once the run is not paused.
    fn wait_while_paused(&self) -> Result<()>;

    /// The result of a step that has ended, and is not to run again.
    fn result(&self, step: &str) -> Option<Value>;

    /// A step without a [`result`](Self::result) starts once the run is not paused, or goes on at
    /// once after an interruption.
    fn begin_step(&self, step: &str) -> Result<()>;

    /// Stores a step's result, as the run's return has it. A step that its requisites skip has not
    /// begun, and ends again each time that the run is executed. This is also called for a step that
    /// failed only because [`check`](Self::check) does.
    fn end_step(&self, step: &str, result: &Value);

    /// Replaces what the run's status shows of a step in progress. It need not be durable.
    fn progress(&self, step: &str, progress: Value);

    fn recorded(&self, key: &ActionKey) -> Option<Value>;

    /// Stores a value, which is durable before any later action starts. It may be a secret.
    fn record(&self, key: &ActionKey, value: Value) -> Result<()>;

    /// Resolves a target now, and stores nothing. It is no error if nothing matches.
    fn targets(&self, spec: &TargetSpec, call: &Call, subset: Option<u64>) -> Result<Targets>;

    /// Runs a job to its end. In a step that was resumed, a target keeps the verdict with which it
    /// [`succeeded`](Verdict::succeeded) in the latest job at the same place.
    fn job(&self, key: &ActionKey, job: &Job) -> Result<JobOutcome>;

    fn runner(&self, key: &ActionKey, call: &Call) -> Result<CallOutcome>;

    fn wheel(&self, key: &ActionKey, call: &Call) -> Result<CallOutcome>;

    /// For any other action: stores durably that it starts. Returns false if it had started before.
    fn start_once(&self, key: &ActionKey) -> Result<bool>;
}

impl Job {
    pub fn new(spec: TargetSpec, targets: Vec<Target>, call: Call) -> Self {
        let (timeout, queue, batch, failhard, variables) = Default::default();
        Self { spec, targets, call, timeout, queue, batch, failhard, variables }
    }
}

impl Verdict {
    /// As in Salt, a function that returns `False` has failed.
    pub fn succeeded(&self) -> bool {
        matches!(self, Self::Returned { retcode: 0, value } if *value != Value::Bool(false))
    }
}
