//! What a state function can reach while it runs.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use brine_common::tree::{Content, TreePath};
use brine_wire::value::{Map, Value};

use super::compile::Chunk;
use super::library::Library;
use super::run::Marks;
use crate::filesystem::{Link, PathLock};
use crate::functions::{Url, Work};

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) work: &'a Work,
    /// Nothing may be changed.
    pub(crate) test: bool,
    pub(super) library: &'a Library,
    pub(super) marks: &'a Marks,
    pub(super) chunk: &'a Chunk,
    /// The states that this one has `require` or `watch` on.
    pub(super) required: &'a [&'a Chunk],
    /// Those that it watches and that have changed, while it reacts.
    pub(super) changed: &'a [&'a Chunk],
}

impl Context<'_> {
    /// A part of the run's pillar, with what `pillar=` and templates have changed.
    pub(crate) fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> Result<Option<Value>> {
        self.library.pillar_at(path, delimiter)
    }

    pub(crate) fn grains(&self) -> Result<Map> {
        self.work.grains().map(Arc::unwrap_or_clone)
    }

    /// A `salt://` file, from the state's own environment unless the URL names another.
    pub(crate) fn file(&self, url: &str) -> Result<Option<Content>> {
        let url = self.url(url)?;
        self.library.renderer(&url.environment)?.tree().content(&url.path)
    }

    /// The paths of the files below a `salt://` folder, relative to it and in order. They are
    /// fetched together, so that reading each afterwards is quick.
    pub(crate) fn files_under(&self, url: &str) -> Result<Vec<String>> {
        let Url { environment, path } = self.url(url)?;
        let all = self.library.renderer(&environment)?.tree().list()?;
        let below = |file: &TreePath| match path.as_str() {
            "" => Some(file.to_string()),
            folder => Some(file.as_str().strip_prefix(folder)?.strip_prefix('/')?.to_owned()),
        };
        let files = all.iter().filter(|file| below(file).is_some());
        let url = |path: &TreePath| Url { environment: environment.clone(), path: path.clone() };
        self.library.prefetch(files.map(url));
        Ok(all.iter().filter_map(below).collect())
    }

    /// A `salt://` template as text, or `None` if there is no such file. It gets Salt's usual
    /// variables, and then `variables`.
    pub(crate) fn render(&self, url: &str, variables: &Map) -> Result<Option<String>> {
        let Url { environment, path } = self.url(url)?;
        let renderer = self.library.renderer(&environment)?;
        if renderer.tree().read(&path)?.is_none() {
            return Ok(None);
        }
        let mut scope = self.library.file_scope(&environment, &self.chunk.sls, &path)?;
        variables.iter().for_each(|(name, value)| scope.set(name, value));
        Ok(Some(renderer.templates().render(&path, &scope)?.text))
    }

    /// The same for a template that is not on the file server. Errors call it `label`.
    pub(crate) fn render_text(&self, label: &str, text: &str, variables: &Map) -> Result<String> {
        let Chunk { environment, sls, file, .. } = self.chunk;
        let mut scope = self.library.file_scope(environment, sls, file)?;
        variables.iter().for_each(|(name, value)| scope.set(name, value));
        Ok(self.library.renderer(environment)?.templates().render_text(label, text, &scope)?)
    }

    /// Waits until no other job changes a path, and keeps them from it.
    pub(crate) fn lock(&self, path: &Path, link: Link) -> Result<PathLock> {
        PathLock::acquire(self.work, path, link)
    }

    /// Notes that something is done which one run does once, and says whether it was not before.
    pub(crate) fn mark(&self, what: &'static str) -> bool {
        self.marks.borrow_mut().insert(what)
    }

    /// Has it done again.
    pub(crate) fn unmark(&self, what: &'static str) {
        self.marks.borrow_mut().remove(what);
    }

    fn url(&self, text: &str) -> Result<Url> {
        Url::parse(text, Some(self.chunk.environment.clone()))
    }
}
