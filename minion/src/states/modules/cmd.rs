//! The `cmd` states, which run a command or a script. Each execution counts as a change.

use std::fs::File;

use anyhow::{Context as _, Result, bail, ensure};
use brine_runtime::python;
use brine_sls::tree::Content;
use brine_states::{Outcome, State};
use brine_system::command::{Invocation, split_words};
use brine_system::script::Script;
use brine_wire::value::{Map, Value, json, text};
use serde::{Deserialize, Serialize};

use crate::exec::BlockingContext;
use crate::states::table::{Context, states, waiting};

states!(Run, RunScript, Wait, WaitScript, Watch);

/// Declares a state's arguments. Those not listed in the invocation are passed to `cmd.run_all`
/// unchanged.
macro_rules! command {
    ($type:ident { $($field:ident: $kind:ty),* }) => {
        #[derive(Default, Deserialize, Serialize)]
        #[serde(default)]
        struct $type {
            $(#[serde(skip_serializing)] $field: $kind,)*
            #[serde(skip_serializing)]
            stateful: Value,
            #[serde(skip_serializing)]
            ignore_timeout: bool,
            runas: Option<String>,
            bg: Value,
            cwd: Value,
            env: Value,
            group: Value,
            hide_output: Value,
            output_loglevel: Value,
            prepend_path: Value,
            shell: Value,
            stdin: Value,
            success_retcodes: Value,
            success_stderr: Value,
            success_stdout: Value,
            timeout: Value,
            umask: Value,
        }

        impl $type {
            fn execution(&self) -> Result<Execution> {
                let Value::Object(mut options) = brine_wire::value::to_value(self)? else { bail!("no options") };
                options.retain(|_, value| !value.is_null());
                Invocation::check_options(&options)?;
                Ok(Execution { options, stateful: Stateful::read(&self.stateful)?, ignore_timeout: self.ignore_timeout })
            }
        }
    };
}

command!(Run { name: String });
command!(RunScript {
    name: String, source: Option<String>, args: Value, template: Option<String>,
    context: Map, defaults: Map
});

impl State<BlockingContext> for Run {
    const NAME: &str = "cmd.run";
    const HELP: &str = "Runs `name` in a shell.";
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let execution = self.execution()?;
        match execution.command(&self.name, context) {
            Some(command) => execution.run(command, None, context),
            None => Ok(execution.test_outcome(&self.name, json!({"cmd": self.name}))),
        }
    }

    fn check(&self) -> Result<()> {
        self.execution().map(drop)
    }
}

impl State<BlockingContext> for RunScript {
    const NAME: &str = "cmd.script";
    const HELP: &str = "Runs the file `source`, or the one that `name` begins with, with `args`.";
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let execution = self.execution()?;
        let Some(name) = execution.command(&self.name, context) else {
            return Ok(execution.test_outcome(&self.name, Value::Null));
        };
        let (source, arguments) = self.source_and_arguments(name, context.test)?;
        let script = Script::new(&self.content(source, context)?, source, self.runas.as_deref())?;
        execution.run(name, Some((script, arguments)), context)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.template.as_ref().is_none_or(|it| it == "jinja"),
            "`template` can only be jinja"
        );
        let (source, _) = self.source_and_arguments(&self.name, false)?;
        ensure!(is_script_source(source), "a script must be a salt:// file or an absolute path");
        self.execution().map(drop)
    }
}

fn is_script_source(text: &str) -> bool {
    ["salt://", "/", "file:///"].iter().any(|start| text.starts_with(start))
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
        let mut variables = self.defaults.clone();
        variables.extend(self.context.clone());
        let text = |text: String| Content::Bytes(text.into_bytes().into());
        let path = source.strip_prefix("file://").unwrap_or(source);
        let content = match (source.starts_with("salt://"), self.template.is_some()) {
            (true, true) => context.render(source, &variables)?.map(text),
            (true, false) => context.file(source)?,
            (false, true) => {
                let template =
                    std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
                Some(text(context.render_text(path, &template, &variables)?))
            }
            (false, false) => Some(Content::File(
                File::open(path).with_context(|| format!("cannot read {path}"))?,
            )),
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
    options: Map,
    stateful: Option<Stateful>,
    ignore_timeout: bool,
}

/// The `stateful` argument: the command's output reports whether it changed anything.
struct Stateful {
    /// What to run instead in test mode.
    test_name: Option<String>,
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

    /// Runs a script with its arguments, or else `name` in a shell.
    fn run(
        &self,
        name: &str,
        script: Option<(Script, Vec<String>)>,
        context: &Context<'_>,
    ) -> Result<Outcome> {
        let mut options = self.options.clone();
        // The output is hidden only after `stateful` has read it.
        let is_hidden = options.remove("hide_output").is_some_and(|it| python::is_true(&it));
        let mut output = match script {
            Some((script, arguments)) => context.host.script(script, arguments, &options)?,
            None => context.host.shell(name, &options)?,
        };
        let stdout = output.stdout.clone();
        if is_hidden {
            (output.stdout, output.stderr) = Default::default();
        }
        let mut outcome = Outcome::changed(format!("Command \"{name}\" run"), output.report());
        outcome.result = Some(output.succeeded() || self.ignore_timeout && output.timed_out);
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

impl Stateful {
    fn read(written: &Value) -> Result<Option<Self>> {
        match (written, written[0].get("test_name")) {
            (Value::Null | Value::Bool(false), _) => Ok(None),
            (Value::Bool(true), _) => Ok(Some(Self { test_name: None })),
            (_, Some(Value::String(name))) => Ok(Some(Self { test_name: Some(name.clone()) })),
            _ => bail!("`stateful` takes True, or a list with `test_name`"),
        }
    }
}

/// Parses the output of a `stateful` command: a JSON object, or text that ends with a line such as
/// `changed=yes comment='Done'`.
fn parse_stateful_output(executed: Outcome, stdout: &str) -> Outcome {
    let (before, last) = stdout.rsplit_once('\n').unwrap_or(("", stdout));
    let pair =
        |word: String| word.split_once('=').map(|(key, value)| (key.to_owned(), value.into()));
    let report = match text::parse(stdout) {
        Ok(Value::Object(report)) => Some((report, "")),
        Ok(_) => None,
        Err(_) => split_words(last)
            .ok()
            .and_then(|words| words.into_iter().map(pair).collect())
            .zip(Some(before)),
    };
    let Some((mut report, stdout)): Option<(Map, _)> = report else {
        return Outcome::failed(
            "The output is not a JSON object, and does not end in NAME=VALUE pairs",
        )
        .with_changes(executed.changes);
    };
    let comment =
        report.remove("comment").as_ref().or(executed.changes.get("stderr")).map(python::text);
    let outcome =
        Outcome { result: executed.result, ..Outcome::unchanged(comment.unwrap_or_default()) };
    let changed = report.get("changed").map(python::text).unwrap_or_default().to_lowercase();
    match changed.as_str() {
        "yes" | "true" | "1" => outcome
            .with_changes(executed.changes)
            .with_changes(json!({"stdout": stdout}))
            .with_changes(report),
        "" | "no" | "false" | "0" => outcome,
        _ => Outcome::failed("`changed` in the output must be yes or no")
            .with_changes(executed.changes),
    }
}
