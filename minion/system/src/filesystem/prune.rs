//! Removes empty directories.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use super::{Kind, PathAt, effects};

#[derive(Clone, Copy)]
pub struct Pruning {
    /// Also remove the directories below, deepest first.
    pub recurse: bool,
    /// Keep a directory that was modified within this many days.
    pub older_than: Option<u32>,
    pub dry_run: bool,
}

#[derive(Default)]
pub struct Pruned {
    pub deleted: Vec<String>,
    /// The directories that could not be removed, each with the reason.
    pub errors: Vec<(String, String)>,
}

impl Pruning {
    /// Follows no symlinks.
    pub fn run(self, directory: &PathAt) -> Result<Pruned> {
        let mut pruned = Pruned::default();
        self.prune(directory, &mut pruned).map(|_| pruned)
    }

    /// Returns whether the directory is gone.
    fn prune(self, directory: &PathAt, pruned: &mut Pruned) -> Result<bool> {
        // Read the time first, because removing a child changes it.
        let age = jiff::Timestamp::now().as_second() - directory.metadata()?.mtime();
        let mut is_empty = true;
        for child in directory.children()? {
            let descends = self.recurse && child.kind()? == Some(Kind::Directory);
            is_empty &= descends && self.prune(&child, pruned)?;
        }
        if self.older_than.is_some_and(|days| days > 0 && age <= i64::from(days) * 86_400) {
            return Ok(false);
        }
        let removed = match self.dry_run {
            _ if !is_empty => Err(Errno::NOTEMPTY),
            true => Ok(()),
            false => fs::unlinkat(&directory.directory, &directory.name, AtFlags::REMOVEDIR)
                .inspect(|()| effects::record(directory.path(), "removed")),
        };
        match removed {
            Ok(()) => pruned.deleted.push(directory.to_string()),
            Err(error) => pruned.errors.push((directory.to_string(), error.to_string())),
        }
        Ok(removed.is_ok())
    }
}
