//! The files of one run, and the variables and functions that its templates get.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use brine_common::render::{Renderer, sls_paths, sls_scope};
use brine_common::template::{Functions, Scope};
use brine_common::tree::TreePath;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};

use super::compile::Sources;
use crate::functions::{self, Pinned, Url, Work};
use crate::secrets;

type Grains = Arc<Map>;

pub(super) struct Library {
    pub(super) work: Work,
    /// Whether the run is in test mode.
    pub(super) test: bool,
    pinned: Arc<Pinned>,
    functions: Arc<dyn Functions>,
    /// One for each environment that has been used.
    renderers: RefCell<BTreeMap<String, Rc<Renderer>>>,
    /// The variables that all files share, and the grains that they were made from.
    shared: RefCell<Option<(Grains, Scopes)>>,
}

struct Scopes {
    sls: Scope,
    /// For the templates of states.
    files: Scope,
}

impl Library {
    pub(super) fn new(work: &Work, functions: Arc<dyn Functions>) -> Result<Self> {
        let pinned = work.host.pinned.clone().context("the run has no files")?;
        let (renderers, shared) = Default::default();
        Ok(Self { work: work.clone(), test: pinned.test, pinned, functions, renderers, shared })
    }

    /// Has templates call these from now on.
    pub(super) fn use_functions(&mut self, functions: Arc<dyn Functions>) {
        (self.functions, self.shared) = (functions, RefCell::default());
    }

    pub(super) fn pinned(&self) -> &Pinned {
        &self.pinned
    }

    /// The environment of an SLS that is asked for by name.
    pub(super) fn environment(&self) -> String {
        self.pinned.saltenv.clone().unwrap_or_else(|| "base".into())
    }

    pub(super) fn pillar(&self) -> &Map {
        self.pinned.pillar()
    }

    pub(super) fn prefetch(&self, urls: impl IntoIterator<Item = Url>) {
        self.pinned.files.prefetch(urls);
    }

    pub(super) fn renderer(&self, environment: &str) -> Result<Rc<Renderer>> {
        if let Some(known) = self.renderers.borrow().get(environment) {
            return Ok(known.clone());
        }
        let tree = self.pinned.files.tree(environment)?;
        let renderer = Rc::new(Renderer::new(tree, self.work.host.config.pillar.gpg()));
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

    /// A part of the pillar, with the changes that templates have made to it.
    pub(super) fn pillar_at(&self, path: &str, delimiter: Option<&str>) -> Result<Option<Value>> {
        self.with_scopes(|scopes| scopes.files.pillar_at(path, delimiter))?
    }

    fn with_scopes<T>(&self, pick: impl FnOnce(&Scopes) -> T) -> Result<T> {
        let (grains, mut shared) = (self.work.grains()?, self.shared.borrow_mut());
        shared.take_if(|(known, _)| !Arc::ptr_eq(known, &grains));
        let (_, scopes) = shared.get_or_insert_with(|| {
            let (functions, opts) = (self.functions.clone(), &self.pinned.settings);
            let files = Scope::of_minion(functions, &grains, self.pillar(), opts);
            (grains, Scopes { sls: files.with_own_copies(), files })
        });
        Ok(pick(scopes))
    }

    /// The commits behind the pillar, and behind the files of these environments. `None` if there
    /// are none.
    pub(super) fn revision<'a>(
        &self,
        environments: impl IntoIterator<Item = &'a str>,
    ) -> Option<Value> {
        let mut files = Map::new();
        for environment in environments {
            for (remote, commit) in self.pinned.files.revision(environment).into_iter().flatten() {
                files.insert(format!("{environment} {remote}"), commit.as_str().into());
            }
        }
        let pillar = self.pinned.pillar_revision();
        (!files.is_empty() || !pillar.is_empty()).then(|| json!({"pillar": pillar, "files": files}))
    }
}

impl Sources for Library {
    fn names(&self, environment: &str) -> Result<Vec<String>> {
        self.renderer(environment)?.names()
    }

    fn expect(&self, environment: &str, names: &[String]) {
        let paths = names.iter().flat_map(|name| sls_paths(name)).flatten();
        self.prefetch(paths.map(|path| Url { environment: environment.into(), path }));
    }

    fn render(&self, environment: &str, sls: &str) -> Result<Option<(TreePath, Arc<Value>)>> {
        self.work.waiter.go_on()?;
        let renderer = self.renderer(environment)?;
        let Some(path) = renderer.locate(sls)? else { return Ok(None) };
        let scope = self.scope(environment, sls, &path)?;
        let rendered = renderer.render_document(&path, || scope);
        let rendered = rendered.map_err(|error| anyhow!("{environment}: {error}"))?;
        rendered.iter().for_each(|document| secrets::learn(document.secrets.iter().cloned()));
        Ok(rendered.map(|document| (path, document.data)))
    }
}

/// A template can call every function of the minion.
impl Functions for Work {
    fn has(&self, name: &str) -> bool {
        functions::find(name).is_ok()
    }

    fn call(&self, call: &Call) -> Result<Value> {
        Work::call(self, call).map(|answer| answer.value)
    }
}
