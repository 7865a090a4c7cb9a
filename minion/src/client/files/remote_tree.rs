//! One environment of a master's file server, presented as an immutable tree.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::locked::Locked;
use brine_sls::tree::{Content, Entries, MAX_BYTES, Tree, TreePath};
use brine_system::Cancellation;
use brine_wire::ToMaster;
use brine_wire::link::packet::Request;
use brine_wire::minion::files::{
    FetchFile, FetchFiles, FileEnvironment, FileHash, FileReply, MAX_FILES, PIECE_BYTES,
};

use super::cache::Cache;
use super::listing::{self, REQUEST_TIMEOUT};
use crate::client::{MasterSession, with_timeout};

/// Maximum attempts to download a file that changes during the transfer.
const MAX_ATTEMPTS: usize = 3;

/// A blocking client for one master's file server.
#[derive(Clone)]
pub(super) struct FileServerClient {
    pub(super) session: Arc<MasterSession>,
    pub(super) cancellation: Cancellation,
}

pub(super) struct RemoteTree {
    client: FileServerClient,
    location: FileEnvironment,
    cache: Cache,
    /// The result for each file, so that the master is asked about it only once.
    states: Mutex<HashMap<TreePath, FileState>>,
    listing: OnceLock<Arc<[TreePath]>>,
}

#[derive(Clone)]
enum FileState {
    Absent,
    Cached(FileHash),
    /// The file could not be cached. A full disk must not block the states that would free space.
    InMemory(Arc<[u8]>),
}

impl FileServerClient {
    pub(super) fn request<R: Request<Message = ToMaster>>(&self, request: R) -> Result<R::Reply> {
        self.cancellation.wait(with_timeout(REQUEST_TIMEOUT, self.session.sender.call(request)))
    }
}

impl RemoteTree {
    pub(super) fn new(client: FileServerClient, location: FileEnvironment, cache: Cache) -> Self {
        Self { client, location, cache, states: Mutex::default(), listing: OnceLock::new() }
    }

    /// Fetches many files in a few requests. Errors are ignored here, and surface when the file is
    /// read.
    pub(super) fn prefetch(&self, mut paths: Vec<TreePath>) {
        paths.sort();
        paths.dedup();
        paths.retain(|path| !self.states().contains_key(path) && !self.cache.has_large(path));
        let mut rest = paths.as_slice();
        while !rest.is_empty() {
            let have = |path: &TreePath| (path.to_string(), self.cache.open(path).map(|it| it.0));
            let files = Vec::from_iter(rest.iter().take(MAX_FILES).map(have));
            let request = FetchFiles { location: self.location.clone(), files: files.clone() };
            let replies = self.client.request(request).unwrap_or_default();
            if replies.is_empty() || replies.len() > files.len() {
                return;
            }
            let (answered, later) = rest.split_at(replies.len());
            for ((path, (_, have)), reply) in answered.iter().zip(files).zip(replies) {
                let known = reply.and_then(|reply| self.resolve_reply(path, have, &reply));
                self.states().extend(known.map(|known| (path.clone(), known)));
            }
            rest = later;
        }
    }

    /// Returns the file's state if this one reply determines it, caching the content of a small
    /// file.
    fn resolve_reply(
        &self,
        path: &TreePath,
        have: Option<FileHash>,
        reply: &FileReply,
    ) -> Option<FileState> {
        match reply {
            FileReply::Absent => Some(FileState::Absent),
            FileReply::Unchanged => have.map(FileState::Cached),
            FileReply::Piece(_, piece) if piece.len() >= PIECE_BYTES => None,
            FileReply::Piece(hash, piece) => {
                let bytes = Arc::<[u8]>::from(piece.as_slice());
                let hash = hash.filter(|hash| blake3::hash(&bytes) == hash.0)?;
                Some(match self.cache.store(path, &Content::Bytes(bytes.clone())) {
                    Ok(()) => FileState::Cached(hash),
                    Err(_) => FileState::InMemory(bytes),
                })
            }
        }
    }

    fn fetch(
        &self,
        path: &TreePath,
        cached: Option<(FileHash, Content)>,
    ) -> Result<(FileState, Option<Content>)> {
        let cached_hash = cached.as_ref().map(|(hash, _)| *hash);
        let fetch_piece = |offset| {
            self.client.request(FetchFile {
                location: self.location.clone(),
                path: path.to_string(),
                offset,
                cached_hash,
            })
        };
        for _ in 0..MAX_ATTEMPTS {
            let reply = fetch_piece(0)?;
            let (expected_hash, mut piece) =
                match (self.resolve_reply(path, cached_hash, &reply), reply) {
                    (Some(known), FileReply::Piece(_, piece)) => {
                        return Ok((known, Some(Content::Bytes(piece.as_slice().into()))));
                    }
                    (Some(known), FileReply::Unchanged) => {
                        return Ok((known, cached.map(|it| it.1)));
                    }
                    (Some(known), FileReply::Absent) => return Ok((known, None)),
                    (None, FileReply::Piece(hash, piece)) => (hash, piece),
                    (None, _) => continue,
                };
            let mut partial = self.cache.begin_file()?;
            while partial.append(&piece)? {
                let FileReply::Piece(_, next) = fetch_piece(partial.len())? else { break };
                piece = next;
            }
            let hash = partial.hash();
            if expected_hash == Some(hash) {
                return Ok((
                    FileState::Cached(hash),
                    Some(Content::File(self.cache.commit(partial, path)?)),
                ));
            }
        }
        bail!("salt://{path} keeps changing while it is sent")
    }

    fn states(&self) -> MutexGuard<'_, HashMap<TreePath, FileState>> {
        self.states.locked()
    }
}

impl Tree for RemoteTree {
    fn read(&self, path: &TreePath) -> Result<Option<Arc<[u8]>>> {
        self.content(path)?.map(|content| whole(content, path)).transpose()
    }

    fn content(&self, path: &TreePath) -> Result<Option<Content>> {
        let expected = match self.states().get(path).cloned() {
            Some(FileState::Absent) => return Ok(None),
            Some(FileState::InMemory(bytes)) => return Ok(Some(Content::Bytes(bytes))),
            Some(FileState::Cached(hash)) => Some(hash),
            None => None,
        };
        let cached = match self.cache.open(path) {
            Some((hash, content)) if Some(hash) == expected => return Ok(Some(content)),
            other => other,
        };
        let (known, content) =
            self.fetch(path, cached).with_context(|| format!("cannot get salt://{path}"))?;
        let is_same =
            expected.is_none() || content.as_ref().map(Content::hash).transpose()? == expected;
        ensure!(is_same, "salt://{path} has changed on the master since this run first read it");
        self.states().insert(path.clone(), known);
        Ok(content)
    }

    fn list(&self) -> Result<Arc<[TreePath]>> {
        if let Some(known) = self.listing.get() {
            return Ok(known.clone());
        }
        let FileServerClient { session, cancellation } = &self.client;
        let all = cancellation.wait(listing::all_files(session, &self.location))?;
        Ok(self.listing.get_or_init(|| all.into()).clone())
    }

    fn entries(&self, path: &TreePath) -> Result<Entries> {
        let FileServerClient { session, cancellation } = &self.client;
        cancellation.wait(listing::entries(session, &self.location, path))
    }
}

/// Reads a file into memory, unless it is larger than a tree's limit.
pub(super) fn whole(content: Content, path: &TreePath) -> Result<Arc<[u8]>> {
    if let Content::Bytes(bytes) = content {
        return Ok(bytes);
    }
    let size = content.size()?;
    ensure!(size <= MAX_BYTES as u64, "{path} is larger than the limit of 64 MiB");
    let pieces = (0..size).step_by(PIECE_BYTES).map(|offset| content.piece(offset));
    Ok(pieces.collect::<Result<Vec<_>>>()?.concat().into())
}
