//! The environment that a state function runs in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use brine_runtime::locked::Locked;
use brine_sls::render::Renderer;
use brine_sls::template::{self, Scope};
use brine_sls::tree::{Content, FileEntry, TreePath};
use brine_wire::value::{Map, Value};

use crate::compile::Chunk;
use crate::url::Url;

/// The once-per-run actions that have already happened.
pub(crate) type OnceFlags = Mutex<BTreeSet<&'static str>>;

/// For each file, the list of items under each accumulator's name.
pub(crate) type Accumulators = BTreeMap<String, Map>;

/// What a state function can read of its run.
pub(crate) trait RunInputs {
    fn grains(&self) -> Result<Arc<Map>>;

    /// Looks up a path in the pillar, including changes made by templates.
    fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> Result<Option<Value>>;

    fn renderer(&self, environment: &str) -> Result<Arc<Renderer>>;

    /// See [`Context::accumulators`].
    fn accumulators(&self) -> &Mutex<Accumulators>;

    /// Hints that these files will be read soon.
    fn prefetch(&self, urls: Vec<Url>);

    /// The variables of a state's template.
    fn file_scope(&self, environment: &str, sls: &str, path: &TreePath) -> Result<Scope>;
}

pub struct Context<'a, Host = ()> {
    /// The handle through which the state acts on its target.
    pub host: &'a Host,
    /// Test mode: the state must not change anything.
    pub test: bool,
    pub(crate) inputs: &'a dyn RunInputs,
    pub(crate) once_flags: &'a OnceFlags,
    /// Every state of the run.
    pub chunks: &'a [Chunk],
    pub(crate) results: &'a Mutex<Map>,
    pub chunk: &'a Chunk,
    /// See [`ExtraArguments::PassedExcept`](crate::ExtraArguments::PassedExcept).
    pub extra: &'a [(String, Value)],
    /// The states that this one has `require` or `watch` on.
    pub required: &'a [&'a Chunk],
    /// The watched states that have changed, when this state is reacting to them.
    pub changed: &'a [&'a Chunk],
}

impl<'a, Host> Context<'a, Host> {
    /// The same context for another state of the run, to find out what that one manages.
    pub fn with_chunk(&self, chunk: &'a Chunk) -> Self {
        Self { chunk, ..*self }
    }

    pub(crate) fn with_host<Other>(&self, host: &'a Other) -> Context<'a, Other> {
        let Self { test, inputs, once_flags, chunk, extra, required, changed, .. } = *self;
        let Self { chunks, results, .. } = *self;
        Context { host, test, inputs, once_flags, chunks, results, chunk, extra, required, changed }
    }

    /// The results of the states that have ended, by tag.
    pub fn results(&self) -> Map {
        let mut results = self.results.locked().clone();
        results.retain(|_, result| result.is_object());
        results
    }

    /// Looks up a path in the run's pillar, including changes made by `pillar=` and by templates.
    pub fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> Result<Option<Value>> {
        self.inputs.pillar_at(path, delimiter)
    }

    pub fn grains(&self) -> Result<Map> {
        self.inputs.grains().map(Arc::unwrap_or_clone)
    }

    /// What `file.accumulated` has collected so far in this run.
    pub fn accumulators(&self) -> MutexGuard<'a, BTreeMap<String, Map>> {
        self.inputs.accumulators().locked()
    }

    /// Opens a `salt://` file, from the state's environment unless the URL names another.
    pub fn file(&self, url: &str) -> Result<Option<Content>> {
        let url = self.url(url)?;
        self.inputs.renderer(&url.environment)?.tree().content(&url.path)
    }

    /// Lists the files below a `salt://` directory as sorted relative paths. They are prefetched
    /// together, so that reading each one later is fast.
    pub fn files_under(&self, url: &str) -> Result<Vec<String>> {
        let Url { environment, path } = self.url(url)?;
        let all = self.inputs.renderer(&environment)?.tree().list()?;
        let below = |file: &TreePath| match path.as_str() {
            "" => Some(file.to_string()),
            directory => Some(file.as_str().strip_prefix(directory)?.strip_prefix('/')?.to_owned()),
        };
        let files = all.iter().filter(|file| below(file).is_some());
        let url = |path: &TreePath| Url { environment: environment.clone(), path: path.clone() };
        self.inputs.prefetch(files.map(url).collect());
        Ok(all.iter().filter_map(below).collect())
    }

    /// Describes a `salt://` path and everything below it, by relative path. The path itself has
    /// the empty one.
    pub fn entries_under(&self, url: &str) -> Result<BTreeMap<String, FileEntry>> {
        let Url { environment, path } = self.url(url)?;
        let all = self.inputs.renderer(&environment)?.tree().entries(&path)?.into_iter();
        Ok(all.filter_map(|(it, entry)| Some((it.relative_to(&path)?.to_owned(), entry))).collect())
    }

    /// Renders a `salt://` template with Salt's usual variables plus `variables`. Returns `None` if
    /// the file does not exist.
    pub fn render(&self, url: &str, variables: &Map) -> Result<Option<String>> {
        let Url { environment, path } = self.url(url)?;
        let renderer = self.inputs.renderer(&environment)?;
        if renderer.tree().read(&path)?.is_none() {
            return Ok(None);
        }
        let mut scope = self.inputs.file_scope(&environment, &self.chunk.sls, &path)?;
        variables.iter().for_each(|(name, value)| scope.set(name, value));
        if self.has_python_template() {
            let source = template::source(renderer.tree(), &path)?.unwrap_or_default();
            scope.set("context", &template_context(self.chunk));
            return scope.run_python_to_text(path.as_str(), &source).map(Some);
        }
        Ok(Some(renderer.templates().render(&path, &scope)?.text))
    }

    /// Like [`render`](Self::render), for a template that is not on the file server. `label` names
    /// it in errors.
    pub fn render_text(&self, label: &str, text: &str, variables: &Map) -> Result<String> {
        let Chunk { environment, sls, file, .. } = self.chunk;
        let mut scope = self.inputs.file_scope(environment, sls, file)?;
        variables.iter().for_each(|(name, value)| scope.set(name, value));
        if self.has_python_template() {
            scope.set("context", &template_context(self.chunk));
            return scope.run_python_to_text(label, text);
        }
        Ok(self.inputs.renderer(environment)?.templates().render_text(label, text, &scope)?)
    }

    fn has_python_template(&self) -> bool {
        self.chunk.arguments["template"] == "py"
    }

    /// Sets the flag for an action that happens once per run. Returns true if it was not already
    /// set.
    pub fn set_once(&self, key: &'static str) -> bool {
        self.once_flags.locked().insert(key)
    }

    /// Clears the flag, so that the action happens again.
    pub fn clear_once(&self, key: &'static str) {
        self.once_flags.locked().remove(key);
    }

    fn url(&self, text: &str) -> Result<Url> {
        Url::parse(text, Some(self.chunk.environment.clone()))
    }
}

/// A state's `context` over its `defaults`, which a Python template reads as the global `context`.
pub(crate) fn template_context(chunk: &Chunk) -> Value {
    let mut merged = Map::new();
    for given in ["defaults", "context"].map(|it| chunk.arguments[it].as_object()) {
        merged.extend(given.cloned().unwrap_or_default());
    }
    merged.into()
}
