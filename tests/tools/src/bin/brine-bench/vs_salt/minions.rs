//! Compares Brine and Salt with one master and one minion, then with a small fleet.

use brine_harness::{Fleet, Master, Minion};
use serde_json::json;

use crate::load_minion::EVENT_TAG;
use crate::load_minion::Workload;
use crate::measure::{Subscriber, TIMEOUT, repeat, run_with_timeout, timed, try_repeat};
use crate::process_groups::ProcessGroups;
use crate::report::Baseline::Salt as SALT;
use crate::report::{MIB, Report, SECONDS, format_number};
use crate::salt::Salt;
use crate::{Sizes, events, jobs, registration};

const BATCH: u32 = 100;

pub(super) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let mut salt = Salt::master(&fleet, json!({}));
    salt.sign_on(&["web"]);
    idle_memory(&salt, sizes, report);

    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("web", &[&master], json!({}));
    let ping = |what: &str, ids: &[String], master: &Master, salt: &Salt, report: &mut Report| {
        let target = format!("L@{}", ids.join(","));
        let [brine, _] = repeat(sizes.quick_runs, || jobs::ping(master, &target, ids));
        let seconds = super::ping(salt, &target, ids, sizes.slow_runs, sizes);
        report.compare_and_chart(
            SALT,
            &format!("`test.ping` on {what}"),
            SECONDS,
            &brine,
            &seconds,
        );
    };
    ping("one minion", &["web".into()], &master, &salt, report);
    one_event(&fleet, &master, &salt, sizes, report);
    many_events(&salt, sizes, report);

    let ids = Vec::from_iter((0..sizes.salt_minions).map(|n| format!("node{n:03}")));
    let [brine] = repeat(sizes.slow_runs, || [sign_on(&Fleet::new(), &ids).0]);
    let what = format!("{} new minions start and sign on", ids.len());
    report.compare_and_chart(SALT, &what, SECONDS, &brine, &[salt.sign_on(&ids)]);
    let (_, master, _minions) = sign_on(&fleet, &ids);
    ping(&format!("{} minions", ids.len()), &ids, &master, &salt, report);
}

fn idle_memory(salt: &Salt, sizes: &Sizes, report: &mut Report) {
    let [master, minion, _] = repeat(sizes.slow_runs, registration::idle_memory);
    let brine = [("An idle master", master), ("An idle minion", minion)];
    for ((what, brine), leader) in brine.iter().zip(salt.processes().0) {
        report.compare_and_chart(SALT, what, MIB, brine, &[ProcessGroups(vec![leader]).memory()]);
    }
}

fn one_event(fleet: &Fleet, master: &Master, salt: &Salt, sizes: &Sizes, report: &mut Report) {
    let send = |minion: &str, runs| {
        let tag = format!("bench/{minion}");
        let [seconds] = try_repeat(runs, || {
            let mut command = salt.caller(minion);
            command.args(["event.send", &tag]);
            let run = run_with_timeout(command, sizes.salt_limit)?;
            run.outcome.ok();
            assert_eq!(salt.next_event(&tag, TIMEOUT).expect("it arrives")["id"], "web");
            Some([run.seconds])
        });
        seconds
    };
    let alone = fleet.prepare_minion("alone", &[master], json!({}));
    let brine = events::call(&alone, master, sizes, "bench/up");
    let what = "`event.send`, whole command";
    report.compare_and_chart(SALT, what, SECONDS, &brine, &send("web", sizes.slow_runs));

    let down = fleet.free_address();
    let both = fleet.prepare_minion("both", &[], json!({"master": [down, master.address()]}));
    let brine = events::call(&both, master, sizes, "bench/down");
    salt.prepare_minion(
        "both",
        json!({
            "id": "web", "root_dir": salt.dir.join("web"), "master": [down, salt.address],
            "auth_timeout": null, "auth_tries": sizes.salt_auth_tries,
        }),
    );
    let what = "`event.send`, the first of two masters down";
    report.compare_and_chart(SALT, what, SECONDS, &brine, &send("both", 1));
}

/// Salt's master forwards events without storing them. Brine's syncs each batch before it replies.
fn many_events(salt: &Salt, sizes: &Sizes, report: &mut Report) {
    let batches = (sizes.events / 20).div_ceil(BATCH);
    let count = batches * BATCH;
    let work = Workload { batches, batch: BATCH, ..Workload::NONE };
    let [brine] = repeat(sizes.slow_runs, || [f64::from(count) / events::flood(1, work)[0]]);
    let [seconds] = try_repeat(sizes.slow_runs, || {
        let mut command = salt.caller("web");
        command.args(["--out=json", "flood.send", EVENT_TAG]);
        command.args([batches, BATCH].map(|number| number.to_string()));
        let seconds =
            run_with_timeout(command, sizes.salt_limit)?.outcome.ok().json()["local"].as_f64();
        let arrival = |_| salt.next_event(EVENT_TAG, sizes.salt_limit)?["number"].as_u64();
        let mut arrived: Vec<_> = (0..count).map(arrival).collect::<Option<_>>()?;
        arrived.sort_unstable();
        assert!(arrived.into_iter().eq(0..count.into()), "each arrives once");
        Some([seconds.expect("it gives seconds")])
    });
    let what = format!("{} events from one minion, {BATCH} at a time", format_number(count));
    report.compare_and_chart(SALT, &what, SECONDS, &brine, &seconds);
}

/// Starts a new master and these minions. Returns the seconds until it has all their start events.
fn sign_on(fleet: &Fleet, ids: &[String]) -> (f64, Master, Vec<Minion>) {
    let master = fleet.master("m2", json!({}));
    let starts = Subscriber::new(&master, "salt/minion/*/start");
    let mut minions =
        Vec::from_iter(ids.iter().map(|id| fleet.prepare_minion(id, &[&master], json!({}))));
    let (seconds, ()) = timed(|| {
        minions.iter_mut().for_each(|minion| minion.spawn());
        ids.iter().for_each(|_| drop(starts.next_event()));
    });
    master.wait_for_answer(&["manage.up"], |up| *up == json!(ids));
    (seconds, master, minions)
}
