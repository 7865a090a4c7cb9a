//! `file.*` functions that create, move and remove files, and set owners and modes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_sls::tree::Content;
use brine_system::filesystem::{AbsolutePath, Access, Kind, Mode, PathAt, PathLock, SymlinkMode};
use brine_wire::value::Value;

use crate::exec::functions;

functions! {
    /// Creates a directory and its parents, unless it exists.
    "file.mkdir"(
        _,
        dir_path: AbsolutePath,
        user: Option<String>,
        group: Option<String>,
        mode: Option<Mode>,
    ) {
        PathAt::create_parents(&dir_path.join("*"), &access(user, group, mode)?)?;
        Ok(true)
    }

    /// Creates the parent directories of a path, and the path too if it ends with a slash.
    "file.makedirs"(_, path: String, user: Option<String>, group: Option<String>, mode: Option<Mode>) {
        PathAt::create_parents(&AbsolutePath::try_from(path + "*")?, &access(user, group, mode)?)?;
        Ok(Value::Null)
    }

    /// Removes a file, a link or a whole directory, and returns whether there was one.
    "file.remove"(ctx, path: AbsolutePath) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::NoFollow)?;
        let found = PathAt::existing(&path, SymlinkMode::NoFollow)?;
        Ok(found.map(|(path_at, _)| path_at.remove()).transpose()?.is_some())
    }

    /// Copies a file, or with `recurse` a directory, with its owner and mode.
    "file.copy"(
        ctx,
        src: AbsolutePath,
        dst: AbsolutePath,
        #[serde(default)] recurse: bool,
        #[serde(default)] remove_existing: bool,
    ) {
        let _lock = PathLock::acquire(ctx, &dst, SymlinkMode::Follow)?;
        let (from, to) = (existing(&src, SymlinkMode::Follow)?, PathAt::resolve(&dst, SymlinkMode::Follow)?);
        let has_dir = [from.kind()?, to.kind()?].contains(&Some(Kind::Directory));
        ensure!(recurse || !has_dir, "to copy from or onto a directory, pass recurse=True");
        match remove_existing {
            true => from.copy_over(&to, &Access::default())?,
            false => from.copy_into(&to, &Access::default())?,
        }
        Ok(true)
    }

    /// Renames a file or a directory within one file system.
    "file.rename"(ctx, src: AbsolutePath, dst: AbsolutePath) {
        let _lock = PathLock::acquire_all(ctx, &[&src, &dst], SymlinkMode::NoFollow)?;
        existing(&src, SymlinkMode::NoFollow)?.rename(&PathAt::resolve(&dst, SymlinkMode::NoFollow)?)?;
        Ok(true)
    }

    /// Makes `path` a link to `src`. `force` or `atomic` lets it replace a file or another link.
    "file.symlink"(
        ctx,
        src: String,
        path: AbsolutePath,
        #[serde(default)] force: bool,
        #[serde(default)] atomic: bool,
    ) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::NoFollow)?;
        let path_at = PathAt::resolve(&path, SymlinkMode::NoFollow)?;
        if !path_at.read_link().is_ok_and(|target| target == Path::new(&src)) {
            let kind = path_at.kind()?;
            ensure!(kind != Some(Kind::Directory), "{path} is a directory");
            ensure!(kind.is_none() || force || atomic, "{path} exists; pass force=True");
            path_at.create_symlink(src.as_ref(), &Access::default())?;
        }
        Ok(true)
    }

    /// Sets the user and the group of a path. An empty value is left unchanged.
    "file.chown"(ctx, path: AbsolutePath, user: Option<String>, group: Option<String>) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
        access(user, group, None)?.apply(&existing(&path, SymlinkMode::Follow)?)?;
        Ok(Value::Null)
    }

    /// Sets the group of a path.
    "file.chgrp"(ctx, path: AbsolutePath, group: String) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
        access(None, Some(group), None)?.apply(&existing(&path, SymlinkMode::Follow)?)?;
        Ok(Value::Null)
    }

    /// Sets the mode of a path, and returns it.
    "file.set_mode"(ctx, path: AbsolutePath, mode: Mode) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
        access(None, None, Some(mode))?.apply(&existing(&path, SymlinkMode::Follow)?)?;
        Ok(mode.to_string())
    }

    /// Creates an empty file if there is none, and sets its times, by default to now.
    "file.touch"(ctx, name: AbsolutePath, atime: Option<i64>, mtime: Option<i64>) {
        let _lock = PathLock::acquire(ctx, &name, SymlinkMode::Follow)?;
        let path_at = PathAt::resolve(&name, SymlinkMode::Follow)?;
        if path_at.status()?.is_none() {
            path_at.write(&Content::Bytes([].into()), &Access::default())?;
        }
        path_at.set_times(atime, mtime)?;
        Ok(true)
    }
}

fn access(user: Option<String>, group: Option<String>, mode: Option<Mode>) -> Result<Access> {
    let access = Access::new(user.as_deref(), group.as_deref(), mode)?;
    access.verify().map(|()| access)
}

fn existing(path: &AbsolutePath, link: SymlinkMode) -> Result<PathAt> {
    Ok(PathAt::existing(path, link)?.with_context(|| format!("{path} does not exist"))?.0)
}
