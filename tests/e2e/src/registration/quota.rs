//! Inventories have a byte quota, and the largest is refused first.

use brine_harness::{Fleet, Master, Minion, SmallDisk, previous_release, wait_for, wait_until};
use serde_json::{Value, json};

use crate::inventories::{
    chunk_files, colours, from_file, script, status, vms, wait_for_colours, wait_for_window,
};

/// The master counts about 180 bytes per resource of `vms`, so 5,000 fit and 15,000 do not.
const LIMIT: u64 = 3_000_000;

fn limited() -> Value {
    json!({"inventory_max_bytes": LIMIT})
}

fn with_file(fleet: &Fleet, id: &str, master: &Master, content: String) -> Minion {
    let mut settings = from_file(&fleet.write(&format!("{id}.jsonl"), content));
    settings["resource_register_chunk_size"] = 1000.into();
    fleet.minion(id, &[master], settings)
}

#[track_caller]
fn wait_for_error(master: &Master, minion: &str, rtype: &str) -> String {
    wait_for("an error", || Some(status(master, minion, rtype)["last_error"].as_str()?.to_owned()))
}

fn problems(master: &Master) -> String {
    master.run(&["--out=json", "status"]).json()["problems"].to_string()
}

#[test]
fn an_inventory_over_the_limit_is_refused_without_affecting_the_last_one_or_other_minions() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", limited());
    let _large = with_file(&fleet, "large", &master, vms(0..8000, "red"));
    wait_for_colours(&master, json!({"red": 8000}));

    // The chunks that the master already has count towards the limit too.
    fleet.write("large.jsonl", vms(8000..15_000, "red") + &vms(0..8000, "red"));
    master.run(&["resource.refresh", "large"]).fails(1, "raise inventory_max_bytes");
    assert!(wait_for_error(&master, "large", "vm").contains("3000000 bytes"));
    assert!(problems(&master).contains("inventory_max_bytes"), "{}", problems(&master));
    let _small = with_file(&fleet, "small", &master, vms(20_000..21_000, "blue"));
    wait_for_colours(&master, json!({"red": 8000, "blue": 1000}));
    let stored =
        || chunk_files(&master).into_iter().flat_map(|it| it.metadata()).map(|it| it.len());
    wait_until("the refused chunks to go", || stored().sum::<u64>() < LIMIT / 3);

    fleet.write("large.jsonl", vms(0..7000, "tan"));
    wait_for_colours(&master, json!({"tan": 7000, "blue": 1000}));
    wait_until("the problem to go", || problems(&master) == "[]");
}

#[test]
fn a_larger_open_registration_is_evicted_and_succeeds_once_there_is_room() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", limited());
    fleet.write("many", vms(0..10_000, "red"));
    let source = script(&fleet, "cat many; await go");
    let settings = json!({"resource_sources": {"vm": source}, "resource_register_chunk_size": 400});
    let _large = fleet.minion("large", &[&master], settings);
    wait_for_window(&master, "large", "vm", 9600);

    let mut small = with_file(&fleet, "small", &master, vms(20_000..25_000, "blue"));
    wait_for_colours(&master, json!({"blue": 5000}));
    assert!(wait_for_error(&master, "large", "vm").contains("inventory_max_bytes"));
    fleet.write("go", "");
    small.kill();
    master.key(&["-y", "-d", "small"]).ok();
    wait_for_colours(&master, json!({"red": 10_000}));
}

#[test]
fn a_lowered_limit_drops_nothing_and_stops_neither_a_replacement_nor_a_small_minion() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _large = with_file(&fleet, "large", &master, vms(0..20_000, "red"));
    wait_for_colours(&master, json!({"red": 20_000}));
    master.configure(json!({"inventory_max_bytes": 1_000_000}));
    master.restart();
    assert_eq!(colours(&master), json!({"red": 20_000}));

    let _small = with_file(&fleet, "small", &master, vms(30_000..30_010, "blue"));
    fleet.write("large.jsonl", vms(0..19_000, "tan"));
    wait_for_colours(&master, json!({"tan": 19_000, "blue": 10}));
    fleet.write("large.jsonl", vms(0..20_000, "red"));
    master.run(&["resource.refresh", "large"]).fails(1, "raise inventory_max_bytes");
}

#[test]
fn inventories_from_the_last_release_count_too() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let settings = from_file(&fleet.write("vms.jsonl", vms(0..8000, "red")));
    let mut old = fleet.prepare_minion("old", &[&master], settings);
    master.use_previous_release(true);
    old.use_previous_release(true);
    master.start();
    old.start();
    wait_for_colours(&master, json!({"red": 8000}));
    master.stop();
    master.use_previous_release(false);
    master.configure(limited());
    master.start();

    let _new = with_file(&fleet, "new", &master, vms(10_000..18_000, "blue"));
    assert!(wait_for_error(&master, "new", "vm").contains("inventory_max_bytes"));
    fleet.write("vms.jsonl", vms(0..15_000, "red"));
    assert!(wait_for_error(&master, "old", "vm").contains("inventory_max_bytes"));
    fleet.write("vms.jsonl", vms(0..10, "red"));
    wait_for_colours(&master, json!({"red": 10, "blue": 8000}));
}

#[test]
fn a_minions_own_grains_count_too() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"inventory_max_bytes": 200_000}));
    let settings = json!({"grains": {"notes": vms(0..2000, "red")}});
    let mut large = fleet.prepare_minion("large", &[&master], settings);
    large.start();
    large.wait_for_log("raise inventory_max_bytes");
    assert!(problems(&master).contains("inventory_max_bytes"), "{}", problems(&master));
    let _small = fleet.minion("small", &[&master], json!({}));
}

#[test]
fn under_default_settings_a_minion_with_too_much_cannot_fill_a_small_disk() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let Some(_disk) = SmallDisk::under(&master) else { return };
    master.start();
    // Each type is as large as the disk.
    let source = script(&fleet, "echo id,n; head -c 36m /dev/urandom | base64 -w 2000 | nl -s,");
    let sources = json!({"a": source, "b": source});
    let _large = fleet.minion("large", &[&master], json!({"resource_sources": sources}));
    for rtype in ["a", "b"] {
        assert!(wait_for_error(&master, "large", rtype).contains("give it more disk"));
    }
    let _small = with_file(&fleet, "small", &master, vms(0..1000, "blue"));
    wait_for_colours(&master, json!({"blue": 1000}));
    assert_eq!(master.job(&["small", "test.ping"]), json!({"small": true}));
    assert!(!master.log().contains("No space left"), "{}", master.log());
}

#[test]
fn a_member_replicates_committed_inventories_regardless_of_its_own_limit() {
    let fleet = Fleet::new();
    let mut masters = fleet.prepare_cluster::<2>(json!({}));
    masters[1].configure(json!({"inventory_max_bytes": 500_000}));
    masters.iter_mut().for_each(|master| master.start());
    let _minion = with_file(&fleet, "large", &masters[0], vms(0..10_000, "red"));
    wait_for_colours(&masters[1], json!({"red": 10_000}));
    assert_eq!(status(&masters[1], "large", "vm")["last_error"], json!(null));
}

#[test]
fn a_member_defers_replication_until_its_disk_has_room() {
    let fleet = Fleet::new();
    let mut masters = fleet.prepare_cluster::<2>(json!({}));
    let Some(disk) = SmallDisk::under(&masters[1]) else { return };
    masters.iter_mut().for_each(|master| master.start());
    let [roomy, tight] = &masters;
    let _small = with_file(&fleet, "small", roomy, vms(0..10, "blue"));
    wait_for_colours(tight, json!({"blue": 10}));
    disk.fill();
    let _large = with_file(&fleet, "large", roomy, vms(10..40_010, "red"));
    wait_for_colours(roomy, json!({"blue": 10, "red": 40_000}));
    disk.free_space();
    wait_for_colours(tight, json!({"blue": 10, "red": 40_000}));

    let source = script(&fleet, "echo id,n; head -c 45m /dev/urandom | base64 -w 2000 | nl -s,");
    let _huge = fleet.minion("huge", &[roomy], json!({"resource_sources": {"a": source}}));
    assert!(wait_for_error(tight, "huge", "a").contains("disk has no room"));
    fleet.write("small.jsonl", vms(0..10, "tan"));
    wait_for_colours(tight, json!({"tan": 10, "red": 40_000}));
    assert!(problems(tight).contains("see resource.status"), "{}", problems(tight));
}
