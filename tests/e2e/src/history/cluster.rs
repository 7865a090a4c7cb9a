//! A cursor means the same on every member, whatever each has missed.

use brine_harness::wait_until_formed;

use super::*;

/// 30,000 records, too many to count on the registry's thread, of which the last has this colour.
fn painted(colour: &str) -> String {
    vms(0..29_999, "red") + &vms(29_999..30_000, colour)
}

#[test]
fn a_member_that_was_down_or_wiped_has_every_change_and_outlives_the_one_that_took_them() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.cluster(json!({}));
    let file = fleet.write("vms.jsonl", vms(0..2, "red"));
    let _minion = fleet.minion("edge", &[&m1], from_file(&file));
    let first = wait_for_changes(&m3, &Value::Null, 2);
    m3.kill();
    for colour in ["blue", "green", "grey"] {
        register(&fleet, &m1, vms(0..1, colour) + &vms(1..2, "red"));
    }
    let rows = wait_for_changes(&m1, &first[0], 4);
    assert_eq!(
        summary(&rows),
        "added vm-1 >red, changed vm-0 red>blue, changed vm-0 blue>green, changed vm-0 green>grey"
    );
    m3.start();
    assert_eq!(wait_for_changes(&m3, &first[0], 4), rows);
    wait_until_formed(&[&m1, &m2, &m3]);
    m2.kill();
    fs::remove_dir_all(m2.data_dir()).unwrap();
    m2.start();
    wait_until_formed(&[&m1, &m2, &m3]);
    m1.kill();
    assert_eq!(wait_for_changes(&m2, &first[0], 4), rows);

    m2.key(&["-y", "-d", "edge"]).ok();
    let removed = wait_for_changes(&m2, &rows[3], 2);
    m1.start();
    for master in [&m1, &m3] {
        let rows = wait_for_changes(master, &rows[3], 2);
        assert_eq!(summary(&rows), "removed vm-0 grey>, removed vm-1 red>");
        let later = changes(master, &["type=vm", &since(&removed[1])]);
        assert!(later.is_empty(), "{later:?} after {removed:?}");
    }
}

#[test]
fn a_ring_gives_the_same_changes_and_counts_on_every_member() {
    let fleet = Fleet::new();
    let routing = json!({"grains": "ring", "resource_grains": "ring"});
    let mut masters: [_; 3] =
        fleet.cluster(json!({"cluster_cache_routing": routing, "cluster_ring_replicas": 1}));
    let file = fleet.write("vms.jsonl", painted("red"));
    let _minion = fleet.minion("edge", &[&masters[0]], from_file(&file));
    masters.iter().for_each(|master| master.wait_for_count(json!({"vm": 30_000})));
    let last = || changes(&masters[1], &["tgt=vm-29999"]).pop();
    let start = wait_for("the first registration", last);
    register(&fleet, &masters[0], painted("blue"));
    let blue = json!({"red": 29_999, "blue": 1});
    masters.iter().for_each(|master| wait_for_colours(master, blue.clone()));
    let shuffled = painted("green").lines().rev().map(|line| format!("{line}\n")).collect();
    register(&fleet, &masters[0], shuffled);
    for master in &masters {
        assert_eq!(counts(master, 3), json!([[30_000, 0, 0], [0, 1, 0], [0, 1, 0]]));
        let rows = wait_for_changes(master, &start, 2);
        assert_eq!(summary(&rows), "changed vm-29999 red>blue, changed vm-29999 blue>green");
    }

    masters[1].kill();
    masters[2].kill();
    masters[0].run(&["resource.changes", "type=vm", "tgt=vm-1"]).fails(1, "unreachable: m");
}

#[test]
fn a_cursor_holds_when_a_standalone_master_becomes_a_cluster() {
    let fleet = Fleet::new();
    let [mut m1, mut m2] = fleet.prepare_cluster(json!({}));
    let peers = m1.setting("cluster_peers").clone();
    m1.configure(json!({"cluster_peers": []}));
    m1.start();
    let file = fleet.write("vms.jsonl", vms(0..1, "red"));
    let _minion = fleet.minion("edge", &[&m1], from_file(&file));
    let first = wait_for_changes(&m1, &Value::Null, 1);
    register(&fleet, &m1, vms(0..1, "blue"));
    m1.configure(json!({"cluster_peers": peers}));
    m1.restart();
    m2.start();
    wait_until_formed(&[&m1, &m2]);
    assert_eq!(summary(&wait_for_changes(&m2, &first[0], 1)), "changed vm-0 red>blue");
}

#[test]
fn changes_that_a_member_of_the_previous_release_takes_are_in_the_feed() {
    let fleet = Fleet::new();
    let Some([mut m1, mut m2]) = fleet.previous_cluster(json!({})) else { return };
    let file = fleet.write("vms.jsonl", vms(0..1, "red"));
    let _minion = fleet.minion("edge", &[&m1], from_file(&file));
    m2.wait_for_count(json!({"vm": 1}));
    m2.use_previous_release(false);
    m2.restart();
    register(&fleet, &m1, vms(0..1, "blue"));
    let first = wait_for_changes(&m2, &Value::Null, 1);
    assert_eq!(summary(&first), "changed vm-0 red>blue");
    m1.use_previous_release(false);
    m1.restart();
    register(&fleet, &m1, vms(0..1, "green"));
    for master in [&m1, &m2] {
        assert_eq!(summary(&wait_for_changes(master, &first[0], 1)), "changed vm-0 blue>green");
        assert_eq!(changes(master, &["type=vm"]).len(), 2);
    }
}
