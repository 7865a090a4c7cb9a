//! Where a pillar uses code: in `salt[...]`, in `#!py` files and in `ext_pillar` modules.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, bail};
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use super::PillarError;
use super::functions::{PillarContext, function};
use super::layers::Layer;
use crate::template::{Functions, PortableFunction, PythonSource, Scope, Templates};
use crate::tree::TreePath;

/// Runs the code of one compilation.
pub trait PillarCode: Send + Sync {
    /// Whether there is such a function, beyond the built-in ones.
    fn has(&self, context: &Arc<PillarContext>, name: &str) -> bool;

    /// Whether a custom module may replace this built-in function.
    fn may_override(&self, name: &str) -> bool;

    /// Calls any function for a template, or says why it is unavailable.
    fn call(&self, context: &Arc<PillarContext>, call: &Call) -> Result<Value>;

    fn render(&self, context: &Arc<PillarContext>, source: &PythonSource<'_>) -> Result<Value>;

    /// Returns the module's data, and the pillar that it was given if it has changed that in place.
    fn ext_pillar(
        &self,
        context: &Arc<PillarContext>,
        module: &ExtPillar,
    ) -> Result<(Map, Option<Map>)>;
}

/// An entry of `ext_pillar` other than `git`.
#[derive(Clone)]
pub struct ExtPillar {
    pub name: String,
    /// A map of keywords, a list of arguments, or one argument.
    pub arguments: Value,
}

impl ExtPillar {
    pub(super) fn apply(
        &self,
        context: &Arc<PillarContext>,
        code: Option<&Arc<dyn PillarCode>>,
        stack: &mut Vec<Layer>,
    ) -> Result<(), PillarError> {
        let failed = |why: anyhow::Error| PillarError::Code {
            what: format!("the ext_pillar {}", self.name),
            problem: format!("{why:#}"),
        };
        let (data, changed) = code
            .context("it needs `pillar_python: true`")
            .and_then(|code| code.ext_pillar(context, self))
            .map_err(failed)?;
        if changed.is_some() {
            stack.clear();
        }
        stack.extend(changed.into_iter().chain([data]).map(|it| Layer::Data(Arc::new(it.into()))));
        Ok(())
    }
}

struct TemplateFunctions {
    context: Arc<PillarContext>,
    code: Option<Arc<dyn PillarCode>>,
    allows_overrides: bool,
}

impl TemplateFunctions {
    fn refuse(&self, what: &str) -> anyhow::Error {
        self.context.was_refused.store(true, Ordering::Relaxed);
        anyhow!("{what} without `pillar_python: true`")
    }
}

impl Functions for TemplateFunctions {
    fn has(&self, name: &str) -> bool {
        PillarContext::has_builtin(name)
            || self.code.as_ref().is_some_and(|code| code.has(&self.context, name))
    }

    fn call(&self, call: &Call) -> Result<Value> {
        let name = &call.function;
        match (function(name), &self.code) {
            (Some(builtin), _) if !self.may_override(name) => builtin(&self.context, call),
            (_, Some(code)) => code.call(&self.context, call),
            (_, None) => Err(self.refuse(&format!("a pillar's templates cannot call {name}"))),
        }
    }

    fn may_override(&self, name: &str) -> bool {
        self.allows_overrides
            && self.code.as_ref().is_some_and(|code| code.may_override(name))
            && PillarContext::has_builtin(name)
    }

    fn run_python(&self, source: &PythonSource<'_>) -> Result<Value> {
        match &self.code {
            Some(code) => code.render(&self.context, source),
            None => Err(self.refuse("a pillar cannot use the py renderer")),
        }
    }
}

impl PillarContext {
    pub(super) fn scope(
        self: &Arc<Self>,
        code: Option<Arc<dyn PillarCode>>,
        allows_overrides: bool,
    ) -> Scope {
        let functions = TemplateFunctions { context: self.clone(), code, allows_overrides };
        let mut scope = Scope::new(Arc::new(functions));
        scope.set_map("grains", &self.subject.grains);
        scope.set_map("pillar", &self.pillar);
        scope.set_map("opts", &self.settings());
        scope
    }

    /// Calls a built-in function, even if a custom one overrides it. `code` serves whatever
    /// `slsutil.renderer` renders.
    pub fn call_builtin(self: &Arc<Self>, call: &Call, code: Arc<dyn PillarCode>) -> Result<Value> {
        if let Some(builtin) = function(&call.function) {
            return builtin(self, call);
        }
        let Some(portable) = PortableFunction::all().find(|it| it.name == call.function) else {
            bail!("'{}' is not available.", call.function);
        };
        let scope = self.scope(Some(code), false);
        match self.sources.iter().flat_map(|source| &source.environments).next() {
            Some((_, renderer)) => portable.call(call, renderer.templates(), &scope),
            None => {
                let no_files = BTreeMap::<TreePath, Arc<[u8]>>::new();
                portable.call(call, &Templates::new(Arc::new(no_files)), &scope)
            }
        }
    }
}
