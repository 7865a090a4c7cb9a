//! The `git.config_*` functions.

use std::path::PathBuf;

use anyhow::ensure;
use brine_runtime::arguments::Keywords;
use brine_system::accounts::AccountName;
use brine_system::argument_types::CommaList;
use brine_system::git::Config;
use brine_wire::value::Value;

use super::arguments::Common;
use crate::exec::functions;

functions! {
    /// Returns the last value of a key, or with `all` every value, or None.
    "git.config_get"(
        ctx,
        key: String,
        cwd: Option<PathBuf>,
        user: Option<AccountName>,
        kwargs: Keywords,
        #[serde(default)] global: bool,
        #[serde(default)] all: bool,
    ) {
        Common::bind(kwargs)?;
        let config = Config::new(ctx, cwd.as_deref(), global, user.as_ref())?;
        let values = config.get(&key)?;
        Ok(if all { Value::from(values) } else { values.and_then(|mut it| it.pop()).into() })
    }

    /// Returns the keys that the regex `key` matches, with their values.
    "git.config_get_regexp"(
        ctx,
        key: String,
        value_regex: Option<String>,
        cwd: Option<PathBuf>,
        user: Option<AccountName>,
        kwargs: Keywords,
        #[serde(default)] global: bool,
    ) {
        Common::bind(kwargs)?;
        let config = Config::new(ctx, cwd.as_deref(), global, user.as_ref())?;
        config.matching(&key, value_regex.as_deref())
    }

    /// Sets a key to `value` or to the values in `multivar`, and returns its values.
    "git.config_set"(
        ctx,
        key: String,
        value: Option<String>,
        #[serde(default)] multivar: CommaList,
        cwd: Option<PathBuf>,
        user: Option<AccountName>,
        kwargs: Keywords,
        #[serde(default)] global: bool,
        #[serde(default)] add: bool,
    ) {
        ensure!(value.is_none() || multivar.0.is_empty(), "give either `value` or `multivar`");
        Common::bind(kwargs)?;
        let config = Config::new(ctx, cwd.as_deref(), global, user.as_ref())?;
        config.set(&key, &Vec::from_iter(value.into_iter().chain(multivar.0)), add)?;
        config.get(&key)
    }

    /// Removes a value of a key, or with `all` several.
    "git.config_unset"(
        ctx,
        key: String,
        value_regex: Option<String>,
        cwd: Option<PathBuf>,
        user: Option<AccountName>,
        kwargs: Keywords,
        #[serde(default)] global: bool,
        #[serde(default)] all: bool,
    ) {
        Common::bind(kwargs)?;
        let config = Config::new(ctx, cwd.as_deref(), global, user.as_ref())?;
        config.unset(&key, value_regex.as_deref(), all).map(|()| true)
    }
}
