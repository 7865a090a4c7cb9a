//! Handles the submodules that a new parent commit adds or removes, which `git checkout` does not
//! do.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use brine_system::git::Git;

use super::Submodules;
use super::status::{Status, Submodule, list, literal, untracked};

impl Submodules<'_> {
    /// Deletes the checkouts of the submodules that `commit` does not have, and calls `check_out`.
    /// If that fails, they are checked out again.
    pub(in super::super) fn move_parent(
        &mut self,
        parent: &Git<'_>,
        commit: &str,
        check_out: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (wanted, current) = (paths_in(parent, commit)?, list(parent)?);
        let mut added = wanted.iter().filter(|path| current.iter().all(|it| it.path != **path));
        let dropped = current.iter().filter(|it| it.status != Status::Missing);
        let dropped = Vec::from_iter(dropped.filter(|it| !wanted.contains(&it.path)));
        if !self.may_delete {
            added.try_for_each(|path| ensure_path_is_free(parent, path))?;
            dropped.iter().try_for_each(|it| ensure_no_local_work(parent, it))?;
        }
        let before = self.removed.len();
        for submodule in &dropped {
            if !self.test {
                delete_checkout(parent, submodule)?;
            }
            self.removed.push(submodule.directory.clone());
        }
        let result = check_out();
        if result.is_err() && dropped.iter().all(|it| self.restore(parent, it).is_ok()) {
            self.removed.truncate(before);
        }
        result
    }

    fn restore(&self, parent: &Git<'_>, submodule: &Submodule) -> Result<()> {
        self.register(parent, submodule)?;
        super::check_out(parent, submodule, true)?;
        let git = parent.at(&submodule.directory);
        list(&git)?.iter().try_for_each(|inner| self.restore(&git, inner))
    }

    /// Empties the submodule's directory if that is allowed, because git clones only into an empty
    /// one.
    pub(super) fn clear_directory(&self, parent: &Git<'_>, submodule: &Submodule) -> Result<()> {
        let first = fs::read_dir(&submodule.directory).into_iter().flatten().flatten().next();
        match first {
            Some(file) if !self.may_delete => {
                Err(obstruction_error(&file.path(), &submodule.directory))
            }
            Some(_) if !self.test => delete_checkout(parent, submodule),
            _ => Ok(()),
        }
    }
}

/// The paths of the submodules of a commit.
fn paths_in(git: &Git<'_>, commit: &str) -> Result<BTreeSet<String>> {
    // `-d` leaves out files, and keeps submodules.
    let entries = git.run(&["ls-tree", "-r", "-d", "-z", commit])?;
    let links = entries.split('\0').filter_map(|it| it.strip_prefix("160000 ")?.split_once('\t'));
    Ok(links.map(|(_, path)| path.to_owned()).collect())
}

fn ensure_path_is_free(parent: &Git<'_>, path: &str) -> Result<()> {
    let directory = parent.directory().join(path);
    match untracked(parent, path)? {
        Some(file) if !directory.join(".git").exists() => Err(obstruction_error(&file, &directory)),
        _ => Ok(()),
    }
}

fn obstruction_error(file: &Path, submodule: &Path) -> anyhow::Error {
    anyhow::anyhow!(
        "{} is in the way of the submodule {}; `force_reset: True` deletes it",
        file.display(),
        submodule.display()
    )
}

fn ensure_no_local_work(parent: &Git<'_>, submodule: &Submodule) -> Result<()> {
    let (git, shown) = (parent.at(&submodule.directory), submodule.directory.display());
    let Status::CheckedOut { has_local_work, .. } = submodule.status else { return Ok(()) };
    ensure!(
        !has_local_work,
        "the submodule {shown} is to be removed, and has local changes; `force_reset: True` \
         discards them"
    );
    // Git does not look for untracked files in the directory of a submodule.
    let inner = list(&git)?;
    let is_checked =
        |path: &String| inner.iter().any(|it| it.path == *path && it.status != Status::Missing);
    let unchecked = paths_in(&git, "HEAD")?.into_iter().filter(|path| !is_checked(path));
    let mut unexpected_files =
        unchecked.flat_map(|path| fs::read_dir(git.directory().join(path))).flatten();
    if let Some(file) =
        untracked(&git, ".")?.or(unexpected_files.next().transpose()?.map(|it| it.path()))
    {
        bail!(
            "the submodule {shown} is to be removed, and has the untracked or ignored file {}; \
             `force_reset: True` deletes it",
            file.display()
        );
    }
    inner.iter().try_for_each(|it| ensure_no_local_work(&git, it))
}

/// Deletes a submodule's working copy. Its repository, with its branches and stashes, stays in the
/// parent's `.git`.
fn delete_checkout(parent: &Git<'_>, submodule: &Submodule) -> Result<()> {
    let path = literal(&submodule.path);
    parent.run(&["submodule", "absorbgitdirs", "--", &path])?;
    parent.run(&["submodule", "deinit", "--force", "--", &path])?;
    let is_empty = fs::read_dir(&submodule.directory).into_iter().flatten().next().is_none();
    ensure!(is_empty, "git could not delete the files in {}", submodule.directory.display());
    Ok(())
}
