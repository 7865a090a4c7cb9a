//! The part of `state.check` that concerns Python.
//!
//! A check renders files that were meant for other hosts, and a custom function can do anything. So
//! the tree's Python runs only for the SLS files that a highstate in test mode would render too.

use std::collections::BTreeSet;
use std::mem::{replace, take};

use anyhow::Result;

use super::Checker;
use crate::compile::HighState;
use crate::loader::SlsLoader;
use crate::runtime::Origin;
use crate::top;

/// The directories of Python that Brine loads, on the minion or on the master.
const SUPPORTED: &[&str] =
    &["_beacons", "_grains", "_modules", "_pillar", "_runners", "_states", "_utils"];

/// The names of the environment's SLS files that are in this host's highstate, and the empty name
/// for the highstate as a whole.
pub(super) fn assigned(loader: &SlsLoader, environment: &str) -> BTreeSet<String> {
    let selected = top::select(loader).unwrap_or_default();
    let included = HighState::collect(loader, &selected).map(|high| high.files).unwrap_or_default();
    let selected = selected.into_iter().filter(|it| it.0 == environment).flat_map(|it| it.1);
    let included = included.into_iter().filter(|it| it.0 == environment).map(|it| it.1);
    selected.chain(included).chain([String::new()]).collect()
}

impl Checker<'_> {
    /// Runs the check of an SLS or of one of its templates, and records its error. If a result of
    /// Python was missing, errors and refused values may be due to that, and are only warnings.
    pub(super) fn with_python(
        &mut self,
        (sls, file): (&str, &str),
        check: &dyn Fn(&mut Self) -> Result<()>,
    ) {
        self.functions.allow_python(self.runs_python.as_ref().is_none_or(|it| it.contains(sls)));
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
        let doubtful =
            |what: String| format!("not fully checked, since Python was not run: {what}");
        for (what, places) in unsupported {
            let entry = match is_incomplete && what.starts_with("use of ") {
                true => self.findings.warnings.entry(doubtful(what)),
                false => self.findings.unsupported.entry(what),
            };
            entry.or_default().extend(places);
        }
        for error in unchecked {
            match is_incomplete {
                true => self.add_warning(doubtful(error), (file, 1)),
                false => _ = self.findings.unchecked.insert(error),
            }
        }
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
        for (file, error) in self.record_error(failures).unwrap_or_default() {
            let error = error.lines().next().unwrap_or_default();
            self.add_warning(format!("the module does not import: {error}"), (&file, 1));
        }
        Ok(())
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
