//! Benchmarks forming a cluster, adding a member, and sharding an inventory over a ring.

use brine_harness::standard_resource::Ids;
use brine_harness::{Fleet, Master, wait_for};
use serde_json::{Value, json};

use crate::Sizes;
use crate::inventory::{Inventory, watch_registrations};
use crate::measure::{PeakSampler, files, repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{MB, MIB, MS, PERCENT, Report, SECONDS, format_number};
use crate::targeting::Query;

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let [forming] = repeat(sizes.slow_runs, form);
    report.row("Three masters start and form a cluster", &forming, SECONDS, AtMost(3.0));

    let many = Inventory::write(sizes.large, Ids::Sequential);
    let [seconds, heap] = repeat(sizes.slow_runs, || catch_up(&many));
    let what = format!("A fourth is added, and catches up on {}", format_number(sizes.large));
    report.row(&what, &seconds, SECONDS, AtMost(8.0));
    report.row("… its peak heap", &heap, MIB, AtMost(256.0));

    ring(&many, sizes, report);
}

pub(crate) fn form() -> [f64; 1] {
    let fleet = Fleet::new();
    [timed(|| fleet.cluster::<3>(json!({}))).0]
}

/// Times `cluster.add`, which returns once the new member has all the data and is a voter.
fn catch_up(inventory: &Inventory) -> [f64; 2] {
    let run = inventory.register::<3>();
    let [first, ..] = &run.masters;
    let pool = run.fleet.free_address();
    let mut settings = json!({"cluster_pool_port": pool.port()});
    for shared in ["cluster_id", "cluster_secret", "cluster_peers"] {
        settings[shared] = first.setting(shared).clone();
    }
    let new_member = run.fleet.master("m4", settings);
    let heap = PeakSampler::watch(new_member.pid(), "RssAnon");
    let (seconds, _) = timed(|| first.answer(&["cluster.add", &pool.to_string()]));
    inventory.check(&new_member);
    [seconds, heap.bytes()]
}

fn ring(inventory: &Inventory, sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let masters = fleet.cluster::<5>(json!({"cluster_cache_routing": {"resource_grains": "ring"}}));
    let mut minion = fleet.prepare_minion("edge", &[&masters[0]], inventory.settings());
    let subscribers = masters.each_ref().map(watch_registrations);
    let (seconds, ()) = timed(|| {
        minion.spawn();
        subscribers.iter().for_each(|it| assert_eq!(it.next_event()["count"], inventory.count));
    });
    let what =
        format!("Five masters, `ring`, two replicas: register {}", format_number(inventory.count));
    report.row(&what, &[seconds], SECONDS, Unset);

    let held = wait_for("the ring to settle", || settled(&masters));
    assert_eq!(held.iter().sum::<f64>(), 2.0 * f64::from(inventory.count));
    masters.iter().for_each(|master| inventory.check(master));
    let shares = Vec::from_iter(held.iter().map(|held| held / f64::from(inventory.count)));
    report.row("… the share that each holds", &shares, PERCENT, Unset);
    report.row(
        "… the largest share",
        &[shares.iter().copied().fold(0.0, f64::max)],
        PERCENT,
        AtMost(50.0),
    );
    report.row("… each one's inventory and index", &usage(&masters, &shares), MB, Unset);

    for query in Query::all(inventory.count, inventory.ids) {
        let what = format!("… {} ({})", query.name, format_number(query.expected.len() as f64));
        let is_narrow = query.expected.len() * 100 < inventory.count as usize;
        let target = if is_narrow { AtMost(30.0) } else { Unset };
        report.row(&what, &query.time(&masters[4], sizes), MS, target);
    }
}

/// Each master's resource count, or `None` while any is missing a chunk or has one to hand over.
fn settled(masters: &[Master]) -> Option<Vec<f64>> {
    let held = masters.iter().map(|master| {
        let bank: Value = master.answer(&["cluster.status"])["banks"]["resource_grains"].take();
        bank["digest"].as_str().and(bank["rows"].as_f64())
    });
    held.collect()
}

/// Each master's disk usage. Waits for the first master, which received the registration, to delete
/// the chunks it handed over and merge its index.
fn usage(masters: &[Master], shares: &[f64]) -> Vec<f64> {
    let measure = |master: &Master| {
        let dirs = ["chunks", "index"].map(|name| master.data_dir().join("registry").join(name));
        dirs.iter().flat_map(|dir| files(dir)).map(|(_, bytes)| bytes as f64).sum()
    };
    wait_for("the first master to reclaim its disk", || {
        let usage: Vec<f64> = masters.iter().map(measure).collect();
        let whole = usage[1..].iter().sum::<f64>() / shares[1..].iter().sum::<f64>();
        // A segment is merged only once half of it is dead.
        (usage[0] <= whole * (2.0 * shares[0]).max(0.1)).then_some(usage)
    })
}
