//! The part of `state.check` that concerns the functions which the minion runs by itself: those of the
//! mine, the schedule and the beacons. The pillar can define each.

use brine_wire::value::{Map, json};

use super::library::Library;
use crate::functions::{self, Return};
use crate::orders::{Order, Orders};

/// Lists each entry that cannot run as lacking.
pub(super) fn add(library: &Library, mut report: Return) -> Return {
    let (config, pillar) = (&library.work.host.config, library.pillar());
    let faults = [
        functions::mine_faults(config, pillar),
        faults(&config.schedule, pillar),
        faults(&config.beacons, pillar),
    ];
    for (place, problem) in faults.into_iter().flatten() {
        report.value["lacking"][format!("use of {place}: {problem}").as_str()] = json!([place]);
        report.retcode = 1;
    }
    report
}

fn faults<T: Order>(configured: &Orders<T>, pillar: &Map) -> Vec<(String, String)> {
    let mut orders = configured.afresh();
    orders.follow(Some(pillar[T::KEY].clone()));
    orders.faults().map(|(place, problem)| (place, problem.to_owned())).collect()
}
