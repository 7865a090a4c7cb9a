//! The file server: `salt://` from folders and from git.

mod views;

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use brine_common::config::{OneOrMany, Settings};
use brine_common::locked::Locked;
use brine_common::service::blocking;
use brine_common::settings;
use brine_common::target::Nodegroups;
use brine_common::transport::Responder;
use brine_common::tree::{Content, Folders, Layers, Tree, TreePath};
use brine_wire::files::{
    FetchFile, FetchFiles, FileHash, FileReply, ListFiles, MOST_FILES, OpenFiles, OpenedFiles,
    PIECE_BYTES, Shelf,
};
use serde::Deserialize;
use tokio::sync::Semaphore;

use self::views::Views;
use crate::git::{GitSettings, GitView, Remotes};

/// How many requests use the disk at a time. The others wait, and count against their connections.
const READERS: usize = 4;

/// The hashes of large files that are remembered.
const HASHES: usize = 10_000;

/// About the most that a reply with many files, or many paths, carries.
const REPLY_BYTES: usize = 4 * PIECE_BYTES;

brine_common::shown_by_name!(Backend);

settings! {
    struct Backends {
        /// Where files are looked for, in order: roots and gitfs.
        fileserver_backend: OneOrMany<Backend> = OneOrMany(vec![Backend::Roots]),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Backend {
    Roots,
    #[serde(alias = "git")]
    Gitfs,
}

pub(crate) struct FileSettings {
    backends: Vec<Backend>,
    roots: Folders,
}

impl FileSettings {
    pub(crate) fn read(settings: &Settings, git: &GitSettings) -> Result<Self> {
        let OneOrMany(backends) = settings.section::<Backends>()?.fileserver_backend;
        if git.has_files() && !backends.contains(&Backend::Gitfs) {
            tracing::warn!(
                "gitfs_remotes are not served, since fileserver_backend does not name gitfs"
            );
        }
        Ok(Self { backends, roots: Folders::of_files(settings)? })
    }
}

#[derive(Clone)]
pub(crate) struct Files(Arc<Shared>);

/// A file's device, inode, size and time of change.
type Stamp = (u64, u64, u64, i64, i64);

struct Shared {
    settings: FileSettings,
    git: Remotes,
    views: Views,
    turns: Semaphore,
    hashes: Mutex<HashMap<Stamp, FileHash>>,
}

impl Files {
    pub(crate) fn new(settings: FileSettings, git: Remotes) -> Self {
        Self(Arc::new(Shared {
            settings,
            git,
            views: Views::default(),
            turns: Semaphore::new(READERS),
            hashes: Mutex::default(),
        }))
    }

    pub(crate) fn serve_opening(&self, nodegroups: Arc<Nodegroups>, responder: Responder) {
        let files = self.clone();
        tokio::spawn(async move { responder.finish::<OpenFiles>(files.open(&nodegroups).await) });
    }

    pub(crate) fn serve(
        &self,
        FetchFile { shelf, path, offset, have }: FetchFile,
        responder: Responder,
    ) {
        let (files, shared) = (self.clone(), self.0.clone());
        let read =
            move |tree: &Layers| shared.piece(tree.content(&TreePath::new(&path)?)?, offset, have);
        tokio::spawn(async move { responder.finish::<FetchFile>(files.at(shelf, read).await) });
    }

    pub(crate) fn serve_many(
        &self,
        FetchFiles { shelf, files: wanted }: FetchFiles,
        responder: Responder,
    ) {
        let (files, shared) = (self.clone(), self.0.clone());
        let read = move |tree: &Layers| {
            let (mut replies, mut bytes) = (Vec::new(), 0);
            for (path, have) in wanted.into_iter().take(MOST_FILES) {
                let reply = shared.small_file(tree, &path, have).ok();
                if let Some(FileReply::Piece(_, piece)) = &reply {
                    bytes += piece.len();
                }
                replies.push(reply);
                if bytes >= REPLY_BYTES {
                    break;
                }
            }
            Ok(replies)
        };
        tokio::spawn(async move { responder.finish::<FetchFiles>(files.at(shelf, read).await) });
    }

    pub(crate) fn serve_list(&self, ListFiles { shelf, after }: ListFiles, responder: Responder) {
        let files = self.clone();
        let page = move |tree: &Layers| {
            let (all, mut bytes) = (tree.list()?, 0);
            let later = all.iter().map(TreePath::as_str).filter(|it| Some(*it) > after.as_deref());
            let fitting = later.take_while(|path| {
                bytes += path.len() + 5;
                bytes < REPLY_BYTES
            });
            Ok(fitting.map(str::to_owned).collect())
        };
        tokio::spawn(async move { responder.finish::<ListFiles>(files.at(shelf, page).await) });
    }

    async fn open(&self, nodegroups: &Nodegroups) -> Result<OpenedFiles> {
        let (git, mut names) = (self.git(None).await?, Vec::new());
        for backend in self.backends(None) {
            match (backend, &git) {
                (Backend::Gitfs, Some(git)) => names.extend(git.environments()),
                _ => names.extend(self.0.settings.roots.environments()),
            }
        }
        let mut seen = BTreeSet::new();
        names.retain(|name| seen.insert(name.clone()));
        let revision = |name: String| {
            let revision = git.as_ref().map(|git| git.revision(&name));
            (name, revision.unwrap_or_default())
        };
        Ok(OpenedFiles {
            environments: names.into_iter().map(revision).collect(),
            view: git.map(|git| self.0.views.keep(git)),
            nodegroups: serde_json::to_string(nodegroups)?,
        })
    }

    pub(crate) async fn environments(&self, only: Option<Backend>) -> Result<BTreeSet<String>> {
        let mut all = BTreeSet::new();
        for backend in self.backends(only) {
            match backend {
                Backend::Roots => all.extend(self.0.settings.roots.environments()),
                Backend::Gitfs => all.extend(self.0.git.view().await?.environments()),
            }
        }
        Ok(all)
    }

    /// Works on one environment's files, off the I/O threads. A backend that cannot be read is an
    /// error, since a later one's file would be served in the place of its own.
    pub(crate) async fn with_tree<T: Send + 'static>(
        &self,
        environment: String,
        only: Option<Backend>,
        work: impl FnOnce(&Layers) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_view(environment, only, self.git(only).await?, work).await
    }

    /// The same with the commits that a minion has opened.
    async fn at<T: Send + 'static>(
        &self,
        Shelf { view, environment }: Shelf,
        work: impl FnOnce(&Layers) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let git = match view {
            Some(view) => Some(self.0.views.find(view)?),
            None => self.git(None).await?,
        };
        self.with_view(environment, None, git, work).await
    }

    async fn git(&self, only: Option<Backend>) -> Result<Option<Arc<GitView>>> {
        match self.backends(only).contains(&Backend::Gitfs) {
            true => self.0.git.view().await.map(Some),
            false => Ok(None),
        }
    }

    async fn with_view<T: Send + 'static>(
        &self,
        environment: String,
        only: Option<Backend>,
        git: Option<Arc<GitView>>,
        work: impl FnOnce(&Layers) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (backends, shared) = (self.backends(only), self.0.clone());
        let _turn = self.0.turns.acquire().await?;
        blocking(move || {
            let mut trees = Vec::<Arc<dyn Tree>>::new();
            for backend in backends {
                match (backend, &git) {
                    (Backend::Gitfs, Some(git)) => {
                        trees.extend(git.files(&environment)?.map(|it| Arc::new(it) as _))
                    }
                    _ => trees.extend(
                        shared.settings.roots.open(&environment)?.map(|it| Arc::new(it) as _),
                    ),
                }
            }
            ensure!(!trees.is_empty(), "the file server has no environment {environment:?}");
            let root = TreePath::new("")?;
            work(&Layers(trees.into_iter().map(|tree| (root.clone(), tree)).collect()))
        })
        .await
    }

    fn backends(&self, only: Option<Backend>) -> Vec<Backend> {
        let all = self.0.settings.backends.iter().copied();
        all.filter(|&backend| only.is_none_or(|only| only == backend)).collect()
    }
}

impl Shared {
    fn piece(
        &self,
        content: Option<Content>,
        offset: u64,
        have: Option<FileHash>,
    ) -> Result<FileReply> {
        let Some(content) = content else { return Ok(FileReply::Absent) };
        let hash = (offset == 0).then(|| self.hash(&content)).transpose()?;
        if hash.is_some() && hash == have {
            return Ok(FileReply::Unchanged);
        }
        Ok(FileReply::Piece(hash, content.piece(offset)?.into()))
    }

    fn small_file(&self, tree: &Layers, path: &str, have: Option<FileHash>) -> Result<FileReply> {
        let content = tree.content(&TreePath::new(path)?)?;
        let size = content.as_ref().map_or(Ok(0), Content::size)?;
        ensure!(size < PIECE_BYTES as u64, "it has several pieces");
        self.piece(content, 0, have)
    }

    fn hash(&self, content: &Content) -> Result<FileHash> {
        let Content::File(file) = content else { return content.hash() };
        let it = file.metadata()?;
        let key = (it.dev(), it.ino(), it.size(), it.ctime(), it.ctime_nsec());
        let hashes = || self.hashes.locked();
        if let Some(&known) = hashes().get(&key) {
            return Ok(known);
        }
        // A file can be written twice within one tick of its clock.
        let is_settled = it.modified()?.elapsed().is_ok_and(|age| age.as_secs() > 2);
        let hash = content.hash()?;
        if is_settled && it.size() > PIECE_BYTES as u64 {
            let mut hashes = hashes();
            if hashes.len() >= HASHES {
                hashes.clear();
            }
            hashes.insert(key, hash);
        }
        Ok(hash)
    }
}
