//! The file systems that are mounted now.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use brine_wire::value::{Map, json};
use rustix::fs::{major, minor};

use super::device;
use super::field::{escape, trimmed, unescape};
use crate::Exec;
use crate::filesystem::{PathAt, SymlinkMode};
use crate::line_file::split_unquoted;

/// For these types the device is only a label. Replacing such a mount would lose its files.
const TYPES_WITHOUT_DEVICE: [&str; 8] =
    ["tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "mqueue", "devpts", "proc", "sysfs"];

/// A line of `/proc/self/mountinfo`.
pub struct ActiveMount {
    pub(super) id: String,
    parent_id: String,
    /// The device's number, as `major:minor`.
    number: String,
    root: String,
    pub point: String,
    mount_options: Vec<String>,
    pub fstype: String,
    pub device: String,
    superblock_options: Vec<String>,
}

impl ActiveMount {
    fn parse(line: &str) -> Option<Self> {
        let (mount, file_system) = line.split_once(" - ")?;
        let mut fields = mount.split(' ').take(6).chain(file_system.split(' ')).map(unescape);
        let list = |text: String| {
            Vec::from_iter(split_unquoted(&text, |it| it == ',').into_iter().map(String::from))
        };
        Some(Self {
            id: fields.next()?,
            parent_id: fields.next()?,
            number: fields.next()?,
            root: fields.next()?,
            point: fields.next()?,
            mount_options: list(fields.next()?),
            fstype: fields.next()?,
            device: fields.next()?,
            superblock_options: list(fields.next()?),
        })
    }

    fn all() -> Result<Vec<Self>> {
        let table = fs::read("/proc/self/mountinfo").context("cannot read /proc/self/mountinfo")?;
        Ok(String::from_utf8_lossy(&table).lines().filter_map(Self::parse).collect())
    }

    /// The topmost mount on this mount point.
    pub fn at(point: &str) -> Result<Option<Self>> {
        // Resolving the path can hang if its server is down, so the table is tried first.
        let mut all = Self::all()?;
        let position = |path: &Path| all.iter().rposition(|it| Path::new(&it.point) == path);
        let index = match position(point.as_ref()) {
            None => position(&trusted_real_path(point)?),
            found => found,
        };
        Ok(index.map(|index| all.swap_remove(index)))
    }

    /// Like [`at`](Self::at), but only if it is a mount of `device`, when one is given.
    pub fn of(ctx: &dyn Exec, point: &str, device: Option<&str>) -> Result<Option<Self>> {
        Ok(match (Self::at(point)?, device) {
            (Some(it), Some(device)) if !it.is_of(ctx, device, "")? && !it.is_bound_to(device) => {
                None
            }
            (active, _) => active,
        })
    }

    /// The mount that holds this path.
    pub fn containing(path: &str) -> Result<Self> {
        let (real, all) = (real_path(path), Self::all()?);
        let above = all.into_iter().filter(|mount| real.starts_with(&mount.point));
        above.max_by_key(|it| it.point.len()).with_context(|| format!("no mount holds {path}"))
    }

    pub fn options(&self) -> Vec<&str> {
        let own = self.superblock_options.iter().filter(|it| !self.mount_options.contains(it));
        // A read-only mount of a writable file system is not `rw`.
        self.mount_options.iter().chain(own.filter(|it| *it != "rw")).map(String::as_str).collect()
    }

    /// Whether this is a mount of `device`, by any of its names.
    pub fn is_of(&self, ctx: &dyn Exec, device: &str, fstype: &str) -> Result<bool> {
        // FUSE's old form is `program#device`.
        let without_program = device.split_once('#').map_or(device, |(_, device)| device);
        if [device, without_program].iter().any(|it| trimmed(it) == trimmed(&self.device))
            || fstype == self.fstype && TYPES_WITHOUT_DEVICE.contains(&fstype)
        {
            return Ok(true);
        }
        let backing_file =
            fs::read_to_string(format!("/sys/dev/block/{}/loop/backing_file", self.number));
        let is_this = |path: &PathBuf| {
            *path == real_path(&self.device)
                || backing_file.as_ref().is_ok_and(|file| Path::new(file.trim_end()) == path)
                || block_device_number(path).as_ref() == Some(&self.number)
        };
        Ok(device::paths(ctx, device)?.iter().any(is_this))
    }

    /// Whether this is a bind mount of `source`.
    pub fn is_bound_to(&self, source: &str) -> bool {
        let identity = |path: &str| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        identity(source).is_some_and(|source| identity(&self.point) == Some(source))
    }
}

fn real_path(path: &str) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.into())
}

/// Fails if a user's symlink leads to another's file, where `mount` and `umount` would follow it.
fn trusted_real_path(path: &str) -> Result<PathBuf> {
    let real = real_path(path);
    if real != Path::new(path) {
        PathAt::find(path.as_ref(), SymlinkMode::Follow)?;
    }
    Ok(real)
}

fn block_device_number(path: &Path) -> Option<String> {
    let number = fs::metadata(path).ok().filter(|it| it.file_type().is_block_device())?.rdev();
    Some(format!("{}:{}", major(number), minor(number)))
}

/// The return value of `mount.active`.
pub fn describe(ctx: &dyn Exec, extended: bool) -> Result<Map> {
    let mut all = Map::new();
    for mount in ActiveMount::all()? {
        let (device, fstype, opts) = (&mount.device, &mount.fstype, mount.options());
        let mut entry =
            json!({"device": device, "alt_device": device, "fstype": fstype, "opts": opts});
        if extended {
            let tag = |name| match device.starts_with("/dev/") {
                true => device::tag_value(ctx, device, name),
                false => Ok(None),
            };
            let (major, minor) = mount.number.split_once(':').unwrap_or_default();
            for (key, value) in [
                ("mountid", json!(mount.id)),
                ("parentid", json!(mount.parent_id)),
                ("major", json!(major)),
                ("minor", json!(minor)),
                ("root", json!(mount.root)),
                ("opts", json!(mount.mount_options)),
                ("superopts", json!(mount.superblock_options)),
                ("device_uuid", tag("UUID")?.map(|uuid| uuid.to_lowercase()).into()),
                ("device_label", tag("LABEL")?.into()),
            ] {
                entry[key] = value;
            }
        }
        all.insert(escape(&mount.point), entry);
    }
    Ok(all)
}
