//! The functions that make, move and remove files, and set their owners and modes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_common::tree::Content;
use brine_wire::value::Value;

use crate::filesystem::{Absolute, Access, Kind, Link, Mode, PathLock, Place};
use crate::functions::HostFunction;

pub(in crate::functions) const FUNCTIONS: &[HostFunction] = functions! {
    /// Makes a folder and those above it, unless it exists.
    fn mkdir(dir_path: Absolute, user: Option<String>, group: Option<String>, mode: Option<Mode>) {
        Place::make_way(&dir_path.join("*"), &access(user, group, mode)?)?;
        true
    }

    /// Makes the folders above a path, and the path too if it ends with a slash.
    fn makedirs(path: String, user: Option<String>, group: Option<String>, mode: Option<Mode>) {
        Place::make_way(&Absolute::try_from(path + "*")?, &access(user, group, mode)?)?;
        Value::Null
    }

    /// Removes a file, a link or a whole folder, and answers whether there was one.
    fn remove(path: Absolute) with work {
        let _lock = PathLock::acquire(work, &path, Link::Itself)?;
        let found = Place::existing(&path, Link::Itself)?;
        found.map(|(place, _)| place.remove()).transpose()?.is_some()
    }

    /// Copies a file, or with `recurse` a folder, with its owner and mode.
    fn copy(
        src: Absolute,
        dst: Absolute,
        #[serde(default)] recurse: bool,
        #[serde(default)] remove_existing: bool,
    ) with work {
        let _lock = PathLock::acquire(work, &dst, Link::Followed)?;
        let (from, to) = (existing(&src, Link::Followed)?, Place::of(&dst, Link::Followed)?);
        let has_folder = [from.kind()?, to.kind()?].contains(&Some(Kind::Directory));
        ensure!(recurse || !has_folder, "to copy from or onto a folder, pass recurse=True");
        match remove_existing {
            true => from.copy_over(&to, &Access::default())?,
            false => from.copy_into(&to, &Access::default())?,
        }
        true
    }

    /// Gives a file or a folder another name on the same file system.
    fn rename(src: Absolute, dst: Absolute) with work {
        let _lock = PathLock::acquire_all(work, &[&src, &dst], Link::Itself)?;
        existing(&src, Link::Itself)?.rename(&Place::of(&dst, Link::Itself)?)?;
        true
    }

    /// Makes `path` a link to `src`. `force` or `atomic` lets it replace a file or another link.
    fn symlink(
        src: String,
        path: Absolute,
        #[serde(default)] force: bool,
        #[serde(default)] atomic: bool,
    ) with work {
        let _lock = PathLock::acquire(work, &path, Link::Itself)?;
        let place = Place::of(&path, Link::Itself)?;
        if !place.target().is_ok_and(|target| target == Path::new(&src)) {
            let kind = place.kind()?;
            ensure!(kind != Some(Kind::Directory), "{path} is a folder");
            ensure!(kind.is_none() || force || atomic, "{path} exists; pass force=True");
            place.link(src.as_ref(), &Access::default())?;
        }
        true
    }

    /// Sets the user and the group of a path. One that is empty is left.
    fn chown(path: Absolute, user: Option<String>, group: Option<String>) with work {
        let _lock = PathLock::acquire(work, &path, Link::Followed)?;
        access(user, group, None)?.impose(&existing(&path, Link::Followed)?)?;
        Value::Null
    }

    /// Sets the group of a path.
    fn chgrp(path: Absolute, group: String) with work {
        let _lock = PathLock::acquire(work, &path, Link::Followed)?;
        access(None, Some(group), None)?.impose(&existing(&path, Link::Followed)?)?;
        Value::Null
    }

    /// Sets the mode of a path, and answers with it.
    fn set_mode(path: Absolute, mode: Mode) with work {
        let _lock = PathLock::acquire(work, &path, Link::Followed)?;
        access(None, None, Some(mode))?.impose(&existing(&path, Link::Followed)?)?;
        mode.to_string()
    }

    /// Makes an empty file if there is none, and sets its times, by default to now.
    fn touch(name: Absolute, atime: Option<i64>, mtime: Option<i64>) with work {
        let _lock = PathLock::acquire(work, &name, Link::Followed)?;
        let place = Place::of(&name, Link::Followed)?;
        if place.status()?.is_none() {
            place.write(&Content::Bytes([].into()), &Access::default())?;
        }
        place.set_times(atime, mtime)?;
        true
    }
};

fn access(user: Option<String>, group: Option<String>, mode: Option<Mode>) -> Result<Access> {
    let access = Access::new(user.as_deref(), group.as_deref(), mode)?;
    access.verify().map(|()| access)
}

fn existing(path: &Absolute, link: Link) -> Result<Place> {
    Ok(Place::existing(path, link)?.with_context(|| format!("{path} does not exist"))?.0)
}
