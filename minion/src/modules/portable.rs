//! Offers the functions that every template has, such as `hashutil.*` and `random.*`, as jobs.

use std::sync::Arc;

use anyhow::{Context, Result};
use brine_runtime::function::{Return, documentation};
use brine_sls::template::{Functions, PortableFunction, Scope, Templates};
use brine_sls::tree::Layers;
use brine_wire::Call;
use brine_wire::value::{Map, Value};

use crate::exec::{BlockingContext, CallContext, HostRegistry};

pub(crate) fn register_functions(registry: &HostRegistry) {
    for function in PortableFunction::all() {
        registry.insert(
            function.name,
            move || documentation(function.help, &function.parameters()),
            move |call: &Call, ctx: CallContext| {
                let call = call.clone();
                Ok(Box::pin(ctx.blocking(move |ctx| run(function, &call, ctx).map(Return::ok))))
            },
        );
    }
}

fn run(function: &PortableFunction, call: &Call, ctx: &BlockingContext) -> Result<Value> {
    if function.name != "slsutil.renderer" {
        let templates = Templates::new(Arc::new(Layers::default()));
        return function.call(call, &templates, &Scope::new(Arc::new(ctx.clone())));
    }
    let saltenv = call.kwargs.iter().find(|(name, _)| name == "saltenv");
    let saltenv = saltenv.and_then(|(_, it)| it.value.as_str()).map(String::from);
    let environment = ctx.url("salt://", saltenv.clone())?.environment;
    let ctx = match ctx.call_ctx.snapshot {
        Some(_) => ctx.clone(),
        None => ctx.with_snapshot(saltenv, None, &Map::new(), None)?,
    };
    let run = ctx.call_ctx.snapshot.clone().context("the run has no files")?;
    let (templates, grains) = (Templates::new(run.files.tree(&environment)?), ctx.grains()?);
    let scope = Scope::of_minion(Arc::new(ctx), &grains, &run.pillar.values, &run.settings);
    function.call(call, &templates, &scope)
}

impl Functions for BlockingContext {
    fn has(&self, name: &str) -> bool {
        self.call_ctx.functions.contains(name)
    }

    fn call(&self, call: &Call) -> Result<Value> {
        BlockingContext::call(self, call).map(|answer| answer.value)
    }
}
