//! Tests each documented limit from just under and just over, with every program under a memory
//! cap.

mod messages;
mod queues;
mod records;
mod results;

use std::process::Command;

use brine_harness::*;
use serde_json::{Value, json};

use crate::sessions::wait_for_ping;

const MIB: usize = 1 << 20;

/// The memory cap of each daemon and client.
const CAP: u64 = 128 << 20;

/// The memory cap for tests with 64 MiB values.
const LARGE_CAP: u64 = 512 << 20;

/// Nested lists, in a form that is valid as both JSON and YAML.
fn nested(levels: usize) -> String {
    "[".repeat(levels) + &"]".repeat(levels)
}

#[test]
fn the_cap_holds_for_daemons_and_for_clients() {
    let fleet = Fleet::with_memory_cap(CAP);
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], json!({}));
    let [under, over] =
        [CAP / 2, CAP].map(|bytes| format!("dd if=/dev/zero of=/dev/null count=1 bs={bytes}"));
    master.brine(&["a", "cmd.run", &under]).ok();
    master.brine(&["a", "cmd.run", &over]).fails(1, "memory exhausted");
    minion.call(&["--local", "cmd.run", &over]).fails(1, "memory exhausted");
}

/// The other tests lower these settings.
#[test]
fn the_limits_that_are_settings_have_the_promised_defaults() {
    let day = 24 * 60 * 60;
    for (role, setting, default) in [
        ("master", "max_resources", 20_000_000),
        ("master", "max_pending_keys", 100_000),
        ("minion", "max_resources", 20_000_000),
        ("minion", "event_outbox_max_bytes", 256 * MIB),
        ("minion", "event_outbox_max_age", day),
        ("minion", "return_queue_max_bytes", 256 * MIB),
        ("minion", "return_queue_max_age", day),
    ] {
        let mut command = Command::new(program(&format!("brine-{role}")));
        let reference = Outcome::of(command.args(["--describe", "reference"])).ok().stdout;
        assert!(reference.contains(&format!("| `{setting}` | `{default}` |")), "{setting}");
    }
}
