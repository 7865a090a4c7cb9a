//! File systems and swap: what is mounted now, and what `fstab` mounts at boot.

pub mod active;
pub mod device;
mod field;
pub mod fstab;
pub mod options;
pub mod swap;

use std::path::Path;

use anyhow::{Result, ensure};

use crate::Exec;
use crate::command::SystemCommand;
use crate::filesystem::{Access, PathAt, SymlinkMode};

use active::trusted_real_path;
pub use field::Field;
use options::Options;

/// What to mount, and where.
pub struct Mount<'a> {
    pub point: &'a Field,
    pub device: &'a Field,
    /// Empty to let `mount` detect it.
    pub fstype: &'a str,
    pub options: &'a Options,
    /// The user who runs `mount`.
    pub user: Option<&'a str>,
}

impl Mount<'_> {
    pub fn mount(&self, ctx: &dyn Exec) -> Result<()> {
        trusted_real_path(self.point)?;
        if self.device.starts_with('/') && device::is_local(self.device) {
            trusted_real_path(self.device)?;
        }
        self.run(ctx, &[])
    }

    /// Changes the options of the mounted file system.
    pub fn remount(&self, ctx: &dyn Exec) -> Result<()> {
        self.run(ctx, &["remount"])
    }

    fn run(&self, ctx: &dyn Exec, first: &[&str]) -> Result<()> {
        let mut command = SystemCommand::new("mount").runas(self.user);
        let mut options = [first, &self.options.list()].concat();
        // Every user can read a command line, and mount.cifs also takes the password from its
        // environment. Two commas are an escaped one, which only the kernel understands.
        if ["cifs", "smb3"].contains(&self.fstype)
            && !options.contains(&"")
            && let Some(index) = options.iter().position(|it| password(it).is_some())
        {
            command = command.env("PASSWD", password(options.remove(index)).unwrap_or_default());
        }
        if !self.fstype.is_empty() {
            command = command.args(["-t", self.fstype]);
        }
        ctx.output(command.args(["-o", &options.join(","), "--", self.device, self.point]))
            .map(drop)
    }
}

fn password(option: &str) -> Option<&str> {
    option.strip_prefix("password=").or_else(|| option.strip_prefix("pass="))
}

/// Mounts what an `fstab` lists for this mount point. The default is the host's.
pub fn mount_listed(
    ctx: &dyn Exec,
    point: &Field,
    config: Option<&Path>,
    user: Option<&str>,
) -> Result<()> {
    trusted_real_path(point)?;
    let mut command = SystemCommand::new("mount").runas(user);
    if let Some(config) = config {
        command = command.args(["--fstab", &config.to_string_lossy()]);
    }
    ctx.output(command.args(["--", point])).map(drop)
}

/// A lazy unmount detaches the file system even if it is in use.
pub fn unmount(ctx: &dyn Exec, point: &Field, user: Option<&str>, lazy: bool) -> Result<()> {
    let command = SystemCommand::new("umount").runas(user).args(lazy.then_some("-l"));
    ctx.output(command.args(["--", point])).map(drop)
}

pub fn create_mount_point(point: &Field, user: Option<&str>) -> Result<()> {
    let (path, access) = (Path::new(&**point), Access::new(user, None, None)?);
    ensure!(path.is_absolute(), "the mount point {point} is not an absolute path");
    access.verify()?;
    PathAt::create_parents(path, &access)?;
    PathAt::resolve(path, SymlinkMode::Follow)?.create_directory(&access)
}
