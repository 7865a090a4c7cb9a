//! The functions that every minion has.

use crate::automation::{beacons, schedule};
use crate::exec::HostRegistry;
use crate::exec::registry::declared_functions;
use crate::jobs;

/// Returns the registry of a one-shot call. The daemon registers the functions of its jobs, beacons
/// and schedule again once those exist.
pub(crate) fn builtin_functions() -> HostRegistry {
    let registry = declared_functions();
    jobs::register_functions(&registry, None);
    beacons::register_functions(&registry, None);
    schedule::register_functions(&registry, None);
    registry
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use brine_runtime::function::MINION_MODULES;

    #[test]
    fn masters_know_the_modules_that_a_minion_has() {
        let names = super::builtin_functions().names();
        let modules = names.iter().filter_map(|name| name.split('.').next());
        assert_eq!(
            BTreeSet::from_iter(modules),
            BTreeSet::from_iter(MINION_MODULES.iter().copied())
        );
    }
}
