//! Determines whether units start at boot, and what is needed to enable or disable them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::install::Install;
use super::unit_files::{self, PERSISTENT, RUNTIME};
use super::unit_name::UnitName;
use super::{FileState, Systemd, is_booted};
use crate::services::{Requirement, ServiceManager};

struct Unit {
    name: UnitName,
    state: FileState,
    install: Install,
    /// The symlinks through which other units start this one.
    links: Vec<PathBuf>,
    /// The unit is a SysV script, for which systemd knows only whether it is enabled.
    is_script: bool,
}

impl Systemd<'_> {
    pub(super) fn enable_requirement(&self, name: &UnitName) -> Result<Requirement> {
        let units = self.resolve_units(name)?;
        let count = if units[0].state.is_masked() { 1 } else { units.len() };
        let requirements = units[..count].iter().map(Unit::enable_requirement);
        // Like `systemctl enable`, ignore a masked `Also=` unit if there are others.
        let rank = |requirement: &Requirement| match requirement {
            Requirement::Change => 0,
            Requirement::Satisfied => 1,
            Requirement::Impossible(_) => 2,
            Requirement::OnDemand => 3,
        };
        Ok(requirements.min_by_key(rank).unwrap_or(Requirement::Satisfied))
    }

    pub(super) fn disable_requirement(&self, name: &UnitName) -> Result<Requirement> {
        let requirements =
            self.resolve_units(name)?.into_iter().map(|unit| unit.disable_requirement());
        let rank = |requirement: &Requirement| match requirement {
            Requirement::Impossible(_) => 0,
            Requirement::Change => 1,
            Requirement::Satisfied => 2,
            Requirement::OnDemand => 3,
        };
        Ok(requirements.min_by_key(rank).unwrap_or(Requirement::Satisfied))
    }

    pub(super) fn has_dangling_links(&self, name: &UnitName) -> Result<bool> {
        let unit = unit_files::resolve(name);
        Ok(self.file_state(&unit)? == FileState::NotFound
            && unit_files::dependency_links(&unit).iter().any(|link| unit_files::is_local(link)))
    }

    /// Like `systemctl disable`, but also covers `/run`, and keeps the symlinks that give units
    /// their names.
    pub(super) fn disable(&self, name: &UnitName) -> Result<()> {
        let (units, kept) = (self.resolve_units(name)?, naming_links()?);
        let result = units.iter().try_for_each(|unit| self.remove_links(unit));
        for (link, target) in kept.iter().filter(|(link, _)| !link.is_symlink()) {
            symlink(target, link).with_context(|| format!("cannot restore {}", link.display()))?;
        }
        result?;
        if is_booted() { self.reload_definitions() } else { Ok(()) }
    }

    fn remove_links(&self, unit: &Unit) -> Result<()> {
        if !unit.state.is_masked() && unit.state != FileState::NotFound {
            self.run("disable", &["--no-reload"], &unit.name)?;
            if self.file_state(&unit.name)? == FileState::EnabledRuntime {
                self.run("disable", &["--no-reload", "--runtime"], &unit.name)?;
            }
        }
        // `systemctl` leaves the symlinks of a masked or deleted unit, and those of a template's
        // instances in `/run`.
        for link in unit.links.iter().filter(|link| unit_files::is_local(link) && link.is_symlink())
        {
            fs::remove_file(link).with_context(|| format!("cannot remove {}", link.display()))?;
        }
        Ok(())
    }

    /// Resolves a name to its unit, followed by the `Also=` units if its `[Install]` has nothing
    /// else. Otherwise they are left out, so that a service and its socket can have opposite
    /// states.
    fn resolve_units(&self, name: &UnitName) -> Result<Vec<Unit>> {
        let (mut units, mut queue) = (Vec::<Unit>::new(), vec![name.clone()]);
        while let Some(name) = queue.pop().as_ref().map(unit_files::resolve) {
            if units.iter().any(|unit| unit.name == name) {
                continue;
            }
            let (state, install) = (self.file_state(&name)?, Install::read(&name)?);
            if state == FileState::NotFound && !units.is_empty() {
                continue;
            } else if !install.makes_links() {
                queue.extend(install.also.iter().cloned());
            }
            let is_script = matches!(state, FileState::Enabled | FileState::Disabled)
                && unit_files::definition(&name).is_none_or(|file| unit_files::is_generated(&file));
            let links = if is_script { Vec::new() } else { unit_files::dependency_links(&name) };
            units.push(Unit { name, state, install, links, is_script });
        }
        // A masked or invalid unit never starts, whatever the state of the others.
        if matches!(units[0].state, FileState::Masked | FileState::Bad(_)) {
            units.truncate(1);
        }
        Ok(units)
    }
}

impl Unit {
    fn enable_requirement(&self) -> Requirement {
        let Self { name, install, .. } = self;
        let has_persistent_link = self.links.iter().any(|link| !link.starts_with("/run"));
        let needs_instance = name.is_template()
            && install.default_instance.is_none()
            && !install.dependents.iter().all(UnitName::is_template);
        match &self.state {
            FileState::NotFound => Requirement::Impossible(format!("there is no unit {name}")),
            FileState::Bad(why) => Requirement::Impossible(why.clone()),
            FileState::Masked | FileState::MaskedRuntime => {
                Requirement::Impossible(format!("{name} is masked"))
            }
            FileState::Transient => {
                Requirement::Impossible(format!("{name} is transient, and is gone after a boot"))
            }
            FileState::Enabled if !needs_instance && self.is_missing_link() => Requirement::Change,
            // A link for `Alias=` alone also makes systemd call it enabled.
            FileState::Enabled if has_persistent_link || install.dependents.is_empty() => {
                Requirement::Satisfied
            }
            _ if self.is_script => Requirement::Change,
            FileState::Static | FileState::Generated => Requirement::OnDemand,
            _ if !install.makes_links() => Requirement::OnDemand,
            _ if needs_instance && has_persistent_link => Requirement::Satisfied,
            _ if needs_instance => Requirement::Impossible(format!(
                "{name} is a template without a DefaultInstance; name an instance, as in {}",
                name.with_instance("NAME")
            )),
            _ => Requirement::Change,
        }
    }

    /// Whether a symlink that `[Install]` requires is missing. Ignores names with specifiers that
    /// only systemd can expand, and aliases that another unit has.
    fn is_missing_link(&self) -> bool {
        let Install { link_directories, aliases, .. } = &self.install;
        let persistent = self.links.iter().filter(|link| !link.starts_with("/run"));
        let linked =
            Vec::from_iter(persistent.filter_map(|link| link.parent()?.file_name()?.to_str()));
        let is_free = |alias: &UnitName| {
            !alias.contains(['%', '@']) && unit_files::files(alias).next().is_none()
        };
        link_directories.iter().any(|it| !it.contains('%') && !linked.contains(&&**it))
            || aliases.iter().any(is_free)
    }

    fn disable_requirement(&self) -> Requirement {
        match (&self.state, self.links.iter().find(|link| !unit_files::is_local(link))) {
            (FileState::NotFound | FileState::Masked | FileState::Transient, _) => {
                Requirement::Satisfied
            }
            (FileState::Bad(why), _) => Requirement::Impossible(why.clone()),
            (_, Some(link)) => Requirement::Impossible(format!(
                "{} starts it, and belongs to a package or a generator; mask the unit instead",
                link.display()
            )),
            (FileState::Enabled | FileState::EnabledRuntime, _) => Requirement::Change,
            _ if !self.links.is_empty() => Requirement::Change,
            (FileState::Static | FileState::Generated, _) => Requirement::OnDemand,
            _ => Requirement::Satisfied,
        }
    }
}

/// Lists the symlinks to unit files outside the search path, and the aliases not made by `Alias=`,
/// with their targets. `systemctl disable` removes them, and `enable` does not restore them.
fn naming_links() -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut links = Vec::new();
    for link in [PERSISTENT, RUNTIME].into_iter().map(Path::new).flat_map(unit_files::entries) {
        let (Some(name), Some(target)) = (UnitName::of_file(&link), unit_files::link_target(&link))
        else {
            continue;
        };
        let unit = unit_files::resolve(&name);
        let aliases = Install::read(&unit)?.aliases;
        if (unit != name || !unit_files::is_in_search_path(&target))
            && !name.and_template().any(|name| aliases.contains(&name))
        {
            links.push((link.clone(), fs::read_link(link)?));
        }
    }
    Ok(links)
}
