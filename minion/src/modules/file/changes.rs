//! `file.*` functions that create, move and remove files, and set owners and modes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_sls::tree::Content;
use brine_wire::value::Value;

use crate::filesystem::{AbsolutePath, Access, Kind, Mode, PathAt, PathLock, SymlinkMode};
use crate::modules::HostFunction;

pub(in crate::modules) const FUNCTIONS: &[HostFunction] = functions! {
    /// Creates a directory and its parents, unless it exists.
    fn mkdir(dir_path: AbsolutePath, user: Option<String>, group: Option<String>, mode: Option<Mode>) {
        PathAt::create_parents(&dir_path.join("*"), &access(user, group, mode)?)?;
        true
    }

    /// Creates the parent directories of a path, and the path too if it ends with a slash.
    fn makedirs(path: String, user: Option<String>, group: Option<String>, mode: Option<Mode>) {
        PathAt::create_parents(&AbsolutePath::try_from(path + "*")?, &access(user, group, mode)?)?;
        Value::Null
    }

    /// Removes a file, a link or a whole directory, and returns whether there was one.
    fn remove(path: AbsolutePath) with ctx {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::NoFollow)?;
        let found = PathAt::existing(&path, SymlinkMode::NoFollow)?;
        found.map(|(path_at, _)| path_at.remove()).transpose()?.is_some()
    }

    /// Copies a file, or with `recurse` a directory, with its owner and mode.
    fn copy(
        src: AbsolutePath,
        dst: AbsolutePath,
        #[serde(default)] recurse: bool,
        #[serde(default)] remove_existing: bool,
    ) with ctx {
        let _lock = PathLock::acquire(ctx, &dst, SymlinkMode::Follow)?;
        let (from, to) = (existing(&src, SymlinkMode::Follow)?, PathAt::resolve(&dst, SymlinkMode::Follow)?);
        let has_dir = [from.kind()?, to.kind()?].contains(&Some(Kind::Directory));
        ensure!(recurse || !has_dir, "to copy from or onto a directory, pass recurse=True");
        match remove_existing {
            true => from.copy_over(&to, &Access::default())?,
            false => from.copy_into(&to, &Access::default())?,
        }
        true
    }

    /// Renames a file or a directory within one file system.
    fn rename(src: AbsolutePath, dst: AbsolutePath) with ctx {
        let _lock = PathLock::acquire_all(ctx, &[&src, &dst], SymlinkMode::NoFollow)?;
        existing(&src, SymlinkMode::NoFollow)?.rename(&PathAt::resolve(&dst, SymlinkMode::NoFollow)?)?;
        true
    }

    /// Makes `path` a link to `src`. `force` or `atomic` lets it replace a file or another link.
    fn symlink(
        src: String,
        path: AbsolutePath,
        #[serde(default)] force: bool,
        #[serde(default)] atomic: bool,
    ) with ctx {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::NoFollow)?;
        let path_at = PathAt::resolve(&path, SymlinkMode::NoFollow)?;
        if !path_at.read_link().is_ok_and(|target| target == Path::new(&src)) {
            let kind = path_at.kind()?;
            ensure!(kind != Some(Kind::Directory), "{path} is a directory");
            ensure!(kind.is_none() || force || atomic, "{path} exists; pass force=True");
            path_at.create_symlink(src.as_ref(), &Access::default())?;
        }
        true
    }

    /// Sets the user and the group of a path. An empty value is left unchanged.
    fn chown(path: AbsolutePath, user: Option<String>, group: Option<String>) with ctx {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
        access(user, group, None)?.apply(&existing(&path, SymlinkMode::Follow)?)?;
        Value::Null
    }

    /// Sets the group of a path.
    fn chgrp(path: AbsolutePath, group: String) with ctx {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
        access(None, Some(group), None)?.apply(&existing(&path, SymlinkMode::Follow)?)?;
        Value::Null
    }

    /// Sets the mode of a path, and returns it.
    fn set_mode(path: AbsolutePath, mode: Mode) with ctx {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
        access(None, None, Some(mode))?.apply(&existing(&path, SymlinkMode::Follow)?)?;
        mode.to_string()
    }

    /// Creates an empty file if there is none, and sets its times, by default to now.
    fn touch(name: AbsolutePath, atime: Option<i64>, mtime: Option<i64>) with ctx {
        let _lock = PathLock::acquire(ctx, &name, SymlinkMode::Follow)?;
        let path_at = PathAt::resolve(&name, SymlinkMode::Follow)?;
        if path_at.status()?.is_none() {
            path_at.write(&Content::Bytes([].into()), &Access::default())?;
        }
        path_at.set_times(atime, mtime)?;
        true
    }
};

fn access(user: Option<String>, group: Option<String>, mode: Option<Mode>) -> Result<Access> {
    let access = Access::new(user.as_deref(), group.as_deref(), mode)?;
    access.verify().map(|()| access)
}

fn existing(path: &AbsolutePath, link: SymlinkMode) -> Result<PathAt> {
    Ok(PathAt::existing(path, link)?.with_context(|| format!("{path} does not exist"))?.0)
}
