//! Benchmarks inventory registration and the memory of idle daemons.

use brine_harness::standard_resource::Ids;
use brine_harness::{Fleet, Relay};
use serde_json::json;

use crate::Sizes;
use crate::inventory::{Inventory, watch_registrations};
use crate::measure::{memory, repeat};
use crate::report::Target::{AtMost, Unset};
use crate::report::{MB, MIB, PERCENT, Report, SECONDS, format_number};

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let few = Inventory::write(sizes.small, Ids::Sequential);
    let [seconds] = repeat(sizes.quick_runs, || [few.register::<1>().seconds]);
    let what = format!("Register {}, from the minion's start", format_number(sizes.small));
    report.row(&what, &seconds, SECONDS, AtMost(0.3));

    let many = Inventory::write(sizes.large, Ids::Sequential);
    let [seconds, rss, heap, disk] = repeat(sizes.slow_runs, || {
        let run = many.register::<1>();
        [run.seconds, run.minion_rss, run.master_heap, run.disk()]
    });
    report.row(&format!("Register {}", format_number(sizes.large)), &seconds, SECONDS, AtMost(5.0));
    report.row("… the minion's peak RSS", &rss, MIB, AtMost(48.0));
    report.row("… the master's peak heap", &heap, MIB, AtMost(256.0));
    report.row("… the master's disk", &disk, MB, Unset);

    let [seconds] = repeat(sizes.slow_runs, || [many.register::<3>().seconds]);
    report.row("… until all of 3 masters have them", &seconds, SECONDS, AtMost(12.0));

    let (first, again) = traffic(&many);
    report.row("… bytes on the wire", &[first], MB, Unset);
    report.row("… the same again, as a share of those", &[again / first], PERCENT, AtMost(1.0));

    let [master, minion, heap] = repeat(sizes.slow_runs, idle_memory);
    report.row("An idle master's RSS", &master, MIB, AtMost(24.0));
    report.row("An idle minion's RSS", &minion, MIB, AtMost(12.0));
    report.row("… its heap alone", &heap, MIB, Unset);
}

/// Returns the bytes sent in both directions by the first registration, and by a refresh with no
/// changes.
pub(crate) fn traffic(inventory: &Inventory) -> (f64, f64) {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let relay = Relay::new(fleet.free_address(), master.address());
    let bytes = || (relay.bytes_up() + relay.bytes_down()) as f64;
    let mut minion = fleet.prepare_minion("edge", &[], inventory.settings());
    minion.configure(json!({"master": relay.address()}));
    minion.spawn();
    watch_registrations(&master).next_event();
    let first = bytes();
    master.answer(&["resource.refresh", "minion=edge"]);
    inventory.check(&master);
    (first, bytes() - first)
}

/// The master's RSS, the minion's RSS and the minion's heap.
pub(crate) fn idle_memory() -> [f64; 3] {
    let fleet = Fleet::new();
    let master = fleet.master("alone", json!({}));
    let minion = fleet.minion("web", &[&master], json!({}));
    assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));
    [memory(&master, "VmRSS"), memory(&minion, "VmRSS"), memory(&minion, "RssAnon")]
}
