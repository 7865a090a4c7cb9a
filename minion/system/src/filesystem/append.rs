//! Appends to a file in place, so that a process that has it open keeps writing to the same file.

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
        let handle = self.open_with(OFlags::WRONLY | OFlags::APPEND).path_context("write", self)?;
        let status = FileStatus::from(rustix::fs::fstat(&handle)?);
        ensure!(status.kind == Kind::RegularFile, "{self} is not a regular file");
        self.ensure_no_foreign_hard_link(&status)?;
        let mut file = File::from(handle);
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
}

fn undo_write(file: &mut File, written: u64) -> Result<()> {
    let end = file.stream_position()?;
    ensure!(file.metadata()?.len() == end, "another process has written since");
    Ok(file.set_len(end - written)?)
}
