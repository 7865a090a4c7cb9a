//! Service management. Each service manager implements [`ServiceManager`].

mod systemd;

use anyhow::{Result, bail};
use brine_runtime::process::which;
use brine_wire::value::Map;

use super::{check_characters, checked_text};
use crate::Exec;

pub use systemd::is_booted as systemd_is_booted;

checked_text!(ServiceName, |text| check_characters(text, "the name of a service", r"-_.@:\"));

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Running,
    /// Starting, stopping, or waiting to be started again after a crash.
    Transitioning,
    Stopped,
}

/// Whether enabling, disabling or unmasking a service needs a change, and whether that is possible.
#[derive(PartialEq)]
pub enum Requirement {
    Satisfied,
    Change,
    /// The service is neither enabled nor disabled, and starts when something needs it.
    OnDemand,
    /// The change cannot be made, for this reason.
    Impossible(String),
}

/// How long a mask lasts.
#[derive(Clone, Copy, PartialEq)]
pub enum MaskScope {
    Persistent,
    /// Until the next boot.
    Runtime,
}

impl MaskScope {
    pub const ALL: [Self; 2] = [Self::Persistent, Self::Runtime];

    /// The scope that a `runtime` argument selects.
    pub fn of(runtime: bool) -> Self {
        if runtime { Self::Runtime } else { Self::Persistent }
    }

    /// The masks that the arguments `unmask` and `unmask_runtime` remove.
    pub fn to_remove(unmask: bool, unmask_runtime: bool) -> &'static [Self] {
        match (unmask, unmask_runtime) {
            (true, _) => &Self::ALL,
            (false, true) => &[Self::Runtime],
            (false, false) => &[],
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Start,
    Stop,
    Restart,
    Reload,
    /// Reloads the service, or restarts it if it cannot reload.
    ForceReload,
    Enable,
    Disable,
    Mask(MaskScope),
    Unmask(MaskScope),
}

/// Which services [`ServiceManager::names_of`] lists.
#[derive(Clone, Copy)]
pub enum Selection {
    Running,
    Enabled,
    Disabled,
    /// Those that cannot be enabled, and start when something needs them.
    Static,
}

/// Only `perform`, `perform_no_block` and `reload_definitions` change anything.
pub trait ServiceManager {
    /// Whether the manager is installed but not running, as in an image that is being built.
    fn is_offline(&self) -> bool;

    fn names(&self) -> Result<Vec<String>>;

    fn names_of(&self, selection: Selection) -> Result<Vec<String>>;

    /// The result of `service.show`.
    fn describe(&self, name: &ServiceName) -> Result<Map>;

    fn is_available(&self, name: &ServiceName) -> Result<bool>;

    fn is_masked(&self, name: &ServiceName, scope: MaskScope) -> Result<bool>;

    fn unmask_requirement(&self, name: &ServiceName, scope: MaskScope) -> Result<Requirement>;

    fn activity(&self, name: &ServiceName) -> Result<Activity>;

    fn boot_requirement(&self, name: &ServiceName, enable: bool) -> Result<Requirement>;

    /// Whether the service was deleted but would start at boot if it were reinstalled.
    /// [`Action::Disable`] prevents that.
    fn was_deleted_while_enabled(&self, name: &ServiceName) -> Result<bool>;

    /// Performs an action using the service's current definition on disk, and waits for it to
    /// finish.
    fn perform(&self, action: Action, name: &ServiceName) -> Result<()>;

    /// Like `perform`, but does not wait.
    fn perform_no_block(&self, action: Action, name: &ServiceName) -> Result<()>;

    fn reload_definitions(&self) -> Result<()>;
}

pub fn services(ctx: &dyn Exec) -> Result<Box<dyn ServiceManager + '_>> {
    if which("systemctl".as_ref()).is_some() {
        return Ok(Box::new(systemd::Systemd(ctx)));
    }
    bail!("Brine manages services only with systemd, and this host has no systemctl")
}
