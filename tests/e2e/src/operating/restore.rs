//! A restored master reruns no job, and admits no key that was revoked after its backup.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;

fn back_up(master: &Master) -> PathBuf {
    let backup = master.dir().join("backup");
    master.answer(&["backup.create", backup.to_str().unwrap()]);
    backup
}

fn restore(master: &Master, backup: &Path) -> Outcome {
    master.client("brine-master", &["--restore", backup.to_str().unwrap()])
}

fn copy_over(from: &Path, to: &Path) {
    Outcome::of(Command::new("cp").arg("-aT").arg(from).arg(to)).ok();
}

fn wait_for_ping(master: &Master, id: &str) {
    wait_until("the minion to be back", || master.brine(&[id, "test.ping"]).code == 0);
}

fn accepted(master: &Master) -> Value {
    master.key(&["--out=json", "-L"]).ok().json()["minions"].take()
}

/// A master that accepts no further key, with the minions `web` and `gone`.
fn with_two_minions(fleet: &Fleet) -> (Master, Minion, Minion) {
    let mut master = fleet.master("m1", json!({}));
    let [web, gone] = ["web", "gone"].map(|id| fleet.minion(id, &[&master], json!({})));
    master.configure(json!({"auto_accept": false}));
    master.restart();
    (master, web, gone)
}

#[test]
fn jobs_pending_in_the_backup_are_not_started() {
    let fleet = Fleet::new();
    let (mut master, mut web, _gone) = with_two_minions(&fleet);
    web.kill();
    let runs = fleet.write("runs", "");
    let command = format!("echo ran >> {}", runs.display());
    let said = master.brine(&["--async", "--queue=600", "web", "cmd.run", &command]).ok().stdout;
    let jid = said.split_whitespace().last().unwrap();
    let backup = back_up(&master);
    web.start();
    master.wait_for_answer(&["jobs.list_job", jid], |job| job["States"]["web"] == "returned");

    let whole = |master: &Master| drop(restore(master, &backup).ok());
    let jobs_alone = |master: &Master| {
        copy_over(&backup.join("data/banks/jobs.redb"), &master.data_dir().join("banks/jobs.redb"));
    };
    for put_back in [&whole as &dyn Fn(&Master), &jobs_alone] {
        master.stop();
        web.restart();
        put_back(&master);
        master.start();
        master.restart();
        wait_for_ping(&master, "web");
        let told = master.answer(&["jobs.lookup_jid", jid, "missing=True"]);
        assert!(told["web"].as_str().unwrap().contains("restored from a backup"), "{told}");
        assert_eq!(master.answer(&["jobs.active"]), json!({}));
        assert_eq!(fs::read_to_string(&runs).unwrap(), "ran\n");
    }
}

#[test]
fn jobs_running_in_the_backup_neither_rerun_nor_stay_running() {
    let fleet = Fleet::new();
    let (mut master, _web, _gone) = with_two_minions(&fleet);
    wait_for_ping(&master, "web");
    let (runs, gate) = (fleet.write("runs", ""), fleet.write("gate", ""));
    let command = format!(
        "echo ran >> {}; while [ -e {} ]; do sleep 0.02; done",
        runs.display(),
        gate.display()
    );
    let said = master.brine(&["--async", "web", "cmd.run", &command]).ok().stdout;
    let jid = said.split_whitespace().last().unwrap();
    master.wait_for_answer(&["jobs.list_job", jid], |job| job["States"]["web"] == "running");
    let backup = back_up(&master);
    fs::remove_file(gate).unwrap();
    master.wait_for_answer(&["jobs.list_job", jid], |job| job["States"]["web"] == "returned");
    // A minion sends its returns in order, so by now it has discarded the first.
    master.job(&["web", "test.ping"]);

    master.stop();
    restore(&master, &backup).ok();
    master.start();
    wait_for_ping(&master, "web");
    assert_eq!(master.answer(&["jobs.list_job", jid])["States"]["web"], "lost");
    assert_eq!(master.answer(&["jobs.active"]), json!({}));
    assert_eq!(fs::read_to_string(runs).unwrap(), "ran\n");
}

#[test]
fn restore_takes_later_revocations_from_the_data_that_it_replaces_and_keeps_that() {
    let fleet = Fleet::new();
    let (mut master, _web, gone) = with_two_minions(&fleet);
    let backup = back_up(&master);
    master.key(&["-y", "-d", "gone"]).ok();
    restore(&master, &backup).fails(1, "another brine-master is using");
    master.stop();
    restore(&master, fleet.dir()).fails(1, "master.key");

    let said = restore(&master, &backup).ok().stdout;
    assert!(said.contains("The key of gone was revoked since"), "{said}");
    let replaced = said.lines().next().unwrap().rsplit(' ').next().unwrap().trim_end_matches('.');
    assert!(Path::new(replaced).join("data/keys.redb").exists());
    master.start();
    wait_for_ping(&master, "web");
    assert_eq!(accepted(&master), json!(["web"]));
    assert_eq!(gone.call(&["--timeout=2", "pillar.items"]).code, 1);
    assert_eq!(master.answer(&["status"])["problems"], json!([]));
}

#[test]
fn after_a_manual_restore_no_minion_is_admitted_until_the_keys_are_confirmed() {
    let onto_a_new_disk = |master: &Master, backup: &Path| {
        fs::remove_dir_all(master.data_dir()).unwrap();
        assert!(restore(master, backup).ok().stdout.contains("--confirm-restore"));
    };
    let by_moving = |master: &Master, backup: &Path| {
        fs::remove_dir_all(master.data_dir()).unwrap();
        fs::rename(backup.join("data"), master.data_dir()).unwrap();
    };
    let over_the_data = |master: &Master, backup: &Path| {
        copy_over(&backup.join("data"), &master.data_dir());
    };
    let the_keys_alone = |master: &Master, backup: &Path| {
        copy_over(&backup.join("data/keys.redb"), &master.data_dir().join("keys.redb"));
    };
    let from_a_plain_copy = |master: &Master, _: &Path| {
        copy_over(&master.dir().join("plain"), &master.data_dir());
    };
    let ways: [fn(&Master, &Path); 5] =
        [onto_a_new_disk, by_moving, over_the_data, the_keys_alone, from_a_plain_copy];
    for put_back in ways {
        let fleet = Fleet::new();
        let (mut master, web, gone) = with_two_minions(&fleet);
        let backup = back_up(&master);
        master.stop();
        copy_over(&master.data_dir(), &master.dir().join("plain"));
        master.start();
        master.key(&["-y", "-d", "gone"]).ok();
        master.kill();
        put_back(&master, &backup);
        master.start();
        master.restart();

        for minion in [&web, &gone] {
            minion.wait_for_log("--confirm-restore");
        }
        assert!(master.answer(&["status"])["problems"].to_string().contains("--confirm-restore"));
        master.key(&["--confirm-restore"]).fails(1, "gone\nweb\n").fails(1, "nothing was changed");
        assert_eq!(master.answer(&["manage.up", "timeout=1"]), json!([]));
        master.key(&["-y", "-d", "gone"]).ok();
        assert_eq!(master.key(&["-y", "--confirm-restore"]).ok().stdout, "Accepted Keys:\nweb\n");
        master.restart();
        wait_for_ping(&master, "web");
        assert_eq!(accepted(&master), json!(["web"]));
    }
}

#[test]
fn a_restored_member_takes_later_revocations_from_its_peers() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    let [_web, gone] = ["web", "gone"].map(|id| fleet.minion(id, &[&masters[0]], json!({})));
    let sign_ons = |master: &Master| {
        let events = master.events("salt/auth");
        events.iter().filter(|(_, it)| it["id"] == "gone" && it["act"] == "accept").count()
    };
    let (before, backup) = (sign_ons(&masters[0]), back_up(&masters[0]));
    masters[0].kill();
    masters[1].key(&["-y", "-r", "gone", "--include-accepted"]).ok();
    fs::remove_dir_all(masters[0].data_dir()).unwrap();
    restore(&masters[0], &backup).ok();
    masters[0].start();
    wait_for_ping(&masters[0], "web");
    gone.wait_for_log("rejected");
    assert_eq!(accepted(&masters[0]), json!(["web"]));
    assert_eq!(sign_ons(&masters[0]), before);
}

#[test]
fn a_backup_of_the_last_release_is_restored() {
    let Some(_) = previous_release() else { return };
    for by_hand in [false, true] {
        let fleet = Fleet::new();
        let mut master = fleet.prepare_master("m1", json!({}));
        master.use_previous_release(true);
        master.start();
        let _web = fleet.minion("web", &[&master], vms(&fleet, 3000));
        master.wait_for_count(json!({"vm": 3000}));
        master.job(&["web", "test.echo", "before"]);
        let backup = back_up(&master);
        master.stop();
        master.use_previous_release(false);
        fs::remove_dir_all(master.data_dir()).unwrap();
        match by_hand {
            true => copy_over(&backup.join("data"), &master.data_dir()),
            false => drop(restore(&master, &backup).ok()),
        }
        master.start();
        assert_eq!(master.answer(&["resource.count"]), json!({"vm": 3000}));
        assert!(master.answer(&["jobs.list_jobs"]).to_string().contains("before"));
        assert_eq!(master.key(&["-y", "--confirm-restore"]).ok().stdout, "Accepted Keys:\nweb\n");
        wait_for_ping(&master, "web");
    }
}

#[test]
fn a_plain_copy_of_the_last_releases_data_is_noticed_after_the_upgrade() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    master.use_previous_release(true);
    master.start();
    let web = fleet.minion("web", &[&master], json!({}));
    master.stop();
    copy_over(&master.data_dir(), &master.dir().join("plain"));
    master.use_previous_release(false);
    master.start();
    wait_for_ping(&master, "web");
    master.stop();
    fs::remove_dir_all(master.data_dir()).unwrap();
    copy_over(&master.dir().join("plain"), &master.data_dir());
    master.start();
    web.wait_for_log("--confirm-restore");
}
