//! Renders a Jinja template for a function that has a `template` argument.

use std::sync::Arc;

use anyhow::Result;
use brine_sls::template::{Functions, Scope, Templates};
use brine_states::Url;
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use super::{BlockingContext, opts, pillar};
use crate::client::CallOrigin;

impl BlockingContext {
    /// Renders `text` with `salt`, `grains`, `pillar`, `opts`, `saltenv` and `variables`. `label`
    /// names it in errors.
    pub(crate) fn render(
        &self,
        label: &str,
        text: &str,
        saltenv: Option<String>,
        variables: &Map,
    ) -> Result<String> {
        let Url { environment, .. } = self.url("salt://", saltenv)?;
        let pillar = self.wait(pillar::current(&self.call_ctx, None))?;
        let mut inner = self.clone();
        inner.call_ctx.origin = CallOrigin::Internal;
        let (grains, opts) = (self.grains()?, opts::settings(&self.call_ctx));
        let mut scope = Scope::of_minion(Arc::new(inner), &grains, &pillar.values, &opts);
        scope.set("saltenv", &environment.as_str().into());
        variables.iter().for_each(|(name, value)| scope.set(name, value));
        self.with_files(|files| {
            Ok(Templates::new(files.tree(&environment)?).render_text(label, text, &scope)?)
        })
    }
}

impl Functions for BlockingContext {
    fn has(&self, name: &str) -> bool {
        self.call_ctx.functions.contains(name)
    }

    fn call(&self, call: &Call) -> Result<Value> {
        BlockingContext::call(self, call).map(|answer| answer.value)
    }
}
