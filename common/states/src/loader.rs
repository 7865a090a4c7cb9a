//! Loads and renders the files of one run, and provides the variables and functions for its
//! templates.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use brine_runtime::locked::Locked;
use brine_runtime::secrets;
use brine_sls::render::{Renderer, sls_paths, sls_scope, template_scope};
use brine_sls::settings::TreeSettings;
use brine_sls::template::{Functions, PythonSource, Scope};
use brine_sls::tree::{Layers, Tree, TreePath};
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};

use crate::compile::{HighState, Plan, SlsSource};
use crate::context::{Accumulators, RunInputs};
use crate::error::StateError;
use crate::runtime::Runtime;
use crate::url::Url;

type Grains = Arc<Map>;

pub(crate) struct SlsLoader {
    pub(crate) runtime: Arc<dyn Runtime>,
    /// Whether the run is in test mode.
    pub(crate) test: bool,
    pub(crate) tree: TreeSettings,
    functions: Arc<dyn Functions>,
    /// One renderer for each environment used so far, by any thread of the run.
    renderers: Arc<Mutex<BTreeMap<String, Arc<Renderer>>>>,
    /// On a parallel state's thread, the pillar with the changes that earlier templates made.
    inherited_pillar: Option<Map>,
    /// The variables that all files share, cached with the grains that they were built from.
    scope_cache: RefCell<Option<(Grains, Scopes)>>,
    /// Shared by the threads of the run.
    accumulators: Arc<Mutex<Accumulators>>,
}

struct Scopes {
    sls: Scope,
    /// The scope for templates that states render, such as those of `file.managed`.
    files: Scope,
}

impl SlsLoader {
    pub(crate) fn new(runtime: Arc<dyn Runtime>, tree: TreeSettings) -> Self {
        let (test, functions) = (runtime.is_test(), Arc::new(AllFunctions(runtime.clone())));
        let (renderers, inherited_pillar, scope_cache, accumulators) = Default::default();
        Self {
            runtime,
            test,
            tree,
            functions,
            renderers,
            inherited_pillar,
            scope_cache,
            accumulators,
        }
    }

    /// Returns a constructor of a loader for another thread, which cannot share templates' values.
    pub(crate) fn for_thread(&self) -> impl FnOnce() -> Self + Send + use<> {
        let (runtime, tree, renderers) =
            (self.runtime.clone(), self.tree.clone(), self.renderers.clone());
        let inherited_pillar =
            self.scope_cache.borrow().as_ref().and_then(|(_, scopes)| scopes.files.pillar());
        let accumulators = self.accumulators.clone();
        move || Self { renderers, inherited_pillar, accumulators, ..Self::new(runtime, tree) }
    }

    pub(crate) fn reload_pillar(&self) -> Result<()> {
        self.runtime.reload_pillar()?;
        self.scope_cache.take();
        Ok(())
    }

    /// Renders an SLS that is not on the file server. It can import the files that are.
    pub(crate) fn render_source(&self, path: &str, bytes: &[u8]) -> Result<(TreePath, Arc<Value>)> {
        let (environment, root) = (self.environment(), TreePath::new("")?);
        let path = TreePath::new(path.rsplit('/').next().unwrap_or(path))?;
        let own: Arc<dyn Tree> =
            Arc::new(BTreeMap::from([(path.clone(), Arc::<[u8]>::from(bytes))]));
        let mut layers = vec![(root.clone(), own)];
        if self.runtime.revision(&environment).is_some() {
            layers.push((root, self.runtime.files(&environment)?));
        }
        let renderer =
            Renderer::new(Arc::new(Layers(layers)), self.runtime.gpg(), self.tree.jinja_options()?);
        let data = self.render_file(&renderer, (&environment, ""), &path)?;
        Ok((path, data.unwrap_or_default()))
    }

    fn render_file(
        &self,
        renderer: &Renderer,
        (environment, sls): (&str, &str),
        path: &TreePath,
    ) -> Result<Option<Arc<Value>>> {
        let scope = self.scope(environment, sls, path)?;
        let rendered = renderer.render_document(path, || scope);
        let rendered = rendered.map_err(|error| anyhow!("{environment}: {error}"))?;
        rendered.iter().for_each(|document| secrets::register(document.secrets.iter().cloned()));
        Ok(rendered.map(|document| document.data))
    }

    pub(crate) fn compile(&self, high: HighState) -> Result<Plan, StateError> {
        Plan::compile(high, &|chunk| {
            // A missing state may become available once an earlier one has installed something.
            self.runtime.find_state(&chunk.full_function()).map_or(true, |it| it.has_reaction())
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
            let pillar = self.runtime.pillar();
            let pillar = self.inherited_pillar.as_ref().unwrap_or((*pillar).as_ref());
            let files = Scope::of_minion(functions, &grains, pillar, opts);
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

    fn accumulators(&self) -> &Mutex<Accumulators> {
        &self.accumulators
    }

    fn prefetch(&self, urls: Vec<Url>) {
        self.runtime.prefetch(urls);
    }

    fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> Result<Option<Value>> {
        self.with_scopes(|scopes| scopes.files.pillar_at(path, delimiter))?
    }

    fn renderer(&self, environment: &str) -> Result<Arc<Renderer>> {
        if let Some(known) = self.renderers.locked().get(environment) {
            return Ok(known.clone());
        }
        let tree = self.runtime.files(environment)?;
        let renderer =
            Arc::new(Renderer::new(tree, self.runtime.gpg(), self.tree.jinja_options()?));
        self.renderers.locked().insert(environment.into(), renderer.clone());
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
        Ok(self.render_file(&renderer, (environment, sls), &path)?.map(|data| (path, data)))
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

    fn may_override(&self, name: &str) -> bool {
        self.0.may_override(name)
    }

    fn run_python(&self, source: &PythonSource<'_>) -> Result<Value> {
        self.0.run_python(source)
    }
}
