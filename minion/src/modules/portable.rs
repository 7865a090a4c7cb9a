//! Offers the functions that every template has, such as `hashutil.*` and `random.*`, as jobs.

use std::sync::Arc;

use anyhow::Result;
use brine_runtime::function::{Return, documentation};
use brine_sls::template::{PortableFunction, Scope, Templates};
use brine_sls::tree::Layers;
use brine_wire::Call;
use brine_wire::value::Value;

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
    let (templates, scope) = ctx.open_templates(&ctx.url("salt://", saltenv)?.environment)?;
    function.call(call, &templates, &scope)
}
