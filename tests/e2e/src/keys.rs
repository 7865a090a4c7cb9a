//! Keys: generating them, managing them with `brine-key`, and minions' trust in a master's key.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use brine_harness::{Fleet, Master, Minion, Outcome, program, wait_until};
use serde_json::{Value, json};

use crate::inventories::relayed;
use crate::sessions::wait_for_ping;

fn strict_master(fleet: &Fleet) -> Master {
    fleet.master("m1", json!({"auto_accept": false}))
}

pub(crate) fn pending_minion(fleet: &Fleet, id: &str, master: &Master) -> Minion {
    let mut minion = fleet.prepare_minion(id, &[master], json!({}));
    minion.start();
    minion.wait_for_log("brine-key -a");
    minion
}

/// The accepted, pending, rejected and denied ids.
pub(crate) fn lists(master: &Master) -> Value {
    let all = master.key(&["-L", "--out=json"]).ok().json();
    json!([all["minions"], all["minions_pre"], all["minions_rejected"], all["minions_denied"]])
}

fn finger(master: &Master, list: &str, id: &str) -> String {
    master.key(&["-f", id, "--out=json"]).ok().json()[list][id].as_str().unwrap().to_owned()
}

#[test]
fn keys_are_generated_once_as_owner_only_and_one_that_others_can_read_fails_startup() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let mut minion = fleet.minion("web", &[&master], json!({}));
    let before = master.key(&["-F"]).ok().stdout;
    master.restart();
    minion.restart();
    wait_for_ping(&master, "web");
    assert_eq!(master.key(&["-F"]).ok().stdout, before);

    for (daemon, role) in [(&mut *master, "master"), (&mut *minion, "minion")] {
        let key = daemon.pki_dir().join(format!("{role}.key"));
        assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(daemon.stop(), Some(0));
        fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
        daemon.client(&format!("brine-{role}"), &[]).fails(1, "chmod 600");
    }
}

#[test]
fn a_pending_minion_logs_why_it_waits_and_is_admitted_without_reconnecting() {
    let fleet = Fleet::new();
    let master = strict_master(&fleet);
    let (mut minion, relay) = relayed(&fleet, "web", &master, json!({"dummy_resource_count": 1}));
    minion.start();
    let line = minion.wait_for_log("brine-key -a web");
    assert!(line.contains(&finger(&master, "minions_pre", "web")), "{line}");
    assert_eq!(master.preview(&["*"]), [""; 0]);

    assert_eq!(master.key(&["-y", "-a", "web"]).ok().stdout, "Key for minion web accepted.\n");
    master.wait_for_count(json!({"dummy": 1}));
    assert_eq!(relay.connections(), 1);
}

#[test]
fn keys_are_listed_accepted_rejected_and_deleted_with_salts_flags() {
    let fleet = Fleet::new();
    let master = strict_master(&fleet);
    let [db, web1, web2] = ["db", "web1", "web2"].map(|id| pending_minion(&fleet, id, &master));
    master.key(&["-a", "web*"]).fails(1, "nothing was changed");
    master.key(&["-y", "-a", "WEB1"]).fails(1, "matches no key");
    assert_eq!(master.key(&["-l", "pre"]).ok().stdout, "Unaccepted Keys:\ndb\nweb1\nweb2\n");

    master.key(&["-y", "-a", "web*"]).ok();
    master.key(&["-y", "-R"]).ok();
    db.wait_for_log("--include-rejected");
    assert_eq!(
        master.key(&[]).ok().stdout,
        "Accepted Keys:\nweb1\nweb2\nDenied Keys:\nUnaccepted Keys:\nRejected Keys:\ndb\n"
    );

    master.key(&["-y", "-r", "web1"]).fails(1, "matches no key");
    master.key(&["-y", "-r", "web1", "--include-accepted"]).ok();
    master.key(&["-y", "-a", "db", "--include-rejected"]).ok();
    assert_eq!(lists(&master), json!([["db", "web2"], [], ["web1"], []]));
    wait_for_ping(&master, "db");

    drop((db, web1, web2));
    master.key(&["-y", "-d", "db,web1"]).ok();
    assert_eq!(lists(&master), json!([["web2"], [], [], []]));
    master.key(&["-y", "-D"]).ok();
    assert_eq!(lists(&master), json!([[], [], [], []]));
}

#[test]
fn the_command_that_a_minion_suggests_accepts_it_alone_whatever_its_id() {
    let fleet = Fleet::new();
    let master = strict_master(&fleet);
    let _web = pending_minion(&fleet, "web1", &master);
    let ids = ["*", "-y", "it's $(echo web1)", "web*", "web1,web[1]"];
    let minions = ids.map(|id| pending_minion(&fleet, id, &master));
    master.key(&["-y", "-a", "web*"]).fails(2, "both a pattern and the id of a key");

    for (done, minion) in minions.iter().enumerate() {
        let line = minion.wait_for_log("brine-key -a");
        let (_, arguments) = line.split_once("brine-key").unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#""$0" -c "$1" -y {arguments}"#)]);
        Outcome::of(shell.arg(program("brine-key")).arg(master.dir())).ok();
        assert_eq!(lists(&master)[0], json!(ids[..=done]));
    }
}

#[test]
fn deleting_a_key_ends_that_session_and_its_resources_and_disturbs_no_other() {
    let fleet = Fleet::new();
    let master = strict_master(&fleet);
    let settings = |id| json!({"dummy_resource_count": 2, "dummy_resource_id_prefix": id});
    let [(gone, gone_relay), (_kept, kept_relay)] = ["gone", "kept"].map(|id| {
        let (mut minion, relay) = relayed(&fleet, id, &master, settings(id));
        minion.start();
        minion.wait_for_log("brine-key -a");
        (minion, relay)
    });
    master.key(&["-y", "-A"]).ok();
    master.wait_for_count(json!({"dummy": 4}));

    master.key(&["-y", "-d", "gone"]).ok();
    assert_eq!(master.preview(&["*"]), ["kept", "keptdummy-0000001", "keptdummy-0000002"]);
    wait_until("it to wait again", || lists(&master) == json!([["kept"], ["gone"], [], []]));
    assert_eq!((gone_relay.connections(), kept_relay.connections()), (2, 1));
    assert_eq!(master.job(&["kept", "test.ping"]), json!({"kept": true}));

    // The next key accepted under this id inherits nothing.
    drop(gone);
    master.key(&["-y", "-a", "gone"]).ok();
    assert_eq!(master.answer(&["resource.count"]), json!({"dummy": 2}));
}

#[test]
fn another_key_under_an_accepted_id_is_denied_and_shown_even_with_auto_accept() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let first = fleet.minion("web", &[&master], json!({"grains": {"which": "first"}}));
    let mut second =
        fleet.prepare_minion("web", &[&master], json!({"grains": {"which": "second"}}));
    second.start();
    let line = second.wait_for_log("denied");
    assert!(line.contains(&finger(&master, "minions_denied", "web")), "{line}");
    master.wait_for_log("which is denied");
    assert_eq!(lists(&master), json!([["web"], [], [], ["web"]]));
    assert_eq!(master.job(&["web", "grains.get", "which"]), json!({"web": "first"}));

    master.key(&["-y", "-a", "web", "--include-denied"]).ok();
    first.wait_for_log("denied");
    wait_for_ping(&master, "web");
    assert_eq!(master.job(&["web", "grains.get", "which"]), json!({"web": "second"}));
}

#[test]
fn a_minion_identifies_itself_only_to_the_first_seen_key_or_that_of_master_finger() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let old = finger(&master, "local", "master.pub");
    let mut pinned = fleet.minion("pinned", &[&master], json!({}));
    let named = fleet.minion("named", &[&master], json!({"master_finger": old}));

    master.kill();
    fs::remove_dir_all(master.pki_dir()).unwrap();
    fs::remove_dir_all(master.data_dir()).unwrap();
    master.start();
    let new = finger(&master, "local", "master.pub");
    assert!(pinned.wait_for_log("its key has changed").contains(&new));
    assert!(named.wait_for_log("master_finger does not name").contains(&new));
    assert_eq!(lists(&master), json!([[], [], [], []]));

    pinned.configure(json!({"master_finger": new}));
    pinned.restart();
    wait_for_ping(&master, "pinned");
}
