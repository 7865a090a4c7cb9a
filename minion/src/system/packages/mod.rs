//! Packages. Each package manager is one [`Packages`].

mod apt;
mod debian_version;
mod plan;
pub(crate) mod sources;
mod wish;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brine_wire::value::{Map, json};
pub(crate) use plan::{Fetch, Plan};
pub(crate) use wish::{Listed, Version, Wish};

use super::{checked_text, spelled};
use crate::functions::{Work, which};

checked_text!(
    /// It may end in `:` and an architecture.
    PackageName,
    |text| {
        ensure!(!text.ends_with('-'), "{text:?} is not the name of a package: it ends in `-`");
        spelled(text, "the name of a package", "+-._:")
    }
);

checked_text!(Release, |text| spelled(text, "the name of a release", "-._/=,"));

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Presence {
    Installed,
    /// Its installation or removal stopped half way.
    Broken,
    /// It was removed, and its settings are left.
    Residue,
    /// The host has only a hold on it.
    Absent,
}

pub(crate) struct Package {
    pub(crate) version: String,
    architecture: String,
    pub(crate) presence: Presence,
    pub(crate) held: bool,
}

/// The packages of which the host has anything, by name.
pub(crate) struct Inventory(pub(crate) BTreeMap<String, Package>);

impl Inventory {
    pub(crate) fn version(&self, name: &str) -> Option<&str> {
        self.version_if(name, Presence::Installed)
    }

    pub(crate) fn is_held(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|package| package.held)
    }

    fn version_if(&self, name: &str, presence: Presence) -> Option<&str> {
        self.0.get(name).filter(|it| it.presence == presence).map(|it| it.version.as_str())
    }

    /// Those of `names` of which a removal would take something away.
    pub(crate) fn removable(&self, mut names: Vec<PackageName>, purge: bool) -> Vec<PackageName> {
        let is_left = |package: &Package| match package.presence {
            Presence::Installed | Presence::Broken => true,
            Presence::Residue => purge,
            Presence::Absent => false,
        };
        names.retain(|name| self.0.get(&**name).is_some_and(is_left));
        names
    }

    /// The `old` and `new` version of each package that differs in `later`.
    pub(crate) fn changes(&self, later: &Self, presence: Presence) -> Map {
        let names = BTreeSet::from_iter(self.0.keys().chain(later.0.keys()));
        let change = |name: &String| {
            let [old, new] = [self, later].map(|it| it.version_if(name, presence).unwrap_or(""));
            (old != new).then(|| (name.clone(), json!({"old": old, "new": new})))
        };
        names.into_iter().filter_map(change).collect()
    }
}

/// What the repositories have of a package.
#[derive(Clone, Default)]
pub(crate) struct Offer {
    /// As the inventory would have it: with an architecture, if it exists only for a foreign one.
    pub(crate) name: String,
    /// The version that the package manager would choose.
    pub(crate) candidate: Option<String>,
    versions: Vec<OfferedVersion>,
}

#[derive(Clone)]
struct OfferedVersion {
    version: String,
    /// The package manager prefers a higher one, and never chooses one below 1 by itself.
    priority: i32,
}

/// What came of fetching the lists.
#[derive(Default)]
pub(crate) struct Refreshed {
    /// For each source, true if it was fetched, null if it was unchanged, and false if it failed.
    pub(crate) sources: Map,
    pub(crate) warnings: String,
}

/// One package to install, at a version that is known to exist.
pub(crate) struct Step {
    pub(crate) name: PackageName,
    pub(crate) version: String,
    /// Without one it comes from a repository.
    pub(crate) file: Option<PathBuf>,
}

#[derive(Default)]
pub(crate) struct Options {
    pub(crate) fromrepo: Option<Release>,
    pub(crate) skip_verify: bool,
    pub(crate) install_recommends: Option<bool>,
    pub(crate) force_conf_new: bool,
    pub(crate) reinstall: bool,
    /// Each package that an installation has brought is held.
    pub(crate) hold: bool,
}

pub(crate) trait Packages {
    fn inventory(&self) -> Result<Inventory>;

    /// The name under which the inventory would have it.
    fn canonical(&self, name: PackageName, inventory: &Inventory) -> Result<PackageName>;

    fn compare(&self, one: &str, other: &str) -> Ordering;

    /// By the lists that the host has. A name that they lack is left out.
    fn offers(&self, names: &[&str], from: Option<&Release>) -> Result<BTreeMap<String, Offer>>;

    /// The name and version of the package in a file.
    fn inspect(&self, file: &Path) -> Result<(String, String)>;

    /// Fetches the lists unless they are younger than `valid`.
    fn refresh(&self, valid: Duration) -> Result<Refreshed>;

    /// Fetches the lists of one repository and keeps the others. It returns the warnings.
    fn refresh_only(&self, repository: &sources::Entry) -> Result<String>;

    /// A package that is held is changed too, and stays held although the job or the minion is killed.
    fn install(&self, steps: &[Step], options: &Options) -> Result<()>;

    /// `names` are in the inventory.
    fn remove(&self, names: &[PackageName], purge: bool) -> Result<()>;

    /// `whole` lets it add and remove packages.
    fn upgrade(&self, whole: bool, options: &Options) -> Result<()>;

    /// `names` are in the inventory.
    fn hold(&self, names: &[&str], held: bool) -> Result<()>;
}

pub(crate) fn packages(work: &Work) -> Result<Box<dyn Packages + '_>> {
    // Other systems offer apt as a tool, and have no packages of its own in it.
    if which("apt-get".as_ref()).is_some() && Path::new("/etc/debian_version").exists() {
        return Ok(Box::new(apt::Apt::new(work)));
    }
    bail!("Brine manages packages only with apt, and this host is not of Debian's family")
}

/// What an action did to the packages. One that fails may have done some of its work.
pub(crate) struct Effect {
    pub(crate) changes: Map,
    pub(crate) ended: Result<()>,
}

impl dyn Packages + '_ {
    pub(crate) fn effect(&self, action: impl FnOnce() -> Result<()>) -> Result<Effect> {
        let before = self.inventory()?;
        let ended = action();
        Ok(Effect { changes: before.changes(&self.inventory()?, Presence::Installed), ended })
    }

    /// A purge reports apart what was `installed` and what was `removed` already.
    pub(crate) fn uninstall(&self, names: &[PackageName], purge: bool) -> Result<Effect> {
        let before = self.inventory()?;
        let mut effect = self.effect(|| self.remove(names, purge))?;
        if purge {
            let removed = before.changes(&self.inventory()?, Presence::Residue);
            let parts = [("installed", effect.changes), ("removed", removed)];
            let any = effect.ended.is_ok() || parts.iter().any(|(_, part)| !part.is_empty());
            let parts = parts.into_iter().filter(|_| any);
            effect.changes = parts.map(|(key, part)| (key, part.into())).collect();
        }
        Ok(effect)
    }

    pub(crate) fn install_all(&self, steps: &[Step], options: &Options) -> Result<Effect> {
        let mut effect = self.effect(|| {
            self.install(steps, options)?;
            let now = self.inventory()?;
            match steps.iter().find(|step| now.version(&step.name) != Some(&step.version)) {
                Some(Step { name, version, .. }) => {
                    bail!("{name} {version} is still not installed")
                }
                None => Ok(()),
            }
        })?;
        if options.reinstall && effect.ended.is_ok() {
            for Step { name, version, .. } in steps {
                let again = json!({"old": version, "new": version});
                effect.changes.entry(name.to_string()).or_insert(again);
            }
        }
        Ok(effect)
    }
}
