//! The directory that an archive is extracted to. Every change goes through
//! [`Destination::locate`], which keeps it inside.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::Uid;
use rustix::fs::{AtFlags, statat};
use rustix::io::Errno;

use super::read::{Member, MemberKind};
use super::{Archive, EntryKind, Listing, Options};
use crate::filesystem::{Access, Kind, Mode, Owner, PathAt, SymlinkMode};

pub struct Destination(PathAt);

/// How the destination differs from a listing.
#[derive(Default)]
pub struct Survey<'a> {
    pub lacks_entries: bool,
    /// The paths that exist as another kind of file.
    pub conflicts: Vec<&'a Path>,
}

impl Destination {
    /// Returns `None` if the directory does not exist.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        match PathAt::existing(path, SymlinkMode::Follow)? {
            None => Ok(None),
            Some((path_at, status)) if status.kind == Kind::Directory => Ok(Some(Self(path_at))),
            Some(_) => bail!("{} exists and is not a directory", path.display()),
        }
    }

    /// Creates the directory and its missing parents, with these owners.
    pub fn create(path: &Path, owners: &Access) -> Result<Self> {
        PathAt::create_parents(path, owners)?;
        let path_at = PathAt::resolve(path, SymlinkMode::Follow)?;
        path_at.create_directory(owners).map(|()| Self(path_at))
    }

    pub fn path_at(&self) -> &PathAt {
        &self.0
    }

    /// Resolves a relative path, and fails if a symlink leads it out of the destination.
    pub fn locate(&self, relative: &Path, link: SymlinkMode) -> Result<PathAt> {
        let path = self.0.path().join(relative);
        let path_at = PathAt::resolve(&path, link)?;
        ensure!(
            path_at.path().starts_with(self.0.path()),
            "a symlink leads {} out of {}",
            path.display(),
            self.0
        );
        Ok(path_at)
    }

    /// Compares the kinds of the files, and not their contents, with the listing.
    pub fn survey<'a>(&self, listing: &'a Listing) -> Result<Survey<'a>> {
        let (mut survey, mut skipped) = (Survey::default(), None);
        let directory = self.0.handle()?;
        for (relative, kind) in &listing.entries {
            if skipped.is_some_and(|parent: &PathBuf| relative.starts_with(parent)) {
                continue;
            }
            match statat(&directory, relative, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => survey.lacks_entries = true,
                found => {
                    let found = found.with_context(|| {
                        format!("cannot stat {}", self.0.path().join(relative).display())
                    })?;
                    let found = Kind::from_raw_mode(found.st_mode);
                    let is_right = match kind {
                        EntryKind::Parent if found == Kind::Symlink => self.is_directory(relative),
                        EntryKind::Directory | EntryKind::Parent => found == Kind::Directory,
                        EntryKind::File => !matches!(found, Kind::Directory | Kind::Symlink),
                        EntryKind::Symlink => found == Kind::Symlink,
                    };
                    if is_right {
                        continue;
                    }
                    survey.conflicts.push(relative);
                }
            }
            skipped = Some(relative);
        }
        Ok(survey)
    }

    fn is_directory(&self, relative: &Path) -> bool {
        let kind = self.locate(relative, SymlinkMode::Follow).and_then(|it| it.kind());
        matches!(kind, Ok(Some(Kind::Directory)))
    }

    /// Extracts an archive that has been listed, and adds each member's name to `names`. `owners`
    /// are for the members that have none, as in a zip archive.
    pub fn extract(
        &self,
        archive: &Archive<'_>,
        owners: &Access,
        names: &mut Vec<String>,
    ) -> Result<()> {
        let mut extraction = Extraction {
            destination: self,
            options: archive.options,
            owners,
            default_mode: Mode::for_new_file().for_parent_directory().0,
            known_owners: HashMap::new(),
            last_parent: PathBuf::new(),
            directories: Vec::new(),
        };
        archive.for_each(true, &mut |member, data| {
            extraction.write(&member, data)?;
            names.push(member.name);
            Ok(())
        })?;
        for (path, access, modified) in extraction.directories.iter().rev() {
            let directory = self.locate(path, SymlinkMode::NoFollow)?;
            access.apply(&directory)?;
            modified.map_or(Ok(()), |_| directory.set_times(*modified, *modified))?;
        }
        self.0.sync_file_system()
    }
}

struct Extraction<'a> {
    destination: &'a Destination,
    options: &'a Options,
    owners: &'a Access,
    /// 0777 without the umask.
    default_mode: u32,
    known_owners: HashMap<[(String, u64); 2], Access>,
    /// A directory that is known to exist.
    last_parent: PathBuf,
    /// A directory gets its mode and time last, because it may be read-only, and writing to it
    /// changes its time.
    directories: Vec<(PathBuf, Access, Option<i64>)>,
}

impl Extraction<'_> {
    fn write(&mut self, member: &Member, data: &mut dyn Read) -> Result<()> {
        // The member `./` has no parent. The destination keeps its own owner and mode.
        let Some(parent) = member.path.parent() else { return Ok(()) };
        if parent != self.last_parent {
            self.create_parent(parent)?;
            self.last_parent = parent.into();
        }
        let path_at = self.destination.locate(&member.path, SymlinkMode::NoFollow)?;
        let (old, access) = (path_at.kind()?, self.access(member)?);
        let modified = member.modified.filter(|_| self.options.uses_times);
        match &member.kind {
            MemberKind::Directory => {
                let is_free = old.is_none_or(|kind| kind == Kind::Directory);
                ensure!(is_free, "{path_at} exists and is not a directory");
                if old.is_none() || !self.options.keeps_old_directories {
                    let writable = access.mode.map(|mode| Mode(mode.0 | 0o700));
                    path_at.create_directory(&access.with_mode(writable))?;
                    self.directories.push((member.path.clone(), access, modified));
                }
                Ok(())
            }
            _ if old.is_some() && self.options.keeps_old_files => Ok(()),
            MemberKind::File => path_at.write_unsynced(data, &access, modified),
            MemberKind::Symlink(target) => path_at.symlink_unsynced(target, &access),
            MemberKind::HardLink(target) => {
                path_at.hard_link_unsynced(&self.destination.locate(target, SymlinkMode::NoFollow)?)
            }
        }
    }

    fn create_parent(&self, parent: &Path) -> Result<()> {
        let is_missing =
            |it: &&Path| !it.as_os_str().is_empty() && !self.destination.is_directory(it);
        for missing in Vec::from_iter(parent.ancestors().take_while(is_missing)).iter().rev() {
            self.destination.locate(missing, SymlinkMode::Follow)?.create_directory(self.owners)?;
        }
        Ok(())
    }

    fn access(&mut self, member: &Member) -> Result<Access> {
        let mode = match (member.mode.filter(|_| self.options.uses_modes), &member.kind) {
            (Some(mode), _) if self.options.applies_umask => Some(mode & self.default_mode),
            // A set-id bit must not grant the rights of another owner than the archive's.
            (Some(mode), MemberKind::File) if !self.options.uses_owners => Some(mode & 0o1777),
            (Some(mode), _) => Some(mode),
            (None, MemberKind::Directory) => None,
            (None, _) => Some(self.default_mode & 0o666),
        };
        let mode = mode.map(Mode);
        let uses_owners = self.options.uses_owners && Uid::effective().is_root();
        let Some(owners) = member.owners.as_ref().filter(|_| uses_owners) else {
            return Ok(self.owners.with_mode(mode));
        };
        if !self.known_owners.contains_key(owners) {
            let user = Some(self.owner(&owners[0], Owner::user)?);
            let group = Some(self.owner(&owners[1], Owner::group)?);
            self.known_owners.insert(owners.clone(), Access { user, group, mode: None });
        }
        Ok(self.known_owners[owners].with_mode(mode))
    }

    /// Like tar, prefers the name to the id. An id that Linux cannot have becomes root's.
    fn owner(&self, (name, id): &(String, u64), find: fn(&str) -> Result<Owner>) -> Result<Owner> {
        if self.options.uses_owner_names && !name.is_empty() {
            let named = find(name)?;
            if (Access { user: Some(named.clone()), ..Access::default() }).verify().is_ok() {
                return Ok(named);
            }
        }
        find(&if *id < u32::MAX.into() { id.to_string() } else { "0".into() })
    }
}
