//! The file server: serves `salt://` from local directories and from git.

mod top;
mod views;

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use brine_matchers::Nodegroups;
use brine_runtime::config::{OneOrMany, Settings};
use brine_runtime::daemon::blocking;
use brine_runtime::locked::Locked;
use brine_runtime::settings;
use brine_sls::settings::TreeSettings;
use brine_sls::tree::{Content, EnvironmentRoots, Layers, Tree, TreePath, files_below};
use brine_transport::Responder;
use brine_wire::minion::files::{
    FetchFile, FetchFiles, FileEnvironment, FileHash, FileReply, ListEntries, ListFiles,
    ListFilesBelow, MAX_FILES, OpenFiles, OpenedFiles, PIECE_BYTES,
};
use brine_wire::minion::pillar::Revision;
use serde::Deserialize;
use tokio::sync::Semaphore;

use self::views::Views;
use super::git::{Commits, GitSettings, GitView, Remotes};

/// Maximum concurrent disk readers. Other requests wait, and count against their connection's
/// request limit.
const MAX_READERS: usize = 4;

/// Maximum directories in one listing request.
const MAX_DIRECTORIES: usize = 64;

/// Maximum cached hashes of large files.
const MAX_CACHED_HASHES: usize = 10_000;

/// Approximate size limit of a reply that carries many files or paths.
const REPLY_BYTES: usize = 4 * PIECE_BYTES;

brine_runtime::shown_by_name!(Backend);

settings! {
    struct BackendSettings {
        /// The backends to search for files, in order: roots and gitfs.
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
    roots: EnvironmentRoots,
    tree: TreeSettings,
}

impl FileSettings {
    pub(crate) fn read(settings: &Settings, git: &GitSettings) -> Result<Self> {
        let OneOrMany(backends) = settings.section::<BackendSettings>()?.fileserver_backend;
        if git.has_files() && !backends.contains(&Backend::Gitfs) {
            tracing::warn!(
                "gitfs_remotes are not served, since fileserver_backend does not name gitfs"
            );
        }
        let roots = EnvironmentRoots::of_files(settings)?;
        Ok(Self { backends, roots, tree: TreeSettings::load(settings)? })
    }
}

/// It serves the given commits, or else the latest.
#[derive(Clone)]
pub(crate) struct Files(Arc<FilesInner>, Option<Arc<GitView>>);

/// A file's device, inode, size and ctime (seconds and nanoseconds).
type FileStamp = (u64, u64, u64, i64, i64);

struct FilesInner {
    settings: FileSettings,
    git: Remotes,
    views: Views,
    readers: Semaphore,
    hashes: Mutex<HashMap<FileStamp, FileHash>>,
}

impl Files {
    pub(crate) fn new(settings: FileSettings, git: Remotes) -> Self {
        Self(
            Arc::new(FilesInner {
                settings,
                git,
                views: Views::default(),
                readers: Semaphore::new(MAX_READERS),
                hashes: Mutex::default(),
            }),
            None,
        )
    }

    /// The files as of these commits. Local directories have only their current files.
    pub(crate) async fn at(&self, commits: &Commits) -> Result<Self> {
        let view = match self.backends(None).contains(&Backend::Gitfs) {
            true => Some(self.0.git.view_at(commits).await?),
            false => None,
        };
        Ok(Self(self.0.clone(), view))
    }

    pub(crate) fn serve_open(&self, nodegroups: Arc<Nodegroups>, responder: Responder) {
        let files = self.clone();
        tokio::spawn(async move { responder.finish::<OpenFiles>(files.open(&nodegroups).await) });
    }

    pub(crate) fn serve(
        &self,
        FetchFile { location, path, offset, cached_hash }: FetchFile,
        responder: Responder,
    ) {
        let (files, inner) = (self.clone(), self.0.clone());
        let read = move |tree: &Layers| {
            inner.read_piece(tree.content(&TreePath::new(&path)?)?, offset, cached_hash)
        };
        tokio::spawn(async move {
            responder.finish::<FetchFile>(files.with_pinned_tree(location, read).await)
        });
    }

    pub(crate) fn serve_many(
        &self,
        FetchFiles { location, files: wanted }: FetchFiles,
        responder: Responder,
    ) {
        let (files, inner) = (self.clone(), self.0.clone());
        let read = move |tree: &Layers| {
            let (mut replies, mut bytes) = (Vec::new(), 0);
            for (path, cached_hash) in wanted.into_iter().take(MAX_FILES) {
                let reply = inner.read_small_file(tree, &path, cached_hash).ok();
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
        tokio::spawn(async move {
            responder.finish::<FetchFiles>(files.with_pinned_tree(location, read).await)
        });
    }

    pub(crate) fn serve_list(
        &self,
        ListFiles { location, after }: ListFiles,
        responder: Responder,
    ) {
        let files = self.clone();
        let page = move |tree: &Layers| Ok(page_of(&tree.list()?, after.as_deref()));
        tokio::spawn(async move {
            responder.finish::<ListFiles>(files.with_pinned_tree(location, page).await)
        });
    }

    pub(crate) fn serve_list_below(
        &self,
        ListFilesBelow { location, directories, after }: ListFilesBelow,
        responder: Responder,
    ) {
        let files = self.clone();
        let page = move |tree: &Layers| {
            ensure!(directories.len() <= MAX_DIRECTORIES, "there are too many directories to list");
            let directories = directories.iter().map(|it| TreePath::new(it));
            let all = files_below(tree, &directories.collect::<Result<Vec<_>>>()?)?;
            Ok(page_of(&all, after.as_deref()))
        };
        tokio::spawn(async move {
            responder.finish::<ListFilesBelow>(files.with_pinned_tree(location, page).await)
        });
    }

    pub(crate) fn serve_entries(
        &self,
        ListEntries { location, path, after }: ListEntries,
        responder: Responder,
    ) {
        let files = self.clone();
        let page = move |tree: &Layers| {
            let (all, mut bytes) = (tree.entries(&TreePath::new(&path)?)?, 0);
            let all = all.into_iter().map(|(path, entry)| (path.to_string(), entry));
            let remaining = all.filter(|(path, _)| Some(path) > after.as_ref());
            let fitting = remaining.take_while(|(path, entry)| {
                bytes += path.len() + entry.link.as_ref().map_or(0, String::len) + 40;
                bytes < REPLY_BYTES
            });
            Ok(fitting.collect())
        };
        tokio::spawn(async move {
            responder.finish::<ListEntries>(files.with_pinned_tree(location, page).await)
        });
    }

    pub(crate) fn tree_settings(&self) -> &TreeSettings {
        &self.0.settings.tree
    }

    /// The environments in the order of their top files, each with its commits.
    pub(crate) async fn revisions(&self) -> Result<Vec<(String, Revision)>> {
        Ok(self.revisions_at(self.git(None).await?.as_deref()))
    }

    fn revisions_at(&self, git: Option<&GitView>) -> Vec<(String, Revision)> {
        let mut names = Vec::new();
        for backend in self.backends(None) {
            match (backend, git) {
                (Backend::Gitfs, Some(git)) => names.extend(git.environments()),
                _ => names.extend(self.0.settings.roots.environments()),
            }
        }
        let mut seen = BTreeSet::new();
        names.retain(|name| seen.insert(name.clone()));
        let revision = |name: String| {
            let revision = git.map(|git| git.revision(&name));
            (name, revision.unwrap_or_default())
        };
        names.into_iter().map(revision).collect()
    }

    pub(crate) async fn open(&self, nodegroups: &Nodegroups) -> Result<OpenedFiles> {
        let git = self.git(None).await?;
        let tree = Some(&self.0.settings.tree).filter(|tree| **tree != TreeSettings::default());
        Ok(OpenedFiles {
            environments: self.revisions_at(git.as_deref()),
            view: git.map(|git| self.0.views.pin(git)),
            nodegroups: serde_json::to_string(nodegroups)?,
            tree_settings: tree.map(serde_json::to_string).transpose()?,
        })
    }

    pub(crate) async fn environments(&self, only: Option<Backend>) -> Result<BTreeSet<String>> {
        let mut all = BTreeSet::new();
        for backend in self.backends(only) {
            match backend {
                Backend::Roots => all.extend(self.0.settings.roots.environments()),
                Backend::Gitfs => all.extend(self.view().await?.environments()),
            }
        }
        Ok(all)
    }

    /// Runs `work` on one environment's files, on a blocking thread. An unreadable backend is an
    /// error, because skipping it could serve a later backend's file instead.
    pub(crate) async fn with_tree<T: Send + 'static>(
        &self,
        environment: String,
        only: Option<Backend>,
        work: impl FnOnce(&Layers) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_view(environment, only, self.git(only).await?, work).await
    }

    /// Like [`with_tree`](Self::with_tree), but uses the commits that the minion has pinned, if
    /// any.
    async fn with_pinned_tree<T: Send + 'static>(
        &self,
        FileEnvironment { view, environment }: FileEnvironment,
        work: impl FnOnce(&Layers) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let git = match view {
            Some(view) => Some(self.0.views.find(view)?),
            None => self.git(None).await?,
        };
        self.with_view(environment, None, git, work).await
    }

    /// The current state of the remotes, if they are among the backends.
    pub(super) async fn git(&self, only: Option<Backend>) -> Result<Option<Arc<GitView>>> {
        match self.backends(only).contains(&Backend::Gitfs) {
            true => self.view().await.map(Some),
            false => Ok(None),
        }
    }

    async fn view(&self) -> Result<Arc<GitView>> {
        match &self.1 {
            Some(pinned) => Ok(pinned.clone()),
            None => self.0.git.view().await,
        }
    }

    async fn with_view<T: Send + 'static>(
        &self,
        environment: String,
        only: Option<Backend>,
        git: Option<Arc<GitView>>,
        work: impl FnOnce(&Layers) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let files = self.clone();
        let _permit = self.0.readers.acquire().await?;
        blocking(move || {
            let tree = files.open_tree(&environment, only, git.as_deref())?;
            work(
                &tree.with_context(|| {
                    format!("the file server has no environment {environment:?}")
                })?,
            )
        })
        .await
    }

    /// One environment's files, or `None` if no backend has it. Blocks on the disk.
    pub(super) fn open_tree(
        &self,
        environment: &str,
        only: Option<Backend>,
        git: Option<&GitView>,
    ) -> Result<Option<Layers>> {
        let mut trees = Vec::<Arc<dyn Tree>>::new();
        for backend in self.backends(only) {
            match (backend, git) {
                (Backend::Gitfs, Some(git)) => {
                    trees.extend(git.files(environment)?.map(|it| Arc::new(it) as _))
                }
                _ => trees
                    .extend(self.0.settings.roots.open(environment)?.map(|it| Arc::new(it) as _)),
            }
        }
        let root = TreePath::new("")?;
        let layers = Vec::from_iter(trees.into_iter().map(|tree| (root.clone(), tree)));
        Ok((!layers.is_empty()).then_some(Layers(layers)))
    }

    fn backends(&self, only: Option<Backend>) -> Vec<Backend> {
        let all = self.0.settings.backends.iter().copied();
        all.filter(|&backend| only.is_none_or(|only| only == backend)).collect()
    }
}

/// As many of the sorted paths that follow `after` as fit in a reply.
fn page_of(all: &[TreePath], after: Option<&str>) -> Vec<String> {
    let mut bytes = 0;
    let remaining = all.iter().map(TreePath::as_str).filter(|it| Some(*it) > after);
    let fitting = remaining.take_while(|path| {
        bytes += path.len() + 5;
        bytes < REPLY_BYTES
    });
    fitting.map(str::to_owned).collect()
}

impl FilesInner {
    fn read_piece(
        &self,
        content: Option<Content>,
        offset: u64,
        cached_hash: Option<FileHash>,
    ) -> Result<FileReply> {
        let Some(content) = content else { return Ok(FileReply::Absent) };
        let hash = (offset == 0).then(|| self.hash(&content)).transpose()?;
        if hash.is_some() && hash == cached_hash {
            return Ok(FileReply::Unchanged);
        }
        Ok(FileReply::Piece(hash, content.piece(offset)?.into()))
    }

    fn read_small_file(
        &self,
        tree: &Layers,
        path: &str,
        cached_hash: Option<FileHash>,
    ) -> Result<FileReply> {
        let content = tree.content(&TreePath::new(path)?)?;
        let size = content.as_ref().map_or(Ok(0), Content::size)?;
        ensure!(size < PIECE_BYTES as u64, "it is too large for one message");
        self.read_piece(content, 0, cached_hash)
    }

    fn hash(&self, content: &Content) -> Result<FileHash> {
        let Content::File(file) = content else { return content.hash() };
        let metadata = file.metadata()?;
        let key = (
            metadata.dev(),
            metadata.ino(),
            metadata.size(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        );
        let hashes = || self.hashes.locked();
        if let Some(&cached) = hashes().get(&key) {
            return Ok(cached);
        }
        // Do not cache the hash of a recent file: a second write within one clock tick would not
        // change its ctime.
        let is_stable = metadata.modified()?.elapsed().is_ok_and(|age| age.as_secs() > 2);
        let hash = content.hash()?;
        if is_stable && metadata.size() > PIECE_BYTES as u64 {
            let mut hashes = hashes();
            if hashes.len() >= MAX_CACHED_HASHES {
                hashes.clear();
            }
            hashes.insert(key, hash);
        }
        Ok(hash)
    }
}
