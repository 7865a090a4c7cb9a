//! Temporary files and directories that are cleaned up even if their process is killed.
//!
//! Each is locked while in use. Creating one removes the unlocked ones in the same directory.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::unistd::Uid;
use tempfile::{Builder, NamedTempFile, TempDir};

pub const TEMPORARY_PREFIX: &str = ".brine-tmp-";

/// The file that holds the id of the process that a directory was handed over to.
const PID_FILE: &str = ".pid";

/// Creates a temporary file that only its owner can read. Its name ends with `suffix`.
pub fn temporary_file(directory: &Path, suffix: &str) -> Result<NamedTempFile> {
    remove_abandoned(directory, TEMPORARY_PREFIX);
    loop {
        let file = Builder::new().prefix(TEMPORARY_PREFIX).suffix(suffix).tempfile_in(directory);
        let file = file.with_context(|| format!("cannot write in {}", directory.display()))?;
        if try_lock_new(file.as_file()) {
            return Ok(file);
        }
    }
}

/// A directory in the system's temporary directory that only its owner can enter.
pub struct TemporaryDirectory {
    directory: TempDir,
    _lock: File,
}

impl TemporaryDirectory {
    pub fn new() -> Result<Self> {
        remove_abandoned(&std::env::temp_dir(), TEMPORARY_PREFIX);
        loop {
            let private = Permissions::from_mode(0o700);
            let directory = Builder::new().prefix(TEMPORARY_PREFIX).permissions(private).tempdir();
            let directory = directory.context("cannot make a temporary directory")?;
            match File::open(directory.path()) {
                Ok(lock) if try_lock_new(&lock) => return Ok(Self { directory, _lock: lock }),
                Err(error) if directory.path().exists() => {
                    return Err(error).context("cannot open a temporary directory");
                }
                _ => {}
            }
        }
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Keeps the directory at least until process `pid` has exited.
    pub fn hand_over_to(self, pid: u32) -> Result<()> {
        fs::write(self.directory.keep().join(PID_FILE), pid.to_string())
            .context("cannot write in a temporary directory")
    }
}

/// Locks a new entry. Returns false if another process has mistaken it for an abandoned one.
fn try_lock_new(entry: &File) -> bool {
    !matches!(entry.try_lock(), Err(TryLockError::WouldBlock))
        && !entry.metadata().is_ok_and(|it| it.nlink() == 0)
}

/// Removes the files, and this user's directories, whose names begin with `prefix` and that are not
/// in use.
pub fn remove_abandoned(directory: &Path, prefix: &str) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
            // A failed removal is retried next time.
            let _ = remove_if_abandoned(&entry.path());
        }
    }
}

fn remove_if_abandoned(path: &Path) -> Result<()> {
    let entry = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    entry.try_lock()?;
    let metadata = entry.metadata()?;
    if !metadata.is_dir() {
        return Ok(fs::remove_file(path)?);
    } else if metadata.uid() != Uid::effective().as_raw() {
        return Ok(());
    }
    let pid = fs::read_to_string(path.join(PID_FILE)).ok().and_then(|it| it.parse::<u32>().ok());
    if !pid.is_some_and(|pid| Path::new(&format!("/proc/{pid}")).exists()) {
        fs::remove_dir_all(path)?;
    }
    Ok(())
}
