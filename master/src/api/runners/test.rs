//! The `test.*` runners, with which an orchestration pauses or shows its arguments.

use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::function::Function;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};

pub(super) const RUNNERS: &[Runner] =
    &[Runner::of::<Arguments>(Need::Granted), Runner::of::<Sleep>(Need::Granted)];

#[derive(Deserialize)]
struct Arguments {
    args: Rest,
    kwargs: Keywords,
}

impl Function<RunnerContext, ()> for Arguments {
    const NAME: &str = "test.arg";
    const HELP: &str = "Returns its arguments.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let args = Vec::from_iter(self.args.0.into_iter().map(|it| it.value));
        let kwargs = Map::from_iter(self.kwargs.0.into_iter().map(|(name, it)| (name, it.value)));
        run.reply(json!({"args": args, "kwargs": kwargs})).await
    }
}

#[derive(Deserialize)]
struct Sleep {
    s_time: Option<f64>,
}

impl Function<RunnerContext, ()> for Sleep {
    const NAME: &str = "test.sleep";
    const HELP: &str = "Sleeps for s_time seconds, 10 by default.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let length = Duration::try_from_secs_f64(self.s_time.unwrap_or(10.0));
        tokio::time::sleep(length.context("s_time must be a number of seconds")?).await;
        run.reply(true).await
    }
}
