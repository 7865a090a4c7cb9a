//! The states `git.config_set` and `git.config_unset`. A value may be a token, so comments have none.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brine_runtime::config::Secret;
use brine_states::{Outcome, State};
use brine_system::accounts::AccountName;
use brine_system::argument_types::{CommaList, Utf8Only};
use brine_system::git::Config;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::can_run;
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct ConfigSet {
    name: String,
    value: Option<String>,
    multivar: Option<CommaList>,
    repo: Option<PathBuf>,
    user: Option<AccountName>,
    #[serde(default)]
    global: bool,
    /// It is for Windows.
    #[serde(rename = "password")]
    _password: Option<Secret>,
    #[serde(rename = "output_encoding")]
    _output_encoding: Option<Utf8Only>,
}

fn check_scope(repo: Option<&Path>, global: bool) -> Result<()> {
    ensure!(
        global || repo.is_some_and(Path::is_absolute),
        "give an absolute path as `repo`, or `global: True`"
    );
    Ok(())
}

/// Returns `None` in test mode if earlier states have yet to add git, the user or the repository.
fn open<'a>(
    repo: Option<&'a Path>,
    global: bool,
    user: Option<&'a AccountName>,
    context: &Context<'a>,
) -> Result<Option<Config<'a>>> {
    if context.test && !(can_run(user, &[])? && (global || repo.is_some_and(Path::exists))) {
        return Ok(None);
    }
    Config::new(context.host, repo, global, user).map(Some)
}

impl State<BlockingContext> for ConfigSet {
    const NAME: &str = "git.config_set";
    const HELP: &str = "Sets the key `name` to `value`, or to the values in `multivar`, in the \
        configuration of `repo` or in the user's `global` one.";

    fn check(&self) -> Result<()> {
        let has_values = self.multivar.as_ref().is_some_and(|values| !values.0.is_empty());
        ensure!(self.value.is_some() != has_values, "give either `value` or `multivar`");
        check_scope(self.repo.as_deref(), self.global)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (key, new) = (
            &self.name,
            Vec::from_iter(self.value.into_iter().chain(self.multivar.unwrap_or_default().0)),
        );
        let config = open(self.repo.as_deref(), self.global, self.user.as_ref(), context)?;
        let old = config.as_ref().map(|config| config.get(key)).transpose()?.flatten();
        if old.as_ref() == Some(&new) {
            return Ok(Outcome::unchanged(format!("{key} is already set")));
        }
        let change = json!({"old": old, "new": new});
        let Some(config) = config.filter(|_| !context.test) else {
            return Ok(Outcome::would_change(format!("{key} would be set"), change));
        };
        config.set(key, &new, false)?;
        Ok(Outcome::changed(format!("{key} was set"), Map::from_iter([(key.clone(), change)])))
    }
}

#[derive(Deserialize)]
pub(super) struct ConfigUnset {
    name: String,
    value_regex: Option<String>,
    repo: Option<PathBuf>,
    user: Option<AccountName>,
    #[serde(default)]
    global: bool,
    #[serde(default)]
    all: bool,
    /// It is for Windows.
    #[serde(rename = "password")]
    _password: Option<Secret>,
    #[serde(rename = "output_encoding")]
    _output_encoding: Option<Utf8Only>,
}

impl State<BlockingContext> for ConfigUnset {
    const NAME: &str = "git.config_unset";
    const HELP: &str = "Removes the keys that the regex `name` matches from git's configuration. \
        Several values of one key need `all`.";

    fn check(&self) -> Result<()> {
        check_scope(self.repo.as_deref(), self.global)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (pattern, value_regex) =
            (self.name.trim_start_matches('^').trim_end_matches('$'), self.value_regex.as_deref());
        let config = open(self.repo.as_deref(), self.global, self.user.as_ref(), context)?;
        let found = config
            .as_ref()
            .map(|it| it.matching(&format!("^({pattern})$"), value_regex))
            .transpose()?;
        let Some((config, found)) = config.zip(found.filter(|found| !found.is_empty())) else {
            return Ok(Outcome::unchanged("No matching keys are set"));
        };
        for (key, values) in &found {
            ensure!(
                values.len() == 1 || self.all,
                "{key} has {} such values; `all: True` removes them",
                values.len()
            );
        }
        if context.test {
            return Ok(Outcome::would_change("The values would be unset", Value::from_iter(found)));
        }
        let mut changes = Map::new();
        let result = found.into_iter().try_for_each(|(key, values)| {
            config.unset(&key, value_regex, true).map(|()| _ = changes.insert(key, values.into()))
        });
        Ok(Outcome::from_result(result, "The values were unset".into(), changes))
    }
}
