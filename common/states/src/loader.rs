//! Loads and renders the files of one run, and provides the variables and functions for its
//! templates.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use brine_runtime::secrets;
use brine_sls::render::{Renderer, sls_paths, sls_scope, template_scope};
use brine_sls::template::{Functions, Scope};
use brine_sls::tree::TreePath;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};

use crate::compile::{HighState, Plan, SlsSource};
use crate::context::RunInputs;
use crate::error::StateError;
use crate::runtime::Runtime;
use crate::url::Url;

type Grains = Arc<Map>;

pub(crate) struct SlsLoader {
    pub(crate) runtime: Arc<dyn Runtime>,
    /// Whether the run is in test mode.
    pub(crate) test: bool,
    /// The only environment whose top file is used, if the run has no `saltenv`.
    pub(crate) top_saltenv: Option<String>,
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
    pub(crate) fn new(runtime: Arc<dyn Runtime>, top_saltenv: Option<String>) -> Self {
        let (test, functions) = (runtime.is_test(), Arc::new(AllFunctions(runtime.clone())));
        let (renderers, scope_cache) = Default::default();
        Self { runtime, test, top_saltenv, functions, renderers, scope_cache }
    }

    pub(crate) fn compile(&self, high: HighState) -> Result<Plan, StateError> {
        Plan::compile(high, &|chunk| {
            self.runtime.find_state(&chunk.full_function()).is_ok_and(|it| it.has_reaction())
        })
    }

    /// Replaces the functions that templates can call.
    pub(crate) fn set_functions(&mut self, functions: Arc<dyn Functions>) {
        (self.functions, self.scope_cache) = (functions, RefCell::default());
    }

    /// The environment in which to look up an SLS that is requested by name.
    pub(crate) fn environment(&self) -> String {
        self.runtime.saltenv().unwrap_or("base").into()
    }

    /// The variables of an SLS file or a top file.
    pub(crate) fn scope(&self, environment: &str, sls: &str, path: &TreePath) -> Result<Scope> {
        self.with_scopes(|scopes| sls_scope(&scopes.sls, environment, sls, path))
    }

    fn with_scopes<T>(&self, pick: impl FnOnce(&Scopes) -> T) -> Result<T> {
        let (grains, mut scope_cache) = (self.runtime.grains()?, self.scope_cache.borrow_mut());
        scope_cache.take_if(|(known, _)| !Arc::ptr_eq(known, &grains));
        let (_, scopes) = scope_cache.get_or_insert_with(|| {
            let (functions, opts) = (self.functions.clone(), self.runtime.opts());
            let files = Scope::of_minion(functions, &grains, self.runtime.pillar(), opts);
            (grains, Scopes { sls: files.with_own_copies(), files })
        });
        Ok(pick(scopes))
    }

    /// The git commits of the pillar and of these environments' files, or `None` if there are none.
    pub(crate) fn revision<'a>(
        &self,
        environments: impl IntoIterator<Item = &'a str>,
    ) -> Option<Value> {
        let mut files = Map::new();
        for environment in environments {
            for (remote, commit) in self.runtime.revision(environment).into_iter().flatten() {
                files.insert(format!("{environment} {remote}"), commit.as_str().into());
            }
        }
        let pillar = self.runtime.pillar_revision();
        (!files.is_empty() || !pillar.is_empty()).then(|| json!({"pillar": pillar, "files": files}))
    }
}

impl RunInputs for SlsLoader {
    fn grains(&self) -> Result<Arc<Map>> {
        self.runtime.grains()
    }

    fn prefetch(&self, urls: Vec<Url>) {
        self.runtime.prefetch(urls);
    }

    fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> Result<Option<Value>> {
        self.with_scopes(|scopes| scopes.files.pillar_at(path, delimiter))?
    }

    fn renderer(&self, environment: &str) -> Result<Rc<Renderer>> {
        if let Some(known) = self.renderers.borrow().get(environment) {
            return Ok(known.clone());
        }
        let tree = self.runtime.files(environment)?;
        let renderer = Rc::new(Renderer::new(tree, self.runtime.gpg()));
        self.renderers.borrow_mut().insert(environment.into(), renderer.clone());
        Ok(renderer)
    }

    fn file_scope(&self, environment: &str, sls: &str, path: &TreePath) -> Result<Scope> {
        self.with_scopes(|scopes| template_scope(&scopes.files, environment, sls, path))
    }
}

impl SlsSource for SlsLoader {
    fn names(&self, environment: &str) -> Result<Vec<String>> {
        self.renderer(environment)?.names()
    }

    fn prefetch_sls(&self, environment: &str, names: &[String]) {
        let paths = names.iter().flat_map(|name| sls_paths(name)).flatten();
        self.prefetch(paths.map(|path| Url { environment: environment.into(), path }).collect());
    }

    fn render(&self, environment: &str, sls: &str) -> Result<Option<(TreePath, Arc<Value>)>> {
        self.runtime.check_cancelled()?;
        let renderer = self.renderer(environment)?;
        let Some(path) = renderer.locate(sls)? else { return Ok(None) };
        let scope = self.scope(environment, sls, &path)?;
        let rendered = renderer.render_document(&path, || scope);
        let rendered = rendered.map_err(|error| anyhow!("{environment}: {error}"))?;
        rendered.iter().for_each(|document| secrets::register(document.secrets.iter().cloned()));
        Ok(rendered.map(|document| (path, document.data)))
    }
}

/// Lets a template call every function of the runtime.
pub(crate) struct AllFunctions(pub(crate) Arc<dyn Runtime>);

impl Functions for AllFunctions {
    fn has(&self, name: &str) -> bool {
        self.0.has_function(name)
    }

    fn call(&self, call: &Call) -> Result<Value> {
        self.0.call(call).map(|answer| answer.value)
    }
}
