//! Serializes changes to a path across jobs and processes.
//!
//! A path is locked by locking one byte of a private file, at an offset given by the path's hash. A
//! lock on the user's file or its directory could be held indefinitely by anyone who can read it.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::storage;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, c_int, c_short, off_t};

use super::{PathAt, SymlinkMode};
use crate::Exec;

/// The lock file shared by all root processes, whatever their settings.
const HOST_LOCK_FILE: &str = "/run/brine-edit.lock";

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A lock on one or more paths, released on drop or when the process exits. It is not reentrant.
#[must_use]
pub struct PathLock(File);

impl PathLock {
    /// Waits until the path is free or the job is stopped. The path need not exist.
    pub fn acquire(ctx: &dyn Exec, path: &Path, link: SymlinkMode) -> Result<Self> {
        Self::acquire_all(ctx, &[path], link)
    }

    pub fn acquire_all(ctx: &dyn Exec, paths: &[&Path], link: SymlinkMode) -> Result<Self> {
        let offsets = paths.iter().map(|path| Ok(offset(&resolved(path, link)?)));
        let mut offsets = offsets.collect::<Result<Vec<_>>>()?;
        // Lock in sorted order to avoid deadlock.
        offsets.sort_unstable();
        let lock = Self(open(ctx.data_dir())?);
        for offset in offsets {
            loop {
                match lock.set(libc::F_WRLCK, offset, 1) {
                    Err(Errno::EAGAIN | Errno::EACCES) => ctx.sleep(POLL_INTERVAL)?,
                    set => break set.context("cannot take the lock for changing a file")?,
                }
            }
        }
        Ok(lock)
    }

    fn set(&self, kind: c_int, l_start: off_t, l_len: off_t) -> nix::Result<()> {
        let (l_type, l_whence) = (kind as c_short, libc::SEEK_SET as c_short);
        let range = libc::flock { l_type, l_whence, l_start, l_len, l_pid: 0 };
        fcntl(&self.0, FcntlArg::F_OFD_SETLK(&range)).map(drop)
    }
}

impl Drop for PathLock {
    /// Unlocks explicitly. Closing is not enough, because a child process shares the descriptor
    /// between fork and exec.
    fn drop(&mut self) {
        let _ = self.set(libc::F_UNLCK, 0, 0);
    }
}

/// Opens the lock file. A process that cannot write to `/run` uses its data directory.
fn open(data: &Path) -> Result<File> {
    use std::io::ErrorKind::{NotFound, PermissionDenied, ReadOnlyFilesystem};

    let open = |path: &Path| storage::private_file().create(true).truncate(false).open(path);
    match open(HOST_LOCK_FILE.as_ref()) {
        Err(error) if [NotFound, PermissionDenied, ReadOnlyFilesystem].contains(&error.kind()) => {
            storage::private_dir(data)?;
            let path = data.join("edit.lock");
            open(&path).with_context(|| format!("cannot open {}", path.display()))
        }
        file => file.with_context(|| format!("cannot open {HOST_LOCK_FILE}")),
    }
}

/// Resolves symlinks in `path`. The result stays the same when its missing directories are created.
fn resolved(path: &Path, link: SymlinkMode) -> Result<PathBuf> {
    Ok(match (PathAt::find(path, link)?, path.parent().zip(path.file_name())) {
        (Some(path_at), _) => path_at.path().into(),
        (None, Some((parent, name))) => resolved(parent, SymlinkMode::Follow)?.join(name),
        (None, None) => path.into(),
    })
}

fn offset(path: &Path) -> off_t {
    let hash = blake3::hash(path.as_os_str().as_bytes());
    let number = off_t::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]));
    number & (off_t::MAX >> 1)
}
