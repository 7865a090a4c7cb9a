//! The arguments that many `pkg` functions and states share. One that belongs to another package
//! manager has no effect, so a tree can serve several distributions.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::url::redact;
use serde::Deserialize;

use crate::download::{download, fetch, is_http_url, save};
use crate::{Exec, check_characters, checked_text};

checked_text!(
    /// One of apt's releases, or the ids of RPM repositories, separated by commas.
    Release,
    |text| check_characters(text, "the name of a release or repository", "-._/=,:*+ ")
);

checked_text!(
    /// Settings of dnf, separated by commas.
    Setting,
    |text| {
        let is_valid = text.contains('=') && !text.contains(char::is_control);
        ensure!(is_valid, "expected NAME=VALUE on one line");
        Ok(())
    }
);

pub type Environment = OneOrMany<BTreeMap<String, String>>;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Options {
    pub fromrepo: Option<Release>,
    /// The older name of `fromrepo`.
    pub repo: Option<Release>,
    pub skip_verify: bool,
    pub reinstall: bool,
    pub downloadonly: bool,
    pub only_upgrade: bool,
    pub update_holds: Option<bool>,
    /// By default, an exact version or a glob that names no epoch matches any.
    pub ignore_epoch: Option<bool>,
    /// If false, a name is used as written, even if it ends in the host's architecture.
    pub normalize: Option<bool>,
    /// Applies to the downloads of `sources`.
    pub verify_ssl: Option<bool>,
    pub env: Environment,
    /// Hold each package after it is installed.
    #[serde(skip)]
    pub hold: bool,

    // apt
    /// The age in seconds below which the package lists are not fetched again.
    pub cache_valid_time: u64,
    pub install_recommends: Option<bool>,
    pub force_conf_new: bool,
    pub force_yes: bool,

    // dnf and zypper
    pub resolve_capabilities: bool,

    // dnf
    pub enablerepo: OneOrMany<Release>,
    pub disablerepo: OneOrMany<Release>,
    pub disableexcludes: Option<Release>,
    pub setopt: OneOrMany<Setting>,

    // zypper
    pub no_recommends: bool,
    pub ignore_repo_failure: bool,
    pub gpgautoimport: bool,
}

impl Options {
    /// Downloads one of `sources`.
    pub fn download(&self, ctx: &dyn Exec, url: &str, file: &Path) -> Result<()> {
        if self.verify_ssl != Some(false) || !is_http_url(url) {
            return download(ctx, url, file);
        }
        save(&fetch(ctx, url, false).with_context(|| format!("cannot get {}", redact(url)))?, file)
    }

    pub(super) fn only_repository(&self) -> Option<&Release> {
        self.fromrepo.as_ref().or(self.repo.as_ref())
    }
}

/// What an upgrade of all packages may do.
#[derive(Default)]
pub struct Upgrade {
    /// apt and zypper may add and remove packages.
    pub dist_upgrade: bool,
    /// For apt.
    pub allow_downgrades: bool,
    /// For zypper.
    pub novendorchange: bool,

    // dnf
    pub security: bool,
    pub bugfix: bool,
    pub minimal: bool,
    pub obsoletes: Option<bool>,
    pub exclude: OneOrMany<Release>,
}
