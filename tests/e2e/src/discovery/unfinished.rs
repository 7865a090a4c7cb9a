//! A source that is incomplete or has failed keeps its last inventory and is retried.

use std::fs::{self, File};
use std::io::Write;

use brine_harness::{Fleet, Master, wait_for, wait_until};
use serde_json::{Value, json};

use crate::inventories::{colours, from_file, script, status, vms, wait_for_colours};

fn rows(count: u32, colour: &str) -> String {
    (0..count).map(|n| format!("vm-{n},{colour}\n")).collect()
}

/// Waits until the latest `registered` event has this count, and returns the bodies of all of them.
#[track_caller]
fn registered(master: &Master, count: u64) -> Vec<Value> {
    wait_for("the event", || {
        let events = master.events("brine/resource/*/registered");
        let bodies = Vec::from_iter(events.into_iter().map(|(_, body)| body));
        (bodies.last()?["count"] == count).then_some(bodies)
    })
}

#[test]
fn a_file_that_is_open_for_writing_is_read_only_once_it_is_closed() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.csv", format!("id,colour\n{}", rows(5000, "red")));
    let mut minion = fleet.minion("edge", &[&master], from_file(&file));
    wait_for_colours(&master, json!({"red": 5000}));

    let mut export = File::create(&file).unwrap();
    export.write_all(b"id,colour\n").unwrap();
    master.run(&["resource.refresh", "edge"]).fails(1, "it is still open for writing");
    export.write_all(rows(4000, "blue").as_bytes()).unwrap();
    minion.restart();
    minion.wait_for_log("signed on");
    minion.call(&["-r", "--tgt", "vm-1", "test.ping"]).fails(1, "still open for writing");
    wait_until("a refresh to be refused", || {
        master.run(&["resource.refresh", "edge"]).stderr.contains("still open for writing")
    });
    assert_eq!(colours(&master), json!({"red": 5000}));

    drop(export);
    wait_for_colours(&master, json!({"blue": 4000}));
    let counts = Vec::from_iter(registered(&master, 4000).iter().map(|it| it["count"].clone()));
    assert_eq!(counts, [5000, 4000]);
    assert_eq!(status(&master, "edge", "vm")["last_error"], json!(null));
}

#[test]
fn a_roster_that_is_open_for_writing_or_has_only_comments_keeps_its_hosts() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let closed = fleet.free_address();
    let host = |id| format!("{id}: {{host: {}, port: {}}}\n", closed.ip(), closed.port());
    let roster = fleet.write("roster", host("a") + &host("b"));
    let settings = json!({"resource_sources": {"ssh": {"roster": roster}}});
    let _minion = fleet.minion("edge", &[&master], settings);
    master.wait_for_count(json!({"ssh": 2}));

    fleet.write("roster", "# generated\n---\n");
    master.run(&["resource.refresh", "edge"]).fails(1, "for a roster with no hosts, write {}");
    let mut export = File::create(&roster).unwrap();
    export.write_all(host("a").as_bytes()).unwrap();
    master.run(&["resource.refresh", "edge"]).fails(1, "it is still open for writing");
    assert_eq!(master.answer(&["resource.count"]), json!({"ssh": 2}));
    drop(export);
    master.wait_for_count(json!({"ssh": 1}));
    fleet.write("roster", "# generated\n{}\n");
    master.wait_for_count(json!({}));
}

#[test]
fn a_pipeline_whose_first_stage_fails_loses_nothing() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    fleet.write("vms", vms(0..5000, "red"));
    fleet.write("few", vms(0..10, "blue"));
    fleet.write("list", "cat vms | sort");
    let settings = json!({"resource_sources": {"vm": script(&fleet, ". ./list")}});
    let mut minion = fleet.minion("edge", &[&master], settings);
    wait_for_colours(&master, json!({"red": 5000}));

    for (pipeline, message) in [
        ("cat missing | sort", "No such file"),
        ("cat missing 2>/dev/null | sort", "it printed nothing"),
        ("echo; echo", "it printed nothing"),
        ("echo id,colour; cat missing | sort", "0 records in place of 5000"),
        ("cat few missing | sort", "10 records in place of 5000"),
    ] {
        fleet.write("list", pipeline);
        master.run(&["resource.refresh", "edge"]).fails(1, message);
        assert_eq!(colours(&master), json!({"red": 5000}), "{pipeline}");
    }
    fleet.write("list", "echo id,colour; cat missing | sort");
    minion.kill();
    std::fs::remove_dir_all(minion.data_dir()).unwrap();
    minion.start();
    minion.wait_for_log("wrote to standard error");
    assert_eq!(colours(&master), json!({"red": 5000}));
    fleet.write("list", "echo 'a warning' >&2; head -n 4000 vms");
    master.answer(&["resource.refresh", "edge"]);
    assert_eq!(colours(&master), json!({"red": 4000}));
}

#[test]
fn a_refresh_that_removes_most_of_a_scope_is_reported_in_the_logs_and_its_event() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.jsonl", vms(0..100, "red"));
    let minion = fleet.minion("edge", &[&master], from_file(&file));
    master.wait_for_count(json!({"vm": 100}));
    for count in [50, 24] {
        fleet.write("vms.jsonl", vms(0..count, "red"));
        master.wait_for_count(json!({"vm": count}));
    }
    let said = |body: &Value| json!([body["previous_count"], body["count"], body["most_removed"]]);
    let said = Value::from_iter(registered(&master, 24).iter().map(said));
    assert_eq!(said, json!([[0, 100, false], [100, 50, false], [50, 24, true]]));
    for warning in [master.wait_for_log("most resources"), minion.wait_for_log("most resources")] {
        assert!(warning.contains("warning") && warning.contains("24 in place of 50"), "{warning}");
    }
}

#[test]
fn a_failed_command_is_tried_again_until_it_works_and_fires_one_event() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let tries = fleet.write("tries", "");
    fleet.write("vms", vms(0..3, "red"));
    let source = script(&fleet, "echo >> tries; [ $(wc -l < tries) -ge 3 ] || exit 7; cat vms");
    let _minion = fleet.minion("edge", &[&master], json!({"resource_sources": {"vm": source}}));
    master.wait_for_count(json!({"vm": 3}));
    registered(&master, 3);
    assert_eq!(fs::read_to_string(tries).unwrap().len(), 3);
    assert!(master.events("brine/resource/*/failed").len() <= 1);
    assert_eq!(status(&master, "edge", "vm")["last_error"], json!(null));
}
