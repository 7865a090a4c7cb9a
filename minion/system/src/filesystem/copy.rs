//! Copies files and directory trees.

use anyhow::{Context, Result, bail, ensure};
use brine_sls::tree::Content;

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

    fn ensure_not_nested(&self, other: &Self) -> Result<()> {
        let nested = self.path().starts_with(other.path()) || other.path().starts_with(self.path());
        ensure!(!nested, "cannot copy {self} to {other}: one is inside the other");
        Ok(())
    }
}
