//! `file.*` functions that create, move and remove files, and set owners and modes.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_sls::tree::Content;
use brine_system::filesystem::{
    AbsolutePath, Access, Kind, Mode, Node, NodeType, PathAt, PathLock, Pruned, Pruning,
    SymlinkMode,
};
use brine_wire::value::{Value, json};

use super::existing;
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

    /// Removes a file, a link or a whole directory, and returns whether there was one. `force` has
    /// no effect.
    "file.remove"(ctx, path: AbsolutePath, #[serde(rename = "force")] _force: Option<bool>) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::NoFollow)?;
        let found = PathAt::existing(&path, SymlinkMode::NoFollow)?;
        Ok(found.map(|(path_at, _)| path_at.remove()).transpose()?.is_some())
    }

    /// Removes an empty directory, and with `recurse` the empty ones below it. Returns whether all
    /// were removed, or with `verbose` the details.
    "file.rmdir"(
        _,
        path: AbsolutePath,
        #[serde(default)] recurse: bool,
        #[serde(default)] verbose: bool,
        older_than: Option<u32>,
    ) {
        let directory = existing(&path, SymlinkMode::NoFollow)?;
        ensure!(directory.kind()? == Some(Kind::Directory), "{path} is not a directory");
        let pruning = Pruning { recurse, older_than, dry_run: false };
        let Pruned { deleted, errors } = pruning.run(&directory)?;
        let result = errors.is_empty() && (recurse || !deleted.is_empty());
        Ok(match verbose {
            true => json!({"deleted": deleted, "errors": errors, "result": result}),
            false => result.into(),
        })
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

    /// Moves a file or a directory, into `dst` if that is a directory. It may be on another file
    /// system, unless `disallow_copy_and_unlink` is set.
    "file.move"(
        ctx,
        src: AbsolutePath,
        dst: AbsolutePath,
        #[serde(default)] disallow_copy_and_unlink: bool,
    ) {
        let is_into = dst.is_dir() && !disallow_copy_and_unlink;
        let mut path = dst.to_path_buf();
        path.extend(src.file_name().filter(|_| is_into));
        let _lock = PathLock::acquire_all(ctx, &[&src, &path], SymlinkMode::NoFollow)?;
        let from = existing(&src, SymlinkMode::NoFollow)?;
        let to = PathAt::resolve(&path, SymlinkMode::NoFollow)?;
        if disallow_copy_and_unlink {
            return from.rename(&to).map(|()| json!(true));
        }
        let may_replace = !is_into && from.kind()? != Some(Kind::Directory);
        ensure!(may_replace || to.status()?.is_none(), "{to} exists");
        from.move_over(&to)?;
        Ok(json!({"result": true, "comment": format!("'{src}' moved to '{dst}'")}))
    }

    /// Makes the new `path` a hard link to `src`.
    "file.link"(ctx, src: AbsolutePath, path: AbsolutePath) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::NoFollow)?;
        let link = PathAt::resolve(&path, SymlinkMode::NoFollow)?;
        ensure!(link.status()?.is_none(), "{path} exists");
        link.create_hard_link(&existing(&src, SymlinkMode::Follow)?)?;
        Ok(true)
    }

    /// Creates a named pipe (p), a character device (c) or a block device (b), and its parents.
    "file.mknod"(
        ctx,
        name: AbsolutePath,
        ntype: NodeType,
        #[serde(default)] major: u32,
        #[serde(default)] minor: u32,
        user: Option<String>,
        group: Option<String>,
        mode: Option<Mode>,
    ) {
        let _lock = PathLock::acquire(ctx, &name, SymlinkMode::NoFollow)?;
        let (node, access) = (Node { node_type: ntype, major, minor }, access(user, group, mode)?);
        PathAt::create_parents(&name, &access.with_mode(None))?;
        node.create(&PathAt::resolve(&name, SymlinkMode::NoFollow)?, &access)?;
        let changes = json!({"new": format!("{} {name} created.", node.label())});
        Ok(json!({"name": name.to_string(), "changes": changes, "comment": "", "result": true}))
    }

    /// Cuts or extends a file to `length` bytes, in place.
    "file.truncate"(ctx, path: AbsolutePath, length: u64) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
        existing(&path, SymlinkMode::Follow)?.truncate(length)?;
        Ok(Value::Null)
    }

    /// Makes `path` a link to `src`. `force` or `atomic` lets it replace a file or another link.
    /// `follow_symlinks` has no effect.
    "file.symlink"(
        ctx,
        src: String,
        path: AbsolutePath,
        #[serde(default)] force: bool,
        #[serde(default)] atomic: bool,
        #[serde(rename = "follow_symlinks")] _follow_symlinks: Option<bool>,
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

    /// Like file.chown, but changes a symlink instead of its target.
    "file.lchown"(ctx, path: AbsolutePath, user: Option<String>, group: Option<String>) {
        let _lock = PathLock::acquire(ctx, &path, SymlinkMode::NoFollow)?;
        access(user, group, None)?.apply(&existing(&path, SymlinkMode::NoFollow)?)?;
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
