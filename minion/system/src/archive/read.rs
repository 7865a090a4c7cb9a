//! Reads the members of an archive, and gives each a path that is below the destination.

use std::ffi::OsStr;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tar::EntryType;
use zip::{HasZipMetadata, ZipArchive, ZipReadOptions};

use super::{Archive, Format};
use crate::filesystem::Kind;

/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: usize = 4096;

pub(super) struct Member {
    /// As in the archive.
    pub(super) name: String,
    /// Relative to the destination. It is empty for the destination itself.
    pub(super) path: PathBuf,
    /// Whether the name, once stripped, begins with `./`.
    pub(super) is_dotted: bool,
    pub(super) kind: MemberKind,
    pub(super) mode: Option<u32>,
    pub(super) modified: Option<i64>,
    /// The name and id of the user, and those of the group.
    pub(super) owners: Option<[(String, u64); 2]>,
}

pub(super) enum MemberKind {
    Directory,
    File,
    Symlink(PathBuf),
    /// A link to the member that has this `path`.
    HardLink(PathBuf),
}

type Visit<'v> = &'v mut dyn FnMut(Member, &mut dyn Read) -> Result<()>;

impl Archive<'_> {
    /// Calls `visit` with each selected member and its data. Without `reads_data`, a zip archive's
    /// files and the targets of its symlinks are empty, and it needs no password.
    pub(super) fn for_each(&self, reads_data: bool, visit: Visit<'_>) -> Result<()> {
        let mut matched = vec![false; self.options.selected.len()];
        match self.options.format {
            Format::Tar => self.read_tar(&mut matched, visit)?,
            Format::Zip => self.read_zip(reads_data, &mut matched, visit)?,
        }
        match self.options.selected.iter().zip(matched).find(|(_, is_matched)| !is_matched) {
            Some(((name, _), _)) => bail!("it has no member {name:?}"),
            None => Ok(()),
        }
    }

    pub fn is_encrypted(&self) -> Result<bool> {
        let zip = self.zip()?;
        Ok((0..zip.len()).any(|index| zip.by_index_data(index).is_ok_and(|it| it.encrypted())))
    }

    fn zip(&self) -> Result<ZipArchive<BufReader<&std::fs::File>>> {
        ZipArchive::new(BufReader::new(&self.file))
            .context("it is not a zip archive, or is damaged")
    }

    fn read_tar(&self, matched: &mut [bool], visit: Visit<'_>) -> Result<()> {
        // The parser's errors quote the bytes that it took for a header.
        let damaged = |error: io::Error| {
            let cause = String::from_iter(error.to_string().escape_debug().take(200));
            anyhow!("it is not a tar archive, or is damaged: {cause}")
        };
        let mut tar = tar::Archive::new(self.decompressed()?);
        for entry in tar.entries()? {
            let mut entry = entry.map_err(damaged)?;
            let kind = entry.header().entry_type();
            // `V` is the label of a volume.
            if kind.is_pax_global_extensions() || kind.as_byte() == b'V' {
                continue;
            }
            let Some(mut member) = self.member(&entry.path_bytes(), matched)? else { continue };
            let name = &member.name;
            for extension in entry.pax_extensions().map_err(damaged)?.into_iter().flatten() {
                let is_sparse =
                    extension.is_ok_and(|it| it.key_bytes().starts_with(b"GNU.sparse."));
                ensure!(
                    !is_sparse,
                    "{name:?} is a sparse file in pax format, which is not supported"
                );
            }
            let link = entry.link_name_bytes().unwrap_or_default();
            member.kind = match kind {
                EntryType::Directory => MemberKind::Directory,
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => member.kind,
                EntryType::Symlink => {
                    let mut transforms =
                        self.options.transforms.iter().filter(|it| it.covers_symlinks);
                    symlink(name, &transforms.try_fold(link.to_vec(), |link, it| it.apply(&link))?)?
                }
                EntryType::Link => {
                    let target =
                        self.path(&link).with_context(|| format!("{name:?} is a hard link"))?;
                    MemberKind::HardLink(target.map(|(path, _)| path).unwrap_or_default())
                }
                _ => bail!("{name:?} is not a file, a directory or a link; `--exclude` skips it"),
            };
            let header = entry.header();
            member.mode = Some(header.mode().map_err(damaged)? & 0o7777);
            member.modified = header.mtime().ok().and_then(|it| it.try_into().ok());
            let owner = |name: Option<&[u8]>, id: io::Result<u64>| {
                (String::from_utf8_lossy(name.unwrap_or_default()).into(), id.unwrap_or(0))
            };
            member.owners = Some([
                owner(header.username_bytes(), header.uid()),
                owner(header.groupname_bytes(), header.gid()),
            ]);
            let left = entry.size();
            visit(member, &mut ExactLength { data: &mut entry, left })?;
        }
        // A compressed stream has its checksum at the end.
        io::copy(&mut tar.into_inner(), &mut io::sink()).map(drop).map_err(damaged)
    }

    fn read_zip(&self, reads_data: bool, matched: &mut [bool], visit: Visit<'_>) -> Result<()> {
        let mut zip = self.zip()?;
        let password = self.options.password.as_ref().map(|it| it.expose().as_bytes());
        for index in 0..zip.len() {
            let entry = zip.by_index_data(index)?;
            let Some(mut member) = self.member(entry.name()?.as_bytes(), matched)? else {
                continue;
            };
            let (mode, left) = (entry.get_metadata().external_attributes >> 16, entry.size());
            member.mode = Some(mode & 0o777).filter(|mode| *mode != 0);
            let kind = Kind::from_raw_mode(mode);
            if kind == Kind::Directory {
                member.kind = MemberKind::Directory;
            }
            if self.options.flattens && matches!(member.kind, MemberKind::Directory) {
                continue;
            }
            if !reads_data {
                if kind == Kind::Symlink {
                    member.kind = MemberKind::Symlink(PathBuf::new());
                }
                visit(member, &mut io::empty())?;
                continue;
            }
            ensure!(password.is_some() || !entry.encrypted(), "it is encrypted; set `password`");
            let mut file = zip
                .by_index_with_options(index, ZipReadOptions::new().password(password))
                .with_context(|| format!("cannot read {:?}", member.name))?;
            let mut data = ExactLength { data: &mut file, left };
            if kind == Kind::Symlink {
                let mut target = Vec::new();
                data.by_ref().take(MAX_PATH_BYTES as u64).read_to_end(&mut target)?;
                member.kind = symlink(&member.name, &target)?;
            }
            visit(member, &mut data)?;
        }
        Ok(())
    }

    /// Returns a file or a directory, according to the name, or `None` if the options leave it out.
    fn member(&self, bytes: &[u8], matched: &mut [bool]) -> Result<Option<Member>> {
        self.ctx.cancellation().check()?;
        let (place, name) = (self.path(bytes)?, String::from_utf8_lossy(bytes).into_owned());
        let is_included = self.options.includes(&name, matched)?;
        let kind = if name.ends_with('/') { MemberKind::Directory } else { MemberKind::File };
        Ok(place.filter(|_| is_included).map(|(path, is_dotted)| Member {
            name,
            path,
            is_dotted,
            kind,
            mode: None,
            modified: None,
            owners: None,
        }))
    }

    /// Returns a member's `path` and `is_dotted`, or `None` if stripping leaves nothing of its name.
    fn path(&self, name: &[u8]) -> Result<Option<(PathBuf, bool)>> {
        let renamed;
        let name = if self.options.transforms.is_empty() {
            name
        } else {
            let original = name.strip_suffix(b"/").unwrap_or(name).to_vec();
            renamed =
                self.options.transforms.iter().try_fold(original, |name, it| it.apply(&name))?;
            // `s/^app//` leaves a slash in front.
            renamed.strip_prefix(b"/").unwrap_or(&renamed)
        };
        ensure!(name.len() < MAX_PATH_BYTES, "a member's name is too long");
        let shown = String::from_utf8_lossy(name);
        ensure!(!name.contains(&0), "the name {shown:?} has a NUL byte");
        let parts = Vec::from_iter(name.split(|it| *it == b'/').filter(|it| !it.is_empty()));
        ensure!(
            !name.starts_with(b"/") && !parts.iter().any(|part| *part == b".."),
            "the name {shown:?} may lead out of the destination: it is absolute, or has `..`"
        );
        let strip =
            if self.options.flattens { parts.len().saturating_sub(1) } else { self.options.strip };
        let kept = parts.get(strip..).unwrap_or_default();
        let path = kept.iter().filter(|part| **part != b".").map(|part| OsStr::from_bytes(part));
        Ok(kept.first().map(|first| (path.collect(), *first == b".")))
    }
}

/// The target can be anything, because extraction never follows a symlink out of the destination.
fn symlink(name: &str, target: &[u8]) -> Result<MemberKind> {
    let is_valid = (1..MAX_PATH_BYTES).contains(&target.len()) && !target.contains(&0);
    ensure!(is_valid, "the symlink {name:?} has no valid target");
    Ok(MemberKind::Symlink(Path::new(OsStr::from_bytes(target)).into()))
}

/// A member's data, which must be as long as its header says.
struct ExactLength<'a> {
    data: &'a mut dyn Read,
    left: u64,
}

impl Read for ExactLength<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.data.read(buffer)?;
        let is_short = length == 0 && !buffer.is_empty() && self.left > 0;
        let left = self.left.checked_sub(length as u64).filter(|_| !is_short);
        self.left = left.ok_or_else(|| io::Error::other("its length is wrong"))?;
        Ok(length)
    }
}
