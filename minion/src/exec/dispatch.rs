//! Runs a call that comes from outside a function, with restrictions and masking.

use brine_runtime::function::Return;
use brine_system::command::Environment;
use brine_wire::Call;

use super::restrictions::check_allowed;
use super::{CallContext, pillar};

/// Runs a function and masks the secrets in its return. Dropping the future cancels the function
/// and anything it started.
pub(crate) async fn run(call: Call, mut ctx: CallContext) -> Return {
    // What `environ.setenv` changes in this call must not reach another.
    ctx.environment = Environment::default();
    if let Err(error) = check_allowed(&call, &ctx).await {
        return Return::failure(format!("ERROR: {error:#}"));
    }
    let mut outcome = match ctx.start(&call) {
        Ok(running) => {
            running.await.unwrap_or_else(|error| Return::failure(format!("ERROR: {error:#}")))
        }
        Err(error) => Return::failure(format!("{error:#}")),
    };
    pillar::mask_secrets(&mut outcome.value, &call, &ctx).await;
    outcome
}
