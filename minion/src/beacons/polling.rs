//! The beacons that take a look at every interval.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use brine_common::service::blocking;
use brine_wire::Call;
use brine_wire::value::Value;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::definition::Pace;
use super::gauges::{Disks, Load, Memory};
use super::service::Services;
use super::{Finding, Post};
use crate::functions::{self, Host, Origin};
use crate::states;

/// Salt's `loop_interval`.
const INTERVAL: Duration = Duration::from_secs(1);

/// So that a function which hangs is reported, and tried again.
const FUNCTION_LIMIT: Duration = Duration::from_secs(60);

/// A beacon's arguments, and what it remembers of its last look.
#[derive(Clone)]
pub(super) enum Probe {
    Disks(Arc<Disks>),
    Load(Load),
    Memory(Memory),
    Services(Services),
}

pub(super) async fn keep(mut probe: Probe, pace: Pace, post: &Post) {
    let mut ticks = interval(pace.interval.unwrap_or(INTERVAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last_run = None;
    loop {
        ticks.tick().await;
        match look_between_runs(&mut probe, &mut last_run, pace, post).await {
            Ok((findings, trouble)) => post.report(findings, trouble).await,
            Err(error) => post.report(Vec::new(), Some(format!("{error:#}"))).await,
        }
    }
}

/// What was found, and what could not be looked at.
type Look = (Vec<Finding>, Option<String>);

/// A look that overlaps a state run is forgotten. `last_run` is the end of the last one before the
/// last look.
async fn look_between_runs(
    probe: &mut Probe,
    last_run: &mut Option<SystemTime>,
    pace: Pace,
    post: &Post,
) -> Result<Look> {
    if !pace.disable_during_state_run {
        return probe.look(post, false).await;
    }
    let activity = || {
        let config = post.minion.config.clone();
        blocking(move || states::activity(&config))
    };
    let before = activity().await?;
    if before.is_running {
        return Ok(Look::default());
    }
    let mut looking = probe.clone();
    let look = looking.look(post, before.last_ended != *last_run).await?;
    let after = activity().await?;
    if after.is_running || after.last_ended != before.last_ended {
        return Ok(Look::default());
    }
    (*probe, *last_run) = (looking, after.last_ended);
    Ok(look)
}

impl Probe {
    async fn look(&mut self, post: &Post, follows_run: bool) -> Result<Look> {
        let (mut bodies, mut findings, mut trouble) = (Vec::new(), Vec::new(), None);
        match self {
            Self::Disks(disks) => {
                let disks = disks.clone();
                (bodies, trouble) = blocking(move || disks.measure()).await?;
            }
            Self::Load(load) => {
                bodies.extend(load.judge(&ask(post, "status.loadavg", None).await?)?)
            }
            Self::Memory(memory) => {
                bodies.extend(memory.judge(&ask(post, "status.meminfo", None).await?)?);
            }
            Self::Services(Services { services }) => {
                for (name, service) in services {
                    match ask(post, "service.status", Some(name)).await {
                        Ok(running) => findings.extend(service.judge(
                            name,
                            running,
                            Instant::now(),
                            follows_run,
                        )),
                        Err(error) => trouble = Some(format!("{name}: {error:#}")),
                    }
                }
            }
        }
        findings.extend(bodies.into_iter().map(|body| Finding { subject: String::new(), body }));
        Ok((findings, trouble))
    }
}

/// A function that fails answers with a text, which none of these does otherwise.
async fn ask(post: &Post, function: &str, argument: Option<&str>) -> Result<Value> {
    let args = Vec::from_iter(argument.map(|text| Value::from(text).into()));
    let call = Call { function: function.into(), args, kwargs: Vec::new() };
    let running = functions::run(call, Host::service(post.minion.clone(), Origin::Itself));
    let outcome = timeout(FUNCTION_LIMIT, running).await.ok();
    let value = outcome.with_context(|| format!("{function} did not end in a minute"))?.value;
    ensure!(!value.is_string(), "{function} failed: {value}");
    Ok(value)
}
