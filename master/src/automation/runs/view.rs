//! What users see of runs, which has no secrets, and what they ask of them.

use brine_runtime::clock::Timestamp;
use brine_wire::value::Value;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RunStatus {
    Running,
    Paused,
    Succeeded,
    Failed,
    Cancelled,
}

impl RunStatus {
    pub(crate) fn has_ended(self) -> bool {
        !matches!(self, Self::Running | Self::Paused)
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StepStatus {
    /// It has not started.
    Pending,
    Running,
    Succeeded,
    Failed,
    /// It has failed, and what it started may have run: see its `unknown`.
    Unknown,
    /// Its requisites kept it from running.
    Skipped,
    Cancelled,
}

/// A run, without its steps.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) struct RunSummary {
    pub(crate) jid: String,
    pub(crate) status: RunStatus,
    /// The runner that started it.
    pub(crate) fun: String,
    /// Its SLS files, or its first step.
    pub(crate) name: String,
    pub(crate) user: String,
    pub(crate) test: bool,
    /// The member that executes it, or that did last.
    pub(crate) master: String,
    #[schema(format = DateTime)]
    pub(crate) started: String,
    #[schema(required, format = DateTime)]
    pub(crate) ended: Option<String>,
    pub(crate) steps_total: u32,
    pub(crate) steps_ended: u32,
    /// What holds it up, or why it ended early.
    #[schema(required)]
    pub(crate) reason: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) struct RunView {
    #[serde(flatten)]
    pub(crate) summary: RunSummary,
    /// In the order in which they start.
    pub(crate) steps: Vec<StepView>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) struct StepView {
    pub(crate) id: String,
    pub(crate) fun: String,
    pub(crate) name: String,
    pub(crate) sls: String,
    pub(crate) status: StepStatus,
    #[schema(required, format = DateTime)]
    pub(crate) started: Option<String>,
    #[schema(required, format = DateTime)]
    pub(crate) ended: Option<String>,
    /// The start of its result's comment.
    pub(crate) comment: String,
    /// Its latest jobs, in order.
    pub(crate) jobs: Vec<String>,
    /// The first targets on which it failed.
    pub(crate) failed: Vec<String>,
    /// The first targets, runners and wheel functions whose outcome is unknown.
    pub(crate) unknown: Vec<String>,
    /// For a rollout, its waves and each target's phase.
    pub(crate) progress: Value,
}

/// An item of the reply that follows a run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RunUpdate {
    /// The whole run. The first comes at once, and the last has ended.
    View(Box<RunView>),
    /// After the last view, the pieces of the return of `state.orchestrate`, as
    /// [`text`](brine_wire::value::text).
    Return(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Control {
    Pause,
    /// Goes on after a pause, or from the steps that failed or were cancelled.
    Resume,
    Cancel,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunQuery {
    pub(crate) status: Option<RunStatus>,
    /// A glob, as `name` is.
    pub(crate) user: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) since: Option<Timestamp>,
    /// The `next` of the previous page.
    pub(crate) cursor: Option<String>,
    pub(crate) limit: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RunList {
    /// Newest first.
    pub(crate) runs: Vec<RunSummary>,
    pub(crate) next: Option<String>,
}
