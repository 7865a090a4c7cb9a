//! Creates many files quickly. Each appears atomically, but none is durable before
//! [`PathAt::sync_file_system`].

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{self, AtFlags, OFlags};

use super::{Access, Mode, PathAt, PathContext};

impl PathAt {
    /// `modified` is in seconds since the Unix epoch.
    pub(crate) fn write_unsynced(
        &self,
        data: &mut dyn Read,
        access: &Access,
        modified: Option<i64>,
    ) -> Result<()> {
        self.replace_unsynced(|new| {
            let file = new.open_with(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL);
            let mut file = File::from(file.path_context("write", self)?);
            io::copy(data, &mut file).path_context("write", self)?;
            // The descriptor is used, because the directory's owner could swap the name for a file
            // that would then get a set-id bit.
            let (uid, gid) = access.ids()?;
            fchown(&file, uid, gid).path_context("change the owner of", self)?;
            let Mode(mode) = access.mode.unwrap_or_else(Mode::for_new_file);
            fs::fchmod(&file, fs::Mode::from_raw_mode(mode))
                .path_context("change the mode of", self)?;
            modified.map_or(Ok(()), |_| new.set_times(modified, modified))
        })
    }

    pub(crate) fn symlink_unsynced(&self, target: &Path, access: &Access) -> Result<()> {
        self.replace_unsynced(|new| {
            fs::symlinkat(target, &new.directory, &new.name).path_context("make the link", self)?;
            access.apply(new)
        })
    }

    /// If `target` is a symlink, this links the symlink itself.
    pub(crate) fn hard_link_unsynced(&self, target: &Self) -> Result<()> {
        self.replace_unsynced(|new| {
            fs::linkat(&target.directory, &target.name, &new.directory, &new.name, AtFlags::empty())
                .path_context("make the link", self)
        })
    }

    fn replace_unsynced(&self, make: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let hash = blake3::hash(self.name.as_bytes()).to_hex();
        let new = self.sibling(format!(".brine-{}~", &hash[..16]));
        new.remove()?;
        let replaced = make(&new).and_then(|()| {
            fs::renameat(&new.directory, &new.name, &self.directory, &self.name)
                .path_context("replace", self)
        });
        // The name also remains if both were links to one file.
        replaced.and(new.remove())
    }

    /// Syncs the file system that has this directory.
    pub(crate) fn sync_file_system(&self) -> Result<()> {
        self.open_with(OFlags::DIRECTORY).and_then(fs::syncfs).path_context("sync", self)
    }
}
