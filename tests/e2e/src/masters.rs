//! A minion with several masters.

mod failover;

use brine_harness::{Fleet, Master, Minion, Relay, wait_for, wait_until};
use serde_json::{Value, json};

use crate::events::{copy, logged, send, wait_for_tags};

/// Waits until the `status.masters` entry for an address satisfies `passes`.
#[track_caller]
fn link(minion: &Minion, address: impl ToString, passes: impl Fn(&Value) -> bool) -> Value {
    let address = address.to_string();
    wait_for(&format!("the link to {address}"), || {
        Some(minion.answer(&["status.masters"])[&address].take()).filter(&passes)
    })
}

#[track_caller]
fn wait_until_connected(minion: &Minion, master: &Master) {
    link(minion, master.address(), |link| link["connected"] == true);
}

/// A minion with the same settings and key, whose `copy` grain distinguishes it from the original.
fn clone(fleet: &Fleet, original: &Minion, masters: &[&Master], settings: Value) -> Minion {
    let mut clone = fleet.prepare_minion(original.id(), masters, settings);
    clone.configure(json!({"grains": {"copy": true}}));
    copy(&original.pki_dir(), &clone.pki_dir());
    clone
}

#[track_caller]
fn is_served_by_the_clone(master: &Master) -> bool {
    master.job(&["a", "grains.get", "copy"])["a"] == true
}

#[test]
fn each_master_runs_jobs_and_alone_gets_their_returns() {
    let fleet = Fleet::new();
    let [m1, m2] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let minion = fleet.minion("a", &[&m1, &m2], json!({}));
    for master in [&m1, &m2] {
        assert_eq!(master.job(&["a", "test.echo", master.id()]), json!({"a": master.id()}));
    }
    send(&minion, "end", &[]).ok();
    for master in [&m1, &m2] {
        let returns = master.events("salt/job/*/ret/a");
        let returns = Vec::from_iter(returns.iter().map(|(_, body)| &body["return"]));
        assert_eq!(returns, [master.id()]);
    }
}

#[test]
fn status_shows_each_link_and_its_backlog() {
    let fleet = Fleet::new();
    let [m1, mut m2] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let mut minion = fleet.minion("a", &[&m1, &m2], json!({}));
    send(&minion, "1", &[]).ok();
    m2.kill();
    send(&minion, "2", &[]).ok();
    send(&minion, "3", &[]).ok();

    let up = &m1.job(&["a", "status.masters"])["a"][m1.address().to_string()];
    assert_eq!([&up["state"], &up["master"]], ["connected", "m1"]);
    assert_eq!(up["backlog"], json!({"events": 0, "bytes": 0, "oldest": null}));
    let down = link(&minion, m2.address(), |link| link["error"].to_string().contains("refused"));
    assert!(down["state"] == "connecting" && down["backlog"]["events"] == 2, "{down}");

    minion.kill();
    let down = link(&minion, m2.address(), |_| true);
    assert!(down["state"] == "no service" && down["backlog"]["events"] == 2, "{down}");
    m2.start();
    minion.start();
    link(&minion, m2.address(), |link| link["connected"] == true && link["backlog"]["events"] == 0);
    assert_eq!(logged(&m2), ["1", "2", "3"]);
}

#[test]
fn a_master_under_two_names_has_one_session_by_whichever_works() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let names = [(); 2].map(|()| Relay::new(fleet.free_address(), master.address()));
    let settings = json!({"master": names.each_ref().map(Relay::address)});
    let minion = fleet.minion("a", &[&master], settings);
    let ways = names.each_ref().map(|name| {
        let settled = |link: &Value| link["connected"] == true && link["backlog"]["events"] == 0;
        link(&minion, name.address(), settled)["by"].take()
    });
    assert_eq!(ways[0], ways[1]);
    assert_eq!(master.events("salt/auth").len(), 1);

    let runs = fleet.dir().join("runs");
    let command = format!("echo ran >> {}", runs.display());
    master.job(&["a", "cmd.run", &command]);
    send(&minion, "1", &[]).ok();
    names.iter().find(|name| ways[0] == name.address().to_string()).unwrap().cut();
    wait_until("the other name to be used", || {
        let links = minion.answer(&["status.masters"]);
        links.as_object().unwrap().values().any(|it| it["connected"] == true && it["by"] != ways[0])
    });
    master.job(&["a", "cmd.run", &command]);
    assert_eq!(send(&minion, "2", &[]).ok().stderr, "");
    assert_eq!(logged(&master), ["1", "2"]);
    assert_eq!(std::fs::read_to_string(runs).unwrap(), "ran\nran\n");
    assert_eq!(master.events("brine/minion/*"), []);
}

#[test]
fn a_master_copied_from_another_is_not_silently_mistaken_for_it() {
    let fleet = Fleet::new();
    let (mut m1, mut m2) = (fleet.master("m1", json!({})), fleet.prepare_master("m2", json!({})));
    m1.stop();
    copy(&m1.data_dir(), &m2.data_dir());
    std::fs::remove_file(m2.data_dir().join("stamp")).unwrap();
    m1.start();
    m2.start();
    let mut minion = fleet.prepare_minion("a", &[&m1, &m2], json!({}));
    minion.start();
    minion.wait_for_log("a copy of the data directory");
}

#[test]
fn an_address_that_leads_to_another_master_each_time_serves_each() {
    let fleet = Fleet::new();
    let masters = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let fingers = masters.each_ref().map(|master| {
        let shown = master.key(&["--out=json", "-f", "master.pub"]).ok().json();
        shown["local"]["master.pub"].clone()
    });
    let balancer = fleet.free_address();
    let mut minion =
        fleet.prepare_minion("a", &[], json!({"master": balancer, "master_finger": fingers}));
    minion.start();
    for (turn, master) in masters.iter().cycle().take(3).enumerate() {
        wait_until("the address to be free", || std::net::TcpListener::bind(balancer).is_ok());
        let _relay = Relay::new(balancer, master.address());
        link(&minion, balancer, |link| link["master"] == master.id());
        master.job(&["a", "event.send", &format!("app/{turn}")]);
    }
    assert_eq!(masters.each_ref().map(logged), [vec!["0", "2"], vec!["1"]]);
}

#[test]
fn of_two_daemons_with_one_key_the_earlier_runs_the_jobs_until_it_stops() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut original = fleet.minion("a", &[&master], json!({}));
    let relay = Relay::new(fleet.free_address(), master.address());
    let mut clone = clone(&fleet, &original, &[], json!({"master": relay.address()}));
    clone.start();
    wait_until("the clone to try again and again", || relay.connections() > 3);
    for log in [&*master, &*original, &*clone].map(|it| it.wait_for_log("two daemons")) {
        assert_eq!(log.matches("the one at 127.").count(), 2, "{log}");
    }
    let conflicts = master.events("brine/minion/a/conflict");
    let [(_, conflict)] = &conflicts[..] else { panic!("{conflicts:?}") };
    assert!(conflict["kept"].is_string() && conflict["refused"].is_string(), "{conflict}");
    assert!(!is_served_by_the_clone(&master));
    assert!(!original.log().contains("lost the master"));

    send(&clone, "clone", &[]).ok();
    send(&original, "original", &[]).ok();
    wait_for_tags(&master, &["clone", "original"]);
    original.kill();
    clone.wait_for_log("signed on");
    assert!(is_served_by_the_clone(&master));
}

#[test]
fn a_master_that_meets_the_later_of_two_daemons_first_ends_with_the_earlier() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let original = fleet.minion("a", &[&master], json!({}));
    original.pause();
    let mut clone = clone(&fleet, &original, &[&master], json!({}));
    clone.start();
    wait_until_connected(&clone, &master);
    assert!(is_served_by_the_clone(&master), "a service that is silent has no claim");
    original.resume();
    clone.wait_for_log("two daemons");
    assert!(!is_served_by_the_clone(&master));
}
