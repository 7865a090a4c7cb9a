//! `cluster.rotate_key`, and the rotation that follows a removal.

use std::fs;

use brine_harness::previous_release;

use super::*;

const NEW_SECRET: &str = "a secret that nobody has ever seen before";
const REPLACED: &str = "its key has been replaced";

fn rotate(master: &Master) -> Value {
    master.answer(&["cluster.rotate_key"])
}

fn link(minion: &Minion, master: &Master) -> Value {
    minion.answer(&["status.masters"])[master.address().to_string()].take()
}

#[track_caller]
fn wait_for_refusal(minion: &Minion, master: &Master) {
    wait_until("the minion to refuse the master", || {
        link(minion, master)["error"].to_string().contains(REPLACED)
    });
}

fn change_secret(masters: [&mut Master; 2]) {
    for master in masters {
        master.configure(json!({"cluster_secret": NEW_SECRET}));
        master.restart();
    }
}

#[test]
fn minions_follow_a_lone_master_through_rotations_whether_connected_away_or_new() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let first = fingerprint(&master);
    let relay = Relay::new(fleet.free_address(), master.address());
    let mut connected = fleet.minion("connected", &[&master], json!({"master": relay.address()}));
    let mut away = [
        fleet.minion("pinned", &[&master], json!({})),
        fleet.minion("named", &[&master], json!({"master_finger": first})),
        fleet.minion("caller", &[&master], json!({})),
    ];
    away.iter_mut().for_each(|minion| minion.kill());

    let rotated = rotate(&master);
    let second = fingerprint(&master);
    assert_ne!(second, first);
    assert_eq!(
        rotated,
        json!({"fingerprint": second, "minions_told": 1, "minions_not_told": ["caller", "named", "pinned"]})
    );
    let last = rotate(&master)["fingerprint"].take();
    assert_eq!(master.job(&["connected", "test.ping"]), json!({"connected": true}));
    assert_eq!(relay.connections(), 1);

    master.restart();
    assert_eq!(fingerprint(&master), last);
    connected.restart();
    let [mut pinned, mut named, caller] = away;
    pinned.start();
    named.start();
    caller.answer(&["event.send", "app/x"]);
    let new = [("n0", json!(null)), ("n1", second), ("n2", last)]
        .map(|(id, finger)| fleet.minion(id, &[&master], json!({"master_finger": finger})));
    for minion in new.iter().chain([&connected, &pinned, &named]) {
        wait_for_ping(&master, minion);
    }
    assert_eq!(problems(&master), json!([]));

    master.kill();
    fs::remove_file(master.pki_dir().join("rotated.keys")).unwrap();
    master.client("brine-master", &[]).fails(1, "rotated.keys is missing");
}

#[test]
fn no_earlier_key_is_accepted_again_even_one_that_the_minion_never_saw() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut copies = ["old0", "old1"].map(|id| fleet.prepare_master(id, json!({})));
    let mut fingers = Vec::new();
    for old in &mut copies {
        fs::create_dir_all(old.pki_dir()).unwrap();
        copy(&master.pki_dir(), &old.pki_dir());
        fingers.push(fingerprint(&master));
        rotate(&master);
        old.start();
    }
    for (id, finger) in [("pinned", json!(null)), ("named", json!(fingers))] {
        let mut minion = fleet.minion(id, &[&master], json!({"master_finger": finger}));
        for old in &copies {
            minion.configure(json!({"master": old.address()}));
            minion.restart();
            wait_for_refusal(&minion, old);
            minion.kill();
            minion.call(&["pillar.items"]).fails(1, REPLACED);
            assert_eq!(listed(old, "minions"), json!([]));
        }
    }
}

#[test]
fn a_backup_from_before_a_rotation_serves_only_where_the_later_keys_are_kept() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let mut minion = fleet.minion("web", &[&master], json!({}));
    let [early, late] = ["early", "late"].map(|name| {
        let backup = fleet.dir().join(name).display().to_string();
        master.answer(&["backup.create", &backup]);
        if name == "early" {
            rotate(&master);
        }
        backup
    });
    let restore = |master: &mut Master, backup: &str| {
        master.kill();
        master.client("brine-master", &["--restore", backup]).ok();
        master.start();
        master.key(&["-y", "--confirm-restore"]);
    };
    restore(&mut master, &early);
    wait_for_ping(&master, &minion);
    wipe(&mut master);
    restore(&mut master, &late);
    wait_for_ping(&master, &minion);

    wipe(&mut master);
    restore(&mut master, &early);
    wait_for_refusal(&minion, &master);
    fs::remove_dir_all(minion.pki_dir().join("masters")).unwrap();
    minion.restart();
    wait_for_ping(&master, &minion);
}

#[test]
fn a_recovery_that_drops_a_member_replaces_the_key() {
    let fleet = Fleet::new();
    let [mut m1, mut m2] = fleet.cluster(json!({}));
    let minion = fleet.minion("web", &[&m1, &m2], json!({}));
    m2.kill();
    wait_for_problem(&m1, "no quorum");
    m1.answer(&["cluster.recover"]);
    m1.kill();
    m2.start();
    wait_for_refusal(&minion, &m2);
}

#[test]
fn a_master_that_was_removed_while_off_gets_no_minion_after_the_secret_is_changed() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    let [web, deleted, mut away] =
        ["web", "deleted", "away"].map(|id| fleet.minion(id, &masters.each_ref(), json!({})));
    wait_until_formed(&masters.each_ref());
    let [m1, m2, m3] = &mut masters;
    let before = fingerprint(m1);
    m3.kill();
    away.kill();
    m1.key(&["-y", "-r", "deleted", "--include-accepted"]).ok();
    assert!(m1.run(&["cluster.remove", "m3"]).ok().stderr.contains("make a new backup"));
    assert_ne!(fingerprint(m1), before);
    change_secret([m1, m2]);

    // The removed master cannot reach the members to learn of its removal, so the minions must
    // refuse it.
    wait_until("the rejected minion to have the key", || {
        deleted.pki_dir().join("masters/rotations").exists()
    });
    m1.kill();
    m2.kill();
    m3.start();
    for minion in [&web, &deleted] {
        wait_for_refusal(minion, m3);
    }
    assert_eq!(m3.answer(&["manage.up"]), json!([]));

    // A minion that missed the rotation is safe once the removed master can reach a member.
    m3.kill();
    m1.start();
    m2.start();
    away.configure(json!({"master": m3.address()}));
    away.start();
    m3.start();
    assert_eq!(wait_for_problem(m3, "has replaced its master key")["serving"], false);
    away.wait_for_log("until it has joined a cluster");
    assert!(!away.log().contains("signed on"));
    assert_eq!(fingerprint(m3), before);
    m1.kill();
    m2.kill();
    m3.restart();
    assert_eq!(members(m3)["serving"], false);
}

#[test]
fn a_removal_ends_the_sessions_of_a_master_that_is_cut_off_and_no_others() {
    let fleet = Fleet::new();
    let (mesh, masters) = relayed_cluster(&fleet, json!({}));
    let [m1, m2, m3] = &masters;
    let minion = fleet.minion("web", &masters.each_ref(), json!({}));
    wait_until("all sessions", || masters.iter().all(|it| link(&minion, it)["connected"] == true));
    mesh.isolate(m3);
    m3.run(&["cluster.rotate_key"]).fails(1, "no quorum");
    m1.answer(&["cluster.remove", "m3"]);
    wait_for_refusal(&minion, m3);
    assert_eq!(minion.log().matches("signed on").count(), 3);
    assert_eq!(m2.job(&["web", "test.ping"]), json!({"web": true}));

    mesh.heal();
    wait_for_problem(m3, "was removed");
    assert!(!m3.pki_dir().join("rotated.keys").exists());
}

#[test]
fn members_that_were_off_wiped_or_added_get_the_key() {
    let fleet = Fleet::new();
    let [mut m1, m2, mut m3] = fleet.cluster(json!({}));
    let mut minion = fleet.minion("web", &[&m2], json!({}));
    m3.kill();
    let rotated = rotate(&m1);
    assert_eq!(rotated["minions_told"], 1);
    m3.start();
    wait_until_formed(&[&m1, &m2, &m3]);
    wipe(&mut m1);
    m1.start();
    wait_until_formed(&[&m1, &m2, &m3]);
    let m4 = joining_master(&fleet, "m4", &[&m2]);
    m2.answer(&["cluster.add", &m4.peer_address().to_string()]);
    for master in [&m1, &m3, &m4] {
        minion.configure(json!({"master": master.address()}));
        minion.restart();
        wait_until("a session", || link(&minion, master)["connected"] == true);
        assert_eq!(fingerprint(master), rotated["fingerprint"]);
    }
}

/// The removed machine is given the id, then the data, of a member that is down.
#[test]
fn a_removed_master_that_still_has_the_secret_is_not_taken_for_another_member() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<4>(json!({}));
    wait_until_formed(&masters.each_ref());
    let [m1, m2, m3, m4] = &mut masters;
    m1.answer(&["cluster.remove", "m4"]);
    wait_until_formed(&[m1, m2, m3]);
    m3.kill();
    wipe(m4);
    m4.configure(json!({"id": "m3", "cluster_peers": [m1.peer_address(), m2.peer_address()]}));
    m4.start();
    wait_for_problem(m4, "with another disk");
    wait_until("a decision", || m1.run(&["plan.set", "db", "units=1", "tgt=a"]).code == 0);

    m4.kill();
    fs::copy(m3.data_dir().join("store-id"), m4.data_dir().join("store-id")).unwrap();
    m4.start();
    m4.wait_for_log("as a new node");
    wait_until("its restart", || m4.log().matches("is listening on").count() == 2);
    assert_eq!(members(m4)["serving"], false);
    assert!(!m4.pki_dir().join("rotated.keys").exists());
    m3.start();
    wait_until_formed(&[m1, m2, m3]);
}

#[test]
fn a_minion_of_the_last_release_keeps_working_and_is_named_until_it_is_upgraded() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut minion = fleet.prepare_minion("old", &[&master], json!({}));
    minion.use_previous_release(true);
    minion.start();
    wait_for_ping(&master, &minion);
    assert_eq!(problems(&master), json!([]));
    assert_eq!(rotate(&master)["minions_not_told"], json!(["old"]));
    minion.restart();
    wait_for_ping(&master, &minion);
    wait_for_status(&master, "upgrade them: 1 here, such as old");

    minion.use_previous_release(false);
    minion.restart();
    wait_for_ping(&master, &minion);
    assert_eq!(problems(&master), json!([]));
}

#[test]
fn a_removal_during_an_upgrade_replaces_the_key_once_the_last_member_is_upgraded() {
    let fleet = Fleet::new();
    let Some(mut masters) = fleet.previous_cluster::<3>(json!({})) else { return };
    let [m1, m2, m3] = &mut masters;
    let (before, minion) = (fingerprint(m1), fleet.minion("web", &[m2], json!({})));
    m1.use_previous_release(false);
    m1.restart();
    wait_until_formed(&[m1, m2, m3]);
    m1.run(&["cluster.rotate_key"]).fails(1, "upgrade m2, m3");
    assert!(m1.run(&["cluster.remove", "m3"]).ok().stderr.contains("not replaced yet"));
    wait_for_status(m1, "a removed member has the master key");
    wait_for_ping(m1, &minion);

    m2.use_previous_release(false);
    m2.restart();
    wait_until("the rotation", || fingerprint(m2) != before);
    wait_for_ping(m1, &minion);
    wait_until("no problem", || problems(m1) == json!([]));
}
