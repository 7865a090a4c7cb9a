//! Package management. Each package manager implements [`PackageManager`].

mod apt;
mod debian_version;
mod plan;
pub mod sources;
mod spec;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_runtime::process::which;
use brine_wire::value::{Map, json};

use super::{check_characters, checked_text};
use crate::Exec;

pub use plan::{Fetch, Plan};
pub use spec::{PackageItem, PackageSpec, VersionSpec};

checked_text!(
    /// A package name, optionally followed by `:` and an architecture.
    PackageName,
    |text| {
        ensure!(!text.ends_with('-'), "{text:?} is not the name of a package: it ends in `-`");
        check_characters(text, "the name of a package", "+-._:")
    }
);

checked_text!(Release, |text| check_characters(text, "the name of a release", "-._/=,"));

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
    pub version: String,
    architecture: String,
    pub install_status: InstallStatus,
    pub held: bool,
}

/// The packages that are installed, broken, held or have configuration files left, by name.
pub struct Inventory(pub BTreeMap<String, Package>);

impl Inventory {
    pub fn version(&self, name: &str) -> Option<&str> {
        self.version_if(name, InstallStatus::Installed)
    }

    pub fn is_held(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|package| package.held)
    }

    fn version_if(&self, name: &str, install_status: InstallStatus) -> Option<&str> {
        self.0
            .get(name)
            .filter(|it| it.install_status == install_status)
            .map(|it| it.version.as_str())
    }

    /// Filters `names` to the packages that a removal would affect.
    pub fn removable(&self, mut names: Vec<PackageName>, purge: bool) -> Vec<PackageName> {
        let is_removable = |package: &Package| match package.install_status {
            InstallStatus::Installed | InstallStatus::Broken => true,
            InstallStatus::ConfigFiles => purge,
            InstallStatus::Absent => false,
        };
        names.retain(|name| self.0.get(&**name).is_some_and(is_removable));
        names
    }

    /// The `old` and `new` version of each package that differs in `later`.
    pub fn changes(&self, later: &Self, install_status: InstallStatus) -> Map {
        let names = BTreeSet::from_iter(self.0.keys().chain(later.0.keys()));
        let change = |name: &String| {
            let [old, new] =
                [self, later].map(|it| it.version_if(name, install_status).unwrap_or(""));
            (old != new).then(|| (name.clone(), json!({"old": old, "new": new})))
        };
        names.into_iter().filter_map(change).collect()
    }
}

/// The versions of a package that the repositories have.
#[derive(Clone, Default)]
pub struct Candidate {
    /// The inventory name. It includes the architecture if the package exists only for a foreign
    /// one.
    pub name: String,
    /// The version that the package manager would choose.
    pub preferred: Option<String>,
    versions: Vec<AvailableVersion>,
}

#[derive(Clone)]
struct AvailableVersion {
    version: String,
    /// The pin priority. Higher is preferred, and a version below 1 is never chosen automatically.
    priority: i32,
}

/// The result of refreshing the package lists.
#[derive(Default)]
pub struct RefreshResult {
    /// For each source, true if it was fetched, null if it was unchanged, and false if it failed.
    pub sources: Map,
    pub warnings: String,
}

/// One package to install, at a version that is known to exist.
pub struct Step {
    pub name: PackageName,
    pub version: String,
    /// A local package file. If `None`, the package comes from a repository.
    pub file: Option<PathBuf>,
}

#[derive(Default)]
pub struct Options {
    pub fromrepo: Option<Release>,
    pub skip_verify: bool,
    pub install_recommends: Option<bool>,
    pub force_conf_new: bool,
    pub reinstall: bool,
    /// Hold each package after it is installed.
    pub hold: bool,
}

pub trait PackageManager {
    fn inventory(&self) -> Result<Inventory>;

    /// Returns the name that the inventory would use for a package.
    fn canonical(&self, name: PackageName, inventory: &Inventory) -> Result<PackageName>;

    fn compare(&self, one: &str, other: &str) -> Ordering;

    /// Looks packages up in the local package lists. Unknown names are omitted.
    fn candidates(
        &self,
        names: &[&str],
        from: Option<&Release>,
    ) -> Result<BTreeMap<String, Candidate>>;

    /// The name and version of the package in a file.
    fn inspect(&self, file: &Path) -> Result<(String, String)>;

    /// Refreshes the package lists unless they are newer than `max_age`.
    fn refresh(&self, max_age: Duration) -> Result<RefreshResult>;

    /// Refreshes the lists of one repository and keeps the others. Returns the warnings.
    fn refresh_only(&self, repository: &sources::RepoEntry) -> Result<String>;

    /// Installs packages, including held ones. They stay held even if the job or the minion is
    /// killed.
    fn install(&self, steps: &[Step], options: &Options) -> Result<()>;

    /// `names` must be in the inventory.
    fn remove(&self, names: &[PackageName], purge: bool) -> Result<()>;

    /// `dist_upgrade` allows adding and removing packages.
    fn upgrade(&self, dist_upgrade: bool, options: &Options) -> Result<()>;

    /// Holds or releases packages. `names` must be in the inventory.
    fn hold(&self, names: &[&str], held: bool) -> Result<()>;
}

pub fn packages(ctx: &dyn Exec) -> Result<Box<dyn PackageManager + '_>> {
    // Other distributions can have apt installed without using it for their own packages.
    if which("apt-get".as_ref()).is_some() && Path::new("/etc/debian_version").exists() {
        return Ok(Box::new(apt::Apt::new(ctx)));
    }
    bail!("Brine manages packages only with apt, and this host is not Debian-based")
}

/// The package changes made by an action, and its result. A failed action may still have made
/// changes.
pub struct ActionResult {
    pub changes: Map,
    pub result: Result<()>,
}

impl dyn PackageManager + '_ {
    pub fn track_changes(&self, action: impl FnOnce() -> Result<()>) -> Result<ActionResult> {
        let before = self.inventory()?;
        let result = action();
        Ok(ActionResult {
            changes: before.changes(&self.inventory()?, InstallStatus::Installed),
            result,
        })
    }

    /// Removes packages. A purge reports separately those that were `installed` and those that were
    /// already `removed`.
    pub fn uninstall(&self, names: &[PackageName], purge: bool) -> Result<ActionResult> {
        let before = self.inventory()?;
        let mut action = self.track_changes(|| self.remove(names, purge))?;
        if purge {
            let removed = before.changes(&self.inventory()?, InstallStatus::ConfigFiles);
            let parts = [("installed", action.changes), ("removed", removed)];
            let any = action.result.is_ok() || parts.iter().any(|(_, part)| !part.is_empty());
            let parts = parts.into_iter().filter(|_| any);
            action.changes = parts.map(|(key, part)| (key, part.into())).collect();
        }
        Ok(action)
    }

    pub fn install_all(&self, steps: &[Step], options: &Options) -> Result<ActionResult> {
        let mut action = self.track_changes(|| {
            self.install(steps, options)?;
            let now = self.inventory()?;
            match steps.iter().find(|step| now.version(&step.name) != Some(&step.version)) {
                Some(Step { name, version, .. }) => {
                    bail!("{name} {version} is still not installed")
                }
                None => Ok(()),
            }
        })?;
        if options.reinstall && action.result.is_ok() {
            for Step { name, version, .. } in steps {
                let again = json!({"old": version, "new": version});
                action.changes.entry(name.to_string()).or_insert(again);
            }
        }
        Ok(action)
    }
}
