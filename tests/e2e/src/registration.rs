//! Registering, replacing and removing a real minion's inventory.

mod quota;

use std::fs;

use brine_harness::{Fleet, wait_until};
use serde_json::json;

use crate::inventories::{
    chunk_files, colours, corrupt_file, from_file, relayed, script, status, vms, wait_for_colours,
    wait_for_window,
};

#[test]
fn an_inventory_replaces_the_last_atomically_and_unreported_resources_disappear() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    fleet.write("vms", vms(0..1000, "red"));
    let gate = fleet.write("go", "");
    let source = script(&fleet, "cat vms; await go");
    let settings = json!({"resource_sources": {"vm": source}, "resource_register_chunk_size": 100});
    let mut minion = fleet.minion("edge", &[&master], settings);
    wait_for_colours(&master, json!({"red": 1000}));
    let before = status(&master, "edge", "vm");

    fs::remove_file(gate).unwrap();
    fleet.write("vms", vms(500..1200, "blue"));
    minion.restart();
    wait_for_window(&master, "edge", "vm", 600);
    assert_eq!(colours(&master), json!({"red": 1000}));

    fleet.write("go", "");
    wait_until("the swap", || colours(&master) != json!({"red": 1000}));
    assert_eq!(colours(&master), json!({"blue": 700}));
    assert_eq!(master.preview(&["-L", "vm-499,vm-500"]), ["vm-500"]);
    let after = status(&master, "edge", "vm");
    assert!(after["generation"].as_u64() > before["generation"].as_u64(), "{after}");
    assert_eq!((&after["count"], &after["window"]), (&json!(700), &json!(null)));
}

#[test]
fn disk_is_reclaimed_from_a_replaced_inventory_a_dropped_type_and_a_deleted_key() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"inventory_history_max_bytes": 0}));
    let file = fleet.write("vms.jsonl", vms(0..5000, "red"));
    let mut minion = fleet.minion("edge", &[&master], from_file(&file));
    master.wait_for_count(json!({"vm": 5000}));
    let red = chunk_files(&master);
    assert!(!red.is_empty());

    fleet.write("vms.jsonl", vms(0..5000, "blue"));
    wait_until("the old chunks to go", || red.iter().all(|file| !file.exists()));
    assert_eq!(colours(&master), json!({"blue": 5000}));

    minion.configure(json!({"resource_types": ["dummy"]}));
    minion.restart();
    master.wait_for_count(json!({"dummy": 3}));
    wait_until("the type's chunks to go", || chunk_files(&master).is_empty());

    minion.configure(json!({"resource_types": ["vm"]}));
    minion.restart();
    master.wait_for_count(json!({"vm": 5000}));
    minion.kill();
    master.key(&["-y", "-d", "edge"]).ok();
    assert_eq!(master.answer(&["resource.count"]), json!({}));
    assert_eq!(master.answer(&["resource.status"]), json!({}));
    wait_until("the minion's chunks to go", || chunk_files(&master).is_empty());
}

#[test]
fn stored_chunks_are_not_resent_after_a_broken_link_a_restart_or_a_small_change() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.jsonl", vms(0..20_000, "red"));
    let (mut minion, relay) = relayed(&fleet, "edge", &master, from_file(&file));
    relay.hold_up_after(1_200_000);
    minion.start();
    let held = wait_for_window(&master, "edge", "vm", 8000)["count"].as_u64().unwrap();
    wait_until("the link to stall", || relay.bytes_up() == 1_200_000);
    relay.cut();
    master.restart();
    relay.heal();
    master.wait_for_count(json!({"vm": 20_000}));
    let resumed = relay.bytes_up() - 1_200_000;

    let cost = |content: String| {
        let before = relay.bytes_up() + relay.bytes_down();
        fleet.write("vms.jsonl", content);
        master.answer(&["resource.refresh", "edge", "vm"]);
        relay.bytes_up() + relay.bytes_down() - before
    };
    let unchanged = cost(vms(0..20_000, "red"));
    let one_less = cost(vms(1..20_000, "red"));
    let whole = cost(vms(0..20_000, "tan"));
    assert!(resumed < whole * (21_000 - held) / 20_000, "{resumed} of {whole} after {held}");
    assert!(unchanged < whole / 100, "{unchanged} of {whole}");
    assert!(one_less < whole * 6 / 10, "{one_less} of {whole}");
}

#[test]
fn an_idle_window_is_evicted_with_a_warning_and_a_slow_one_is_not() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"cluster_resource_register_pending_ttl": 3}));
    fleet.write("vms", vms(0..5000, "red"));
    let trickle = r#"until [ -e go ]; do n=$((n + 1)); echo "{\"id\": $n}"; sleep 0.1; done"#;
    let sources = json!({
        "idle": script(&fleet, "cat vms; await go"),
        "slow": script(&fleet, &format!("cat vms; {trickle}")),
    });
    let settings = json!({"resource_sources": sources, "resource_register_chunk_size": 2000});
    let _minion = fleet.minion("edge", &[&master], settings);
    let warning = master.wait_for_log("evicted");
    for part in ["warning", "minion edge", "type idle", "age ", "count "] {
        assert!(warning.contains(part), "{warning}");
    }
    assert_eq!(status(&master, "edge", "idle")["window"], json!(null));
    let age = || status(&master, "edge", "slow")["window"]["age"].as_u64();
    wait_until("the slow window to outlast the limit", || age() > Some(4));
    assert!(!master.log().contains("type slow"));

    fleet.write("go", "");
    master.wait_for_answer(&["resource.count"], |count| {
        count["idle"] == 5000 && count["slow"].as_u64() > Some(5000)
    });
}

#[test]
fn a_wiped_master_is_sent_everything_and_a_wiped_minion_is_not_ignored() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.jsonl", vms(0..10, "red"));
    let mut minion = fleet.minion("edge", &[&master], from_file(&file));
    for _ in 0..3 {
        master.answer(&["resource.refresh", "edge"]);
    }
    master.kill();
    fs::remove_dir_all(master.data_dir()).unwrap();
    master.start();
    wait_for_colours(&master, json!({"red": 10}));

    minion.kill();
    fs::remove_dir_all(minion.data_dir()).unwrap();
    fleet.write("vms.jsonl", vms(0..4, "blue"));
    minion.start();
    wait_for_colours(&master, json!({"blue": 4}));
}

#[test]
fn a_chunk_that_is_damaged_or_lost_on_the_master_is_sent_again_by_its_minion() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.jsonl", vms(0..5000, "red"));
    let mut minion = fleet.minion("edge", &[&master], from_file(&file));
    master.wait_for_count(json!({"vm": 5000}));
    let chunk = chunk_files(&master).remove(0);
    let sound = fs::read(&chunk).unwrap();
    let is_fixed = || fs::read(&chunk).is_ok_and(|bytes| bytes == sound);

    // The damage is detected by a query, by a registration, and at startup.
    corrupt_file(&chunk);
    master.run(&["resource.list", "format=jsonl"]).fails(1, "is damaged");
    wait_until("the chunk to be mended", is_fixed);
    corrupt_file(&chunk);
    master.answer(&["resource.refresh", "edge"]);
    assert!(is_fixed());
    minion.kill();
    master.kill();
    fs::remove_file(&chunk).unwrap();
    fs::remove_dir_all(master.data_dir().join("registry/index")).unwrap();
    master.start();
    assert!(status(&master, "edge", "vm")["last_error"].as_str().unwrap().contains("damaged"));
    minion.start();
    wait_until("the inventory to be whole", || master.run(&["resource.count"]).code == 0);
    wait_for_colours(&master, json!({"red": 5000}));
    assert!(is_fixed());
    assert_eq!(status(&master, "edge", "vm")["last_error"], json!(null));
}

#[test]
fn a_chunk_that_is_damaged_on_the_minion_is_read_again_from_its_source() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.jsonl", vms(0..5000, "red"));
    let minion = fleet.minion("edge", &[&master], from_file(&file));
    master.wait_for_count(json!({"vm": 5000}));
    master.kill();
    fs::remove_dir_all(master.data_dir()).unwrap();
    let kept = fs::read_dir(minion.data_dir().join("inventories")).unwrap();
    let kept = kept.map(|entry| entry.unwrap().path());
    corrupt_file(&kept.max_by_key(|path| path.metadata().unwrap().len()).unwrap());
    master.start();
    wait_for_colours(&master, json!({"red": 5000}));
}
