//! Handles clients' requests. [`handle`] is the only entry point, for the Unix socket, HTTP, the
//! reactor and the master's Python.

pub(crate) mod backup;
mod bounds;
mod change_reader;
mod client;
pub(crate) mod cluster;
mod decision;
pub(crate) mod events;
pub(crate) mod hook;
mod master;
mod oidc;
pub(crate) mod orchestration;
mod python_client;
mod reactor_client;
mod refusal;
pub(crate) mod request;
mod runner_job;
pub(crate) mod runners;
mod runs;
mod sessions;
mod slots;
mod started_job;
pub(crate) mod status;
pub(crate) mod typed;
pub(crate) mod wheel;

use anyhow::Result;
use brine_access::{Principal, Rights, Via};
use brine_runtime::ipc::ReplySink;
pub(crate) use client::{ApiError, Client, ErrorKind, Piece, Reply};
pub(crate) use master::Master;
pub(crate) use python_client::for_python;
use request::{KeyList, Request};
use runner_job::RunnerCall;
pub(crate) use runner_job::StartedRunner;
pub(crate) use sessions::{Session, SignIn};

use crate::audit::{Entry, Kind};
use crate::jobs::JobViewer;

/// Decides whether `principal` may make a request, executes it, and sends the items of its reply to
/// `sink`. Every denial is audited.
pub(crate) async fn handle(
    master: &Master,
    principal: Principal,
    mut request: Request,
    sink: ReplySink,
) -> Result<()> {
    tracing::trace!("handling a request from {principal}");
    bounds::check(&request)?;
    let rights = match decision::decide(master, &principal, &mut request) {
        Ok(rights) => rights,
        Err(error) => {
            let attempt = refusal::attempt(&principal, &request);
            return refusal::record(&master.audit, attempt, error).await;
        }
    };
    let _slot = bounds::take_slot(&principal, &rights, &request)?;
    // With less than full rights, it may yet be refused for the hosts or the job that it names.
    let attempt = (!rights.is_full()).then(|| refusal::attempt(&principal, &request));
    match (execute(master, principal, rights, request, sink).await, attempt) {
        (Err(error), Some(attempt)) => refusal::record(&master.audit, attempt, error).await,
        (outcome, _) => outcome,
    }
}

async fn execute(
    master: &Master,
    principal: Principal,
    rights: Rights,
    request: Request,
    sink: ReplySink,
) -> Result<()> {
    let Master { cluster, raft, keys, resolver, jobs, .. } = master;
    match request {
        Request::ListKeys => {
            keys.import_preseeded(raft, &sink).await?;
            let minions = keys.list(cluster, &sink).await?;
            let (master_key, needs_confirmation) = (cluster.public_key(), !keys.is_confirmed());
            sink.send(KeyList { master: master_key, minions, needs_confirmation }).await
        }
        Request::ConfirmKeys => sink.send(keys.confirm_as(&principal).await?).await,
        Request::ChangeKeys(action, listed) => {
            sink.send(keys.apply_action(&principal, action, listed, cluster, raft, &sink).await?)
                .await
        }
        Request::Wheel(call) => wheel::run(call, master, &principal, &rights, sink).await,
        Request::Hook(hook) => hook::publish(*hook, master, principal, sink).await,
        Request::Run { call, wants_json } => {
            let runner = RunnerCall { call, master: master.clone(), principal, rights };
            runner.run(None, wants_json, sink).await
        }
        Request::RunWithJid(call, jid) => {
            let wants_json = matches!(principal.via, Via::Http | Via::Console);
            let runner = RunnerCall { call, master: master.clone(), principal, rights };
            runner.run(Some(jid), wants_json, sink).await
        }
        Request::RunAsync(call) => {
            let runner = RunnerCall { call, master: master.clone(), principal, rights };
            sink.send(runner.start().await?).await
        }
        Request::ListJobs(query) => {
            let entry = Entry::new((&principal).into(), Kind::Request, "jobs.list_jobs");
            master.audit.record(entry.read_only()).await?;
            let viewer = JobViewer::new(&principal, &rights, resolver, jobs);
            sink.send(jobs.list(query, &viewer).await?).await
        }
        Request::Audit(query) => {
            let entry = Entry::new((&principal).into(), Kind::Request, "audit.list");
            master.audit.record(entry.read_only()).await?;
            if query.cursor.is_none()
                && let Some(warning) = master.audit.catch_up(rights.is_full()).await
            {
                sink.warn(warning).await?;
            }
            let only_of = (!rights.is_full()).then_some(&principal);
            sink.send(master.audit.page(query, only_of).await?).await
        }
        Request::Preview(spec) => resolver.limited_to(&rights).preview(&spec, sink).await,
        Request::Explain(spec) => resolver.limited_to(&rights).explain(&spec, sink).await,
        Request::Events(query) => events::send(master, &principal, query, sink).await,
        Request::Job { spec, request, ticket } => {
            jobs.run((&principal, &rights), &spec, *request, ticket, resolver, sink).await
        }
        Request::ReactionJob(job) => {
            jobs.run_reaction((&principal, &rights), *job, resolver, sink).await
        }
        Request::Targets(request) => {
            jobs.resolve_targets((&principal, &rights), *request, resolver, sink).await
        }
        Request::KeyedJob(job) => jobs.run_keyed((&principal, &rights), *job, resolver, sink).await,
        Request::Cancel(jid) => {
            let entry = Entry::new((&principal).into(), Kind::Request, "jobs.cancel").jid(jid);
            let viewer = JobViewer::new(&principal, &rights, resolver, jobs);
            viewer.check_cancel(jid).await?;
            master.audit.record(entry).await?;
            sink.send(viewer.cancel(jid).await?).await
        }
        Request::StartRun(call) => runs::start_and_follow(master, call, principal, sink).await,
        Request::Rollout { spec, call, options } => {
            runs::roll_out(master, (spec, call, options), principal, sink).await
        }
        Request::Runs(request) => runs::execute(master, (&principal, &rights), request, sink).await,
        Request::Typed(request) => {
            typed::execute(master, (&principal, &rights), request, sink).await
        }
        Request::Interrupt(ticket) => sink.send(jobs.interrupt(ticket).await?).await,
    }
}
