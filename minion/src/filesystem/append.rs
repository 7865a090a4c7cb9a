//! Adding to the end of a file in place, so that a process which has it open keeps writing to it.

use std::fs::File;
use std::io::{Seek, Write};

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Doing, Kind, Place, Status, effects};

impl Place {
    /// It is one write, so no other process's lines come in between. A short one is undone.
    pub(super) fn append(&self, bytes: &[u8]) -> Result<()> {
        let handle = self.handle(OFlags::WRONLY | OFlags::APPEND).doing("write", self)?;
        let status = Status::from(rustix::fs::fstat(&handle)?);
        ensure!(status.kind == Kind::RegularFile, "{self} is not a regular file");
        self.ensure_no_foreign_hard_link(&status)?;
        let mut file = File::from(handle);
        let written = file.write(bytes).doing("write", self)?;
        if written < bytes.len() {
            if take_back(&mut file, written as u64).is_err() {
                effects::record(self.path(), "partly appended to");
            }
            return Err(Errno::NOSPC).context("only a part of the text fits").doing("write", self);
        }
        effects::record(self.path(), "appended to");
        self.warn_if_unsynced(file.sync_data());
        Ok(())
    }
}

fn take_back(file: &mut File, written: u64) -> Result<()> {
    let end = file.stream_position()?;
    ensure!(file.metadata()?.len() == end, "another process has written since");
    Ok(file.set_len(end - written)?)
}
