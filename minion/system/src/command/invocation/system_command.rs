//! Builder for running a system program from a function or a state.

use std::path::PathBuf;

use anyhow::{Context, Result};
use brine_runtime::config::OneOrMany;
use brine_runtime::daemon::blocking;

use super::output::CommandOutput;
use super::{CommandLine, Invocation, LogLevel, Stderr};
use crate::command::Environment;

/// A program run without a shell, in the C locale. Its arguments and output are not logged, and
/// trailing whitespace is trimmed from the output.
pub struct SystemCommand(Invocation);

impl SystemCommand {
    pub fn new(program: &str) -> Self {
        let output_loglevel = Some(LogLevel::Quiet);
        Self(Invocation {
            cmd: CommandLine::program(program.into(), Vec::new()),
            stdin_raw_newlines: true,
            output_loglevel,
            ..Invocation::default()
        })
    }

    pub fn arg(self, word: impl Into<String>) -> Self {
        self.args([word])
    }

    pub fn args(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.cmd.arguments.get_or_insert_default().extend(words.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        let OneOrMany(maps) = self.0.env.get_or_insert(OneOrMany(Vec::new()));
        maps.push([(name.to_owned(), value.into())].into());
        self
    }

    pub fn stdin(self, text: impl Into<String>) -> Self {
        Self(Invocation { stdin: Some(text.into()), ..self.0 })
    }

    pub fn runas(self, user: Option<&str>) -> Self {
        Self(Invocation { runas: user.map(str::to_owned), ..self.0 })
    }

    pub fn cwd(self, dir: impl Into<PathBuf>) -> Self {
        Self(Invocation { cwd: Some(dir.into()), ..self.0 })
    }

    /// Keeps trailing whitespace in the output.
    pub fn untrimmed(self) -> Self {
        Self(Invocation { rstrip: Some(false), ..self.0 })
    }

    /// Kills the program if this process dies, for when its result would then be useless.
    pub fn dies_with_parent(self) -> Self {
        Self(Invocation { dies_with_parent: true, ..self.0 })
    }

    /// Sets the variables that the program inherits.
    pub fn inheriting(self, environment: &Environment) -> Self {
        Self(self.0.inheriting(environment))
    }

    pub fn program(&self) -> &str {
        &self.0.cmd.text
    }

    pub async fn run(mut self) -> Result<CommandOutput> {
        let (name, environment) = (PathBuf::from(self.program()), self.0.inherited.clone());
        let path = blocking(move || environment.which(&name)).await;
        let path = path.with_context(|| format!("{} is not installed", self.program()))?;
        self.0.cmd.text = path.to_string_lossy().into_owned();
        self.0.run(false, Stderr::Separate).await
    }
}
