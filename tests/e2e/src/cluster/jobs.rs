//! A job from any master reaches a minion connected to any other, exactly once.

use std::fs;

use brine_harness::Fleet;
use serde_json::json;

use super::*;

/// Starts a job that records each run, and exits once a file `go` exists.
fn start_job(fleet: &Fleet, master: &Master, flags: &[&str]) -> String {
    let script = "echo ran >> runs; until [ -e go ]; do sleep 0.02; done; echo done";
    let cwd = format!("cwd={}", fleet.dir().display());
    let started =
        master.brine(&[flags, &["--async", "web", "cmd.run", script, &cwd]].concat()).ok();
    started.stdout.split_whitespace().last().unwrap().to_owned()
}

fn runs(fleet: &Fleet) -> usize {
    fs::read_to_string(fleet.dir().join("runs")).unwrap_or_default().lines().count()
}

#[track_caller]
fn wait_for_state(master: &Master, jid: &str, state: &str) {
    master.wait_for_answer(&["jobs.list_job", jid], |job| job["States"]["web"] == state);
}

#[test]
fn any_master_runs_jobs_on_the_minions_and_resources_of_any_other() {
    let fleet = Fleet::new();
    let [m1, m2, m3] = fleet.cluster(json!({}));
    let _web = fleet.minion("web", &[&m2], json!({"dummy_resource_count": 3000}));
    let (_db, mut gone) =
        (fleet.minion("db", &[&m2, &m3], json!({})), fleet.minion("gone", &[&m3], json!({})));
    m1.wait_for_count(json!({"dummy": 3000}));
    m1.wait_for_answer(&["manage.up"], |up| *up == json!(["db", "gone", "web"]));
    gone.kill();
    m1.wait_for_answer(&["manage.status"], |now| {
        *now == json!({"up": ["db", "web"], "down": ["gone"]})
    });
    m1.brine(&["gone", "test.ping"]).fails(1, "[Not connected]");

    let returns = m1.job(&["-C", "not gone", "test.ping"]);
    assert_eq!(returns.as_object().unwrap().values().filter(|it| **it == true).count(), 3002);
    let large = "x".repeat(100_000);
    assert_eq!(m1.job(&["-L", "db,web", "test.echo", &large]), json!({"db": large, "web": large}));
    for colour in ["red", "green", "blue"] {
        m1.job(&["web", "grains.setval", "colour", colour]);
        assert_eq!(m1.preview(&["-G", &format!("colour:{colour}")]), ["web"]);
    }
}

#[test]
fn a_job_runs_once_and_returns_though_the_relaying_member_dies() {
    let fleet = Fleet::new();
    let [m1, mut m2, m3] = fleet.cluster(json!({}));
    let settings = json!({"master_type": "failover", "master": [m2.address(), m3.address()]});
    let web = fleet.minion("web", &[&m2], settings);
    wait_for_ping(&m1, &web);
    let jid = start_job(&fleet, &m1, &[]);
    wait_until("the job to run", || runs(&fleet) == 1);
    m2.kill();
    web.wait_for_log("signed on to master m3");
    fleet.write("go", "");
    wait_for_state(&m1, &jid, "returned");
    assert_eq!(runs(&fleet), 1);
}

#[test]
fn a_frozen_member_blocks_no_job_that_another_can_relay_and_its_stale_claim_is_ignored() {
    let fleet = Fleet::new();
    let [m1, m2, m3] = fleet.cluster(json!({}));
    let web = fleet.minion("web", &[&m2, &m3], json!({}));
    for (n, frozen) in [&m2, &m3].into_iter().enumerate() {
        wait_for_ping(&m1, &web);
        frozen.pause();
        let jid = start_job(&fleet, &m1, &[]);
        wait_until("the job to run", || runs(&fleet) == n + 1);
        frozen.resume();
        wait_for_ping(frozen, &web);
        let go = fleet.write("go", "");
        wait_for_state(&m1, &jid, "returned");
        fs::remove_file(go).unwrap();
    }
    assert_eq!(runs(&fleet), 2);
}

#[test]
fn a_queued_job_finds_its_minion_at_another_member_and_a_restart_there_is_reported_lost() {
    let fleet = Fleet::new();
    let [m1, m2] = fleet.cluster(json!({}));
    let mut web = fleet.minion("web", &[&m1], json!({}));
    web.kill();
    m1.wait_for_answer(&["manage.down"], |down| *down == json!(["web"]));
    let jid = start_job(&fleet, &m1, &["--queue=600", "-t", "600"]);
    web.configure(json!({"master": m2.address()}));
    web.start();
    wait_until("the job to run", || runs(&fleet) == 1);
    web.restart();
    fleet.write("go", "");
    wait_for_state(&m1, &jid, "lost");
    assert_eq!(runs(&fleet), 1);
}

#[test]
fn a_clone_at_another_member_is_rejected_until_the_original_stops() {
    let fleet = Fleet::new();
    let [m1, m2] = fleet.cluster(json!({}));
    let mut original = fleet.minion("web", &[&m1], json!({"grains": {"copy": "original"}}));
    wait_for_ping(&m2, &original);
    let mut clone = fleet.prepare_minion("web", &[&m2], json!({"grains": {"copy": "clone"}}));
    fs::create_dir_all(clone.pki_dir()).unwrap();
    fs::copy(original.pki_dir().join("minion.key"), clone.pki_dir().join("minion.key")).unwrap();
    clone.start();
    for daemon in [&original, &clone] {
        daemon.wait_for_log("two daemons have the id and key of minion web");
    }
    let answering =
        |master: &Master| master.brine(&["--out=txt", "web", "grains.get", "copy"]).stdout;
    assert_eq!([answering(&m1), answering(&m2)], ["web: original\n"; 2]);

    original.kill();
    wait_until("the clone to take over", || answering(&m1) == "web: clone\n");
    assert_eq!(m1.events("brine/minion/web/conflict").len(), 1);
}

#[test]
fn every_member_lists_every_job_and_has_its_returns_when_the_origin_is_dead() {
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster(json!({}));
    let web = fleet.minion("web", &[&m2], json!({}));
    wait_for_ping(&m1, &web);
    for n in 0..8 {
        [&m1, &m3][n % 2].job(&["web", "test.echo", &format!("number {n}")]);
    }
    m1.kill();
    for survivor in [&m2, &m3] {
        let jobs = survivor.answer(&["jobs.list_jobs", "search_function=test.echo"]);
        let returns = jobs.as_object().unwrap().keys().map(|jid| {
            survivor.wait_for_answer(&["jobs.lookup_jid", jid], |it| it["web"].is_string())["web"].take()
        });
        assert_eq!(
            Value::from_iter(returns),
            Value::from_iter((0..8).map(|n| format!("number {n}")))
        );
    }
}

#[test]
fn a_return_that_comes_after_its_master_died_is_read_on_a_survivor_and_still_reaches_that_master() {
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster(json!({}));
    let mut web = fleet.minion("web", &[&m1, &m2], json!({}));
    let jid = start_job(&fleet, &m1, &[]);
    wait_for_state(&m3, &jid, "running");
    assert!(m3.answer(&["jobs.active"])[&jid].is_object());
    m1.kill();
    wait_until("a warning", || {
        m3.run(&["jobs.list_job", &jid]).ok().stderr.contains("is unreachable")
    });
    fleet.write("go", "");
    m3.wait_for_answer(&["jobs.lookup_jid", &jid], |returns| *returns == json!({"web": "done"}));

    web.stop();
    web.configure(json!({"master": m3.address()}));
    web.start();
    m1.start();
    wait_until("the return's event", || m1.events(&format!("salt/job/{jid}/ret/web")).len() == 1);
    m2.wait_for_answer(&["jobs.active"], |active| *active == json!({}));
    assert_eq!(runs(&fleet), 1);
}

#[test]
fn the_job_of_a_master_that_is_removed_is_lost_until_its_return_comes() {
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster(json!({}));
    let web = fleet.minion("web", &[&m2], json!({}));
    wait_for_ping(&m1, &web);
    let jid = start_job(&fleet, &m1, &[]);
    wait_for_state(&m3, &jid, "running");
    m1.kill();
    m2.answer(&["cluster.remove", "m1"]);
    wait_for_state(&m3, &jid, "lost");
    assert_eq!(m3.answer(&["jobs.active"]), json!({}));
    fleet.write("go", "");
    wait_for_state(&m3, &jid, "returned");
    wait_until("the minion to let go of it", || {
        fs::read_dir(web.data_dir().join("returns")).unwrap().count() == 0
    });
    for master in [&m2, &m3] {
        wait_until("its event", || master.events(&format!("salt/job/{jid}/ret/web")).len() == 1);
    }
}

#[test]
fn a_member_whose_job_has_targets_left_to_start_is_not_removed() {
    let fleet = Fleet::new();
    let [m1, m2, _m3] = fleet.cluster(json!({}));
    fleet.minion("web", &[&m1], json!({})).kill();
    m1.wait_for_answer(&["manage.down", "timeout=1"], |down| *down == json!(["web"]));
    let jid = start_job(&fleet, &m1, &["--queue=600"]);
    m2.run(&["cluster.remove", "m1"]).fails(1, &jid).fails(1, "force=True");
    m2.answer(&["jobs.cancel", &jid]);
    m2.answer(&["cluster.remove", "m1"]);
}
