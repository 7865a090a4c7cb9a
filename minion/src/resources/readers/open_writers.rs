//! Detects whether any process on this host has a file open for writing.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sys::statfs::fstatfs;

/// The `libc` crate does not define this on some targets.
const F_SETSIG: c_int = 10;

/// NFS, CIFS and SMB2 also refuse a lease when the server has not delegated the file.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// `file` must be open read-only. The kernel refuses a read lease on a file that has a writer. If
/// leases are unavailable for another reason, this searches the descriptors in `/proc`.
pub(crate) fn has_writer(file: &File) -> bool {
    let is_local = || {
        fstatfs(file).is_ok_and(|it| !NETWORK_FILE_SYSTEMS.contains(&(it.filesystem_type().0 as _)))
    };
    match try_lease(file) {
        Ok(()) => false,
        Err(Errno::EAGAIN) if is_local() => true,
        Err(_) => find_writer(file),
    }
}

/// Takes a read lease and releases it.
fn try_lease(file: &File) -> nix::Result<()> {
    let control = |command, argument: c_int| {
        // SAFETY: the descriptor is open, and each of these commands takes an integer.
        Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }).map(drop)
    };
    // A writer that opens the file during the lease signals this process. Use SIGURG, which is
    // ignored, as the default SIGIO would be fatal.
    control(F_SETSIG, libc::SIGURG)?;
    control(libc::F_SETLEASE, libc::F_RDLCK)?;
    let _ = control(libc::F_SETLEASE, libc::F_UNLCK);
    Ok(())
}

/// Compares paths, because a `stat` of another process's file could hang on a dead mount.
fn find_writer(file: &File) -> bool {
    let Ok(path) = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())) else {
        return false;
    };
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let mut descriptors = entries(Path::new("/proc")).flat_map(|it| entries(&it.path().join("fd")));
    descriptors.any(|link| {
        // The link's own permissions show how the file was opened.
        fs::read_link(link.path()).is_ok_and(|target| target == path)
            && link.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_of_descriptors_finds_a_writer_and_no_reader() {
        let dir = tempfile::tempdir().unwrap();
        let [written, read] = ["written", "read"].map(|name| dir.path().join(name));
        let _writer = File::create(&written).unwrap();
        std::process::Command::new("touch").arg(&read).status().unwrap();
        assert!(find_writer(&File::open(written).unwrap()));
        assert!(!find_writer(&File::open(read).unwrap()));
    }
}
