//! The `service.masked` and `service.unmasked` states.

use anyhow::{Result, bail, ensure};
use brine_states::{Outcome, State};
use brine_system::services::{Action, MaskScope, Requirement, ServiceName, services};
use brine_wire::value::json;
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Masked {
    name: ServiceName,
    #[serde(default)]
    runtime: bool,
}

impl State<BlockingContext> for Masked {
    const NAME: &str = "service.masked";
    const HELP: &str = "Prevents a service from being started, with `runtime` only until the next \
        boot. It does not stop the service.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.set(true, context)
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Unmasked(Masked);

impl State<BlockingContext> for Unmasked {
    const NAME: &str = "service.unmasked";
    const HELP: &str = "Removes a service's mask, or with `runtime` its mask until the next boot.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        self.0.set(false, context)
    }
}

impl Masked {
    fn set(&self, masked: bool, context: &Context<'_>) -> Result<Outcome> {
        let (name, scope) = (&self.name, MaskScope::of(self.runtime));
        let manager = services(context.host)?;
        let is_done = || -> Result<bool> {
            if masked {
                return manager.is_masked(name, scope);
            }
            match manager.unmask_requirement(name, scope)? {
                Requirement::Impossible(why) => bail!("Service {name} cannot be unmasked: {why}"),
                requirement => Ok(requirement != Requirement::Change),
            }
        };
        let prefix = if self.runtime { "runtime " } else { "" };
        let (action, done) = match masked {
            true => (Action::Mask(scope), format!("{prefix}masked")),
            false => (Action::Unmask(scope), format!("{prefix}unmasked")),
        };
        if is_done()? {
            return Ok(Outcome::unchanged(format!("Service {name} is already {done}")));
        }
        let changes = json!({(format!("{prefix}masked")): {"old": !masked, "new": masked}});
        if context.test {
            return Ok(Outcome::would_change(format!("Service {name} would be {done}"), changes));
        }
        manager.perform(action, name)?;
        ensure!(is_done()?, "Service {name} was not {done}: the command had no effect");
        Ok(Outcome::changed(format!("Service {name} was {done}"), changes))
    }
}
