//! Appends to or truncates a file in place, so that a process that has it open keeps writing to the
//! same file.

use std::fs::File;
use std::io::{Seek, Write};

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{FileStatus, Kind, PathAt, PathContext, effects};

impl PathAt {
    /// Appends with a single write, so that other processes' lines cannot interleave. A short write
    /// is undone.
    pub(super) fn append(&self, bytes: &[u8]) -> Result<()> {
        let mut file = self.open_in_place()?;
        let written = file.write(bytes).path_context("write", self)?;
        if written < bytes.len() {
            if undo_write(&mut file, written as u64).is_err() {
                effects::record(self.path(), "partly appended to");
            }
            return Err(Errno::NOSPC)
                .context("only a part of the text fits")
                .path_context("write", self);
        }
        effects::record(self.path(), "appended to");
        self.warn_if_unsynced(file.sync_data());
        Ok(())
    }

    pub fn truncate(&self, length: u64) -> Result<()> {
        self.open_in_place()?.set_len(length).path_context("truncate", self)
    }

    fn open_in_place(&self) -> Result<File> {
        let handle = self.open_with(OFlags::WRONLY | OFlags::APPEND).path_context("write", self)?;
        let status = FileStatus::from(rustix::fs::fstat(&handle)?);
        ensure!(status.kind == Kind::RegularFile, "{self} is not a regular file");
        self.ensure_no_foreign_hard_link(&status)?;
        Ok(handle.into())
    }
}

fn undo_write(file: &mut File, written: u64) -> Result<()> {
    let end = file.stream_position()?;
    ensure!(file.metadata()?.len() == end, "another process has written since");
    Ok(file.set_len(end - written)?)
}
