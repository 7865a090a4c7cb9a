//! Masters that rejoin as new Raft nodes: restored members, rolled-back members, and members of a
//! newer cluster.

use std::fs;

use super::*;

fn plans(master: &Master) -> Vec<String> {
    master.answer(&["plan.list"]).as_object().unwrap().keys().cloned().collect()
}

#[track_caller]
fn set_plan(master: &Master, name: &str) {
    wait_until("a decision", || master.run(&["plan.set", name, "units=1", "tgt=a"]).code == 0);
}

fn store_id(master: &Master) -> Vec<u8> {
    fs::read(master.data_dir().join("store-id")).unwrap()
}

fn restore(master: &mut Master, backup: &Path) {
    master.kill();
    fs::remove_dir_all(master.data_dir()).unwrap();
    copy(&backup.join("data"), &master.data_dir());
}

#[track_caller]
fn wait_for_restart(master: &Master) {
    wait_until("a restart", || master.log().matches("is listening on").count() == 2);
}

#[test]
fn a_restored_member_makes_no_majority_with_one_that_lags_and_rejoins_with_its_data() {
    let fleet = Fleet::new();
    let [mut a, mut b, mut c] = fleet.cluster(json!({}));
    let minion = fleet.minion("web", &[&a], json!({"dummy_resource_count": 2}));
    minion.answer(&["event.send", "app/x"]);
    a.wait_for_count(json!({"dummy": 2}));
    let (backup, old_id) = (fleet.dir().join("backup"), store_id(&a));
    a.answer(&["backup.create", backup.to_str().unwrap()]);
    c.kill();
    set_plan(&a, "kept");
    b.kill();

    restore(&mut a, &backup);
    a.start();
    c.start();
    assert_ne!(store_id(&a), old_id);
    assert_eq!(wait_for_problem(&a, "by cluster.recover there")["serving"], false);
    assert_eq!((listed(&a, "minions"), a.events("app/x").len()), (json!(["web"]), 1));
    for master in [&a, &c] {
        master.run(&["plan.set", "other", "units=1", "tgt=a"]).fails(1, "cluster");
    }
    a.run(&["cluster.recover"]).fails(1, "that of m3 was not; run it there");

    b.start();
    wait_until_formed(&[&a, &b, &c]);
    set_plan(&a, "later");
    for master in [&a, &b, &c] {
        assert_eq!(plans(master), ["kept", "later"]);
        wait_until("no problem", || problems(master) == json!([]));
    }
    wait_for_ping(&a, &minion);
    assert_eq!((a.answer(&["resource.count"]), a.events("app/x").len()), (json!({"dummy": 2}), 1));
}

#[test]
fn members_that_are_all_restored_wait_for_a_recovery_and_keep_their_key() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    set_plan(&masters[0], "kept");
    wait_until_formed(&masters.each_ref());
    let key = fingerprint(&masters[0]);
    let backups = masters
        .each_ref()
        .map(|it| it.answer(&["backup.create", &format!("{}.backup", it.dir().display())]));
    for (master, backup) in masters.iter_mut().zip(backups) {
        restore(master, Path::new(backup["path"].as_str().unwrap()));
    }
    masters.iter_mut().for_each(|master| master.start());
    wait_for_problem(&masters[1], "run: brine-run cluster.recover");
    masters[1].wait_for_answer(&["cluster.members"], |now| {
        now.to_string().matches(r#""connected":true"#).count() == 3
    });
    masters[1].answer(&["cluster.recover"]);
    masters[1].key(&["-y", "--confirm-restore"]).ok();
    wait_until_formed(&masters.each_ref());
    assert_eq!((plans(&masters[2]), fingerprint(&masters[2])), (vec!["kept".into()], key));
}

#[test]
fn a_lone_master_keeps_its_store_id_and_rejoins_if_it_has_since_bootstrapped_a_cluster() {
    let fleet = Fleet::new();
    let [mut m1] = fleet.prepare_cluster(json!({"cluster_peers": []}));
    m1.start();
    set_plan(&m1, "early");
    let (backup, id) = (fleet.dir().join("backup"), store_id(&m1));
    m1.answer(&["backup.create", backup.to_str().unwrap()]);
    let [m2, m3] = ["m2", "m3"].map(|id| joining_master(&fleet, id, &[&m1]));
    for new in [&m2, &m3] {
        m1.answer(&["cluster.add", &new.peer_address().to_string()]);
    }
    set_plan(&m2, "late");

    restore(&mut m1, &backup);
    m2.pause();
    m3.pause();
    m1.configure(json!({"cluster_peers": [m2.peer_address(), m3.peer_address()]}));
    m1.start();
    assert_eq!(store_id(&m1), id);
    m2.resume();
    m3.resume();
    wait_for_restart(&m1);
    wait_until_formed(&[&m1, &m2, &m3]);
    assert_eq!(plans(&m1), ["early", "late"]);
}

/// As when a virtual machine is reverted to a snapshot, every file keeps its identity.
#[test]
fn a_member_that_diverges_after_a_rollback_reports_it_and_repairs_itself() {
    for (lost, later) in [(1, 3), (6, 1)] {
        let fleet = Fleet::new();
        let [mut a, mut b, mut c] = fleet.cluster(json!({}));
        set_plan(&a, "first");
        wait_until_formed(&[&a, &b, &c]);
        let (log, image) = (a.data_dir().join("consensus.redb"), fleet.dir().join("image"));
        c.kill();
        a.kill();
        fs::copy(&log, &image).unwrap();
        a.start();
        (0..lost).for_each(|n| set_plan(&b, &format!("lost{n}")));
        a.kill();
        b.kill();
        fs::copy(&image, &log).unwrap();
        a.start();
        c.start();
        (0..later).for_each(|n| set_plan(&c, &format!("later{n}")));
        let decided = plans(&c);

        b.start();
        b.wait_for_log("Raft state");
        b.wait_for_log("this master had the plan lost0");
        wait_for_restart(&b);
        wait_until_formed(&[&a, &b, &c]);
        for master in [&a, &b, &c] {
            assert_eq!(plans(master), decided);
            wait_until("no problem", || problems(master) == json!([]));
        }
    }
}

#[test]
fn two_diverged_members_both_report_it_and_neither_yields() {
    let fleet = Fleet::new();
    let [mut a, b] = fleet.cluster(json!({}));
    set_plan(&a, "first");
    wait_until_formed(&[&a, &b]);
    a.stop();
    let database = redb::Database::open(a.data_dir().join("consensus.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    let notes = redb::TableDefinition::<&str, &[u8]>::new("notes");
    transaction.open_table(notes).unwrap().remove("plans").unwrap();
    transaction.commit().unwrap();
    drop(database);
    a.start();
    for master in [&a, &b] {
        wait_for_status(master, "have diverged in their Raft state");
    }
    assert_eq!(plans(&b), ["first"]);
}

#[test]
fn a_member_without_its_cluster_file_does_not_start() {
    let fleet = Fleet::new();
    let [mut m1, _m2] = fleet.cluster(json!({}));
    m1.kill();
    fs::remove_file(m1.data_dir().join("cluster")).unwrap();
    m1.client("brine-master", &[]).fails(1, "cluster is missing");
}

#[test]
fn a_second_cluster_of_wiped_members_yields_to_the_first_with_all_its_minions() {
    let fleet = Fleet::new();
    let [mut m1, mut m2] = fleet.cluster(json!({}));
    let m3 = joining_master(&fleet, "m3", &[&m1]);
    m1.answer(&["cluster.add", &m3.peer_address().to_string()]);
    let old = fleet.minion("old", &[&m1, &m3], json!({}));
    set_plan(&m3, "old");
    wait_until_formed(&[&m1, &m2, &m3]);
    let key = fingerprint(&m3);

    m3.pause();
    wipe(&mut m1);
    wipe(&mut m2);
    m1.start();
    m2.start();
    wait_until_formed(&[&m1, &m2]);
    // The first cluster never dials this master.
    let m4 = joining_master(&fleet, "m4", &[&m1]);
    m1.answer(&["cluster.add", &m4.peer_address().to_string()]);
    m1.answer(&["cluster.rotate_key"]);
    let new = fleet.minion("new", &[&m2], json!({}));
    new.answer(&["event.send", "app/x"]);
    set_plan(&m1, "new");
    drop(fleet.minion("gone", &[&m1], json!({})));

    m3.resume();
    for younger in [&m1, &m2, &m4] {
        wait_for_restart(younger);
        assert_eq!(
            (members(younger)["serving"].take(), listed(younger, "minions")),
            (json!(false), json!([]))
        );
        assert_eq!(fs::read_dir(younger.data_dir().join("backups")).unwrap().count(), 1);
    }
    // Once they know of the first cluster, they do not bootstrap again when it is silent.
    m3.pause();
    m1.restart();
    m2.restart();
    wait_for_problem(&m1, "is joining an older cluster");
    m3.resume();
    m3.wait_for_answer(&["cluster.members"], |now| {
        now.to_string().matches("an empty disk").count() == 2
    });
    m3.answer(&["cluster.recover"]);
    wait_until_formed(&[&m1, &m2, &m3]);
    for minion in [&old, &new] {
        wait_for_ping(&m3, minion);
    }
    assert_eq!((fingerprint(&m2), plans(&m2)), (key, vec!["old".into()]));
    assert_eq!((listed(&m3, "minions"), m3.events("app/x").len()), (json!(["new", "old"]), 1));
}

#[test]
fn a_wiped_member_that_has_started_alone_yields_to_its_cluster() {
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster(json!({}));
    let key = fingerprint(&m2);
    m2.pause();
    m3.pause();
    wipe(&mut m1);
    m1.configure(json!({"cluster_peers": []}));
    m1.start();
    let minion = fleet.minion("web", &[&m1], json!({}));
    m2.resume();
    m3.resume();
    wait_for_restart(&m1);
    wait_until_formed(&[&m1, &m2, &m3]);
    wait_for_ping(&m3, &minion);
    assert_eq!(fingerprint(&m1), key);
}
