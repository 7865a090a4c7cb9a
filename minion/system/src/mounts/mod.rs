//! File systems and swap: what is mounted now, and what `fstab` mounts at boot.

pub mod active;
pub mod device;
mod field;
pub mod fstab;
pub mod options;
mod pinned;
mod secrets;
pub mod swap;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Exec;
use crate::command::SystemCommand;
use crate::filesystem::{Access, PathAt, SymlinkMode, temporary_file};

use active::ActiveMount;
pub use field::Field;
use field::escape;
use fstab::Fstab;
use options::Options;
use pinned::PinnedPath;
use secrets::{HelperSecrets, is_secret};

/// The options that `mount` sets with a second system call on the mount point.
const PROPAGATION: [&str; 4] = ["shared", "slave", "private", "unbindable"];

/// The same for a bind mount.
const BIND_FLAGS: [&str; 9] = [
    "ro",
    "nosuid",
    "nodev",
    "noexec",
    "noatime",
    "nodiratime",
    "relatime",
    "strictatime",
    "nosymfollow",
];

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
        let (point, all) = (pin(self.point, self.user)?, self.options.list());
        // A held mount point still refers to the covered directory afterwards, so a second system
        // call on it would miss the new mount.
        let is_deferred = |option: &&str| {
            point.is_held()
                && (PROPAGATION.contains(&option.strip_prefix('r').unwrap_or(option))
                    || self.options.is_bind() && BIND_FLAGS.contains(option))
        };
        let (deferred, first): (Vec<_>, Vec<_>) = all.into_iter().partition(is_deferred);
        self.run(ctx, &self.pinned_device(ctx, &point)?, &point, &first)?;
        if deferred.is_empty() { Ok(()) } else { self.remount(ctx) }
    }

    /// Changes the options of the mounted file system.
    pub fn remount(&self, ctx: &dyn Exec) -> Result<()> {
        let options = [vec!["remount"], self.options.list()].concat();
        self.run(ctx, &PinnedPath::unchecked(self.device), &pin(self.point, self.user)?, &options)
    }

    fn pinned_device(&self, ctx: &dyn Exec, point: &PinnedPath) -> Result<PinnedPath> {
        if self.device.starts_with('/') && device::is_local(self.device) {
            return pin(self.device, self.user);
        }
        // With `--no-canonicalize`, mount does not look up a tag such as `UUID=`.
        let found = if point.is_held() { device::paths(ctx, self.device)? } else { Vec::new() };
        let found = found.first().and_then(|path| path.to_str());
        Ok(PinnedPath::unchecked(found.unwrap_or(self.device)))
    }

    fn run(
        &self,
        ctx: &dyn Exec,
        device: &PinnedPath,
        point: &PinnedPath,
        options: &[&str],
    ) -> Result<()> {
        let mut command =
            SystemCommand::new("mount").runas(self.user).args(point.flag().or(device.flag()));
        let mut options = Vec::from_iter(options.iter().map(|it| it.to_string()));
        let secrets = HelperSecrets::take(self.fstype, is_root(self.user), &mut options)?;
        if let Some(password) = &secrets.password {
            command = command.env("PASSWD", password);
        }
        if options.is_empty() {
            options.push("defaults".into());
        }
        let (device, point) = (device.argument.as_str(), point.argument.as_str());
        // Only root may name another fstab.
        if is_root(self.user) && options.iter().any(|it| is_secret(it)) {
            let fstype = if self.fstype.is_empty() { "auto" } else { self.fstype };
            let mut fstab = temporary_file(&std::env::temp_dir(), "")?;
            writeln!(
                fstab,
                "{}",
                [device, point, fstype, &options.join(",")].map(escape).join(" ")
            )?;
            let path = fstab.path().to_string_lossy();
            return ctx.output(command.args(["--fstab", &path, "--target", point])).map(drop);
        }
        if !self.fstype.is_empty() {
            command = command.args(["-t", self.fstype]);
        }
        ctx.output(command.args(["-o", &options.join(","), "--", device, point])).map(drop)
    }
}

fn is_root(user: Option<&str>) -> bool {
    user.is_none_or(|user| user == "root")
}

/// Another user cannot open this process's descriptors, and has no privilege that could be misled.
fn pin(path: &str, user: Option<&str>) -> Result<PinnedPath> {
    if is_root(user) { PinnedPath::new(path) } else { Ok(PinnedPath::unchecked(path)) }
}

/// Mounts what an `fstab` lists for this mount point. The default is the host's.
pub fn mount_listed(
    ctx: &dyn Exec,
    point: &Field,
    config: Option<&Path>,
    user: Option<&str>,
) -> Result<()> {
    if pin(point, user)?.argument != **point {
        let entry = Fstab::open(ctx, config)?.at(point);
        let entry = entry.with_context(|| format!("{point} is not in the fstab"))?;
        let device = &Field::try_from(escape(&entry.device))?;
        return Mount { point, device, fstype: &entry.fstype, options: &entry.options, user }
            .mount(ctx);
    }
    let mut command = SystemCommand::new("mount").runas(user);
    if let Some(config) = config {
        command = command.args(["--fstab", &config.to_string_lossy()]);
    }
    ctx.output(command.args(["--", point])).map(drop)
}

/// A lazy unmount detaches the file system even if it is in use.
pub fn unmount(ctx: &dyn Exec, point: &Field, user: Option<&str>, lazy: bool) -> Result<()> {
    let point = match ActiveMount::at(point)? {
        Some(mount) if is_root(user) => PinnedPath::for_unmount(&mount)?,
        _ => PinnedPath::unchecked(point),
    };
    let command = SystemCommand::new("umount").runas(user).args(lazy.then_some("-l"));
    ctx.output(command.args(point.flag()).args(["--", &point.argument])).map(drop)
}

pub fn create_mount_point(point: &Field, user: Option<&str>) -> Result<()> {
    let (path, access) = (Path::new(&**point), Access::new(user, None, None)?);
    ensure!(path.is_absolute(), "the mount point {point} is not an absolute path");
    access.verify()?;
    PathAt::create_parents(path, &access)?;
    PathAt::resolve(path, SymlinkMode::Follow)?.create_directory(&access)
}
