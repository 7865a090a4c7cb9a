//! The functions that every minion has.

use crate::automation::{beacons, schedule};
use crate::exec::HostRegistry;
use crate::exec::registry::declared_functions;
use crate::jobs;
use crate::modules::{portable, sync};

/// Returns the registry of a one-shot call. The daemon registers the functions of its jobs, beacons
/// and schedule again once those exist.
pub(crate) fn builtin_functions() -> HostRegistry {
    let registry = declared_functions();
    portable::register_functions(&registry);
    sync::register_functions(&registry);
    jobs::register_functions(&registry, None);
    beacons::register_functions(&registry, None);
    schedule::register_functions(&registry, None);
    registry
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::{env, fs};

    /// The master compiles in this list. The test has `reference` in its name so that the command
    /// that regenerates the reference pages regenerates the list too.
    #[test]
    fn the_masters_list_of_modules_is_generated_with_the_reference() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../master/src/jobs/minion_modules.txt");
        let names = super::builtin_functions().names();
        let modules = BTreeSet::from_iter(names.iter().filter_map(|name| name.split('.').next()));
        let text = String::from_iter(modules.iter().map(|module| format!("{module}\n")));
        // Writing the same text again would make Cargo rebuild the master.
        if fs::read_to_string(file).unwrap() != text {
            assert!(
                env::var_os("BRINE_REWRITE").is_some(),
                "{file} is out of date; run: BRINE_REWRITE=1 tests/run reference"
            );
            fs::write(file, text).unwrap();
        }
    }
}
