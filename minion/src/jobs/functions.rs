//! The `saltutil.*` functions that show and stop jobs.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use brine_runtime::function::{Function, Return};
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::Jobs;
use crate::exec::{CallContext, HostRegistry};
use crate::jobs::Job;

/// Registers these functions. `jobs` is `None` in a one-shot call.
pub(crate) fn register_functions(registry: &HostRegistry, jobs: Option<&Jobs>) {
    registry.add_with::<FindJob, _>(jobs.cloned());
    registry.add_with::<KillJob, _>(jobs.cloned());
    registry.add_with::<Running, _>(jobs.cloned());
    super::power::register_functions(registry, jobs);
}

#[derive(Deserialize)]
struct Running {}

impl Function<(CallContext, Option<Jobs>), Return> for Running {
    const NAME: &str = "saltutil.running";
    const HELP: &str = "Lists the jobs that are running on the minion.";

    async fn run(self, (ctx, jobs): (CallContext, Option<Jobs>)) -> Result<Return> {
        let others = |jobs: &[Arc<Job>]| {
            jobs.iter().filter(|job| job.call.function != Self::NAME).map(describe).collect()
        };
        with_jobs(&ctx, jobs, others).await
    }
}

#[derive(Deserialize)]
struct FindJob {
    jid: String,
}

impl Function<(CallContext, Option<Jobs>), Return> for FindJob {
    const NAME: &str = "saltutil.find_job";
    const HELP: &str = "Describes a job if it is running on the minion, and is empty otherwise.";

    async fn run(self, (ctx, jobs): (CallContext, Option<Jobs>)) -> Result<Return> {
        let jid = parse(&self.jid)?;
        with_jobs(&ctx, jobs, |jobs| {
            jobs.iter().find(|job| job.jid == jid).map_or(json!({}), describe)
        })
        .await
    }
}

#[derive(Deserialize)]
struct KillJob {
    jid: String,
}

impl Function<(CallContext, Option<Jobs>), Return> for KillJob {
    const NAME: &str = "saltutil.kill_job";
    const HELP: &str = "Stops a job on the minion, with every process that it has started. The job returns a failure.";

    async fn run(self, (ctx, jobs): (CallContext, Option<Jobs>)) -> Result<Return> {
        let jid = parse(&self.jid)?;
        let kill = |jobs: &[Arc<Job>]| match jobs
            .iter()
            .filter(|job| job.jid == jid)
            .map(|job| job.kill())
            .count()
        {
            0 => "".into(),
            _ => format!("Signal 9 sent to job {jid}").into(),
        };
        with_jobs(&ctx, jobs, kill).await
    }
}

/// Passes the running jobs to `respond`. Jobs run in the daemon, so there are none without it.
async fn with_jobs(
    ctx: &CallContext,
    jobs: Option<Jobs>,
    respond: impl FnOnce(&[Arc<Job>]) -> Value,
) -> Result<Return> {
    match jobs {
        Some(jobs) => Ok(Return::ok(respond(&jobs.running()))),
        None => Ok(ctx.forward_to_daemon().await?.unwrap_or_else(|| Return::ok(respond(&[])))),
    }
}

fn describe(job: &Arc<Job>) -> Value {
    let mut described = json!({
        "jid": job.jid.to_string(), "fun": job.call.function, "arg": job.call.as_list(), "tgt": job.meta.tgt,
        "tgt_type": job.meta.tgt_type, "user": job.meta.user, "ret": "",
    });
    if let Some(name) = &job.schedule {
        described["schedule"] = name.as_str().into();
    }
    described
}

fn parse(jid: &str) -> Result<Jid> {
    jid.parse().map_err(|why: String| anyhow!(why))
}
