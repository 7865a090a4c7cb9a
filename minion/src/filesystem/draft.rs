//! A file that is written beside its place, and takes that place in one step.
//!
//! A draft's name begins with a dot and ends with a tilde, so that sudo, cron, apt, logrotate and
//! globs such as `*.conf` pass over it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brine_common::tree::Content;
use rustix::fs::{self, AtFlags, OFlags, XattrFlags};
use rustix::io::Errno;

use super::content::pour;
use super::{Access, Doing, Kind, Mode, Place, Status, effects};

/// A writer takes the first of a folder's numbered names that no living writer has locked, and so
/// clears away what a crash left.
const NAMES: usize = 256;

/// So many names past its own are cleared too, for a crash while several jobs wrote.
const LOOK_AHEAD: usize = 16;

const ACL: &[u8] = b"system.posix_acl_access";

/// Attributes that vouch for the old content, or give it privileges.
const NOT_KEPT: [&[u8]; 3] = [b"security.ima", b"security.evm", b"security.capability"];

/// The most that Linux allows for one attribute, and for the list of their names.
const ATTRIBUTE_BYTES: usize = 64 * 1024;

/// Only its writer can read it. Dropping it removes it.
pub(crate) struct Draft<'a> {
    file: File,
    at: Place,
    place: &'a Place,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(place: &'a Place, content: &Content) -> Result<Self> {
        let mut draft = Self::claim(place).doing("write", place)?;
        pour(content, &mut draft.file).doing("write", place)?;
        Ok(draft)
    }

    fn claim(place: &'a Place) -> Result<Self> {
        let name = |number| place.sibling(format!(".brine-{number}~"));
        for number in 0..NAMES {
            let at = name(number);
            clear_if_abandoned(&at);
            let file = match at.handle(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL) {
                Err(Errno::EXIST) => continue,
                file => File::from(file?),
            };
            if holds(&at, &file) {
                let (mut next, mut last_used) = (number + 1, number);
                while next <= last_used + LOOK_AHEAD && next < NAMES {
                    if clear_if_abandoned(&name(next)) {
                        last_used = next;
                    }
                    next += 1;
                }
                return Ok(Self { file, at, place });
            }
        }
        bail!("all names for a draft, such as .brine-0~, are taken in its folder")
    }

    pub(crate) fn path(&self) -> &Path {
        self.at.path()
    }

    /// What `access` does not say is taken from the file that it replaces.
    pub(crate) fn install(self, access: &Access) -> Result<()> {
        let old = match self.place.kind()? {
            Some(Kind::RegularFile) => Some(self.place.open()?),
            None | Some(Kind::Symlink) => None,
            Some(_) => bail!("{} is not a regular file", self.place),
        };
        self.install_like(old.as_ref(), access)
    }

    pub(super) fn install_like(self, model: Option<&File>, access: &Access) -> Result<()> {
        self.finish(model, access).doing("write", self.place)?;
        ensure!(is_named(&self.at, &self.file), "the draft of {} was taken away", self.place);
        self.at.rename(self.place)
    }

    fn finish(&self, model: Option<&File>, access: &Access) -> Result<()> {
        let now = Status::from(fs::fstat(&self.file)?);
        let old = model.map(fs::fstat).transpose()?.map(Status::from);
        let (uid, gid) = access.ids()?;
        let uid = uid.unwrap_or(old.unwrap_or(now).uid);
        let gid = gid.unwrap_or(old.unwrap_or(now).gid);
        let mode = access.mode.unwrap_or_else(|| match old {
            Some(old) if (old.uid, old.gid) == (uid, gid) => old.mode,
            // As with `chown`, a new owner does not inherit the set-id bits.
            Some(old) => Mode(old.mode.0 & !0o6000),
            None => Mode::of_new_file(),
        });
        if (uid, gid) != (now.uid, now.gid) {
            fchown(&self.file, Some(uid), Some(gid)).context("cannot give it its owner")?;
        }
        if let Some(model) = model {
            copy_attributes(model, &self.file, mode)?;
        }
        fs::fchmod(&self.file, fs::Mode::from_raw_mode(mode.0))?;
        Ok(self.file.sync_all()?)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if is_named(&self.at, &self.file) {
            let _ = self.at.remove();
        }
    }
}

pub(super) fn is_draft(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".brine-") && name.as_bytes().ends_with(b"~")
}

/// Says whether a draft had the name.
fn clear_if_abandoned(at: &Place) -> bool {
    let exists = matches!(at.kind(), Ok(Some(Kind::RegularFile)));
    if exists
        && let Ok(left) = at.open()
        && holds(at, &left)
    {
        // It may be another user's, in a directory such as /tmp.
        let _ = at.remove();
    }
    exists
}

/// Locks a draft, and says whether that gave it to the caller. A file system without locks has no
/// other holder.
fn holds(at: &Place, file: &File) -> bool {
    !matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && is_named(at, file)
}

fn is_named(at: &Place, file: &File) -> bool {
    let named = fs::statat(&at.folder, &at.name, AtFlags::SYMLINK_NOFOLLOW);
    matches!((named, file.metadata()), (Ok(named), Ok(open)) if named.st_ino == open.ino())
}

fn copy_attributes(from: &File, to: &File, mode: Mode) -> Result<()> {
    let (mut names, mut value) = (vec![0; ATTRIBUTE_BYTES], vec![0; ATTRIBUTE_BYTES]);
    let length = match fs::flistxattr(from, &mut names[..]) {
        Err(Errno::NOTSUP) => return Ok(()),
        length => length?,
    };
    // The draft may have inherited an ACL from its folder, which the old file does not have.
    let _ = fs::fremovexattr(to, ACL);
    let names = names[..length].split(|byte| *byte == 0);
    for name in names.filter(|name| !name.is_empty() && !NOT_KEPT.contains(name)) {
        let length = fs::fgetxattr(from, name, &mut value[..])?;
        let value = &mut value[..length];
        if name == ACL {
            fit_acl(value, mode);
        }
        match fs::fsetxattr(to, name, value, XattrFlags::empty()) {
            // A label that the mount gives to all its files cannot be set.
            Err(Errno::NOTSUP) => {}
            set => set.with_context(|| format!("cannot keep {}", name.escape_ascii()))?,
        }
    }
    Ok(())
}

/// An ACL sets the mode too, and the old one must not open the new content even for a moment.
/// After its version come entries of a tag, permissions and an id.
fn fit_acl(acl: &mut [u8], Mode(mode): Mode) {
    for entry in acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>().0 {
        let (mask, others) = (0x10, 0x20);
        if entry[0] == mask {
            entry[2] = (mode >> 3) as u8 & 7;
        } else if entry[0] == others {
            entry[2] = mode as u8 & 7;
        }
    }
}

impl Place {
    pub(crate) fn write(&self, content: &Content, access: &Access) -> Result<()> {
        Draft::new(self, content)?.install(access)
    }

    /// Makes it a link in one step.
    pub(crate) fn link(&self, target: &Path, access: &Access) -> Result<()> {
        self.replace_with(|draft| {
            fs::symlinkat(target, &draft.folder, &draft.name).doing("make the link", self)?;
            access.impose(draft)
        })
    }

    /// For links and folders, which `make` builds at a name that is kept for this place alone.
    pub(super) fn replace_with(&self, make: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let hash = blake3::hash(self.name.as_bytes()).to_hex();
        let draft = self.sibling(format!(".brine-{}~", &hash[..16]));
        draft.remove()?;
        let outcome = make(&draft).and_then(|()| {
            let (old, new) = (self.kind()?, draft.kind()?);
            if old.is_some() && [old, new].contains(&Some(Kind::Directory)) {
                let swap = fs::RenameFlags::EXCHANGE;
                match fs::renameat_with(&draft.folder, &draft.name, &self.folder, &self.name, swap)
                {
                    // The file system cannot swap.
                    Err(Errno::INVAL | Errno::NOSYS | Errno::XDEV) => self.remove()?,
                    swapped => {
                        swapped.doing("replace", self)?;
                        effects::record(self.path(), "written");
                        self.sync_directory();
                        return Ok(());
                    }
                }
            }
            draft.rename(self)
        });
        if let Err(error) = draft.remove() {
            effects::warn(format!("{draft} is left over: {error:#}."));
        }
        outcome
    }
}
