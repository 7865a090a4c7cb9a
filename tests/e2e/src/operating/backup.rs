//! `backup.create`, and the restore procedures in the manual.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use super::*;

fn lose_disk(master: &mut Master) {
    master.kill();
    [master.pki_dir(), master.data_dir()].iter().for_each(|it| fs::remove_dir_all(it).unwrap());
}

fn restore(master: &mut Master, backup: &Path) {
    master.client("brine-master", &["--restore", backup.to_str().unwrap()]).ok();
    master.start();
}

fn wait_for_ping(master: &Master) {
    wait_until("the minion to be back", || master.brine(&["web", "test.ping"]).code == 0);
}

#[test]
fn a_backup_of_a_busy_master_is_consistent() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let mut minion = fleet.minion("web", &[&master], vms(&fleet, 30_000));
    drop(fleet.minion("gone", &[&master], json!({})));
    master.wait_for_count(json!({"vm": 30_000}));
    master.job(&["web", "test.echo", "before"]);

    let (backup, sent, is_over) =
        (fleet.dir().join("copy"), AtomicU64::new(0), AtomicBool::new(false));
    let acknowledged = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                let n = sent.load(SeqCst);
                vms(&fleet, 30_000 + 10_000 * (n as usize % 2));
                minion.answer(&["--timeout=60", "event.send", "app/x", &format!("n={n}")]);
                sent.store(n + 1, SeqCst);
                master.answer(&["resource.refresh", "minion=web"]);
            }
        });
        wait_until("some work", || sent.load(SeqCst) > 1);
        let acknowledged = sent.load(SeqCst);
        let outcome = master.run(&["backup.create", backup.to_str().unwrap()]);
        is_over.store(true, SeqCst);
        outcome.ok();
        acknowledged
    });
    master.run(&["backup.create", backup.to_str().unwrap()]).fails(1, "exists");
    master.run(&["backup.create", "relative"]).fails(1, "absolute");
    master.key(&["-y", "-d", "gone"]).ok();
    minion.kill();

    lose_disk(&mut master);
    master.configure(json!({"auto_accept": false}));
    restore(&mut master, &backup);
    assert_eq!(master.preview(&["-C", "T@minion"]), ["gone", "web"]);
    let count = master.answer(&["resource.count"])["vm"].as_u64().unwrap() as usize;
    assert!([30_000, 40_000].contains(&count), "{count}");
    assert_eq!(master.preview(&["-G", "oslo:True"]).len(), count / 2);
    let kept = numbers(&master, "app/x");
    assert!(kept.len() as u64 >= acknowledged && kept.iter().copied().eq(0..kept.len() as u64));
    assert!(master.answer(&["jobs.list_jobs"]).to_string().contains("before"));

    master.key(&["-y", "--confirm-restore"]).ok();
    vms(&fleet, 5);
    minion.start();
    master.wait_for_count(json!({"vm": 5}));
    wait_for_ping(&master);
    let default = master.answer(&["backup.create"]);
    assert!(Path::new(default["path"].as_str().unwrap()).join("data/keys.redb").exists());
}

#[test]
fn a_cluster_that_has_lost_every_disk_is_restored_from_one_backup() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    let minion = fleet.minion("web", &masters.each_ref(), vms(&fleet, 100));
    masters[1].wait_for_count(json!({"vm": 100}));
    masters[0].answer(&["plan.set", "app", "units=1", "tgt=web"]);
    masters[1].wait_for_answer(&["plan.list"], |plans| plans["app"].is_object());
    minion.answer(&["--timeout=60", "event.send", "app/x", "n=1"]);
    let backup = fleet.dir().join("copy");
    masters[1].answer(&["backup.create", backup.to_str().unwrap()]);

    masters.iter_mut().for_each(|master| master.kill());
    masters.iter_mut().for_each(lose_disk);
    masters.iter_mut().for_each(|master| master.configure(json!({"auto_accept": false})));
    let [m1, m2, m3] = &mut masters;
    restore(m2, &backup);
    m2.answer(&["cluster.recover"]);
    m2.run(&["cluster.add", &m1.peer_address().to_string()]).fails(1, "--confirm-restore");
    m2.key(&["-y", "--confirm-restore"]).ok();
    for other in [m1, m3] {
        other.start();
        let address = other.peer_address().to_string();
        m2.answer(&["cluster.add", &address]);
    }
    for master in &masters {
        master
            .wait_for_answer(&["cluster.members"], |it| it["ready"] == true && it["planned"] == 3);
        master.wait_for_count(json!({"vm": 100}));
        wait_for_ping(master);
        assert_eq!(master.answer(&["plan.show", "app"])["planned"], 1);
        assert_eq!(numbers(master, "app/x"), [1]);
    }
}
