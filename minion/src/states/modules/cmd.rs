//! `cmd.*`: a command or a script, which counts as a change each time that it runs.

use std::fs::File;

use anyhow::{Context as _, Result, bail, ensure};
use brine_common::python;
use brine_common::tree::Content;
use brine_wire::value::{Map, Value, json, text};
use serde::{Deserialize, Serialize};

use super::waiting;
use crate::functions::{Script, split_words};
use crate::states::{Context, Outcome, State, StateFunction};

pub(super) const STATES: &[StateFunction] = &[
    StateFunction::of::<Run>(),
    StateFunction::of::<RunScript>(),
    StateFunction::of::<Wait>(),
    StateFunction::of::<WaitScript>(),
    StateFunction::of::<Watch>(),
];

/// Declares a state's arguments. Those that are not listed here go to `cmd.run_all` as they are.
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
                options.insert("python_shell", true.into());
                Ok(Execution { options, stateful: Stateful::read(&self.stateful)?, ignore_timeout: self.ignore_timeout })
            }
        }
    };
}

command!(Run { name: String });
command!(RunScript {
    name: String, source: Option<String>, args: Option<String>, template: Option<String>,
    context: Map, defaults: Map
});

impl State for Run {
    const NAME: &str = "cmd.run";
    const HELP: &str = "Runs `name` in a shell.";
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let execution = self.execution()?;
        match execution.command(&self.name, context) {
            Some(command) => execution.run(command, command, context),
            None => Ok(execution.forecast(&self.name, json!({"cmd": self.name}))),
        }
    }

    fn check(&self) -> Result<()> {
        self.execution().map(drop)
    }
}

impl State for RunScript {
    const NAME: &str = "cmd.script";
    const HELP: &str = "Runs the file `source`, or the one that `name` begins with, with `args`.";
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::apply);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let execution = self.execution()?;
        let Some(name) = execution.command(&self.name, context) else {
            return Ok(execution.forecast(&self.name, Value::Null));
        };
        let (first_word, rest) = name.split_once(' ').unwrap_or((name, ""));
        let source = self.source.as_deref().unwrap_or(first_word);
        let script = Script::new(&self.content(source, context)?, self.runas.as_deref())?;
        execution.run(&script.command_line(self.args.as_deref().unwrap_or(rest)), name, context)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.template.as_ref().is_none_or(|it| it == "jinja"),
            "`template` can only be jinja"
        );
        let source = self.source.as_ref().unwrap_or(&self.name);
        let is_reachable =
            ["salt://", "/", "file:///"].iter().any(|start| source.starts_with(start));
        ensure!(is_reachable, "a script must be a salt:// file or an absolute path");
        self.execution().map(drop)
    }
}

impl RunScript {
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

waiting!(Wait(Run), "cmd.wait", "Is cmd.run, but only when a state that it watches has changed.");
waiting!(Watch(Run), "cmd.watch", "Is cmd.wait.");
waiting!(
    WaitScript(RunScript),
    "cmd.wait_script",
    "Is cmd.script, but only when a state that it watches has changed."
);

struct Execution {
    options: Map,
    stateful: Option<Stateful>,
    ignore_timeout: bool,
}

/// The command's output says whether it changed anything.
struct Stateful {
    /// What to run instead in test mode.
    test_name: Option<String>,
}

impl Execution {
    /// `None` if nothing may be run.
    fn command<'a>(&'a self, name: &'a str, context: &Context<'_>) -> Option<&'a str> {
        if context.test { self.stateful.as_ref()?.test_name.as_deref() } else { Some(name) }
    }

    fn forecast(&self, name: &str, changes: Value) -> Outcome {
        let changes = if self.stateful.is_some() { Value::Null } else { changes };
        Outcome::would(format!("Command \"{name}\" would have been executed"), changes)
    }

    fn run(&self, command: &str, name: &str, context: &Context<'_>) -> Result<Outcome> {
        let answer =
            context.work.call_with("cmd.run_all", [command.into()], self.options.clone())?;
        let stdout = python::text(&answer.value["stdout"]);
        let timed_out = stdout.starts_with(&format!("{command} : Timed out after"));
        let mut outcome = Outcome::changed(format!("Command \"{name}\" run"), answer.value);
        outcome.result = Some(answer.retcode == 0 || self.ignore_timeout && timed_out);
        if self.stateful.is_some() {
            outcome = interpret(outcome, &stdout);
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

/// The output is a JSON object, or ends with a line such as `changed=yes comment='Done'`.
fn interpret(ran: Outcome, stdout: &str) -> Outcome {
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
        .with(ran.changes);
    };
    let comment = report.remove("comment").as_ref().or(ran.changes.get("stderr")).map(python::text);
    let outcome = Outcome { result: ran.result, ..Outcome::unchanged(comment.unwrap_or_default()) };
    let changed = report.get("changed").map(python::text).unwrap_or_default().to_lowercase();
    match changed.as_str() {
        "yes" | "true" | "1" => {
            outcome.with(ran.changes).with(json!({"stdout": stdout})).with(report)
        }
        "" | "no" | "false" | "0" => outcome,
        _ => Outcome::failed("`changed` in the output must be yes or no").with(ran.changes),
    }
}
