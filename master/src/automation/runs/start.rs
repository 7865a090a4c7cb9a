//! Compiles and starts a run, and executes one on a thread of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_access::Principal;
use brine_orchestration::{CompileError, Host, Orchestration, Request, answer, compile, return_of};
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::ipc::{OverLimit, Unavailable};
use brine_runtime::locked::Locked;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::Value;
use brine_wire::{Call, codec};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::Runs;
use super::journal::RunJournal;
use super::record::Record;
use super::run::{Position, Run};
use super::view::RunStatus;
use crate::metrics;

/// The most unfinished runs that a master starts, and that it starts for one account.
const MAX_RUNS: usize = 512;
const MAX_RUNS_PER_ACCOUNT: usize = 128;

const STACK_BYTES: usize = 8 << 20;

pub(crate) enum Started {
    Running {
        warnings: Vec<String>,
    },
    /// Nothing has started. `answer` is the return of `state.orchestrate`, with the errors.
    NotCompiled {
        errors: Vec<String>,
        answer: Value,
    },
}

impl Runs {
    /// Starts a call that has been decided and audited. It goes on if the caller leaves.
    pub(crate) async fn start(
        &self,
        jid: Jid,
        call: Call,
        principal: Principal,
    ) -> Result<Started> {
        let request = Request::parse(&call).map_err(|why| UsageError(format!("{why:#}")))?;
        self.start_request(jid, (call, request), principal).await
    }

    /// `call` is only what the run's record shows.
    pub(crate) async fn start_request(
        &self,
        jid: Jid,
        (call, request): (Call, Request),
        principal: Principal,
    ) -> Result<Started> {
        self.reserve(jid, &principal)?;
        let runs = self.clone();
        let started = tokio::spawn(async move {
            let started = runs.create(jid, (call, request), principal).await;
            runs.shared.starting.locked().remove(&jid);
            started
        });
        started.await?
    }

    fn reserve(&self, jid: Jid, principal: &Principal) -> Result<()> {
        let mut starting = self.shared.starting.locked();
        let mut accounts = starting.clone();
        let owned = self.shared.owned.locked();
        accounts.extend(owned.iter().map(|(jid, run)| (*jid, run.principal.who.account())));
        let account = principal.who.account();
        let refusal = |whose: &str, limit: usize| {
            OverLimit(format!(
                "{whose} has {limit} unfinished runs, which is the limit; see state.orchestrate_list"
            ))
        };
        ensure!(accounts.len() < MAX_RUNS, refusal("this master", MAX_RUNS));
        let own = accounts.values().filter(|it| **it == account).count();
        ensure!(own < MAX_RUNS_PER_ACCOUNT, refusal("this user", MAX_RUNS_PER_ACCOUNT));
        starting.insert(jid, account);
        Ok(())
    }

    async fn create(
        &self,
        jid: Jid,
        (call, request): (Call, Request),
        principal: Principal,
    ) -> Result<Started> {
        if let Err(error) = self.ownership.catch_up().await {
            bail!(Unavailable(format!("a run needs a quorum, so nothing has started: {error:#}")));
        }
        let (started, commits) = (Timestamp::now(), self.client().commits().await?);
        let host = self.client().host(principal.clone(), jid, started, commits.clone());
        let compiler = host.clone();
        let orchestration = match on_thread(move || compile(&request, compiler)).await {
            Ok(orchestration) => orchestration,
            Err(error) => {
                let CompileError(errors) = error.downcast::<CompileError>()?;
                let answer = answer(
                    host.id(),
                    errors.iter().map(|it| Value::from(it.as_str())).collect(),
                    false,
                );
                let job = self.jobs.runner_job(jid, &call, &principal, true)?;
                drop(job.start(false));
                // The caller gets the errors, even if the job cache cannot store them.
                let _ = job.finish(return_of(&call.function, answer.clone()), false).await;
                return Ok(Started::NotCompiled { errors, answer });
            }
        };
        let record = Record {
            jid,
            owner: self.ownership.first(),
            master: self.member(),
            principal,
            call,
            commits,
            started,
            test: orchestration.test,
            compiled: codec::encode(&orchestration).into(),
            order: orchestration.steps(),
            round: 0,
            status: RunStatus::Running,
            end: None,
            has_secrets: false,
            steps: BTreeMap::new(),
        };
        let run = Run::new(self, record, Position::default(), false).await;
        let job = run.job()?;
        run.store().await.context("the master cannot store the run")?;
        if let Err(error) = job.start(true).await {
            tracing::warn!("the job cache lacks run {jid}: {error:#}");
        }
        metrics::RUNS.inc();
        let warnings = orchestration.warnings.clone();
        self.execute(run, host, Ok(orchestration));
        Ok(Started::Running { warnings })
    }

    /// Executes the run until it ends or is taken over. An error ends it at once.
    pub(super) fn execute(
        &self,
        run: Arc<Run>,
        host: Arc<dyn Host>,
        orchestration: Result<Orchestration>,
    ) {
        self.shared.owned.locked().insert(run.jid, run.clone());
        tokio::spawn(async move {
            let work = async {
                run.read_control().await;
                let journal = Arc::new(RunJournal { run: run.clone(), runtime: Handle::current() });
                let own_host = host.clone();
                let outcome = on_thread(move || orchestration?.run(own_host, journal)).await;
                run.end(host.id(), outcome).await
            };
            let ended = tokio::select! {
                ended = work => ended,
                () = run.watch_controls() => run.check(),
                never = run.write_periodically() => match never {},
            };
            if let Err(error) = ended {
                tracing::info!("this master has left run {}: {error:#}", run.jid);
            }
            run.runs.shared.owned.locked().retain(|_, other| !Arc::ptr_eq(other, &run));
            run.changed.send_replace(());
        });
    }
}

/// The engine recurses, and blocks for as long as a run takes.
async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (reply, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().name("run".into()).stack_size(STACK_BYTES);
    thread.spawn(move || drop(reply.send(work()))).context("cannot start a thread")?;
    outcome.await.map_err(|_| anyhow!("the state engine has crashed; see the master's log"))?
}
