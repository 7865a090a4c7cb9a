//! Package management. Each package manager implements [`PackageManager`].

mod apt;
pub mod debconf;
mod inventory;
mod options;
mod plan;
pub mod query;
mod rpm;
mod run;
pub mod sources;
mod spec;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use brine_runtime::process::which;
use brine_wire::value::{Map, Value, json};

use super::{check_characters, checked_text};
use crate::Exec;
use crate::filesystem::{PathLock, SymlinkMode};

pub use apt::Apt;
pub use inventory::{InstallStatus, Inventory, Package};
pub use options::{Environment, Options, Release, Setting, Upgrade};
pub use plan::{Fetch, Plan};
pub use rpm::{Dnf, Group, Repo, RepoId, RepoSettings, RpmRepos, boolean};
pub use spec::{PackageItem, PackageSpec, VersionSpec};

checked_text!(
    /// A package name or a capability. An architecture may follow: after `:` with apt, and after
    /// `.` with RPM.
    PackageName,
    |text| {
        ensure!(!text.ends_with('-'), "{text:?} is not the name of a package: it ends in `-`");
        ensure!(
            !text.starts_with(['+', '.', '(']),
            "{text:?} is not the name of a package: it begins with punctuation"
        );
        check_characters(text, "the name of a package", "+-._:()")
    }
);

/// The package manager of a distribution.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Apt,
    /// dnf, or its predecessor yum.
    Dnf,
    Zypper,
}

impl Kind {
    /// A distribution can have another's package manager installed without using it for its own
    /// packages, so the release files decide.
    pub fn of_host() -> Result<Self> {
        let (has, exists) =
            (|it: &str| which(it.as_ref()).is_some(), |it: &str| Path::new(it).exists());
        let is_suse = || {
            let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
            release.to_lowercase().contains("suse")
        };
        if exists("/etc/debian_version") && has("apt-get") {
            Ok(Self::Apt)
        } else if has("zypper") && is_suse() {
            Ok(Self::Zypper)
        } else if (exists("/etc/system-release") || exists("/etc/redhat-release"))
            && (has("dnf") || has("yum"))
        {
            Ok(Self::Dnf)
        } else {
            bail!(
                "Brine manages packages only with apt, dnf, yum and zypper, and this host's \
                 distribution uses none of them"
            )
        }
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
    pub versions: Vec<AvailableVersion>,
}

#[derive(Clone)]
pub struct AvailableVersion {
    pub version: String,
    /// The pin priority. Higher is preferred, and a version below 1 is never chosen automatically.
    priority: i32,
}

/// The result of refreshing the package lists.
#[derive(Default)]
pub struct RefreshResult {
    /// The return of `pkg.refresh_db`, whose form depends on the package manager.
    pub summary: Value,
    pub warnings: String,
    /// Some list could not be fetched, and the older one is still in use.
    pub is_partial: bool,
}

/// One package to install or remove, at a version that is known to exist.
pub struct Step {
    pub name: PackageName,
    pub version: String,
    /// A local package file. If `None`, the package comes from a repository.
    pub file: Option<PathBuf>,
}

pub trait PackageManager {
    fn kind(&self) -> Kind;

    fn ctx(&self) -> &dyn Exec;

    fn inventory(&self) -> Result<Inventory>;

    /// Returns the name that the inventory would use for a package.
    fn canonical(&self, name: PackageName, inventory: &Inventory) -> Result<PackageName>;

    fn compare(&self, one: &str, other: &str) -> Ordering;

    /// Looks packages up in the local package lists. Unknown names are omitted.
    fn candidates(&self, names: &[&str], options: &Options) -> Result<BTreeMap<String, Candidate>>;

    /// An installed package that provides a capability.
    fn installed_provider(&self, _capability: &PackageName) -> Result<Option<PackageName>> {
        Ok(None)
    }

    /// The package to install for a name that no package has, if `options` allow one.
    fn provider(&self, _name: &PackageName, _options: &Options) -> Result<Option<PackageName>> {
        Ok(None)
    }

    /// The name and version of the package in a file.
    fn inspect(&self, file: &Path) -> Result<(String, String)>;

    fn refresh(&self, options: &Options) -> Result<RefreshResult>;

    /// Installs packages, including held ones. They stay held even if the job or the minion is
    /// killed.
    fn install(&self, steps: &[Step], options: &Options) -> Result<()>;

    /// `steps` must be in the inventory.
    fn remove(&self, steps: &[Step], purge: bool, options: &Options) -> Result<()>;

    /// What [`upgrade`](Self::upgrade) would install.
    fn upgrades(&self, upgrade: &Upgrade, options: &Options) -> Result<Vec<Step>>;

    fn upgrade(&self, upgrade: &Upgrade, options: &Options) -> Result<()>;

    /// Whether holding one of two packages also holds the other.
    fn share_a_hold(&self, one: &str, other: &str) -> bool {
        one == other
    }

    /// Holds or releases packages, without verifying the result.
    fn set_holds(&self, names: &[&str], held: bool) -> Result<()>;
}

pub fn packages(ctx: &dyn Exec) -> Result<Box<dyn PackageManager + '_>> {
    Ok(match Kind::of_host()? {
        Kind::Apt => Box::new(Apt::new(ctx)),
        kind => Box::new(rpm::Rpm::new(ctx, kind)?),
    })
}

/// The package changes made by an action, and its result. A failed action may still have made
/// changes.
pub struct ActionResult {
    pub changes: Map,
    pub result: Result<()>,
}

impl dyn PackageManager + '_ {
    /// Keeps other states and jobs from changing packages, so that none reports another's changes.
    pub fn lock(&self) -> Result<PathLock> {
        PathLock::acquire(self.ctx(), Path::new("/run/brine-packages"), SymlinkMode::NoFollow)
    }

    pub fn track_changes(&self, action: impl FnOnce() -> Result<()>) -> Result<ActionResult> {
        let _lock = self.lock()?;
        let before = self.inventory()?;
        let result = action();
        Ok(ActionResult {
            changes: before.changes(&self.inventory()?, InstallStatus::Installed),
            result,
        })
    }

    /// Removes packages. apt's purge reports separately those that were `installed` and those that
    /// were already `removed`.
    pub fn uninstall(
        &self,
        steps: &[Step],
        purge: bool,
        options: &Options,
    ) -> Result<ActionResult> {
        let _lock = self.lock()?;
        let before = self.inventory()?;
        let result = self.remove(steps, purge, options);
        let after = self.inventory()?;
        let mut action =
            ActionResult { changes: before.changes(&after, InstallStatus::Installed), result };
        if purge && self.kind() == Kind::Apt {
            let removed = before.changes(&after, InstallStatus::ConfigFiles);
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
            let is_missing = |step: &&Step| !now.has(&step.name, &step.version);
            match steps.iter().find(is_missing).filter(|_| !options.downloadonly) {
                Some(Step { name, version, .. }) => {
                    bail!("{name} {version} is still not installed")
                }
                None => Ok(()),
            }
        })?;
        if options.reinstall && !options.downloadonly && action.result.is_ok() {
            for Step { name, version, .. } in steps {
                let again = json!({"old": version, "new": version});
                action.changes.entry(name.to_string()).or_insert(again);
            }
        }
        Ok(action)
    }

    /// Fails if a step would change a held package against `update_holds`, which is true by default
    /// only with apt.
    pub fn check_holds(&self, steps: &[Step], now: &Inventory, options: &Options) -> Result<()> {
        let is_allowed = options.update_holds.unwrap_or(self.kind() == Kind::Apt);
        match steps.iter().find(|step| now.is_held(&step.name)) {
            Some(Step { name, .. }) if !is_allowed && !options.downloadonly => {
                bail!("{name} is held, and `update_holds` is false")
            }
            _ => Ok(()),
        }
    }

    /// Holds or releases packages. The programs only warn about an unknown one, so this verifies
    /// the result.
    pub fn hold(&self, names: &[&str], held: bool) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        self.set_holds(names, held)?;
        let inventory = self.inventory()?;
        match names.iter().find(|name| inventory.is_held(name) != held) {
            Some(name) if held => bail!("the package manager did not hold {name}"),
            Some(name) => bail!("the package manager did not release {name}"),
            None => Ok(()),
        }
    }

    /// The `changes` of a package that is newly held or released.
    pub fn hold_change(&self, held: bool) -> Value {
        let free = if self.kind() == Kind::Apt { "install" } else { "" };
        let (old, new) = if held { (free, "hold") } else { ("hold", free) };
        json!({"old": old, "new": new})
    }

    /// The return of `pkg.hold` and `pkg.unhold` for one package.
    pub fn hold_report(&self, name: &str, held: bool, is_changed: bool) -> Value {
        let (changes, when) =
            if is_changed { (self.hold_change(held), "now") } else { (json!({}), "already") };
        let comment = format!("{name} is {when} {}", if held { "held" } else { "released" });
        json!({"name": name, "changes": changes, "result": true, "comment": comment})
    }

    /// The steps that upgrade only `names`, which may be globs.
    pub fn upgrades_of(
        &self,
        names: &[String],
        upgrade: &Upgrade,
        options: &Options,
    ) -> Result<Vec<Step>> {
        let mut steps = self.upgrades(upgrade, options)?;
        steps.retain(|step| names.iter().any(|name| inventory::matches(name, &step.name)));
        Ok(steps)
    }
}
