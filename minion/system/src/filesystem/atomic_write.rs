//! A temporary file that is written next to its destination and atomically renamed over it.
//!
//! Its name starts with a dot and ends with a tilde, so that sudo, cron, apt, logrotate and globs
//! such as `*.conf` ignore it.
//!
//! A file that is a mount point, such as `/etc/hosts` in a container, cannot be renamed over, and is
//! overwritten in place.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brine_sls::tree::Content;
use rustix::fs::{self, AtFlags, FallocateFlags, OFlags, XattrFlags};
use rustix::io::Errno;

use super::content::copy_content;
use super::{Access, FileStatus, Kind, Mode, PathAt, PathContext, SymlinkMode, effects};

/// How many numbered temporary names a directory has. A writer takes the first one that no live
/// writer has locked, which also removes files left by a crash.
const MAX_NAMES: usize = 256;

/// How many names after its own a writer also cleans up, in case several jobs were writing during a
/// crash.
const LOOK_AHEAD: usize = 16;

const ACL: &[u8] = b"system.posix_acl_access";

/// Extended attributes that sign the old content or grant it privileges.
const DROPPED_ATTRIBUTES: [&[u8]; 3] = [b"security.ima", b"security.evm", b"security.capability"];

/// Linux's size limit for one extended attribute, and for the list of their names.
const MAX_ATTRIBUTE_BYTES: usize = 64 * 1024;

/// A temporary file that only its writer can read. It is removed on drop.
pub struct TempFile<'a> {
    file: File,
    location: PathAt,
    destination: &'a PathAt,
    /// False if the destination's directory is read-only, and the file is in the temporary one.
    is_beside: bool,
}

impl<'a> TempFile<'a> {
    pub fn new(path_at: &'a PathAt, content: &Content) -> Result<Self> {
        let created = Self::create_locked(path_at, path_at).or_else(|error| {
            if !is_errno(&error, Errno::ROFS) || path_at.open_with(OFlags::WRONLY).is_err() {
                return Err(error);
            }
            let elsewhere = std::env::temp_dir().join("brine");
            let elsewhere = PathAt::resolve(&elsewhere, SymlinkMode::NoFollow)?;
            let mut temp_file = Self::create_locked(&elsewhere, path_at)?;
            temp_file.is_beside = false;
            Ok(temp_file)
        });
        let mut temp_file = created.path_context("write", path_at)?;
        copy_content(content, &mut temp_file.file).path_context("write", path_at)?;
        Ok(temp_file)
    }

    fn create_locked(beside: &PathAt, destination: &'a PathAt) -> Result<Self> {
        let name = |number| beside.sibling(format!(".brine-{number}~"));
        for number in 0..MAX_NAMES {
            let location = name(number);
            clear_if_abandoned(&location);
            let file = match location.open_with(OFlags::RDWR | OFlags::CREATE | OFlags::EXCL) {
                Err(Errno::EXIST) => continue,
                file => File::from(file?),
            };
            if try_lock_at(&location, &file) {
                let (mut next, mut last_used) = (number + 1, number);
                while next <= last_used + LOOK_AHEAD && next < MAX_NAMES {
                    if clear_if_abandoned(&name(next)) {
                        last_used = next;
                    }
                    next += 1;
                }
                return Ok(Self { file, location, destination, is_beside: true });
            }
        }
        bail!("all temporary file names, such as .brine-0~, are in use in its directory")
    }

    pub fn path(&self) -> &Path {
        self.location.path()
    }

    /// Renames the file over its destination. An owner or mode that `access` omits is taken from
    /// the replaced file.
    pub fn install(self, access: &Access) -> Result<()> {
        let old = match self.destination.kind()? {
            Some(Kind::RegularFile) => Some(self.destination.open()?),
            None | Some(Kind::Symlink) => None,
            Some(_) => bail!("{} is not a regular file", self.destination),
        };
        if self.is_beside {
            match self.install_like(old.as_ref(), access) {
                Err(error) if old.is_some() && is_errno(&error, Errno::BUSY) => {}
                installed => return installed,
            }
        }
        self.overwrite(access).path_context("write", self.destination)
    }

    fn overwrite(&self, access: &Access) -> Result<()> {
        let mut file = File::from(self.destination.open_with(OFlags::WRONLY)?);
        let length = self.file.metadata()?.len();
        // Reserve the space, so that a full disk leaves the old content. Not every file system can.
        if let Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) =
            fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, length)
        {
            return Err(error.into());
        }
        // The old mode must not expose the new content.
        access.apply(self.destination)?;
        effects::record(self.destination.path(), "written");
        (&self.file).rewind()?;
        io::copy(&mut &self.file, &mut file)?;
        file.set_len(length)?;
        self.destination.warn_if_unsynced(file.sync_all());
        Ok(())
    }

    pub(super) fn install_like(&self, original: Option<&File>, access: &Access) -> Result<()> {
        self.finish(original, access).path_context("write", self.destination)?;
        ensure!(
            is_linked_at(&self.location, &self.file),
            "the temporary file for {} was removed",
            self.destination
        );
        self.location.rename(self.destination)
    }

    fn finish(&self, original: Option<&File>, access: &Access) -> Result<()> {
        let now = FileStatus::from(fs::fstat(&self.file)?);
        let old = original.map(fs::fstat).transpose()?.map(FileStatus::from);
        let (uid, gid) = access.ids()?;
        let uid = uid.unwrap_or(old.unwrap_or(now).uid);
        let gid = gid.unwrap_or(old.unwrap_or(now).gid);
        let mode = access.mode.unwrap_or_else(|| match old {
            Some(old) if (old.uid, old.gid) == (uid, gid) => old.mode,
            // As with `chown`, a new owner does not inherit the set-id bits.
            Some(old) => Mode(old.mode.0 & !0o6000),
            None => Mode::for_new_file(),
        });
        if (uid, gid) != (now.uid, now.gid) {
            fchown(&self.file, Some(uid), Some(gid)).context("cannot set its owner")?;
        }
        if let Some(original) = original {
            copy_attributes(original, &self.file, mode)?;
        }
        fs::fchmod(&self.file, fs::Mode::from_raw_mode(mode.0))?;
        Ok(self.file.sync_all()?)
    }
}

impl Drop for TempFile<'_> {
    fn drop(&mut self) {
        if is_linked_at(&self.location, &self.file) {
            let _ = self.location.remove();
        }
    }
}

fn is_errno(error: &anyhow::Error, errno: Errno) -> bool {
    error.downcast_ref::<Errno>() == Some(&errno)
}

pub(super) fn is_temp_file(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".brine-") && name.as_bytes().ends_with(b"~")
}

/// Removes the temporary file at `at` unless a writer has it locked. Returns whether the file
/// existed.
fn clear_if_abandoned(at: &PathAt) -> bool {
    let exists = matches!(at.kind(), Ok(Some(Kind::RegularFile)));
    if exists
        && let Ok(leftover) = at.open()
        && try_lock_at(at, &leftover)
    {
        // Removal can fail if the file is another user's, in a directory such as /tmp.
        let _ = at.remove();
    }
    exists
}

/// Tries to lock a temporary file, and returns whether the caller now owns it. On a file system
/// without locks, the lock counts as taken.
fn try_lock_at(at: &PathAt, file: &File) -> bool {
    !matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && is_linked_at(at, file)
}

fn is_linked_at(at: &PathAt, file: &File) -> bool {
    let named = fs::statat(&at.directory, &at.name, AtFlags::SYMLINK_NOFOLLOW);
    matches!((named, file.metadata()), (Ok(named), Ok(open)) if named.st_ino == open.ino())
}

fn copy_attributes(from: &File, to: &File, mode: Mode) -> Result<()> {
    let (mut names, mut value) = (vec![0; MAX_ATTRIBUTE_BYTES], vec![0; MAX_ATTRIBUTE_BYTES]);
    let length = match fs::flistxattr(from, &mut names[..]) {
        Err(Errno::NOTSUP) => return Ok(()),
        length => length?,
    };
    // The temporary file may have inherited an ACL from its directory that the old file does not
    // have.
    let _ = fs::fremovexattr(to, ACL);
    let names = names[..length].split(|byte| *byte == 0);
    for name in names.filter(|name| !name.is_empty() && !DROPPED_ATTRIBUTES.contains(name)) {
        let length = fs::fgetxattr(from, name, &mut value[..])?;
        let value = &mut value[..length];
        if name == ACL {
            apply_mode_to_acl(value, mode);
        }
        match fs::fsetxattr(to, name, value, XattrFlags::empty()) {
            // A security label that the mount gives to all its files cannot be set.
            Err(Errno::NOTSUP) => {}
            set => set.with_context(|| format!("cannot keep {}", name.escape_ascii()))?,
        }
    }
    Ok(())
}

/// Rewrites an ACL's mask and "other" entries to match `mode`. Setting an ACL also sets the mode,
/// and the old mode must not expose the new content even briefly. The format is a version, then
/// entries of tag, permissions and id.
fn apply_mode_to_acl(acl: &mut [u8], Mode(mode): Mode) {
    for entry in acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>().0 {
        let (mask, others) = (0x10, 0x20);
        if entry[0] == mask {
            entry[2] = (mode >> 3) as u8 & 7;
        } else if entry[0] == others {
            entry[2] = mode as u8 & 7;
        }
    }
}

impl PathAt {
    pub fn write(&self, content: &Content, access: &Access) -> Result<()> {
        TempFile::new(self, content)?.install(access)
    }

    /// Atomically creates a symlink at this path, or replaces what is there.
    pub fn create_symlink(&self, target: &Path, access: &Access) -> Result<()> {
        self.replace_with(|temp_file| {
            fs::symlinkat(target, &temp_file.directory, &temp_file.name)
                .path_context("make the link", self)?;
            access.apply(temp_file)
        })
    }

    /// Atomically replaces this path with a symlink or directory, which `make` builds under a
    /// temporary name reserved for this path.
    pub(super) fn replace_with(&self, make: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let hash = blake3::hash(self.name.as_bytes()).to_hex();
        let temp_file = self.sibling(format!(".brine-{}~", &hash[..16]));
        temp_file.remove()?;
        let outcome = make(&temp_file).and_then(|()| {
            let (old, new) = (self.kind()?, temp_file.kind()?);
            if old.is_some() && [old, new].contains(&Some(Kind::Directory)) {
                let swap = fs::RenameFlags::EXCHANGE;
                match fs::renameat_with(
                    &temp_file.directory,
                    &temp_file.name,
                    &self.directory,
                    &self.name,
                    swap,
                ) {
                    // The file system does not support `RENAME_EXCHANGE`.
                    Err(Errno::INVAL | Errno::NOSYS | Errno::XDEV) => self.remove()?,
                    swapped => {
                        swapped.path_context("replace", self)?;
                        effects::record(self.path(), "written");
                        self.sync_directory();
                        return Ok(());
                    }
                }
            }
            temp_file.rename(self)
        });
        if let Err(error) = temp_file.remove() {
            effects::warn(format!("{temp_file} is left over: {error:#}."));
        }
        outcome
    }
}
