//! Reads a directory of a commit as a file tree, without checking it out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_runtime::locked::Locked;
use brine_sls::tree::{Entries, FileEntry, Tree, TreePath};
use gix_hash::ObjectId;
use gix_object::tree::EntryKind;
use gix_object::{CommitRefIter, TreeRefIter};

use super::repository::Objects;

/// Bounds a listing: trees that reference the same subtrees can expand to more paths than any disk
/// could hold.
const MAX_ENTRIES: usize = 1_000_000;
const MAX_DEPTH: usize = 200;
const MAX_SYMLINKS: usize = 40;

type Directory = BTreeMap<String, (EntryKind, ObjectId)>;

pub(super) struct Commit {
    pub(super) id: ObjectId,
    objects: Arc<Objects>,
    dirs: Mutex<BTreeMap<ObjectId, Arc<Directory>>>,
}

/// A directory of a commit. Paths and symlinks cannot escape it.
pub(super) struct Subtree {
    commit: Arc<Commit>,
    root: ObjectId,
    listing: Mutex<Option<Arc<[TreePath]>>>,
}

/// The directories from the root down to a path, and its last entry if that is not a directory.
type ResolvedPath = (Vec<ObjectId>, Option<(EntryKind, ObjectId)>);

impl Commit {
    pub(super) fn new(id: ObjectId, objects: Arc<Objects>) -> Arc<Self> {
        Arc::new(Self { id, objects, dirs: Mutex::default() })
    }

    /// Returns `None` if the commit has no such directory.
    pub(super) fn subtree(self: &Arc<Self>, root: &TreePath) -> Result<Option<Subtree>> {
        let bytes = self.objects.read(self.id)?;
        let top = CommitRefIter::from_bytes(&bytes, self.id.kind()).tree_id();
        let top = top.map_err(|_| anyhow!("{} is not a commit", self.id))?;
        let Some((mut dirs, None)) = self.resolve(vec![top], root.as_str(), &mut 0)? else {
            return Ok(None);
        };
        Ok(dirs.pop().map(|root| Subtree { commit: self.clone(), root, listing: Mutex::default() }))
    }

    fn read_dir(&self, id: ObjectId) -> Result<Arc<Directory>> {
        let dirs = || self.dirs.locked();
        if let Some(cached) = dirs().get(&id) {
            return Ok(cached.clone());
        }
        let (bytes, mut dir) = (self.objects.read(id)?, Directory::new());
        for entry in TreeRefIter::from_bytes(&bytes, id.kind()) {
            let entry = entry.map_err(|_| anyhow!("{id} is not a well-formed tree"))?;
            let name = str::from_utf8(entry.filename)
                .ok()
                .filter(|name| !matches!(*name, "" | "." | "..") && !name.contains('/'));
            dir.extend(
                name.map(|name| (name.to_owned(), (entry.mode.kind(), entry.oid.to_owned()))),
            );
        }
        Ok(dirs().entry(id).or_insert(dir.into()).clone())
    }

    /// Resolves `path` relative to the last of `dirs`. A broken symlink is an error, so that it is
    /// not mistaken for a file that is absent on purpose.
    fn resolve(
        &self,
        dirs: Vec<ObjectId>,
        path: &str,
        links: &mut usize,
    ) -> Result<Option<ResolvedPath>> {
        let mut resolved = (dirs, None);
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let (mut dirs, None) = resolved else { return Ok(None) };
            if name == ".." {
                dirs.pop();
                ensure!(!dirs.is_empty(), "a link leads out of the root");
                resolved = (dirs, None);
                continue;
            }
            let current = self.read_dir(*dirs.last().context("there is no root")?)?;
            resolved = match current.get(name).copied() {
                None => return Ok(None),
                Some((EntryKind::Tree, id)) => ([dirs, vec![id]].concat(), None),
                Some((EntryKind::Commit, _)) => {
                    bail!("{name} is a submodule, which is not fetched")
                }
                Some((EntryKind::Link, id)) => {
                    *links += 1;
                    ensure!(*links <= MAX_SYMLINKS, "too many levels of symbolic links");
                    let target = String::from_utf8_lossy(&self.objects.read(id)?).into_owned();
                    ensure!(!target.starts_with('/'), "a link leads out of the root");
                    self.resolve(dirs, &target, links)?.context("a link leads nowhere")?
                }
                file => (dirs, file),
            };
        }
        Ok(Some(resolved))
    }
}

#[derive(Default)]
struct Found {
    files: Vec<TreePath>,
    entries: usize,
    /// `None` if only the names of the files are wanted.
    described: Option<Entries>,
}

/// `last` is the last entry of a [`ResolvedPath`].
fn describe(last: Option<(EntryKind, ObjectId)>, link: Option<String>) -> FileEntry {
    let is_executable = last.is_none_or(|(kind, _)| kind == EntryKind::BlobExecutable);
    let mode = if is_executable { 0o755 } else { 0o644 };
    FileEntry { is_directory: last.is_none(), mode, link }
}

impl Subtree {
    /// Lists files recursively. `ancestors` holds the directories being listed, to break cycles. A
    /// symlink that cannot be followed is listed as a file, so that reading it reports the error.
    fn walk(
        &self,
        prefix: &str,
        dirs: &[ObjectId],
        ancestors: &mut Vec<ObjectId>,
        found: &mut Found,
    ) -> Result<()> {
        let Some(&id) = dirs.last().filter(|id| !ancestors.contains(id)) else { return Ok(()) };
        ancestors.push(id);
        ensure!(ancestors.len() <= MAX_DEPTH, "the tree is over {MAX_DEPTH} directories deep");
        for (name, &(kind, object)) in
            self.commit.read_dir(id)?.iter().filter(|(_, it)| it.0 != EntryKind::Commit)
        {
            found.entries += 1;
            ensure!(found.entries <= MAX_ENTRIES, "the tree has over {MAX_ENTRIES} entries");
            let resolved = self.commit.resolve(dirs.to_vec(), name, &mut 0);
            if let Some(described) = &mut found.described {
                let link = (kind == EntryKind::Link).then(|| self.commit.objects.read(object));
                let link = link.transpose()?.map(|it| String::from_utf8_lossy(&it).into_owned());
                let last =
                    if let Ok(Some((_, last))) = resolved { last } else { Some((kind, object)) };
                described.insert(TreePath::new(&format!("{prefix}{name}"))?, describe(last, link));
            }
            match resolved {
                Ok(Some((below, None))) => {
                    self.walk(&format!("{prefix}{name}/"), &below, ancestors, found)?
                }
                Err(error)
                    if kind != EntryKind::Link || self.commit.objects.repository.is_damaged() =>
                {
                    return Err(error);
                }
                _ => found.files.push(TreePath::new(&format!("{prefix}{name}"))?),
            }
        }
        ancestors.pop();
        Ok(())
    }
}

impl Tree for Subtree {
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        let read = || match self.commit.resolve(vec![self.root], path.as_str(), &mut 0)? {
            Some((_, Some((_, id)))) => self.commit.objects.read(id).map(Some),
            _ => Ok(None),
        };
        read().with_context(|| format!("cannot read {path}"))
    }

    fn list(&self) -> Result<Arc<[TreePath]>> {
        let mut listing = self.listing.locked();
        if let Some(cached) = &*listing {
            return Ok(cached.clone());
        }
        let mut found = Found::default();
        self.walk("", &[self.root], &mut Vec::new(), &mut found)?;
        found.files.sort();
        Ok(listing.insert(found.files.into()).clone())
    }

    fn entries(&self, path: &TreePath) -> Result<Entries> {
        let resolved = self.commit.resolve(vec![self.root], path.as_str(), &mut 0);
        let Some((dirs, last)) = resolved.with_context(|| format!("cannot read {path}"))? else {
            return Ok(Entries::new());
        };
        let described = Some(Entries::from([(path.clone(), describe(last, None))]));
        let mut found = Found { described, ..Found::default() };
        if last.is_none() {
            let mut ancestors = dirs[..dirs.len() - 1].to_vec();
            self.walk(&path.as_prefix(), &dirs, &mut ancestors, &mut found)?;
        }
        Ok(found.described.unwrap_or_default())
    }
}
