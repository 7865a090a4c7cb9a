//! `master_type: failover`

use std::collections::BTreeSet;

use brine_harness::{Fleet, Master, Minion, wait_until};
use serde_json::{Value, json};

use super::{clone, is_served_by_the_clone, link, wait_until_connected};
use crate::events::{logged, send, wait_for_tags};

fn prepare(fleet: &Fleet, id: &str, masters: &[&Master], settings: Value) -> Minion {
    let mut minion = fleet.prepare_minion(id, masters, json!({"master_type": "failover"}));
    minion.configure(settings);
    minion
}

/// Waits until the minion is connected to this master, and checks that it runs a job.
#[track_caller]
fn assert_uses_master(minion: &Minion, master: &Master) {
    wait_until_connected(minion, master);
    let links = master.job(&["a", "status.masters"])["a"].take();
    for (address, link) in links.as_object().unwrap() {
        let state = if *address == master.address().to_string() { "connected" } else { "standby" };
        assert_eq!(link["state"], state, "{links}");
    }
}

#[test]
fn the_daemon_fails_over_repeatedly_and_calls_follow_it() {
    let fleet = Fleet::new();
    let mut masters = ["m1", "m2", "m3"].map(|id| fleet.master(id, json!({})));
    let mut minion = prepare(&fleet, "a", &masters.each_ref(), json!({}));
    minion.start();
    let mut expected = [const { Vec::new() }; 3];
    let mut in_use = 0;
    for turn in 0..5 {
        assert_uses_master(&minion, &masters[in_use]);
        assert_eq!(send(&minion, &turn.to_string(), &[]).ok().stderr, "");
        expected[in_use].push(turn.to_string());
        masters[in_use].kill();
        let next = (in_use + 1) % 3;
        wait_until_connected(&minion, &masters[next]);
        masters[in_use].start();
        in_use = next;
    }
    assert_eq!(masters.each_ref().map(logged), expected);
    assert!(!masters[1].events("salt/minion/a/start").is_empty());
}

#[test]
fn the_daemon_skips_masters_that_hang_or_refuse_it_and_keeps_its_outbox() {
    let fleet = Fleet::new();
    let [first, hung, last] = ["first", "hung", "last"].map(|id| fleet.master(id, json!({})));
    let strict = fleet.master("strict", json!({"auto_accept": false}));
    let mut minion = prepare(&fleet, "a", &[&first, &hung, &strict, &last], json!({}));
    minion.start();
    assert_uses_master(&minion, &first);
    hung.pause();
    first.pause();
    // Too short a time for the call to deliver it.
    minion.call(&["--timeout=0.000001", "event.send", "app/1"]).fails(1, "it is queued");
    assert_uses_master(&minion, &last);
    wait_for_tags(&last, &["1"]);
}

#[test]
fn the_daemon_fails_back_once_the_other_master_has_all_its_returns() {
    let fleet = Fleet::new();
    let (mut m1, m2) = (fleet.prepare_master("m1", json!({})), fleet.master("m2", json!({})));
    let settings = json!({"master_failback": true, "master_failback_interval": 1});
    let mut minion = prepare(&fleet, "a", &[&m1, &m2], settings);
    minion.start();
    assert_uses_master(&minion, &m2);
    let [began, gate] = ["began", "gate"].map(|name| fleet.dir().join(name));
    let (touch, test) = (began.display(), gate.display());
    let command =
        format!("touch {touch}; until [ -e {test} ]; do sleep 0.1; done; sleep 2; echo ok");
    std::thread::scope(|scope| {
        let job = scope.spawn(|| m2.job(&["a", "cmd.run", &command]));
        wait_until("the job to begin", || began.exists());
        m1.start();
        send(&minion, "away", &[]).ok();
        fleet.write("gate", "");
        assert_eq!(job.join().unwrap(), json!({"a": "ok"}));
    });
    assert_uses_master(&minion, &m1);
    send(&minion, "back", &[]).ok();
    assert_eq!([logged(&m1), logged(&m2)], [["back"], ["away"]]);
}

#[test]
fn calls_without_a_daemon_stay_with_the_master_that_works_unless_they_fail_back() {
    let fleet = Fleet::new();
    let [mut m1, m2] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let mut minion = prepare(&fleet, "a", &[&m1, &m2], json!({}));
    send(&minion, "1", &[]).ok();
    m1.pause();
    assert_eq!(send(&minion, "2", &[]).ok().stderr, "");
    m1.restart();
    send(&minion, "3", &[]).ok();
    minion.call(&["--timeout=60", "mine.get", "*", "test.ping"]).ok();
    assert_eq!(m1.events("salt/auth").len(), 1, "a call has used both masters");
    minion.configure(json!({"master_failback": true}));
    send(&minion, "4", &[]).ok();
    assert_eq!([logged(&m1), logged(&m2)], [["1", "4"], ["2", "3"]]);

    m1.kill();
    m2.pause();
    let failed = minion.call(&["--timeout=0.2", "event.send", "app/5"]).fails(1, "it is queued");
    for master in [&m1, &m2] {
        assert!(failed.stderr.contains(&master.address().to_string()), "{failed:?}");
    }
    m1.start();
    send(&minion, "6", &[]).ok();
    assert_eq!(logged(&m1), ["1", "4", "5", "6"]);
}

#[test]
fn random_master_reshuffles_at_each_start_and_calls_agree_with_the_daemon() {
    let fleet = Fleet::new();
    let masters = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let mut minion = prepare(&fleet, "a", &masters.each_ref(), json!({"random_master": true}));
    let (mut used, mut turn) = (BTreeSet::new(), 0);
    wait_until("each master to be drawn", || {
        minion.restart();
        let line = minion.wait_for_log("signed on to master");
        let master = masters.iter().find(|it| line.ends_with(&it.address().to_string())).unwrap();
        turn += 1;
        send(&minion, &turn.to_string(), &[]).ok();
        assert_eq!(logged(master).last(), Some(&turn.to_string()));
        used.insert(master.id());
        used.len() == 2
    });
    assert_eq!(masters.iter().flat_map(logged).count(), turn);
}

#[test]
fn a_clone_does_not_fail_over_from_the_master_that_has_its_original() {
    let fleet = Fleet::new();
    let [m1, m2] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let mut original = prepare(&fleet, "a", &[&m1, &m2], json!({}));
    original.start();
    assert_uses_master(&original, &m1);
    let mut clone = clone(&fleet, &original, &[&m1, &m2], json!({"master_type": "failover"}));
    clone.start();
    link(&clone, m1.address(), |link| link["error"].to_string().contains("two daemons"));
    assert!(!is_served_by_the_clone(&m1));
    original.kill();
    assert_uses_master(&clone, &m1);
    assert_eq!(m2.events("salt/auth"), []);
}

#[test]
fn another_master_type_is_refused_by_name() {
    let fleet = Fleet::new();
    let minion = fleet.prepare_minion("a", &[], json!({"master_type": "func"}));
    minion.call(&["test.ping"]).fails(1, "master_type");
}
