//! Benchmarks how costs grow, from a tenth of the usual inventory size to ten times it.

use brine_harness::standard_resource::Ids;
use brine_harness::wait_for;

use crate::Sizes;
use crate::inventory::{Inventory, Registered};
use crate::measure::{repeat, timed};
use crate::report::Target::AtMost;
use crate::report::{MB, MIB, Report, SECONDS, TIMES, format_number, median};
use crate::targeting::Query;

/// The bound for roughly linear growth: ten times the time, plus 30% for noise.
const LINEAR: f64 = 13.0;

/// The samples at one size.
struct Costs {
    seconds: Vec<f64>,
    minion_rss: Vec<f64>,
    master_heap: Vec<f64>,
    disk: Vec<f64>,
    queries: Vec<(&'static str, Vec<f64>)>,
    recovery: Vec<f64>,
}

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let counts = sizes.scale_steps();
    let costs = counts.map(|count| Costs::of(&Inventory::write(count, Ids::Sequential), sizes));
    let costs = costs.each_ref();
    report.growth("Register", counts, SECONDS, costs.map(|it| &*it.seconds));
    report.growth("… the minion's peak RSS", counts, MIB, costs.map(|it| &*it.minion_rss));
    report.growth("… the master's peak heap", counts, MIB, costs.map(|it| &*it.master_heap));
    report.growth("… the master's disk", counts, MB, costs.map(|it| &*it.disk));
    let [_, usual, most] = costs;
    for (n, (name, _)) in most.queries.iter().enumerate() {
        report.growth(
            &format!("Target {name}"),
            counts,
            SECONDS,
            costs.map(|it| &*it.queries[n].1),
        );
    }

    let what =
        format!("Register {}, against {}", format_number(sizes.huge), format_number(sizes.large));
    report.row(&what, &[median(&most.seconds) / median(&usual.seconds)], TIMES, AtMost(LINEAR));
    for ((name, most), (_, usual)) in most.queries.iter().zip(&usual.queries).take(2) {
        let growth = median(most) / median(usual);
        report.row(&format!("… target {name}"), &[growth], TIMES, AtMost(3.0));
    }
    let what = format!("The minion's peak RSS with {}", format_number(sizes.huge));
    report.row(&what, &most.minion_rss, MIB, AtMost(48.0));
    report.row("… the master's peak heap", &most.master_heap, MIB, AtMost(512.0));
    report.row("… from `kill -9` to the first right answer", &most.recovery, SECONDS, AtMost(2.0));
}

impl Costs {
    fn of(inventory: &Inventory, sizes: &Sizes) -> Self {
        let mut last = None;
        let [seconds, minion_rss, master_heap, disk] = repeat(sizes.slow_runs, || {
            last = None;
            let run = last.insert(inventory.register::<1>());
            [run.seconds, run.minion_rss, run.master_heap, run.disk()]
        });
        let mut run = last.expect("there is a run");
        let time = |query: Query| (query.name, query.time(&run.masters[0], sizes));
        let queries = Query::all(inventory.count, inventory.ids).map(time).collect();
        let is_largest = inventory.count == sizes.huge;
        let recovery = if is_largest { recover(&mut run, inventory, sizes) } else { Vec::new() };
        Self { seconds, minion_rss, master_heap, disk, queries, recovery }
    }
}

fn recover(run: &mut Registered<1>, inventory: &Inventory, sizes: &Sizes) -> Vec<f64> {
    // Without the minion, the answer can only come from the master's own disk.
    run.minion.kill();
    let ([master], [_, query]) = (&mut run.masters, Query::narrow(inventory.count, inventory.ids));
    let [seconds] = repeat(sizes.slow_runs, || {
        let (seconds, outcome) = timed(|| {
            master.restart();
            wait_for("an answer", || Some(query.run(master)).filter(|outcome| outcome.code == 0))
        });
        query.check(outcome);
        [seconds]
    });
    inventory.check(master);
    seconds
}
