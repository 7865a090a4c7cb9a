//! Services. Each service manager is one [`Services`].

mod systemd;

use anyhow::{Result, bail};
pub(super) use systemd::is_booted as systemd_is_booted;

use super::{checked_text, spelled};
use crate::functions::{Work, which};

checked_text!(ServiceName, |text| spelled(text, "the name of a service", r"-_.@:\"));

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Activity {
    Running,
    /// Starting, stopping, or waiting to be started again after a crash.
    Between,
    Stopped,
}

/// What it takes to enable, disable or unmask a service.
#[derive(PartialEq)]
pub(crate) enum Need {
    Nothing,
    Change,
    /// It is neither enabled nor disabled, and starts when something needs it.
    OnDemand,
    /// With the reason.
    Impossible(String),
}

/// How long a mask lasts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Persistent,
    /// Until the next boot.
    Runtime,
}

impl Scope {
    pub(crate) const ALL: [Self; 2] = [Self::Persistent, Self::Runtime];
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Start,
    Stop,
    Restart,
    Reload,
    /// A reload, or a restart of what cannot reload.
    ForceReload,
    Enable,
    Disable,
    Mask(Scope),
    Unmask(Scope),
}

/// Only `act`, `begin` and `read_definitions` change anything.
pub(crate) trait Services {
    /// The manager is installed and does not run, as in an image that is being built.
    fn is_offline(&self) -> bool;

    fn names(&self) -> Result<Vec<String>>;

    fn is_available(&self, name: &ServiceName) -> Result<bool>;

    fn is_masked(&self, name: &ServiceName, scope: Scope) -> Result<bool>;

    fn need_to_unmask(&self, name: &ServiceName, scope: Scope) -> Result<Need>;

    fn activity(&self, name: &ServiceName) -> Result<Activity>;

    fn need_at_boot(&self, name: &ServiceName, enable: bool) -> Result<Need>;

    /// It does not start at boot, and would if it came back. [`Action::Disable`] prevents that.
    fn was_deleted_while_enabled(&self, name: &ServiceName) -> Result<bool>;

    /// Goes by the service's definition as it is on disk, and waits until it is done.
    fn act(&self, action: Action, name: &ServiceName) -> Result<()>;

    /// As `act`, without waiting.
    fn begin(&self, action: Action, name: &ServiceName) -> Result<()>;

    fn read_definitions(&self) -> Result<()>;
}

pub(crate) fn services(work: &Work) -> Result<Box<dyn Services + '_>> {
    if which("systemctl".as_ref()).is_some() {
        return Ok(Box::new(systemd::Systemd(work)));
    }
    bail!("Brine manages services only with systemd, and this host has no systemctl")
}
