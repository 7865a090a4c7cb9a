//! Reads and changes git's configuration, of one repository or of a user.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_runtime::accounts;
use nix::unistd::Uid;

use super::{Git, failure};
use crate::Exec;
use crate::accounts::AccountName;

pub struct Config<'a> {
    git: Git<'a>,
    scope: &'static str,
}

impl<'a> Config<'a> {
    pub fn new(
        ctx: &'a dyn Exec,
        repository: Option<&'a Path>,
        global: bool,
        user: Option<&'a AccountName>,
    ) -> Result<Self> {
        let directory = if global { Some(Path::new("/")) } else { repository };
        let mut git =
            Git::new(ctx, directory.context("give a repository, or `global: True`")?, user)?;
        // A daemon that systemd starts has no HOME.
        if user.is_none() && std::env::var_os("HOME").is_none() {
            let home = accounts::user_by_id(Uid::effective())?.map(|user| user.dir);
            git.environment.extend(home.map(|it| ("HOME".into(), it.to_string_lossy().into())));
        }
        Ok(Self { git, scope: if global { "--global" } else { "--local" } })
    }

    fn read(&self, action: &str, key: &str, value_regex: Option<&str>) -> Result<Vec<String>> {
        let args =
            ["config", self.scope, "--null", action, "--", key].into_iter().chain(value_regex);
        let output = self.git.query(&Vec::from_iter(args))?.unwrap_or_default();
        Ok(output.split_terminator('\0').map(Into::into).collect())
    }

    /// Every value of `key`, or `None` if it has none.
    pub fn get(&self, key: &str) -> Result<Option<Vec<String>>> {
        Ok(Some(self.read("--get-all", key, None)?).filter(|values| !values.is_empty()))
    }

    /// The keys that match a regex, with their values that match `value_regex`.
    pub fn matching(
        &self,
        key_regex: &str,
        value_regex: Option<&str>,
    ) -> Result<BTreeMap<String, Vec<String>>> {
        let mut found = BTreeMap::<String, Vec<String>>::new();
        for entry in self.read("--get-regexp", key_regex, value_regex)? {
            let (key, value) = entry.split_once('\n').unwrap_or((&entry, ""));
            found.entry(key.into()).or_default().push(value.into());
        }
        Ok(found)
    }

    /// Replaces the values of `key`, or with `adds` keeps them.
    pub fn set(&self, key: &str, values: &[String], adds: bool) -> Result<()> {
        ensure!(!values.is_empty(), "give `value` or `multivar`");
        ensure!(values.iter().all(|it| !it.contains('\0')), "a value cannot hold a NUL");
        let action = if adds { "--add" } else { "--replace-all" };
        let placeholder = format!("brine{:032x}", fastrand::u128(..));
        let lines = String::from_iter(values.iter().map(|value| quoted(value) + "\n"));
        let command = self.git.command(self.git.directory).stdin(lines);
        let script = ["sh", "-c", include_str!("set_config.sh"), "sh"];
        let output =
            self.git.ctx.run(command.args(script).args([self.scope, action, key, &placeholder]))?;
        ensure!(output.succeeded(), failure(&["config"], &output.stderr));
        Ok(())
    }

    /// Removes the values of `key` that match. Several may match only with `all`.
    pub fn unset(&self, key: &str, value_regex: Option<&str>, all: bool) -> Result<()> {
        let count = self.read("--get-all", key, value_regex)?.len();
        ensure!(count > 0, "{key} has no such value");
        ensure!(count == 1 || all, "{key} has {count} such values; `all: True` removes them");
        let args = ["config", self.scope, "--unset-all", "--", key].into_iter().chain(value_regex);
        self.git.run(&Vec::from_iter(args)).map(drop)
    }
}

/// A value as it is written in git's configuration, on one line.
fn quoted(value: &str) -> String {
    let escaped =
        value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\t', r"\t");
    let is_plain = value.trim() == value && !value.contains([';', '#', '\r']);
    if is_plain { escaped } else { format!("\"{escaped}\"") }
}
