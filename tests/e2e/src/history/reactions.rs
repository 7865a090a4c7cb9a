//! Rules that react to the changes of inventories.

use super::*;

const TAG: &str = "brine/resource/*/vm/changes";

/// A rule for blue VMs, which appends each batch's size and first change to the file `runs`.
fn settings(fleet: &Fleet) -> Value {
    let words = "{{ data['changes'] | length }} {{ first['change'] }} {{ first['id'] }}";
    let rule = format!(
        "{{% set first = data['changes'][0] %}}\nnote:\n  local.cmd.run:\n    - tgt: edge\n    \
         - args:\n      - cmd: echo {words} >> {}\n",
        fleet.write("runs", "").display()
    );
    json!({"reactor": [{TAG: {"tgt": "G@colour:blue", "files": fleet.write("rule.sls", rule)}}]})
}

/// The sorted runs, once there are `count` and these masters have reacted to as many events.
#[track_caller]
fn runs(fleet: &Fleet, masters: &[&Master], count: usize) -> String {
    for master in masters {
        wait_until("the events", || master.events(TAG).len() >= count);
        master.wait_for_answer(&["status"], |status| status["events"]["reactor_lag"] == 0);
        master.wait_for_answer(&["jobs.active"], |active| *active == json!({}));
    }
    wait_for("the runs", || {
        let text = fs::read_to_string(fleet.dir().join("runs")).unwrap();
        let mut lines = Vec::from_iter(text.lines());
        lines.sort_unstable();
        (lines.len() >= count).then(|| lines.join(", "))
    })
}

#[test]
fn matching_changes_cause_one_reaction_for_each_batch_in_a_cluster() {
    let fleet = Fleet::new();
    let [m1, m2, mut m3] = fleet.cluster(settings(&fleet));
    let file = fleet.write("vms.jsonl", vms(0..600, "blue") + &vms(600..700, "red"));
    let _minion = fleet.minion("edge", &[&m1], from_file(&file));
    assert_eq!(runs(&fleet, &[&m1, &m2, &m3], 2), "100 added vm-500, 500 added vm-0");

    // A record that stops matching is a change too. The member that is down reacts late.
    m3.kill();
    register(&fleet, &m1, vms(0..599, "blue") + &vms(599..700, "green"));
    register(&fleet, &m1, vms(1..599, "blue"));
    m3.start();
    assert_eq!(
        runs(&fleet, &[&m1, &m2, &m3], 4),
        "1 changed vm-599, 1 removed vm-0, 100 added vm-500, 500 added vm-0"
    );
}

#[test]
fn a_rule_starts_when_it_is_added_and_loses_nothing_in_a_crash() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.jsonl", vms(0..1, "blue"));
    let _minion = fleet.minion("edge", &[&master], from_file(&file));
    master.wait_for_count(json!({"vm": 1}));
    master.configure(json!({"reactor": [{"salt/*": {"tgt": "*", "files": "/a.sls"}}]}));
    assert!(master.reload().contains("takes a tgt"));
    master.configure(settings(&fleet));
    master.reload();
    register(&fleet, &master, vms(0..2, "blue"));
    assert_eq!(runs(&fleet, &[&master], 1), "1 added vm-1");

    // The master is killed while it compares these.
    register(&fleet, &master, vms(0..3, "blue") + &vms(3..40_000, "red"));
    master.kill();
    master.start();
    register(&fleet, &master, vms(1..3, "blue"));
    assert_eq!(runs(&fleet, &[&master], 3), "1 added vm-1, 1 added vm-2, 1 removed vm-0");
}
