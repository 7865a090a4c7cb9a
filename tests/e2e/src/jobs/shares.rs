//! Batch percentages and subsets count only the targets that can run the function.

use std::collections::BTreeSet;

use super::*;

/// Supports only `test.ping` and `vm.poke`. Requests that arrive close together are answered as a
/// group.
const DRIVER: &str = r#"
import json, os, select
buffer = b""
while data := os.read(0, 65536):
    buffer += data
    while select.select([0], [], [], 0.05)[0] and (data := os.read(0, 65536)):
        buffer += data
    *lines, buffer = buffer.split(b"\n")
    for request in map(json.loads, lines):
        answer = {"return": len(lines)} if request["function"] in ("test.ping", "vm.poke") else {"unsupported": True}
        print(json.dumps({"number": request["number"], **answer}), flush=True)
"#;

/// Six minions, the first with 40 resources whose driver does not list its functions.
fn mixed_fleet(fleet: &Fleet, master: &Master) -> Vec<Minion> {
    let vms = String::from_iter((0..40).map(|n| format!("{}\n", json!({"id": format!("vm{n}")}))));
    let driver = json!(["python3", fleet.write("driver.py", DRIVER)]);
    let source = json!({"vm": {"file": fleet.write("vms.jsonl", vms), "driver": driver}});
    let settings = |n| if n == 0 { json!({"resource_sources": source}) } else { json!({}) };
    let minions = (0..6).map(|n| fleet.minion(&format!("web{n}"), &[master], settings(n)));
    let minions = minions.collect();
    master.wait_for_count(json!({"vm": 40}));
    minions
}

#[test]
fn a_batch_percentage_excludes_skipped_and_disconnected_targets() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut minions = mixed_fleet(&fleet, &master);
    let running_at_first = |share: &str, name: &str| {
        let gate = Gate::new(&fleet, name);
        let jid = start(&master, &["-b", share, "w* or v*", "-C", "cmd.run", &gate.command()]);
        let job = master.wait_for_answer(&["jobs.list_job", &jid], |job| {
            job["Counts"]["skipped"] == 40 && job["Counts"]["running"].is_u64()
        });
        // Once a later job has returned, the minions have claimed everything that was dispatched.
        master.brine(&["web*", "test.ping"]);
        let running = master.answer(&["jobs.list_job", &jid])["Counts"]["running"].take();
        gate.open();
        master.wait_for_answer(&["jobs.active"], |jobs| *jobs == json!({}));
        assert!(job["Counts"]["waiting"].is_u64(), "{job}");
        running
    };
    assert_eq!(running_at_first("25%", "quarter"), 1);
    assert_eq!(running_at_first("50%", "half"), 3);
    minions[4..].iter_mut().for_each(|minion| stop(minion, &master));
    assert_eq!(running_at_first("50%", "fewer"), 2);

    let groups = master.job(&["-b", "25%", "vm*", "test.ping"]);
    let sizes = Vec::from_iter(groups.as_object().unwrap().values().map(|it| it.as_u64().unwrap()));
    assert!(sizes.len() == 40 && (2..=10).contains(sizes.iter().max().unwrap()), "{groups}");
    // The minions do not have the function, so the percentage applies only to the four resources.
    let poked =
        master.brine(&["-b", "50%", "--static", "--out=json", "-C", "web* or vm[0-3]", "vm.poke"]);
    let poked = poked.fails(1, "is not available").json();
    assert!((0..4).all(|n| poked[format!("vm{n}")] == 1), "{poked}");
}

#[test]
fn a_subset_replaces_skipped_targets_and_draws_from_all_that_can_run() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minions = mixed_fleet(&fleet, &master);
    let ids = |arguments: &[&str]| {
        Vec::from_iter(master.job(arguments).as_object().unwrap().keys().cloned())
    };
    let mut pinged = BTreeSet::new();
    for _ in 0..8 {
        let ran = ids(&["--subset=2", "*", "cmd.run", "true"]);
        assert!(ran.len() == 2 && ran.iter().all(|id| id.starts_with("web")), "{ran:?}");
        let some = ids(&["--subset=2", "*", "test.ping"]);
        assert_eq!(some.len(), 2);
        pinged.extend(some);
        let poked = ids(&["--subset=20", "*", "vm.poke"]);
        assert!(poked.len() == 20 && poked.iter().all(|id| id.starts_with("vm")), "{poked:?}");
    }
    assert!(pinged.iter().any(|id| id.starts_with("vm")), "{pinged:?}");
    assert_eq!(ids(&["--subset=10", "-b", "50%", "*", "cmd.run", "true"]).len(), 6);
}
