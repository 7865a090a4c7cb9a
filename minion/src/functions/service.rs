//! `service.*`

use anyhow::Result;
use brine_common::target::Pattern;
use brine_wire::value::{Map, Value};

use super::Work;
use super::tasks::tasks;
use crate::system::services::{Action, Activity, Boot, ServiceName, services};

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

    /// Keeps a service from being started at all.
    "service.mask"(work, name: ServiceName) {
        act(work, Action::Mask, &name, None)
    }

    /// Undoes `service.mask`.
    "service.unmask"(work, name: ServiceName) {
        act(work, Action::Unmask, &name, None)
    }

    /// Tells whether a service runs. A glob gives a map of such answers.
    "service.status"(work, name: String) {
        status(work, name)
    }

    /// Tells whether a service starts at boot.
    "service.enabled"(work, name: ServiceName) {
        Ok(services(work)?.boot(&name)? != Boot::Disabled)
    }

    /// The opposite of `service.enabled`.
    "service.disabled"(work, name: ServiceName) {
        Ok(services(work)?.boot(&name)? == Boot::Disabled)
    }

    /// Tells whether a service is masked.
    "service.masked"(work, name: ServiceName) {
        services(work)?.is_masked(&name)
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
