//! The requests that clients send to the master.

use brine_access::Principal;
use brine_matchers::TargetSpec;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::Map;
use brine_wire::{Call, PublicKey};
use serde::{Deserialize, Serialize};

use super::hook::Hook;
use super::typed::Typed;
use super::wheel::WheelCall;
use crate::audit::{AuditQuery, Entry, Kind};
use crate::automation::runs::{self, Control};
use crate::jobs;
use crate::minions::keys::{Action, ListedKey};

/// A client's request. Each variant documents the items of its reply.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) enum Request {
    /// One [`KeyList`].
    ListKeys,
    /// One list of the [`ListedKey`]s that were changed.
    ChangeKeys(Action, Vec<ListedKey>),
    /// One `()`.
    ConfirmKeys,
    /// [`ReplyItem`](super::runners::ReplyItem)s.
    Run { call: Call, wants_json: bool },
    /// One [`StartedRunner`](super::StartedRunner).
    RunAsync(Call),
    /// One [`AuditPage`](crate::audit::AuditPage).
    Audit(AuditQuery),
    /// One [`jobs::JobList`].
    ListJobs(jobs::JobQuery),
    /// Strings, each holding several newline-terminated labels.
    Preview(TargetSpec),
    /// One list of [`Explanation`](crate::query::fleet::Explanation)s.
    Explain(TargetSpec),
    /// [`jobs::Progress`] items. Without a ticket, the reply ends once the job has started.
    Job {
        spec: TargetSpec,
        #[serde(rename = "wish")]
        request: Box<jobs::JobRequest>,
        ticket: Option<jobs::Ticket>,
    },
    /// [`EventItem`](super::events::EventItem)s.
    Events(super::events::EventQuery),
    /// One [`jobs::CancelledJob`].
    Interrupt(jobs::Ticket),
    /// One `u64`: the number of targets that the job will no longer start on.
    Cancel(Jid),
    /// Starts a run, as a runner would, and follows it: [`RunUpdate`](runs::RunUpdate) items.
    StartRun(Call),
    /// The same for a run that rolls out a job. `options` are arguments of `salt.rollout`.
    Rollout { spec: TargetSpec, call: Call, options: Map },
    /// Each variant says what.
    Runs(RunRequest),
    /// Each variant says what. The socket does not carry this.
    #[serde(skip)]
    Typed(Typed),
    /// One `ReplyItem` with the function's return. The socket does not carry this.
    #[serde(skip)]
    Wheel(WheelCall),
    /// Like `Run`, for a caller that must know the jid. The socket does not carry this.
    #[serde(skip)]
    RunWithJid(Call, Jid),
    /// One `()` once the event is durable. The socket does not carry this.
    #[serde(skip)]
    Hook(Box<Hook>),
    /// One `()` once the job is submitted. The reply ends once the job is durable. The socket does
    /// not carry this.
    #[serde(skip)]
    ReactionJob(Box<jobs::ReactionJob>),
    /// One [`jobs::ResolvedTargets`]. The socket does not carry this.
    #[serde(skip)]
    Targets(Box<jobs::TargetsRequest>),
    /// Lists of [`jobs::Outcome`]s, with one for each target. The socket does not carry this.
    #[serde(skip)]
    KeyedJob(Box<jobs::KeyedJob>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RunRequest {
    /// One [`RunList`](runs::RunList).
    List(runs::RunQuery),
    /// One [`RunView`](runs::RunView).
    Status(Jid),
    /// [`RunUpdate`](runs::RunUpdate) items, until the run ends.
    Follow(Jid),
    /// One [`RunView`](runs::RunView), once the control has taken effect.
    Control(Jid, Control),
}

impl RunRequest {
    /// The request in the audit log, under the name of the runner that does the same.
    pub(super) fn entry(&self, principal: &Principal) -> Entry {
        let named = |fun| Entry::new(principal.into(), Kind::Request, fun);
        match self {
            Self::List(_) => named("state.orchestrate_list"),
            Self::Status(jid) => named("state.orchestrate_status").detail(jid),
            Self::Follow(jid) => named("state.orchestrate_watch").detail(jid),
            Self::Control(jid, Control::Pause) => named("state.orchestrate_pause").jid(*jid),
            Self::Control(jid, Control::Resume) => named("state.orchestrate_resume").jid(*jid),
            Self::Control(jid, Control::Cancel) => named("state.orchestrate_cancel").jid(*jid),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct KeyList {
    /// `None` until the cluster has been bootstrapped.
    pub(crate) master: Option<PublicKey>,
    pub(crate) minions: Vec<ListedKey>,
    #[serde(default)]
    pub(crate) needs_confirmation: bool,
}
