//! The `doc.wheel` runner.

use anyhow::Result;
use brine_runtime::function::Function;
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};
use crate::automation::wheel;

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<Names>(Need::Granted)];

#[derive(Deserialize)]
struct Names {}

impl Function<RunnerContext, ()> for Names {
    const NAME: &str = "doc.wheel";
    const HELP: &str = "Lists the wheel functions, which the API and reactions can call.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.reply(wheel::function_names()).await
    }
}
