//! Writes each denial to the audit log. What is allowed is recorded where it is done.

use anyhow::{Error, Result};
use brine_access::{Denied, Principal};

use super::request::Request;
use super::{ApiError, ErrorKind};
use crate::audit::{Audit, Entry, Kind};
use crate::query::fleet::abbreviated_list;

/// The entry for a request, should it be refused.
pub(super) fn attempt(principal: &Principal, request: &Request) -> Entry {
    let actor = principal.into();
    match request {
        Request::Job { spec, request, .. } => {
            Entry::of_call(actor, Kind::Job, &request.call).target(&spec.text)
        }
        Request::ReactionJob(job) => {
            Entry::of_call(actor, Kind::Job, &job.request.call).target(&job.target.text)
        }
        Request::Rollout { spec, call, .. } => {
            Entry::of_call(actor, Kind::Job, call).target(&spec.text)
        }
        Request::Targets(job) => Entry::of_call(actor, Kind::Job, &job.call).target(&job.spec.text),
        Request::KeyedJob(job) => {
            Entry::of_call(actor, Kind::Job, &job.call).target(&job.spec.text)
        }
        Request::Run { call, .. }
        | Request::RunAsync(call)
        | Request::RunWithJid(call, _)
        | Request::StartRun(call) => Entry::of_call(actor, Kind::Runner, call),
        Request::ChangeKeys(action, keys) => Entry::new(actor, Kind::Key, action.function())
            .target(&abbreviated_list(keys.iter().map(|key| key.id.to_string()))),
        Request::Wheel(wheel) => Entry::of_call(actor, Kind::Wheel, &wheel.call),
        Request::Hook(_) => Entry::new(actor, Kind::Hook, "hook"),
        Request::Cancel(jid) => Entry::new(actor, Kind::Request, "jobs.cancel").jid(*jid),
        Request::Typed(request) => request.entry(principal),
        Request::Runs(request) => request.entry(principal),
        Request::ListJobs(_) => Entry::new(actor, Kind::Request, "jobs.list_jobs"),
        Request::Audit(_) => Entry::new(actor, Kind::Request, "audit.list"),
        Request::ListKeys => Entry::new(actor, Kind::Request, "key.list_all"),
        Request::ConfirmKeys => Entry::new(actor, Kind::Key, "key.confirm_restore"),
        Request::Preview(spec) | Request::Explain(spec) => {
            Entry::new(actor, Kind::Request, "preview").target(&spec.text)
        }
        _ => Entry::new(actor, Kind::Request, "request"),
    }
}

/// Returns `error`, after recording it if it is a denial.
pub(super) async fn record(audit: &Audit, attempt: Entry, error: Error) -> Result<()> {
    let is_denial = error.chain().any(|cause| {
        cause.is::<Denied>()
            || cause.downcast_ref::<ApiError>().is_some_and(|it| it.kind == ErrorKind::Denied)
    });
    if is_denial {
        // The request is refused even if the log cannot be written.
        let _ = audit.record(attempt.refused(&error)).await;
    }
    Err(error)
}
