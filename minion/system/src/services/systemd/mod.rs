//! The systemd service manager, using `systemctl`.

mod boot;
mod install;
mod unit_files;
mod unit_name;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brine_wire::value::{Map, Value};

use super::{Action, Activity, MaskScope, Requirement, Selection, ServiceManager, ServiceName};
use crate::Exec;
use crate::command::SystemCommand;
use unit_name::UnitName;

pub fn is_booted() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub(super) struct Systemd<'a>(pub(super) &'a dyn Exec);

/// A unit's properties, from `systemctl show`.
struct Properties(String);

impl Properties {
    fn get(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_default()
    }

    fn is_loaded(&self) -> bool {
        self.get("LoadState") != "not-found"
    }

    /// Whether systemd may need a reload for this unit. A generator's input, such as a SysV script,
    /// is outside the unit directories, so its changes cannot be seen there.
    fn may_be_stale(&self, unit: &UnitName) -> bool {
        let loaded = self.get("DropInPaths").split_whitespace().map(PathBuf::from);
        let mut files =
            loaded.chain(unit_files::definition(unit)).chain(unit_files::drop_ins(unit));
        self.get("NeedDaemonReload") == "yes"
            || !self.is_loaded()
            || files.any(|file| unit_files::leaves_search_path(&file))
            || unit_files::changed_since_load()
    }
}

/// The result of `systemctl is-enabled`.
#[derive(PartialEq)]
enum FileState {
    Enabled,
    /// Enabled until the next boot.
    EnabledRuntime,
    Disabled,
    Masked,
    MaskedRuntime,
    Static,
    Generated,
    Transient,
    /// `indirect`, `linked`, `linked-runtime` or `alias`. These do not show whether the unit starts
    /// at boot.
    Indeterminate,
    NotFound,
    /// systemd cannot use the file, for this reason.
    Bad(String),
}

impl FileState {
    fn is_masked(&self) -> bool {
        matches!(self, Self::Masked | Self::MaskedRuntime)
    }
}

fn systemctl(verb: &str) -> SystemCommand {
    SystemCommand::new("systemctl").args(["--no-ask-password", verb])
}

fn ensure_booted() -> Result<()> {
    ensure!(is_booted(), "systemd is installed, but this host was not booted with it");
    Ok(())
}

/// Whether the unit has a mask of its own, which `systemctl unmask` removes.
fn has_mask(name: &UnitName, scope: MaskScope) -> bool {
    let directory = match scope {
        MaskScope::Persistent => unit_files::PERSISTENT,
        MaskScope::Runtime => unit_files::RUNTIME,
    };
    unit_files::is_mask(&Path::new(directory).join(&**name))
}

fn scope_flags(scope: MaskScope) -> &'static [&'static str] {
    match scope {
        MaskScope::Persistent => &[],
        MaskScope::Runtime => &["--runtime"],
    }
}

/// Parses a property as Salt does: `{ a=1 ; b=2 }` is a map, and three of the dependencies are
/// lists.
fn property(name: &str, text: &str) -> Value {
    match text.strip_prefix("{ ").and_then(|rest| rest.strip_suffix(" }")) {
        Some(fields) => fields.split(" ; ").filter_map(|field| field.split_once('=')).collect(),
        None if ["Before", "After", "Wants"].contains(&name) => text.split_whitespace().collect(),
        None => text.into(),
    }
}

impl Systemd<'_> {
    /// The units in the table that `verb` prints, for the rows that are wanted.
    fn list(&self, verb: &str, is_wanted: impl Fn(&[&str]) -> bool) -> Result<Vec<String>> {
        let table = self.0.output(systemctl(verb).args(["--no-legend", "--plain", "--full"]))?;
        let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let units = rows.filter(|row| is_wanted(row)).filter_map(|row| row.first().copied());
        Ok(units.map(|unit| unit.strip_suffix(".service").unwrap_or(unit).into()).collect())
    }

    fn run(&self, verb: &str, flags: &[&str], name: &str) -> Result<String> {
        self.0.output(systemctl(verb).args(flags.iter().copied()).args(["--", name]))
    }

    fn show(&self, name: &UnitName) -> Result<Properties> {
        ensure_booted()?;
        ensure!(
            !name.is_template(),
            "{name} is a template; name an instance, as in {}",
            name.with_instance("NAME")
        );
        self.run("show", &["--property=LoadState,ActiveState,NeedDaemonReload,DropInPaths"], name)
            .map(Properties)
    }

    /// Works without a running systemd.
    fn file_state(&self, name: &UnitName) -> Result<FileState> {
        let output = self.0.run(systemctl("is-enabled").args(["--", name]))?;
        Ok(match output.stdout.lines().last().unwrap_or_default() {
            "enabled" => FileState::Enabled,
            "enabled-runtime" => FileState::EnabledRuntime,
            "disabled" => FileState::Disabled,
            "masked" => FileState::Masked,
            "masked-runtime" => FileState::MaskedRuntime,
            "static" => FileState::Static,
            "generated" => FileState::Generated,
            "transient" => FileState::Transient,
            "indirect" | "linked" | "linked-runtime" | "alias" => FileState::Indeterminate,
            "not-found" => FileState::NotFound,
            "" if unit_files::definition(name).is_none() => FileState::NotFound,
            other => FileState::Bad(format!("systemd cannot use {name}: {other}{}", output.stderr)),
        })
    }

    fn run_action(&self, action: Action, name: &ServiceName, flags: &[&str]) -> Result<()> {
        let name = UnitName::new(name);
        let unit = unit_files::resolve(&name);
        let verb = match action {
            Action::Start => "start",
            Action::Stop => "stop",
            Action::Restart => "restart",
            Action::Reload => "reload",
            Action::ForceReload => "reload-or-restart",
            Action::Enable => return self.run("enable", &[], &unit).map(drop),
            Action::Disable => return self.disable(&unit),
            Action::Mask(scope) => return self.run("mask", scope_flags(scope), &name).map(drop),
            Action::Unmask(scope) => {
                return self.run("unmask", scope_flags(scope), &unit).map(drop);
            }
        };
        if self.show(&name)?.may_be_stale(&unit) {
            self.reload_definitions()?;
        }
        self.run(verb, flags, &name).map(drop)
    }
}

impl ServiceManager for Systemd<'_> {
    fn is_offline(&self) -> bool {
        !is_booted()
    }

    fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for verb in ["list-unit-files", "list-units"].into_iter().take(1 + usize::from(is_booted()))
        {
            names.extend(self.list(verb, |_| true)?);
        }
        names.sort();
        names.dedup();
        Ok(names)
    }

    fn names_of(&self, selection: Selection) -> Result<Vec<String>> {
        let (verb, state) = match selection {
            Selection::Running => ensure_booted().map(|()| ("list-units", "running"))?,
            Selection::Enabled => ("list-unit-files", "enabled"),
            Selection::Disabled => ("list-unit-files", "disabled"),
            Selection::Static => ("list-unit-files", "static"),
        };
        // Without a match `list-unit-files --state` fails, so the rows are filtered here.
        let column = if verb == "list-units" { 3 } else { 1 };
        let mut names = self.list(verb, |row| row.get(column) == Some(&state))?;
        names.sort();
        Ok(names)
    }

    fn describe(&self, name: &ServiceName) -> Result<Map> {
        ensure_booted()?;
        let text = self.run("show", &[], &UnitName::new(name))?;
        let properties = text.lines().filter_map(|line| line.split_once('='));
        Ok(properties.map(|(name, value)| (name, property(name, value))).collect())
    }

    fn is_available(&self, name: &ServiceName) -> Result<bool> {
        let name = UnitName::new(name);
        Ok((is_booted() && !name.is_template() && self.show(&name)?.is_loaded())
            || self.file_state(&name)? != FileState::NotFound)
    }

    fn is_masked(&self, name: &ServiceName, scope: MaskScope) -> Result<bool> {
        let unit = unit_files::resolve(&UnitName::new(name));
        Ok(match (self.file_state(&unit)?, scope) {
            (FileState::Masked, MaskScope::Persistent)
            | (FileState::MaskedRuntime, MaskScope::Runtime) => true,
            // A persistent mask hides a runtime mask.
            (FileState::Masked, MaskScope::Runtime) => has_mask(&unit, scope),
            _ => false,
        })
    }

    fn unmask_requirement(&self, name: &ServiceName, scope: MaskScope) -> Result<Requirement> {
        let unit = unit_files::resolve(&UnitName::new(name));
        Ok(if has_mask(&unit, scope) {
            Requirement::Change
        } else if self.is_masked(name, scope)? {
            let mask = unit_files::files(&unit).next().unwrap_or_default();
            Requirement::Impossible(format!(
                "its mask is {}, which is a template's or a package's",
                mask.display()
            ))
        } else {
            Requirement::Satisfied
        })
    }

    fn activity(&self, name: &ServiceName) -> Result<Activity> {
        Ok(match self.show(&UnitName::new(name))?.get("ActiveState") {
            "active" | "reloading" | "refreshing" => Activity::Running,
            "inactive" | "failed" => Activity::Stopped,
            _ => Activity::Transitioning,
        })
    }

    fn boot_requirement(&self, name: &ServiceName, enable: bool) -> Result<Requirement> {
        let name = UnitName::new(name);
        if enable { self.enable_requirement(&name) } else { self.disable_requirement(&name) }
    }

    fn was_deleted_while_enabled(&self, name: &ServiceName) -> Result<bool> {
        self.has_dangling_links(&UnitName::new(name))
    }

    fn perform(&self, action: Action, name: &ServiceName) -> Result<()> {
        self.run_action(action, name, &[])
    }

    fn perform_no_block(&self, action: Action, name: &ServiceName) -> Result<()> {
        self.run_action(action, name, &["--no-block"])
    }

    fn reload_definitions(&self) -> Result<()> {
        ensure_booted()?;
        self.0.output(systemctl("daemon-reload")).map(drop)
    }
}
