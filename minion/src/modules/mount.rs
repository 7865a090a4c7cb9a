//! `mount.*`

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::yaml::OneOrMany;
use brine_system::filesystem::AbsolutePath;
use brine_system::line_file::Change;
use brine_system::mounts::active::{self, ActiveMount};
use brine_system::mounts::fstab::{Entry, Fstab, MatchOn};
use brine_system::mounts::options::Options;
use brine_system::mounts::{self, Field, Mount, swap};
use brine_wire::value::json;
use serde::Deserialize;

use crate::exec::{BlockingContext, functions};

/// The `util` argument. Salt's other choices mount the disk images of virtual machines.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Utility {
    Mount,
}

functions! {
    /// Returns the mounted file systems, by mount point.
    "mount.active"(ctx, #[serde(default)] extended: bool) {
        active::describe(ctx, extended)
    }

    /// Returns whether something is mounted on a directory.
    "mount.is_mounted"(_, name: String) {
        Ok(ActiveMount::at(&name)?.is_some())
    }

    /// Returns the mount point of the file system that holds a path.
    "mount.get_mount_from_path"(_, path: AbsolutePath) {
        Ok(ActiveMount::containing(&path.to_string())?.point)
    }

    /// Returns the device of the file system that holds a path.
    "mount.get_device_from_path"(_, path: AbsolutePath) {
        Ok(ActiveMount::containing(&path.to_string())?.device)
    }

    /// Returns the entries of the fstab, by mount point.
    "mount.fstab"(ctx, config: Option<AbsolutePath>) {
        Ok(Fstab::open(ctx, config.as_deref())?.describe())
    }

    /// Adds or changes an entry of the fstab, and returns `new`, `change` or `present`.
    "mount.set_fstab"(
        ctx,
        name: Field,
        device: Field,
        fstype: Field,
        #[serde(default)] opts: Options,
        #[serde(default)] dump: u32,
        #[serde(default)] pass_num: u32,
        config: Option<AbsolutePath>,
        #[serde(default)] test: bool,
        #[serde(default)] match_on: OneOrMany<MatchOn>,
        #[serde(default)] not_change: bool,
    ) {
        let mount = Mount { point: &name, device: &device, fstype: &fstype, options: &opts, user: None };
        let mut fstab = Fstab::open_existing(ctx, config.as_deref())?;
        let result = match fstab.set(&Entry::new(&mount, dump, pass_num), &match_on.0, not_change) {
            Change::None => "present",
            Change::Add => "new",
            Change::Update => "change",
        };
        if test { Ok(result) } else { fstab.save().map(|()| result) }
    }

    /// Removes the entries of the fstab that have this mount point and device.
    "mount.rm_fstab"(ctx, name: Field, device: Option<Field>, config: Option<AbsolutePath>) {
        let mut fstab = Fstab::open_existing(ctx, config.as_deref())?;
        fstab.remove(&name, device.as_deref());
        fstab.save().map(|()| true)
    }

    /// Mounts a device, or without one what the fstab lists for the mount point.
    "mount.mount"(
        ctx,
        name: Field,
        device: Option<Field>,
        #[serde(default)] mkmnt: bool,
        #[serde(default)] fstype: String,
        #[serde(default)] opts: Options,
        user: Option<String>,
        #[serde(rename = "util")] _util: Option<Utility>,
    ) {
        let (fstype, user) = (fstype.as_str(), user.as_deref());
        prepare(&name, mkmnt, user)?;
        match &device {
            Some(device) => Mount { point: &name, device, fstype, options: &opts, user }.mount(ctx)?,
            None => mounts::mount_listed(ctx, &name, None, user)?,
        }
        Ok(true)
    }

    /// Changes the options of a mounted file system, or else mounts it.
    "mount.remount"(
        ctx,
        name: Field,
        device: Field,
        #[serde(default)] mkmnt: bool,
        #[serde(default)] fstype: String,
        #[serde(default)] opts: Options,
        user: Option<String>,
    ) {
        let user = user.as_deref();
        let mount = Mount { point: &name, device: &device, fstype: &fstype, options: &opts, user };
        prepare(&name, mkmnt, user)?;
        if ActiveMount::at(&name)?.is_some() { mount.remount(ctx)? } else { mount.mount(ctx)? }
        Ok(true)
    }

    /// Unmounts a directory. With `device`, it fails if another one is mounted there.
    "mount.umount"(
        ctx,
        name: Field,
        device: Option<Field>,
        user: Option<String>,
        #[serde(rename = "util")] _util: Option<Utility>,
        #[serde(default)] lazy: bool,
    ) {
        ensure_mounted(ctx, &name, device.as_deref())?;
        mounts::unmount(ctx, &name, user.as_deref(), lazy).map(|()| true)
    }

    /// Returns the active swap areas.
    "mount.swaps"(_) {
        swap::all()
    }

    /// Activates a swap area, and returns its `stats` and whether it is `new`.
    "mount.swapon"(ctx, name: Field, priority: Option<i32>) {
        Ok(match swap::status(ctx, &name)? {
            Some(stats) => json!({"stats": stats, "new": false}),
            None => json!({"stats": swap::activate(ctx, &name, priority)?, "new": true}),
        })
    }

    /// Deactivates a swap area. Returns None if it was not active.
    "mount.swapoff"(ctx, name: Field) {
        swap::status(ctx, &name)?.map(|_| swap::deactivate(ctx, &name).map(|()| true)).transpose()
    }
}

fn prepare(point: &Field, mkmnt: bool, user: Option<&str>) -> Result<()> {
    if mkmnt && !Path::new(&**point).exists() {
        mounts::create_mount_point(point, user)?;
    }
    Ok(())
}

fn ensure_mounted(ctx: &BlockingContext, point: &Field, device: Option<&str>) -> Result<()> {
    let is_mounted = ActiveMount::of(ctx, point, device)?.is_some();
    ensure!(is_mounted, "{} is mounted on {point}", device.map_or("nothing", |_| "no such device"));
    Ok(())
}
