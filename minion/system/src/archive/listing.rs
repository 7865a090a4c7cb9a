//! The paths that an archive's extraction creates.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::read::{Member, MemberKind};
use super::{Archive, Format};

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum EntryKind {
    Directory = b'd',
    /// A directory that has members, but is not a member itself.
    Parent = b'p',
    File = b'f',
    Symlink = b'l',
}

impl EntryKind {
    const ALL: [Self; 4] = [Self::Directory, Self::Parent, Self::File, Self::Symlink];

    pub fn is_directory(self) -> bool {
        matches!(self, Self::Directory | Self::Parent)
    }
}

pub struct Listing {
    /// Relative paths. A directory is directly followed by what it contains.
    pub entries: Vec<(PathBuf, EntryKind)>,
    /// Whether the top level has a file or several directories. As in Salt, `./` counts as the
    /// one directory of the names that begin with it.
    pub is_scattered: bool,
}

impl Archive<'_> {
    /// Lists the archive. With `verifies`, this also checks the password and every checksum.
    pub fn list(&self, verifies: bool) -> Result<Listing> {
        let (mut entries, mut top_directories) = (BTreeMap::new(), BTreeSet::new());
        let mut has_top_file = false;
        self.for_each(verifies, &mut |member, data| {
            io::copy(data, &mut io::sink())
                .with_context(|| format!("{:?} is damaged", member.name))?;
            let Some(kind) = add(&mut entries, &member)? else { return Ok(()) };
            let (depth, is_zip) = (member.path.iter().count(), self.options.format == Format::Zip);
            if !member.is_dotted {
                has_top_file |= depth == 1 && kind == EntryKind::File;
                if depth == 1 && kind == EntryKind::Directory || depth == 2 && is_zip {
                    top_directories.extend(member.path.iter().next().map(OsStr::to_owned));
                }
            }
            Ok(())
        })?;
        // Salt looks at the names before they are transformed, so any result is accepted here.
        let is_scattered =
            (has_top_file || top_directories.len() > 1) && self.options.transforms.is_empty();
        Ok(Listing { entries: entries.into_iter().collect(), is_scattered })
    }
}

/// Adds a member and its parents, and returns its kind, or `None` for the destination itself.
fn add(entries: &mut BTreeMap<PathBuf, EntryKind>, member: &Member) -> Result<Option<EntryKind>> {
    let name = &member.name;
    let kind = match &member.kind {
        MemberKind::Directory => EntryKind::Directory,
        MemberKind::File => EntryKind::File,
        MemberKind::Symlink(_) => EntryKind::Symlink,
        MemberKind::HardLink(target) => {
            let kind = entries.get(target).copied().filter(|kind| !kind.is_directory());
            kind.with_context(|| {
                format!("{name:?} is a hard link to a file that is not extracted")
            })?
        }
    };
    if member.path.as_os_str().is_empty() {
        ensure!(kind.is_directory(), "{name:?} would replace the destination");
        return Ok(None);
    }
    for parent in member.path.ancestors().skip(1).filter(|it| !it.as_os_str().is_empty()) {
        if let Some(known) = entries.get(parent) {
            ensure!(known.is_directory(), "{name:?} is below {parent:?}, a symlink or a file");
            break;
        }
        entries.insert(parent.into(), EntryKind::Parent);
    }
    let old = entries.insert(member.path.clone(), kind);
    ensure!(
        old.is_none_or(|old| old.is_directory() == kind.is_directory()),
        "{name:?} is both a directory, and a symlink or a file"
    );
    Ok(Some(kind))
}

impl Listing {
    pub fn top_level(&self) -> impl Iterator<Item = &Path> {
        let paths = self.entries.iter().map(|(path, _)| path.as_path());
        paths.filter(|path| !path.as_os_str().as_bytes().contains(&b'/'))
    }

    /// A flag, and then a kind, a path and a NUL for each entry.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![self.is_scattered.into()];
        for (path, kind) in &self.entries {
            bytes.push(*kind as u8);
            bytes.extend(path.as_os_str().as_bytes());
            bytes.push(0);
        }
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (flag, entries) = bytes.split_first()?;
        let entries = entries.strip_suffix(b"\0")?.split(|byte| *byte == 0).map(|entry| {
            let (letter, path) = entry.split_first()?;
            let kind = EntryKind::ALL.into_iter().find(|kind| *kind as u8 == *letter)?;
            Some((OsStr::from_bytes(path).into(), kind))
        });
        Some(Self { entries: entries.collect::<Option<_>>()?, is_scattered: *flag != 0 })
    }
}
