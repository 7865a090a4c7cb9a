//! The environment variables that commands inherit. Changes are kept here and applied to each
//! child, because changing the environment of a process that has threads is unsafe.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use brine_runtime::locked::Locked;
use brine_runtime::process::{is_program, which};

/// New values by name. `None` removes the variable.
type Changes = BTreeMap<String, Option<String>>;

/// The changes that apply to every call in this process.
static PROCESS_CHANGES: Mutex<Changes> = Mutex::new(Changes::new());

/// The environment of one call. Clones share its changes.
#[derive(Clone, Default)]
pub struct Environment(Arc<Mutex<Changes>>);

impl Environment {
    /// Checks that a child could be given this variable. The error omits the value, which may be a
    /// secret.
    pub fn check(name: &str, value: Option<&str>) -> Result<()> {
        ensure!(
            !name.is_empty() && !name.contains(['=', '\0']),
            "{name:?} cannot be the name of a variable"
        );
        ensure!(value.is_none_or(|it| !it.contains('\0')), "the value of {name} has a NUL byte");
        Ok(())
    }

    /// Sets or removes a variable that has passed [`check`](Self::check). With `for_process`, the
    /// change also applies to other calls.
    pub fn set(&self, name: &str, value: Option<String>, for_process: bool) {
        if for_process {
            PROCESS_CHANGES.locked().insert(name.into(), value.clone());
        }
        self.0.locked().insert(name.into(), value);
    }

    pub fn get(&self, name: &str) -> Option<OsString> {
        match self.changes().remove(name) {
            Some(changed) => changed.map(OsString::from),
            None => env::var_os(name),
        }
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let own = env::vars_os().map(|(name, value)| (text(name), Some(text(value))));
        let mut all = Changes::from_iter(own);
        all.extend(self.changes());
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// Searches a changed `PATH`, and then the directories that the process would search.
    pub fn which(&self, program: &Path) -> Option<PathBuf> {
        let changed = self.changes().remove("PATH").flatten().unwrap_or_default();
        let directories = env::split_paths(&changed).filter(|directory| directory.is_absolute());
        let mut paths = directories.map(|directory| directory.join(program));
        paths.find(|path| is_program(path)).or_else(|| which(program))
    }

    pub(super) fn apply(&self, command: &mut Command) {
        for (name, value) in self.changes() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }

    /// The variables that differ from the process's. `None` removes one.
    pub fn changes(&self) -> BTreeMap<String, Option<String>> {
        let mut all = PROCESS_CHANGES.locked().clone();
        all.extend(self.0.locked().clone());
        all
    }
}
