//! Lists the submodules of a working copy, and detects local work in them.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use brine_system::git::Git;

pub(super) struct Submodule {
    /// The config section, `submodule.NAME`.
    pub(super) section: String,
    /// Relative to the parent working copy.
    pub(super) path: String,
    pub(super) directory: PathBuf,
    /// The commit that the parent records.
    pub(super) commit: String,
    pub(super) status: Status,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Missing,
    /// Cloned but never checked out. `git status` may not show this.
    Empty,
    CheckedOut {
        is_at_commit: bool,
        has_local_work: bool,
    },
}

/// Returns the directory of the first submodule, at any depth, with uncommitted changes or local
/// commits.
pub(in super::super) fn find_local_work(parent: &Git<'_>) -> Result<Option<PathBuf>> {
    for Submodule { directory, status, .. } in list(parent)? {
        if let Status::CheckedOut { has_local_work, .. } = status {
            if has_local_work {
                return Ok(Some(directory));
            } else if let Some(inner) = find_local_work(&parent.at(&directory))? {
                return Ok(Some(inner));
            }
        }
    }
    Ok(None)
}

/// A file or directory below `path` that is untracked or ignored.
pub(super) fn untracked(git: &Git<'_>, path: &str) -> Result<Option<PathBuf>> {
    let files = git.run(&["ls-files", "--others", "-z", "--", &literal(path)])?;
    Ok(files.split('\0').find(|it| !it.is_empty()).map(|file| git.directory().join(file)))
}

pub(super) fn literal(path: &str) -> String {
    format!(":(literal){path}")
}

/// The direct submodules, except those with `update = none`.
pub(super) fn list(parent: &Git<'_>) -> Result<Vec<Submodule>> {
    let declared =
        |args: &[&str]| parent.query(&[&["config", "--file=.gitmodules"], args].concat());
    let paths =
        declared(&["--null", "--get-regexp", r"^submodule\..*\.path$"])?.unwrap_or_default();
    let mut submodules = Vec::new();
    for (key, path) in paths.split('\0').filter_map(|entry| entry.split_once('\n')) {
        let section = key.strip_suffix(".path").unwrap_or(key).to_owned();
        let key = format!("{section}.update");
        let method = parent.config_value(&key)?.or(declared(&["--get", "--", &key])?);
        if method.as_deref() != Some("none")
            && let Some(commit) = recorded_commit(parent, path)?
        {
            let directory = parent.directory().join(path);
            let status = status(parent, &parent.at(&directory), &commit)?;
            submodules.push(Submodule { section, path: path.into(), directory, commit, status });
        }
    }
    Ok(submodules)
}

/// `None` if the index has no submodule at `path`.
fn recorded_commit(parent: &Git<'_>, path: &str) -> Result<Option<String>> {
    let entries = parent.run(&["ls-files", "--stage", "-z", "--", &literal(path)])?;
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

/// Whether a commit came from the submodule's remote. A commit that is on no remote branch, as
/// after a force-push, counts if the parent once recorded it.
fn is_published(parent: &Git<'_>, git: &Git<'_>, commit: &str) -> Result<bool> {
    if git.is_reachable(commit, &["refs/remotes/", "refs/tags/"])? {
        return Ok(true);
    }
    let find = format!("--find-object={commit}");
    Ok(!parent.run(&["log", "--reflog", "--root", "-m", "-1", "--format=%H", &find])?.is_empty())
}
