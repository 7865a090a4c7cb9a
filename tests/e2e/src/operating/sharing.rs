//! One minion cannot fill a master's disk, or evict other minions' jobs and mine data.

use super::*;

/// A scheduled job that returns `bytes` bytes every second.
fn flood(bytes: usize) -> Value {
    let command = format!("head -c {} /dev/urandom | base64 -w0", bytes / 4 * 3);
    json!({"schedule": {"flood": {"function": "cmd.run", "args": [command], "seconds": 1}}})
}

fn jid_of(master: &Master, arguments: &[&str]) -> String {
    let ran = master.brine(&[&["--show-jid", "--out=json"], arguments].concat()).ok();
    ran.stderr.trim().strip_prefix("jid: ").unwrap().to_owned()
}

fn wait_for_problem(master: &Master, text: &str) {
    master.wait_for_answer(&["status"], |it| it["problems"].to_string().contains(text));
}

#[test]
fn a_flood_of_returns_costs_the_flooder_its_jobs_and_does_not_fill_a_small_disk() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let Some(_disk) = SmallDisk::under(&master) else { return };
    master.start();
    let _quiet = fleet.minion("quiet", &[&master], json!({}));
    let early = jid_of(&master, &["quiet", "test.echo", "early"]);
    let mut settings = flood(3_000_000);
    settings["schedule"]["more"] = settings["schedule"]["flood"].clone();
    let _loud = fleet.minion("loud", &[&master], settings);

    // Together they exceed the disk's size.
    wait_until("many returns", || {
        assert_eq!(master.job(&["quiet", "test.ping"]), json!({"quiet": true}));
        master.events("salt/job/*/ret/loud").len() > 20
    });
    wait_for_problem(&master, "jobs of minion loud are removed early");
    assert_eq!(master.answer(&["status"])["process"]["writes_failed"], 0);
    assert_eq!(master.answer(&["jobs.lookup_jid", &early]), json!({"quiet": "early"}));
    master.brine(&["quiet", "cmd.run", "printf %030000000d 0"]).fails(1, "job_cache_max_bytes");
}

#[test]
fn the_members_of_a_cluster_agree_on_what_was_removed() {
    let fleet = Fleet::new();
    let masters = fleet.cluster::<3>(json!({"job_cache_max_bytes": 2_000_000}));
    let _quiet = fleet.minion("quiet", &[&masters[1]], json!({}));
    let early = jid_of(&masters[1], &["quiet", "test.echo", "early"]);
    let mut loud = fleet.minion("loud", &[&masters[0]], flood(900_000));
    wait_until("some returns", || masters[0].events("salt/job/*/ret/loud").len() > 6);
    loud.kill();
    let first = masters[0].events("salt/job/*/ret/loud")[0].1["jid"].take();
    for master in &masters {
        wait_until("the first to go", || {
            master.run(&["jobs.lookup_jid", first.as_str().unwrap()]).code == 1
        });
        assert_eq!(master.answer(&["jobs.lookup_jid", &early]), json!({"quiet": "early"}));
    }
    wait_for_equal_digests(&masters.each_ref());
}

#[test]
fn a_large_mine_is_refused_while_a_small_one_still_has_room() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"mine_max_bytes": 500_000}));
    let [large, small] = ["large", "small"].map(|id| fleet.minion(id, &[&master], json!({})));
    let send = |minion: &Minion, text: String| {
        minion.call(&["mine.send", "word", "mine_function=test.echo", &format!("text={text}")])
    };
    send(&large, "x".repeat(100_000)).fails(1, "mine_max_bytes");
    wait_for_problem(&master, "the mine of large");
    send(&small, "gold".into()).ok();
    assert_eq!(small.answer(&["mine.get", "*", "word"]), json!({"small": "gold"}));
}

#[test]
fn a_master_starts_on_a_full_disk_and_rejects_a_key_there() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let Some(disk) = SmallDisk::under(&master) else { return };
    master.start();
    let minions = ["a", "b", "c"].map(|id| fleet.minion(id, &[&master], vms(&fleet, 10)));
    for minion in &minions {
        disk.fill();
        master.restart();
        disk.fill();
        master.key(&["-y", "--include-accepted", "-r", minion.id()]).ok();
        minion.wait_for_log("rejected");
    }
    disk.fill();
    master.restart();
    assert_eq!(
        master.key(&["--out=json", "-L"]).ok().json()["minions_rejected"],
        json!(["a", "b", "c"])
    );
}

#[test]
fn one_minions_huge_return_leaves_room_for_the_others_in_that_job() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"job_cache_max_bytes": 40_000_000}));
    let [_large, _small] = [("large", "20000000"), ("small", "1000000")].map(|(id, bytes)| {
        let mut minion = fleet.prepare_minion(id, &[&master], json!({}));
        minion.set_env("BYTES", bytes);
        minion.start();
        master.wait_for_answer(&["resource.show_grains", "minion", id], Value::is_object);
        minion
    });
    let ran =
        master.brine(&["-b1", "--static", "--out=json", "*", "cmd.run", "printf %0${BYTES}d 0"]);
    let returns = ran.json();
    assert!(returns["large"].as_str().unwrap().contains("has no room for its return"));
    assert_eq!(returns["small"].as_str().unwrap().len(), 1_000_000);
}
