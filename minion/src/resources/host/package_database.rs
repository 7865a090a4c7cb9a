//! Finds the host's package database, and tells when it has changed or is being changed.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use brine_runtime::process::which;
use brine_system::packages::Kind;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::stat::{major, minor};

use super::output;
use crate::resources::readers::file::Fingerprint;

/// The main file of each of rpm's formats: SQLite, ndb and Berkeley DB.
const RPM_FILES: [&str; 3] = ["rpmdb.sqlite", "Packages.db", "Packages"];

/// Has zypper's pid while it runs. zypper starts rpm for each package, so rpm's lock has gaps.
const ZYPPER_PID_FILE: &str = "/run/zypp.pid";

#[derive(Debug, Clone, Copy)]
pub(super) enum Manager {
    Dpkg,
    Rpm,
}

#[derive(Debug)]
pub(super) struct PackageDatabase {
    pub(super) manager: Manager,
    dir: PathBuf,
}

impl PackageDatabase {
    pub(super) fn find() -> Result<Self> {
        let has = |program: &str| which(Path::new(program)).is_some();
        let manager = match Kind::of_host() {
            Ok(Kind::Apt) => Manager::Dpkg,
            Ok(Kind::Dnf | Kind::Zypper) => Manager::Rpm,
            // A minimal image has a database, and no program that downloads packages.
            Err(_) if has("dpkg-query") && Path::new("/etc/debian_version").exists() => {
                Manager::Dpkg
            }
            Err(_) if has("rpm") => Manager::Rpm,
            Err(_) if has("dpkg-query") => Manager::Dpkg,
            Err(_) => bail!("this host has neither dpkg nor rpm; list its packages with `command`"),
        };
        let dir = match manager {
            Manager::Dpkg => std::env::var_os("DPKG_ADMINDIR").unwrap_or("/var/lib/dpkg".into()),
            Manager::Rpm => output("rpm", &["--eval", "%{_dbpath}"])?.trim().into(),
        };
        Ok(Self { manager, dir: dir.into() })
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        let of = |name: &str| Fingerprint::of(&self.dir.join(name));
        match self.manager {
            // An interrupted dpkg leaves its changes in `updates`.
            Manager::Dpkg => of("status").and(&of("updates")),
            Manager::Rpm => {
                // A query touches SQLite's log too, so only its size shows a change.
                let log = fs::metadata(self.dir.join("rpmdb.sqlite-wal"));
                let files = RPM_FILES.map(of);
                let first = files[0].clone().with_changes(log.map_or(0, |it| it.len()));
                files[1..].iter().fold(first, Fingerprint::and)
            }
        }
    }

    pub(super) fn is_in_transaction(&self) -> bool {
        let is_held = |name: &str| is_locked(&self.dir.join(name));
        match self.manager {
            // apt holds the first across all its runs of dpkg.
            Manager::Dpkg => is_held("lock-frontend") || is_held("lock"),
            Manager::Rpm => is_held(".rpm.lock") || is_zypper_running(),
        }
    }
}

fn is_zypper_running() -> bool {
    let pid = fs::read_to_string(ZYPPER_PID_FILE).ok().and_then(|it| it.trim().parse::<u32>().ok());
    pid.is_some_and(|pid| Path::new(&format!("/proc/{pid}")).exists())
}

/// Whether a process has a write lock on the file. This takes no lock, which would make a package
/// manager fail.
fn is_locked(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return is_listed_as_locked(path) };
    let mut lock = libc::flock {
        l_type: libc::F_RDLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(&file, FcntlArg::F_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
}

/// Searches the kernel's list of locks, since only root may open dpkg's lock files.
fn is_listed_as_locked(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|it| {
        let file = format!(" {:02x}:{:02x}:{} ", major(it.dev()), minor(it.dev()), it.ino());
        let locks = fs::read_to_string("/proc/locks").unwrap_or_default();
        locks.lines().any(|line| line.contains(" WRITE ") && line.contains(&file))
    })
}
