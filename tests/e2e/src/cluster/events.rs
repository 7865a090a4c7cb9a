//! Each member logs each minion's events once and in order, by whatever route they arrive.

use brine_harness::Fleet;
use serde_json::json;

use super::*;
use crate::events::{back_up, gaps, logged, send, wait_for_tags};

/// How many events the outbox keeps for the masters behind the first address.
fn backlog(minion: &Minion) -> Value {
    let links = minion.answer(&["status.masters"]);
    links.as_object().unwrap().values().next().unwrap()["backlog"]["events"].clone()
}

#[track_caller]
pub(super) fn wait_until_released(minion: &Minion) {
    wait_until("the outbox to empty", || backlog(minion) == 0);
}

fn is_history(master: &Master) -> Vec<bool> {
    master.events("app/*").iter().map(|(_, body)| body["history"] == true).collect()
}

#[test]
fn every_member_logs_each_event_once_whether_it_came_directly_from_a_peer_or_both() {
    let fleet = Fleet::new();
    let [m1, m2, m3] = fleet.cluster(json!({}));
    let lone = fleet.master("lone", json!({}));
    let web = fleet.minion("web", &[&m1, &m2], json!({}));
    let db = fleet.minion("db", &[&m3, &lone], json!({}));
    send(&web, "call", &["note=a\",\"_stamp\":\"b"]).ok();
    m3.job(&["web", "event.send", "app/job"]);
    for _ in 0..2 {
        send(&web, "keyed", &["event_id=deploy-1"]).ok();
    }
    send(&web, "single", &["masters=one"]).ok();
    let all = ["call", "job", "keyed", "single"];
    for master in [&m1, &m2, &m3] {
        wait_for_tags(master, &all);
        assert_eq!(master.events("salt/minion/web/start").len(), 1);
    }
    wait_until_released(&web);
    let [direct, copied] = [&m1, &m3].map(|master| {
        let mut body = master.events("app/call").remove(0).1;
        body.as_object_mut().unwrap().retain(|field, _| field != "seq" && field != "_stamp");
        body
    });
    assert_eq!(direct, copied);
    // A master's own events are not replicated, except for job events.
    assert!(m3.events("salt/auth").iter().all(|(_, body)| body["id"] == "db"));

    // Alongside an independent master, the cluster counts as one master.
    send(&db, "either", &["masters=one"]).ok();
    send(&db, "both", &[]).ok();
    let has_either = [&lone, &m1, &m2, &m3].map(|master| {
        wait_until("the last event", || logged(master).contains(&"both".into()));
        logged(master).contains(&"either".into())
    });
    assert_eq!(has_either[1..], [!has_either[0]; 3]);
}

#[test]
fn an_event_outlives_the_member_that_was_wiped_before_it_passed_it_on() {
    let fleet = Fleet::new();
    let (mesh, [mut m1, m2, m3]) = relayed_cluster(&fleet, json!({}));
    let settings = json!({"master_type": "failover", "master": [m1.address(), m2.address()]});
    let web = fleet.minion("web", &[&m1], settings);
    send(&web, "before", &[]).ok();
    wait_until_released(&web);
    mesh.isolate(&m1);
    send(&web, "stranded", &[]).ok();
    send(&web, "single", &["masters=one"]).ok();
    assert_eq!((backlog(&web), logged(&m2)), (json!(2), vec!["before".into()]));

    wipe(&mut m1);
    let all = ["before", "stranded", "single"];
    wait_for_tags(&m2, &all);
    wait_for_tags(&m3, &all);
    assert_ne!(backlog(&web), 0);
    mesh.heal();
    m1.start();
    wait_until_formed(&[&m1, &m2, &m3]);
    assert_eq!((logged(&m1), is_history(&m1)), (logged(&m2), vec![true; 3]));
    wait_until_released(&web);
    assert_eq!(is_history(&m2), [false; 3]);
}

#[test]
fn both_sides_of_a_partition_take_events_and_exchange_them_without_the_minions() {
    let fleet = Fleet::new();
    let (mesh, [m1, m2, m3]) = relayed_cluster(&fleet, json!({}));
    let [left, right, both] = [("left", &[&m1][..]), ("right", &[&m2]), ("both", &[&m1, &m3])]
        .map(|(id, masters)| fleet.minion(id, masters, json!({})));
    mesh.isolate(&m1);
    for mut minion in [left, right, both] {
        for n in 0..3 {
            send(&minion, &format!("{}/{n}", minion.id()), &[]).ok();
        }
        minion.kill();
    }
    // Deleting a key does not remove the events that its minion has sent.
    m2.key(&["-y", "-d", "left"]).ok();
    mesh.heal();
    for master in [&m1, &m2, &m3] {
        wait_until("all events", || logged(master).len() >= 9);
        let mut tags = logged(master);
        tags.sort_by_key(|tag| tag.split('/').next().map(str::to_owned));
        let expected = ["both", "left", "right"].map(|id| [0, 1, 2].map(|n| format!("{id}/{n}")));
        assert_eq!(tags, expected.concat(), "at {}", master.id());
        assert_eq!(is_history(master), [false; 9]);
    }
}

#[test]
fn a_master_that_grows_into_a_cluster_gives_it_the_history_that_it_still_has() {
    let fleet = Fleet::new();
    let [mut m1] = fleet.prepare_cluster(json!({"cluster_peers": [], "auth_events": false}));
    m1.configure(json!({"event_log_max_bytes": 25_000}));
    m1.start();
    let web = fleet.prepare_minion("web", &[&m1], json!({}));
    let padding = format!("padding={}", "x".repeat(10_000));
    for tag in ["0", "1", "2", "3", "4"] {
        send(&web, tag, &[&padding]).ok();
    }
    assert_eq!(logged(&m1), ["3", "4"]);

    let m2 = joining_master(&fleet, "m2", &[&m1]);
    m1.answer(&["cluster.add", &m2.peer_address().to_string()]);
    assert_eq!((logged(&m2), is_history(&m2)), (logged(&m1), vec![true; 2]));
    let [(_, gap)] = &m2.events("brine/outbox/web/gap")[..] else { panic!("no single gap") };
    assert_eq!([&gap["count"], &gap["history"]], [&json!(3), &json!(true)]);

    // Events trimmed from the first log are not replicated back from the second.
    let mut web = web;
    web.start();
    wait_for_ping(&m1, &web);
    for tag in ["5", "6"] {
        send(&web, tag, &[&padding]).ok();
    }
    wait_for_tags(&m2, &["3", "4", "5", "6"]);
    wait_until_released(&web);
    m1.restart();
    send(&web, "7", &[]).ok();
    wait_for_tags(&m2, &["3", "4", "5", "6", "7"]);
    assert_eq!(logged(&m1), ["5", "6", "7"]);
    assert_eq!(is_history(&m2), [true, true, false, false, false]);
}

#[test]
fn a_member_that_was_down_gets_events_dropped_by_a_full_outbox_from_its_peers() {
    let fleet = Fleet::new();
    let [m1, _m2, mut m3] = fleet.cluster(json!({}));
    let web = fleet.minion("web", &[&m1, &m3], json!({"event_outbox_max_bytes": 30_000}));
    wait_until_released(&web);
    m3.kill();
    let (tags, padding) = (["0", "1", "2", "3", "4"], format!("padding={}", "x".repeat(10_000)));
    let warnings = tags.map(|tag| send(&web, tag, &[&padding]).ok().stderr).concat();
    assert!(warnings.contains("the outbox is full"), "{warnings}");
    m3.start();
    wait_for_tags(&m3, &tags);
    wait_until_released(&web);
    assert!(m3.events("brine/outbox/*").is_empty());
}

#[test]
fn a_restored_member_that_starts_alone_logs_a_gap_and_its_peers_miss_nothing() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.cluster(json!({}));
    let web = fleet.minion("web", &[&m1], json!({}));
    let mut db = fleet.minion("db", &[&m2], json!({}));
    let tags = Vec::from_iter((0..24).map(|n| n.to_string()));
    let tags = Vec::from_iter(tags.iter().map(String::as_str));
    send(&web, tags[0], &[]).ok();
    wait_until_released(&web);
    let restore = back_up(&fleet, &mut m1);
    wait_until_formed(&[&m1, &m2, &m3]);
    wait_for_ping(&m1, &web);
    for (minion, tag) in [(&web, tags[1]), (&web, tags[2]), (&db, tags[3])] {
        send(minion, tag, &[]).ok();
        wait_until_released(minion);
    }
    db.kill();
    m2.kill();
    m3.kill();
    restore(&mut m1);
    m1.start();
    // Grow the log past the peers' cursors. A refused call leaves its event queued.
    for tag in &tags[4..23] {
        send(&web, tag, &[]);
    }
    wait_for_tags(&m1, &[&tags[..1], &tags[4..23]].concat());
    // This minion has never talked to the restored member directly.
    db.configure(json!({"master": m1.address()}));
    send(&db, tags[23], &[]).ok();
    m2.start();
    m3.start();
    for peer in [&m2, &m3] {
        wait_for_tags(peer, &tags);
        assert!(gaps(peer).is_empty());
    }
    wait_until_released(&web);
    assert_eq!(logged(&m1), [&tags[..1], &tags[4..]].concat());
    assert_eq!(gaps(&m1), [2, 1]);
}

#[test]
fn a_restored_member_gets_missing_events_from_its_peers() {
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster(json!({}));
    let web = fleet.minion("web", &[&m1], json!({}));
    send(&web, "1", &[]).ok();
    wait_until_released(&web);
    let restore = back_up(&fleet, &mut m1);
    send(&web, "2", &[]).ok();
    wait_until_released(&web);
    restore(&mut m1);
    send(&web, "3", &[]).fails(1, "it is queued");
    m1.start();
    for master in [&m1, &m2, &m3] {
        wait_for_tags(master, &["1", "2", "3"]);
        assert!(gaps(master).is_empty());
    }
}
