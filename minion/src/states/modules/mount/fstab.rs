//! The `mount.fstab_present` and `mount.fstab_absent` states.

use anyhow::Result;
use brine_runtime::yaml::OneOrMany;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::AbsolutePath;
use brine_system::line_file::Change;
use brine_system::mounts::active::ActiveMount;
use brine_system::mounts::device::Naming;
use brine_system::mounts::fstab::{Entry, Fstab, MatchOn};
use brine_system::mounts::options::Options;
use brine_system::mounts::{self, Field, Mount};
use brine_wire::value::json;
use serde::Deserialize;

use super::Steps;
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Present {
    name: Field,
    fs_file: Field,
    fs_vfstype: Field,
    #[serde(default)]
    fs_mntops: Options,
    #[serde(default)]
    fs_freq: u32,
    #[serde(default)]
    fs_passno: u32,
    mount_by: Option<Naming>,
    config: Option<AbsolutePath>,
    mount: Option<bool>,
    #[serde(default)]
    match_on: OneOrMany<MatchOn>,
    #[serde(default)]
    not_change: bool,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "mount.fstab_present";
    const HELP: &str = "Adds the device `name` to the fstab, and mounts it if the entry is new.";
    /// Salt reads this only on AIX.
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredOnly(&["fs_mount"]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (host, point, config) = (context.host, &self.fs_file, self.config.as_deref());
        let device = &named(context, &self.name, self.mount_by)?;
        let (fstype, options) = (&*self.fs_vfstype, &self.fs_mntops);
        let mount = Mount { point, device, fstype, options, user: None };
        let entry = Entry::new(&mount, self.fs_freq, self.fs_passno);
        Steps::run(context, format!("{point} is already in the fstab"), &|steps| {
            let mut fstab = Fstab::open_existing(host, config)?;
            match fstab.set(&entry, &self.match_on.0, self.not_change) {
                Change::None => return Ok(()),
                Change::Update => return steps.persist(&fstab, point, "updated", "change"),
                Change::Add => steps.persist(&fstab, point, "added", "new")?,
            }
            drop(fstab);
            if self.mount == Some(false) || fstype == "swap" || ActiveMount::at(point)?.is_some() {
                return Ok(());
            }
            steps.take(point, "mounted", &|| {
                mounts::mount_listed(host, point, config, None).map(|()| json!({}))
            })
        })
    }
}

#[derive(Deserialize)]
pub(super) struct Absent {
    name: Field,
    fs_file: Field,
    mount_by: Option<Naming>,
    config: Option<AbsolutePath>,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "mount.fstab_absent";
    const HELP: &str =
        "Removes the entry that mounts the device `name` on `fs_file` from the fstab.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let point = &self.fs_file;
        Steps::run(
            context,
            format!("The fstab has no entry for {} on {point}", self.name),
            &|steps| {
                let mut fstab = Fstab::open(context.host, self.config.as_deref())?;
                if fstab.at(point).is_some()
                    && fstab.remove(point, Some(&named(context, &self.name, self.mount_by)?))
                {
                    steps.persist(&fstab, point, "removed", "removed")?;
                }
                Ok(())
            },
        )
    }
}

fn named(context: &Context<'_>, device: &Field, naming: Option<Naming>) -> Result<Field> {
    naming.map_or_else(|| Ok(device.clone()), |naming| naming.apply(context.host, device))
}
