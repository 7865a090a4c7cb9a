//! Banks in a cluster: which members store the rows under each route, and what each member answers.

use std::fs;
use std::process::Command;

use brine_harness::{Fleet, Master, Minion, Outcome, wait_for_equal_digests, wait_until};
use serde_json::{Map, Value, json};

const IDS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

fn routed(route: &str) -> Value {
    json!({"cluster_cache_routing": {"mine": route}, "cluster_cache_replicate_batch_size": 3})
}

fn send(minion: &Minion, word: &str) {
    minion.answer(&["mine.send", "word", "mine_function=test.echo", word]);
}

/// Minions without a daemon, each of which has sent its id to the mine at one master.
fn writers(fleet: &Fleet, master: &Master) -> [Minion; 8] {
    let minions = IDS.map(|id| fleet.prepare_minion(id, &[master], json!({})));
    minions.iter().for_each(|minion| send(minion, minion.id()));
    minions
}

/// The expected mine: each id maps to itself, except as overridden by `changes`. Null removes an
/// id.
fn words(changes: Value) -> Value {
    let mut words = Map::from_iter(IDS.map(|id| (id.into(), id.into())));
    words.extend(changes.as_object().unwrap().clone());
    words.retain(|_, word| !word.is_null());
    words.into()
}

fn switch_master(minion: &mut Minion, master: &Master) {
    minion.configure(json!({"master": [master.address()]}));
}

fn read(minion: &mut Minion, master: &Master) -> Value {
    switch_master(minion, master);
    minion.answer(&["mine.get", "*", "word"])
}

fn rows(master: &Master) -> u64 {
    master.answer(&["cluster.status"])["banks"]["mine"]["rows"].as_u64().unwrap()
}

#[track_caller]
fn wait_for_rows(masters: &[&Master], total: u64) {
    wait_for_equal_digests(masters);
    let held = || masters.iter().map(|master| rows(master)).sum::<u64>();
    wait_until(&format!("the masters to hold {total} rows"), || held() == total);
}

fn wait_until_ready(master: &Master) {
    master.wait_for_answer(&["cluster.members"], |members| members["ready"] == true);
}

fn any_member_gives_the_whole_mine(route: &str, copies: u64) {
    let fleet = Fleet::new();
    let [m1, m2, m3] = fleet.cluster(routed(route));
    let (all, [mut a, mut b, mut c, ..]) = ([&m1, &m2, &m3], writers(&fleet, &m1));
    wait_for_rows(&all, 8 * copies);
    for master in all {
        assert_eq!(read(&mut a, master), words(json!({})));
    }

    for (master, word) in all.into_iter().zip(["one", "two", "three"]) {
        switch_master(&mut b, master);
        send(&b, word);
        assert_eq!(read(&mut a, master), words(json!({"b": word})));
    }
    fs::remove_dir_all(c.data_dir().join("mine")).unwrap();
    switch_master(&mut c, &m2);
    c.answer(&["mine.flush"]);
    assert_eq!(read(&mut a, &m2), words(json!({"b": "three", "c": null})));

    m3.key(&["-y", "-d", "[b-g]"]).ok();
    assert_eq!(read(&mut a, &m1), json!({"a": "a", "h": "h"}));
    wait_for_rows(&all, 2 * copies);
}

#[test]
fn a_replicated_mine_is_on_every_member() {
    any_member_gives_the_whole_mine("replicate", 3);
}

#[test]
fn a_mine_on_the_ring_is_on_two_members_and_is_read_whole_at_any() {
    any_member_gives_the_whole_mine("ring", 2);
}

#[test]
fn a_mine_that_is_not_routed_stays_where_it_was_sent_and_is_read_whole_at_any() {
    any_member_gives_the_whole_mine("none", 1);
}

#[test]
fn without_a_route_a_member_that_is_down_makes_a_read_fail() {
    let fleet = Fleet::new();
    let [m1, mut m2] = fleet.cluster(routed("none"));
    let minion = fleet.prepare_minion("a", &[&m1], json!({}));
    send(&minion, "a");
    m2.kill();
    minion.call(&["mine.get", "*", "word"]).fails(1, "only on unreachable masters: m2");
}

#[test]
fn the_ring_answers_with_one_member_away_fails_with_two_and_hands_over_what_they_missed() {
    let fleet = Fleet::new();
    let [m1, mut m2, mut m3] = fleet.cluster(routed("ring"));
    let mut minions = writers(&fleet, &m1);
    wait_for_rows(&[&m1, &m2, &m3], 16);
    let share = rows(&m1);
    assert!(share < 8, "m1 must own only some of these minions");

    m2.kill();
    assert_eq!(read(&mut minions[0], &m1), words(json!({})));
    m3.kill();
    minions[0].call(&["mine.get", "*", "word"]).fails(1, "unreachable masters: m2, m3");
    minions.iter().for_each(|minion| send(minion, "new"));
    let status = m1.answer(&["cluster.status"]);
    assert_eq!(status["banks"]["mine"]["rows"], 8);
    assert_eq!(status["peers"]["m2"]["connected"], false);
    assert_ne!(status["peers"]["m2"]["lag"]["mine"], 0);

    m2.start();
    m3.start();
    wait_for_rows(&[&m1, &m2, &m3], 16);
    assert_eq!(rows(&m1), share);
    drop(m1);
    let expected = Map::from_iter(IDS.map(|id| (id.into(), "new".into())));
    assert_eq!(read(&mut minions[0], &m2), Value::from(expected));
}

#[test]
fn a_restored_disk_resurrects_nothing_and_restored_and_wiped_disks_are_repaired() {
    for (route, copies) in [("replicate", 3), ("ring", 2)] {
        let fleet = Fleet::new();
        let [m1, mut m2, mut m3] = fleet.cluster(routed(route));
        let [mut a, b, c, ..] = writers(&fleet, &m1);
        wait_for_rows(&[&m1, &m2, &m3], 8 * copies);
        let (banks, backup) = (m3.data_dir().join("banks"), fleet.dir().join("backup"));
        m3.kill();
        Outcome::of(Command::new("cp").arg("-a").args([&banks, &backup])).ok();
        m3.start();
        wait_until_ready(&m3);

        send(&b, "new");
        c.answer(&["mine.delete", "word"]);
        m1.key(&["-y", "-d", "[e-h]"]).ok();
        wait_for_rows(&[&m1, &m2, &m3], 4 * copies);

        m3.kill();
        fs::remove_dir_all(&banks).and_then(|()| fs::rename(&backup, &banks)).unwrap();
        m3.start();
        let left = json!({"a": "a", "b": "new", "d": "d"});
        assert_eq!(read(&mut a, &m3), left);
        wait_for_rows(&[&m1, &m2, &m3], 4 * copies);
        m2.kill();
        fs::remove_dir_all(m2.data_dir()).unwrap();
        m2.start();
        wait_until_ready(&m2);
        wait_for_rows(&[&m1, &m2, &m3], 4 * copies);
        drop(m1);
        for master in [&m2, &m3] {
            assert_eq!(read(&mut a, master), left);
        }
    }
}

#[test]
fn with_one_replica_members_come_and_go_and_only_their_share_moves() {
    let fleet = Fleet::new();
    let mut settings = routed("ring");
    settings["cluster_ring_replicas"] = 1.into();
    let [mut m1, mut m2, mut m3] = fleet.prepare_cluster(settings);
    let peers = m1.setting("cluster_peers").as_array().unwrap().clone();
    for initial_member in [&mut m1, &mut m2] {
        initial_member.configure(json!({"cluster_peers": peers[..2]}));
        initial_member.start();
    }
    [&m1, &m2].into_iter().for_each(wait_until_ready);
    let [mut a, ..] = writers(&fleet, &m1);
    wait_for_rows(&[&m1, &m2], 8);
    let before = [&m1, &m2].map(rows);

    m3.start();
    m1.answer(&["cluster.add", peers[2].as_str().unwrap()]);
    wait_for_rows(&[&m1, &m2, &m3], 8);
    assert!(rows(&m1) <= before[0] && rows(&m2) <= before[1] && rows(&m3) > 0);
    assert_eq!(read(&mut a, &m3), words(json!({})));

    m1.answer(&["cluster.remove", "m3"]);
    m2.answer(&["cluster.remove", "m2"]);
    drop((m2, m3));
    m1.wait_for_answer(&["cluster.members"], |members| members["planned"] == 1);
    assert_eq!(read(&mut a, &m1), words(json!({})));
}

#[test]
fn a_member_with_other_routes_is_named_and_no_answer_is_given_until_they_agree() {
    let fleet = Fleet::new();
    let [mut m1, mut m2, mut m3] = fleet.cluster(routed("replicate"));
    let [mut a, ..] = writers(&fleet, &m1);
    m3.configure(routed("ring"));
    m3.restart();
    let how = "routes mine by ring with cluster_ring_replicas 2, and this master by replicate";
    m1.wait_for_log(how);
    m3.wait_for_log("routes mine by replicate");
    for runner in ["cluster.members", "cluster.status"] {
        m1.wait_for_answer(&[runner], |answer| answer.to_string().contains(how));
    }
    a.call(&["mine.get", "*", "word"]).fails(1, &format!("m3 {how}"));
    send(&a, "meanwhile");

    for master in [&mut m1, &mut m2] {
        master.configure(routed("ring"));
        master.restart();
    }
    wait_for_rows(&[&m1, &m2, &m3], 16);
    assert_eq!(read(&mut a, &m3), words(json!({"a": "meanwhile"})));
}

#[test]
fn an_invalid_route_fails_startup_with_the_reason() {
    let fleet = Fleet::new();
    let routes = |routes| json!({"cluster_cache_routing": routes});
    for (settings, why) in [
        (routes(json!({"job": "ring"})), "routing.job: there is no such bank; the banks are"),
        (routes(json!({"keys": "ring"})), "routing.keys: Raft replicates this"),
        (routes(json!({"grains": "none"})), "routing.grains: every master needs this bank"),
        (routes(json!({"resource_grains": "none"})), "use replicate or ring"),
        (routes(json!({"mine": "shard"})), "shard"),
        (json!({"cluster_ring_replicas": 0}), "cluster_ring_replicas: it must be 1 or more"),
        (json!({"cluster_cache_replicate_batch_size": 0}), "it must be from 1 to 10000"),
    ] {
        fleet.prepare_master("m1", settings).client("brine-master", &[]).fails(1, why);
    }
}

#[test]
fn under_each_route_any_member_reads_a_job_that_takes_several_batches() {
    for route in ["replicate", "ring", "none"] {
        let fleet = Fleet::new();
        let mut settings = routed("replicate");
        settings["cluster_cache_routing"]["jobs"] = route.into();
        let [m1, m2, m3] = fleet.cluster(settings);
        let _minion = fleet.minion("a", &[&m1], json!({}));
        let value = "x".repeat(5 << 20);
        m1.job(&["a", "cmd.run", &format!("cat {}", fleet.write("value", &value).display())]);
        for master in [&m2, &m3] {
            let list = ["jobs.list_jobs", "search_function=cmd.run"];
            let jobs = master.wait_for_answer(&list, |jobs| *jobs != json!({}));
            let jid = jobs.as_object().unwrap().keys().next().unwrap();
            assert!(master.answer(&["jobs.lookup_jid", jid]) == json!({"a": value}), "{route}");
        }
        wait_for_equal_digests(&[&m1, &m2, &m3]);
    }
}

#[test]
fn a_job_that_has_expired_is_not_taken_from_a_master_that_still_has_it() {
    let fleet = Fleet::new();
    let [mut m1, mut m2] = fleet.cluster(json!({}));
    let _minion = fleet.minion("a", &[&m1], json!({}));
    m1.job(&["a", "test.ping"]);
    assert_ne!(wait_for_equal_digests(&[&m1, &m2])["jobs"]["rows"], 0);
    m2.kill();
    m1.configure(json!({"keep_jobs_seconds": 1}));
    m1.restart();
    m1.wait_for_answer(&["cluster.status"], |status| status["banks"]["jobs"]["rows"] == 0);

    m2.start();
    let is_compared = |status: &Value| status["peers"]["m1"]["lag"]["jobs"] == 0;
    assert_ne!(m2.wait_for_answer(&["cluster.status"], is_compared)["banks"]["jobs"]["rows"], 0);
    assert_eq!(m1.answer(&["cluster.status"])["banks"]["jobs"]["rows"], 0);
    assert_eq!(m1.answer(&["jobs.list_jobs"]), json!({}));
}
