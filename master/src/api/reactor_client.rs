//! Passes the reactor's reactions to [`handle`], and collects the replies.

use std::future::ready;
use std::sync::Arc;

use anyhow::Result;
use brine_access::Principal;
use brine_orchestration::starts_run;
use brine_runtime::ipc::ReplySink;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::Value;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Notify;

use super::request::Request;
use super::runner_job::Answer;
use super::{Master, StartedRunner, handle};
use crate::automation::reactor::{ApiClient, JobStored};
use crate::automation::wheel::WheelCall;
use crate::jobs::ReactionJob;

impl ApiClient for Master {
    fn job(&self, principal: Principal, job: ReactionJob) -> BoxFuture<'_, Result<JobStored>> {
        Box::pin(submit_job(self.clone(), principal, Request::ReactionJob(job.into())))
    }

    fn runner(
        &self,
        principal: Principal,
        (call, jid): (Call, Option<Jid>),
        max_bytes: Option<usize>,
    ) -> BoxFuture<'_, Result<Value>> {
        let request = match jid {
            Some(_) if starts_run(&call.function) => {
                return Box::pin(start_run(self, principal, call));
            }
            Some(jid) => Request::RunWithJid(call, jid),
            None => Request::Run { call, wants_json: false },
        };
        Box::pin(collect_reply(self, principal, request, max_bytes))
    }

    fn wheel(&self, principal: Principal, call: WheelCall) -> BoxFuture<'_, Result<Value>> {
        Box::pin(collect_reply(self, principal, Request::Wheel(call), None))
    }
}

/// Runs the request up to its first item, which says that the job is submitted, and returns the
/// rest of it.
async fn submit_job(master: Master, principal: Principal, request: Request) -> Result<JobStored> {
    let submitted = Arc::new(Notify::new());
    let notifier = submitted.clone();
    let mut reply = Box::pin(async move {
        let reply = |sink| handle(&master, principal, request, sink);
        ReplySink::collect(reply, |()| notifier.notify_one()).await
    });
    tokio::select! {
        outcome = &mut reply => outcome.map(|()| ready(()).boxed()),
        // The request cannot fail from here on, because it retries until the job is stored.
        () = submitted.notified() => Ok(reply.map(drop).boxed()),
    }
}

/// Returns once the run is stored. The run publishes its own events.
async fn start_run(master: &Master, principal: Principal, call: Call) -> Result<Value> {
    let reply = |sink| handle(master, principal, Request::RunAsync(call), sink);
    ReplySink::collect(reply, |_: StartedRunner| {}).await.map(|()| Value::Null)
}

pub(super) async fn collect_reply(
    master: &Master,
    principal: Principal,
    request: Request,
    max_bytes: Option<usize>,
) -> Result<Value> {
    let mut answer = Answer::new(max_bytes);
    let reply = |sink| handle(master, principal, request, sink);
    ReplySink::collect(reply, |item| answer.add(item)).await?;
    Ok(answer.value)
}
