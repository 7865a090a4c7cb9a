//! A path represented as a name in an open directory. Operations go through the directory's
//! descriptor and follow no symlink, so nobody can redirect them by swapping a path component.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::{File, Metadata};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use rustix::fs::{self, AtFlags, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::{Access, Mode, PathContext, effects};

pub use rustix::fs::FileType as Kind;

/// The maximum number of symlinks in one path, as in Linux.
const MAX_SYMLINKS: usize = 40;

/// The maximum depth of a recursive walk. Each level uses a descriptor and some stack.
const MAX_DEPTH: usize = 256;

const DIRECTORY_FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

#[derive(Clone)]
pub struct PathAt {
    pub(super) directory: Arc<OwnedFd>,
    pub(super) name: OsString,
    /// The full path, with symlinks resolved.
    path: PathBuf,
}

/// Whether to follow a symlink in the last component of a path.
#[derive(Clone, Copy, PartialEq)]
pub enum SymlinkMode {
    Follow,
    NoFollow,
}

#[derive(Clone, Copy, PartialEq)]
pub struct FileStatus {
    pub kind: Kind,
    pub uid: u32,
    pub gid: u32,
    pub mode: Mode,
    pub(super) has_hard_links: bool,
}

impl From<fs::Stat> for FileStatus {
    fn from(stat: fs::Stat) -> Self {
        Self {
            kind: Kind::from_raw_mode(stat.st_mode),
            uid: stat.st_uid,
            gid: stat.st_gid,
            mode: Mode(stat.st_mode & 0o7777),
            has_hard_links: stat.st_nlink > 1,
        }
    }
}

impl PathAt {
    /// Resolves `path`. Returns `None` if its parent directory does not exist.
    pub fn find(path: &Path, link: SymlinkMode) -> Result<Option<Self>> {
        let path_at = match Self::without_links(path) {
            Some(path_at) => Some(path_at),
            None => Self::root()?.walk(&std::path::absolute(path)?, None, &mut 0)?,
        };
        match path_at {
            Some(path_at) if link == SymlinkMode::Follow => path_at.follow_symlink(),
            path_at => Ok(path_at),
        }
    }

    /// Like [`find`](Self::find), but fails if the parent directory does not exist.
    pub fn resolve(path: &Path, link: SymlinkMode) -> Result<Self> {
        let path_at = Self::find(path, link)?;
        path_at
            .with_context(|| format!("the parent directory of {} does not exist", path.display()))
    }

    /// Resolves `path` and reads its status. Returns `None` if it does not exist.
    pub fn existing(path: &Path, link: SymlinkMode) -> Result<Option<(Self, FileStatus)>> {
        let Some(path_at) = Self::find(path, link)? else { return Ok(None) };
        Ok(path_at.status()?.map(|status| (path_at, status)))
    }

    /// Creates the missing parent directories of `path`.
    pub fn create_parents(path: &Path, directories: &Access) -> Result<()> {
        let path_at = Self::root()?.walk(path, Some(directories), &mut 0)?;
        path_at
            .map(drop)
            .with_context(|| format!("a parent of {} is not a directory", path.display()))
    }

    /// The fast path: opens a parent directory that has no symlinks with one system call.
    fn without_links(path: &Path) -> Option<Self> {
        let is_plain =
            path.is_absolute() && !path.components().any(|it| it == Component::ParentDir);
        let (parent, name) = (path.parent().filter(|_| is_plain)?, path.file_name()?);
        let directory = fs::openat2(
            fs::CWD,
            parent,
            DIRECTORY_FLAGS,
            fs::Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        );
        Some(Self { directory: directory.ok()?.into(), name: name.into(), path: parent.join(name) })
    }

    fn root() -> Result<Self> {
        let directory =
            fs::open("/", DIRECTORY_FLAGS, fs::Mode::empty()).context("cannot open /")?;
        Ok(Self { directory: directory.into(), name: ".".into(), path: "/".into() })
    }

    fn walk(mut self, path: &Path, new: Option<&Access>, hops: &mut usize) -> Result<Option<Self>> {
        for part in path.components() {
            if part == Component::RootDir {
                self = Self::root()?;
                continue;
            }
            let Some(parent) = self.follow(hops)? else { return Ok(None) };
            if let Some(access) = new
                && parent.status()?.is_none()
            {
                parent.create_directory(access)?;
            }
            self = match parent.open_with(DIRECTORY_FLAGS) {
                Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
                directory => parent.with_directory(
                    directory.path_context("enter", &parent)?.into(),
                    part.as_os_str(),
                ),
            };
        }
        Ok(Some(self))
    }

    /// Returns the target if this is a symlink, and otherwise `self`. A symlink that another user
    /// could have planted is followed only to a target that this user owns.
    pub fn follow_symlink(self) -> Result<Option<Self>> {
        self.follow(&mut 0)
    }

    fn follow(self, hops: &mut usize) -> Result<Option<Self>> {
        if self.kind()? != Some(Kind::Symlink) {
            return Ok(Some(self));
        }
        *hops += 1;
        ensure!(*hops <= MAX_SYMLINKS, "{self} leads through too many links");
        // Read the owner and the target from one handle, so that both belong to the same symlink.
        let link = self.open_with(OFlags::PATH).path_context("read", &self)?;
        let owner = fs::fstat(&link)?.st_uid;
        let target = fs::readlinkat(&link, "", Vec::new()).path_context("read", &self)?;
        let target = Path::new(OsStr::from_bytes(target.as_bytes()));

        let here = Self { name: ".".into(), path: self.parent_path().into(), ..self.clone() };
        let Some(next) = here.walk(target, None, hops)? else { return Ok(None) };
        let Some(end) = next.follow(hops)? else { return Ok(None) };

        let is_trusted = |uid| uid == 0 || uid == Uid::effective().as_raw();
        let directory = fs::fstat(&self.directory)?;
        let is_protected = is_trusted(directory.st_uid) && directory.st_mode & 0o022 == 0;
        if !is_trusted(owner) && !is_protected {
            let end_owner = end.status()?.unwrap_or(fs::fstat(&end.directory)?.into()).uid;
            ensure!(
                end_owner == owner,
                "the link {self} is not followed: it belongs to user {owner}, and {end} does not"
            );
        }
        Ok(Some(end))
    }

    fn with_directory(&self, directory: Arc<OwnedFd>, name: &OsStr) -> Self {
        let path = match name.as_bytes() {
            b"." => self.path.clone(),
            b".." => self.parent_path().into(),
            _ => self.path.join(name),
        };
        Self { directory, name: name.into(), path }
    }

    fn parent_path(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn open_with(&self, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let always = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        fs::openat(&self.directory, &self.name, flags | always, fs::Mode::from_raw_mode(0o600))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn sibling(&self, name: impl Into<OsString>) -> Self {
        let name = name.into();
        Self { directory: self.directory.clone(), path: self.path.with_file_name(&name), name }
    }

    pub(super) fn child(&self, name: &OsStr) -> Result<Self> {
        Ok(self.with_directory(
            self.open_with(DIRECTORY_FLAGS).path_context("enter", self)?.into(),
            name,
        ))
    }

    pub fn status(&self) -> Result<Option<FileStatus>> {
        match fs::statat(&self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => Ok(Some(stat.path_context("stat", self)?.into())),
        }
    }

    /// The size, times and inode of an existing entry. A symlink is not followed.
    pub fn metadata(&self) -> Result<Metadata> {
        Ok(self.handle()?.metadata()?)
    }

    /// A descriptor that only refers to the entry. A symlink is not followed.
    pub(crate) fn handle(&self) -> Result<File> {
        self.open_with(OFlags::PATH).map(File::from).path_context("stat", self)
    }

    pub fn kind(&self) -> Result<Option<Kind>> {
        Ok(self.status()?.map(|status| status.kind))
    }

    /// Opens a regular file for reading.
    pub fn open(&self) -> Result<File> {
        let file = File::from(self.open_with(OFlags::RDONLY).path_context("read", self)?);
        ensure!(file.metadata()?.is_file(), "{self} is not a regular file");
        Ok(file)
    }

    pub fn read_link(&self) -> Result<PathBuf> {
        let target =
            fs::readlinkat(&self.directory, &self.name, Vec::new()).path_context("read", self)?;
        Ok(OsStr::from_bytes(target.as_bytes()).into())
    }

    /// Lists a directory's entries, sorted by name.
    pub fn children(&self) -> Result<Vec<Self>> {
        ensure!(self.path.components().count() < MAX_DEPTH, "{self} is nested too deeply");
        let directory = Arc::new(self.open_with(OFlags::DIRECTORY).path_context("list", self)?);
        let mut children = Vec::new();
        for entry in fs::Dir::read_from(&directory).path_context("list", self)? {
            let entry = entry.path_context("list", self)?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                children.push(self.with_directory(directory.clone(), name));
            }
        }
        children.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(children)
    }

    pub fn create_directory(&self, access: &Access) -> Result<()> {
        let mode = fs::Mode::from_raw_mode(access.mode.map_or(0o777, |mode| mode.0));
        match fs::mkdirat(&self.directory, &self.name, mode) {
            // Another job has just created it as the parent of its own file.
            Err(Errno::EXIST) if self.kind()? == Some(Kind::Directory) => {}
            made => made.path_context("create the directory", self)?,
        }
        effects::record(&self.path, "created");
        access.apply(self)
    }

    /// Removes the file, symlink or directory tree, if it exists.
    pub fn remove(&self) -> Result<()> {
        ensure!(self.name != "." && self.name != "..", "refusing to remove {self}");
        let flags = match self.kind()? {
            None => return Ok(()),
            Some(Kind::Directory) => {
                self.children()?.iter().try_for_each(Self::remove)?;
                AtFlags::REMOVEDIR
            }
            Some(_) => AtFlags::empty(),
        };
        fs::unlinkat(&self.directory, &self.name, flags).path_context("remove", self)?;
        effects::record(&self.path, "removed");
        Ok(())
    }

    pub fn rename(&self, to: &Self) -> Result<()> {
        let renamed = fs::renameat(&self.directory, &self.name, &to.directory, &to.name);
        renamed.with_context(|| match renamed {
            Err(Errno::BUSY) => format!("{to} is a mount point, and cannot be replaced"),
            _ => format!("cannot rename {self} to {to}"),
        })?;
        effects::record(&self.path, "renamed");
        effects::record(&to.path, "written");
        to.sync_directory();
        Ok(())
    }

    /// Syncs the parent directory, to make this entry durable.
    pub(super) fn sync_directory(&self) {
        match self.sibling(".").open_with(OFlags::DIRECTORY) {
            // A process may be allowed to write to a directory but not to open it.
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

    /// Times are in seconds since the Unix epoch. `None` means now.
    pub fn set_times(&self, accessed: Option<i64>, modified: Option<i64>) -> Result<()> {
        let time = |seconds: Option<i64>| Timespec {
            tv_sec: seconds.unwrap_or(0),
            tv_nsec: if seconds.is_some() { 0 } else { fs::UTIME_NOW },
        };
        let times = Timestamps { last_access: time(accessed), last_modification: time(modified) };
        fs::utimensat(&self.directory, &self.name, &times, AtFlags::SYMLINK_NOFOLLOW)
            .path_context("set the times of", self)
    }
}

impl fmt::Display for PathAt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
