//! Runs commands and scripts, with defaults that depend on who requested the call.

use anyhow::{Context, Result, ensure};
use brine_python::Kind;
use brine_runtime::arguments::{Keywords, Rest, bind, names};
use brine_runtime::function::Return;
use brine_runtime::url;
use brine_sls::data;
use brine_sls::tree::Content;
use brine_system::command::{CommandOutput, Invocation, Stderr, ValueFn, return_format};
use brine_system::filesystem::read_all;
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
        self.prepare_command(invocation).await?.run(uses_shell, stderr_mode).await
    }

    /// Renders a command that is a template, and applies [`with_defaults`](Self::with_defaults).
    pub(crate) async fn prepare_command(&self, invocation: Invocation) -> Result<Invocation> {
        let invocation = self.with_defaults(invocation);
        if !invocation.is_template() {
            return Ok(invocation);
        }
        let render = move |ctx: &BlockingContext| {
            invocation.rendered(&|text, saltenv| {
                ctx.render("the command", text, saltenv.map(str::to_owned), &Map::new())
            })
        };
        self.clone().blocking(render).await
    }

    /// Gives a command the call's environment, and keeps one that may come from pillar out of the
    /// log.
    pub(crate) fn with_defaults(&self, invocation: Invocation) -> Invocation {
        let invocation = invocation.inheriting(&self.environment);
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
        self.call_ctx.settings.disabled.check("cmd.run_all")?;
        let invocation = self.call_ctx.with_defaults(Invocation::with_options(line, options)?);
        self.wait(invocation.run(true, Stderr::Separate))
    }

    /// Like [`call`](Self::call), but fails if the command of a `cmd.*` function does not finish.
    pub(crate) fn call_as_condition(&self, call: &Call) -> Result<Return> {
        self.call_ctx.settings.disabled.check(&call.function)?;
        if self.resolve(Kind::Modules, &call.function)?.is_some() {
            return self.call(call);
        }
        let (result, value): (_, ValueFn) = match (&*call.function, return_format(&call.function)) {
            (SCRIPT, _) => (bind::<RunScript>(call)?.execute(self)?, |result| result.report()),
            ("cmd.shell", Some((_, value))) => {
                let invocation = self.wait(self.call_ctx.prepare_command(bind(call)?))?;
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

    pub(crate) fn open_script(&self, source: &str, saltenv: Option<String>) -> Result<Content> {
        let content = self.open_url(source, saltenv)?;
        content.with_context(|| format!("there is no file {}", url::redact(source)))
    }
}

/// Returns the text of a script that is a template.
pub(crate) fn script_text(content: &Content) -> Result<String> {
    String::from_utf8(read_all(content)?).ok().context("the script's template is not UTF-8")
}

/// Binds the keywords that a function has in common with `cmd.run_all`. The command is left empty.
pub(crate) fn bind_options(function: &str, kwargs: Vec<(String, Argument)>) -> Result<Invocation> {
    Ok(bind(&Call { function: function.into(), args: vec![Value::from("").into()], kwargs })?)
}

/// The arguments of `cmd.script`.
#[derive(Deserialize)]
pub(crate) struct RunScript {
    source: String,
    args: Rest,
    saltenv: Option<String>,
    runas: Option<String>,
    pub(crate) template: Option<String>,
    context: Option<Map>,
    kwargs: Keywords,
}

impl RunScript {
    pub(crate) fn execute(self, ctx: &BlockingContext) -> Result<CommandOutput> {
        let Self { source, saltenv, runas, template, context, .. } = self;
        let (Rest(mut args), Keywords(mut kwargs)) = (self.args, self.kwargs);
        args.extend(kwargs.extract_if(.., |(name, _)| name == "args").map(|(_, given)| given));
        ensure!(args.len() <= 1, "give the script's arguments as one quoted string, or as a list");
        ensure!(template.as_ref().is_none_or(|it| it == "jinja"), "`template` can only be jinja");
        let arguments = Script::arguments(&match args.pop() {
            None => Value::Null,
            Some(Argument { value: value @ (Value::Array(_) | Value::Null), .. }) => value,
            Some(text) => data::text(&text).into(),
        })?;
        let options = names::<Invocation>();
        let variables = kwargs
            .extract_if(.., |(name, _)| template.is_some() && !options.contains(&name.as_str()));
        let mut variables = Map::from_iter(variables.map(|(name, given)| (name, given.value)));
        variables.extend(context.unwrap_or_default());
        kwargs.push(("runas".into(), Value::from(runas.clone()).into()));
        let invocation = bind_options(SCRIPT, kwargs)?;
        let mut content = ctx.open_script(&source, saltenv.clone())?;
        if template.is_some() {
            let text = ctx.render("the script", &script_text(&content)?, saltenv, &variables)?;
            content = Content::Bytes(text.into_bytes().into());
        }
        let script = Script::new(&content, &source, runas.as_deref())?;
        script.run(ctx, arguments, ctx.call_ctx.with_defaults(invocation))
    }
}
