//! `cmd.*`

use std::path::PathBuf;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return};
use brine_runtime::process::which;
use brine_system::command::{Invocation, Stderr};
use brine_wire::value::Value;
use serde::Deserialize;

use crate::exec::command::RunScript;
use crate::exec::{CallContext, functions};

functions! {
    impl Retcode, Run, RunAll, RunStdout, RunScript, Shell, HasExec, Which;
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Run(Invocation);

impl Function<CallContext, Return> for Run {
    const NAME: &str = "cmd.run";
    const HELP: &str = "Runs a command, and returns its stdout and stderr as one string.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.run_command(self.0, Stderr::Merged).await?;
        Ok(Return { value: result.stdout.into(), retcode: result.function_retcode })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Shell(Invocation);

impl Function<CallContext, Return> for Shell {
    const NAME: &str = "cmd.shell";
    const HELP: &str = "Like cmd.run, but uses a shell by default wherever it is called from.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.with_log_policy(self.0).run(true, Stderr::Merged).await?;
        Ok(Return { value: result.stdout.into(), retcode: result.function_retcode })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct RunStdout(Invocation);

impl Function<CallContext, Return> for RunStdout {
    const NAME: &str = "cmd.run_stdout";
    const HELP: &str = "Runs a command, and returns its standard output alone.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.run_command(self.0, Stderr::Separate).await?;
        Ok(Return { value: result.stdout.into(), retcode: result.function_retcode })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct RunAll(Invocation);

impl Function<CallContext, Return> for RunAll {
    const NAME: &str = "cmd.run_all";
    const HELP: &str = "Runs a command, and returns its pid, retcode, stdout and stderr.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.run_command(self.0, Stderr::Separate).await?;
        Ok(Return { value: result.report(), retcode: result.function_retcode })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Retcode(Invocation);

impl Function<CallContext, Return> for Retcode {
    const NAME: &str = "cmd.retcode";
    const HELP: &str = "Runs a command, and returns its exit status.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.run_command(self.0, Stderr::Merged).await?;
        Ok(Return { value: result.retcode.into(), retcode: result.function_retcode })
    }
}

impl Function<CallContext, Return> for RunScript {
    const NAME: &str = "cmd.script";
    const HELP: &str = "Runs a salt:// file with `args`, a list or a string that is split into words \
        without a shell. Its other arguments and its return are those of cmd.run_all.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.blocking(move |ctx| self.execute(ctx)).await?;
        Ok(Return { value: result.report(), retcode: result.function_retcode })
    }
}

#[derive(Deserialize)]
struct Which {
    cmd: PathBuf,
}

impl Function<CallContext, Return> for Which {
    const NAME: &str = "cmd.which";
    const HELP: &str = "Returns the path of a program, or None.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let found = blocking(move || which(&self.cmd)).await;
        Ok(Return::ok(found.map_or(Value::Null, |path| path.to_string_lossy().into())))
    }
}

#[derive(Deserialize)]
struct HasExec {
    cmd: PathBuf,
}

impl Function<CallContext, Return> for HasExec {
    const NAME: &str = "cmd.has_exec";
    const HELP: &str = "Returns whether there is a program of that name.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(blocking(move || which(&self.cmd)).await.is_some()))
    }
}
