//! Whether units start at boot, and what enabling or disabling them takes.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::install::Install;
use super::unit_files::{self, PERSISTENT, RUNTIME};
use super::unit_name::UnitName;
use super::{FileState, Systemd, is_booted};
use crate::system::services::{Need, Services};

struct Unit {
    name: UnitName,
    state: FileState,
    install: Install,
    /// Those by which other units start it.
    links: Vec<PathBuf>,
    /// It is a SysV script, of which systemd knows only whether it is enabled.
    is_script: bool,
}

impl Systemd<'_> {
    pub(super) fn need_to_enable(&self, name: &UnitName) -> Result<Need> {
        let units = self.units_behind(name)?;
        let count = if units[0].state.is_masked() { 1 } else { units.len() };
        let needs = units[..count].iter().map(Unit::need_to_enable);
        // As `systemctl enable` does, it passes over an `Also=` unit that is masked, if there are others.
        let rank = |need: &Need| match need {
            Need::Change => 0,
            Need::Nothing => 1,
            Need::Impossible(_) => 2,
            Need::OnDemand => 3,
        };
        Ok(needs.min_by_key(rank).unwrap_or(Need::Nothing))
    }

    pub(super) fn need_to_disable(&self, name: &UnitName) -> Result<Need> {
        let needs = self.units_behind(name)?.into_iter().map(|unit| unit.need_to_disable());
        let rank = |need: &Need| match need {
            Need::Impossible(_) => 0,
            Need::Change => 1,
            Need::Nothing => 2,
            Need::OnDemand => 3,
        };
        Ok(needs.min_by_key(rank).unwrap_or(Need::Nothing))
    }

    pub(super) fn has_dangling_links(&self, name: &UnitName) -> Result<bool> {
        let unit = unit_files::resolve(name);
        Ok(self.file_state(&unit)? == FileState::NotFound
            && unit_files::dependency_links(&unit).iter().any(|link| unit_files::is_local(link)))
    }

    /// Does what `systemctl disable` does, in `/run` too, and keeps the links that give units their names.
    pub(super) fn disable(&self, name: &UnitName) -> Result<()> {
        let (units, kept) = (self.units_behind(name)?, naming_links()?);
        let ended = units.iter().try_for_each(|unit| self.remove_links(unit));
        for (link, target) in kept.iter().filter(|(link, _)| !link.is_symlink()) {
            symlink(target, link).with_context(|| format!("cannot restore {}", link.display()))?;
        }
        ended?;
        if is_booted() { self.read_definitions() } else { Ok(()) }
    }

    fn remove_links(&self, unit: &Unit) -> Result<()> {
        if !unit.state.is_masked() && unit.state != FileState::NotFound {
            self.run("disable", &["--no-reload"], &unit.name)?;
            if self.file_state(&unit.name)? == FileState::EnabledRuntime {
                self.run("disable", &["--no-reload", "--runtime"], &unit.name)?;
            }
        }
        // `systemctl` leaves those of a masked or deleted unit, and those of a template's instances in `/run`.
        for link in unit.links.iter().filter(|link| unit_files::is_local(link) && link.is_symlink())
        {
            fs::remove_file(link).with_context(|| format!("cannot remove {}", link.display()))?;
        }
        Ok(())
    }

    /// The unit that a name stands for. If its `[Install]` has only `Also=`, those units follow.
    /// Otherwise they do not count, so that a service and its socket can have opposite states.
    fn units_behind(&self, name: &UnitName) -> Result<Vec<Unit>> {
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
        // Such a unit never starts, whatever the others do.
        if matches!(units[0].state, FileState::Masked | FileState::Bad(_)) {
            units.truncate(1);
        }
        Ok(units)
    }
}

impl Unit {
    fn need_to_enable(&self) -> Need {
        let Self { name, install, .. } = self;
        let has_lasting_link = self.links.iter().any(|link| !link.starts_with("/run"));
        let lacks_instance = name.is_template()
            && install.default_instance.is_none()
            && !install.dependents.iter().all(UnitName::is_template);
        match &self.state {
            FileState::NotFound => Need::Impossible(format!("there is no unit {name}")),
            FileState::Bad(why) => Need::Impossible(why.clone()),
            FileState::Masked | FileState::MaskedRuntime => {
                Need::Impossible(format!("{name} is masked"))
            }
            FileState::Transient => {
                Need::Impossible(format!("{name} is transient, and is gone after a boot"))
            }
            FileState::Enabled if !lacks_instance && self.lacks_a_link() => Need::Change,
            // A link for `Alias=` alone also makes systemd call it enabled.
            FileState::Enabled if has_lasting_link || install.dependents.is_empty() => {
                Need::Nothing
            }
            _ if self.is_script => Need::Change,
            FileState::Static | FileState::Generated => Need::OnDemand,
            _ if !install.makes_links() => Need::OnDemand,
            _ if lacks_instance && has_lasting_link => Need::Nothing,
            _ if lacks_instance => Need::Impossible(format!(
                "{name} is a template without a DefaultInstance; name an instance, as in {}",
                name.with_instance("NAME")
            )),
            _ => Need::Change,
        }
    }

    /// Whether `[Install]` asks for a link that is not there. A name with a specifier that only systemd
    /// can expand does not count, nor does an alias that another unit has.
    fn lacks_a_link(&self) -> bool {
        let Install { link_directories, aliases, .. } = &self.install;
        let lasting = self.links.iter().filter(|link| !link.starts_with("/run"));
        let linked =
            Vec::from_iter(lasting.filter_map(|link| link.parent()?.file_name()?.to_str()));
        let is_free = |alias: &UnitName| {
            !alias.contains(['%', '@']) && unit_files::files(alias).next().is_none()
        };
        link_directories.iter().any(|it| !it.contains('%') && !linked.contains(&&**it))
            || aliases.iter().any(is_free)
    }

    fn need_to_disable(&self) -> Need {
        match (&self.state, self.links.iter().find(|link| !unit_files::is_local(link))) {
            (FileState::NotFound | FileState::Masked | FileState::Transient, _) => Need::Nothing,
            (FileState::Bad(why), _) => Need::Impossible(why.clone()),
            (_, Some(link)) => Need::Impossible(format!(
                "{} starts it, and belongs to a package or a generator; mask the unit instead",
                link.display()
            )),
            (FileState::Enabled | FileState::EnabledRuntime, _) => Need::Change,
            _ if !self.links.is_empty() => Need::Change,
            (FileState::Static | FileState::Generated, _) => Need::OnDemand,
            _ => Need::Nothing,
        }
    }
}

/// The links to unit files outside the search path, and the aliases that no `Alias=` made, each with
/// its target. `systemctl disable` removes them, and `enable` does not bring them back.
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
