//! Copies of files and of whole folders.

use anyhow::{Context, Result, bail, ensure};
use brine_common::tree::Content;

use super::{Access, Kind, Mode, Place};

impl Place {
    /// Replaces whatever is at `to` in one step. All of the copy gets the owners of `access`, and
    /// its top the mode; what `access` does not say is as in the original. Links stay links.
    pub(crate) fn copy_over(&self, to: &Self, access: &Access) -> Result<()> {
        if ![self.kind()?, to.kind()?].contains(&Some(Kind::Directory)) {
            return self.copy_into(to, access);
        }
        self.ensure_apart(to)?;
        to.replace_with(|draft| self.copy_into(draft, access))
    }

    /// The same a file at a time, so that what else a folder at `to` holds stays.
    pub(crate) fn copy_into(&self, to: &Self, access: &Access) -> Result<()> {
        let status = self.status()?.with_context(|| format!("{self} does not exist"))?;
        let own = Access::of(&status);
        let has_same_owner = access.with_mode(None).changes(&status).is_empty();
        let mode = if has_same_owner || status.kind == Kind::Directory {
            status.mode
        } else {
            Mode(status.mode.0 & !0o6000)
        };
        let given = Access {
            user: access.user.clone().or(own.user),
            group: access.group.clone().or(own.group),
            mode: access.mode.or(Some(mode)),
        };
        match status.kind {
            Kind::RegularFile => to.write(&Content::File(self.open()?), &given),
            Kind::Symlink => to.link(&self.target()?, &given),
            Kind::Directory => {
                self.ensure_apart(to)?;
                if to.status()?.is_none() {
                    to.make_folder(&Access { mode: Some(Mode(0o700)), ..Access::default() })?;
                }
                for child in self.children()? {
                    child.copy_into(&to.child(&child.name)?, &access.with_mode(None))?;
                }
                given.impose(to)
            }
            _ => bail!("{self} is no file, folder or link, and cannot be copied"),
        }
    }

    fn ensure_apart(&self, other: &Self) -> Result<()> {
        let nested = self.path().starts_with(other.path()) || other.path().starts_with(self.path());
        ensure!(!nested, "cannot copy {self} to {other}: one lies in the other");
        Ok(())
    }
}
