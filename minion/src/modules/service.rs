//! `service.*`

use anyhow::{Result, bail};
use brine_matchers::Pattern;
use brine_system::services::{
    Action, Activity, MaskScope, Requirement, Selection, ServiceName, services,
};
use brine_wire::value::{Map, Value};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Starts a service. With `no_block=True` it does not wait for that.
    "service.start"(ctx, name: ServiceName, no_block: Option<bool>, unmask: Option<bool>, unmask_runtime: Option<bool>) {
        remove_masks(ctx, &name, requested(unmask, unmask_runtime))?;
        act(ctx, Action::Start, &name, no_block)
    }

    /// Stops a service.
    "service.stop"(ctx, name: ServiceName, no_block: Option<bool>) {
        act(ctx, Action::Stop, &name, no_block)
    }

    /// Restarts a service, or starts it.
    "service.restart"(ctx, name: ServiceName, no_block: Option<bool>, unmask: Option<bool>, unmask_runtime: Option<bool>) {
        remove_masks(ctx, &name, requested(unmask, unmask_runtime))?;
        act(ctx, Action::Restart, &name, no_block)
    }

    /// Makes a service reload its configuration.
    "service.reload"(ctx, name: ServiceName, no_block: Option<bool>, unmask: Option<bool>, unmask_runtime: Option<bool>) {
        remove_masks(ctx, &name, requested(unmask, unmask_runtime))?;
        act(ctx, Action::Reload, &name, no_block)
    }

    /// Reloads a service, or restarts one that cannot reload.
    "service.force_reload"(ctx, name: ServiceName, no_block: Option<bool>, unmask: Option<bool>, unmask_runtime: Option<bool>) {
        remove_masks(ctx, &name, requested(unmask, unmask_runtime))?;
        act(ctx, Action::ForceReload, &name, no_block)
    }

    /// Enables a service to start at boot.
    "service.enable"(ctx, name: ServiceName, no_block: Option<bool>, unmask: Option<bool>, unmask_runtime: Option<bool>) {
        remove_masks(ctx, &name, requested(unmask, unmask_runtime))?;
        act(ctx, Action::Enable, &name, no_block)
    }

    /// Disables starting a service at boot.
    "service.disable"(ctx, name: ServiceName, no_block: Option<bool>) {
        act(ctx, Action::Disable, &name, no_block)
    }

    /// Prevents a service from being started at all, with `runtime=True` only until the next boot.
    "service.mask"(ctx, name: ServiceName, #[serde(default)] runtime: bool) {
        act(ctx, Action::Mask(MaskScope::of(runtime)), &name, None)
    }

    /// Undoes `service.mask`. `runtime` removes only one kind of mask.
    "service.unmask"(ctx, name: ServiceName, runtime: Option<bool>) {
        remove_masks(ctx, &name, scopes(runtime).collect()).map(|()| true)
    }

    /// Returns whether a service is running. A glob gives a map by service name. As in Salt,
    /// `sig` has no effect with systemd.
    "service.status"(ctx, name: String, #[serde(rename = "sig")] _sig: Option<String>) {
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

    /// Lists the services that are running.
    "service.get_running"(ctx) {
        services(ctx)?.names_of(Selection::Running)
    }

    /// Lists the services that are enabled.
    "service.get_enabled"(ctx) {
        services(ctx)?.names_of(Selection::Enabled)
    }

    /// Lists the services that are disabled.
    "service.get_disabled"(ctx) {
        services(ctx)?.names_of(Selection::Disabled)
    }

    /// Lists the services that cannot be enabled, and start when something needs them.
    "service.get_static"(ctx) {
        services(ctx)?.names_of(Selection::Static)
    }

    /// Returns a service's properties.
    "service.show"(ctx, name: ServiceName) {
        services(ctx)?.describe(&name)
    }

    /// Returns whether systemd is installed but not running, as in an image that is being built.
    "service.offline"(ctx) {
        Ok(services(ctx)?.is_offline())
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

fn remove_masks(ctx: &BlockingContext, name: &ServiceName, scopes: Vec<MaskScope>) -> Result<()> {
    let services = services(ctx)?;
    for scope in scopes {
        match services.unmask_requirement(name, scope)? {
            Requirement::Change => services.perform(Action::Unmask(scope), name)?,
            Requirement::Impossible(why) => bail!("{name} cannot be unmasked: {why}"),
            Requirement::Satisfied | Requirement::OnDemand => {}
        }
    }
    Ok(())
}

fn requested(unmask: Option<bool>, unmask_runtime: Option<bool>) -> Vec<MaskScope> {
    MaskScope::to_remove(unmask == Some(true), unmask_runtime == Some(true)).to_vec()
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
