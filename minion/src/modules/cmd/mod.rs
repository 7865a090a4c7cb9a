//! `cmd.*`

mod child;
mod condition;
mod invocation;
mod script;
mod words;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_wire::value::Value;
use nix::unistd::{AccessFlags, access};
use serde::Deserialize;

pub(crate) use self::child::leave_commands_running;
pub(crate) use self::invocation::CommandOutput;
pub(crate) use self::invocation::remote::{Exit, ProcessSpec, Program, RemoteCommand};
use self::invocation::{Invocation, Stderr};
pub(crate) use self::script::Script;
pub(crate) use self::words::split as split_words;
use super::{Blocking, CallContext, HostFunction, Origin, Return};
pub(crate) use invocation::system_command::SystemCommand;

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Retcode>(),
    HostFunction::of::<Run>(),
    HostFunction::of::<RunAll>(),
    HostFunction::of::<RunStdout>(),
    HostFunction::of::<Blocking<script::RunScript>>(),
    HostFunction::of::<Shell>(),
    HostFunction::of::<HasExec>(),
    HostFunction::of::<Which>(),
];

#[derive(Deserialize)]
#[serde(transparent)]
struct Run(Invocation);

impl Function<CallContext, Return> for Run {
    const NAME: &str = "cmd.run";
    const HELP: &str = "Runs a command, and returns its stdout and stderr as one string.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = run(self.0, &ctx, Stderr::Merged).await?;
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
        let result = with_log_policy(self.0, &ctx).run(true, Stderr::Merged).await?;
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
        let result = run(self.0, &ctx, Stderr::Separate).await?;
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
        let result = run(self.0, &ctx, Stderr::Separate).await?;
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
        let result = run(self.0, &ctx, Stderr::Merged).await?;
        Ok(Return { value: result.retcode.into(), retcode: result.function_retcode })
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

/// For a function that runs a command line, returns its default stderr handling and how it builds
/// its return value.
fn return_format(function: &str) -> Option<(Stderr, ValueFn)> {
    Some(match function {
        Run::NAME | Shell::NAME => (Stderr::Merged, |result| result.stdout.into()),
        RunStdout::NAME => (Stderr::Separate, |result| result.stdout.into()),
        Retcode::NAME => (Stderr::Merged, |result| result.retcode.into()),
        RunAll::NAME => (Stderr::Separate, |result| result.report()),
        _ => return None,
    })
}

type ValueFn = fn(CommandOutput) -> Value;

/// Runs a program without a shell and returns its stdout. A failure is ignored if there was output,
/// since `df` fails when a single mount does.
pub(super) async fn output_of(cmd: String) -> Result<String> {
    let result = Invocation::new(cmd.clone()).run(false, Stderr::Separate).await?;
    ensure!(
        result.function_retcode == 0 || !result.stdout.is_empty(),
        "`{cmd}` failed: {}",
        result.stderr
    );
    Ok(result.stdout)
}

/// Directories searched in addition to `PATH`, or when it is unset.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Runs a command. A user's command gets a shell by default. An internal call does not, since its
/// command may have been built from data.
async fn run(
    invocation: Invocation,
    ctx: &CallContext,
    stderr_mode: Stderr,
) -> Result<CommandOutput> {
    with_log_policy(invocation, ctx).run(!matches!(ctx.origin, Origin::Internal), stderr_mode).await
}

/// Keeps commands that may come from pillar out of the log.
fn with_log_policy(invocation: Invocation, ctx: &CallContext) -> Invocation {
    match ctx.origin {
        Origin::Call | Origin::Job(_) => invocation,
        Origin::Schedule | Origin::Internal => invocation.quiet_by_default(),
    }
}

pub(crate) fn which(program: &Path) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(env::split_paths(SYSTEM_PATH));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join(program)).find(|path| is_program(path))
}

fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
