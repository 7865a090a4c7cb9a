//! A folder of one commit as a tree of files. Nothing is checked out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail, ensure};
use brine_common::locked::Locked;
use brine_common::tree::{Tree, TreePath};
use gix_hash::ObjectId;
use gix_object::tree::EntryKind;
use gix_object::{CommitRefIter, TreeRefIter};

use super::repository::Objects;

/// Trees that name each other can hold more paths than any disk.
const MOST_ENTRIES: usize = 1_000_000;
const DEEPEST: usize = 200;
const MOST_LINKS: usize = 40;

type Folder = BTreeMap<String, (EntryKind, ObjectId)>;

pub(super) struct Commit {
    pub(super) id: ObjectId,
    objects: Arc<Objects>,
    folders: Mutex<BTreeMap<ObjectId, Arc<Folder>>>,
}

/// No path or link leads out of its root.
pub(super) struct Subtree {
    commit: Arc<Commit>,
    root: ObjectId,
    listing: Mutex<Option<Arc<[TreePath]>>>,
}

/// The folders from the root down to a place, and what is there if that is no folder.
type Place = (Vec<ObjectId>, Option<(EntryKind, ObjectId)>);

impl Commit {
    pub(super) fn new(id: ObjectId, objects: Arc<Objects>) -> Arc<Self> {
        Arc::new(Self { id, objects, folders: Mutex::default() })
    }

    /// `None` if the commit has no such folder.
    pub(super) fn subtree(self: &Arc<Self>, root: &TreePath) -> Result<Option<Subtree>> {
        let bytes = self.objects.read(self.id)?;
        let top = CommitRefIter::from_bytes(&bytes, self.id.kind()).tree_id();
        let top = top.map_err(|_| anyhow!("{} is not a commit", self.id))?;
        let Some((mut folders, None)) = self.find(vec![top], root.as_str(), &mut 0)? else {
            return Ok(None);
        };
        Ok(folders.pop().map(|root| Subtree {
            commit: self.clone(),
            root,
            listing: Mutex::default(),
        }))
    }

    fn folder(&self, id: ObjectId) -> Result<Arc<Folder>> {
        let folders = || self.folders.locked();
        if let Some(known) = folders().get(&id) {
            return Ok(known.clone());
        }
        let (bytes, mut folder) = (self.objects.read(id)?, Folder::new());
        for entry in TreeRefIter::from_bytes(&bytes, id.kind()) {
            let entry = entry.map_err(|_| anyhow!("{id} is not a well-formed tree"))?;
            let name = str::from_utf8(entry.filename)
                .ok()
                .filter(|name| !matches!(*name, "" | "." | "..") && !name.contains('/'));
            folder.extend(
                name.map(|name| (name.to_owned(), (entry.mode.kind(), entry.oid.to_owned()))),
            );
        }
        Ok(folders().entry(id).or_insert(folder.into()).clone())
    }

    /// Follows a path from the last of `folders`. A broken link is an error, so that it is not taken
    /// for a file that was left out on purpose.
    fn find(&self, folders: Vec<ObjectId>, path: &str, links: &mut usize) -> Result<Option<Place>> {
        let mut place = (folders, None);
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let (mut folders, None) = place else { return Ok(None) };
            if name == ".." {
                folders.pop();
                ensure!(!folders.is_empty(), "a link leads out of the root");
                place = (folders, None);
                continue;
            }
            let here = self.folder(*folders.last().context("there is no root")?)?;
            place = match here.get(name).copied() {
                None => return Ok(None),
                Some((EntryKind::Tree, id)) => ([folders, vec![id]].concat(), None),
                Some((EntryKind::Commit, _)) => {
                    bail!("{name} is a submodule, which is not fetched")
                }
                Some((EntryKind::Link, id)) => {
                    *links += 1;
                    ensure!(*links <= MOST_LINKS, "links lead in a circle");
                    let target = String::from_utf8_lossy(&self.objects.read(id)?).into_owned();
                    ensure!(!target.starts_with('/'), "a link leads out of the root");
                    self.find(folders, &target, links)?.context("a link leads nowhere")?
                }
                file => (folders, file),
            };
        }
        Ok(Some(place))
    }
}

impl Subtree {
    /// `open` holds the folders that are being listed. A link that cannot be followed is listed as
    /// a file, so that reading it says what is wrong.
    fn walk(
        &self,
        prefix: &str,
        folders: &[ObjectId],
        open: &mut Vec<ObjectId>,
        found: &mut (Vec<TreePath>, usize),
    ) -> Result<()> {
        let Some(&id) = folders.last().filter(|id| !open.contains(id)) else { return Ok(()) };
        open.push(id);
        ensure!(open.len() <= DEEPEST, "the tree is over {DEEPEST} folders deep");
        for (name, (kind, _)) in
            self.commit.folder(id)?.iter().filter(|(_, it)| it.0 != EntryKind::Commit)
        {
            found.1 += 1;
            ensure!(found.1 <= MOST_ENTRIES, "the tree has over {MOST_ENTRIES} entries");
            match self.commit.find(folders.to_vec(), name, &mut 0) {
                Ok(Some((below, None))) => {
                    self.walk(&format!("{prefix}{name}/"), &below, open, found)?
                }
                Err(error)
                    if *kind != EntryKind::Link || self.commit.objects.repository.is_damaged() =>
                {
                    return Err(error);
                }
                _ => found.0.push(TreePath::new(&format!("{prefix}{name}"))?),
            }
        }
        open.pop();
        Ok(())
    }
}

impl Tree for Subtree {
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        let read = || match self.commit.find(vec![self.root], path.as_str(), &mut 0)? {
            Some((_, Some((_, id)))) => self.commit.objects.read(id).map(Some),
            _ => Ok(None),
        };
        read().with_context(|| format!("cannot read {path}"))
    }

    fn list(&self) -> Result<Arc<[TreePath]>> {
        let mut listing = self.listing.locked();
        if let Some(known) = &*listing {
            return Ok(known.clone());
        }
        let mut found = (Vec::new(), 0);
        self.walk("", &[self.root], &mut Vec::new(), &mut found)?;
        found.0.sort();
        Ok(listing.insert(found.0.into()).clone())
    }
}
