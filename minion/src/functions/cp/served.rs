//! One environment of a master's file server, as a tree that does not change.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_common::locked::Locked;
use brine_common::tree::{Content, LARGEST_BYTES, Tree, TreePath};
use brine_wire::ToMaster;
use brine_wire::files::{
    FetchFile, FetchFiles, FileHash, FileReply, ListFiles, MOST_FILES, PIECE_BYTES, Shelf,
};
use brine_wire::packet::Request;

use super::cache::Cache;
use crate::functions::reach::{Way, within};
use crate::functions::work::Waiter;

/// How long a master may take over one request, with a whole fleet ahead in its queue.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);

/// How often a file that changes while it is sent is begun.
const ATTEMPTS: usize = 3;

/// A session with the master whose files these are.
#[derive(Clone)]
pub(super) struct Line {
    pub(super) way: Arc<Way>,
    pub(super) waiter: Waiter,
}

pub(super) struct ServedTree {
    line: Line,
    shelf: Shelf,
    cache: Cache,
    /// The master is asked once about each file.
    known: Mutex<HashMap<TreePath, Known>>,
    listing: OnceLock<Arc<[TreePath]>>,
}

#[derive(Clone)]
enum Known {
    Absent,
    Cached(FileHash),
    /// The cache could not take it. A full disk must not keep out the states that would clear it.
    InMemory(Arc<[u8]>),
}

impl Line {
    pub(super) fn ask<R: Request<Message = ToMaster>>(&self, request: R) -> Result<R::Reply> {
        self.waiter.wait(within(PATIENCE, self.way.sender.call(request)))
    }
}

impl ServedTree {
    pub(super) fn new(line: Line, shelf: Shelf, cache: Cache) -> Self {
        Self { line, shelf, cache, known: Mutex::default(), listing: OnceLock::new() }
    }

    /// Asks about many files in few requests. Whatever goes wrong shows when a file is read.
    pub(super) fn prefetch(&self, mut paths: Vec<TreePath>) {
        paths.sort();
        paths.dedup();
        paths.retain(|path| !self.known().contains_key(path) && !self.cache.has_large(path));
        let mut rest = paths.as_slice();
        while !rest.is_empty() {
            let have = |path: &TreePath| (path.to_string(), self.cache.open(path).map(|it| it.0));
            let files = Vec::from_iter(rest.iter().take(MOST_FILES).map(have));
            let request = FetchFiles { shelf: self.shelf.clone(), files: files.clone() };
            let replies = self.line.ask(request).unwrap_or_default();
            if replies.is_empty() || replies.len() > files.len() {
                return;
            }
            let (answered, later) = rest.split_at(replies.len());
            for ((path, (_, have)), reply) in answered.iter().zip(files).zip(replies) {
                let known = reply.and_then(|reply| self.take_whole(path, have, &reply));
                self.known().extend(known.map(|known| (path.clone(), known)));
            }
            rest = later;
        }
    }

    /// `None` unless the reply settles what the file is.
    fn take_whole(
        &self,
        path: &TreePath,
        have: Option<FileHash>,
        reply: &FileReply,
    ) -> Option<Known> {
        match reply {
            FileReply::Absent => Some(Known::Absent),
            FileReply::Unchanged => have.map(Known::Cached),
            FileReply::Piece(_, piece) if piece.len() >= PIECE_BYTES => None,
            FileReply::Piece(hash, piece) => {
                let bytes = Arc::<[u8]>::from(piece.as_slice());
                let hash = hash.filter(|hash| blake3::hash(&bytes) == hash.0)?;
                Some(match self.cache.store(path, &Content::Bytes(bytes.clone())) {
                    Ok(()) => Known::Cached(hash),
                    Err(_) => Known::InMemory(bytes),
                })
            }
        }
    }

    fn fetch(
        &self,
        path: &TreePath,
        copy: Option<(FileHash, Content)>,
    ) -> Result<(Known, Option<Content>)> {
        let have = copy.as_ref().map(|(hash, _)| *hash);
        let ask = |offset| {
            self.line.ask(FetchFile {
                shelf: self.shelf.clone(),
                path: path.to_string(),
                offset,
                have,
            })
        };
        for _ in 0..ATTEMPTS {
            let reply = ask(0)?;
            let (promised, mut piece) = match (self.take_whole(path, have, &reply), reply) {
                (Some(known), FileReply::Piece(_, piece)) => {
                    return Ok((known, Some(Content::Bytes(piece.as_slice().into()))));
                }
                (Some(known), FileReply::Unchanged) => return Ok((known, copy.map(|it| it.1))),
                (Some(known), FileReply::Absent) => return Ok((known, None)),
                (None, FileReply::Piece(hash, piece)) => (hash, piece),
                (None, _) => continue,
            };
            let mut draft = self.cache.draft()?;
            while draft.add(&piece)? {
                let FileReply::Piece(_, next) = ask(draft.len())? else { break };
                piece = next;
            }
            let hash = draft.hash();
            if promised == Some(hash) {
                return Ok((
                    Known::Cached(hash),
                    Some(Content::File(self.cache.keep(draft, path)?)),
                ));
            }
        }
        bail!("salt://{path} keeps changing while it is sent")
    }

    fn known(&self) -> MutexGuard<'_, HashMap<TreePath, Known>> {
        self.known.locked()
    }
}

impl Tree for ServedTree {
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        let content = match self.content(path)? {
            None => return Ok(None),
            Some(Content::Bytes(bytes)) => return Ok(Some(bytes)),
            Some(content) => content,
        };
        let size = content.size()?;
        ensure!(size <= LARGEST_BYTES as u64, "{path} is larger than the limit of 64 MiB");
        let pieces = (0..size).step_by(PIECE_BYTES).map(|offset| content.piece(offset));
        Ok(Some(pieces.collect::<Result<Vec<_>>>()?.concat().into()))
    }

    fn content(&self, path: &TreePath) -> Result<Option<Content>> {
        let expected = match self.known().get(path).cloned() {
            Some(Known::Absent) => return Ok(None),
            Some(Known::InMemory(bytes)) => return Ok(Some(Content::Bytes(bytes))),
            Some(Known::Cached(hash)) => Some(hash),
            None => None,
        };
        let copy = match self.cache.open(path) {
            Some((hash, content)) if Some(hash) == expected => return Ok(Some(content)),
            other => other,
        };
        let (known, content) =
            self.fetch(path, copy).with_context(|| format!("cannot get salt://{path}"))?;
        let is_same =
            expected.is_none() || content.as_ref().map(Content::hash).transpose()? == expected;
        ensure!(is_same, "salt://{path} has changed on the master since this run first read it");
        self.known().insert(path.clone(), known);
        Ok(content)
    }

    fn list(&self) -> Result<Arc<[TreePath]>> {
        if let Some(known) = self.listing.get() {
            return Ok(known.clone());
        }
        let mut all = Vec::<TreePath>::new();
        loop {
            let after = all.last().map(TreePath::to_string);
            let page = self.line.ask(ListFiles { shelf: self.shelf.clone(), after })?;
            if page.is_empty() {
                return Ok(self.listing.get_or_init(|| all.into()).clone());
            }
            for path in page {
                all.push(TreePath::new(&path)?);
            }
        }
    }
}
