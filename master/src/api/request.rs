//! The requests that clients send to the master.

use brine_matchers::TargetSpec;
use brine_wire::minion::jobs::Jid;
use brine_wire::{Call, PublicKey};
use serde::{Deserialize, Serialize};

use super::hook::Hook;
use super::typed::Typed;
use super::wheel::WheelCall;
use crate::audit::AuditQuery;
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
pub(crate) struct KeyList {
    /// `None` until the cluster has been bootstrapped.
    pub(crate) master: Option<PublicKey>,
    pub(crate) minions: Vec<ListedKey>,
    #[serde(default)]
    pub(crate) needs_confirmation: bool,
}
