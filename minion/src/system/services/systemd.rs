//! Services under systemd, through `systemctl`.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::{Action, Activity, Boot, ServiceName, Services};
use crate::functions::{Tool, Work};

const LOCAL_UNITS: &str = "/etc/systemd/system";

pub(in crate::system) fn is_booted() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub(super) struct Systemd<'a>(pub(super) &'a Work);

/// What the running systemd knows of a unit.
struct Properties(String);

impl Properties {
    fn get(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_default()
    }

    fn is_loaded(&self) -> bool {
        self.get("LoadState") != "not-found"
    }

    fn has_local_file(&self) -> bool {
        Path::new(LOCAL_UNITS).join(self.get("Id")).exists()
    }

    /// `NeedDaemonReload` misses a folder of drop-ins that is new.
    fn is_stale(&self) -> bool {
        let folder = fs::read_dir(format!("{LOCAL_UNITS}/{}.d", self.get("Id")));
        let mut drop_ins = folder.into_iter().flatten().flatten().map(|entry| entry.path());
        let is_known = |path: &Path| self.get("DropInPaths").contains(&*path.to_string_lossy());
        self.get("NeedDaemonReload") == "yes"
            || (!self.is_loaded() && self.has_local_file())
            || drop_ins.any(|path| path.extension() == Some("conf".as_ref()) && !is_known(&path))
    }
}

fn systemctl(verb: &str) -> Tool {
    Tool::new("systemctl").args(["--no-ask-password", verb])
}

fn ensure_booted() -> Result<()> {
    ensure!(is_booted(), "systemd is installed, but this host was not booted with it");
    Ok(())
}

impl Systemd<'_> {
    fn show(&self, name: &str) -> Result<Properties> {
        ensure_booted()?;
        let wanted = "--property=Id,LoadState,ActiveState,NeedDaemonReload,DropInPaths";
        self.0.output(systemctl("show").args([wanted, "--", name])).map(Properties)
    }

    /// Empty if there is no such unit file. It needs no running systemd.
    fn file_state(&self, name: &str) -> Result<String> {
        let said = self.0.run(systemctl("is-enabled").args(["--", name]))?.stdout;
        Ok(said.lines().last().filter(|state| *state != "not-found").unwrap_or_default().into())
    }

    fn order(&self, action: Action, name: &str, flags: &[&str]) -> Result<()> {
        let (verb, needs_boot) = match action {
            Action::Start => ("start", true),
            Action::Stop => ("stop", true),
            Action::Restart => ("restart", true),
            Action::Reload => ("reload", true),
            Action::ForceReload => ("reload-or-restart", true),
            Action::Enable => ("enable", false),
            Action::Disable => ("disable", false),
            Action::Mask => ("mask", false),
            Action::Unmask => ("unmask", false),
        };
        let mut name = name.to_owned();
        if needs_boot || is_booted() {
            let unit = self.show(&name)?;
            if unit.is_stale() {
                self.read_definitions()?;
            }
            // An alias cannot be enabled.
            if action == Action::Enable {
                name = unit.get("Id").into();
            }
        }
        self.0.output(systemctl(verb).args(flags.iter().copied()).arg("--").arg(name)).map(drop)
    }
}

impl Services for Systemd<'_> {
    fn is_offline(&self) -> bool {
        !is_booted()
    }

    fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for verb in ["list-unit-files", "list-units"].into_iter().take(1 + usize::from(is_booted()))
        {
            let table =
                self.0.output(systemctl(verb).args(["--no-legend", "--plain", "--full"]))?;
            let units = table.lines().filter_map(|line| line.split_whitespace().next());
            names.extend(units.map(|unit| unit.strip_suffix(".service").unwrap_or(unit).into()));
        }
        names.sort();
        names.dedup();
        Ok(names)
    }

    fn is_available(&self, name: &ServiceName) -> Result<bool> {
        Ok((is_booted() && self.show(name)?.is_loaded()) || !self.file_state(name)?.is_empty())
    }

    fn is_masked(&self, name: &ServiceName) -> Result<bool> {
        Ok(self.file_state(name)? == "masked")
    }

    fn activity(&self, name: &ServiceName) -> Result<Activity> {
        Ok(match self.show(name)?.get("ActiveState") {
            "active" | "reloading" | "refreshing" => Activity::Running,
            "inactive" | "failed" => Activity::Stopped,
            _ => Activity::Between,
        })
    }

    fn boot(&self, name: &ServiceName) -> Result<Boot> {
        let mut state = self.file_state(name)?;
        if state == "alias" && is_booted() {
            state = self.file_state(self.show(name)?.get("Id"))?;
        }
        Ok(match state.as_str() {
            "enabled" | "enabled-runtime" | "alias" => Boot::Enabled,
            "static" | "indirect" | "generated" | "transient" => Boot::Fixed,
            _ => Boot::Disabled,
        })
    }

    fn act(&self, action: Action, name: &ServiceName) -> Result<()> {
        self.order(action, name, &[])
    }

    fn begin(&self, action: Action, name: &ServiceName) -> Result<()> {
        self.order(action, name, &["--no-block"])
    }

    fn read_definitions(&self) -> Result<()> {
        ensure_booted()?;
        self.0.output(systemctl("daemon-reload")).map(drop)
    }
}
