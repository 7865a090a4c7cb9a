//! `service.*`

use anyhow::{Result, bail};
use brine_matchers::Pattern;
use brine_system::services::{Action, Activity, MaskScope, Requirement, ServiceName, services};
use brine_wire::value::{Map, Value};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Starts a service. With `no_block=True` it does not wait for that.
    "service.start"(ctx, name: ServiceName, no_block: Option<bool>) {
        act(ctx, Action::Start, &name, no_block)
    }

    /// Stops a service.
    "service.stop"(ctx, name: ServiceName, no_block: Option<bool>) {
        act(ctx, Action::Stop, &name, no_block)
    }

    /// Restarts a service, or starts it.
    "service.restart"(ctx, name: ServiceName, no_block: Option<bool>) {
        act(ctx, Action::Restart, &name, no_block)
    }

    /// Makes a service reload its configuration.
    "service.reload"(ctx, name: ServiceName, no_block: Option<bool>) {
        act(ctx, Action::Reload, &name, no_block)
    }

    /// Reloads a service, or restarts one that cannot reload.
    "service.force_reload"(ctx, name: ServiceName, no_block: Option<bool>) {
        act(ctx, Action::ForceReload, &name, no_block)
    }

    /// Enables a service to start at boot.
    "service.enable"(ctx, name: ServiceName) {
        act(ctx, Action::Enable, &name, None)
    }

    /// Disables starting a service at boot.
    "service.disable"(ctx, name: ServiceName) {
        act(ctx, Action::Disable, &name, None)
    }

    /// Prevents a service from being started at all, with `runtime=True` only until the next boot.
    "service.mask"(ctx, name: ServiceName, #[serde(default)] runtime: bool) {
        let scope = if runtime { MaskScope::Runtime } else { MaskScope::Persistent };
        act(ctx, Action::Mask(scope), &name, None)
    }

    /// Undoes `service.mask`. `runtime` removes only one kind of mask.
    "service.unmask"(ctx, name: ServiceName, runtime: Option<bool>) {
        let services = services(ctx)?;
        for scope in scopes(runtime) {
            match services.unmask_requirement(&name, scope)? {
                Requirement::Change => services.perform(Action::Unmask(scope), &name)?,
                Requirement::Impossible(why) => bail!("{name} cannot be unmasked: {why}"),
                Requirement::Satisfied | Requirement::OnDemand => {}
            }
        }
        Ok(true)
    }

    /// Returns whether a service is running. A glob gives a map by service name.
    "service.status"(ctx, name: String) {
        status(ctx, name)
    }

    /// Returns whether a service starts at boot.
    "service.enabled"(ctx, name: ServiceName) {
        is_enabled(ctx, &name)
    }

    /// The opposite of `service.enabled`.
    "service.disabled"(ctx, name: ServiceName) {
        Ok(!is_enabled(ctx, &name)?)
    }

    /// Returns whether a service is masked. `runtime` checks only one kind of mask.
    "service.masked"(ctx, name: ServiceName, runtime: Option<bool>) {
        let services = services(ctx)?;
        scopes(runtime).try_fold(false, |found, scope| Ok(found || services.is_masked(&name, scope)?))
    }

    /// Returns whether there is such a service.
    "service.available"(ctx, name: ServiceName) {
        services(ctx)?.is_available(&name)
    }

    /// The opposite of `service.available`.
    "service.missing"(ctx, name: ServiceName) {
        Ok(!services(ctx)?.is_available(&name)?)
    }

    /// Lists the services, and systemd's other units.
    "service.get_all"(ctx) {
        services(ctx)?.names()
    }

    /// Makes systemd reload all unit files.
    "service.systemctl_reload"(ctx) {
        services(ctx)?.reload_definitions().map(|()| true)
    }
}

fn act(
    ctx: &BlockingContext,
    action: Action,
    name: &ServiceName,
    no_block: Option<bool>,
) -> Result<bool> {
    match no_block {
        Some(true) => services(ctx)?.perform_no_block(action, name)?,
        _ => services(ctx)?.perform(action, name)?,
    }
    Ok(true)
}

/// Returns both scopes, unless `runtime` selects one.
fn scopes(runtime: Option<bool>) -> impl Iterator<Item = MaskScope> {
    MaskScope::ALL
        .into_iter()
        .filter(move |scope| runtime.is_none_or(|it| it == (*scope == MaskScope::Runtime)))
}

/// As in Salt, a service counts as enabled if it starts on demand, or is enabled only until the
/// next boot.
fn is_enabled(ctx: &BlockingContext, name: &ServiceName) -> Result<bool> {
    let services = services(ctx)?;
    Ok(services.boot_requirement(name, false)? == Requirement::Change
        || matches!(
            services.boot_requirement(name, true)?,
            Requirement::Satisfied | Requirement::OnDemand
        ))
}

fn status(ctx: &BlockingContext, name: String) -> Result<Value> {
    let services = services(ctx)?;
    let runs = |name: String| -> Result<Value> {
        Ok((services.activity(&name.try_into()?)? == Activity::Running).into())
    };
    if !name.contains(['*', '?', '[']) {
        return runs(name);
    }
    let (pattern, mut statuses) = (Pattern::glob(&name), Map::new());
    for name in services.names()? {
        // Skip template units, and the root mount and slice, whose names begin with `-`.
        let is_service = !name.ends_with('@') && !name.contains("@.") && !name.starts_with('-');
        if is_service && matches!(pattern.matches(&name), Ok(true)) {
            statuses.insert(name.clone(), runs(name)?);
        }
    }
    Ok(statuses.into())
}
