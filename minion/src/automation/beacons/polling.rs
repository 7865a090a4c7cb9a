//! Runs the beacons that poll at an interval.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use brine_runtime::daemon::blocking;
use brine_wire::Call;
use brine_wire::value::Value;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::definition::RunOptions;
use super::gauges::{Disks, Load, Memory};
use super::python::PythonBeacon;
use super::service::Services;
use super::{BeaconContext, BeaconEvent};
use crate::{exec, states};

/// Salt's `loop_interval`.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);

/// A function that hangs is reported after this long, and called again.
pub(super) const FUNCTION_TIMEOUT: Duration = Duration::from_secs(60);

/// A polled beacon's arguments and its state from the previous poll.
#[derive(Clone)]
pub(super) enum Probe {
    Disks(Arc<Disks>),
    Load(Load),
    Memory(Memory),
    Python(PythonBeacon),
    Services(Services),
}

pub(super) async fn run(mut probe: Probe, options: RunOptions, context: &BeaconContext) {
    let mut ticks = interval(options.interval.unwrap_or(DEFAULT_INTERVAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last_run = None;
    loop {
        ticks.tick().await;
        match poll_between_runs(&mut probe, &mut last_run, options, context).await {
            Ok((events, warning)) => context.report(events, warning).await,
            Err(error) => context.report(Vec::new(), Some(format!("{error:#}"))).await,
        }
    }
}

/// The events of one poll, and a warning about anything that could not be checked.
type PollResult = (Vec<BeaconEvent>, Option<String>);

/// Polls once. With `disable_during_state_run`, a poll that overlaps a state run is discarded.
/// `last_run` is the end of the latest run before the previous poll.
async fn poll_between_runs(
    probe: &mut Probe,
    last_run: &mut Option<SystemTime>,
    options: RunOptions,
    context: &BeaconContext,
) -> Result<PollResult> {
    if !options.disable_during_state_run {
        return probe.poll(context, false).await;
    }
    let activity = || {
        let settings = context.ctx.settings.clone();
        blocking(move || states::activity(&settings.paths))
    };
    let before = activity().await?;
    if before.is_running {
        return Ok(PollResult::default());
    }
    let mut trial = probe.clone();
    let result = trial.poll(context, before.last_ended != *last_run).await?;
    let after = activity().await?;
    if after.is_running || after.last_ended != before.last_ended {
        return Ok(PollResult::default());
    }
    (*probe, *last_run) = (trial, after.last_ended);
    Ok(result)
}

impl Probe {
    async fn poll(&mut self, context: &BeaconContext, after_state_run: bool) -> Result<PollResult> {
        let (mut bodies, mut events, mut warning) = (Vec::new(), Vec::new(), None);
        match self {
            Self::Disks(disks) => {
                let disks = disks.clone();
                (bodies, warning) = blocking(move || disks.measure()).await?;
            }
            Self::Load(load) => bodies
                .extend(load.evaluate(&call_function(context, "status.loadavg", None).await?)?),
            Self::Memory(memory) => {
                bodies.extend(
                    memory.evaluate(&call_function(context, "status.meminfo", None).await?)?,
                );
            }
            Self::Python(beacon) => events = beacon.poll(&context.ctx).await?,
            Self::Services(Services { services }) => {
                for (name, service) in services {
                    match call_function(context, "service.status", Some(name)).await {
                        Ok(running) => events.extend(service.evaluate(
                            name,
                            running,
                            Instant::now(),
                            after_state_run,
                        )),
                        Err(error) => warning = Some(format!("{name}: {error:#}")),
                    }
                }
            }
        }
        events
            .extend(bodies.into_iter().map(|body| BeaconEvent { tag_suffix: String::new(), body }));
        Ok((events, warning))
    }
}

/// Calls an execution function. A string result means failure, since none of the polled functions
/// otherwise returns one.
async fn call_function(
    context: &BeaconContext,
    function: &str,
    argument: Option<&str>,
) -> Result<Value> {
    let args = Vec::from_iter(argument.map(|text| Value::from(text).into()));
    let call = Call { function: function.into(), args, kwargs: Vec::new() };
    let running = exec::run(call, context.ctx.clone());
    let outcome = timeout(FUNCTION_TIMEOUT, running).await.ok();
    let value =
        outcome.with_context(|| format!("{function} did not finish within a minute"))?.value;
    ensure!(!value.is_string(), "{function} failed: {value}");
    Ok(value)
}
