//! Bootstrapping a cluster needs every planned member, and happens once.

use brine_harness::Fleet;
use serde_json::json;

use super::*;

#[test]
fn three_masters_form_in_every_start_order_and_none_acts_before_the_last_is_there() {
    let try_order = |[first, second, last]: [usize; 3]| {
        let fleet = Fleet::new();
        let mut masters = fleet.prepare_cluster::<3>(json!({}));
        let missing = masters[last].peer_address().to_string();
        masters[first].start();
        let mut minion = fleet.prepare_minion("early", &[&masters[first]], json!({}));
        minion.start();
        minion.wait_for_log("until it has joined a cluster");
        masters[second].start();
        for early in [first, second] {
            // A master counts its own address as a peer until it has dialled it.
            masters[early].wait_for_answer(&["cluster.members"], |now| now["planned"] == 3);
            let now = wait_for_problem(&masters[early], "waiting for");
            assert!(now["problem"].as_str().unwrap().contains(&missing), "{now}");
            assert_eq!((&now["planned"], &now["leader"]), (&json!(3), &json!(null)));
            assert_eq!(listed(&masters[early], "minions"), json!([]));
        }

        masters[last].start();
        wait_until_formed(&masters.each_ref());
        wait_for_ping(&masters[first], &minion);
        assert_eq!(masters.each_ref().map(fingerprint), [&masters[0]; 3].map(fingerprint));
    };
    std::thread::scope(|scope| {
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            scope.spawn(move || try_order(order));
        }
    });
}

#[test]
fn a_master_alone_is_ready_with_one_planned_even_if_it_names_itself() {
    let fleet = Fleet::new();
    let [named] = fleet.cluster(json!({}));
    for master in [named, fleet.master("m1", json!({}))] {
        let now = members(&master);
        assert_eq!(
            [&now["planned"], &now["ready"], &now["leader"]],
            [&json!(1), &json!(true), &json!("m1")]
        );
        wait_for_ping(&master, &fleet.minion("web", &[&master], json!({})));
    }
}

#[test]
fn each_invalid_setting_is_named_and_the_cluster_forms_once_it_is_fixed() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.prepare_cluster(json!({}));
    m1.start();
    m2.start();
    let faults = [
        (
            "cluster_secret",
            json!("not the one that the others were given"),
            "another cluster_secret",
        ),
        ("cluster_id", json!("staging"), "another cluster_id"),
        ("id", json!("m1"), "this master's id, m1"),
        ("cluster_peers", json!([m1.peer_address()]), "the peer lists disagree"),
    ];
    for (key, wrong, problem) in faults {
        let right = m3.setting(key).clone();
        m3.configure(json!({key: wrong}));
        m3.start();
        for master in [&m1, &m3] {
            wait_for_problem(master, problem);
            master.wait_for_log(problem);
        }
        m3.kill();
        m3.configure(json!({key: right}));
    }
    m3.start();
    wait_until_formed(&[&m1, &m2, &m3]);
}

#[test]
fn after_bootstrap_the_stored_members_apply_and_a_restart_needs_only_a_quorum() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.cluster(json!({}));
    let minion = fleet.minion("web", &[&m1], json!({}));
    [&mut m1, &mut m2, &mut m3].into_iter().for_each(|master| master.kill());

    m1.configure(json!({"cluster_peers": []}));
    m1.start();
    assert_eq!(wait_for_problem(&m1, "no quorum")["planned"], 3);
    wait_for_ping(&m1, &minion);
    m2.start();
    m1.wait_for_answer(&["cluster.members"], |now| now["ready"] == true && now["planned"] == 3);

    m3.configure(json!({"cluster_peers": null, "cluster_id": null, "cluster_secret": null}));
    m3.client("brine-master", &[]).fails(1, "one of a cluster of 3");
}

#[test]
fn a_lone_master_with_a_fleet_bootstraps_with_its_own_key_and_serves_throughout() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.prepare_cluster(json!({}));
    let peers = m2.setting("cluster_peers").clone();
    m2.configure(json!({"cluster_peers": []}));
    m2.start();
    let key = fingerprint(&m2);
    let mut minion =
        fleet.minion("web", &[&m2], json!({"dummy_resource_count": 2, "master_finger": key}));
    m2.answer(&["plan.set", "db", "units=3", "tgt=web"]);

    m2.configure(json!({"cluster_peers": peers}));
    m2.restart();
    wait_for_problem(&m2, "waiting for");
    wait_for_ping(&m2, &minion);
    m1.start();
    m3.start();
    wait_until_formed(&[&m1, &m2, &m3]);
    assert_eq!(m1.answer(&["resource.count"]), json!({"dummy": 2}));
    assert_eq!(m3.answer(&["plan.show", "db"])["leader"], "web");

    minion.configure(json!({"master": m3.address()}));
    minion.restart();
    wait_for_ping(&m3, &minion);
}

#[test]
fn the_secret_is_changed_by_a_rolling_restart_with_a_quorum_throughout() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    let minion = fleet.minion("web", &[&masters[0]], json!({}));
    let (old, new) =
        (masters[0].setting("cluster_secret").clone(), "a secret that nobody has ever seen before");
    for previous in [old, json!(null)] {
        for n in 0..3 {
            masters[n]
                .configure(json!({"cluster_secret": new, "cluster_previous_secret": previous}));
            masters[n].restart();
            wait_until_formed(&masters.each_ref());
        }
    }
    wait_for_ping(&masters[0], &minion);
}
