//! Runs commands and scripts, with defaults that depend on who requested the call.

use anyhow::{Result, ensure};
use brine_runtime::arguments::{Keywords, Rest, bind};
use brine_runtime::function::Return;
use brine_sls::data;
use brine_system::command::{CommandOutput, Invocation, Stderr, ValueFn, return_format};
use brine_system::script::Script;
use brine_wire::value::{Map, Value};
use brine_wire::{Argument, Call};
use serde::Deserialize;

use super::{BlockingContext, CallContext};
use crate::client::CallOrigin;

const SCRIPT: &str = "cmd.script";

impl CallContext {
    /// Runs a command. A user's command gets a shell by default. An internal call does not, since
    /// its command may have been built from data.
    pub(crate) async fn run_command(
        &self,
        invocation: Invocation,
        stderr_mode: Stderr,
    ) -> Result<CommandOutput> {
        let uses_shell = !matches!(self.origin, CallOrigin::Internal);
        self.with_log_policy(invocation).run(uses_shell, stderr_mode).await
    }

    /// Keeps commands that may come from pillar out of the log.
    pub(crate) fn with_log_policy(&self, invocation: Invocation) -> Invocation {
        match self.origin {
            CallOrigin::Call | CallOrigin::Job(_) => invocation,
            CallOrigin::Schedule | CallOrigin::Internal => invocation.quiet_by_default(),
        }
    }
}

impl BlockingContext {
    /// Runs a command line in a shell. `options` are keyword arguments of `cmd.run_all`. Fails only
    /// if the shell cannot be started.
    pub(crate) fn shell(&self, line: &str, options: &Map) -> Result<CommandOutput> {
        let invocation = self.call_ctx.with_log_policy(Invocation::with_options(line, options)?);
        self.wait(invocation.run(true, Stderr::Separate))
    }

    /// Like [`shell`](Self::shell), for a script and its arguments.
    pub(crate) fn script(
        &self,
        script: Script,
        arguments: Vec<String>,
        options: &Map,
    ) -> Result<CommandOutput> {
        let invocation = self.call_ctx.with_log_policy(Invocation::with_options("", options)?);
        script.run(self, arguments, invocation)
    }

    /// Like [`call`](Self::call), but fails if the command of a `cmd.*` function does not finish.
    pub(crate) fn call_as_condition(&self, call: &Call) -> Result<Return> {
        let (result, value): (_, ValueFn) = match (&*call.function, return_format(&call.function)) {
            (SCRIPT, _) => (bind::<RunScript>(call)?.execute(self)?, |result| result.report()),
            ("cmd.shell", Some((_, value))) => {
                let invocation = self.call_ctx.with_log_policy(bind(call)?);
                (self.wait(invocation.run(true, Stderr::Merged))?, value)
            }
            (_, Some((stderr_mode, value))) => {
                (self.wait(self.call_ctx.run_command(bind(call)?, stderr_mode))?, value)
            }
            (_, None) => return self.call(call),
        };
        result.ensure_finished()?;
        Ok(Return { retcode: result.function_retcode, value: value(result) })
    }
}

/// The arguments of `cmd.script`.
#[derive(Deserialize)]
pub(crate) struct RunScript {
    source: String,
    args: Rest,
    saltenv: Option<String>,
    runas: Option<String>,
    kwargs: Keywords,
}

impl RunScript {
    pub(crate) fn execute(self, ctx: &BlockingContext) -> Result<CommandOutput> {
        let Self { source, args: Rest(mut args), saltenv, runas, kwargs: Keywords(mut kwargs) } =
            self;
        args.extend(kwargs.extract_if(.., |(name, _)| name == "args").map(|(_, given)| given));
        ensure!(args.len() <= 1, "give the script's arguments as one quoted string, or as a list");
        let arguments = Script::arguments(&match args.pop() {
            None => Value::Null,
            Some(Argument { value: value @ (Value::Array(_) | Value::Null), .. }) => value,
            Some(text) => data::text(&text).into(),
        })?;
        kwargs.push(("runas".into(), Value::from(runas.clone()).into()));
        let args = vec![Value::from("").into()];
        let invocation = bind(&Call { function: SCRIPT.into(), args, kwargs })?;
        let url = ctx.url(&source, saltenv)?;
        let content = ctx.with_files(|files| files.content(&url))?;
        let script = Script::new(&content, &source, runas.as_deref())?;
        script.run(ctx, arguments, ctx.call_ctx.with_log_policy(invocation))
    }
}
