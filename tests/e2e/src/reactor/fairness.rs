//! One minion's backlog of reactions does not delay other minions' reactions.

use brine_harness::{Fleet, Master, wait_until, write_tree};
use serde_json::{Value, json};

use super::runners::{COUNT, RAN, WAIT};
use super::{Runs, logged, rules, send};

/// Repeats `reaction` `count` times under distinct names.
fn repeated_reactions(count: usize, reaction: &str) -> String {
    format!("{{% for n in range({count}) %}}\nn{{{{ n }}}}{reaction}\n{{% endfor %}}")
}

fn backlog(status: &Value) -> Option<&str> {
    let mut problems = status["problems"].as_array().unwrap().iter().filter_map(Value::as_str);
    problems.find(|problem| problem.contains("the reactor has a backlog"))
}

fn open_jobs(master: &Master) -> u64 {
    master.answer(&["status"])["jobs"]["open"].as_u64().unwrap()
}

#[test]
fn two_backlogs_of_9000_jobs_are_reported_survive_a_restart_and_block_no_third_minion() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let slow = repeated_reactions(500, ": {local.test.ping: [tgt: away]}");
    let settings = rules(&fleet, &[("slow", &slow), ("app/*", &runs.rule("data.data.n", ""))]);
    let mut master = fleet.master("m1", settings);
    let [a, b, away] = ["a", "b", "away"].map(|id| fleet.prepare_minion(id, &[&master], json!({})));
    let third = fleet.minion("third", &[&master], json!({}));
    send(&away, "hello", 0);
    for n in 0..18 {
        [&a, &b].iter().for_each(|minion| send(minion, "slow", n));
    }
    wait_until("both to have their share", || open_jobs(&master) >= 2000);
    send(&third, "app/x", 1);
    runs.wait_for("1");
    master.wait_for_answer(&["status"], |status| {
        backlog(status).is_some_and(|it| it.contains("from a") && it.contains("from b"))
    });

    // The deferred events are still pending, and the third minion's reaction is not requested
    // again.
    master.stop();
    master.start();
    send(&third, "app/x", 2);
    runs.wait_for("2");
    let status = master.answer(&["status"]);
    assert!(status["events"]["reactor_lag"].as_u64() >= Some(30), "{status}");
    assert_eq!(master.answer(&["reactor.list"])[1]["reactions"], 1);
}

#[test]
fn deferred_events_all_react_once_and_the_problem_clears() {
    let fleet = Fleet::new();
    let mut settings =
        rules(&fleet, &[("slow", &repeated_reactions(600, ": {local.test.ping: [tgt: away]}"))]);
    settings["reactor_queue"] = 8.into();
    let master = fleet.master("m1", settings);
    let [a, away] = ["a", "away"].map(|id| fleet.prepare_minion(id, &[&master], json!({})));
    send(&away, "hello", 0);
    (0..3).for_each(|n| send(&a, "slow", n));
    master.wait_for_answer(&["status"], |status| backlog(status).is_some());

    master.wait_for_answer(&["status"], |status| {
        status["events"]["reactor_lag"] == 0 && status["jobs"]["open"] == 0
    });
    let status = master.answer(&["status"]);
    assert_eq!((&status["jobs"]["started"], backlog(&status)), (&json!(1800), None));
}

#[test]
fn state_runs_queued_on_one_minion_are_scheduled_fairly_by_event_origin() {
    let fleet = Fleet::new();
    let (runs, gate, srv) = (Runs::new(&fleet), fleet.write("gate", ""), fleet.dir().join("srv"));
    let (file, wait) =
        (runs.0.display(), format!("while [ -e {} ]; do sleep 0.02; done", gate.display()));
    write_tree(
        &srv,
        [("note.sls", format!("'echo {{{{ pillar.by }}}} >> {file}; {wait}': cmd.run"))],
    );
    let apply = ":\n  local.state.apply:\n    - tgt: shared\n    - args:\n      - mods: note\n      \
                 - queue: true\n      - pillar: {by: {{ data.id }}}";
    let mut settings = rules(
        &fleet,
        &[("slow", &repeated_reactions(20, apply)), ("app/*", &repeated_reactions(1, apply))],
    );
    settings["file_roots"] = json!({"base": [srv]});
    let master = fleet.master("m1", settings);
    let shared = fleet.minion("shared", &[&master], json!({}));
    let [a, b, c] = ["a", "b", "c"].map(|id| fleet.prepare_minion(id, &[&master], json!({})));
    let await_running = |count| {
        wait_until("the jobs", || {
            shared.answer(&["saltutil.running"]).as_array().unwrap().len() == count
        })
    };
    [&a, &b].iter().for_each(|minion| send(minion, "slow", 0));
    await_running(40);
    send(&c, "app/x", 0);
    await_running(41);

    std::fs::remove_file(gate).unwrap();
    wait_until("all runs", || runs.lines().len() == 41);
    assert!(runs.lines()[..4].contains(&"c".into()), "{:?}", runs.lines());
}

#[test]
fn reactions_on_one_driver_are_scheduled_fairly_by_event_origin() {
    const DRIVER: &str = r#"
import json, os, sys, time
for line in sys.stdin:
    request = json.loads(line)
    while os.path.exists(sys.argv[2]):
        time.sleep(0.02)
    with open(sys.argv[1], "a") as runs:
        print(request["id"], file=runs)
    print(json.dumps({"number": request["number"], "return": True}), flush=True)
"#;
    let fleet = Fleet::new();
    let (runs, gate) = (Runs::new(&fleet), fleet.write("gate", ""));
    let touch =
        |count, vm| repeated_reactions(count, &format!(": {{local.vm.touch: [tgt: {vm}]}}"));
    let master = fleet
        .master("m1", rules(&fleet, &[("slow", &touch(200, "vm0")), ("app/*", &touch(1, "vm1"))]));
    let driver = json!(["python3", fleet.write("driver.py", DRIVER), runs.0, gate]);
    let vm = json!({"file": fleet.write("vms.csv", "id\nvm0\nvm1\n"), "driver": driver});
    let shared = fleet.minion("shared", &[&master], json!({"resource_sources": {"vm": vm}}));
    master.wait_for_count(json!({"vm": 2}));
    for (id, tag, count) in [("a", "slow", 200), ("c", "app/x", 201)] {
        send(&fleet.prepare_minion(id, &[&master], json!({})), tag, 0);
        wait_until("the jobs", || {
            shared.answer(&["saltutil.running"]).as_array().unwrap().len() == count
        });
    }

    std::fs::remove_file(gate).unwrap();
    wait_until("all runs", || runs.lines().len() == 201);
    assert!(runs.lines()[..150].contains(&"vm1".into()), "{:?}", runs.lines());
}

#[test]
fn slow_runners_of_two_minions_leave_slots_for_a_third() {
    let fleet = Fleet::new();
    let master = fleet
        .master("m1", rules(&fleet, &[("slow", &repeated_reactions(120, WAIT)), ("app/*", COUNT)]));
    let [a, b, c] = ["a", "b", "c"].map(|id| fleet.prepare_minion(id, &[&master], json!({})));
    [&a, &b].iter().for_each(|minion| send(minion, "slow", 0));
    master.wait_for_answer(&["status"], |status| backlog(status).is_some());
    send(&c, "app/x", 0);
    assert_eq!(logged(&master, RAN, 1)[0]["fun"], "runner.manage.up");

    send(&c, "go", 0);
    assert_eq!(logged(&master, RAN, 241).len(), 241);
    master.wait_for_answer(&["status"], |status| backlog(status).is_none());
}
