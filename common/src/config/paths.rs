//! Where a program keeps its files.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use nix::unistd::{Uid, User};

use super::Settings;

pub(super) const SYSTEM_DIR: &str = "/etc/brine";

crate::settings! {
    struct Folders {
        /// A folder under which lies all that is written.
        root_dir: Option<PathBuf> = None,
        /// The folder of keys. For the system it is under /etc/brine/pki.
        pki_dir: Option<PathBuf> = None,
        /// The folder of stored data, which is no cache. For the system it is under /var/lib/brine.
        cachedir: Option<PathBuf> = None,
        /// The folder of the clients' socket. For the system it is under /run/brine.
        sock_dir: Option<PathBuf> = None,
    }
}

/// Absolute paths of folders, which may not exist yet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Paths {
    pub pki: PathBuf,
    pub data: PathBuf,
    pub sockets: PathBuf,
}

impl Paths {
    /// A relative setting starts from the folder of the settings, so that a service and its
    /// clients agree wherever they are started.
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        Self::for_user(settings, Uid::effective())
    }

    /// The user that the stored data belongs to, if this process is root's and that is not.
    pub(crate) fn other_owner(&self) -> Option<User> {
        let owner = Uid::from_raw(self.data.metadata().ok()?.uid());
        crate::accounts::user_by_id(owner)
            .ok()?
            .filter(|_| Uid::effective().is_root() && !owner.is_root())
    }

    pub(super) fn for_user(settings: &Settings, user: Uid) -> anyhow::Result<Self> {
        let folders = settings.section::<Folders>()?;
        let root = folders.root_dir.map(|root| from_settings(settings, &root)).transpose()?;
        let role = settings.role.name();
        // The packaged master is not root, and its clients are.
        let is_system = user.is_root() || settings.dir == Path::new(SYSTEM_DIR);
        let choose = |key, chosen: Option<PathBuf>, system, personal| match (chosen, &root) {
            (Some(path), Some(_)) if climbs(&path) => {
                Err(settings.invalid(key, "it must lie under root_dir, so it cannot hold `..`"))
            }
            (Some(path), Some(root)) if path.starts_with(root) => Ok(path),
            (Some(path), Some(root)) => Ok(root.join(path.strip_prefix("/").unwrap_or(&path))),
            (Some(path), None) => from_settings(settings, &path),
            (None, Some(root)) => Ok(root.join(system).join(role)),
            (None, None) if is_system => Ok(Path::new("/").join(system).join(role)),
            (None, None) => Ok(xdg("XDG_STATE_HOME", ".local/state")?.join(personal).join(role)),
        };
        Ok(Self {
            pki: choose("pki_dir", folders.pki_dir, "etc/brine/pki", "brine/pki")?,
            data: choose("cachedir", folders.cachedir, "var/lib/brine", "brine")?,
            // Not XDG_RUNTIME_DIR: a login has it and a cron job does not, and both must agree.
            sockets: choose("sock_dir", folders.sock_dir, "run/brine", "brine/run")?,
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
    home.context("this user has no home folder; set HOME, or use -c DIR and set root_dir there")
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

fn climbs(path: &Path) -> bool {
    path.components().any(|part| part == Component::ParentDir)
}
