//! The `git.*` functions that need no remote.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use brine_runtime::arguments::Keywords;
use brine_system::accounts::AccountName;
use brine_system::git::{Git, Init};
use brine_wire::value::Value;

use super::arguments::{Common, Rev, Words};
use crate::exec::functions;

functions! {
    /// Creates a repository, and returns git's output.
    "git.init"(
        ctx,
        cwd: PathBuf,
        #[serde(default)] bare: bool,
        template: Option<String>,
        separate_git_dir: Option<String>,
        #[serde(default)] shared: Value,
        #[serde(default)] opts: Words,
        #[serde(default)] git_opts: Words,
        user: Option<AccountName>,
        kwargs: Keywords,
    ) {
        let git = Common::bind(kwargs)?.git(ctx, &cwd, &user)?.with_options(git_opts.of_git()?);
        let (template, separate_git_dir) = (template.as_deref(), separate_git_dir.as_deref());
        let options = Init { bare, template, separate_git_dir, shared: &shared }.options();
        let path = cwd.to_string_lossy();
        let operands = options.iter().map(String::as_str).chain(["--", &path]);
        git.run_without_repo(&opts.after("init", operands))
    }

    /// Runs `git checkout`, and returns its output.
    "git.checkout"(
        ctx,
        cwd: PathBuf,
        rev: Option<Rev>,
        #[serde(default)] force: bool,
        #[serde(default)] opts: Words,
        #[serde(default)] git_opts: Words,
        user: Option<AccountName>,
        kwargs: Keywords,
    ) {
        let git = Common::bind(kwargs)?.git(ctx, &cwd, &user)?.with_options(git_opts.of_git()?);
        git.run(&opts.after("checkout", force.then_some("--force").into_iter().chain(rev.as_deref())))
    }

    /// Runs `git reset`, and returns its output.
    "git.reset"(
        ctx,
        cwd: PathBuf,
        #[serde(default)] opts: Words,
        #[serde(default)] git_opts: Words,
        user: Option<AccountName>,
        kwargs: Keywords,
    ) {
        let git = Common::bind(kwargs)?.git(ctx, &cwd, &user)?.with_options(git_opts.of_git()?);
        git.run(&opts.after("reset", []))
    }

    /// Runs `git rev-parse`, and returns its output.
    "git.rev_parse"(
        ctx,
        cwd: PathBuf,
        rev: Option<Rev>,
        #[serde(default)] opts: Words,
        #[serde(default)] git_opts: Words,
        user: Option<AccountName>,
        kwargs: Keywords,
    ) {
        let git = Common::bind(kwargs)?.git(ctx, &cwd, &user)?.with_options(git_opts.of_git()?);
        git.run(&opts.after("rev-parse", rev.as_deref()))
    }

    /// Returns the commit that `rev` names. `rev` defaults to HEAD.
    "git.revision"(
        ctx,
        cwd: PathBuf,
        rev: Option<Rev>,
        #[serde(default)] short: bool,
        user: Option<AccountName>,
        kwargs: Keywords,
    ) {
        let git = Common::bind(kwargs)?.git(ctx, &cwd, &user)?;
        let form = if short { "--short" } else { "--verify" };
        git.run(&["rev-parse", form, rev.as_deref().unwrap_or("HEAD")])
    }

    /// Describes `rev` by the nearest annotated tag, or else by its id.
    "git.describe"(
        ctx,
        cwd: PathBuf,
        rev: Option<Rev>,
        user: Option<AccountName>,
        kwargs: Keywords,
    ) {
        let git = Common::bind(kwargs)?.git(ctx, &cwd, &user)?;
        git.run(&["describe", "--always", rev.as_deref().unwrap_or("HEAD")])
    }

    /// Returns the branch that is checked out, or `HEAD` if none is.
    "git.current_branch"(ctx, cwd: PathBuf, user: Option<AccountName>, kwargs: Keywords) {
        Ok(Common::bind(kwargs)?.git(ctx, &cwd, &user)?.branch()?.unwrap_or("HEAD".into()))
    }

    /// Returns the local branches, or with `remote` the remote-tracking ones.
    "git.list_branches"(
        ctx,
        cwd: PathBuf,
        #[serde(default)] remote: bool,
        user: Option<AccountName>,
        kwargs: Keywords,
    ) {
        let git = Common::bind(kwargs)?.git(ctx, &cwd, &user)?;
        git.refs(if remote { "refs/remotes/" } else { "refs/heads/" })
    }

    /// Returns the tags.
    "git.list_tags"(ctx, cwd: PathBuf, user: Option<AccountName>, kwargs: Keywords) {
        Common::bind(kwargs)?.git(ctx, &cwd, &user)?.refs("refs/tags/")
    }

    /// Returns the files that are modified, new, deleted or untracked.
    "git.status"(ctx, cwd: PathBuf, user: Option<AccountName>, kwargs: Keywords) {
        let git = Common::bind(kwargs)?.git(ctx, &cwd, &user)?;
        let output = git.run(&["status", "-z", "--porcelain", "--no-renames"])?;
        let mut files = BTreeMap::<String, Vec<String>>::new();
        for (code, path) in output.split('\0').filter_map(|entry| entry.split_at_checked(3)) {
            let kind = match code.trim() {
                "M" => "modified",
                "A" => "new",
                "D" => "deleted",
                "??" => "untracked",
                other => other,
            };
            files.entry(kind.into()).or_default().push(path.into());
        }
        Ok(files)
    }

    /// Returns git's version, or with `versioninfo` its parts.
    "git.version"(ctx, #[serde(default)] versioninfo: bool) {
        let output = Git::new(ctx, Path::new("/"), None)?.run(&["version"])?;
        let version = output.split(' ').nth(2).context("git names no version")?;
        let part = |part: &str| part.parse::<u64>().map_or_else(|_| part.into(), Value::from);
        Ok(if versioninfo { version.split('.').map(part).collect() } else { Value::from(version) })
    }
}
