//! The environment that a state function runs in.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use brine_sls::tree::{Content, TreePath};
use brine_wire::value::{Map, Value};

use super::compile::Chunk;
use super::loader::SlsLoader;
use super::run::OnceFlags;
use crate::filesystem::{PathLock, SymlinkMode};
use crate::modules::{BlockingContext, Url};

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) exec_ctx: &'a BlockingContext,
    /// Test mode: the state must not change anything.
    pub(crate) test: bool,
    pub(super) loader: &'a SlsLoader,
    pub(super) once_flags: &'a OnceFlags,
    pub(super) chunk: &'a Chunk,
    /// The states that this one has `require` or `watch` on.
    pub(super) required: &'a [&'a Chunk],
    /// The watched states that have changed, when this state is reacting to them.
    pub(super) changed: &'a [&'a Chunk],
}

impl Context<'_> {
    /// Looks up a path in the run's pillar, including changes made by `pillar=` and by templates.
    pub(crate) fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> Result<Option<Value>> {
        self.loader.pillar_at(path, delimiter)
    }

    pub(crate) fn grains(&self) -> Result<Map> {
        self.exec_ctx.grains().map(Arc::unwrap_or_clone)
    }

    /// Opens a `salt://` file, from the state's environment unless the URL names another.
    pub(crate) fn file(&self, url: &str) -> Result<Option<Content>> {
        let url = self.url(url)?;
        self.loader.renderer(&url.environment)?.tree().content(&url.path)
    }

    /// Lists the files below a `salt://` directory as sorted relative paths. They are prefetched
    /// together, so that reading each one later is fast.
    pub(crate) fn files_under(&self, url: &str) -> Result<Vec<String>> {
        let Url { environment, path } = self.url(url)?;
        let all = self.loader.renderer(&environment)?.tree().list()?;
        let below = |file: &TreePath| match path.as_str() {
            "" => Some(file.to_string()),
            directory => Some(file.as_str().strip_prefix(directory)?.strip_prefix('/')?.to_owned()),
        };
        let files = all.iter().filter(|file| below(file).is_some());
        let url = |path: &TreePath| Url { environment: environment.clone(), path: path.clone() };
        self.loader.prefetch(files.map(url));
        Ok(all.iter().filter_map(below).collect())
    }

    /// Renders a `salt://` template with Salt's usual variables plus `variables`. Returns `None` if
    /// the file does not exist.
    pub(crate) fn render(&self, url: &str, variables: &Map) -> Result<Option<String>> {
        let Url { environment, path } = self.url(url)?;
        let renderer = self.loader.renderer(&environment)?;
        if renderer.tree().read(&path)?.is_none() {
            return Ok(None);
        }
        let mut scope = self.loader.file_scope(&environment, &self.chunk.sls, &path)?;
        variables.iter().for_each(|(name, value)| scope.set(name, value));
        Ok(Some(renderer.templates().render(&path, &scope)?.text))
    }

    /// Like [`render`](Self::render), for a template that is not on the file server. `label` names
    /// it in errors.
    pub(crate) fn render_text(&self, label: &str, text: &str, variables: &Map) -> Result<String> {
        let Chunk { environment, sls, file, .. } = self.chunk;
        let mut scope = self.loader.file_scope(environment, sls, file)?;
        variables.iter().for_each(|(name, value)| scope.set(name, value));
        Ok(self.loader.renderer(environment)?.templates().render_text(label, text, &scope)?)
    }

    /// Locks a path against changes by other jobs, waiting if necessary.
    pub(crate) fn lock(&self, path: &Path, link: SymlinkMode) -> Result<PathLock> {
        PathLock::acquire(self.exec_ctx, path, link)
    }

    /// Sets the flag for an action that happens once per run. Returns true if it was not already
    /// set.
    pub(crate) fn set_once(&self, key: &'static str) -> bool {
        self.once_flags.borrow_mut().insert(key)
    }

    /// Clears the flag, so that the action happens again.
    pub(crate) fn clear_once(&self, key: &'static str) {
        self.once_flags.borrow_mut().remove(key);
    }

    fn url(&self, text: &str) -> Result<Url> {
        Url::parse(text, Some(self.chunk.environment.clone()))
    }
}
