//! Benchmarks event latency and throughput.

use std::collections::HashMap;
use std::process::Stdio;

use brine_harness::{Fleet, Master, Minion};
use serde_json::json;

use crate::Sizes;
use crate::load::Load;
use crate::load_minion::{EVENT_TAG, Workload};
use crate::measure::{LineReader, Subscriber, cpu_seconds, repeat, timed};
use crate::report::Target::{AtLeast, AtMost, Unset};
use crate::report::{MICROS, MS, PER_SECOND, Report, format_number};

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let [mut first, live] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let alone = fleet.prepare_minion("alone", &[&live], json!({}));
    let seconds = call(&alone, &live, sizes, "bench/up");
    report.row("`brine-call event.send`, whole command", &seconds, MS, AtMost(30.0));

    let both = fleet.prepare_minion("both", &[&first, &live], json!({}));
    both.call(&["event.send", "bench/first"]).ok();
    first.pause();
    let hung = deliver(&both, &live, sizes, "bench/hung");
    first.kill();
    let down = call(&both, &live, sizes, "bench/down");
    report.row("… with the first of two masters down", &down, MS, AtMost(30.0));
    report.row("… with it hung, until the other has the event", &hung, MS, AtMost(30.0));

    for (minions, batch) in [(sizes.minions.div_ceil(100), 100), (sizes.minions / 10, 1)] {
        let work = Workload { batches: sizes.events / minions / batch, batch, ..Workload::NONE };
        let [rate, cost] = repeat(sizes.slow_runs, || flood(minions, work));
        let what =
            format!("Durable events from {} minions, {batch} at a time", format_number(minions));
        report.row(&what, &rate, PER_SECOND, AtLeast(30_000.0));
        report.row("… the master's CPU time for each", &cost, MICROS, Unset);
    }
}

/// Times whole commands, after an untimed one that creates the key and the outbox.
pub(crate) fn call(minion: &Minion, live: &Master, sizes: &Sizes, tag: &str) -> Vec<f64> {
    let send = || [timed(|| minion.call(&["event.send", tag]).ok()).0];
    send();
    let [seconds] = repeat(sizes.quick_runs, send);
    assert_eq!(live.events(tag).len(), sizes.quick_runs + 1, "each is logged once");
    seconds
}

/// Times each command from its start until a subscriber on the live master receives its event.
fn deliver(minion: &Minion, live: &Master, sizes: &Sizes, tag: &str) -> Vec<f64> {
    let subscriber = Subscriber::new(live, tag);
    let [seconds] = repeat(sizes.quick_runs, || {
        let mut command = minion.command("brine-call");
        command.args(["event.send", tag]).stderr(Stdio::null());
        [timed(|| (LineReader::spawn(command), subscriber.next_event())).0]
    });
    assert_eq!(live.events(tag).len(), sizes.quick_runs, "each is logged once");
    seconds
}

/// Returns the events acknowledged per second and the master's CPU time per event. Checks that each
/// is in the log exactly once after a `kill -9`.
pub(crate) fn flood(minions: u32, work: Workload) -> [f64; 2] {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let mut load = Load::prepare(&master, minions, work);
    load.sign_on();
    let before = cpu_seconds(&master);
    let (seconds, ()) = timed(|| load.send_events());
    let cost = cpu_seconds(&master) - before;
    drop(load);
    master.restart();

    let mut counts = HashMap::<_, u32>::new();
    for (_, event) in master.events(EVENT_TAG) {
        let count = counts.entry(event["id"].clone()).or_default();
        assert_eq!(event["data"]["number"], *count, "a minion's events are in order: {event}");
        *count += 1;
    }
    let each = work.batches * work.batch;
    assert_eq!(Vec::from_iter(counts.into_values()), vec![each; minions as usize]);
    let events = f64::from(minions * each);
    [events / seconds, cost / events]
}
