//! Opens a pseudoterminal for a child's output.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;

use nix::libc;

/// Returns the end to read from, which does not block, and the end for the child.
pub(super) fn open() -> io::Result<(OwnedFd, OwnedFd)> {
    let open = |path: &OsStr, flags| {
        File::options().read(true).write(true).custom_flags(libc::O_NOCTTY | flags).open(path)
    };
    let reader = open("/dev/ptmx".as_ref(), libc::O_NONBLOCK)?;
    let (descriptor, mut name) = (reader.as_raw_fd(), [0_u8; 64]);
    // SAFETY: the descriptor is open, and `name` has the length that is passed with it.
    let is_ready = unsafe {
        libc::unlockpt(descriptor) == 0
            && libc::ptsname_r(descriptor, name.as_mut_ptr().cast(), name.len()) == 0
    };
    if !is_ready {
        return Err(io::Error::last_os_error());
    }
    let name = CStr::from_bytes_until_nul(&name).map_err(io::Error::other)?;
    let writer = open(OsStr::from_bytes(name.to_bytes()), 0)?;
    Ok((reader.into(), writer.into()))
}
