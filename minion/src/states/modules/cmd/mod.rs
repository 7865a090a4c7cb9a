//! The `cmd` states, which run a command or a script. Each execution counts as a change.

mod stateful;

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::{python, url};
use brine_sls::tree::Content;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::command::{Chroot, CommandOutput, Invocation, Stderr, split_words};
use brine_system::script::Script;
use brine_wire::value::{Map, Value, json};
use serde::{Deserialize, Serialize};

use crate::exec::BlockingContext;
use crate::exec::command::script_text;
use crate::states::table::{Context, states, waiting};
use stateful::{Stateful, parse_stateful_output};

states!(Run, RunScript, Wait, WaitScript, Watch);

/// Declares a state's arguments. Those not listed in the invocation are passed to `cmd.run_all`
/// unchanged.
macro_rules! command {
    ($type:ident, $function:literal, { $($field:ident: $kind:ty),* } $(, $option:ident)?) => {
        #[derive(Default, Deserialize, Serialize)]
        #[serde(default)]
        struct $type {
            $(#[serde(skip_serializing)] $field: $kind,)*
            #[serde(skip_serializing)]
            stateful: Value,
            #[serde(skip_serializing)]
            ignore_timeout: bool,
            $($option: Value,)?
            runas: Option<String>,
            bg: Value,
            clean_env: Value,
            cwd: Value,
            env: Value,
            group: Value,
            hide_output: Value,
            output_encoding: Value,
            output_loglevel: Value,
            prepend_path: Value,
            redirect_stderr: Value,
            reset_system_locale: Value,
            rstrip: Value,
            shell: Value,
            stdin: Value,
            stdin_raw_newlines: Value,
            success_retcodes: Value,
            success_stderr: Value,
            success_stdout: Value,
            timeout: Value,
            umask: Value,
            use_vt: Value,
        }

        impl $type {
            fn execution(&self) -> Result<Execution> {
                let Value::Object(mut options) = brine_wire::value::to_value(self)? else { bail!("no options") };
                options.retain(|_, value| !value.is_null());
                Invocation::check_options(&options)?;
                Ok(Execution { function: $function, options, stateful: Stateful::read(&self.stateful)?, ignore_timeout: self.ignore_timeout })
            }
        }
    };
}

command!(Run, "cmd.run_all", { name: String, root: Option<String>, binds: OneOrMany<String> }, template);
command!(RunScript, "cmd.script", {
    name: String, source: Option<String>, args: Value, template: Option<String>,
    context: Map, defaults: Map
});

/// Salt acts on these or, for the first two, fails. It ignores other arguments, such as `user`.
const UNSUPPORTED: &[&str] =
    &["cmd", "python_shell", "log_callback", "pillar", "pillarenv", "retcode"];

impl State<BlockingContext> for Run {
    const NAME: &str = "cmd.run";
    const HELP: &str = "Runs `name` in a shell.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(UNSUPPORTED);
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let execution = self.execution()?;
        let Some(command) = execution.command(&self.name, context) else {
            return Ok(execution.test_outcome(&self.name, json!({"cmd": self.name})));
        };
        execution.run(command, context, |invocation| {
            let mut invocation = invocation
                .rendered(&|text, _| context.render_text("the command", text, &Map::new()))?;
            if let Some(chroot) = self.chroot() {
                invocation = invocation.in_chroot(chroot)?;
            }
            context.host.wait(invocation.run(true, Stderr::Separate))
        })
    }

    fn check(&self) -> Result<()> {
        self.chroot().as_ref().map_or(Ok(()), Chroot::check)?;
        self.execution().map(drop)
    }
}

impl Run {
    fn chroot(&self) -> Option<Chroot> {
        let root = self.root.clone().filter(|root| !root.is_empty())?;
        Some(Chroot { root, binds: self.binds.0.clone() })
    }
}

impl State<BlockingContext> for RunScript {
    const NAME: &str = "cmd.script";
    const HELP: &str = "Runs the file `source`, or the one that `name` begins with, with `args`. \
        Other arguments are variables of its template.";
    const EXTRA: ExtraArguments = ExtraArguments::PassedExcept(UNSUPPORTED);
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let execution = self.execution()?;
        let mut outcome = match execution.command(&self.name, context) {
            None => execution.test_outcome(&self.name, Value::Null),
            Some(name) => {
                let (source, arguments) = self.source_and_arguments(name, context.test)?;
                let content = self.content(source, context)?;
                let script = Script::new(&content, source, self.runas.as_deref())?;
                execution.run(name, context, |it| script.run(context.host, arguments, it))?
            }
        };
        if self.template.is_none() {
            outcome.warnings.extend(context.extra.iter().map(|(name, _)| {
                format!("The argument `{name}` has no effect without `template`, and was ignored.")
            }));
        }
        Ok(outcome)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.template.as_ref().is_none_or(|it| it == "jinja" || it == "py"),
            "`template` can only be jinja or py"
        );
        let (source, _) = self.source_and_arguments(&self.name, false)?;
        ensure!(
            is_script_source(source),
            "a script must be a salt://, http:// or https:// URL, or an absolute path"
        );
        self.execution().map(drop)
    }
}

fn is_script_source(text: &str) -> bool {
    ["salt://", "/", "file:///", "http://", "https://"].iter().any(|start| text.starts_with(start))
}

impl RunScript {
    /// `source` and `args` take precedence over the words of `name`. The words of a `test_name`
    /// take precedence over both, or test mode would run the real command.
    fn source_and_arguments<'a>(
        &'a self,
        name: &'a str,
        is_test_name: bool,
    ) -> Result<(&'a str, Vec<String>)> {
        let (first_word, rest) = name.split_once(' ').unwrap_or((name, ""));
        let source =
            self.source.as_deref().filter(|_| !(is_test_name && is_script_source(first_word)));
        let mut arguments = Script::arguments(&self.args)?;
        if arguments.is_empty() || is_test_name && !rest.is_empty() {
            arguments = split_words(rest).context("the script's arguments in `name`")?;
        }
        Ok((source.unwrap_or(first_word), arguments))
    }

    fn content(&self, source: &str, context: &Context<'_>) -> Result<Content> {
        let mut variables = Map::from_iter(context.extra.iter().cloned());
        variables.extend(self.defaults.clone().into_iter().chain(self.context.clone()));
        let text = |text: String| Content::Bytes(text.into_bytes().into());
        let content = match (source.starts_with("salt://"), self.template.is_some()) {
            (true, true) => context.render(source, &variables)?.map(text),
            (true, false) => context.file(source)?,
            (false, true) => {
                let template = script_text(&context.host.open_script(source, None)?)?;
                Some(text(context.render_text(&url::redact(source), &template, &variables)?))
            }
            (false, false) => Some(context.host.open_script(source, None)?),
        };
        content.with_context(|| format!("there is no file {source}"))
    }
}

waiting!(Wait(Run), "cmd.wait", "Like cmd.run, but runs only when a watched state has changed.");
waiting!(Watch(Run), "cmd.watch", "An alias of cmd.wait.");
waiting!(
    WaitScript(RunScript),
    "cmd.wait_script",
    "Like cmd.script, but runs only when a watched state has changed."
);

struct Execution {
    /// The execution function that Salt would call, which the settings can disable.
    function: &'static str,
    options: Map,
    stateful: Option<Stateful>,
    ignore_timeout: bool,
}

impl Execution {
    /// The command to run, or `None` in test mode without a `test_name`.
    fn command<'a>(&'a self, name: &'a str, context: &Context<'_>) -> Option<&'a str> {
        if context.test { self.stateful.as_ref()?.test_name.as_deref() } else { Some(name) }
    }

    fn test_outcome(&self, name: &str, changes: Value) -> Outcome {
        let changes = if self.stateful.is_some() { Value::Null } else { changes };
        Outcome::would_change(format!("Command \"{name}\" would have been executed"), changes)
    }

    /// Passes the command `name` to `run`, and builds the state's outcome from its output.
    fn run(
        &self,
        name: &str,
        context: &Context<'_>,
        run: impl FnOnce(Invocation) -> Result<CommandOutput>,
    ) -> Result<Outcome> {
        context.host.call_ctx.settings.disabled.check(self.function)?;
        let mut options = self.options.clone();
        // The output is hidden only after `stateful` has read it.
        let is_hidden = options.remove("hide_output").is_some_and(|it| python::is_true(&it));
        let invocation = Invocation::with_options(name, &options)?;
        let mut output = run(context.host.call_ctx.with_defaults(invocation))?;
        if self.ignore_timeout && output.timed_out {
            (output.retcode, output.function_retcode) = (Some(0), 0);
        }
        let stdout = output.stdout.clone();
        if is_hidden {
            (output.stdout, output.stderr) = Default::default();
        }
        let mut outcome = Outcome::changed(format!("Command \"{name}\" run"), output.report());
        outcome.result = Some(output.succeeded());
        if self.stateful.is_some() {
            outcome = parse_stateful_output(outcome, &stdout);
            if is_hidden && outcome.has_changes() {
                outcome = outcome.with_changes(json!({"stdout": ""}));
            }
        }
        if context.test && outcome.has_changes() && !outcome.has_failed() {
            outcome.result = None;
        }
        Ok(outcome)
    }
}
