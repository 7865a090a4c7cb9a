//! `git.*`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_runtime::config::{OneOrMany, Secret};
use brine_system::accounts::AccountName;
use brine_system::command::split_words;
use brine_system::download::download;
use brine_system::git::{Git, RefName, Remote};
use brine_wire::value::{Value, json};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Clones `url` into `cwd`, or into the directory `name` there. `opts` are options of `git clone`.
    "git.clone"(
        ctx,
        cwd: PathBuf,
        url: String,
        name: Option<String>,
        #[serde(default)] opts: String,
        user: Option<AccountName>,
        #[serde(default)] identity: OneOrMany<String>,
        https_user: Option<String>,
        https_pass: Option<Secret>,
    ) {
        let remote = Remote::new(&url, https_user.as_deref(), https_pass.as_ref())?;
        let git = with_keys(ctx, &cwd, user.as_ref(), &identity)?.with_remote(&remote);
        let target = name.map_or(cwd.clone(), |name| cwd.join(name));
        let options = split_words(&opts)?;
        let options = Vec::from_iter(options.iter().map(String::as_str));
        let operands = ["--", &remote.url, &target.to_string_lossy()];
        git.for_url(&remote.url).run_without_repo(&[&["clone"], &options[..], &operands].concat()).map(|_| true)
    }

    /// Fetches, and returns the branches and tags that are new or have moved.
    "git.fetch"(
        ctx,
        cwd: PathBuf,
        remote: Option<RefName>,
        #[serde(default)] force: bool,
        #[serde(default)] refspecs: OneOrMany<String>,
        #[serde(default)] opts: String,
        user: Option<AccountName>,
        #[serde(default)] identity: OneOrMany<String>,
    ) {
        ensure!(remote.is_some() || refspecs.0.is_empty(), "`refspecs` need `remote`");
        let git = with_keys(ctx, &cwd, user.as_ref(), &identity)?;
        let options = split_words(&opts)?;
        let mut words = Vec::from_iter(["fetch"].into_iter().chain(force.then_some("--force")));
        words.extend(options.iter().map(String::as_str).chain(["--"]).chain(remote.as_deref()));
        words.extend(refspecs.0.iter().flat_map(|refspecs| refspecs.split(',')));
        let before = refs(&git)?;
        git.for_remote(remote.as_deref())?.run(&words)?;
        Ok(ref_changes(&before, &refs(&git)?))
    }

    /// Returns the commit that `rev` names. `rev` defaults to HEAD.
    "git.revision"(
        ctx,
        cwd: PathBuf,
        rev: Option<String>,
        #[serde(default)] short: bool,
        user: Option<AccountName>,
    ) {
        let rev = rev.as_deref().unwrap_or("HEAD");
        ensure!(!rev.starts_with('-'), "`rev` cannot begin with `-`");
        let form = if short { "--short" } else { "--verify" };
        Git::new(ctx, &cwd, user.as_ref())?.run(&["rev-parse", form, rev])
    }

    /// Returns the branch that is checked out, or `HEAD` if none is.
    "git.current_branch"(ctx, cwd: PathBuf, user: Option<AccountName>) {
        Ok(Git::new(ctx, &cwd, user.as_ref())?.branch()?.unwrap_or("HEAD".into()))
    }

    /// Returns git's version.
    "git.version"(ctx) {
        let output = Git::new(ctx, Path::new("/"), None)?.run(&["version"])?;
        output.split(' ').nth(2).map(str::to_owned).context("git names no version")
    }
}

fn with_keys<'a>(
    ctx: &'a BlockingContext,
    dir: &'a Path,
    user: Option<&'a AccountName>,
    OneOrMany(identities): &OneOrMany<String>,
) -> Result<Git<'a>> {
    Git::new(ctx, dir, user)?.with_keys(identities, &|url, file| download(ctx, url, file))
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
