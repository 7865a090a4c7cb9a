//! Benchmarks `test.ping` on one minion, on many resources and on many minions.

use brine_harness::standard_resource::Ids;
use brine_harness::{Fleet, Master, Outcome};
use serde_json::json;

use crate::Sizes;
use crate::inventory::Inventory;
use crate::load::{Load, minion_id};
use crate::load_minion::Workload;
use crate::measure::{
    PeakSampler, assert_same, cpu_seconds, memory, repeat, run_with_peak_rss, timed,
};
use crate::report::Target::{AtMost, Unset};
use crate::report::{COUNT, KB, MIB, MS, Report, SECONDS, format_number, median};

const DRIVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/examples/driver.py");

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    one_minion(sizes, report);
    resources(sizes, report);
    through_driver(sizes, report);

    let [sign_on, retries, ping, cost, each] = repeat(sizes.slow_runs, || many_minions(sizes));
    let what = format!("{} new minions sign on at once", format_number(sizes.minions));
    report.row(&what, &sign_on, SECONDS, AtMost(15.0));
    report.row("… attempts that had to be repeated", &retries, COUNT, Unset);
    report.row("… `test.ping` on them all", &ping, SECONDS, AtMost(1.2));
    report.row("… the master's CPU time for that", &cost, SECONDS, Unset);
    report.row("… the master's heap for each", &each, KB, AtMost(30.0));
}

fn one_minion(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("web", &[&master], json!({}));
    let [seconds, _] = repeat(sizes.quick_runs, || ping(&master, "web", &["web".into()]));
    report.row("`test.ping` on one minion, whole command", &seconds, MS, AtMost(20.0));
}

fn resources(sizes: &Sizes, report: &mut Report) {
    let inventory = Inventory::write(sizes.large, Ids::Sequential);
    let run = inventory.register::<1>();
    let ([master], ids) = (&run.masters, ids(&inventory));
    let [seconds, client, minion, master] = repeat(sizes.slow_runs, || {
        let peaks = [run.minion.pid(), master.pid()].map(|pid| PeakSampler::watch(pid, "VmRSS"));
        let [seconds, client] = ping(master, "T@vm", &ids);
        let [minion, master] = peaks.map(PeakSampler::bytes);
        [seconds, client, minion, master]
    });
    let what = format!("`test.ping` on {} resources", format_number(sizes.large));
    report.row(&what, &seconds, SECONDS, AtMost(10.0));
    report.row("… the peak RSS of `brine`", &client, MIB, Unset);
    report.row("… of the minion", &minion, MIB, Unset);
    report.row("… of the master", &master, MIB, Unset);
}

fn through_driver(sizes: &Sizes, report: &mut Report) {
    let mut inventory = Inventory::write(sizes.with_driver, Ids::Sequential);
    inventory.source["driver"] = json!(["python3", DRIVER]);
    let (run, ids) = (inventory.register::<1>(), ids(&inventory));
    let [seconds, _] = repeat(sizes.slow_runs, || ping(&run.masters[0], "T@vm", &ids));
    let what =
        format!("`test.ping` on {} through the example driver", format_number(sizes.with_driver));
    report.row(&what, &seconds, SECONDS, AtMost(3.0));
}

fn many_minions(sizes: &Sizes) -> [f64; 5] {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut load = Load::prepare(&master, sizes.minions, Workload::NONE);
    let before = memory(&master, "RssAnon");
    let (sign_on, retries) = timed(|| load.sign_on());
    let ids = Vec::from_iter((0..sizes.minions).map(minion_id));
    let [pings, costs] = repeat(sizes.slow_runs, || {
        let before = cpu_seconds(&master);
        [ping(&master, "*", &ids)[0], cpu_seconds(&master) - before]
    });
    let each = (memory(&master, "RssAnon") - before) / f64::from(sizes.minions);
    [sign_on, retries.into(), median(&pings), median(&costs), each]
}

/// Runs `test.ping` and checks that exactly `ids` answer `True`. Returns the command's seconds and
/// peak RSS.
pub(crate) fn ping(master: &Master, target: &str, ids: &[String]) -> [f64; 2] {
    let mut command = master.command("brine");
    command.args(["-C", target, "test.ping", "--out=txt"]);
    let (seconds, (outcome, rss)) = timed(|| run_with_peak_rss(&mut command));
    check_pings(outcome, ids);
    [seconds, rss]
}

pub(crate) fn check_pings(Outcome { code, stdout, stderr }: Outcome, ids: &[String]) {
    let answered = stdout.lines().map(|line| line.strip_suffix(": True").unwrap_or(line));
    assert_same(&format!("test.ping ({stderr:.500})"), answered.collect(), ids);
    assert_eq!(code, 0, "{stderr:.500}");
}

fn ids(inventory: &Inventory) -> Vec<String> {
    inventory.resources().map(|resource| resource.id).collect()
}
