//! The stored records of a job: its header, its parts, and a log of reports about the parts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use brine_wire::minion::jobs::{
    JobContext, JobMeta, PIECE_BYTES, Part, RETURN_BYTES, TargetReturn,
};
use brine_wire::{Call, Epoch, MinionId, ResourceType, Scope};
use serde::{Deserialize, Serialize};

use crate::content::git::Commits;

/// The function that is dispatched in place of one that must not run without its [`JobContext`]. An
/// older minion, or one behind an older member, gets no context and reports this as not available.
const NEEDS_CONTEXT: &str =
    "a step with commits or variables (upgrade this minion and the masters from release 0.1.0)";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct JobHeader {
    pub(crate) call: Call,
    #[serde(rename = "about")]
    pub(crate) meta: JobMeta,
    /// The account that owns the job. `meta.user` is only a name, which several may share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) account: Option<String>,
    pub(crate) targets: u64,
    /// How many resources of each type were skipped at planning because the type does not have the
    /// function.
    pub(crate) skipped: BTreeMap<ResourceType, u64>,
    /// Ids that the target lists but that match no minion or resource.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) unknown: BTreeSet<String>,
    /// The initial batch size.
    pub(super) batch: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "share")]
    pub(super) percent_batch: Option<PercentBatch>,
    /// The job has spares: `targets` grows whenever one replaces a target that does not have the
    /// function.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_spares: bool,
    #[serde(rename = "pace")]
    pub(super) options: JobOptions,
    /// Present in a keyed job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) run: Option<RunContext>,
    /// Present if a reaction has caused the job, also through a runner or a run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reaction_depth: Option<u8>,
}

/// What a run gives to one of its jobs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct RunContext {
    pub(super) commits: Commits,
    pub(super) variables: BTreeMap<String, String>,
}

impl JobHeader {
    /// The call and the context of the job's dispatches.
    pub(super) fn dispatched(&self) -> (Call, Option<JobContext>) {
        let mut call = self.call.clone();
        let run = self.run.as_ref().filter(|it| !it.commits.is_empty() || !it.variables.is_empty());
        let context = run.map(|RunContext { commits, variables }| {
            let function = call.function.clone();
            if !variables.is_empty() || function.split(',').any(|it| it.starts_with("state.")) {
                call.function = NEEDS_CONTEXT.into();
            }
            JobContext { function, has_commits: !commits.is_empty(), variables: variables.clone() }
        });
        (call, context)
    }

    /// A minion puts the depth in the events that the job sends.
    pub(super) fn dispatched_meta(&self) -> JobMeta {
        let mut meta = self.meta.clone();
        if let (Some(dedup), Some(depth)) = (&mut meta.dedup, self.reaction_depth) {
            dedup.depth = depth;
        }
        meta
    }
}

/// A batch size given as a percentage of the targets that run the function.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct PercentBatch {
    pub(super) percent: f64,
    /// How many targets were known at the start to run the function.
    pub(super) counted: u64,
}

impl PercentBatch {
    /// The batch size after `confirmed` more targets have run the function.
    pub(super) fn size(self, confirmed: u64) -> u64 {
        (((self.counted + confirmed) as f64 * self.percent / 100.0) as u64).max(1)
    }
}

/// A job's timing and failure options.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct JobOptions {
    pub(crate) timeout: Duration,
    pub(crate) queue: Option<Duration>,
    pub(crate) batch_wait: Duration,
    pub(crate) failhard: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct PlannedPart {
    pub(super) minion: MinionId,
    pub(super) epoch: Epoch,
    pub(super) size: u32,
    /// The targets were selected by id or by `T@`, so they fail if their type does not have the
    /// function.
    pub(super) named: bool,
    /// The targets are shown as `type:id`.
    pub(super) qualified: bool,
    /// The targets might not run the function, so each counts towards a percentage batch only after
    /// it returns.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_uncertain: bool,
    pub(super) part: Part,
}

impl PlannedPart {
    pub(super) fn scope(&self) -> Scope {
        Scope { minion: self.minion.clone(), rtype: self.part.rtype.clone() }
    }

    pub(super) fn label(&self, id: &str) -> String {
        if self.qualified { format!("{}:{id}", self.part.rtype) } else { id.to_owned() }
    }
}

/// An entry in a job's log about one part: some of its returns, or the status of its targets that
/// have not returned. A return is final. Otherwise, the latest status applies.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Report {
    #[serde(rename = "Answers")]
    Returns(u32, Vec<TargetReturn>),
    #[serde(rename = "Rest")]
    Status(u32, PartStatus),
}

impl Report {
    /// Splits returns into reports that each fit in a row of the job cache.
    pub(super) fn of_returns(part: u32, returns: Vec<TargetReturn>) -> impl Iterator<Item = Self> {
        let mut returns = returns.into_iter().peekable();
        std::iter::from_fn(move || {
            let mut bytes = 0;
            let batch = std::iter::from_fn(|| {
                let next = returns.next_if(|_| bytes < PIECE_BYTES)?;
                bytes += 32 + next.json.len();
                Some(next)
            });
            let batch = Vec::from_iter(batch);
            (!batch.is_empty()).then_some(Self::Returns(part, batch))
        })
    }
}

/// Whether a return stays within the size limits if `json` follows `pieces` full pieces.
pub(super) fn is_within_limit(pieces: u8, json: &[u8]) -> bool {
    json.len() <= PIECE_BYTES && usize::from(pieces) * PIECE_BYTES + json.len() <= RETURN_BYTES
}

/// The status of a part's targets that have not returned.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum PartStatus {
    Missing(NoReturn),
    #[serde(rename = "Lacking")]
    Unsupported,
    /// The master failed the targets itself, for this reason.
    Refused(String),
}

/// Why a target has not returned.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum NoReturn {
    /// The minion was not connected. The job has not run and will not.
    NotConnected,
    /// The minion is not connected. The job runs if it reconnects in time.
    #[serde(rename = "Held")]
    Queued,
    /// The job has not run and will not, for this reason.
    Expired(String),
    /// The job was started, but its outcome is unknown.
    Lost(String),
    Running,
    /// The job has not started on the target yet.
    Waiting,
}

const CANCELLED: &str = "it was cancelled";
const MASTER_STOPPED: &str = "its deadline passed while the master was stopped";

impl NoReturn {
    pub(super) fn after_failhard() -> Self {
        Self::Expired("another target failed, and the job was run with --failhard".into())
    }

    pub(super) fn after_cancellation() -> Self {
        Self::Expired(CANCELLED.into())
    }

    pub(super) fn after_downtime() -> Self {
        Self::Expired(MASTER_STOPPED.into())
    }

    pub(super) fn is_called_off(&self) -> bool {
        matches!(self, Self::Expired(why) if [CANCELLED, MASTER_STOPPED].contains(&why.as_str()))
    }

    /// The final reason once the job's origin master has left the cluster.
    pub(super) fn orphaned(self) -> Self {
        let why = "the master that started it has left the cluster".into();
        match self {
            Self::Running => Self::Lost(why),
            Self::Queued | Self::Waiting => Self::Expired(why),
            settled => settled,
        }
    }

    pub(crate) fn state(&self) -> &'static str {
        match self {
            Self::NotConnected | Self::Queued => "not connected",
            Self::Expired(_) => "expired",
            Self::Lost(_) => "lost",
            Self::Running => "running",
            Self::Waiting => "waiting",
        }
    }
}

/// The text shown instead of a return. It starts like Salt's, because scripts match on that.
impl std::fmt::Display for NoReturn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Minion did not return. ")?;
        match self {
            Self::NotConnected => f.write_str("[Not connected]"),
            Self::Queued => f.write_str(
                "[Not connected] The job is queued, and runs if the minion returns in time.",
            ),
            Self::Expired(why) => write!(f, "[Expired] The job did not run, and will not: {why}."),
            Self::Lost(why) => write!(f, "[Lost] The job was started, but {why}."),
            Self::Running => f.write_str("[Running]"),
            Self::Waiting => f.write_str("[Waiting]"),
        }
    }
}
