//! What `state.disable` has turned off: the highstate, SLS names, and globs of state functions.

use brine_runtime::python;
use brine_wire::value::Map;

/// The grain that lists them.
pub const DISABLED_GRAIN: &str = "state_runs_disabled";

pub(crate) struct Disabled(pub(crate) Vec<String>);

impl Disabled {
    pub(crate) fn read(grains: &Map) -> Self {
        Self(grains[DISABLED_GRAIN].as_array().into_iter().flatten().map(python::text).collect())
    }

    pub(crate) fn has_highstate(&self) -> bool {
        self.0.iter().any(|entry| entry == "highstate")
    }

    /// An error message for each of these SLS names that is disabled. `a.*` covers the names below
    /// `a`.
    pub(crate) fn sls_errors(&self, names: &[String]) -> Vec<String> {
        let error = |name: &String| {
            let entry = self.0.iter().find(|entry| match entry.strip_suffix('*') {
                Some(parent) if parent.ends_with('.') => name.starts_with(parent),
                _ => *entry == name,
            })?;
            Some(format!("the SLS `{name}` is disabled; to allow it, run state.enable {entry}"))
        };
        names.iter().filter_map(error).collect()
    }
}
