//! The `state.orchestrate_show_sls` runner.

use anyhow::{Result, bail};
use brine_orchestration::{CompileError, Request};
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_runtime::secrets;
use brine_wire::Call;
use brine_wire::value::Value;
use serde::Deserialize;

use super::{Need, Runner, RunnerContext};
use crate::api::orchestration;

pub(super) const RUNNERS: &[Runner] =
    &[Runner::of::<Show<0>>(Need::Granted), Runner::of::<Show<1>>(Need::Granted)];

const NAMES: [&str; 2] = ["state.orchestrate_show_sls", "state.orch_show_sls"];

#[derive(Deserialize)]
struct Show<const ROW: usize> {
    args: Rest,
    kwargs: Keywords,
}

impl<const ROW: usize> Function<RunnerContext, ()> for Show<ROW> {
    const NAME: &'static str = NAMES[ROW];
    const HELP: &'static str = "Renders an orchestration's SLS files and shows their steps, without \
        running any. It takes mods, saltenv, test, pillar, pillarenv and pillar_enc.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let call = Call { function: NAMES[ROW].into(), args: self.args.0, kwargs: self.kwargs.0 };
        let request = Request::parse(&call).map_err(|why| UsageError(format!("{why:#}")))?;
        let (principal, commits) = (run.principal.clone(), run.master.git.commits().await?);
        let host = orchestration::host(&run.master, principal, run.jid, Timestamp::now(), commits);
        let id = host.id().to_owned();
        let (mut shown, compiles) =
            match blocking(move || brine_orchestration::show(&request, host)).await {
                Ok(high) => (high, true),
                Err(error) => (Value::from(error.downcast::<CompileError>()?.0), false),
            };
        secrets::mask(&mut shown);
        run.reply(Value::from_iter([(id, shown)])).await?;
        if !compiles {
            bail!("the orchestration does not compile");
        }
        Ok(())
    }
}
