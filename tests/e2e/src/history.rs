//! The history of inventories on one master: `resource.changes`, and the `registered` event.

mod cluster;
mod reactions;

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use brine_harness::{Fleet, Master, previous_release, spawn_tied, wait_for, wait_until};
use serde_json::{Value, json};

use crate::inventories::{chunk_files, from_file, vms, wait_for_colours};

#[track_caller]
fn changes(master: &Master, arguments: &[&str]) -> Vec<Value> {
    let lines = master.run(&[&["--out=json", "resource.changes"], arguments].concat()).ok().stdout;
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Waits for at least `count` changes of the type `vm` after a row, or from the oldest for null.
#[track_caller]
fn wait_for_changes(master: &Master, after: &Value, count: usize) -> Vec<Value> {
    let enough = |rows: &Vec<Value>| rows.len() >= count;
    wait_for("changes", || Some(changes(master, &["type=vm", &since(after)])).filter(enough))
}

fn since(row: &Value) -> String {
    format!("since={}", row["cursor"].as_str().unwrap_or("0"))
}

/// Each row as `CHANGE ID BEFORE>AFTER`, with the colours.
fn summary(rows: &[Value]) -> String {
    let describe = |row: &Value| {
        let [change, id, before, after] =
            [&row["change"], &row["id"], &row["before"]["colour"], &row["after"]["colour"]]
                .map(|value| value.as_str().unwrap_or_default());
        format!("{change} {id} {before}>{after}")
    };
    Vec::from_iter(rows.iter().map(describe)).join(", ")
}

/// The `added`, `changed` and `removed` of each `registered` event, once there are `count`.
#[track_caller]
fn counts(master: &Master, count: usize) -> Value {
    let events = || master.events("brine/resource/*/registered");
    let events = wait_for("the events", || Some(events()).filter(|it| it.len() >= count));
    events.iter().map(|(_, it)| json!([it["added"], it["changed"], it["removed"]])).collect()
}

/// Rewrites the source of the minion `edge`, and waits until the master has it.
#[track_caller]
fn register(fleet: &Fleet, master: &Master, records: String) {
    fleet.write("vms.jsonl", records);
    wait_until("a refresh", || master.run(&["resource.refresh", "edge"]).code == 0);
}

#[test]
fn each_change_is_listed_once_from_any_cursor_across_a_crash_and_a_new_key() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.jsonl", vms(0..3, "red"));
    let mut minion = fleet.minion("edge", &[&master], from_file(&file));
    let first = wait_for_changes(&master, &Value::Null, 3);
    assert_eq!(summary(&first), "added vm-0 >red, added vm-1 >red, added vm-2 >red");

    register(&fleet, &master, vms(3..4, "red") + &vms(2..3, "blue") + &vms(1..2, "red"));
    master.kill();
    master.start();
    let second = changes(&master, &["type=vm", &since(&first[2])]);
    assert_eq!(summary(&second), "removed vm-0 red>, changed vm-2 red>blue, added vm-3 >red");
    let all = [first, second].concat();
    for (at, row) in all.iter().enumerate() {
        assert_eq!(changes(&master, &["type=vm", &since(row)]), all[at + 1..]);
    }
    assert_eq!(changes(&master, &["type=vm", "since=1h"]), all);
    assert_eq!(summary(&changes(&master, &["tgt=G@colour:blue"])), "changed vm-2 red>blue");
    assert!(changes(&master, &["minion=other"]).is_empty());
    let table = master.run(&["resource.changes", "tgt=vm-2"]).ok().stdout;
    assert!(table.starts_with("cursor") && table.contains(r#"{"colour":"blue"}"#), "{table}");
    let csv = master.run(&["resource.changes", "type=vm", "format=csv"]).ok().stdout;
    assert_eq!(csv.lines().next(), Some("cursor,time,type,id,minion,change,before,after"));
    let cut = since(&all[5]);
    master.run(&["resource.changes", &cut[..cut.len() - 5]]).fails(2, "not a whole cursor");
    master.run(&["resource.changes", "type=vms"]).fails(0, "no type vms; did you mean `vm`?");
    master.run(&["resource.changes", "minion=nobody"]).fails(0, "no minion nobody");
    master.run(&["resource.changes", "since=24"]).fails(2, "neither an age");
    master.run(&["resource.changes", "since=2999-01-01"]).fails(2, "future");

    // The records and their keys in another order are no change.
    let reordered = |line: &str| {
        let record: Value = serde_json::from_str(line).unwrap();
        let reversed = record.as_object().unwrap().clone().into_iter().rev();
        format!("{}\n", Value::from_iter(reversed))
    };
    let records = fs::read_to_string(&file).unwrap();
    register(&fleet, &master, records.lines().rev().map(reordered).collect());
    let events = counts(&master, 2);
    assert_eq!(
        (&events[0], events.as_array().unwrap().last()),
        (&json!([3, 0, 0]), Some(&json!([0, 0, 0])))
    );
    assert!(changes(&master, &["type=vm", &since(&all[5])]).is_empty());

    let mut command = master.command("brine-run");
    command.args(["--out=json", "resource.changes", "follow=True", &since(&all[5]), "type=minion"]);
    command.stdout(Stdio::piped());
    let mut follower = spawn_tied(command);
    master.job(&["edge", "grains.setval", "role", "web"]);
    let rows = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut rows = rows.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let row = rows.find(|row| row["after"]["role"] == "web").unwrap();
    assert_eq!((&row["change"], &row["before"]["role"]), (&json!("changed"), &Value::Null));
    follower.kill().and_then(|()| follower.wait()).unwrap();

    minion.stop();
    master.key(&["-y", "-d", "edge"]).ok();
    let removed = wait_for_changes(&master, &all[5], 3);
    assert_eq!(summary(&removed), "removed vm-1 red>, removed vm-2 blue>, removed vm-3 red>");
    fs::remove_dir_all(minion.data_dir()).unwrap();
    minion.start();
    let added = wait_for_changes(&master, &removed[2], 3);
    assert_eq!(summary(&added), "added vm-1 >red, added vm-2 >blue, added vm-3 >red");
    minion.configure(json!({"resource_sources": {}}));
    minion.restart();
    assert_eq!(summary(&wait_for_changes(&master, &added[2], 3)), summary(&removed));
}

#[test]
fn a_backup_has_the_history_and_a_cursor_from_after_it_is_refused() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.jsonl", vms(0..2000, "red"));
    let _minion = fleet.minion("edge", &[&master], from_file(&file));
    let start = wait_for_changes(&master, &Value::Null, 2000).remove(1999);
    let paint = |master: &Master, colour| {
        register(&fleet, master, vms(0..1, colour) + &vms(1..2000, "red"))
    };
    paint(&master, "blue");
    let backup = fleet.dir().join("backup");
    master.answer(&["backup.create", backup.to_str().unwrap()]);
    paint(&master, "green");
    let lost = wait_for_changes(&master, &start, 2).remove(1);
    paint(&master, "grey");

    master.stop();
    master.client("brine-master", &["--restore", backup.to_str().unwrap()]).ok();
    master.start();
    let rows = wait_for_changes(&master, &start, 2);
    assert_eq!(summary(&rows), "changed vm-0 red>blue, changed vm-0 blue>grey");
    master.run(&["resource.changes", &since(&lost)]).fails(1, "wiped or restored");
}

#[test]
fn history_is_bounded_by_bytes_and_age_and_an_old_cursor_says_so() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({"inventory_history_max_bytes": 100_000}));
    let quiet = fleet.write("quiet.jsonl", vms(9000..9001, "red"));
    let _quiet = fleet.minion("quiet", &[&master], from_file(&quiet));
    master.wait_for_count(json!({"vm": 1}));
    let file = fleet.write("vms.jsonl", vms(0..3000, "red"));
    let _edge = fleet.minion("edge", &[&master], from_file(&file));
    let old = since(&wait_for_changes(&master, &Value::Null, 3001)[3000]);
    fleet.write("quiet.jsonl", vms(9000..9001, "blue"));
    wait_for_colours(&master, json!({"red": 3000, "blue": 1}));
    let red = chunk_files(&master);
    register(&fleet, &master, vms(0..3000, "green"));

    wait_until("the old chunks to go", || red.iter().all(|file| !file.exists()));
    master.run(&["resource.changes", &old]).fails(1, "too old");
    master.run(&["resource.changes", "since=1h"]).fails(1, "goes back only to");
    assert_eq!(summary(&changes(&master, &["minion=quiet", &old])), "changed vm-9000 red>blue");
    let kept = changes(&master, &["type=vm", "since=0"]);
    assert_eq!(summary(&kept), "added vm-9000 >red, changed vm-9000 red>blue");
    assert_eq!(changes(&master, &["type=vm", &since(&kept[0])]), kept[1..]);

    master.configure(json!({"inventory_history_max_age": 1}));
    master.restart();
    wait_until("every change to expire", || changes(&master, &[]).is_empty());
    master.run(&["resource.changes", "minion=quiet", &old]).fails(1, "too old");
    assert!(changes(&master, &["minion=quiet", "type=vm", &since(&kept[1])]).is_empty());
}

#[test]
fn history_starts_at_the_upgrade_from_the_previous_release() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    master.use_previous_release(true);
    master.start();
    let file = fleet.write("vms.jsonl", vms(0..2, "red"));
    let _minion = fleet.minion("edge", &[&master], from_file(&file));
    master.wait_for_count(json!({"vm": 2}));
    master.use_previous_release(false);
    master.restart();
    register(&fleet, &master, vms(0..1, "red"));
    assert_eq!(summary(&changes(&master, &["type=vm"])), "removed vm-1 red>");
    let day = master.run(&["resource.changes", "type=vm", "since=24h"]).ok();
    assert!(day.stderr.contains("the history began at") && day.stdout.contains("vm-1"));
}
