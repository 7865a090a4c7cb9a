//! `cmd.*`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::Keywords;
use brine_runtime::config::OneOrMany;
use brine_runtime::function::{Function, Return};
use brine_sls::tree::Content;
use brine_system::command::{Chroot, CommandOutput, Invocation, Stderr};
use brine_system::script::Script;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use crate::exec::command::{RunScript, bind_options};
use crate::exec::{BlockingContext, CallContext, functions};

functions! {
    impl Retcode, Run, RunAll, RunBg, RunStderr, RunStdout, RunScript, ScriptRetcode, Shell;

    /// Runs a command in the root directory `root`, with the host's /dev, /sys and `binds` mounted
    /// there. Its other arguments and its return are those of cmd.run_all.
    "cmd.run_chroot"(
        ctx,
        root: String,
        cmd: String,
        kwargs: Keywords,
        #[serde(default)] binds: OneOrMany<String>,
    ) -> Return {
        let invocation = bind_options("cmd.run_chroot", kwargs.0)?.with_line(cmd);
        let invocation = ctx.wait(ctx.call_ctx.prepare_command(invocation))?;
        let invocation = invocation.in_chroot(Chroot { root, binds: binds.0 })?;
        let result = ctx.wait(invocation.run(false, Stderr::Separate))?;
        Ok(Return { value: result.report(), retcode: result.function_retcode })
    }

    /// Runs `code` with the interpreter `lang`, and returns its standard output. Its other
    /// arguments are `args` and those of cmd.run_all.
    "cmd.exec_code"(ctx, lang: String, code: String, cwd: Option<String>, kwargs: Keywords) -> Return {
        let result = run_code(ctx, lang, code, cwd, kwargs)?;
        Ok(Return { value: result.stdout.into(), retcode: result.function_retcode })
    }

    /// Like cmd.exec_code, with the return of cmd.run_all.
    "cmd.exec_code_all"(ctx, lang: String, code: String, cwd: Option<String>, kwargs: Keywords) -> Return {
        let result = run_code(ctx, lang, code, cwd, kwargs)?;
        Ok(Return { value: result.report(), retcode: result.function_retcode })
    }

    /// Returns the path of a program, or None.
    "cmd.which"(ctx, cmd: PathBuf) {
        Ok(first_program(ctx, &[cmd]))
    }

    /// Returns the path of the first of these programs that exists, or None.
    "cmd.which_bin"(ctx, cmds: OneOrMany<PathBuf>) {
        Ok(first_program(ctx, &cmds.0))
    }

    /// Returns whether there is a program of that name.
    "cmd.has_exec"(ctx, cmd: PathBuf) {
        Ok(first_program(ctx, &[cmd]).is_some())
    }

    /// Lists the shells in /etc/shells.
    "cmd.shells"(_) {
        let bytes = brine_runtime::storage::read("/etc/shells".as_ref())?.unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let shells = text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
        Ok(Vec::from_iter(shells.map(str::to_owned)))
    }
}

fn first_program(ctx: &BlockingContext, names: &[PathBuf]) -> Option<String> {
    let path = names.iter().find_map(|name| ctx.call_ctx.environment.which(name))?;
    Some(path.to_string_lossy().into_owned())
}

fn run_code(
    ctx: &BlockingContext,
    lang: String,
    code: String,
    cwd: Option<String>,
    Keywords(mut kwargs): Keywords,
) -> Result<CommandOutput> {
    let given = kwargs.extract_if(.., |(name, _)| name == "args").next();
    // As in Salt, text is one argument.
    let arguments = match given.map(|(_, argument)| argument.value).unwrap_or_default() {
        Value::String(one) => vec![one],
        other => Script::arguments(&other)?,
    };
    let runas =
        kwargs.iter().find(|(name, _)| name == "runas").and_then(|(_, it)| it.value.as_str());
    let script = Script::new(&Content::Bytes(code.into_bytes().into()), "", runas)?;
    let path = script.path().to_str().context("the temporary directory's name is not UTF-8")?;
    kwargs.push(("cwd".into(), Value::from(cwd).into()));
    let invocation = bind_options(ctx.call_ctx.function_name(), kwargs)?
        .with_program(lang, [path.to_owned()].into_iter().chain(arguments).collect());
    ensure!(!invocation.is_template(), "the argument `template` is not supported");
    script.run_with(ctx, ctx.call_ctx.with_defaults(invocation))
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
        let result = ctx.prepare_command(self.0).await?.run(true, Stderr::Merged).await?;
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
struct RunStderr(Invocation);

impl Function<CallContext, Return> for RunStderr {
    const NAME: &str = "cmd.run_stderr";
    const HELP: &str = "Runs a command, and returns its standard error alone.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.run_command(self.0, Stderr::Separate).await?;
        Ok(Return { value: result.stderr.into(), retcode: result.function_retcode })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct RunBg(Invocation);

impl Function<CallContext, Return> for RunBg {
    const NAME: &str = "cmd.run_bg";
    const HELP: &str = "Starts a command in the background, and returns its pid.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.run_command(self.0.in_background(), Stderr::Separate).await?;
        Ok(Return::ok(json!({"pid": result.pid})))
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
    const HELP: &str = "Runs a salt://, http(s):// or local file with `args`, a list or a string that is split into words \
        without a shell. Its other arguments and its return are those of cmd.run_all.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let result = ctx.blocking(move |ctx| self.execute(ctx)).await?;
        Ok(Return { value: result.report(), retcode: result.function_retcode })
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct ScriptRetcode(RunScript);

impl Function<CallContext, Return> for ScriptRetcode {
    const NAME: &str = "cmd.script_retcode";
    const HELP: &str =
        "Like cmd.script, but renders the script with Jinja and returns only its exit status.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Self(mut script) = self;
        script.template.get_or_insert_with(|| "jinja".into());
        let result = ctx.blocking(move |ctx| script.execute(ctx)).await?;
        Ok(Return { value: result.retcode.into(), retcode: result.function_retcode })
    }
}
