//! Bad sources and garbage on a port are reported, and nothing else is lost or disturbed.

use std::fs;
use std::io::{BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use brine_harness::{Fleet, Master, Minion, wait_for, wait_until};
use brine_wire::link::zmtp;
use serde_json::{Value, json};

use crate::inventories::{colours, from_file, relayed, script, status, vms, wait_for_colours};
use crate::sessions::wait_for_ping;

/// A minion with three red `vm`s from `source`, and a type `disk` that never fails.
fn minion(fleet: &Fleet, master: &Master, source: Value) -> Minion {
    fleet.write("disks", "id\n");
    let settings = json!({
        "resource_sources": {"vm": source, "disk": script(fleet, "cat disks")},
        "resource_register_chunk_size": 50, "max_resources": 1000,
    });
    let minion = fleet.minion("edge", &[master], settings);
    wait_for_colours(master, json!({"red": 3}));
    minion
}

/// Refreshes, and checks every guarantee about a failing `vm` source.
#[track_caller]
fn assert_fails(fleet: &Fleet, master: &Master, minion: &Minion, message: &[&str]) {
    let disks = master.answer(&["resource.count"])["disk"].as_u64().unwrap_or(0) + 1;
    fleet.write("disks", String::from_iter((0..disks).map(|n| format!("{{\"id\": {n}}}\n"))));
    let asker = master.run(&["resource.refresh", "edge"]).fails(1, "vm: ").stderr;
    let status = status(master, "edge", "vm");
    let (recorded, log) = (status["last_error"].as_str().unwrap(), minion.log());
    for part in message {
        assert!(recorded.contains(part), "no {part:?} in {recorded:?}");
    }
    assert!(asker.contains(recorded) && log.contains(recorded), "{recorded}\n{asker}");
    assert_eq!(master.answer(&["resource.count"]), json!({"disk": disks, "vm": 3}));
    assert_eq!(colours(master), json!({"red": 3}));
}

#[test]
fn a_bad_file_is_named_with_its_line_and_the_last_inventory_and_other_types_stay() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let file = fleet.write("vms", vms(0..3, "red"));
    let mut minion = minion(&fleet, &master, json!({"file": file}));
    let (name, good) = (file.to_str().unwrap(), vms(0..200, "blue"));
    let deep = format!(r#"{{"id": "x", "a": {}{}}}"#, "[".repeat(64), "]".repeat(64));
    for (line, message) in [
        ("{\"id\": \"x\", oops}".to_owned(), "not valid JSON"),
        ("{\"id\": \"x\"".into(), "cut short"),
        ("{\"name\": \"x\"}".into(), "no field \"id\""),
        (vms(7..8, "blue"), "\"vm-7\" is given twice, at line 8"),
        (json!({"id": "x".repeat(256)}).to_string(), "255"),
        (json!({"id": "a\u{1b}b"}).to_string(), "control"),
        (json!({"id": "x", "notes": "n".repeat(1 << 20)}).to_string(), "1 MiB"),
        (deep, "64"),
    ] {
        fleet.write("vms", good.clone() + &line);
        assert_fails(&fleet, &master, &minion, &[name, "line 201", message]);
    }
    for (content, message) in [
        ("id,colour\na,blue\n,blue\n".to_owned(), "line 3"),
        ("id,colour\na,\"blue\nb,blue\n".into(), "line 2"),
        (vms(0..1001, "blue"), "max_resources"),
        (String::new(), "it is empty"),
    ] {
        fleet.write("vms", content);
        assert_fails(&fleet, &master, &minion, &[name, message]);
    }
    fs::remove_file(&file).unwrap();
    assert_fails(&fleet, &master, &minion, &[name, "does not exist"]);
    minion.restart();
    wait_for_ping(&master, "edge");
    assert_fails(&fleet, &master, &minion, &[name, "does not exist"]);
    assert_eq!(master.job(&["vm-2", "grains.get", "colour"]), json!({"vm-2": "red"}));

    fleet.write("vms", good);
    master.answer(&["resource.refresh", "edge"]);
    assert_eq!(colours(&master), json!({"blue": 200}));
    assert_eq!(status(&master, "edge", "vm")["last_error"], json!(null));
}

#[test]
fn a_command_that_fails_or_is_killed_half_way_or_runs_too_long_loses_nothing() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    fleet.write("red", vms(0..3, "red"));
    fleet.write("blue", vms(0..200, "blue"));
    fleet.write("list", "cat red");
    let mut source = script(&fleet, ". ./list");
    let mut minion = minion(&fleet, &master, source.clone());
    for (ending, message) in [
        (
            "echo 'token expired' >&2; exit 3",
            "status 3; its standard error ends with \"token expired",
        ),
        ("printf '{\"id'; kill -9 $$", "killed by SIGKILL"),
        ("echo oops", "line 201"),
    ] {
        fleet.write("list", format!("cat blue; {ending}"));
        assert_fails(&fleet, &master, &minion, &["command sh", message]);
    }

    fleet.write("list", "cat blue; await never");
    source["timeout"] = 0.5.into();
    minion.configure(
        json!({"resource_sources": {"vm": source, "disk": script(&fleet, "cat disks")}}),
    );
    minion.restart();
    wait_for_ping(&master, "edge");
    assert_fails(&fleet, &master, &minion, &["command sh", "`timeout` raises"]);
}

#[test]
fn an_inventory_refused_by_the_master_is_reported_alike_and_its_error_is_removed_with_its_type() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"max_resources": 100}));
    let file = fleet.write("vms", vms(0..3, "red"));
    let mut minion = minion(&fleet, &master, json!({"file": file}));
    fleet.write("vms", vms(0..200, "blue"));
    assert_fails(&fleet, &master, &minion, &["raise max_resources on the master"]);
    assert!(minion.wait_for_log("on the master").contains(file.to_str().unwrap()));

    minion.configure(json!({"resource_types": "disk"}));
    minion.restart();
    master.wait_for_count(json!({"disk": 1}));
    assert_eq!(status(&master, "edge", "vm")["last_error"], json!(null));
}

#[test]
fn an_empty_array_and_a_header_alone_are_empty_inventories() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let files = ["printed", "array", "header"].map(|name| fleet.write(name, vms(0..1, name)));
    let sources = json!({
        "a": script(&fleet, "cat printed"), "b": {"file": files[1]}, "c": {"file": files[2]},
    });
    let _minion = fleet.minion("edge", &[&master], json!({"resource_sources": sources}));
    master.wait_for_count(json!({"a": 1, "b": 1, "c": 1}));
    for (name, content) in [("printed", "[]"), ("array", "[]"), ("header", "id,colour\n")] {
        fleet.write(name, content);
    }
    master.answer(&["resource.refresh", "edge"]);
    assert_eq!(master.answer(&["resource.count"]), json!({}));
}

#[test]
fn a_file_that_changes_while_it_is_read_is_read_again_and_no_mix_is_registered() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let (file, tan) = (fleet.write("vms.jsonl", vms(0..30_000, "red")), vms(0..30_001, "tan"));
    let mut minion = fleet.prepare_minion("edge", &[&master], from_file(&file));
    minion.spawn();
    let is_reading = |fd: fs::DirEntry| fs::read_link(fd.path()).is_ok_and(|open| open == file);
    wait_until("the file to be read", || {
        fs::read_dir(format!("/proc/{}/fd", minion.pid())).unwrap().flatten().any(is_reading)
            || minion.log().contains("signed on") && colours(&master) != json!({})
    });
    minion.pause();
    fs::write(&file, tan).unwrap();
    minion.resume();

    let first = wait_for("the new content", || {
        Some(colours(&master)).filter(|colours| !colours["tan"].is_null())
    });
    assert_eq!(first, json!({"tan": 30_001}));
    assert!(!minion.log().contains("failed"), "{}", minion.log());
}

/// Sends `start`, and then `endless` until the other side closes the connection.
#[track_caller]
fn assert_disconnected(address: SocketAddr, start: &[u8], endless: &[u8]) {
    let mut stream = TcpStream::connect(address).unwrap();
    let _ = stream.write_all(start);
    let block = endless.repeat((1 << 20) / endless.len());
    // The kernel's buffers absorb a few megabytes whatever the program does.
    assert!((0..256).any(|_| stream.write_all(&block).is_err()), "256 MiB were taken");
}

#[test]
fn garbage_and_endless_messages_end_only_their_own_connection_on_either_port() {
    let fleet = Fleet::new();
    let [master] = fleet.cluster(json!({}));
    let pool = master.setting("cluster_peers")[0].as_str().unwrap().parse().unwrap();
    let (mut bystander, relay) = relayed(&fleet, "web", &master, json!({}));
    bystander.start();
    wait_for_ping(&master, "web");

    let greeting = zmtp::greeting();
    let huge_frame = [&greeting[..], &[2], &u64::MAX.to_be_bytes()].concat();
    let (part, frame) = ([&[1, 200], &[0; 200][..]].concat(), zmtp::frame(&[0x55; 200]));
    for address in [master.address(), pool] {
        assert_disconnected(address, b"GET / HTTP/1.1\r\n", b"Host: brine\r\n");
        assert_disconnected(address, &huge_frame, &[0]);
        assert_disconnected(address, &greeting, &part);
        assert_disconnected(address, &greeting, &frame);
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(&[greeting.clone(), zmtp::frame(b"")].concat()).unwrap();
        assert!(BufReader::new(stream).bytes().map_while(Result::ok).count() < 4096);
    }
    assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));
    assert_eq!(relay.connections(), 1);
    assert!(master.memory("VmHWM") < 200 << 20, "it has kept what it was sent");
}

#[test]
fn a_replayed_or_altered_envelope_ends_only_its_own_session_and_has_no_effect() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let [(_edge, relay), (_web, bystander)] = ["edge", "web"].map(|id| {
        let (mut minion, relay) = relayed(&fleet, id, &master, json!({}));
        minion.start();
        wait_for_ping(&master, id);
        (minion, relay)
    });
    let replay: fn(&mut Vec<u8>) = |piece| piece.extend_from_within(..);
    let alter: fn(&mut Vec<u8>) = |piece| *piece.last_mut().unwrap() ^= 1;
    for (tag, spoil) in [("replayed", replay), ("altered", alter)] {
        let (connections, mut once) = (relay.connections(), Some(spoil));
        relay.tamper(move |piece| once.take().into_iter().for_each(|spoil| spoil(piece)));
        master.brine(&["edge", "event.send", tag, "--async"]).ok();
        wait_until("a new session", || relay.connections() > connections);
        wait_until("the event", || !master.events(tag).is_empty());
        wait_for_ping(&master, "edge");
        assert_eq!(master.events(tag).len(), 1);
    }
    assert_eq!(master.log().matches("the session of minion edge ended").count(), 2);
    assert_eq!(bystander.connections(), 1);
}
