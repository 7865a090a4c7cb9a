//! The settings of a type's driver.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use brine_runtime::config::OneOrMany;
use brine_wire::minion::resource_states::StateCall;
use serde::Deserialize;

/// The program that runs functions on a type's resources.
#[derive(Debug, Clone)]
pub(crate) struct DriverSettings {
    pub(crate) program: String,
    pub(crate) arguments: Vec<String>,
    /// The working directory.
    pub(crate) dir: PathBuf,
    /// Every function that the driver supports, if the operator has listed them.
    pub(crate) functions: Option<Vec<String>>,
    /// The states that the driver implements, by name.
    pub(crate) states: Option<BTreeMap<String, DriverState>>,
    /// How long the oldest unanswered request may wait, counted from when it became the oldest.
    pub(crate) timeout: Duration,
    /// The maximum number of requests in flight.
    pub(crate) concurrency: NonZeroU16,
}

/// One entry of `driver_states`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DriverState {
    /// The pillar keys that its requests contain.
    pub(crate) pillar: OneOrMany<String>,
    /// Whether it reacts to `watch` and `listen`.
    pub(crate) watch: bool,
}

impl DriverSettings {
    /// Whether the minion runs `state.*` for the type. It does not if the driver declares no states
    /// and may implement such a function itself.
    pub(crate) fn has_states(&self) -> bool {
        let is_state_call = |name: &String| StateCall::is_name(name);
        self.states.is_some()
            || self.functions.as_ref().is_some_and(|names| !names.iter().any(is_state_call))
    }
}
