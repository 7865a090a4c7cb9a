//! The arguments that the `git.*` functions share.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::arguments::{self, Keywords};
use brine_runtime::config::{OneOrMany, Secret};
use brine_runtime::python;
use brine_system::accounts::AccountName;
use brine_system::argument_types::Utf8Only;
use brine_system::command::split_words;
use brine_system::git::Git;
use brine_wire::Call;
use brine_wire::value::Value;
use serde::Deserialize;

use crate::exec::BlockingContext;

/// The keywords that every function takes.
#[derive(Deserialize)]
pub(super) struct Common {
    /// The environment of an `identity`.
    saltenv: Option<String>,
    /// It is for Windows.
    #[serde(rename = "password")]
    _password: Option<Secret>,
    /// In Salt it only keeps a failure out of the log.
    #[serde(rename = "ignore_retcode")]
    _ignore_retcode: Option<bool>,
    #[serde(rename = "output_encoding")]
    _output_encoding: Option<Utf8Only>,
}

impl Common {
    pub(super) fn bind(Keywords(kwargs): Keywords) -> Result<Self> {
        Ok(arguments::bind(&Call { function: "git".into(), args: Vec::new(), kwargs })?)
    }

    pub(super) fn git<'a>(
        &self,
        ctx: &'a BlockingContext,
        cwd: &'a Path,
        user: &'a Option<AccountName>,
    ) -> Result<Git<'a>> {
        Git::new(ctx, cwd, user.as_ref())
    }

    pub(super) fn with_keys<'a>(
        &self,
        ctx: &'a BlockingContext,
        cwd: &'a Path,
        user: &'a Option<AccountName>,
        OneOrMany(identities): &OneOrMany<String>,
    ) -> Result<Git<'a>> {
        self.git(ctx, cwd, user)?
            .with_keys(identities, &|url, file| ctx.download(url, self.saltenv.clone(), file))
    }
}

/// Options as a list of words, or as one string that is split like a command line.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Words(pub(super) Vec<String>);

impl TryFrom<Value> for Words {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        match value {
            Value::Null => Ok(Self::default()),
            Value::Array(words) => Ok(Self(words.iter().map(python::text).collect())),
            text => split_words(&python::text(&text)).map(Self),
        }
    }
}

impl Words {
    /// These as `git_opts`, the options of git itself.
    pub(super) fn of_git(self) -> Result<Vec<String>> {
        ensure!(
            self.0.first().is_none_or(|it| it.starts_with('-')),
            "`git_opts` must begin with an option"
        );
        Ok(self.0)
    }

    /// These between a subcommand and its operands.
    pub(super) fn after<'a>(
        &'a self,
        subcommand: &'a str,
        operands: impl IntoIterator<Item = &'a str>,
    ) -> Vec<&'a str> {
        [subcommand].into_iter().chain(self.0.iter().map(String::as_str)).chain(operands).collect()
    }
}

brine_system::checked_text!(
    /// Any expression for a revision, such as `HEAD~2`.
    Rev,
    |text| {
        ensure!(!text.starts_with('-'), "it cannot begin with `-`");
        Ok(())
    }
);
