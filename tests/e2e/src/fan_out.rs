//! How inventories and their deletions replicate among the masters of a cluster.

use std::fs;
use std::sync::{Arc, Mutex};

use brine_harness::{Fleet, Master, Relay, wait_until};
use serde_json::json;

use crate::inventories::{
    chunk_files, colours, corrupt_file, from_file, script, status, vms, wait_for_colours,
    wait_for_window,
};

fn chunks_received(master: &Master) -> u64 {
    let members = master.answer(&["cluster.members"])["members"].take();
    members.as_array().unwrap().iter().filter_map(|peer| peer["chunks_received"].as_u64()).sum()
}

fn wait_until_ready(masters: &[&Master]) {
    for master in masters {
        master.wait_for_answer(&["cluster.members"], |members| members["ready"] == true);
    }
}

#[test]
fn masters_link_in_any_start_order_and_each_chunk_goes_to_each_peer_once_as_it_comes() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.prepare_cluster(json!({}));
    for early in [&mut m3, &mut m1] {
        early.start();
        assert_eq!(early.answer(&["cluster.members"])["ready"], false);
    }
    m2.start();
    wait_until_ready(&[&m1, &m2, &m3]);

    fleet.write("vms", vms(0..100, "red"));
    let source = script(&fleet, "cat vms; await go");
    let settings = json!({"resource_sources": {"vm": source}, "resource_register_chunk_size": 1});
    let _minion = fleet.minion("edge", &[&m1], settings);
    for peer in [&m2, &m3] {
        wait_for_window(peer, "edge", "vm", 50);
        assert_eq!(colours(peer), json!({}));
    }
    fleet.write("go", "");
    for master in [&m1, &m2, &m3] {
        wait_for_colours(master, json!({"red": 100}));
    }
    assert_eq!(m3.preview(&["-C", "G@colour:red and vm-7"]), ["vm-7"]);

    m1.answer(&["resource.refresh", "edge"]);
    let generation = |master| status(master, "edge", "vm")["generation"].take();
    wait_until("the refresh to spread", || [&m2, &m3].map(generation) == [&m1; 2].map(generation));
    // The extra chunk holds the minion's own grains.
    assert_eq!([&m1, &m2, &m3].map(chunks_received), [0, 101, 101]);
}

#[test]
fn a_link_between_peers_shows_neither_the_secret_nor_any_name() {
    let fleet = Fleet::new();
    let [mut m1, mut m2] = fleet.prepare_cluster(json!({}));
    let m1_pool = m1.setting("cluster_peers")[0].as_str().unwrap().parse().unwrap();
    let (relay, seen) = (Relay::new(fleet.free_address(), m1_pool), Arc::new(Mutex::new(vec![])));
    let heard = seen.clone();
    relay.tamper(move |piece| heard.lock().unwrap().extend_from_slice(piece));
    m2.configure(json!({"cluster_peers": [relay.address()]}));
    m1.start();
    m2.start();
    wait_until_ready(&[&m1, &m2]);
    let _minion = fleet.minion("conspicuous", &[&m1], json!({"dummy_resource_count": 1}));
    m2.wait_for_count(json!({"dummy": 1}));

    let seen = String::from_utf8_lossy(&seen.lock().unwrap()).into_owned();
    assert!(seen.contains("DEALER"), "the link did not pass the relay");
    for word in [m1.setting("cluster_secret").as_str().unwrap(), "conspicuous", "dummy", "fleet"] {
        assert!(!seen.contains(word), "{word} was sent in the clear");
    }
}

#[test]
fn a_master_with_another_secret_is_given_nothing_and_is_told_why() {
    let fleet = Fleet::new();
    let [m1, m2, mut m3] = fleet.cluster(json!({}));
    let file = fleet.write("vms.jsonl", vms(0..1, "red"));
    let _minion = fleet.minion("edge", &[&m1], from_file(&file));
    m3.wait_for_count(json!({"vm": 1}));
    m3.configure(json!({"cluster_secret": "not the one that the others were given"}));
    m3.restart();

    fleet.write("vms.jsonl", vms(0..2, "red"));
    m2.wait_for_count(json!({"vm": 2}));
    for master in [&m1, &m3] {
        master.wait_for_log("another cluster_secret");
    }
    assert_eq!(m3.answer(&["resource.count"]), json!({"vm": 1}));
}

#[test]
fn a_frozen_and_a_dead_peer_delay_nobody_and_catch_up_with_changes_and_deletions() {
    let fleet = Fleet::new();
    let [mut m1, m2, mut m3] = fleet.cluster(json!({}));
    let file = fleet.write("vms.jsonl", vms(0..3000, "red"));
    let mut edge = fleet.prepare_minion("edge", &[&m1], from_file(&file));
    edge.configure(json!({"dummy_resource_count": 2}));
    edge.start();
    let disks =
        json!({"resource_sources": {"disk": {"file": fleet.write("disks.csv", "id\nsda")}}});
    let mut leaver = fleet.minion("leaver", &[&m1], disks);
    for master in [&m1, &m2, &m3] {
        master.wait_for_count(json!({"disk": 1, "dummy": 2, "vm": 3000}));
    }

    m2.pause();
    m3.kill();
    fleet.write("vms.jsonl", vms(2000..6000, "blue"));
    edge.configure(json!({"resource_types": ["vm"]}));
    edge.restart();
    m1.wait_for_count(json!({"disk": 1, "vm": 4000}));
    m2.resume();
    m2.wait_for_count(json!({"disk": 1, "vm": 4000}));

    leaver.kill();
    wait_until("the key to be deleted", || m1.key(&["-y", "-d", "leaver"]).code == 0);
    m2.wait_for_count(json!({"vm": 4000}));

    // Catching up does not need the master that first received the inventory.
    m1.kill();
    m3.start();
    m3.wait_for_count(json!({"vm": 4000}));
    assert_eq!(colours(&m3), json!({"blue": 4000}));
    assert_eq!(m3.preview(&["-C", "T@minion"]), ["edge"]);
    assert_eq!(m2.answer(&["resource.count"]), json!({"vm": 4000}));
}

#[test]
fn a_wiped_master_gets_everything_from_its_peers_but_never_a_corrupt_chunk() {
    let fleet = Fleet::new();
    let [m1, m2, mut m3] = fleet.cluster(json!({}));
    let file = fleet.write("vms.jsonl", vms(0..20_000, "red"));
    let mut minion = fleet.minion("edge", &[&m1], from_file(&file));
    for master in [&m1, &m2, &m3] {
        master.wait_for_count(json!({"vm": 20_000}));
    }
    minion.kill();
    m3.kill();
    fs::remove_dir_all(m3.data_dir()).unwrap();
    let mut names = chunk_files(&m1);
    names.sort();
    let on = |master: &Master, n: usize| {
        master.data_dir().join("registry/chunks").join(names[n].file_name().unwrap())
    };
    corrupt_file(&on(&m1, 0));
    corrupt_file(&on(&m2, 1));

    m3.start();
    wait_for_colours(&m3, json!({"red": 20_000}));
    for master in [&m1, &m2, &m3] {
        wait_until("every chunk to be read", || {
            master.run(&["resource.list", "format=jsonl"]).code == 0
        });
        for n in [0, 1] {
            assert_eq!(fs::read(on(master, n)).unwrap(), fs::read(on(&m3, n)).unwrap());
        }
    }
}
