//! Reading the master's event log, and the events that the master and the minion daemon fire.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};

use brine_harness::{Fleet, Master, spawn_tied, wait_until};
use serde_json::{Value, json};

use super::send;

fn subscribe(master: &Master, arguments: &[&str]) -> Child {
    let mut command = master.command("brine-run");
    command.arg("state.event").args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped());
    spawn_tied(command)
}

/// Waits for `count` events with this tag, and returns the named fields of all such events.
#[track_caller]
fn fields(master: &Master, tag: &str, count: usize, names: &[&str]) -> Value {
    wait_until(&format!("{count} of {tag}"), || master.events(tag).len() >= count);
    let pick =
        |(_, body): (_, Value)| Value::from_iter(names.iter().map(|name| body[name].clone()));
    master.events(tag).into_iter().map(pick).collect()
}

#[test]
fn the_log_is_read_from_any_position_and_has_no_gaps_after_a_kill() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let minion = fleet.prepare_minion("a", &[&master], json!({}));
    send(&minion, "1", &[]).ok();
    master.restart();
    send(&minion, "2", &["z=1", "a=[2]"]).ok();
    let all = master.events("*");
    assert!(all.iter().zip(1..).all(|((_, body), seq)| body["seq"] == seq), "{all:?}");

    let read = |arguments: &[&str]| master.run(&[&["state.event"], arguments].concat());
    let tags = |arguments: &[&str]| {
        let lines = read(arguments).ok().stdout;
        Vec::from_iter(lines.lines().map(|line| line.split('\t').next().unwrap().to_owned()))
    };
    let after_first = format!("since={}", master.events("app/1")[0].1["seq"]);
    assert_eq!(tags(&["app/*", "follow=False"]), ["app/1", "app/2"]);
    assert_eq!(tags(&["app/*", "since=0", "count=1"]), ["app/1"]);
    assert_eq!(tags(&["app/*", &after_first, "follow=False"]), ["app/2"]);
    assert_eq!(read(&["app/*", "since=0", "count=2", "quiet=True"]).ok().stdout, "");
    read(&["since=999"]).fails(1, "past the end");

    let pretty = read(&["app/2", "follow=False", "pretty=True"]).ok().stdout;
    assert!(pretty.starts_with("app/2\t{\n    \"_stamp\": "), "{pretty}");
    let data = "\"data\": {\n        \"a\": [\n            2\n        ],\n        \"z\": 1\n    },";
    assert!(pretty.contains(data), "{pretty}");
}

#[test]
fn a_subscriber_is_given_new_events_and_no_old_ones() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion = fleet.prepare_minion("a", &[&master], json!({}));
    send(&minion, "old", &[]).ok();
    let mut subscriber = subscribe(&master, &["app/*", "count=1"]);
    wait_until("the subscriber to have an event", || {
        send(&minion, "new", &[]).ok();
        subscriber.try_wait().unwrap().is_some()
    });
    let output = subscriber.wait_with_output().unwrap();
    let line = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && line.starts_with("app/new\t{"), "{output:?}");
    assert_eq!(line.lines().count(), 1);
}

#[test]
fn a_stalled_subscriber_blocks_nobody_and_learns_how_many_events_it_missed() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"event_log_max_bytes": 500_000}));
    let minion = fleet.prepare_minion("a", &[&master], json!({}));
    send(&minion, "first", &[]).ok();
    let mut subscriber = subscribe(&master, &["*", "since=0"]);
    let mut lines = BufReader::new(subscriber.stdout.take().unwrap()).lines().map(Result::unwrap);
    lines.next().unwrap();

    // Far more than the log, the pipe and the socket hold together.
    let large = format!("text={}", "x".repeat(120_000));
    (0..40).for_each(|_| drop(send(&minion, "large", &[&large]).ok()));
    send(&minion, "last", &[]).ok();
    let last = master.events("app/last")[0].1["seq"].as_u64().unwrap();
    let read = 2 + lines.by_ref().take_while(|line| !line.starts_with("app/last")).count() as u64;
    subscriber.kill().unwrap();
    subscriber.wait().unwrap();

    let mut said = String::new();
    subscriber.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    let counts = said.lines().filter_map(|line| line.split_once(" events have left the log"));
    let missed: u64 =
        counts.map(|(text, _)| text.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
    assert!(missed > 0 && read + missed == last, "read {read} of {last}: {said}");
    assert_eq!(master.run(&["state.event", "app/last", "follow=False"]).ok().stderr, "");
}

#[test]
fn sign_ons_and_keys_have_salts_events() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"auto_accept": false}));
    let [minion, impostor] = [(); 2].map(|()| fleet.prepare_minion("a", &[&master], json!({})));
    send(&minion, "1", &[]).fails(1, "not yet accepted");
    master.key(&["-y", "-a", "a"]).ok();
    send(&minion, "2", &[]).ok();
    send(&impostor, "3", &[]).fails(1, "denied");
    master.key(&["-y", "-d", "a"]).ok();
    send(&minion, "4", &[]).fails(1, "not yet accepted");
    master.key(&["-y", "-r", "a"]).ok();
    send(&minion, "5", &[]).fails(1, "rejected");

    let acts = |acts: &[(&str, bool)]| {
        Value::from_iter(acts.iter().map(|(act, result)| json!([act, result, "a"])))
    };
    assert_eq!(
        fields(&master, "salt/auth", 5, &["act", "result", "id"]),
        acts(&[
            ("pend", true),
            ("accept", true),
            ("denied", false),
            ("pend", true),
            ("reject", false)
        ])
    );
    let keys = fields(&master, "salt/auth", 5, &["pub"]);
    assert!(keys[0][0].is_string() && keys[0] == keys[1] && keys[0] != keys[2], "{keys}");
    assert_eq!(
        fields(&master, "salt/key", 3, &["act", "result", "id"]),
        acts(&[("accept", true), ("delete", true), ("reject", true)])
    );
}

#[test]
fn sign_ons_and_presence_are_not_logged_while_they_are_switched_off() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"auth_events": false, "loop_interval": 0.01}));
    let minion = fleet.minion("a", &[&master], json!({}));
    send(&minion, "1", &[]).ok();
    assert_eq!([master.events("salt/auth"), master.events("salt/presence/*")], [[], []]);
}

#[test]
fn presence_events_follow_the_daemons_and_not_the_calls() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"presence_events": true, "loop_interval": 0.2}));
    let changes = |count| fields(&master, "salt/presence/change", count, &["new", "lost"]);
    assert_eq!(fields(&master, "salt/presence/present", 2, &["present"])[1], json!([[]]));
    let mut a = fleet.minion("a", &[&master], json!({}));
    changes(1);
    send(&fleet.prepare_minion("caller", &[&master], json!({})), "1", &[]).ok();
    let _b = fleet.minion("b", &[&master], json!({}));
    changes(2);
    a.kill();
    assert_eq!(changes(3), json!([[["a"], []], [["b"], []], [[], ["a"]]]));
    wait_until("b alone to be present", || {
        master.events("salt/presence/present").pop().unwrap().1["present"] == json!(["b"])
    });
}

#[test]
fn each_start_of_the_daemon_is_one_event_on_each_master_even_one_that_was_away() {
    let fleet = Fleet::new();
    let mut m1 = fleet.master("m1", json!({}));
    let mut m2 = fleet.prepare_master("m2", json!({}));
    let mut minion = fleet.prepare_minion("a", &[&m1, &m2], json!({}));
    let starts = |master: &Master, count| fields(master, "salt/minion/a/start", count, &["id"]);
    minion.start();
    starts(&m1, 1);
    minion.restart();
    starts(&m1, 2);
    m1.restart();
    m2.start();
    for master in [&m1, &m2] {
        master.wait_for_answer(&["manage.up"], |up| *up == json!(["a"]));
    }
    send(&minion, "1", &[]).ok();
    for master in [&m1, &m2] {
        assert_eq!(starts(master, 2), json!([["a"], ["a"]]));
    }
    let text = m2.events("salt/minion/a/start").remove(0).1["data"].take();
    assert!(text.as_str().unwrap().starts_with("Minion a started at "), "{text}");
}
