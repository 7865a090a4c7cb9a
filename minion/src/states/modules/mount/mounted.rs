//! The `mount.mounted` state.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use brine_matchers::python_regex::Regex;
use brine_runtime::yaml::OneOrMany;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::filesystem::AbsolutePath;
use brine_system::line_file::Change;
use brine_system::mounts::active::ActiveMount;
use brine_system::mounts::fstab::{Entry, Fstab, MatchOn};
use brine_system::mounts::options::{Comparison, Options};
use brine_system::mounts::{self, Field, Mount, device};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::Steps;
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct Mounted {
    name: Field,
    device: Field,
    fstype: Field,
    #[serde(default)]
    mkmnt: bool,
    #[serde(default)]
    opts: Options,
    #[serde(default)]
    dump: u32,
    #[serde(default)]
    pass_num: u32,
    config: Option<AbsolutePath>,
    persist: Option<bool>,
    mount: Option<bool>,
    user: Option<String>,
    #[serde(default)]
    match_on: OneOrMany<MatchOn>,
    #[serde(default)]
    device_name_regex: OneOrMany<String>,
    #[serde(default)]
    extra_mount_invisible_options: Vec<String>,
    #[serde(default)]
    extra_mount_invisible_keys: Vec<String>,
    #[serde(default)]
    extra_mount_ignore_fs_keys: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    extra_mount_translate_options: BTreeMap<String, String>,
    #[serde(default)]
    hidden_opts: Options,
    bind_mount_copy_active_opts: Option<bool>,
}

impl State<BlockingContext> for Mounted {
    const NAME: &str = "mount.mounted";
    const HELP: &str = "Mounts `device` on the directory `name`, and adds it to the fstab.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&[]);
    const REACT: Option<fn(Self, &Context<'_>) -> Result<Outcome>> = Some(Self::react);

    fn check(&self) -> Result<()> {
        ensure!(
            self.name.starts_with('/'),
            "the mount point {} is not an absolute path",
            self.name
        );
        self.device_patterns().map(drop)
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (host, name, persist) = (context.host, &self.name, self.persist != Some(false));
        let open_fstab = || Fstab::open_existing(host, self.config.as_deref());
        let previous = if persist { open_fstab()?.at(name).map(|it| it.options) } else { None };
        let unchanged = match self.mount {
            Some(false) => format!("{name} needs no change"),
            _ => "Target was already mounted".into(),
        };
        Steps::run(context, unchanged, &|steps| {
            if self.mount != Some(false) {
                self.ensure_mounted(host, previous.as_ref(), steps)?;
            } else if self.mkmnt && !self.has_mount_point() {
                steps.take(name, "created", &|| self.create_mount_point().map(|()| json!({})))?;
            }
            if !persist {
                return Ok(());
            }
            let mut fstab = open_fstab()?;
            let entry = Entry::new(&self.with(&self.opts), self.dump, self.pass_num);
            match fstab.set(&entry, &self.match_on.0, false) {
                Change::None => Ok(()),
                Change::Add => steps.persist(&fstab, name, "added", "new"),
                Change::Update => steps.persist(&fstab, name, "updated", "update"),
            }
        })
    }
}

impl Mounted {
    fn react(self, context: &Context<'_>) -> Result<Outcome> {
        Steps::run(context, format!("{} is not mounted", self.name), &|steps| {
            if ActiveMount::at(&self.name)?.is_none() {
                return Ok(());
            }
            steps.take(&self.name, "remounted", &|| {
                self.with(&self.remount_options()?).remount(context.host).map(|()| json!({}))
            })
        })
    }

    fn with<'a>(&'a self, options: &'a Options) -> Mount<'a> {
        let user = self.user.as_deref();
        Mount { point: &self.name, device: &self.device, fstype: &self.fstype, options, user }
    }

    fn has_mount_point(&self) -> bool {
        Path::new(&*self.name).exists()
    }

    fn create_mount_point(&self) -> Result<()> {
        mounts::create_mount_point(&self.name, self.user.as_deref())
    }

    fn device_patterns(&self) -> Result<Vec<Regex>> {
        self.device_name_regex
            .0
            .iter()
            .map(|pattern| Regex::new(&format!("^(?:{pattern})")))
            .collect()
    }

    /// `previous` has the options that the fstab had before this state.
    fn ensure_mounted(
        &self,
        host: &BlockingContext,
        previous: Option<&Options>,
        steps: &mut Steps,
    ) -> Result<()> {
        let Self { name, device, .. } = self;
        match ActiveMount::at(name)? {
            // systemd mounts the device when the directory is first used.
            Some(it)
                if it.fstype == "autofs" && self.opts.list().contains(&"x-systemd.automount") =>
            {
                return Ok(());
            }
            Some(active) if self.has_device(host, &active)? => {
                return self.update_options(host, &active, previous, steps);
            }
            Some(ActiveMount { device: other, .. }) => {
                steps.take(&format!("{other} on {name}"), "unmounted", &|| {
                    let exists =
                        !device::is_local(device) || !device::paths(host, device)?.is_empty();
                    ensure!(exists, "{device} does not exist, so {other} stays mounted on {name}");
                    mounts::unmount(host, name, self.user.as_deref(), false)?;
                    Ok(json!({"umount": format!("Forced unmount of {other}, to mount {device}")}))
                })?;
            }
            None => {}
        }
        steps.take(name, "mounted", &|| {
            if !self.has_mount_point() {
                ensure!(
                    self.mkmnt,
                    "the mount point {name} does not exist; set `mkmnt` to create it"
                );
                self.create_mount_point()?;
            }
            self.with(&self.opts).mount(host)?;
            // With `nofail`, mount succeeds even if the device is missing.
            let is_mounted = ActiveMount::at(name)?.is_some();
            ensure!(
                is_mounted || self.opts.list().contains(&"nofail"),
                "{name} is still not mounted"
            );
            Ok(if is_mounted { json!({"mount": true}) } else { Value::Null })
        })?;
        if !steps.is_test && ActiveMount::at(name)?.is_none() {
            steps.say(&format!("{name} is not mounted, which `nofail` allows"));
        }
        Ok(())
    }

    fn has_device(&self, host: &BlockingContext, active: &ActiveMount) -> Result<bool> {
        for pattern in self.device_patterns()? {
            if pattern.is_match(&active.device)? {
                return Ok(true);
            }
        }
        match self.opts.is_bind() {
            true => Ok(active.is_bound_to(&self.device)),
            false => active.is_of(host, &self.device, &self.fstype),
        }
    }

    fn remount_options(&self) -> Result<Options> {
        Ok(match self.opts.is_bind() && self.bind_mount_copy_active_opts != Some(false) {
            true => self.opts.with_restrictions_of(&ActiveMount::containing(&self.device)?),
            false => self.opts.clone(),
        })
    }

    fn update_options(
        &self,
        host: &BlockingContext,
        active: &ActiveMount,
        previous: Option<&Options>,
        steps: &mut Steps,
    ) -> Result<()> {
        let extra = [&self.extra_mount_invisible_options, &self.extra_mount_invisible_keys];
        let extra = extra.into_iter().chain(self.extra_mount_ignore_fs_keys.get(&*self.fstype));
        let unlisted = extra.flatten().map(String::as_str).chain(self.hidden_opts.list()).collect();
        let translations = &self.extra_mount_translate_options;
        let options = self.remount_options()?;
        let comparison = Comparison { active, unlisted, translations };
        let differences = comparison.differences(&options, previous);
        if differences.is_empty() {
            return Ok(());
        }
        let (name, user) = (&self.name, self.user.as_deref());
        let reason = format!("because options ({}) changed", differences.join(","));
        steps.take(name, &format!("remounted, {reason}"), &|| {
            // These cannot change their options while they are mounted.
            if ["nfs", "cvfs"].contains(&&*self.fstype) || self.fstype.starts_with("fuse") {
                let unmount = |lazy| mounts::unmount(host, name, user, lazy);
                unmount(false).or_else(|_| unmount(true))?;
                let mounted = self.with(&options).mount(host);
                mounted.map_err(|error| error.context(format!("{name} is now unmounted")))?;
                return Ok(json!({"umount": format!("Forced unmount and mount {reason}")}));
            }
            self.with(&options).remount(host)?;
            let is_same =
                ActiveMount::at(name)?.is_some_and(|now| now.options() == active.options());
            Ok(if is_same {
                Value::Null
            } else {
                json!({"umount": format!("Forced remount {reason}")})
            })
        })?;
        let Some(now) = ActiveMount::at(name)?.filter(|_| !steps.is_test) else { return Ok(()) };
        let missing = Comparison { active: &now, ..comparison }.differences(&options, None);
        if !missing.is_empty() {
            steps.outcome.warnings.push(format!(
                "The kernel does not list {} for {name}, even after a remount. Some options take \
                 effect only at the next mount. If they are defaults, add them to `hidden_opts`.",
                missing.join(",")
            ));
        }
        Ok(())
    }
}
