//! The part of `state.check` that checks the mine, schedule and beacon entries, which can also come
//! from the pillar.

use brine_wire::value::{Map, json};

use super::loader::SlsLoader;
use crate::modules::{self, Return};
use crate::orders::{ConfigEntries, ConfigEntry};

/// Adds each entry that cannot run to the report's `lacking` map.
pub(super) fn add(loader: &SlsLoader, mut report: Return) -> Return {
    let (config, pillar) = (&loader.exec_ctx.call_ctx.config, loader.pillar());
    let errors = [
        modules::mine_errors(config, pillar),
        entry_errors(&config.schedule, pillar),
        entry_errors(&config.beacons, pillar),
    ];
    for (location, problem) in errors.into_iter().flatten() {
        report.value["lacking"][format!("use of {location}: {problem}").as_str()] =
            json!([location]);
        report.retcode = 1;
    }
    report
}

fn entry_errors<T: ConfigEntry>(
    configured: &ConfigEntries<T>,
    pillar: &Map,
) -> Vec<(String, String)> {
    let mut entries = configured.without_pillar();
    entries.update_from_pillar(Some(pillar[T::KEY].clone()));
    entries.errors().map(|(location, problem)| (location, problem.to_owned())).collect()
}
