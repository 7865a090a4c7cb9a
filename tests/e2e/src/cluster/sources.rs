//! A minion registers with one member, and any member can refresh its sources.

mod reactions;

use std::path::Path;

use brine_harness::Fleet;
use serde_json::json;

use super::*;
use crate::inventories::{colours, from_file, status, vms, wait_for_colours, wait_for_window};

/// A lower bound on the wire size of 20,000 records of `vms`.
const INVENTORY_BYTES: u64 = 1_200_000;

/// A minion with a relay to each master.
fn listing<const N: usize>(
    fleet: &Fleet,
    masters: [&Master; N],
    file: &Path,
) -> (Minion, [Relay; N]) {
    let relays = masters.map(|master| Relay::new(fleet.free_address(), master.address()));
    let mut minion = fleet.prepare_minion("edge", &[], from_file(file));
    let addresses = Vec::from_iter(relays.iter().map(Relay::address));
    minion.configure(json!({"master": addresses, "resource_register_chunk_size": 1000}));
    (minion, relays)
}

#[track_caller]
fn wait_for_sessions(minion: &Minion, masters: &[&Master]) {
    for master in masters {
        minion.wait_for_log(&format!("signed on to master {}", master.id()));
    }
}

#[test]
fn a_minion_that_lists_every_member_sends_its_chunks_to_one() {
    let fleet = Fleet::new();
    let masters = fleet.cluster::<3>(json!({}));
    let file = fleet.write("vms.jsonl", vms(0..20_000, "red"));
    let (mut minion, relays) = listing(&fleet, masters.each_ref(), &file);
    minion.start();
    wait_for_sessions(&minion, &masters.each_ref());
    masters.iter().for_each(|master| wait_for_colours(master, json!({"red": 20_000})));
    let mut sent = relays.each_ref().map(Relay::bytes_up);
    sent.sort_unstable();
    assert!(sent[1] < 20_000 && sent[2] > INVENTORY_BYTES, "{sent:?}");

    for (master, colour) in masters.iter().zip(["green", "blue", "grey"]) {
        fleet.write("vms.jsonl", vms(0..10, colour));
        master.answer(&["resource.refresh", "minion=edge"]);
        assert_eq!(colours(master), json!({colour: 10}));
        master.job(&["edge", "grains.setval", "shade", colour]);
        assert_eq!(master.preview(&["-G", &format!("shade:{colour}")]), ["edge"]);
    }
}

#[test]
fn a_registration_resumes_at_another_member_with_only_the_missing_chunks() {
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster(json!({}));
    let file = fleet.write("vms.jsonl", vms(0..20_000, "red"));
    let (mut minion, [first, second]) = listing(&fleet, [&m1, &m2], &file);
    minion.configure(json!({"heartbeat_interval": 60}));
    first.hold_up_after(INVENTORY_BYTES);
    second.cut();
    minion.start();
    wait_for_window(&m2, "edge", "vm", 14_000);
    second.heal();
    wait_for_sessions(&minion, &[&m1, &m2]);
    m1.kill();
    first.cut();
    for master in [&m2, &m3] {
        wait_for_colours(master, json!({"red": 20_000}));
    }
    assert!(second.bytes_up() < INVENTORY_BYTES / 2, "{}", second.bytes_up());
}

#[test]
fn a_member_that_is_cut_off_from_the_others_still_gets_what_it_asks_for() {
    let fleet = Fleet::new();
    let (mesh, [m1, m2, _m3]) = relayed_cluster(&fleet, json!({}));
    let file = fleet.write("vms.jsonl", vms(0..10, "red"));
    let (mut minion, [_first, second]) = listing(&fleet, [&m1, &m2], &file);
    second.cut();
    minion.start();
    wait_for_colours(&m2, json!({"red": 10}));
    second.heal();
    wait_for_sessions(&minion, &[&m2]);
    mesh.isolate(&m2);
    fleet.write("vms.jsonl", vms(0..10, "blue"));
    m2.answer(&["resource.refresh", "minion=edge"]);
    assert_eq!(colours(&m2), json!({"blue": 10}));
    m2.job(&["edge", "grains.setval", "role", "web"]);
    assert_eq!(m2.preview(&["-G", "role:web"]), ["edge"]);
}

#[test]
fn the_majority_gets_each_inventory_though_the_first_member_to_admit_the_minion_is_cut_off() {
    let fleet = Fleet::new();
    let (mesh, [m1, m2, m3]) = relayed_cluster(&fleet, json!({}));
    let file = fleet.write("vms.jsonl", vms(0..10, "red"));
    let (mut minion, [_first, second, third]) = listing(&fleet, [&m1, &m2, &m3], &file);
    // The source is read so often that the upload to the first member never pauses for long.
    let busy = json!({"file": fleet.write("disks", "id\na\n"), "refresh_interval": 0.2});
    minion.configure(json!({"resource_sources": {"vm": {"file": file}, "disk": busy}}));
    [&second, &third].into_iter().for_each(Relay::cut);
    minion.start();
    m3.wait_for_count(json!({"vm": 10, "disk": 1}));
    [&second, &third].into_iter().for_each(Relay::heal);
    wait_for_sessions(&minion, &[&m2, &m3]);
    mesh.isolate(&m1);
    for count in [20, 30] {
        fleet.write("vms.jsonl", vms(0..count, "blue"));
        fleet.write("disks", vms(0..count, "blue"));
        for master in [&m1, &m2, &m3] {
            master.wait_for_count(json!({"vm": count, "disk": count}));
        }
    }
}

#[test]
fn a_member_that_the_minion_is_not_connected_to_refreshes_it_and_shows_its_errors() {
    let fleet = Fleet::new();
    let [m1, m2] = fleet.cluster(json!({}));
    let file = fleet.write("vms.jsonl", "not json\n");
    let mut minion = fleet.minion("edge", &[&m1], from_file(&file));
    wait_for_ping(&m2, &minion);
    let refresh = ["resource.refresh", "minion=edge"];
    m2.run(&refresh).fails(1, "line 1");
    let failed = status(&m2, "edge", "vm");
    assert!(failed["last_error"].as_str().unwrap().contains("line 1"), "{failed}");
    m2.run(&["resource.refresh", "minion=edge", "type=disk"]).fails(1, "no resources of type disk");

    fleet.write("vms.jsonl", vms(0..5000, "red"));
    m2.answer(&refresh);
    assert_eq!(colours(&m2), json!({"red": 5000}));
    assert_eq!(status(&m2, "edge", "vm")["last_error"], Value::Null);
    fleet.write("vms.jsonl", vms(0..5000, "blue"));
    m2.job(&["edge", "saltutil.refresh_resources"]);
    assert_eq!(colours(&m2), json!({"blue": 5000}));

    minion.kill();
    m2.wait_for_answer(&["manage.down"], |down| *down == json!(["edge"]));
    wait_until("the minion to be missed", || {
        m2.run(&refresh).stderr.contains("not connected to this master, nor to a member")
    });
}
