//! One of the system's programs, as a function or a state runs it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use brine_common::config::OneOrMany;
use brine_common::service::blocking;

use super::{Errors, Invocation, LogLevel, Ran};
use crate::functions::cmd::which;

/// Its arguments meet no shell, and neither they nor its output are logged. It speaks the C locale,
/// and its output loses the whitespace at its end.
pub(crate) struct Tool(Invocation);

impl Tool {
    pub(crate) fn new(program: &str) -> Self {
        let output_loglevel = Some(LogLevel::Quiet);
        Self(Invocation {
            words: Some(Vec::new()),
            stdin_raw_newlines: true,
            output_loglevel,
            ..Invocation::of(program.into())
        })
    }

    pub(crate) fn arg(self, word: impl Into<String>) -> Self {
        self.args([word])
    }

    pub(crate) fn args(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.words.get_or_insert_default().extend(words.into_iter().map(Into::into));
        self
    }

    pub(crate) fn env(mut self, name: &str, value: &str) -> Self {
        let OneOrMany(maps) = self.0.env.get_or_insert(OneOrMany(Vec::new()));
        maps.push([(name.to_owned(), value.into())].into());
        self
    }

    pub(crate) fn stdin(self, text: impl Into<String>) -> Self {
        Self(Invocation { stdin: Some(text.into()), ..self.0 })
    }

    pub(crate) fn runas(self, user: Option<&str>) -> Self {
        Self(Invocation { runas: user.map(str::to_owned), ..self.0 })
    }

    pub(crate) fn cwd(self, folder: impl Into<PathBuf>) -> Self {
        Self(Invocation { cwd: Some(folder.into()), ..self.0 })
    }

    /// Keeps the whitespace at the end of its output.
    pub(crate) fn untrimmed(self) -> Self {
        Self(Invocation { rstrip: Some(false), ..self.0 })
    }

    /// For a program whose work is of no use once this process has been killed.
    pub(crate) fn dies_with_parent(self) -> Self {
        Self(Invocation { dies_with_parent: true, ..self.0 })
    }

    pub(crate) fn program(&self) -> &str {
        &self.0.cmd
    }

    pub(crate) async fn run(self) -> Result<Ran> {
        let name = PathBuf::from(self.program());
        let path = blocking(move || which(&name)).await;
        let path = path.with_context(|| format!("{} is not installed", self.program()))?;
        let cmd = path.to_string_lossy().into_owned();
        Invocation { cmd, ..self.0 }.run(false, Errors::Apart).await
    }
}
