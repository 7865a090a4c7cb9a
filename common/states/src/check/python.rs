//! The part of `state.check` that concerns Python.

use std::mem::{replace, take};

use anyhow::Result;
use brine_runtime::locked::Locked;
use brine_wire::value::Map;

use super::Checker;
use crate::runtime::{ImportFailure, Origin};
use crate::verdict::MAY_BE_WITHHELD;

/// The directories of Python that Brine loads, on the minion or on the master.
const SUPPORTED: &[&str] =
    &["_beacons", "_grains", "_modules", "_pillar", "_runners", "_states", "_utils"];

impl Checker<'_> {
    /// Runs the check of an SLS or of one of its templates, and records its error. If something was
    /// withheld from Python, errors and refused values may be due to that, and say so.
    pub(super) fn run_check(&mut self, sls: &str, check: &dyn Fn(&mut Self) -> Result<()>) {
        let withheld = self.functions.withheld.python_calls();
        let earlier = (take(&mut self.findings.unsupported), take(&mut self.findings.unchecked));
        let outcome = check(self);
        self.record_error(outcome);
        let unsupported = replace(&mut self.findings.unsupported, earlier.0);
        let unchecked = replace(&mut self.findings.unchecked, earlier.1);

        if self.functions.withheld.python_calls() > withheld {
            self.incomplete.insert(sls.into());
        }
        let is_incomplete = self.incomplete.contains(sls);
        let doubt = if is_incomplete { MAY_BE_WITHHELD } else { "" };
        for (what, places) in unsupported {
            if is_incomplete && what.starts_with("use of ") {
                let placed = |(file, line)| format!("{doubt}{file}, line {line}: {what}");
                self.findings.unchecked.extend(places.into_iter().map(placed));
            } else {
                self.findings.unsupported.entry(what).or_default().extend(places);
            }
        }
        self.findings.unchecked.extend(unchecked.iter().map(|error| format!("{doubt}{error}")));
    }

    /// Reports the Python files that do not import, and those of kinds that only Salt loads.
    pub(super) fn check_python_files(&mut self) -> Result<()> {
        for file in self.renderer.tree().list()?.iter().filter(|it| it.as_str().ends_with(".py")) {
            let directory = file.dir().split('/').next().unwrap_or_default();
            if directory.starts_with('_') && !SUPPORTED.contains(&directory) {
                self.add_unsupported(format!("Python in {directory}"), (file.as_str(), 1));
            }
        }
        let failures = self.loader.runtime.import_failures();
        for failure in self.record_error(failures).unwrap_or_default() {
            let (file, error) = (&failure.file, failure.error.lines().next().unwrap_or_default());
            if self.is_used(&failure)? {
                self.findings.unchecked.insert(format!("{file} does not import: {error}"));
            } else {
                self.add_warning(format!("an unused module does not import: {error}"), (file, 1));
            }
        }
        Ok(())
    }

    /// Whether a template has called the module, or other Python or the pillar names it. The states
    /// and functions that SLS files name are reported as lacking.
    fn is_used(&self, ImportFailure { file, names, .. }: &ImportFailure) -> Result<bool> {
        let called = self.functions.withheld.names.locked().clone();
        let pillar = self.loader.runtime.pillar();
        let pillar: &Map = (*pillar).as_ref();
        let is_beacon = |name: &str| pillar["beacons"].get(name).is_some();
        let is_called = |name: &str| called.iter().any(|it| it.split('.').next() == Some(name));
        let is_named_in = |text: &str| {
            let is_quoted =
                |name| ["'", "\""].iter().any(|it| text.contains(&format!("{it}{name}.")));
            names.iter().any(is_quoted)
        };
        if names.iter().any(|name| is_called(name) || is_beacon(name))
            || ["schedule", "mine_functions"].iter().any(|it| is_named_in(&pillar[*it].to_string()))
        {
            return Ok(true);
        }
        let tree = self.renderer.tree();
        for other in tree.list()?.iter() {
            let path = other.as_str();
            if path.starts_with('_')
                && path.ends_with(".py")
                && path != file
                && tree.read(other)?.is_some_and(|it| is_named_in(&String::from_utf8_lossy(&it)))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reports a function if it runs through Salt's loader.
    pub(super) fn note_function(&mut self, name: &str, location: (&str, usize)) {
        if self.loader.runtime.function_origin(name) == Some(Origin::Salt) {
            self.add_salts(format!("function {name}"), location);
        }
    }

    pub(super) fn add_salts(&mut self, what: String, (file, line): (&str, usize)) {
        self.findings.salt_loader.entry(what).or_default().insert((file.into(), line));
    }
}
