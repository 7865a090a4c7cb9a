//! Minions that list the same resources: by mistake, or as collectors of one inventory.

use std::fs;

use brine_harness::{Fleet, Master, Minion, wait_for, wait_until};
use serde_json::{Value, json};

use crate::inventories::{colours, from_file, status, vms, wait_for_colours};

/// Appends each request to the file `ran`, and answers with its minion's id.
const DRIVER: &str = r#"
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    with open(sys.argv[1], "a") as ran:
        print(request["id"], file=ran)
    print(json.dumps({"number": request["number"], "return": sys.argv[2]}), flush=True)
"#;

fn minion_with_records(fleet: &Fleet, master: &Master, id: &str, records: String) -> Minion {
    let mut settings = from_file(&fleet.write(&format!("{id}.jsonl"), records));
    settings["resource_sources"]["vm"]["driver"] =
        json!(["python3", "-c", DRIVER, fleet.dir().join("ran"), id]);
    let minion = fleet.minion(id, &[master], settings);
    master.answer(&["resource.refresh", id]);
    minion
}

fn replace_records(fleet: &Fleet, master: &Master, id: &str, records: String) {
    fleet.write(&format!("{id}.jsonl"), records);
    master.answer(&["resource.refresh", id]);
}

#[track_caller]
fn wait_for_problem(master: &Master, text: &str) {
    master.wait_for_answer(&["status"], |status| status["problems"].to_string().contains(text));
}

#[track_caller]
fn wait_for_no_problem(master: &Master) {
    master.wait_for_answer(&["status"], |status| status["problems"] == json!([]));
}

/// Waits for at least `count` conflict events, and returns all of them.
#[track_caller]
fn conflict_events(master: &Master, count: usize) -> Vec<(String, Value)> {
    wait_for("events of conflicts", || {
        Some(master.events("brine/resource/*/conflict")).filter(|events| events.len() >= count)
    })
}

#[test]
fn a_conflict_is_one_event_and_a_problem_for_as_long_as_it_lasts() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _b = minion_with_records(&fleet, &master, "b", vms(0..30, "red"));
    let _a = minion_with_records(&fleet, &master, "a", vms(28..40, "red"));

    wait_for_problem(&master, "2 resources in conflict between the minions a, b");
    let expected = json!({"count": 2, "ids": ["vm-28", "vm-29"], "minions": ["a", "b"]});
    for minion in ["a", "b"] {
        assert_eq!(status(&master, minion, "vm")["conflicts"], expected);
    }
    let (tag, body) = conflict_events(&master, 1).remove(0);
    assert_eq!((&*tag, &body["minions"]), ("brine/resource/a/vm/conflict", &expected["minions"]));

    // Neither a change that leaves the conflict in place nor a restart reports it again.
    replace_records(&fleet, &master, "a", vms(27..40, "blue"));
    wait_for_problem(&master, "3 resources in conflict");
    master.restart();
    wait_for_problem(&master, "3 resources in conflict");
    wait_until("a to be back", || master.brine(&["a", "test.ping"]).code == 0);
    replace_records(&fleet, &master, "a", vms(30..40, "blue"));
    wait_for_no_problem(&master);
    assert_eq!(status(&master, "a", "vm").get("conflicts"), None);

    replace_records(&fleet, &master, "a", vms(29..40, "blue"));
    let counts = conflict_events(&master, 2).into_iter().map(|(_, body)| body["count"].clone());
    assert_eq!(Value::from_iter(counts), json!([2, 1]));
}

#[test]
fn every_member_of_a_ring_reports_a_conflict_once_and_a_rule_reacts_once() {
    let fleet = Fleet::new();
    let rule = "note:\n  local.cmd.run:\n    - tgt: a\n    - arg: ['echo x >> @']\n";
    let reacted = fleet.dir().join("reacted");
    let rule = fleet.write("rule.sls", rule.replace('@', reacted.to_str().unwrap()));
    let masters = fleet.cluster::<3>(json!({
        "cluster_cache_routing": {"resource_grains": "ring"}, "cluster_ring_replicas": 1,
        "reactor": [{"brine/resource/*/conflict": [rule]}],
    }));
    let _a = minion_with_records(&fleet, &masters[0], "a", vms(0..30, "red"));
    let _b = minion_with_records(&fleet, &masters[1], "b", vms(0..30, "red"));
    for master in &masters {
        wait_for_problem(master, "30 resources in conflict");
        assert_eq!(conflict_events(master, 1).len(), 1);
        wait_until("the member's job for the reaction to end", || {
            let jobs = master.answer(&["status"])["jobs"].take();
            jobs["started"].as_u64() >= Some(1) && jobs["open"] == 0
        });
    }
    assert_eq!(fs::read_to_string(reacted).unwrap(), "x\n");
}

fn either_collector_serves(fleet: &Fleet, masters: &[Master]) {
    let (first, last) = (&masters[0], &masters[masters.len() - 1]);
    let mut b = minion_with_records(fleet, last, "b", vms(0..20, "red"));
    let _a = minion_with_records(fleet, first, "a", vms(0..20, "blue"));
    let served_by = |target: &str, minion: &str| {
        fleet.write("ran", "");
        let returns = first.job(&["-C", target, "vm.start"]);
        assert_eq!(returns, Value::from_iter((0..20).map(|n| (format!("vm-{n}"), minion))));
        assert_eq!(fs::read_to_string(fleet.dir().join("ran")).unwrap().lines().count(), 20);
    };

    // The collector declared first serves the inventory, and only its grains count.
    wait_for_colours(first, json!({"red": 20}));
    served_by("T@vm", "b");
    served_by("T@vm and M@a", "a");
    assert_eq!(first.preview(&["-G", "colour:blue"]), [""; 0]);
    assert_eq!(first.answer(&["resource.count"]), json!({"vm": 20}));
    let listed = first.run(&["resource.list", "format=csv"]).ok();
    assert_eq!((listed.stdout.lines().count(), &*listed.stderr), (21, ""));
    assert_eq!(first.answer(&["resource.show_grains", "vm", "vm-3"])["colour"], "red");
    let explained = first.brine(&["--explain", "--out=json", "-C", "T@vm"]).ok().json();
    assert_eq!([&explained[0]["count"], &explained[1]["count"]], [20, 20]);
    first
        .wait_for_answer(&["status"], |status| status["resources"]["by_type"] == json!({"vm": 20}));
    wait_for_no_problem(first);

    b.kill();
    wait_for_colours(first, json!({"blue": 20}));
    served_by("T@vm", "a");
    assert_eq!(first.events("brine/resource/*/conflict"), []);

    // A minion that is not declared gains nothing by listing the same ids.
    let _c = minion_with_records(fleet, first, "c", vms(0..1, "blue"));
    first.brine(&["vm-0", "vm.start"]).fails(1, "claimed by the minions a and b and c");
    assert_eq!(first.job(&["vm-1", "vm.start"]), json!({"vm-1": "a"}));
    assert_eq!(conflict_events(first, 1)[0].0, "brine/resource/c/vm/conflict");
}

#[test]
fn declared_collectors_share_an_inventory_and_a_job_runs_once_on_one_that_is_connected() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"resource_collectors": {"vm": ["b", "a"]}}));
    either_collector_serves(&fleet, &[master]);
}

#[test]
fn collectors_serve_through_any_member_of_a_ring() {
    let fleet = Fleet::new();
    let masters = fleet.cluster::<2>(json!({
        "cluster_cache_routing": {"resource_grains": "ring"}, "cluster_ring_replicas": 1,
        "resource_collectors": {"vm": [["c", "d"], ["b", "a"]]},
    }));
    either_collector_serves(&fleet, &masters);
}

#[test]
fn collectors_are_declared_by_a_reload_and_a_wrong_declaration_is_refused() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _minions = ["a", "b"].map(|id| minion_with_records(&fleet, &master, id, vms(0..5, "red")));
    wait_for_problem(&master, "5 resources in conflict");
    master.configure(json!({"resource_collectors": {"vm": ["a", "b"]}}));
    master.reload();
    wait_for_no_problem(&master);
    assert_eq!(colours(&master), json!({"red": 5}));

    for (written, why) in [
        (json!({"vm": ["a"]}), "two or more"),
        (json!({"vm": ["a", "edge-*"]}), "exact id"),
        (json!({"vm": [["a", "b"], ["b", "c"]]}), "b is named twice"),
        (json!({"minion": ["a", "b"]}), "has no collectors"),
    ] {
        master.configure(json!({"resource_collectors": written}));
        let said = master.reload();
        assert!(said.contains("resource_collectors") && said.contains(why), "{said}");
    }
    assert_eq!(master.answer(&["resource.conflicts"]), json!({}));
}
