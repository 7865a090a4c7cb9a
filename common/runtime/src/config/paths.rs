//! Where a program keeps its files.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use nix::unistd::{Uid, User};

use super::Settings;

pub(super) const SYSTEM_DIR: &str = "/etc/brine";

crate::settings! {
    struct PathSettings {
        /// A directory under which all files are written.
        root_dir: Option<PathBuf> = None,
        /// The directory for keys. The system default is under /etc/brine/pki.
        pki_dir: Option<PathBuf> = None,
        /// The directory for stored data. Despite the name, it is not a cache. The system default
        /// is under /var/lib/brine.
        cachedir: Option<PathBuf> = None,
        /// The directory for the client socket. The system default is under /run/brine.
        sock_dir: Option<PathBuf> = None,
    }
}

/// Absolute directory paths. The directories may not exist yet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Paths {
    pub pki: PathBuf,
    pub data: PathBuf,
    pub sockets: PathBuf,
}

impl Paths {
    /// Relative settings are resolved against the configuration directory, so that a daemon and its
    /// clients agree whatever their working directory.
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        Self::for_user(settings, Uid::effective())
    }

    /// The owner of the data directory, if this process is root and the owner is not.
    pub fn non_root_owner(&self) -> Option<User> {
        let owner = Uid::from_raw(self.data.metadata().ok()?.uid());
        crate::accounts::user_by_id(owner)
            .ok()?
            .filter(|_| Uid::effective().is_root() && !owner.is_root())
    }

    pub(super) fn for_user(settings: &Settings, user: Uid) -> anyhow::Result<Self> {
        let dirs = settings.section::<PathSettings>()?;
        let root = dirs.root_dir.map(|root| from_settings(settings, &root)).transpose()?;
        let role = settings.role.name();
        // The packaged master does not run as root, but its clients do.
        let is_system = user.is_root() || settings.dir == Path::new(SYSTEM_DIR);
        let choose = |key, chosen: Option<PathBuf>, system, personal| match (chosen, &root) {
            (Some(path), Some(_)) if has_parent_component(&path) => {
                Err(settings.invalid(key, "it must be under root_dir, so it cannot contain `..`"))
            }
            (Some(path), Some(root)) if path.starts_with(root) => Ok(path),
            (Some(path), Some(root)) => Ok(root.join(path.strip_prefix("/").unwrap_or(&path))),
            (Some(path), None) => from_settings(settings, &path),
            (None, Some(root)) => Ok(root.join(system).join(role)),
            (None, None) if is_system => Ok(Path::new("/").join(system).join(role)),
            (None, None) => Ok(xdg("XDG_STATE_HOME", ".local/state")?.join(personal).join(role)),
        };
        Ok(Self {
            pki: choose("pki_dir", dirs.pki_dir, "etc/brine/pki", "brine/pki")?,
            data: choose("cachedir", dirs.cachedir, "var/lib/brine", "brine")?,
            // Not XDG_RUNTIME_DIR: it is set in a login session but not in a cron job, and both
            // must agree.
            sockets: choose("sock_dir", dirs.sock_dir, "run/brine", "brine/run")?,
        })
    }
}

pub(super) fn default_config_dir() -> anyhow::Result<PathBuf> {
    if Uid::effective().is_root() {
        return Ok(SYSTEM_DIR.into());
    }
    Ok(xdg("XDG_CONFIG_HOME", ".config")?.join("brine"))
}

pub(super) fn home() -> anyhow::Result<PathBuf> {
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    home.context("this user has no home directory; set HOME, or use -c DIR and set root_dir there")
}

fn xdg(variable: &str, in_home: &str) -> anyhow::Result<PathBuf> {
    match std::env::var_os(variable).map(PathBuf::from) {
        Some(path) if path.is_absolute() => Ok(path),
        _ => Ok(home()?.join(in_home)),
    }
}

fn from_settings(settings: &Settings, path: &Path) -> anyhow::Result<PathBuf> {
    match path.strip_prefix("~") {
        Ok(rest) => Ok(home()?.join(rest)),
        Err(_) => Ok(settings.dir.join(path)),
    }
}

fn has_parent_component(path: &Path) -> bool {
    path.components().any(|part| part == Component::ParentDir)
}
