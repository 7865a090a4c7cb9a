//! Limits on the size, depth and number of ids, resources, grains, events and arguments.

use brine_wire::codec;

use super::*;
use crate::inventories::{from_file, vms};

/// Tries to register these records as the inventory of the minion `edge`.
fn try_register(fleet: &Fleet, master: &Master, records: impl ToString) -> Outcome {
    fleet.write("vms", records.to_string());
    master.run(&["resource.refresh", "edge"])
}

#[test]
fn an_id_or_type_is_limited_to_255_bytes_without_control_characters() {
    let fleet = Fleet::with_memory_cap(CAP);
    let longest = "é".repeat(127) + "x";
    let master = fleet.master(&longest, json!({}));
    let file = fleet.write("vms", json!({"id": longest}).to_string());
    let sources = |rtype: &str| json!({"resource_sources": {rtype: {"file": file}}});
    let minion = fleet.minion(&longest, &[&master], sources(&longest));
    master.wait_for_count(json!({&longest: 1}));
    assert_eq!(master.job(&[&longest, "test.ping"]), json!({&longest: true}));
    let resource = ["-C", &format!("T@{longest}:{longest}"), "grains.get", "resource_id"];
    assert_eq!(master.job(&resource), json!({&longest: longest}));
    minion.call(&["--timeout=60", "event.send", &format!("salt/minion/{longest}/up")]).ok();

    for (name, message) in [("é".repeat(128), "the limit is 255"), ("a\tb".into(), "control")] {
        fleet.write("vms", json!({"id": name}).to_string());
        master.run(&["resource.refresh", &longest]).fails(1, message);
        let refused = [
            fleet.prepare_minion(&name, &[&master], json!({})).client("brine-minion", &[]),
            fleet.prepare_minion("b", &[&master], sources(&name)).client("brine-minion", &[]),
            fleet.prepare_master(&name, json!({})).client("brine-master", &[]),
        ];
        refused.into_iter().for_each(|outcome| drop(outcome.fails(1, message)));
    }
    assert_eq!(master.job(&resource), json!({&longest: longest}));
}

#[test]
fn a_resource_is_limited_to_1_mib_and_64_levels() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("edge", &[&master], from_file(&fleet.write("vms", "[]")));
    // The key and the lengths take eight bytes.
    let large = |bytes| json!("x".repeat(bytes - 8)).to_string();
    for (under, over, message) in [
        (large(MIB), large(MIB + 1), "1048577 bytes, and the limit is 1 MiB"),
        (nested(63), nested(64), "64 levels"),
    ] {
        try_register(&fleet, &master, format!(r#"{{"id": "vm", "a": {under}}}"#)).ok();
        try_register(&fleet, &master, format!(r#"{{"id": "vm", "a": {over}}}"#)).fails(1, message);
        let shown = master.answer(&["resource.show_grains", "vm", "vm"])["a"].to_string();
        let returned = master.job(&["vm", "grains.items"])["vm"]["a"].to_string();
        assert!(shown == under && returned == under);
    }
}

#[test]
fn grains_are_limited_to_1_mib_and_64_levels() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("edge", &[&master], json!({}));
    let known = || master.answer(&["resource.show_grains", "minion", "edge"]);
    let set = |value: &str| {
        std::fs::write(minion.dir().join("grains"), format!("a: {value}")).unwrap();
        master.brine(&["edge", "saltutil.refresh_grains"])
    };
    let own = codec::encode(&known()).len();
    let large = |bytes| json!("x".repeat(bytes - own - 7)).to_string();
    for (under, over, message) in
        [(large(MIB), large(MIB + 1), "the limit is 1 MiB"), (nested(63), nested(64), "64 levels")]
    {
        set(&under).ok();
        minion.call(&["--timeout=60", "pillar.items"]).ok();
        set(&over).fails(1, message);
        assert!(known()["a"] == under.parse::<Value>().unwrap());
        wait_for_ping(&master, "edge");
    }
}

#[test]
fn an_event_is_limited_to_1_mib_and_64_levels() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("edge", &[&master], json!({}));
    // The kernel limits one argument to 128 KiB, and each one here needs five bytes for its key and
    // length.
    let large = |bytes: usize| {
        let lengths = [60_000; 17].into_iter().chain([bytes - 17 * 60_005 - 5 - 3 - "app/a".len()]);
        Vec::from_iter(('a'..).zip(lengths).map(|(key, len)| format!("{key}={}", "x".repeat(len))))
    };
    let deep = |levels: usize| vec![format!("a={}", nested(levels - 1))];
    for (under, over, message) in [
        (large(MIB), large(MIB + 1), "1048577 bytes, and the limit is 1 MiB"),
        (deep(64), deep(65), "64 levels"),
    ] {
        for mut sender in [
            Box::new(|| minion.command("brine-call")) as Box<dyn FnMut() -> Command>,
            Box::new(|| {
                let mut job = master.command("brine");
                job.arg("edge");
                job
            }),
        ] {
            let mut send = |data| {
                Outcome::of(sender().args(["--timeout=60", "event.send", "app/a"]).args(data))
            };
            send(&over).fails(1, message);
            send(&under).ok();
        }
    }
    assert_eq!(master.events("app/*").len(), 4);
    for format in ["--out=json", "--out=yaml"] {
        master
            .run(&[format, "state.event", "app/*", "since=0", "follow=False", "pretty=True"])
            .ok();
    }
}

#[test]
fn an_argument_is_limited_to_64_levels() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("edge", &[&master], json!({}));
    let returned = master.job(&["edge", "test.arg", &nested(64)]);
    assert_eq!(returned["edge"]["args"][0].to_string(), nested(64));
    master.answer(&["jobs.list_jobs"]);
    for word in [nested(65), format!("a={}", nested(65))] {
        master.brine(&["edge", "test.arg", &word]).fails(2, "64 levels");
        master.run(&["resource.count", &word]).fails(2, "64 levels");
        minion.call(&["test.arg", &word]).fails(2, "64 levels");
    }
}

#[test]
fn max_resources_counts_all_of_a_minions_types() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({"max_resources": 100}));
    let mut settings = from_file(&fleet.write("vms", "[]"));
    (settings["max_resources"], settings["dummy_resource_count"]) = (100.into(), 1.into());
    settings["resource_types"] = json!(["vm", "dummy"]);
    let _minion = fleet.minion("edge", &[&master], settings);
    master.wait_for_count(json!({"dummy": 1}));
    try_register(&fleet, &master, vms(0..99, "red")).ok();
    try_register(&fleet, &master, vms(0..100, "red")).fails(1, "raise max_resources on the master");
    try_register(&fleet, &master, vms(0..101, "red"))
        .fails(1, "more than 100 records; raise max_resources");
    assert_eq!(master.answer(&["resource.count"]), json!({"dummy": 1, "vm": 99}));
}
