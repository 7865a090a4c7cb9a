//! One event causes one run, whatever happens to masters and minions.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use brine_harness::{Fleet, Master, wait_until};
use serde_json::{Value, json};

use super::{Runs, logged, rules, send};
use crate::events::storm::send_by_daemon;

const RETURNS: &str = "salt/job/*/ret/*";

/// Answers each request with its number, and appends the resource to the file `seen`.
const DRIVER: &str = r#"
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    with open("seen", "a") as seen:
        print(request["id"], file=seen)
    print(json.dumps({"number": request["number"], "return": request["number"]}), flush=True)
"#;

fn wait_until_idle(master: &Master, events: usize) {
    master.wait_for_answer(&["reactor.list"], |list| {
        list[0]["events"].as_u64() >= Some(events as u64)
    });
    master.wait_for_answer(&["jobs.active"], |active| *active == json!({}));
}

#[test]
fn independent_masters_each_get_the_return_of_one_run_even_after_the_minion_has_restarted() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let rule = runs.rule("data.data.n", "");
    let next = format!("{{% if data['return'] == '1' %}}{}{{% endif %}}", runs.rule("'next'", ""));
    // The same rules, in separate files.
    let mut masters = ["m1", "m2", "m3"].map(|id| {
        let file = |name, text| fleet.write(&format!("{id}-{name}.sls"), text);
        let reactor = json!({"app/*": file("first", &rule), RETURNS: file("next", &next)});
        fleet.master(id, json!({"reactor": reactor}))
    });
    let mut minion = fleet.minion("a", &masters.each_ref(), json!({}));
    masters[2].kill();
    send(&minion, "app/x", 1);
    masters[..2].iter().for_each(|master| drop(logged(master, RETURNS, 2)));
    minion.restart();
    masters[2].start();

    let mut jids = Vec::new();
    for master in &masters {
        let returns = logged(master, RETURNS, 2);
        assert_eq!([&returns[0]["return"], &returns[1]["return"]], ["1", "next"]);
        jids.push(returns[0]["jid"].to_string());
    }
    jids.dedup();
    assert_eq!((runs.lines(), jids.len()), (vec!["1".into(), "next".into()], 3));
}

#[test]
fn a_run_interrupted_by_a_minion_crash_is_reported_lost_and_not_rerun() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let hang = format!("while [ -e {} ]; do sleep 0.1; done", runs.0.display());
    let settings = rules(&fleet, &[("app/*", &runs.rule("data.data.n", &hang))]);
    let masters = ["m1", "m2"].map(|id| fleet.master(id, settings.clone()));
    let mut minion = fleet.minion("a", &masters.each_ref(), json!({}));
    send(&minion, "app/x", 1);
    runs.wait_for("1");
    minion.restart();

    for master in &masters {
        let jid = logged(master, "salt/job/*/new", 1)[0]["jid"].as_str().unwrap().to_owned();
        master.wait_for_answer(&["jobs.lookup_jid", &jid, "missing=True"], |answer| {
            answer["a"].as_str().is_some_and(|it| it.contains("[Lost]") && it.contains("reaction"))
        });
    }
    assert_eq!(runs.lines(), ["1"]);
}

#[test]
fn events_logged_before_a_master_is_killed_react_once_after_its_restart() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let mut master = fleet.master("m1", rules(&fleet, &[("app/*", &runs.rule("data.data.n", ""))]));
    let mut minion = fleet.minion("a", &[&master], json!({}));
    let place = master.data_dir().join("reactor");
    let early = std::fs::read(&place).unwrap();
    send(&minion, "app/x", 1);
    logged(&master, RETURNS, 1);
    // This event's job stays queued for the minion.
    minion.stop();
    send(&minion, "app/x", 2);
    logged(&master, "salt/job/*/new", 2);
    // The master logs this event but does not react to it yet.
    master.kill();
    let reactor = master.setting("reactor").clone();
    master.configure(json!({"reactor": null}));
    master.start();
    send(&minion, "app/x", 3);
    master.kill();
    std::fs::write(&place, early).unwrap();
    master.configure(json!({"reactor": reactor}));
    master.start();
    minion.start();

    runs.wait_for("3");
    wait_until_idle(&master, 3);
    let mut lines = runs.lines();
    lines.sort();
    assert_eq!(lines, ["1", "2", "3"]);
}

#[test]
fn each_resource_is_reached_once_though_the_masters_select_different_ones() {
    let fleet = Fleet::new();
    let rule = "touch: {local.vm.touch: [tgt: some, tgt_type: nodegroup]}";
    let masters = [("m1", "L@vm0,vm1"), ("m2", "L@vm1,vm2")].map(|(id, some)| {
        let mut settings = rules(&fleet, &[("app/*", rule)]);
        settings["nodegroups"] = json!({"some": some});
        fleet.master(id, settings)
    });
    let file = fleet.write("vms.csv", "id\nvm0\nvm1\nvm2\n");
    let vm = json!({"file": file, "driver": ["python3", fleet.write("driver.py", DRIVER)]});
    let minion = fleet.minion("a", &masters.each_ref(), json!({"resource_sources": {"vm": vm}}));
    masters.iter().for_each(|master| master.wait_for_count(json!({"vm": 3})));
    send(&minion, "app/x", 1);

    let returns = masters.each_ref().map(|master| {
        let jid = logged(master, "salt/job/*/new", 1)[0]["jid"].as_str().unwrap().to_owned();
        master.wait_for_answer(&["jobs.lookup_jid", &jid], |it| it.as_object().unwrap().len() == 2)
    });
    assert!(returns[0]["vm1"].is_number() && returns[0]["vm1"] == returns[1]["vm1"], "{returns:?}");
    let seen = std::fs::read_to_string(minion.dir().join("seen")).unwrap();
    let mut seen = Vec::from_iter(seen.lines());
    seen.sort();
    assert_eq!(seen, ["vm0", "vm1", "vm2"]);
}

#[test]
fn history_that_a_new_member_copies_fires_nothing() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let mut masters = fleet.cluster::<3>(json!({}));
    let minion = fleet.minion("a", &[&masters[0]], json!({}));
    send(&minion, "app/x", 1);
    let [_, _, fresh] = &mut masters;
    fresh.kill();
    std::fs::remove_dir_all(fresh.data_dir()).unwrap();
    fresh.configure(rules(&fleet, &[("app/*", &runs.rule("data.data.n", ""))]));
    fresh.start();
    fresh.wait_for_answer(&["cluster.members"], |now| now["serving"] == true);

    send(&minion, "app/x", 2);
    logged(fresh, RETURNS, 1);
    let is_history = |event: Value| event["history"] == true;
    assert_eq!(
        Vec::from_iter(logged(fresh, "app/*", 2).into_iter().map(is_history)),
        [true, false]
    );
    assert_eq!(runs.lines(), ["2"]);
    assert_eq!(fresh.answer(&["reactor.list"])[0]["events"], 1);
}

#[test]
fn a_thousand_events_cause_a_thousand_runs_while_members_are_killed_in_turn() {
    const EVENTS: usize = 1000;
    const KILLS: usize = 6;
    const SENDERS: usize = 48;
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let rule = runs.rule("data.data.n", "").replace("| tee -a", ">>");
    let mut masters = fleet.cluster::<3>(rules(&fleet, &[("app/*", &rule)]));
    // One minion lists every member, one lists only a member that gets killed, and one uses
    // failover.
    let all = masters.each_ref();
    let minions = [
        fleet.minion("all", &all, json!({})),
        fleet.minion("one", &all[..1], json!({})),
        fleet.minion("moving", &all, json!({"master_type": "failover"})),
    ];

    let allowed = AtomicUsize::new(0);
    thread::scope(|scope| {
        for (first, minion) in minions.iter().cycle().take(SENDERS).enumerate() {
            let allowed = &allowed;
            scope.spawn(move || {
                for n in (first..EVENTS).step_by(SENDERS) {
                    wait_until("the next fault", || n < allowed.load(Ordering::Relaxed));
                    send_by_daemon(minion, &["app/x".into(), format!("n={n}")]);
                }
            });
        }
        // Each member is killed partway through a share of the events.
        for kill in 0..KILLS {
            let [start, end] = [kill, kill + 1].map(|it| it * EVENTS / KILLS);
            allowed.store(end, Ordering::Relaxed);
            wait_until("some of them to run", || runs.lines().len() > start + (end - start) / 5);
            masters[kill % 3].kill();
            wait_until("more to run", || runs.lines().len() > start + (end - start) / 3);
            masters[kill % 3].start();
        }
    });

    wait_until("all to run", || runs.lines().len() >= EVENTS);
    // Once each member has processed a later event, no reactions are pending.
    masters.iter().for_each(|master| drop(logged(master, "app/*", EVENTS)));
    send(&minions[0], "app/x", EVENTS);
    for master in &masters {
        let is_last = |(_, job): &(_, Value)| job["arg"].to_string().contains("echo 1000 ");
        wait_until("the last job", || master.events("salt/job/*/new").iter().any(is_last));
        wait_until_idle(master, 1);
    }
    let mut numbers = Vec::from_iter(runs.lines().iter().map(|it| it.parse::<usize>().unwrap()));
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(0..=EVENTS));
}
