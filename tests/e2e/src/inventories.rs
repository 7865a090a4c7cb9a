//! Helpers for registration tests: inventory sources, and queries of the master's state.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use brine_harness::{Fleet, Master, Minion, Relay, wait_for};
use serde_json::{Value, json};

/// JSON Lines records `vm-N`. The serials do not compress, so the size on the wire is proportional
/// to the count.
pub(crate) fn vms(numbers: Range<u32>, colour: &str) -> String {
    let line = |n: u32| {
        let serial = blake3::hash(&n.to_le_bytes()).to_string();
        format!("{}\n", json!({"id": format!("vm-{n}"), "colour": colour, "serial": serial}))
    };
    numbers.map(line).collect()
}

/// The settings of a minion whose type `vm` comes from this file.
pub(crate) fn from_file(file: &Path) -> Value {
    json!({"resource_sources": {"vm": {"file": file}}})
}

/// A source that runs a script in the fleet's directory. In the script, `await NAME` waits until
/// the file NAME exists.
pub(crate) fn script(fleet: &Fleet, script: &str) -> Value {
    let prelude = r#"cd "$0"; await() { until [ -e "$1" ]; do sleep 0.05; done; }"#;
    json!({"command": ["sh", "-c", format!("{prelude}; {script}"), fleet.dir()]})
}

/// Configures, without starting it, a minion that reaches its master through a relay.
pub(crate) fn relayed(
    fleet: &Fleet,
    id: &str,
    master: &Master,
    settings: Value,
) -> (Minion, Relay) {
    let relay = Relay::new(fleet.free_address(), master.address());
    let mut minion = fleet.prepare_minion(id, &[], settings);
    minion.configure(json!({"master": relay.address()}));
    (minion, relay)
}

/// One scope's entry in `resource.status`.
pub(crate) fn status(master: &Master, minion: &str, rtype: &str) -> Value {
    master.answer(&["resource.status"])[minion][rtype].take()
}

/// Waits until a registration in progress has delivered at least `count` records.
#[track_caller]
pub(crate) fn wait_for_window(master: &Master, minion: &str, rtype: &str, count: u64) -> Value {
    wait_for("a window", || {
        let window = status(master, minion, rtype)["window"].take();
        (window["count"].as_u64() >= Some(count)).then_some(window)
    })
}

/// How many resources have each colour.
pub(crate) fn colours(master: &Master) -> Value {
    master.answer(&["resource.count", "by=colour"])
}

#[track_caller]
pub(crate) fn wait_for_colours(master: &Master, colours: Value) {
    master.wait_for_answer(&["resource.count", "by=colour"], |answer| *answer == colours);
}

/// The chunks that are large enough to be stored as separate files.
pub(crate) fn chunk_files(master: &Master) -> Vec<PathBuf> {
    let entries = fs::read_dir(master.data_dir().join("registry/chunks")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Flips a bit in the middle of a file.
pub(crate) fn corrupt_file(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(file, bytes).unwrap();
}
