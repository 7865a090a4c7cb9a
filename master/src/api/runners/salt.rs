//! The `salt.*` runners, with which other runners call execution functions.

use anyhow::{Result, ensure};
use brine_python::{Kind, Request};
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::function::Function;
use brine_wire::Call;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::{Need, Runner, RunnerContext, custom};
use crate::api::python_client::ClientJob;

pub(super) const RUNNERS: &[Runner] =
    &[Runner::of::<Cmd>(Need::Named), Runner::of::<ClientJob>(Need::Granted)];

#[derive(Deserialize)]
struct Cmd {
    fun: String,
    args: Rest,
    kwargs: Keywords,
}

impl Function<RunnerContext, ()> for Cmd {
    const NAME: &str = "salt.cmd";
    const HELP: &str = "Calls an execution function on the master: one that a pillar's templates \
        have with pillar_python. It needs runner_python.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        ensure!(run.master.python.has_runners, "salt.cmd needs `runner_python: true`");
        let call = Call { function: self.fun, args: self.args.0, kwargs: self.kwargs.0 };
        let code = custom::code(&run).await?;
        let returned = custom::in_python(&run, code, move |python, context| {
            Ok(python.invoke(context, &Request::new(Kind::Modules, &call))??)
        });
        custom::reply(&run, returned.await?).await
    }
}

impl Function<RunnerContext, ()> for ClientJob {
    const NAME: &str = "salt.execute";
    const HELP: &str = "Runs a job, and gives each target's return, or False if it has none.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let results = self.submit(&run.master, &run.principal, true).await?;
        let returns = results.returns.into_iter().map(|(id, entry)| (id, entry["ret"].clone()));
        let mut all: Map = returns.collect();
        all.extend(results.missing.into_iter().map(|id| (id, Value::from(false))));
        run.reply(Value::from(all)).await
    }
}
