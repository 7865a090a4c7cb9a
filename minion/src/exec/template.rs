//! Renders Jinja templates for functions, such as those that have a `template` argument.

use std::sync::Arc;

use anyhow::{Context, Result};
use brine_python::Kind;
use brine_sls::template::{Functions, PythonSource, Scope, Templates};
use brine_states::{Origin, Url};
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use super::python::NotAvailable;
use super::{BlockingContext, RunRequest};

impl BlockingContext {
    /// The templates of an environment, and the variables `salt`, `grains`, `pillar` and `opts` as
    /// a state run has them.
    pub(crate) fn open_templates(&self, environment: &str) -> Result<(Templates, Scope)> {
        let ctx = match &self.call_ctx.snapshot {
            Some(_) => self.clone(),
            None => self.with_snapshot(&RunRequest {
                saltenv: Some(environment.into()),
                ..RunRequest::default()
            })?,
        };
        let run = ctx.call_ctx.snapshot.clone().context("the run has no files")?;
        let options = run.files.tree_settings(&ctx.call_ctx.settings.tree).jinja_options()?;
        let templates = Templates::with_options(run.files.tree(environment)?, options);
        let grains = ctx.grains()?;
        let scope = Scope::of_minion(Arc::new(ctx), &grains, &run.pillar().values, &run.settings);
        Ok((templates, scope))
    }

    /// Renders `text`, with `variables` besides the usual ones. `label` names it in errors.
    pub(crate) fn render(
        &self,
        label: &str,
        text: &str,
        saltenv: Option<String>,
        variables: &Map,
    ) -> Result<String> {
        let Url { environment, .. } = self.url("salt://", saltenv)?;
        let (templates, mut scope) = self.open_templates(&environment)?;
        scope.set("saltenv", &environment.into());
        variables.iter().for_each(|(name, value)| scope.set(name, value));
        Ok(templates.render_text(label, text, &scope)?)
    }

    /// Who implements an execution function, or `None` if there is no such function.
    pub(crate) fn function_origin(&self, name: &str) -> Option<Origin> {
        match self.resolve(Kind::Modules, name) {
            Ok(None) => Some(Origin::BuiltIn),
            Ok(Some(found)) if found.origin == brine_python::Origin::Salt => Some(Origin::Salt),
            Err(error) if error.is::<NotAvailable>() => None,
            // After any other error, a call says what went wrong.
            Ok(Some(_)) | Err(_) => Some(Origin::Custom),
        }
    }
}

impl Functions for BlockingContext {
    fn has(&self, name: &str) -> bool {
        self.call_ctx.managed().is_none() && self.call_ctx.functions.contains(name)
            || self.function_origin(name).is_some()
    }

    fn call(&self, call: &Call) -> Result<Value> {
        BlockingContext::call(self, call).map(|answer| answer.value)
    }

    fn may_override(&self, name: &str) -> bool {
        self.call_ctx.python().may_override(Kind::Modules, name)
            && self.function_origin(name) == Some(Origin::Custom)
    }

    fn run_python(&self, source: &PythonSource<'_>) -> Result<Value> {
        self.render_python(source)
    }
}
