//! What the package database says is on the host.

use std::collections::{BTreeMap, BTreeSet};

use brine_matchers::Pattern;
use brine_wire::value::{Map, json};

#[derive(Clone, Copy, PartialEq)]
pub enum InstallStatus {
    Installed,
    /// Installation or removal stopped halfway.
    Broken,
    /// Removed, but its configuration files remain.
    ConfigFiles,
    /// Not installed, but held.
    Absent,
}

pub struct Package {
    /// From oldest to newest. RPM keeps several versions of some packages, such as the kernel.
    pub versions: Vec<String>,
    pub(super) architecture: String,
    pub install_status: InstallStatus,
    pub held: bool,
}

impl Package {
    pub(super) fn without_versions(architecture: &str, install_status: InstallStatus) -> Self {
        Self {
            versions: Vec::new(),
            architecture: architecture.into(),
            install_status,
            held: false,
        }
    }
}

/// The packages that are installed, broken, held or have configuration files left, by name.
#[derive(Default)]
pub struct Inventory(pub BTreeMap<String, Package>);

impl Inventory {
    /// The installed versions, from oldest to newest.
    pub fn versions(&self, name: &str) -> &[String] {
        self.versions_if(name, InstallStatus::Installed)
    }

    /// The newest installed version.
    pub fn version(&self, name: &str) -> Option<&str> {
        self.versions(name).last().map(String::as_str)
    }

    pub fn has(&self, name: &str, version: &str) -> bool {
        self.versions(name).iter().any(|it| it == version)
    }

    pub fn is_held(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|package| package.held)
    }

    pub fn held(&self) -> Vec<&str> {
        self.0.iter().filter(|(_, it)| it.held).map(|(name, _)| name.as_str()).collect()
    }

    pub fn matching(&self, glob: &str) -> Vec<&str> {
        self.0.keys().map(String::as_str).filter(|name| matches(glob, name)).collect()
    }

    fn versions_if(&self, name: &str, install_status: InstallStatus) -> &[String] {
        let package = self.0.get(name).filter(|it| it.install_status == install_status);
        package.map_or(&[], |it| &it.versions)
    }

    /// The `old` and `new` versions of each package that differs in `later`.
    pub fn changes(&self, later: &Self, install_status: InstallStatus) -> Map {
        let names = BTreeSet::from_iter(self.0.keys().chain(later.0.keys()));
        let change = |name: &String| {
            let [old, new] = [self, later].map(|it| it.versions_if(name, install_status).join(","));
            (old != new).then(|| (name.clone(), json!({"old": old, "new": new})))
        };
        names.into_iter().filter_map(change).collect()
    }
}

pub(super) fn matches(glob: &str, name: &str) -> bool {
    Pattern::glob(glob).matches(name).unwrap_or(false)
}
