//! Files that are damaged or deleted under a running master give an error, and never a wrong answer.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::*;

const MARKED: &str = "printf marker-%d%0900000d 1111 0";

/// Changes one byte of each `1111` that follows the marker, in place.
fn change_digit(path: &Path) {
    let (bytes, file) =
        (fs::read(path).unwrap(), fs::File::options().write(true).open(path).unwrap());
    let places = Vec::from_iter(memchr::memmem::find_iter(&bytes, b"marker-1111"));
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| file.write_all_at(b"9", at as u64 + 8).unwrap());
}

#[test]
fn a_changed_byte_in_the_job_cache_is_never_served() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _web = fleet.minion("web", &[&master], json!({}));
    let ran = master.brine(&["--show-jid", "--out=json", "web", "cmd.run", MARKED]).ok();
    let jid = ran.stderr.trim().strip_prefix("jid: ").unwrap();
    change_digit(&master.data_dir().join("banks/jobs.redb"));
    // The answer is right for as long as the master has the page in memory.
    let refused = wait_for("the page to be read again", || {
        master.brine(&["web", "cmd.run", "printf %0900000d 0"]);
        let found = master.run(&["jobs.lookup_jid", jid]);
        assert!(found.code == 1 || found.stdout.contains("marker-1111"));
        Some(found).filter(|found| found.code == 1)
    });
    refused.fails(1, "jobs.redb").fails(1, "damaged");
}

#[test]
fn a_damaged_job_cache_is_neither_backed_up_nor_restored_and_can_be_reset() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _web = fleet.minion("web", &[&master], json!({}));
    master.job(&["web", "cmd.run", MARKED]);
    let backup = fleet.dir().join("backup");
    master.answer(&["backup.create", backup.to_str().unwrap()]);
    change_digit(&master.data_dir().join("banks/jobs.redb"));

    master.run(&["backup.create"]).fails(1, "jobs.redb").fails(1, "damaged");
    assert_eq!(fs::read_dir(master.data_dir().join("backups")).unwrap().count(), 0);
    let problems = master.answer(&["status"])["problems"].to_string();
    assert!(problems.contains("jobs.redb: it is damaged"), "{problems}");
    master.brine(&["web", "test.ping"]).fails(1, "jobs.redb");

    master.kill();
    change_digit(&backup.join("data/banks/jobs.redb"));
    let restore = master.client("brine-master", &["--restore", backup.to_str().unwrap()]);
    restore.fails(1, "the backup is damaged").fails(1, "jobs.redb");
    master.client("brine-master", &[]).fails(1, "jobs.redb");
    assert!(master.client("brine-master", &["--reset", "jobs"]).ok().stdout.contains("replaced-"));
    master.start();
    wait_until("the minion", || master.brine(&["web", "test.ping"]).code == 0);
}

#[test]
fn a_backup_is_refused_while_a_chunk_is_damaged_and_the_chunk_is_sent_again() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _web = fleet.minion("web", &[&master], vms(&fleet, 30_000));
    master.wait_for_count(json!({"vm": 30_000}));
    let mut chunks = fs::read_dir(master.data_dir().join("registry/chunks")).unwrap();
    let chunk = fs::File::options().write(true).open(chunks.next().unwrap().unwrap().path());
    chunk.unwrap().write_all_at(b"damage", 100).unwrap();
    master.run(&["backup.create"]).fails(1, "has a damaged chunk");
    wait_until("a backup", || master.run(&["backup.create"]).code == 0);
    fs::remove_file(chunks.next().unwrap().unwrap().path()).unwrap();
    master.run(&["backup.create"]).fails(1, "has a damaged chunk");
    wait_until("a backup", || master.run(&["backup.create"]).code == 0);
}

#[test]
fn an_event_is_not_acknowledged_once_the_data_is_gone() {
    let empty = |data: &Path| {
        fs::remove_dir_all(data).unwrap();
        fs::create_dir(data).unwrap();
    };
    let truncate = |data: &Path| fs::write(data.join("events/events.redb"), "").unwrap();
    for destroy in [&empty as &dyn Fn(&Path), &truncate] {
        let fleet = Fleet::new();
        let mut master = fleet.master("m1", json!({"http_listen": fleet.free_address()}));
        let web = fleet.minion("web", &[&master], json!({}));
        destroy(&master.data_dir());
        for n in ["n=1", "n=2"] {
            web.call(&["event.send", "app/x", n]).fails(1, "it is queued");
        }
        assert!(http(&master, "GET /readyz").1.contains(".redb"));

        master.kill();
        fs::remove_dir_all(master.data_dir()).unwrap();
        master.start();
        wait_until("the events", || numbers(&master, "app/x") == [1, 2]);
    }
}

#[test]
fn the_leftovers_of_a_killed_backup_are_removed_at_the_next_start() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let backups = fleet.dir().join("backups");
    // A file so large that the copy is still running when the master is killed.
    fs::File::create(master.data_dir().join("large")).unwrap().set_len(2 << 30).unwrap();
    let mut backup = master.command("brine-run");
    let mut client = backup.arg("backup.create").arg(backups.join("monday")).spawn().unwrap();
    let count = || fs::read_dir(&backups).into_iter().flatten().count();
    wait_until("the backup to begin", || count() == 1);
    master.kill();
    client.wait().unwrap();
    assert!(count() == 1 && !backups.join("monday").exists());
    master.start();
    assert_eq!(count(), 0);
}
