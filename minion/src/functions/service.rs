//! `service.*`

use anyhow::{Result, bail};
use brine_common::target::Pattern;
use brine_wire::value::{Map, Value};

use super::Work;
use super::tasks::tasks;
use crate::system::services::{Action, Activity, Need, Scope, ServiceName, services};

tasks! {
    /// Starts a service. With `no_block=True` it does not wait for that.
    "service.start"(work, name: ServiceName, no_block: Option<bool>) {
        act(work, Action::Start, &name, no_block)
    }

    /// Stops a service.
    "service.stop"(work, name: ServiceName, no_block: Option<bool>) {
        act(work, Action::Stop, &name, no_block)
    }

    /// Restarts a service, or starts it.
    "service.restart"(work, name: ServiceName, no_block: Option<bool>) {
        act(work, Action::Restart, &name, no_block)
    }

    /// Has a service read its settings again.
    "service.reload"(work, name: ServiceName, no_block: Option<bool>) {
        act(work, Action::Reload, &name, no_block)
    }

    /// Reloads a service, or restarts one that cannot reload.
    "service.force_reload"(work, name: ServiceName, no_block: Option<bool>) {
        act(work, Action::ForceReload, &name, no_block)
    }

    /// Has a service start at boot.
    "service.enable"(work, name: ServiceName) {
        act(work, Action::Enable, &name, None)
    }

    /// Keeps a service from starting at boot.
    "service.disable"(work, name: ServiceName) {
        act(work, Action::Disable, &name, None)
    }

    /// Keeps a service from being started at all, with `runtime=True` until the next boot.
    "service.mask"(work, name: ServiceName, #[serde(default)] runtime: bool) {
        let scope = if runtime { Scope::Runtime } else { Scope::Persistent };
        act(work, Action::Mask(scope), &name, None)
    }

    /// Undoes `service.mask`. `runtime` removes one kind of mask alone.
    "service.unmask"(work, name: ServiceName, runtime: Option<bool>) {
        let services = services(work)?;
        for scope in scopes(runtime) {
            match services.need_to_unmask(&name, scope)? {
                Need::Change => services.act(Action::Unmask(scope), &name)?,
                Need::Impossible(why) => bail!("{name} cannot be unmasked: {why}"),
                Need::Nothing | Need::OnDemand => {}
            }
        }
        Ok(true)
    }

    /// Tells whether a service runs. A glob gives a map of such answers.
    "service.status"(work, name: String) {
        status(work, name)
    }

    /// Tells whether a service starts at boot.
    "service.enabled"(work, name: ServiceName) {
        is_enabled(work, &name)
    }

    /// The opposite of `service.enabled`.
    "service.disabled"(work, name: ServiceName) {
        Ok(!is_enabled(work, &name)?)
    }

    /// Tells whether a service is masked. `runtime` asks about one kind of mask alone.
    "service.masked"(work, name: ServiceName, runtime: Option<bool>) {
        let services = services(work)?;
        scopes(runtime).try_fold(false, |found, scope| Ok(found || services.is_masked(&name, scope)?))
    }

    /// Tells whether there is such a service.
    "service.available"(work, name: ServiceName) {
        services(work)?.is_available(&name)
    }

    /// The opposite of `service.available`.
    "service.missing"(work, name: ServiceName) {
        Ok(!services(work)?.is_available(&name)?)
    }

    /// Lists the services, and systemd's other units.
    "service.get_all"(work) {
        services(work)?.names()
    }

    /// Has systemd read all unit files again.
    "service.systemctl_reload"(work) {
        services(work)?.read_definitions().map(|()| true)
    }
}

fn act(work: &Work, action: Action, name: &ServiceName, no_block: Option<bool>) -> Result<bool> {
    match no_block {
        Some(true) => services(work)?.begin(action, name)?,
        _ => services(work)?.act(action, name)?,
    }
    Ok(true)
}

/// Both, unless `runtime` is given.
fn scopes(runtime: Option<bool>) -> impl Iterator<Item = Scope> {
    Scope::ALL
        .into_iter()
        .filter(move |scope| runtime.is_none_or(|it| it == (*scope == Scope::Runtime)))
}

/// As in Salt, a service that starts on demand counts, and so does one that is enabled until the next boot.
fn is_enabled(work: &Work, name: &ServiceName) -> Result<bool> {
    let services = services(work)?;
    Ok(services.need_at_boot(name, false)? == Need::Change
        || matches!(services.need_at_boot(name, true)?, Need::Nothing | Need::OnDemand))
}

fn status(work: &Work, name: String) -> Result<Value> {
    let services = services(work)?;
    let runs = |name: String| -> Result<Value> {
        Ok((services.activity(&name.try_into()?)? == Activity::Running).into())
    };
    if !name.contains(['*', '?', '[']) {
        return runs(name);
    }
    let (pattern, mut answers) = (Pattern::glob(&name), Map::new());
    for name in services.names()? {
        // A template is not a service, and the root's mount and slice begin with `-`.
        let is_service = !name.ends_with('@') && !name.contains("@.") && !name.starts_with('-');
        if is_service && matches!(pattern.matches(&name), Ok(true)) {
            answers.insert(name.clone(), runs(name)?);
        }
    }
    Ok(answers.into())
}
