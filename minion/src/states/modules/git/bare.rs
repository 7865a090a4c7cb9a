//! `git.latest` for a bare repository or a mirror, whose own refs follow the remote's.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use brine_system::filesystem::PathAt;
use brine_system::git::{Git, Remote};
use brine_wire::value::{Map, json};

use super::Latest;
use super::update::set_url;

/// Maps refs to their ids, from the output of `git ls-remote`.
fn refs(listed: &str) -> BTreeMap<&str, &str> {
    let pairs = listed.lines().filter_map(|line| line.split_once('\t'));
    pairs
        .filter(|(_, name)| name.starts_with("refs/") && !name.ends_with("^{}"))
        .map(|(id, name)| (name, id))
        .collect()
}

/// Removes from `changes` what has not happened if it fails.
pub(super) fn clone(
    state: &Latest,
    git: &Git<'_>,
    remote: &Remote,
    in_the_way: &[PathAt],
    changes: &mut Map,
) -> Result<()> {
    let planned = std::mem::take(changes);
    if !in_the_way.is_empty() {
        // Nothing is deleted unless the remote answers.
        git.for_url(&remote.url).run_without_repo(&["ls-remote", "--heads", "--", &remote.url])?;
        changes.insert("forced clone", true.into());
        in_the_way.iter().try_for_each(PathAt::remove)?;
    }
    let (kind, target) =
        (if state.mirror { "--mirror" } else { "--bare" }, state.target.to_string_lossy());
    let depth = state.depth.map(|depth| format!("--depth={depth}"));
    let args = ["clone", "--quiet", kind].into_iter().chain(depth.as_deref());
    git.for_url(&remote.url).run_without_repo(&Vec::from_iter(args.chain([
        "--",
        &remote.url,
        &target,
    ])))?;
    *changes = planned;
    if state.remote_name() != "origin" {
        git.run(&["remote", "rename", "--", "origin", state.remote_name()])?;
    }
    Ok(())
}

/// Fetches the refs that differ. Those that the remote lacks stay.
pub(super) fn update(
    state: &Latest,
    git: &Git<'_>,
    remote: &Remote,
    test: bool,
    changes: &mut Map,
) -> Result<()> {
    set_url(git, state.remote_name(), &remote.url, test, changes)?;
    let fetching = git.for_url(&remote.url);
    let theirs = fetching.run_without_repo(&["ls-remote", "--", &remote.url])?;
    let ours = git.run(&["for-each-ref", "--format=%(objectname)%09%(refname)"])?;
    let (ours, mut wanted) = (refs(&ours), refs(&theirs));
    let patterns = match state.mirror {
        true => vec!["refs/*".to_owned()],
        false => {
            let tags = (state.fetch_tags != Some(false))
                .then(|| format!("refs/tags/{}", state.refspec_tag));
            [format!("refs/heads/{}", state.refspec_branch)].into_iter().chain(tags).collect()
        }
    };
    let is_match = |name: &str, pattern: &String| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    };
    wanted.retain(|name, id| {
        ours.get(name) != Some(id) && patterns.iter().any(|it| is_match(name, it))
    });
    if wanted.is_empty() {
        return Ok(());
    }
    if !test {
        let (old, force) =
            (git.commit("HEAD")?, if state.mirror || state.force_fetch { "+" } else { "" });
        let refspecs = Vec::from_iter(patterns.iter().map(|it| format!("{force}{it}:{it}")));
        let args = ["fetch", "--no-prune", "--no-tags", "--", state.remote_name()].into_iter();
        let fetched =
            fetching.run(&Vec::from_iter(args.chain(refspecs.iter().map(String::as_str))));
        let new = git.commit("HEAD")?;
        changes.extend((old != new).then(|| ("revision", json!({"old": old, "new": new}))));
        fetched.context("cannot fetch; if a ref was rewritten, `force_fetch: True` replaces it")?;
    }
    changes.insert("refs", wanted.into_keys().collect());
    Ok(())
}
