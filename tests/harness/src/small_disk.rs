//! A small file system that a test can fill. It is mounted in its own namespace and reached through
//! `/proc`, so the host has no mount to clean up.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::{Daemon, require, spawn_tied, wait_for};

pub struct SmallDisk {
    holder: Child,
    root: PathBuf,
}

impl SmallDisk {
    /// Puts a daemon's data directory on a new small disk. Call this before the daemon's first
    /// start.
    pub fn under(daemon: &Daemon) -> Option<Self> {
        let mount = r#"mount -t tmpfs -o size=48m tmpfs "$0" && mkdir -m 700 "$0/data""#;
        let point = daemon.dir().join("disk");
        fs::create_dir(&point).expect("the directory is created");
        let mut unshare = Command::new("unshare");
        unshare.args(["-rm", "sh", "-c", &format!("{mount} && exec sleep infinity")]).arg(&point);
        let holder = spawn_tied(unshare);
        let root = PathBuf::from(format!("/proc/{}/root{}", holder.id(), point.display()));
        let mut disk = Self { holder, root };
        let data = disk.root.join("data");
        let is_mounted = wait_for("the mount", || match disk.holder.try_wait() {
            Ok(None) => data.exists().then_some(true),
            _ => Some(false),
        });
        require!(is_mounted, "user and mount namespaces");
        let link = daemon.data_dir();
        fs::create_dir_all(link.parent().unwrap_or(Path::new("/")))
            .expect("the directory is created");
        symlink(data, link).expect("the link is made");
        Some(disk)
    }

    pub fn fill(&self) {
        let path = self.root.join("ballast");
        let mut ballast = File::options().append(true).create(true).open(path).expect("it opens");
        let error = io::copy(&mut io::repeat(1), &mut ballast).expect_err("the disk fills up");
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    pub fn free_space(&self) {
        fs::remove_file(self.root.join("ballast")).expect("it was filled");
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
