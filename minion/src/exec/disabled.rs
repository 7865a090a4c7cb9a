//! The modules that `disable_modules` turns off.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_runtime::config::{OneOrMany, Settings};

use super::{HostRegistry, HostStates};

brine_runtime::settings! {
    struct DisableSettings {
        /// The execution modules to turn off, together with the states of the same name.
        disable_modules: OneOrMany<String> = OneOrMany::default(),
    }
}

const DISABLED: &str = "Its module is in the minion's disable_modules.";

/// Salt's setting takes the names of source files. These differ from their module's name.
const FILE_NAMES: &[(&str, &str)] = &[
    ("cmdmod", "cmd"),
    ("deb_apache", "apache"),
    ("debconfmod", "debconf"),
    ("groupadd", "group"),
    ("ini_manage", "ini"),
    ("linux_shadow", "shadow"),
    ("linux_sysctl", "sysctl"),
    ("localemod", "locale"),
    ("logmod", "log"),
    ("mod_random", "random"),
    ("sysmod", "sys"),
    ("systemd_service", "service"),
    ("useradd", "user"),
    ("virtualenv_mod", "virtualenv"),
];

/// The files that provide `pkg`, each on a host that has one of these programs.
const PACKAGE_FILE_NAMES: &[(&str, &[&str])] = &[
    ("aptpkg", &["/usr/bin/apt-get"]),
    ("yumpkg", &["/usr/bin/dnf", "/usr/bin/yum"]),
    ("zypperpkg", &["/usr/bin/zypper"]),
];

pub(crate) struct DisabledModules(Vec<String>);

impl DisabledModules {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let OneOrMany(mut names) = settings.section::<DisableSettings>()?.disable_modules;
        if let Some(name) = names.iter().find(|name| name.contains(['.', ',', ' ', '*'])) {
            let why =
                format!("`{name}` is not the name of one module; write a list such as [cmd, git]");
            return Err(settings.invalid("disable_modules", why));
        }
        for name in &mut names {
            let provides_pkg = |(file, programs): &(&str, &[&str])| {
                file == name && programs.iter().any(|program| Path::new(program).exists())
            };
            if PACKAGE_FILE_NAMES.iter().any(provides_pkg) {
                *name = "pkg".into();
            } else if let Some((_, module)) = FILE_NAMES.iter().find(|(file, _)| file == name) {
                *name = (*module).into();
            }
        }
        Ok(Self(names))
    }

    /// Removes the modules' functions, and their states, which would otherwise do the same work.
    pub(crate) fn remove_from(&self, functions: &HostRegistry, states: &HostStates) {
        if self.0.is_empty() {
            return;
        }
        functions.retain(&|name| !self.contains(module_of(name)));
        states.retain(&|name| self.check_state(name).is_ok());
    }

    pub(crate) fn check_state(&self, state: &str) -> Result<()> {
        let is_enabled = match module_of(state) {
            // These states change nothing, and do not use the module.
            "test" => true,
            "pkgrepo" => !self.contains("pkg"),
            module => !self.contains(module),
        };
        ensure!(is_enabled, "'{state}' is not available. {DISABLED}");
        Ok(())
    }

    pub(crate) fn check(&self, function: &str) -> Result<()> {
        ensure!(!self.contains(module_of(function)), "'{function}' is not available. {DISABLED}");
        Ok(())
    }

    fn contains(&self, module: &str) -> bool {
        self.0.iter().any(|name| name == module)
    }
}

fn module_of(function: &str) -> &str {
    function.split_once('.').map_or(function, |(module, _)| module)
}
