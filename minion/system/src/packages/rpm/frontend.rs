//! What differs between the programs that install RPM packages from repositories.

use anyhow::Result;
use brine_versions::rpm as version;

use crate::packages::{Options, RefreshResult, Upgrade};

/// One version of a package in a repository.
pub(super) struct Available {
    pub(super) name: String,
    pub(super) architecture: String,
    pub(super) version: String,
    /// Above 0. The program prefers the highest, and then the newest version.
    pub(super) priority: i32,
}

impl Available {
    pub(super) fn new(name: &str, architecture: &str, version: &str) -> Self {
        let (name, architecture) = (name.into(), architecture.into());
        Self { name, architecture, version: version::canonical(version), priority: 1 }
    }
}

pub(super) enum Action<'a> {
    Install,
    /// An installation of versions that are older than the installed ones.
    Downgrade,
    Reinstall,
    Remove,
    Upgrade(&'a Upgrade),
}

/// Names here have no architecture.
pub(super) trait Frontend {
    fn program(&self) -> &'static str;

    /// The names of the locked packages. This reads files, because the programs start slowly.
    fn locked(&self) -> Result<Vec<String>>;

    /// The arguments that lock or unlock the packages that follow them.
    fn lock_arguments(&self, lock: bool) -> Result<&'static str>;

    /// The result may include other packages than `names`.
    fn available(&self, names: &[&str], options: &Options) -> Result<Vec<Available>>;

    /// The packages in the repositories that provide a capability.
    fn providers(&self, capability: &str, options: &Options) -> Result<Vec<String>>;

    fn upgrades(&self, upgrade: &Upgrade, options: &Options) -> Result<Vec<Available>>;

    fn refresh(&self, options: &Options) -> Result<RefreshResult>;

    /// The arguments of an action, which its targets follow.
    fn arguments(&self, action: &Action<'_>, options: &Options) -> Vec<String>;

    /// The word that selects one version of a package.
    fn target(&self, name: &str, architecture: Option<&str>, version: &str) -> String;

    /// The exit statuses besides 0 with which an action has succeeded.
    fn successes(&self, options: &Options) -> &'static [i32];
}
