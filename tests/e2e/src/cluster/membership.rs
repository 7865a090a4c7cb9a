//! Members that are added, removed, wiped and permanently lost.

use brine_harness::Fleet;
use serde_json::json;

use super::*;
use crate::inventories::{colours, from_file, script, vms, wait_for_colours, wait_for_window};

#[test]
fn a_cluster_grows_from_one_to_three_to_five_and_shrinks_again_with_no_minion_rekeyed() {
    let fleet = Fleet::new();
    let [mut m1] = fleet.prepare_cluster(json!({"cluster_peers": []}));
    m1.start();
    let (key, file) = (fingerprint(&m1), fleet.write("vms.jsonl", vms(0..5000, "red")));
    let mut minion = fleet.minion("edge", &[&m1], from_file(&file));
    m1.wait_for_count(json!({"vm": 5000}));

    let mut all = vec![m1];
    for n in 2..=5 {
        let new = joining_master(&fleet, &format!("m{n}"), &[&all[0]]);
        assert_eq!(members(&new)["ready"], false);
        let added = all[n - 2].answer(&["cluster.add", &new.peer_address().to_string()]);
        assert_eq!(added["planned"], n);
        assert_eq!((colours(&new), fingerprint(&new)), (json!({"red": 5000}), key.clone()));
        all.push(new);
        wait_until_formed(&Vec::from_iter(&all));
    }

    minion.configure(json!({"master": all[4].address(), "master_finger": key}));
    minion.restart();
    while all.len() > 1 {
        let mut leaver = all.remove(0);
        // One removes itself, one is dead, and the others are removed while they run.
        match all.len() {
            4 => drop(leaver.answer(&["cluster.remove", leaver.id()])),
            3 => {
                leaver.kill();
                all[0].answer(&["cluster.remove", leaver.id()]);
                leaver.start();
            }
            _ => drop(all[0].answer(&["cluster.remove", leaver.id()])),
        }
        assert_eq!(wait_for_problem(&leaver, "was removed")["serving"], false);
        leaver.key(&["-y", "-d", "edge"]).fails(1, "was removed");
        wait_until_formed(&Vec::from_iter(&all));
    }
    wait_for_ping(&all[0], &minion);
    fleet.minion("late", &[&all[0]], json!({}));
    all[0].run(&["cluster.remove", "m5"]).fails(1, "the only master");
}

#[test]
fn a_master_with_a_fleet_or_a_taken_id_is_not_added() {
    let fleet = Fleet::new();
    let [m1, m2] = fleet.cluster(json!({}));
    let mut other = joining_master(&fleet, "m2", &[&m1]);
    let address = other.peer_address().to_string();
    m1.run(&["cluster.add", &address]).fails(1, "has its id, m2");

    other.configure(json!({"id": "m3", "cluster_peers": []}));
    other.restart();
    fleet.minion("its-own", &[&other], json!({}));
    other.configure(json!({"cluster_peers": [m1.peer_address()]}));
    other.restart();
    m1.run(&["cluster.add", &address]).fails(1, "a fleet of its own");
    m1.run(&["cluster.add", &fleet.free_address().to_string()]).fails(1, "refused");
    m1.run(&["cluster.remove", "m9"]).fails(1, "no member m9");
    wait_until_formed(&[&m1, &m2]);
}

#[test]
fn a_registration_completes_when_the_leader_that_received_it_is_killed_half_way() {
    let fleet = Fleet::new();
    let [mut leader, m2, m3] = leader_first(fleet.cluster(json!({})));
    fleet.write("first", vms(0..100, "red"));
    fleet.write("rest", vms(100..200, "red"));
    let source = script(&fleet, "cat first; await go; cat rest");
    let settings = json!({
        "resource_sources": {"vm": source}, "resource_register_chunk_size": 1,
        "master_type": "failover", "master": [leader.address(), m2.address()],
    });
    let _minion = fleet.minion("edge", &[&leader], settings);
    wait_for_window(&m3, "edge", "vm", 50);

    leader.kill();
    assert_eq!(colours(&m3), json!({}));
    fleet.write("go", "");
    wait_for_colours(&m3, json!({"red": 200}));
    let _late = fleet.minion("late", &[&m3], json!({}));
    leader.start();
    wait_until_formed(&[&leader, &m2, &m3]);
    wait_for_colours(&leader, json!({"red": 200}));
}

#[test]
fn each_member_in_turn_comes_back_with_an_empty_disk_and_has_everything_when_it_is_ready() {
    let fleet = Fleet::new();
    let mut masters = leader_first(fleet.cluster::<3>(json!({})));
    let file = fleet.write("vms.jsonl", vms(0..3000, "red"));
    let (key, minion) =
        (fingerprint(&masters[0]), fleet.minion("edge", &[&masters[0]], from_file(&file)));
    masters.iter().for_each(|master| master.wait_for_count(json!({"vm": 3000})));
    masters[0].answer(&["plan.set", "db", "units=3", "tgt=edge"]);
    drop(minion);

    for n in 0..3 {
        wipe(&mut masters[n]);
        masters[n].start();
        masters[n].wait_for_answer(&["cluster.members"], |now| now["ready"] == true);
        assert_eq!(
            (colours(&masters[n]), fingerprint(&masters[n])),
            (json!({"red": 3000}), key.clone())
        );
        assert_eq!(masters[n].answer(&["plan.show", "db"])["joined"], 1);
        wait_until_formed(&masters.each_ref());
    }
}

#[test]
fn two_wiped_members_bootstrap_no_second_cluster_and_the_survivor_recovers_it() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, m3] = fleet.cluster(json!({}));
    let minion = fleet.minion("web", &[&m3], json!({"dummy_resource_count": 2}));
    m3.answer(&["plan.set", "db", "units=3", "tgt=web"]);
    m3.run(&["cluster.recover"]).fails(1, "has a quorum");
    wipe(&mut m1);
    wipe(&mut m2);
    m3.pause();
    m1.start();
    m2.start();
    wait_for_problem(&m1, &m3.peer_address().to_string());
    m3.resume();
    for blank in [&m1, &m2] {
        assert_eq!(wait_for_problem(blank, "with another disk")["serving"], false);
    }
    m1.run(&["cluster.recover"]).fails(1, "does not have a cluster's data");
    m3.wait_for_answer(&["cluster.members"], |now| {
        now.to_string().matches("an empty disk").count() == 2
    });
    wait_for_ping(&m3, &minion);

    m3.answer(&["cluster.recover"]);
    wait_until_formed(&[&m1, &m2, &m3]);
    assert_eq!(
        (fingerprint(&m1), m1.answer(&["resource.count"])),
        (fingerprint(&m3), json!({"dummy": 2}))
    );
    assert_eq!(m2.answer(&["plan.show", "db"])["leader"], "web");
}

#[test]
fn a_member_dropped_by_a_recovery_stands_down_when_it_returns() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, m3] = fleet.cluster(json!({}));
    m1.kill();
    m2.kill();
    wait_for_problem(&m3, "no quorum");
    m3.run(&["cluster.remove", "m1"]).fails(1, "no quorum");
    let recovered = m3.answer(&["cluster.recover"]);
    assert_eq!((&recovered["planned"], &recovered["ready"]), (&json!(1), &json!(true)));
    let _minion = fleet.minion("web", &[&m3], json!({}));

    m1.start();
    m2.start();
    for old in [&m1, &m2] {
        wait_for_problem(old, "was removed");
    }
    wipe(&mut m1);
    m1.start();
    m3.answer(&["cluster.add", &m1.peer_address().to_string()]);
    assert_eq!(listed(&m1, "minions"), json!(["web"]));
}

#[test]
fn wiped_initial_members_are_found_by_a_later_member_that_they_do_not_list() {
    let fleet = Fleet::new();
    let [mut m1, mut m2] = fleet.cluster(json!({}));
    let m3 = joining_master(&fleet, "m3", &[&m1]);
    m1.answer(&["cluster.add", &m3.peer_address().to_string()]);
    fleet.minion("web", &[&m3], json!({}));
    wipe(&mut m1);
    wipe(&mut m2);
    m1.configure(json!({"cluster_peers": []}));
    for blank in [&mut m1, &mut m2] {
        blank.start();
        assert_eq!(wait_for_problem(blank, "with another disk")["serving"], false);
    }
    m3.wait_for_answer(&["cluster.members"], |now| {
        now.to_string().matches("an empty disk").count() == 2
    });
    m3.answer(&["cluster.recover"]);
    wait_until_formed(&[&m1, &m2, &m3]);
    assert_eq!(listed(&m1, "minions"), json!(["web"]));
}

#[test]
fn a_leader_that_cannot_be_dialled_is_replaced_and_can_be_added_again_at_its_new_address() {
    let fleet = Fleet::new();
    let [mut moved, m2, m3] = leader_first(fleet.cluster(json!({})));
    moved.configure(json!({"cluster_pool_port": fleet.free_address().port()}));
    moved.restart();
    wait_until("the others to go on", || {
        m2.run(&["plan.set", "db", "units=1", "tgt=db"]).code == 0
    });

    wipe(&mut moved);
    moved.start();
    m2.answer(&["cluster.add", &moved.peer_address().to_string()]);
    wait_until_formed(&[&moved, &m2, &m3]);
}

#[test]
fn a_leader_restored_from_an_older_image_applies_later_commits() {
    let fleet = Fleet::new();
    let [mut leader, m2, m3] = leader_first(fleet.cluster(json!({})));
    let image = fleet.dir().join("image");
    leader.pause();
    copy(&leader.data_dir(), &image);
    leader.resume();
    m2.answer(&["plan.set", "before", "units=1", "tgt=a"]);
    leader.kill();
    std::fs::remove_dir_all(leader.data_dir()).unwrap();
    std::fs::rename(image, leader.data_dir()).unwrap();
    leader.start();
    wait_until("a decision", || leader.run(&["plan.set", "after", "units=1", "tgt=a"]).code == 0);
    wait_until_formed(&[&leader, &m2, &m3]);
    for master in [&leader, &m2, &m3] {
        assert_eq!(
            Vec::from_iter(master.answer(&["plan.list"]).as_object().unwrap().keys()),
            ["after", "before"]
        );
    }
}
