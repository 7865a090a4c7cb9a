//! Paths for `mount` and `umount` that no other user can redirect after they have been checked.
//!
//! A path below a directory that another user can write is held open, and passed as its descriptor
//! in `/proc`.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use rustix::fs::{Mode, OFlags, openat};

use super::active::ActiveMount;
use crate::filesystem::{PathAt, SymlinkMode};

pub(super) struct PinnedPath {
    pub(super) argument: String,
    handle: Option<File>,
}

impl PinnedPath {
    pub(super) fn unchecked(argument: &str) -> Self {
        Self { argument: argument.into(), handle: None }
    }

    pub(super) fn new(given: &str) -> Result<Self> {
        let path = Path::new(given);
        let Some((path_at, _)) = PathAt::existing(path, SymlinkMode::Follow)? else {
            ensure!(is_protected(path), "{given} does not exist");
            return Ok(Self::unchecked(given));
        };
        match is_protected(path_at.path()) {
            true if is_protected(path) => Ok(Self::unchecked(given)),
            true => Ok(Self::unchecked(&path_at.to_string())),
            false => Self::held(&path_at),
        }
    }

    /// Holds the parent directory, since a descriptor on the mount would keep it busy. A mount
    /// point cannot be renamed or replaced.
    pub(super) fn for_unmount(mount: &ActiveMount) -> Result<Self> {
        let point = Path::new(&mount.point);
        let Some((parent, name)) =
            point.parent().zip(point.file_name()).filter(|_| !is_protected(point))
        else {
            return Ok(Self::unchecked(&mount.point));
        };
        let mut pinned = Self::held(&PathAt::resolve(parent, SymlinkMode::NoFollow)?)?;
        let directory = pinned.handle.as_ref().context("the directory is not open")?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let entry = openat(directory, name, flags, Mode::empty())?;
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", entry.as_raw_fd()))?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
        ensure!(id.map(str::trim) == Some(&*mount.id), "{} has been moved or covered", mount.point);
        pinned.argument += &format!("/{}", name.display());
        Ok(pinned)
    }

    fn held(path_at: &PathAt) -> Result<Self> {
        let handle = path_at.handle()?;
        ensure!(!handle.metadata()?.is_symlink(), "{path_at} has been replaced by a symlink");
        let process = fs::read_link("/proc/self").context("cannot read /proc/self")?;
        let argument = format!("/proc/{}/fd/{}", process.display(), handle.as_raw_fd());
        Ok(Self { argument, handle: Some(handle) })
    }

    pub(super) fn is_held(&self) -> bool {
        self.handle.is_some()
    }

    /// The flag that stops the program from turning the descriptor back into a path.
    pub(super) fn flag(&self) -> Option<&'static str> {
        self.is_held().then_some("--no-canonicalize")
    }
}

/// Whether only root and this process's user can write the directories above `path`.
fn is_protected(path: &Path) -> bool {
    let mut directories = path.ancestors().skip(1).filter_map(|it| fs::metadata(it).ok());
    directories
        .all(|it| [0, Uid::effective().as_raw()].contains(&it.uid()) && it.mode() & 0o022 == 0)
}
