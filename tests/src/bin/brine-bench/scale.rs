//! Ten times the usual inventory, against the usual one.

use brine_tests::harness::wait_for;
use brine_tests::standard_resource::Ids;

use crate::Sizes;
use crate::inventory::Inventory;
use crate::measure::{repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{MIB, MS, Report, SECONDS, TIMES, figure, median};
use crate::targeting::Query;

/// Growth that is "about linear": ten times the time, and 30% for the noise of a machine.
const LINEAR: f64 = 13.0;

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let usual = Inventory::write(sizes.many, Ids::Sequential);
    let queries = Query::narrow(sizes.many, Ids::Sequential);
    let [usual_seconds, usual_queries @ ..] = repeat(sizes.slow_runs, || {
        let run = usual.register::<1>();
        let [id, prefix] = queries.each_ref().map(|one| median(&one.time(&run.masters[0], sizes)));
        [run.seconds, id, prefix]
    });
    let against = format!("… against {}", figure(sizes.many));

    let inventory = Inventory::write(sizes.most, Ids::Sequential);
    let mut run = inventory.register::<1>();
    report.row(&format!("Register {}", figure(sizes.most)), &[run.seconds], SECONDS, Unset);
    report.row(&against, &[run.seconds / median(&usual_seconds)], TIMES, AtMost(LINEAR));
    report.row("… the minion's peak RSS", &[run.minion_rss], MIB, AtMost(48.0));
    report.row("… the master's peak heap", &[run.master_heap], MIB, AtMost(512.0));

    let [master] = &mut run.masters;
    let queries = Query::narrow(sizes.most, Ids::Sequential);
    for (query, usual) in queries.iter().zip(usual_queries) {
        let seconds = query.time(master, sizes);
        report.row(&format!("Target {} among them", query.name), &seconds, MS, Unset);
        report.row(&against, &[median(&seconds) / median(&usual)], TIMES, AtMost(3.0));
    }

    // Without the minion, the answer can only come from the master's own disk.
    run.minion.kill();
    let [_, query] = &queries;
    let [seconds] = repeat(sizes.slow_runs, || {
        let (seconds, outcome) = timed(|| {
            master.restart();
            wait_for("an answer", || Some(query.ask(master)).filter(|outcome| outcome.code == 0))
        });
        query.check(outcome);
        [seconds]
    });
    inventory.check(master);
    report.row("From `kill -9` to the first right answer", &seconds, SECONDS, AtMost(2.0));
}
