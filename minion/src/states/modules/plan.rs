//! `plan.ready`: waits for the other units of an application.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use brine_states::{Outcome, State};
use brine_system::Exec;
use brine_wire::value::Value;
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Ready);

const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct Ready {
    name: String,
    #[serde(default)]
    until: Until,
    timeout: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Until {
    #[default]
    Quorum,
    Complete,
}

impl State<BlockingContext> for Ready {
    const NAME: &str = "plan.ready";
    const HELP: &str = "Waits until the plan `name` has its quorum, or with `until: complete` all \
        its units. It fails after `timeout` seconds, 300 by default.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        ensure!(
            !context.host.call_ctx.is_local(),
            "only a master knows the plans, and --local uses none"
        );
        let (started, seconds) = (Instant::now(), self.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS));
        loop {
            // Keep polling after an error: a master may answer before the timeout.
            let reason = match self.status(context.host) {
                Ok((true, status)) => return Ok(Outcome::unchanged(status)),
                Ok((false, status)) => status,
                Err(error) => format!("{error:#}"),
            };
            let remaining = Duration::from_secs(seconds.into()).saturating_sub(started.elapsed());
            if context.test {
                return Ok(Outcome::would_change(
                    format!("Would wait up to {seconds} s: {reason}"),
                    Value::Null,
                ));
            }
            ensure!(!remaining.is_zero(), "The plan is not ready after {seconds} s: {reason}");
            context.host.sleep(
                (started.elapsed() / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL).min(remaining),
            )?;
        }
    }
}

impl Ready {
    /// Returns whether the plan is ready, and a description of its progress.
    fn status(&self, ctx: &BlockingContext) -> Result<(bool, String)> {
        let call =
            |function| anyhow::Ok(ctx.call_with(function, [self.name.as_str().into()], [])?.value);
        let (joined, planned) = (call("plan.joined_units")?, call("plan.planned_units")?);
        let is_ready = match self.until {
            Until::Quorum => call("plan.has_quorum")? == true,
            Until::Complete => joined.as_u64() >= planned.as_u64(),
        };
        Ok((is_ready, format!("{joined} of {planned} units have joined {}", self.name)))
    }
}
