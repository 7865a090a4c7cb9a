//! Loads and renders the files of one run, and provides the variables and functions for its
//! templates.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use brine_runtime::secrets;
use brine_sls::render::{Renderer, sls_paths, sls_scope};
use brine_sls::template::{Functions, Scope};
use brine_sls::tree::TreePath;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};

use super::compile::SlsSource;
use crate::modules::{self, BlockingContext, RunSnapshot, Url};

type Grains = Arc<Map>;

pub(super) struct SlsLoader {
    pub(super) exec_ctx: BlockingContext,
    /// Whether the run is in test mode.
    pub(super) test: bool,
    snapshot: Arc<RunSnapshot>,
    functions: Arc<dyn Functions>,
    /// One renderer for each environment used so far.
    renderers: RefCell<BTreeMap<String, Rc<Renderer>>>,
    /// The variables that all files share, cached with the grains that they were built from.
    scope_cache: RefCell<Option<(Grains, Scopes)>>,
}

struct Scopes {
    sls: Scope,
    /// The scope for templates that states render, such as those of `file.managed`.
    files: Scope,
}

impl SlsLoader {
    pub(super) fn new(exec_ctx: &BlockingContext, functions: Arc<dyn Functions>) -> Result<Self> {
        let snapshot = exec_ctx.call_ctx.snapshot.clone().context("the run has no files")?;
        let (renderers, scope_cache) = Default::default();
        Ok(Self {
            exec_ctx: exec_ctx.clone(),
            test: snapshot.test,
            snapshot,
            functions,
            renderers,
            scope_cache,
        })
    }

    /// Replaces the functions that templates can call.
    pub(super) fn set_functions(&mut self, functions: Arc<dyn Functions>) {
        (self.functions, self.scope_cache) = (functions, RefCell::default());
    }

    pub(super) fn snapshot(&self) -> &RunSnapshot {
        &self.snapshot
    }

    /// The environment in which to look up an SLS that is requested by name.
    pub(super) fn environment(&self) -> String {
        self.snapshot.saltenv.clone().unwrap_or_else(|| "base".into())
    }

    pub(super) fn pillar(&self) -> &Map {
        self.snapshot.pillar()
    }

    pub(super) fn prefetch(&self, urls: impl IntoIterator<Item = Url>) {
        self.snapshot.files.prefetch(urls);
    }

    pub(super) fn renderer(&self, environment: &str) -> Result<Rc<Renderer>> {
        if let Some(known) = self.renderers.borrow().get(environment) {
            return Ok(known.clone());
        }
        let tree = self.snapshot.files.tree(environment)?;
        let renderer = Rc::new(Renderer::new(tree, self.exec_ctx.call_ctx.config.pillar.gpg()));
        self.renderers.borrow_mut().insert(environment.into(), renderer.clone());
        Ok(renderer)
    }

    /// The variables of an SLS file or a top file.
    pub(super) fn scope(&self, environment: &str, sls: &str, path: &TreePath) -> Result<Scope> {
        self.with_scopes(|scopes| sls_scope(&scopes.sls, environment, sls, path))
    }

    /// The variables of a state's template.
    pub(super) fn file_scope(
        &self,
        environment: &str,
        sls: &str,
        path: &TreePath,
    ) -> Result<Scope> {
        self.with_scopes(|scopes| sls_scope(&scopes.files, environment, sls, path))
    }

    /// Looks up a path in the pillar, including changes made by templates.
    pub(super) fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> Result<Option<Value>> {
        self.with_scopes(|scopes| scopes.files.pillar_at(path, delimiter))?
    }

    fn with_scopes<T>(&self, pick: impl FnOnce(&Scopes) -> T) -> Result<T> {
        let (grains, mut scope_cache) = (self.exec_ctx.grains()?, self.scope_cache.borrow_mut());
        scope_cache.take_if(|(known, _)| !Arc::ptr_eq(known, &grains));
        let (_, scopes) = scope_cache.get_or_insert_with(|| {
            let (functions, opts) = (self.functions.clone(), &self.snapshot.settings);
            let files = Scope::of_minion(functions, &grains, self.pillar(), opts);
            (grains, Scopes { sls: files.with_own_copies(), files })
        });
        Ok(pick(scopes))
    }

    /// The git commits of the pillar and of these environments' files, or `None` if there are none.
    pub(super) fn revision<'a>(
        &self,
        environments: impl IntoIterator<Item = &'a str>,
    ) -> Option<Value> {
        let mut files = Map::new();
        for environment in environments {
            for (remote, commit) in self.snapshot.files.revision(environment).into_iter().flatten()
            {
                files.insert(format!("{environment} {remote}"), commit.as_str().into());
            }
        }
        let pillar = self.snapshot.pillar_revision();
        (!files.is_empty() || !pillar.is_empty()).then(|| json!({"pillar": pillar, "files": files}))
    }
}

impl SlsSource for SlsLoader {
    fn names(&self, environment: &str) -> Result<Vec<String>> {
        self.renderer(environment)?.names()
    }

    fn prefetch_sls(&self, environment: &str, names: &[String]) {
        let paths = names.iter().flat_map(|name| sls_paths(name)).flatten();
        self.prefetch(paths.map(|path| Url { environment: environment.into(), path }));
    }

    fn render(&self, environment: &str, sls: &str) -> Result<Option<(TreePath, Arc<Value>)>> {
        self.exec_ctx.cancellation.check()?;
        let renderer = self.renderer(environment)?;
        let Some(path) = renderer.locate(sls)? else { return Ok(None) };
        let scope = self.scope(environment, sls, &path)?;
        let rendered = renderer.render_document(&path, || scope);
        let rendered = rendered.map_err(|error| anyhow!("{environment}: {error}"))?;
        rendered.iter().for_each(|document| secrets::register(document.secrets.iter().cloned()));
        Ok(rendered.map(|document| (path, document.data)))
    }
}

/// A template can call every function of the minion.
impl Functions for BlockingContext {
    fn has(&self, name: &str) -> bool {
        modules::find(name).is_ok()
    }

    fn call(&self, call: &Call) -> Result<Value> {
        BlockingContext::call(self, call).map(|answer| answer.value)
    }
}
