//! A name in an open folder. What is done to it goes through that folder and follows no link, so
//! that nobody can redirect it by swapping a part of the path.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
pub(crate) use rustix::fs::FileType as Kind;
use rustix::fs::{self, AtFlags, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::{Access, Doing, Mode, effects};

/// How many links one path may lead through, as in Linux.
const HOPS: usize = 40;

/// How deep a walk goes. Each level holds a descriptor and some stack.
const DEPTH: usize = 256;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

#[derive(Clone)]
pub(crate) struct Place {
    pub(super) folder: Arc<OwnedFd>,
    pub(super) name: OsString,
    /// Without links.
    path: PathBuf,
}

/// What a path means whose last part is a link.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Link {
    Followed,
    Itself,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Status {
    pub(crate) kind: Kind,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) mode: Mode,
    pub(super) has_other_names: bool,
}

impl From<fs::Stat> for Status {
    fn from(stat: fs::Stat) -> Self {
        Self {
            kind: Kind::from_raw_mode(stat.st_mode),
            uid: stat.st_uid,
            gid: stat.st_gid,
            mode: Mode(stat.st_mode & 0o7777),
            has_other_names: stat.st_nlink > 1,
        }
    }
}

impl Place {
    /// `None` if the folder that would hold it does not exist.
    pub(crate) fn find(path: &Path, link: Link) -> Result<Option<Self>> {
        let place = match Self::without_links(path) {
            Some(place) => Some(place),
            None => Self::root()?.walk(&std::path::absolute(path)?, None, &mut 0)?,
        };
        match place {
            Some(place) if link == Link::Followed => place.followed(),
            place => Ok(place),
        }
    }

    /// Its folder must exist.
    pub(crate) fn of(path: &Path, link: Link) -> Result<Self> {
        let place = Self::find(path, link)?;
        place.with_context(|| format!("the folder of {} does not exist", path.display()))
    }

    /// `None` if nothing is there.
    pub(crate) fn existing(path: &Path, link: Link) -> Result<Option<(Self, Status)>> {
        let Some(place) = Self::find(path, link)? else { return Ok(None) };
        Ok(place.status()?.map(|status| (place, status)))
    }

    /// Makes the folders above `path` that are missing.
    pub(crate) fn make_way(path: &Path, folders: &Access) -> Result<()> {
        let place = Self::root()?.walk(path, Some(folders), &mut 0)?;
        place.map(drop).with_context(|| format!("what is above {} is no folder", path.display()))
    }

    /// The usual case, in one system call.
    fn without_links(path: &Path) -> Option<Self> {
        let is_plain =
            path.is_absolute() && !path.components().any(|it| it == Component::ParentDir);
        let (parent, name) = (path.parent().filter(|_| is_plain)?, path.file_name()?);
        let folder =
            fs::openat2(fs::CWD, parent, FOLDER, fs::Mode::empty(), ResolveFlags::NO_SYMLINKS);
        Some(Self { folder: folder.ok()?.into(), name: name.into(), path: parent.join(name) })
    }

    fn root() -> Result<Self> {
        let folder = fs::open("/", FOLDER, fs::Mode::empty()).context("cannot open /")?;
        Ok(Self { folder: folder.into(), name: ".".into(), path: "/".into() })
    }

    fn walk(mut self, path: &Path, new: Option<&Access>, hops: &mut usize) -> Result<Option<Self>> {
        for part in path.components() {
            if part == Component::RootDir {
                self = Self::root()?;
                continue;
            }
            let Some(above) = self.follow(hops)? else { return Ok(None) };
            if let Some(access) = new
                && above.status()?.is_none()
            {
                above.make_folder(access)?;
            }
            self = match above.handle(FOLDER) {
                Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
                folder => above.inside(folder.doing("enter", &above)?.into(), part.as_os_str()),
            };
        }
        Ok(Some(self))
    }

    /// Where it leads if it is a link, and otherwise itself. A link that another user could have
    /// planted is followed only to what that user owns.
    pub(crate) fn followed(self) -> Result<Option<Self>> {
        self.follow(&mut 0)
    }

    fn follow(self, hops: &mut usize) -> Result<Option<Self>> {
        if self.kind()? != Some(Kind::Symlink) {
            return Ok(Some(self));
        }
        *hops += 1;
        ensure!(*hops <= HOPS, "{self} leads through too many links");
        // The owner and the target are read from one handle, so they are those of one link.
        let link = self.handle(OFlags::PATH).doing("read", &self)?;
        let owner = fs::fstat(&link)?.st_uid;
        let target = fs::readlinkat(&link, "", Vec::new()).doing("read", &self)?;
        let target = Path::new(OsStr::from_bytes(target.as_bytes()));

        let here = Self { name: ".".into(), path: self.folder_path().into(), ..self.clone() };
        let Some(next) = here.walk(target, None, hops)? else { return Ok(None) };
        let Some(end) = next.follow(hops)? else { return Ok(None) };

        let is_ours = |uid| uid == 0 || uid == Uid::effective().as_raw();
        let folder = fs::fstat(&self.folder)?;
        let is_guarded = is_ours(folder.st_uid) && folder.st_mode & 0o022 == 0;
        if !is_ours(owner) && !is_guarded {
            let end_owner = end.status()?.unwrap_or(fs::fstat(&end.folder)?.into()).uid;
            ensure!(
                end_owner == owner,
                "the link {self} is not followed: it belongs to user {owner}, and {end} does not"
            );
        }
        Ok(Some(end))
    }

    fn inside(&self, folder: Arc<OwnedFd>, name: &OsStr) -> Self {
        let path = match name.as_bytes() {
            b"." => self.path.clone(),
            b".." => self.folder_path().into(),
            _ => self.path.join(name),
        };
        Self { folder, name: name.into(), path }
    }

    fn folder_path(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn handle(&self, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let always = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        fs::openat(&self.folder, &self.name, flags | always, fs::Mode::from_raw_mode(0o600))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn sibling(&self, name: impl Into<OsString>) -> Self {
        let name = name.into();
        Self { folder: self.folder.clone(), path: self.path.with_file_name(&name), name }
    }

    pub(super) fn child(&self, name: &OsStr) -> Result<Self> {
        Ok(self.inside(self.handle(FOLDER).doing("enter", self)?.into(), name))
    }

    pub(crate) fn status(&self) -> Result<Option<Status>> {
        match fs::statat(&self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => Ok(Some(stat.doing("look at", self)?.into())),
        }
    }

    pub(crate) fn kind(&self) -> Result<Option<Kind>> {
        Ok(self.status()?.map(|status| status.kind))
    }

    /// Opens a regular file for reading.
    pub(crate) fn open(&self) -> Result<File> {
        let file = File::from(self.handle(OFlags::RDONLY).doing("read", self)?);
        ensure!(file.metadata()?.is_file(), "{self} is not a regular file");
        Ok(file)
    }

    pub(crate) fn target(&self) -> Result<PathBuf> {
        let target = fs::readlinkat(&self.folder, &self.name, Vec::new()).doing("read", self)?;
        Ok(OsStr::from_bytes(target.as_bytes()).into())
    }

    /// What a folder holds, in order of name.
    pub(crate) fn children(&self) -> Result<Vec<Self>> {
        ensure!(self.path.components().count() < DEPTH, "{self} is nested too deeply");
        let folder = Arc::new(self.handle(OFlags::DIRECTORY).doing("list", self)?);
        let mut children = Vec::new();
        for entry in fs::Dir::read_from(&folder).doing("list", self)? {
            let entry = entry.doing("list", self)?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                children.push(self.inside(folder.clone(), name));
            }
        }
        children.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(children)
    }

    pub(crate) fn make_folder(&self, access: &Access) -> Result<()> {
        let mode = fs::Mode::from_raw_mode(access.mode.map_or(0o777, |mode| mode.0));
        match fs::mkdirat(&self.folder, &self.name, mode) {
            // Another job has made it, on the way to a file of its own.
            Err(Errno::EXIST) if self.kind()? == Some(Kind::Directory) => {}
            made => made.doing("make the folder", self)?,
        }
        effects::record(&self.path, "created");
        access.impose(self)
    }

    /// Removes whatever is there, with all that it holds.
    pub(crate) fn remove(&self) -> Result<()> {
        ensure!(self.name != "." && self.name != "..", "refusing to remove {self}");
        let flags = match self.kind()? {
            None => return Ok(()),
            Some(Kind::Directory) => {
                self.children()?.iter().try_for_each(Self::remove)?;
                AtFlags::REMOVEDIR
            }
            Some(_) => AtFlags::empty(),
        };
        fs::unlinkat(&self.folder, &self.name, flags).doing("remove", self)?;
        effects::record(&self.path, "removed");
        Ok(())
    }

    pub(crate) fn rename(&self, to: &Self) -> Result<()> {
        let renamed = fs::renameat(&self.folder, &self.name, &to.folder, &to.name);
        ensure!(renamed != Err(Errno::BUSY), "{to} is a mount point, and cannot be replaced");
        renamed.with_context(|| format!("cannot rename {self} to {to}"))?;
        effects::record(&self.path, "renamed");
        effects::record(&to.path, "written");
        to.sync_directory();
        Ok(())
    }

    /// Makes its name durable.
    pub(super) fn sync_directory(&self) {
        match self.sibling(".").handle(OFlags::DIRECTORY) {
            // One may be allowed to write in a directory and not to open it.
            Err(Errno::ACCESS) => {}
            directory => self.warn_if_unsynced(directory.and_then(fs::fsync)),
        }
    }

    pub(super) fn warn_if_unsynced(&self, synced: Result<(), impl fmt::Display>) {
        if let Err(error) = synced {
            effects::warn(format!(
                "The change to {self} could not be synced to disk, and a crash may undo it: {error}."
            ));
        }
    }

    /// Times are in seconds since 1970, and `None` is now.
    pub(crate) fn set_times(&self, accessed: Option<i64>, modified: Option<i64>) -> Result<()> {
        let time = |seconds: Option<i64>| Timespec {
            tv_sec: seconds.unwrap_or(0),
            tv_nsec: if seconds.is_some() { 0 } else { fs::UTIME_NOW },
        };
        let times = Timestamps { last_access: time(accessed), last_modification: time(modified) };
        fs::utimensat(&self.folder, &self.name, &times, AtFlags::SYMLINK_NOFOLLOW)
            .doing("set the times of", self)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
