//! Brings submodules, at any depth, to the commits that their parents record.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Reset;
use crate::system::git::Git;

/// A submodule's fetch drops the branches that its remote has dropped, and no tag.
const PRUNING: [&str; 2] = ["fetch.prune=true", "fetch.pruneTags=false"];

struct Submodule {
    /// `submodule.NAME`, with which its settings begin.
    section: String,
    /// Relative to its parent.
    path: String,
    directory: PathBuf,
    status: Status,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Missing,
    /// Cloned, and never checked out. Git's own status may show nothing wrong with it.
    Empty,
    CheckedOut {
        is_at_commit: bool,
        has_local_work: bool,
    },
}

/// Whether any has uncommitted changes, or commits of its own.
pub(super) fn have_local_work(parent: &Git<'_>) -> Result<bool> {
    for submodule in list(parent)? {
        if let Status::CheckedOut { has_local_work, .. } = submodule.status
            && (has_local_work || have_local_work(&parent.at(&submodule.directory))?)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Adds the directory of each one that it changes to `updated`.
pub(super) fn update(
    parent: &Git<'_>,
    force: Reset,
    test: bool,
    updated: &mut Vec<PathBuf>,
) -> Result<()> {
    for Submodule { section, path, directory, status } in list(parent)? {
        let (is_due, overwrites) = match status {
            Status::Missing => (true, force == Reset::Always),
            Status::Empty => (true, true),
            Status::CheckedOut { is_at_commit, has_local_work } => {
                ensure!(
                    is_at_commit || !has_local_work || force != Reset::Never,
                    "the submodule {} is at another commit than its parent records, and has local \
                     changes; `force_reset: True` discards them",
                    directory.display()
                );
                let is_due = !is_at_commit || (has_local_work && force == Reset::Always);
                (is_due, force != Reset::Never)
            }
        };
        if is_due {
            if !test {
                check_out(parent, &section, &path, overwrites)?;
            }
            updated.push(directory.clone());
        }
        if !(is_due && test) {
            update(&parent.at(&directory), force, test, updated)?;
        }
    }
    Ok(())
}

fn check_out(parent: &Git<'_>, section: &str, path: &str, overwrites: bool) -> Result<()> {
    let git = parent.at(parent.directory()).with_settings(&PRUNING);
    let path = format!(":(literal){path}");
    git.run(&["submodule", "sync", "--", &path])?;
    git.run(&["submodule", "init", "--", &path])?;
    let url = git.setting(&format!("{section}.url"))?.unwrap_or_default();
    let mut words = vec!["submodule", "update", "--checkout"];
    words.extend(overwrites.then_some("--force").into_iter().chain(["--", &path]));
    git.for_url(&url).run(&words).map(drop)
}

/// The direct submodules, except those with `update = none`.
fn list(parent: &Git<'_>) -> Result<Vec<Submodule>> {
    let declared =
        |words: &[&str]| parent.ask(&[&["config", "--file=.gitmodules"], words].concat());
    let paths =
        declared(&["--null", "--get-regexp", r"^submodule\..*\.path$"])?.unwrap_or_default();
    let mut submodules = Vec::new();
    for (key, path) in paths.split('\0').filter_map(|entry| entry.split_once('\n')) {
        let section = key.strip_suffix(".path").unwrap_or(key).to_owned();
        let key = format!("{section}.update");
        let method = parent.setting(&key)?.or(declared(&["--get", "--", &key])?);
        if method.as_deref() != Some("none")
            && let Some(commit) = recorded_commit(parent, path)?
        {
            let directory = parent.directory().join(path);
            let status = status(parent, &parent.at(&directory), &commit)?;
            submodules.push(Submodule { section, path: path.into(), directory, status });
        }
    }
    Ok(submodules)
}

/// `None` if the index has no submodule at `path`.
fn recorded_commit(parent: &Git<'_>, path: &str) -> Result<Option<String>> {
    let entries = parent.run(&["ls-files", "--stage", "-z", "--", &format!(":(literal){path}")])?;
    let commit = entries.split('\0').find_map(|entry| {
        let (fields, name) = entry.split_once('\t')?;
        fields.strip_prefix("160000 ")?.split(' ').next().filter(|_| name == path)
    });
    Ok(commit.map(str::to_owned))
}

fn status(parent: &Git<'_>, git: &Git<'_>, recorded: &str) -> Result<Status> {
    let directory = git.directory();
    if !directory.join(".git").exists() {
        return Ok(Status::Missing);
    }
    let has_index = directory.join(git.run(&["rev-parse", "--git-path", "index"])?).exists();
    if !has_index && fs::read_dir(directory)?.count() == 1 {
        return Ok(Status::Empty);
    }
    let head = git.commit("HEAD")?;
    let is_at_commit = head.as_deref() == Some(recorded);
    let has_local_work = git.has_uncommitted_changes()?
        || match head.filter(|_| !is_at_commit) {
            Some(head) => !is_published(parent, git, &head)?,
            None => false,
        };
    Ok(Status::CheckedOut { is_at_commit, has_local_work })
}

/// Whether a commit came from the submodule's remote. One that is on no branch there, as after a
/// force-push, did if the parent once recorded it.
fn is_published(parent: &Git<'_>, git: &Git<'_>, commit: &str) -> Result<bool> {
    if git.is_reachable(commit, &["refs/remotes/", "refs/tags/"])? {
        return Ok(true);
    }
    let find = format!("--find-object={commit}");
    Ok(!parent.run(&["log", "--reflog", "--root", "-m", "-1", "--format=%H", &find])?.is_empty())
}
