//! Each event reaches each master exactly once, despite failures.

mod log;
pub(crate) mod sharing;
pub(crate) mod storm;

use std::path::Path;
use std::process::Command;

use brine_harness::{Fleet, Master, Minion, Outcome, Relay, wait_until};
use serde_json::{Value, json};

/// The tags of a master's `app/` events, without that prefix.
#[track_caller]
pub(crate) fn logged(master: &Master) -> Vec<String> {
    master.events("app/*").into_iter().map(|(tag, _)| tag["app/".len()..].to_owned()).collect()
}

/// Waits for the last of these `app/` events, and asserts that there are no others.
#[track_caller]
pub(crate) fn wait_for_tags(master: &Master, tags: &[&str]) {
    let last = tags.last().expect("there is an event to wait for").to_string();
    wait_until(&format!("{} to log app/{last}", master.id()), || logged(master).contains(&last));
    assert_eq!(logged(master), tags, "at {}", master.id());
}

/// Sends `app/TAG`, with a timeout long enough for a busy machine.
pub(crate) fn send(minion: &Minion, tag: &str, more: &[&str]) -> Outcome {
    minion.call(&[&["--timeout=60", "event.send", &format!("app/{tag}")], more].concat())
}

/// Copies a directory's contents into another, as a disk image would.
pub(crate) fn copy(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    Outcome::of(Command::new("cp").arg("-a").arg(from.join(".")).arg(to)).ok();
}

/// Takes a cold backup, and returns a closure that stops the master and restores it.
pub(crate) fn back_up(fleet: &Fleet, master: &mut Master) -> impl Fn(&mut Master) + use<> {
    let backup = fleet.dir().join(format!("backup-{}", master.id()));
    master.kill();
    copy(&master.data_dir(), &backup);
    // As with a snapshot of the whole disk, the master cannot tell that it was restored.
    std::fs::remove_file(backup.join("stamp")).unwrap();
    master.start();
    move |master| {
        master.kill();
        std::fs::remove_dir_all(master.data_dir()).unwrap();
        copy(&backup, &master.data_dir());
    }
}

/// The count of each gap that a master has logged.
pub(crate) fn gaps(master: &Master) -> Vec<Value> {
    let events = master.events("brine/outbox/*/gap");
    events.into_iter().map(|(_, mut body)| body["count"].take()).collect()
}

fn data(master: &Master) -> Vec<Value> {
    master.events("app/*").into_iter().map(|(_, mut body)| body["data"].take()).collect()
}

#[test]
fn a_call_and_a_job_each_put_one_event_in_each_log_and_the_daemon_keeps_its_sessions() {
    let fleet = Fleet::new();
    let [m1, m2] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let minion = fleet.minion("a", &[&m1, &m2], json!({}));
    assert_eq!(send(&minion, "call", &["n=1"]).ok().stderr, "");
    assert_eq!(m1.job(&["a", "event.send", "app/job", "n=2"]), json!({"a": true}));
    for master in [&m1, &m2] {
        wait_for_tags(master, &["call", "job"]);
        assert_eq!(data(master), [json!({"n": 1}), json!({"n": 2})]);
    }
    let [here, there] = [&m1, &m2].map(|master| master.events("app/call").remove(0).1);
    assert_eq!([&here["id"], &here["tag"]], ["a", "app/call"]);
    assert!(here["_stamp"].is_string() && here["event_id"].is_string(), "{here}");
    assert_eq!(here["event_id"], there["event_id"]);
    assert!(!minion.log().contains("lost the master"));
}

#[test]
fn the_functions_take_salts_arguments() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion =
        fleet.prepare_minion("a", &[&master], json!({"grains": {"role": "web"}, "saltenv": "dev"}));
    send(&minion, "data", &["{size: 2}", "name=x"]).ok();
    send(&minion, "grains", &["with_grains=[role]"]).ok();
    send(&minion, "opts", &["with_env_opts=True"]).ok();
    let with_env = ["--timeout=60", "event.send", "app/env", "with_env=[COLOUR]"];
    Outcome::of(minion.command("brine-call").env("COLOUR", "red").args(with_env)).ok();
    minion.call(&["--timeout=60", "event.fire_master", "plain text", "app/fired"]).ok();
    let expected = [
        json!({"size": 2, "name": "x"}),
        json!({"grains": {"role": "web"}}),
        json!({"saltenv": "dev", "pillarenv": null}),
        json!({"environ": {"COLOUR": "red"}}),
        json!("plain text"),
    ];
    assert_eq!(data(&master), expected);
}

#[test]
fn a_master_that_is_dead_hung_or_refusing_is_named_and_gets_its_events_from_the_next_call() {
    let fleet = Fleet::new();
    let [live, mut dead, hung] = ["live", "dead", "hung"].map(|id| fleet.master(id, json!({})));
    let strict = fleet.master("strict", json!({"auto_accept": false}));
    let minion = fleet.prepare_minion("a", &[&dead, &hung, &strict, &live], json!({}));
    dead.kill();
    hung.pause();

    let mut call = minion.command("brine-call");
    call.args(["--timeout=600", "event.send", "app/1"]).stderr(std::process::Stdio::null());
    let mut call = brine_harness::spawn_tied(call);
    wait_for_tags(&live, &["1"]);
    assert!(call.try_wait().unwrap().is_none(), "it was not waiting for the hung master");
    call.kill().unwrap();
    call.wait().unwrap();

    let said = minion.call(&["event.send", "app/2"]).ok().stderr;
    for (master, why) in [(&dead, "refused"), (&hung, "within 2s"), (&strict, "not yet accepted")] {
        let named = format!("still queued for the master at {}", master.address());
        assert!(said.lines().any(|line| line.contains(&named) && line.contains(why)), "{said}");
    }
    assert!(!said.contains(&live.address().to_string()), "{said}");

    dead.start();
    hung.resume();
    strict.key(&["-y", "-a", "a"]).ok();
    assert_eq!(send(&minion, "3", &[]).ok().stderr, "");
    for master in [&live, &dead, &hung, &strict] {
        assert_eq!(logged(master), ["1", "2", "3"]);
    }
}

#[test]
fn an_unresolvable_name_blocks_no_other_master() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    // The empty label makes the lookup fail without querying any server.
    let minion = fleet.minion("a", &[&master], json!({"master": ["no..name", master.address()]}));
    let said = send(&minion, "1", &[]).ok().stderr;
    assert!(said.contains("master at no..name:4506: the name cannot be resolved"), "{said}");
    assert_eq!(logged(&master), ["1"]);
}

#[test]
fn a_call_that_reaches_no_master_fails_and_the_daemon_delivers_its_event_even_after_a_kill() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let mut minion = fleet.prepare_minion("a", &[&master], json!({}));
    minion.start();
    send(&minion, "1", &[]).fails(1, "it is queued");
    minion.kill();
    master.start();
    minion.start();
    wait_for_tags(&master, &["1"]);
}

#[test]
fn an_event_whose_acknowledgement_is_lost_is_logged_once() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let relay = Relay::new(fleet.free_address(), master.address());
    let settings = json!({"master": relay.address(), "heartbeat_interval": 60});
    let mut minion = fleet.minion("a", &[&master], settings);
    relay.hold_down_after(0);
    // The call cannot sign on, so the daemon sends the event.
    minion.call(&["--timeout=0.1", "event.send", "app/1"]).fails(1, "it is queued");
    wait_for_tags(&master, &["1"]);
    minion.kill();
    relay.cut();
    master.restart();
    relay.heal();
    send(&minion, "2", &[]).ok();
    assert_eq!(logged(&master), ["1", "2"]);
}

#[test]
fn a_minion_that_is_restored_from_an_image_loses_and_repeats_nothing() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let minion = fleet.prepare_minion("a", &[&master], json!({}));
    send(&minion, "queued", &[]).fails(1, "it is queued");
    let image = fleet.dir().join("image");
    copy(&minion.data_dir(), &image);
    master.start();
    send(&minion, "before", &[]).ok();
    std::fs::remove_dir_all(minion.data_dir()).unwrap();
    copy(&image, &minion.data_dir());
    assert!(send(&minion, "after", &[]).ok().stderr.contains("restored or cloned"));
    assert_eq!(logged(&master), ["queued", "before", "after"]);
}

#[test]
fn a_master_that_is_restored_from_a_backup_logs_a_gap_for_what_it_had_acknowledged() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let [known, new] = ["known", "new"].map(|id| fleet.prepare_minion(id, &[&master], json!({})));
    send(&known, "1", &[]).ok();
    let restore = back_up(&fleet, &mut master);
    for minion in [&known, &known, &new] {
        send(minion, "lost", &[]).ok();
    }
    restore(&mut master);
    master.start();
    for (minion, tag) in [(&known, "2"), (&new, "3"), (&known, "4")] {
        send(minion, tag, &[]).ok();
    }
    assert_eq!(logged(&master), ["1", "2", "3", "4"]);
    assert_eq!(gaps(&master), [2, 1]);
}

#[test]
fn a_retry_with_an_event_id_is_harmless() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let minion = fleet.prepare_minion("a", &[&master], json!({}));
    send(&minion, "1", &["event_id=deploy-7"]).fails(1, "it is queued");
    master.start();
    for (tag, key) in [("1", "deploy-7"), ("1", "deploy-7"), ("2", "deploy-8")] {
        send(&minion, tag, &[&format!("event_id={key}")]).ok();
    }
    assert_eq!(logged(&master), ["1", "2"]);
}

#[test]
fn an_event_for_one_master_goes_to_one_that_is_up_and_never_to_another() {
    let fleet = Fleet::new();
    let [mut m1, m2] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let minion = fleet.minion("a", &[&m1, &m2], json!({}));
    m1.kill();
    send(&minion, "away", &["masters=one"]).ok();
    m1.start();
    send(&minion, "either", &["masters=one"]).ok();
    send(&minion, "all", &[]).ok();
    assert_eq!(logged(&m2)[0], "away");
    let mut both = [logged(&m1), logged(&m2)].concat();
    both.sort();
    assert_eq!(both, ["all", "all", "away", "either"]);
}

#[test]
fn a_minion_can_use_only_its_own_reserved_tags_and_cannot_impersonate_another() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion = fleet.prepare_minion("a", &[&master], json!({}));
    for tag in ["salt/auth", "salt/job/1/ret/a", "salt/minion/b/start", "brine/log/dropped"] {
        minion.call(&["event.send", tag]).fails(1, "is reserved");
    }
    minion.call(&["--timeout=60", "event.send", "salt/minion/a/ready", "id=b"]).ok();
    let events = master.events("salt/minion/*");
    let [(_, body)] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&body["id"], &body["data"]["id"]], ["a", "b"]);
}
