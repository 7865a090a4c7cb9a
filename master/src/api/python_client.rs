//! Passes the jobs, runners and events of the master's Python to [`handle`], as the request that
//! started that Python.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use brine_access::Principal;
use brine_matchers::TargetKind;
use brine_pillar_python::Api;
use brine_runtime::config::{OneOrMany, Seconds};
use brine_runtime::ipc::ReplySink;
use brine_runtime::yaml;
use brine_wire::Call;
use brine_wire::minion::jobs::JobMeta;
use brine_wire::value::{Map, Value, json};
use futures_util::future::BoxFuture;
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::request::Request;
use super::runners::RUNNERS;
use super::{Master, handle};
use crate::automation::reactor::ApiClient;
use crate::jobs::{
    JobOptions, JobRequest, NoTargets, Progress, TargetStatus, Ticket, parse_return,
};
use brine_orchestration::salt_arguments::{call, target_spec};

const DEFAULT_TIMEOUT: Seconds = Seconds::new(5);

/// How often a waiting request looks whether its Python has been cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

struct PythonClient {
    master: Master,
    principal: Principal,
    runtime: Handle,
}

/// The arguments of Salt's `LocalClient.cmd`.
#[derive(Deserialize)]
pub(super) struct ClientJob {
    tgt: OneOrMany<String>,
    fun: String,
    arg: Option<OneOrMany<Value>>,
    timeout: Option<Seconds>,
    tgt_type: Option<TargetKind>,
    kwarg: Option<Map>,
    batch: Option<String>,
    subset: Option<u64>,
}

#[derive(Default)]
pub(super) struct JobResults {
    /// `None` if there are no targets.
    jid: Option<String>,
    /// Each target's `ret` and `retcode`.
    pub(super) returns: Map,
    /// The targets that did not return.
    pub(super) missing: Vec<String>,
}

#[derive(Deserialize)]
struct Event {
    tag: String,
    data: Value,
}

/// Call this on the runtime, and use the result on blocking threads.
pub(crate) fn for_python(master: &Master, principal: Principal) -> Arc<dyn Api> {
    Arc::new(PythonClient { master: master.clone(), principal, runtime: Handle::current() })
}

impl Api for PythonClient {
    fn runner_names(&self) -> Vec<String> {
        RUNNERS.entries().map(|runner| runner.name.to_owned()).collect()
    }

    fn runner(&self, call: &Call, check: &dyn Fn() -> Result<()>) -> Result<Value> {
        self.wait(
            self.master.runner(self.principal.clone(), (call.clone(), None), Some(usize::MAX)),
            check,
        )
    }

    fn request(
        &self,
        name: &str,
        argument: Value,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Value> {
        match name {
            "run_job" | "start_job" => {
                let job: ClientJob = yaml::convert(&argument)?;
                let results = job.submit(&self.master, &self.principal, name == "run_job");
                let JobResults { jid, returns, missing } = self.wait(Box::pin(results), check)?;
                Ok(json!({"jid": jid, "returns": returns, "missing": missing}))
            }
            "fire_event" => {
                let Event { tag, data } = yaml::convert(&argument)?;
                self.master.events.publish(tag, data);
                Ok(true.into())
            }
            _ => bail!("{name} is not available on a master"),
        }
    }
}

impl PythonClient {
    fn wait<T>(
        &self,
        mut work: BoxFuture<'_, Result<T>>,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<T> {
        self.runtime.block_on(async move {
            loop {
                check()?;
                if let Ok(outcome) = timeout(POLL_INTERVAL, &mut work).await {
                    return outcome;
                }
            }
        })
    }
}

/// Cancels a job on the targets that have not started it, as Ctrl-C in `brine` does.
struct InterruptOnDrop<'a>(&'a Master, Option<Ticket>);

impl Drop for InterruptOnDrop<'_> {
    fn drop(&mut self) {
        if let (Some(ticket), Ok(runtime)) = (self.1, Handle::try_current()) {
            let jobs = self.0.jobs.clone();
            runtime.spawn(async move { jobs.interrupt(ticket).await.map(drop) });
        }
    }
}

impl ClientJob {
    /// Starts the job, and if it `waits`, collects every target's outcome.
    pub(super) async fn submit(
        self,
        master: &Master,
        principal: &Principal,
        waits: bool,
    ) -> Result<JobResults> {
        let ticket = waits.then(|| Ticket(brine_wire::random()));
        let request = self.request(principal, ticket)?;
        let (mut results, mut interrupt) = (JobResults::default(), InterruptOnDrop(master, ticket));
        let reply = |sink| handle(master, principal.clone(), request, sink);
        let outcome = ReplySink::collect(reply, |progress| results.add(progress)).await;
        interrupt.1 = None;
        match outcome {
            Err(error) if !error.is::<NoTargets>() => Err(error),
            _ => Ok(results),
        }
    }

    fn request(self, principal: &Principal, ticket: Option<Ticket>) -> Result<Request> {
        let kind = self.tgt_type.unwrap_or_default();
        let spec = target_spec(&self.tgt.0, kind)?;
        let user = principal.user().into_owned();
        let meta =
            JobMeta { tgt: spec.text.clone(), tgt_type: kind.to_string(), user, dedup: None };
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT).0;
        let options =
            JobOptions { timeout, queue: None, batch_wait: Duration::ZERO, failhard: false };
        let batch = self.batch.map(|size| size.parse()).transpose();
        let batch = batch.map_err(|why: &str| anyhow!("batch: {why}"))?;
        let call = call(self.fun, self.arg.map(|it| it.0).unwrap_or_default(), self.kwarg);
        let request =
            JobRequest { call, meta, options, batch, subset: self.subset, idempotency: None };
        Ok(Request::Job { spec, request: request.into(), ticket })
    }
}

impl JobResults {
    fn add(&mut self, progress: Progress) {
        match progress {
            Progress::Started(jid, header) => {
                self.jid = Some(jid.to_string());
                self.missing.extend(header.unknown);
            }
            Progress::Outcomes(outcomes) => {
                for (label, status) in outcomes {
                    match status {
                        TargetStatus::Returned(retcode, json) => {
                            let entry = json!({"ret": parse_return(&json), "retcode": retcode});
                            self.returns.insert(label, entry);
                        }
                        TargetStatus::Missing(_) => self.missing.push(label),
                        TargetStatus::Skipped(_) => {}
                    }
                }
            }
        }
    }
}
