//! The `system.*` functions that stop the host. In a job, the command waits until the job's return is
//! with its master or on disk, so that the caller never loses it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use brine_runtime::function::{Function, Return};
use brine_system::Exec;
use brine_system::command::SystemCommand;
use brine_wire::minion::jobs::Jid;
use nix::unistd::Uid;
use serde::Deserialize;
use tokio::time::sleep;

use super::Jobs;
use crate::exec::{CallContext, HostRegistry};

/// How long the command waits for a master to take the return.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);

const POLL_INTERVAL: Duration = Duration::from_millis(20);

type Context = (CallContext, Option<Jobs>);

pub(super) fn register_functions(registry: &HostRegistry, jobs: Option<&Jobs>) {
    registry.add_with::<Halt, _>(jobs.cloned());
    registry.add_with::<PowerOff, _>(jobs.cloned());
    registry.add_with::<Reboot, _>(jobs.cloned());
    registry.add_with::<Shutdown, _>(jobs.cloned());
}

#[derive(Deserialize)]
struct Reboot {
    at_time: Option<String>,
}

impl Function<Context, Return> for Reboot {
    const NAME: &str = "system.reboot";
    const HELP: &str = "Reboots the host once the job has returned, or after at_time minutes.";

    async fn run(self, context: Context) -> Result<Return> {
        shut_down("-r", self.at_time, context).await
    }
}

#[derive(Deserialize)]
struct Shutdown {
    at_time: Option<String>,
}

impl Function<Context, Return> for Shutdown {
    const NAME: &str = "system.shutdown";
    const HELP: &str = "Shuts the host down once the job has returned, or after at_time minutes.";

    async fn run(self, context: Context) -> Result<Return> {
        shut_down("-h", self.at_time, context).await
    }
}

#[derive(Deserialize)]
struct Halt {}

impl Function<Context, Return> for Halt {
    const NAME: &str = "system.halt";
    const HELP: &str = "Halts the host once the job has returned.";

    async fn run(self, context: Context) -> Result<Return> {
        shut_down("-H", None, context).await
    }
}

#[derive(Deserialize)]
struct PowerOff {}

impl Function<Context, Return> for PowerOff {
    const NAME: &str = "system.poweroff";
    const HELP: &str = "Powers the host off once the job has returned.";

    async fn run(self, context: Context) -> Result<Return> {
        shut_down("-P", None, context).await
    }
}

async fn shut_down(flag: &str, time: Option<String>, (ctx, jobs): Context) -> Result<Return> {
    let time = time.unwrap_or_else(|| "now".into());
    let is_time = |it: char| it.is_ascii_digit() || it == '+' || it == ':';
    ensure!(
        time == "now" || !time.is_empty() && time.chars().all(is_time),
        "at_time must be a number of minutes, or a time such as 23:30"
    );
    let is_now = ["now", "0", "+0"].contains(&time.as_str());
    let command = SystemCommand::new("shutdown").args([flag, time.as_str()]);
    // Any other user may be refused, which the return must say.
    let job = jobs.zip(ctx.jid).filter(|_| is_now && Uid::effective().is_root());
    let Some((jobs, jid)) = job else {
        return ctx.blocking(move |ctx| ctx.output(command)).await.map(Return::ok);
    };
    ensure!(ctx.environment.which(Path::new("shutdown")).is_some(), "shutdown is not installed");
    tokio::spawn(async move {
        wait_for_return(&jobs, jid).await;
        if let Err(error) = ctx.blocking(move |ctx| ctx.output(command)).await {
            tracing::error!("the job {jid} could not stop the host: {error:#}");
        }
    });
    Ok(Return::ok(""))
}

async fn wait_for_return(jobs: &Jobs, jid: Jid) {
    while jobs.unfinished().iter().any(|job| job.jid == jid) {
        sleep(POLL_INTERVAL).await;
    }
    let start = Instant::now();
    loop {
        sleep(POLL_INTERVAL).await;
        if !jobs.has_returns() || start.elapsed() > DELIVERY_TIMEOUT {
            return jobs.save_returns().await;
        }
    }
}
