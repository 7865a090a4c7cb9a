//! Benchmarks calls to a tree's own Python.

use brine_harness::{Fleet, wait_until, write_tree};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{repeat, timed};
use crate::report::Target::AtMost;
use crate::report::{Baseline, MS, Report, SECONDS};
use crate::salt::Salt;

const TREE: [(&str, &str); 2] = [
    ("_modules/own.py", "import logging\n\ndef double(number):\n    return 2 * number\n"),
    (
        "calls.sls",
        "{% set doubled = [] %}
{% for n in range(1000) %}{% do doubled.append(salt['own.double'](n)) %}{% endfor %}
sum: {test.nop: [name: '{{ doubled | sum }}']}",
    ),
];

/// Runs a job on the minion `web`, and returns its result.
type Job<'a> = &'a dyn Fn(&[&str]) -> Value;

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    write_tree(&fleet.dir().join("states"), TREE);
    let roots = json!({"file_roots": {"base": [fleet.dir().join("states")]}});
    let master = fleet.master("m1", roots.clone());
    let mut minion = fleet.minion("web", &[&master], json!({}));
    let job: Job = &|call| master.job(&[&["-t", "120", "web"], call].concat())["web"].take();
    job(&["saltutil.sync_all"]);
    one_call(job);

    let [warm] = repeat(sizes.quick_runs, || one_call(job));
    let [template] = repeat(sizes.quick_runs, || many_calls(job));
    let [cold] = repeat(sizes.quick_runs, || {
        minion.restart();
        wait_until("the minion", || master.brine(&["web", "test.ping"]).code == 0);
        one_call(job)
    });
    let rows = [
        ("Call a custom function through a master", warm, 25.0),
        ("… when no Python is running yet", cold, 150.0),
        ("Render a template with 1,000 such calls, through a master", template, 300.0),
    ];
    for (what, seconds, target) in &rows {
        report.row(what, seconds, MS, AtMost(*target));
    }

    let Some(salt) = Salt::start(&fleet, roots, &["web"]) else { return };
    report.note("Salt's minion is itself Python, so it has one figure for both calls.".into());
    let job: Job = &|call| salt.job(&[&["-t", "120", "web"], call].concat())["web"].take();
    job(&["saltutil.sync_all"]);
    salt.processes().wait_until_idle();
    many_calls(job);
    let [call] = repeat(sizes.slow_runs, || one_call(job));
    let [template] = repeat(sizes.slow_runs, || many_calls(job));
    for ((what, brine, _), salt) in rows.iter().zip([&call, &call, &template]) {
        report.compare(Baseline::Salt, what, SECONDS, brine, salt);
    }
}

fn one_call(job: Job) -> [f64; 1] {
    let (seconds, doubled) = timed(|| job(&["own.double", "21"]));
    assert_eq!(doubled, 42);
    [seconds]
}

fn many_calls(job: Job) -> [f64; 1] {
    let (seconds, states) = timed(|| job(&["state.show_sls", "calls"]));
    assert_eq!(states["sum"]["test"][0]["name"], "999000");
    [seconds]
}
