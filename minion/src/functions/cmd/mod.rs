//! `cmd.*`

mod child;
mod condition;
mod invocation;
mod script;
mod words;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_wire::value::Value;
use nix::unistd::{AccessFlags, access};
use serde::Deserialize;

pub(crate) use self::child::spare_commands;
pub(crate) use self::invocation::remote::{Exit, Launch, Program, Remote};
use self::invocation::{Errors, Invocation};
pub(crate) use self::invocation::{Ran, tool::Tool};
pub(crate) use self::script::Script;
pub(crate) use self::words::split as split_words;
use super::{Blocking, Host, HostFunction, Origin, Return};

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

impl Function<Host, Return> for Run {
    const NAME: &str = "cmd.run";
    const HELP: &str = "Runs a command, and answers with its output and its errors as one text.";

    async fn run(self, host: Host) -> Result<Return> {
        let ran = run(self.0, &host, Errors::WithOutput).await?;
        Ok(Return { value: ran.stdout.into(), retcode: ran.verdict })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Shell(Invocation);

impl Function<Host, Return> for Shell {
    const NAME: &str = "cmd.shell";
    const HELP: &str = "Is cmd.run, with a shell by default wherever it is called from.";

    async fn run(self, host: Host) -> Result<Return> {
        let ran = logged(self.0, &host).run(true, Errors::WithOutput).await?;
        Ok(Return { value: ran.stdout.into(), retcode: ran.verdict })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct RunStdout(Invocation);

impl Function<Host, Return> for RunStdout {
    const NAME: &str = "cmd.run_stdout";
    const HELP: &str = "Runs a command, and answers with its standard output alone.";

    async fn run(self, host: Host) -> Result<Return> {
        let ran = run(self.0, &host, Errors::Apart).await?;
        Ok(Return { value: ran.stdout.into(), retcode: ran.verdict })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct RunAll(Invocation);

impl Function<Host, Return> for RunAll {
    const NAME: &str = "cmd.run_all";
    const HELP: &str = "Runs a command, and answers with its pid, retcode, stdout and stderr.";

    async fn run(self, host: Host) -> Result<Return> {
        let ran = run(self.0, &host, Errors::Apart).await?;
        Ok(Return { value: ran.report(), retcode: ran.verdict })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Retcode(Invocation);

impl Function<Host, Return> for Retcode {
    const NAME: &str = "cmd.retcode";
    const HELP: &str = "Runs a command, and answers with its exit status.";

    async fn run(self, host: Host) -> Result<Return> {
        let ran = run(self.0, &host, Errors::WithOutput).await?;
        Ok(Return { value: ran.retcode.into(), retcode: ran.verdict })
    }
}

#[derive(Deserialize)]
struct Which {
    cmd: PathBuf,
}

impl Function<Host, Return> for Which {
    const NAME: &str = "cmd.which";
    const HELP: &str = "Answers with the path of a program, or None.";

    async fn run(self, _: Host) -> Result<Return> {
        let found = blocking(move || which(&self.cmd)).await;
        Ok(Return::ok(found.map_or(Value::Null, |path| path.to_string_lossy().into())))
    }
}

#[derive(Deserialize)]
struct HasExec {
    cmd: PathBuf,
}

impl Function<Host, Return> for HasExec {
    const NAME: &str = "cmd.has_exec";
    const HELP: &str = "Tells whether there is a program of that name.";

    async fn run(self, _: Host) -> Result<Return> {
        Ok(Return::ok(blocking(move || which(&self.cmd)).await.is_some()))
    }
}

/// For a function that runs a command line: where its errors go by default, and what it answers with.
fn answer_of(function: &str) -> Option<(Errors, Answer)> {
    Some(match function {
        Run::NAME | Shell::NAME => (Errors::WithOutput, |ran| ran.stdout.into()),
        RunStdout::NAME => (Errors::Apart, |ran| ran.stdout.into()),
        Retcode::NAME => (Errors::WithOutput, |ran| ran.retcode.into()),
        RunAll::NAME => (Errors::Apart, |ran| ran.report()),
        _ => return None,
    })
}

type Answer = fn(Ran) -> Value;

/// What one of the system's programs prints, with no shell. A failure that still printed something
/// counts as an answer, since `df` fails if a single mount does.
pub(super) async fn output_of(cmd: String) -> Result<String> {
    let ran = Invocation::of(cmd.clone()).run(false, Errors::Apart).await?;
    ensure!(ran.verdict == 0 || !ran.stdout.is_empty(), "`{cmd}` failed: {}", ran.stderr);
    Ok(ran.stdout)
}

/// Where programs are when `PATH` does not say.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command that a person typed gets a shell. One that the minion runs by itself may have been
/// put together from data, and does not.
async fn run(invocation: Invocation, host: &Host, errors: Errors) -> Result<Ran> {
    logged(invocation, host).run(!matches!(host.origin, Origin::Itself), errors).await
}

/// A command that may come from pillar stays out of the log.
fn logged(invocation: Invocation, host: &Host) -> Invocation {
    match host.origin {
        Origin::Call | Origin::Job(_) => invocation,
        Origin::Schedule | Origin::Itself => invocation.discreet(),
    }
}

pub(crate) fn which(program: &Path) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(env::split_paths(SYSTEM_PATH));
    folders
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(program))
        .find(|path| is_program(path))
}

fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
