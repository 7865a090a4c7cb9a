//! Runs a call that comes from outside a function, with restrictions and masking.

use std::collections::BTreeSet;

use brine_runtime::arguments::compound;
use brine_runtime::function::Return;
use brine_system::command::Environment;
use brine_wire::Call;
use brine_wire::value::Map;

use super::python::NotAvailable;
use super::restrictions::check_allowed;
use super::{CallContext, pillar};

brine_runtime::settings! {
    pub(crate) struct CompoundSettings {
        /// Return the results of several functions in one call as a list, and not as a map by name.
        multifunc_ordered: bool = false,
    }
}

/// Runs a function and masks the secrets in its return. Dropping the future cancels the function
/// and anything it started.
pub(crate) async fn run(call: Call, mut ctx: CallContext) -> Return {
    // What `environ.setenv` changes in this call must not reach another.
    ctx.environment = Environment::default();
    for (name, value) in &ctx.job_variables {
        if let Err(error) = Environment::check(name, Some(value.as_str())) {
            return Return::failure(format!("ERROR: {error:#}"));
        }
        ctx.environment.set(name, Some(value.clone()), false);
    }
    let Some(calls) = compound::split(&call) else { return run_one(call, ctx).await };
    let (mut returns, mut failure) = (Vec::new(), None);
    for call in calls {
        let name = call.function.clone();
        let Return { value, retcode } = Box::pin(run_one(call, ctx.clone())).await;
        failure = failure.max((retcode != 0).then_some(retcode));
        returns.push((name, value));
    }
    // A map would lose a return if a function is named twice.
    let names = BTreeSet::from_iter(returns.iter().map(|(name, _)| name));
    let value = match ctx.settings.compound.multifunc_ordered || names.len() < returns.len() {
        true => returns.into_iter().map(|(_, value)| value).collect(),
        false => Map::from_iter(returns).into(),
    };
    Return { value, retcode: failure.unwrap_or(0) }
}

async fn run_one(call: Call, mut ctx: CallContext) -> Return {
    ctx.python = Some(ctx.python());
    if let Err(error) = check_allowed(&call, &ctx).await {
        return Return::failure(format!("ERROR: {error:#}"));
    }
    let mut outcome = match ctx.start(&call) {
        Ok(running) => running.await.unwrap_or_else(|error| {
            // Only the call's own function counts, and not one that it has called.
            let is_absent = error.is::<NotAvailable>()
                && error.to_string().starts_with(&format!("'{}'", call.function));
            Return::failure(format!("{}{error:#}", if is_absent { "" } else { "ERROR: " }))
        }),
        Err(error) => Return::failure(format!("{error:#}")),
    };
    pillar::mask_secrets(&mut outcome.value, &call, &ctx).await;
    outcome
}
