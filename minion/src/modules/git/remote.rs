//! The `git.*` functions that contact a remote.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use brine_runtime::arguments::Keywords;
use brine_runtime::config::{OneOrMany, Secret};
use brine_system::accounts::AccountName;
use brine_system::git::{Git, RefName, Remote};
use brine_wire::value::{Value, json};

use super::arguments::{Common, Words};
use crate::exec::functions;

functions! {
    /// Clones `url` into `cwd`, or into the directory `name` there. `opts` are options of
    /// `git clone`, and `git_opts` are options of git.
    "git.clone"(
        ctx,
        cwd: PathBuf,
        url: String,
        name: Option<String>,
        #[serde(default)] opts: Words,
        #[serde(default)] git_opts: Words,
        user: Option<AccountName>,
        kwargs: Keywords,
        #[serde(default)] identity: OneOrMany<String>,
        https_user: Option<String>,
        https_pass: Option<Secret>,
    ) {
        let remote = Remote::new(&url, https_user.as_deref(), https_pass.as_ref())?;
        let git = Common::bind(kwargs)?.with_keys(ctx, &cwd, &user, &identity)?;
        let git = git.with_options(git_opts.of_git()?).with_remote(&remote);
        let target = name.map_or(cwd.clone(), |name| cwd.join(name));
        let operands = ["--", &remote.url, &target.to_string_lossy()];
        git.for_url(&remote.url).run_without_repo(&opts.after("clone", operands)).map(|_| true)
    }

    /// Fetches, and returns the branches and tags that are new or have moved.
    "git.fetch"(
        ctx,
        cwd: PathBuf,
        remote: Option<RefName>,
        #[serde(default)] force: bool,
        #[serde(default)] refspecs: OneOrMany<String>,
        #[serde(default)] opts: Words,
        #[serde(default)] git_opts: Words,
        user: Option<AccountName>,
        kwargs: Keywords,
        #[serde(default)] identity: OneOrMany<String>,
    ) {
        ensure!(remote.is_some() || refspecs.0.is_empty(), "`refspecs` need `remote`");
        let git = Common::bind(kwargs)?.with_keys(ctx, &cwd, &user, &identity)?;
        let git = git.with_options(git_opts.of_git()?);
        let mut words = opts.after("fetch", force.then_some("--force"));
        words.extend(["--"].into_iter().chain(remote.as_deref()));
        words.extend(refspecs.0.iter().flat_map(|refspecs| refspecs.split(',')));
        let before = refs(&git)?;
        git.for_remote(remote.as_deref())?.run(&words)?;
        Ok(ref_changes(&before, &refs(&git)?))
    }

    /// Runs `git pull`, and returns its output.
    "git.pull"(
        ctx,
        cwd: PathBuf,
        #[serde(default)] opts: Words,
        #[serde(default)] git_opts: Words,
        user: Option<AccountName>,
        kwargs: Keywords,
        #[serde(default)] identity: OneOrMany<String>,
    ) {
        let git = Common::bind(kwargs)?.with_keys(ctx, &cwd, &user, &identity)?;
        let git = git.with_options(git_opts.of_git()?);
        git.for_remote(None)?.run(&opts.after("pull", []))
    }

    /// Returns the refs of a URL, or of a remote of `cwd`, with their ids.
    "git.ls_remote"(
        ctx,
        cwd: Option<PathBuf>,
        remote: Option<String>, r#ref: Option<String>,
        #[serde(default)] opts: Words,
        #[serde(default)] git_opts: Words,
        user: Option<AccountName>,
        kwargs: Keywords,
        #[serde(default)] identity: OneOrMany<String>,
        https_user: Option<String>,
        https_pass: Option<Secret>,
    ) {
        let (cwd, url) = (cwd.unwrap_or("/".into()), remote.unwrap_or("origin".into()));
        let remote = Remote::new(&url, https_user.as_deref(), https_pass.as_ref())?;
        let git = Common::bind(kwargs)?.with_keys(ctx, &cwd, &user, &identity)?;
        let git = git.with_options(git_opts.of_git()?).with_remote(&remote);
        let operands = ["--", &remote.url].into_iter().chain(r#ref.as_deref());
        let listed = git.for_remote(Some(&remote.url))?.run(&opts.after("ls-remote", operands))?;
        let pairs = listed.lines().filter_map(|line| line.split_once('\t'));
        Ok(Value::from_iter(pairs.map(|(id, name)| (name, id))))
    }
}

/// Maps each ref to its object id.
fn refs(git: &Git<'_>) -> Result<BTreeMap<String, String>> {
    let format = "--format=%(if)%(symref)%(then)%(else)%(refname) %(objectname:short)%(end)";
    let table = git.run(&["for-each-ref", format])?;
    let pairs = table.lines().filter_map(|line| line.split_once(' '));
    Ok(pairs.map(|(name, id)| (name.into(), id.into())).collect())
}

fn ref_changes(before: &BTreeMap<String, String>, after: &BTreeMap<String, String>) -> Value {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    let mut changes = json!({});
    for (name, new) in after.iter().filter(|(name, new)| before.get(*name) != Some(new)) {
        let depth = if name.starts_with("refs/remotes/") { 4 } else { 3 };
        let short = name.splitn(depth, '/').last().unwrap_or(name);
        match (name.starts_with("refs/tags/"), before.get(name)) {
            (true, None) => lists.entry("new tags").or_default().push(short),
            (true, Some(_)) => lists.entry("updated tags").or_default().push(short),
            (false, None) => lists.entry("new branches").or_default().push(short),
            (false, Some(old)) => {
                changes["updated branches"][short] = json!({"old": old, "new": new})
            }
        }
    }
    lists.into_iter().for_each(|(key, names)| changes[key] = json!(names));
    changes
}
