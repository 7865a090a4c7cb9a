//! The requests about stored runs, and the way in which a run's actions reach [`handle`].

use std::sync::Arc;

use anyhow::{Result, ensure};
use brine_access::{Denied, Principal, Rights};
use brine_matchers::TargetSpec;
use brine_orchestration::Host;
use brine_orchestration::rollout::rollout_request;
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::{ReplySink, ReplyStream};
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Map, Value, text};
use futures_util::future::BoxFuture;

use super::request::{Request, RunRequest};
use super::runner_job::Answer;
use super::wheel::WheelCall;
use super::{Master, decision, handle, orchestration};
use crate::audit::{Entry, Kind};
use crate::automation::runs::{Callee, Follower, RunClient, RunUpdate, Started, starts_run};
use crate::content::git::Commits;
use crate::jobs::{KeyedJob, TargetsRequest};

/// The most of a runner's answer that a run keeps.
const MAX_ANSWER_BYTES: usize = 16 << 20;

const PIECE_BYTES: usize = 1 << 20;

/// Without full rights, a user has only their own runs.
pub(super) async fn execute(
    master: &Master,
    (principal, rights): (&Principal, &Rights),
    request: RunRequest,
    sink: ReplySink,
) -> Result<()> {
    let (runs, entry) = (&master.runs, request.entry(principal));
    let account = (!rights.is_full()).then(|| principal.account());
    let only_of = account.as_deref();
    if !matches!(request, RunRequest::Control(..)) {
        master.audit.record(request.entry(principal).read_only()).await?;
    }
    match request {
        RunRequest::List(query) => sink.send(runs.list(query, only_of).await?).await,
        RunRequest::Status(jid) => sink.send(runs.follow(jid, only_of).await?.next().await?).await,
        RunRequest::Follow(jid) => {
            follow(master, principal, runs.follow(jid, only_of).await?, &sink).await
        }
        RunRequest::Control(jid, control) => {
            runs.follow(jid, only_of).await?;
            master.audit.record(entry).await?;
            sink.send(runs.control(jid, control, principal).await?).await
        }
    }
}

/// Starts a run that has been allowed, and sends its [`RunUpdate`]s. One that does not compile has a
/// return and no view.
pub(super) async fn start_and_follow(
    master: &Master,
    call: Call,
    principal: Principal,
    sink: ReplySink,
) -> Result<()> {
    ensure!(starts_run(&call.function), UsageError("this function starts no run".into()));
    let jid = master.jobs.new_jid();
    master.audit.record(Entry::of_call((&principal).into(), Kind::Runner, &call).jid(jid)).await?;
    let started = master.runs.start(jid, call, principal.clone()).await?;
    follow_started(master, (jid, started), &principal, sink).await
}

/// Like [`start_and_follow`], for the rollout of a job that has been allowed.
pub(super) async fn roll_out(
    master: &Master,
    (spec, call, options): (TargetSpec, Call, Map),
    principal: Principal,
    sink: ReplySink,
) -> Result<()> {
    let request = rollout_request(&spec, &call, options.clone());
    let request = request.map_err(|why| UsageError(format!("{why:#}")))?;
    // The function comes first, as in `salt.cmd`, so that its secrets are masked.
    let mut shown = Call { function: "salt.rollout".into(), ..call };
    shown.args.insert(0, Value::from(call.function).into());
    shown.kwargs.push(("__rollout__".into(), Value::from(options).into()));
    let jid = master.jobs.new_jid();
    let entry = Entry::of_call((&principal).into(), Kind::Runner, &shown);
    master.audit.record(entry.target(&spec.text).jid(jid)).await?;
    let started = master.runs.start_request(jid, (shown, request), principal.clone()).await?;
    follow_started(master, (jid, started), &principal, sink).await
}

async fn follow_started(
    master: &Master,
    (jid, started): (Jid, Started),
    principal: &Principal,
    sink: ReplySink,
) -> Result<()> {
    match started {
        Started::Running { warnings } => {
            for warning in warnings {
                sink.warn(warning).await?;
            }
            follow(master, principal, master.runs.follow(jid, None).await?, &sink).await
        }
        Started::NotCompiled { answer, .. } => send_return(&text::encode(&answer), &sink).await,
    }
}

async fn follow(
    master: &Master,
    principal: &Principal,
    mut follower: Follower,
    sink: &ReplySink,
) -> Result<()> {
    loop {
        let view = follower.next().await?;
        master.check_rights(principal)?;
        let has_ended = view.summary.status.has_ended();
        sink.send(RunUpdate::View(view.into())).await?;
        if has_ended {
            return send_return(&follower.answer(), sink).await;
        }
    }
}

async fn send_return(mut json: &str, sink: &ReplySink) -> Result<()> {
    while !json.is_empty() {
        let end = (0..=PIECE_BYTES.min(json.len())).rfind(|end| json.is_char_boundary(*end));
        let (piece, rest) = json.split_at(end.unwrap_or(json.len()));
        sink.send(RunUpdate::Return(piece.into())).await?;
        json = rest;
    }
    Ok(())
}

impl Master {
    fn reply_to(&self, principal: Principal, request: Request) -> ReplyStream {
        let master = self.clone();
        ReplySink::stream(|sink| async move { handle(&master, principal, request, sink).await })
    }
}

impl RunClient for Master {
    fn host(
        &self,
        principal: Principal,
        jid: Jid,
        started: Timestamp,
        commits: Commits,
    ) -> Arc<dyn Host> {
        orchestration::host(self, principal, jid, started, commits)
    }

    fn commits(&self) -> BoxFuture<'_, Result<Commits>> {
        Box::pin(self.git.commits())
    }

    fn check_rights(&self, principal: &Principal) -> Result<()> {
        ensure!(!self.rights(principal)?.is_empty(), Denied("no rule names this user".into()));
        Ok(())
    }

    fn may_run_job(&self, principal: &Principal, call: &Call) -> bool {
        self.rights(principal).is_ok_and(|rights| decision::job(call, &rights).is_ok())
    }

    fn targets(&self, principal: Principal, request: TargetsRequest) -> ReplyStream {
        self.reply_to(principal, Request::Targets(request.into()))
    }

    fn job(&self, principal: Principal, job: KeyedJob) -> ReplyStream {
        self.reply_to(principal, Request::KeyedJob(job.into()))
    }

    fn call(
        &self,
        principal: Principal,
        callee: Callee,
        call: Call,
        jid: Jid,
    ) -> BoxFuture<'_, (Value, Result<()>)> {
        let request = match callee {
            Callee::Runner => Request::RunWithJid(call, jid),
            Callee::Wheel => {
                let mut wheel = WheelCall::new(call);
                wheel.jid = jid;
                Request::Wheel(wheel)
            }
        };
        Box::pin(Answer::new(Some(MAX_ANSWER_BYTES)).read(self.reply_to(principal, request), None))
    }
}
