//! `plan.ready`: waits for the other units of an application.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use brine_wire::value::Value;
use serde::Deserialize;

use crate::functions::Work;
use crate::states::{Context, Outcome, State, StateFunction};

pub(super) const STATES: &[StateFunction] = &[StateFunction::of::<Ready>()];

const SECONDS: u32 = 300;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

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

impl State for Ready {
    const NAME: &str = "plan.ready";
    const HELP: &str = "Waits until the plan `name` has its quorum, or with `until: complete` all \
        its units. It fails after `timeout` seconds, 300 by default.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        ensure!(
            !context.work.host.is_local(),
            "only a master knows the plans, and --local uses none"
        );
        let (began, seconds) = (Instant::now(), self.timeout.unwrap_or(SECONDS));
        loop {
            // A master that does not answer now may do so before the time is up.
            let obstacle = match self.standing(context.work) {
                Ok((true, standing)) => return Ok(Outcome::unchanged(standing)),
                Ok((false, standing)) => standing,
                Err(error) => format!("{error:#}"),
            };
            let left = Duration::from_secs(seconds.into()).saturating_sub(began.elapsed());
            if context.test {
                return Ok(Outcome::would(
                    format!("Would wait up to {seconds} s: {obstacle}"),
                    Value::Null,
                ));
            }
            ensure!(!left.is_zero(), "The plan is not ready after {seconds} s: {obstacle}");
            context
                .work
                .sleep((began.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).min(left))?;
        }
    }
}

impl Ready {
    /// Whether the plan is ready, and how it stands.
    fn standing(&self, work: &Work) -> Result<(bool, String)> {
        let ask =
            |function| anyhow::Ok(work.call_with(function, [self.name.as_str().into()], [])?.value);
        let (joined, planned) = (ask("plan.joined_units")?, ask("plan.planned_units")?);
        let is_ready = match self.until {
            Until::Quorum => ask("plan.has_quorum")? == true,
            Until::Complete => joined.as_u64() >= planned.as_u64(),
        };
        Ok((is_ready, format!("{joined} of {planned} units have joined {}", self.name)))
    }
}
