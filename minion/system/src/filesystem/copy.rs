//! Copies and moves files and directory trees.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail, ensure};
use brine_sls::tree::Content;
use rustix::fs::fstat;
use rustix::io::Errno;

use super::{Access, Kind, Mode, PathAt};

impl PathAt {
    /// Atomically replaces `to` with a copy. Every copied entry gets the owners in `access`, and
    /// the top one also gets its mode; the rest is as in the original. Symlinks are copied as
    /// symlinks.
    pub fn copy_over(&self, to: &Self, access: &Access) -> Result<()> {
        if ![self.kind()?, to.kind()?].contains(&Some(Kind::Directory)) {
            return self.copy_into(to, access);
        }
        self.ensure_not_nested(to)?;
        to.replace_with(|temp_file| self.copy_into(temp_file, access))
    }

    /// Like [`copy_over`](Self::copy_over), but copies file by file, so other entries in a
    /// directory at `to` are kept.
    pub fn copy_into(&self, to: &Self, access: &Access) -> Result<()> {
        let status = self.status()?.with_context(|| format!("{self} does not exist"))?;
        let original = Access::from_status(&status);
        let has_same_owner = access.with_mode(None).changes(&status).is_empty();
        let mode = if has_same_owner || status.kind == Kind::Directory {
            status.mode
        } else {
            Mode(status.mode.0 & !0o6000)
        };
        let target_access = Access {
            user: access.user.clone().or(original.user),
            group: access.group.clone().or(original.group),
            mode: access.mode.or(Some(mode)),
        };
        match status.kind {
            Kind::RegularFile => to.write(&Content::File(self.open()?), &target_access),
            Kind::Symlink => to.create_symlink(&self.read_link()?, &target_access),
            Kind::Directory => {
                self.ensure_not_nested(to)?;
                if to.status()?.is_none() {
                    to.create_directory(&Access { mode: Some(Mode(0o700)), ..Access::default() })?;
                }
                for child in self.children()? {
                    child.copy_into(&to.child(&child.name)?, &access.with_mode(None))?;
                }
                target_access.apply(to)
            }
            _ => bail!("{self} is not a file, directory or link, and cannot be copied"),
        }
    }

    /// Moves this entry to `to`, replacing whatever is there. Between file systems it is copied
    /// with its owners, modes and times, and removed only when the copy is complete.
    pub fn move_over(&self, to: &Self) -> Result<()> {
        self.ensure_not_nested(to)?;
        let target = self.clone().follow_symlink().ok().flatten();
        ensure!(
            !self.is_same_entry(to) && !target.is_some_and(|it| it.is_same_entry(to)),
            "cannot move {self} to {to}: they are the same file"
        );
        if self.is_hard_link_of(to)? {
            // Renaming would leave both names.
            return self.remove();
        }
        let Err(error) = self.rename(to) else { return Ok(()) };
        match error.downcast_ref::<Errno>().copied() {
            Some(Errno::XDEV) => {
                self.copy_over(to, &Access::default())?;
                self.copy_times(to)?;
                self.remove()
            }
            Some(Errno::NOTEMPTY | Errno::EXIST | Errno::ISDIR | Errno::NOTDIR) => {
                to.remove().and_then(|()| self.rename(to))
            }
            _ => Err(error),
        }
    }

    /// A bind mount gives one entry several paths.
    fn is_same_entry(&self, other: &Self) -> bool {
        let parent = |it: &Self| fstat(&it.directory).ok().map(|it| (it.st_dev, it.st_ino));
        self.name == other.name && parent(self) == parent(other)
    }

    fn copy_times(&self, to: &Self) -> Result<()> {
        let original = self.metadata()?;
        if original.is_dir() {
            for child in self.children()? {
                child.copy_times(&to.child(&child.name)?)?;
            }
        }
        to.set_times(Some(original.atime()), Some(original.mtime()))
    }

    fn ensure_not_nested(&self, other: &Self) -> Result<()> {
        let nested = self.path().starts_with(other.path()) || other.path().starts_with(self.path());
        ensure!(!nested, "cannot copy or move {self} to {other}: one is inside the other");
        Ok(())
    }
}
