//! Functions on resources: from the inventory, through a driver, and with `brine-call -r`.

use std::path::Path;

use brine_harness::{Fleet, Master, Minion, Outcome, wait_until};
use serde_json::{Value, json};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/examples/driver.py");

/// A driver that misbehaves as the function name says. It appends each request to the file `seen`.
const FAULTY_DRIVER: &str = r#"
import json, os, subprocess, sys, time
held = []
def say(request, **answer):
    print(json.dumps({"number": request["number"], **answer}), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    function = request["function"]
    with open("seen", "a") as seen:
        print(function, request["id"], file=seen)
    if function == "crash":
        sys.exit("out of cheese")
    elif function == "hang":
        time.sleep(600)
    elif function == "babble":
        print("hello", flush=True)
    elif function == "flood":
        while True:
            sys.stdout.write("x" * 65536)
    elif function == "stray":
        say({"number": 999}, error="who?")
    elif function == "slow":
        time.sleep(0.1)
        say(request, **{"return": True})
    elif function == "reverse":
        held.append(request)
        while len(held) == 2 or held and held[-1] is not request:
            last = held.pop()
            say(last, **{"return": last["grains"]["size"]})
    elif function == "some" and request["id"] == "vm0":
        say(request, unsupported=True)
    elif function == "child":
        say(request, **{"return": [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]})
    else:
        say(request, **{"return": True})
"#;

/// Settings for a `vm` source with `vm0`, `vm1` and so on, plus the keys in `source`.
fn vms(fleet: &Fleet, count: usize, mut source: Value) -> Value {
    let line = |n| format!("{}\n", json!({"id": format!("vm{n}"), "size": n, "net": {"ips": [n]}}));
    source["file"] = json!(fleet.write("vms.jsonl", String::from_iter((0..count).map(line))));
    json!({"resource_sources": {"vm": source}})
}

fn start(fleet: &Fleet, count: usize, source: Value) -> (Master, Minion) {
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], vms(fleet, count, source));
    master.wait_for_count(json!({"vm": count}));
    (master, minion)
}

fn faulty_source(fleet: &Fleet) -> Value {
    json!(["python3", fleet.write("unruly.py", FAULTY_DRIVER)])
}

fn on_all(master: &Master, function: &str) -> Outcome {
    master.brine(&["--static", "--out=json", "vm*", function])
}

fn seen(minion: &Minion) -> Vec<String> {
    let seen = std::fs::read_to_string(minion.dir().join("seen")).unwrap_or_default();
    seen.lines().map(str::to_owned).collect()
}

fn wait_for_exit(pids: &Value) {
    for pid in pids.as_array().unwrap() {
        let stat = Path::new("/proc").join(pid.to_string()).join("stat");
        wait_until("the driver's processes to end", || {
            std::fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z "))
        });
    }
}

#[test]
fn a_type_without_a_driver_supports_only_inventory_functions() {
    let fleet = Fleet::new();
    let (master, _minion) = start(&fleet, 2, json!({}));
    let ask = |words: &[&str]| master.job(&[&["vm1"], words].concat())["vm1"].take();
    assert_eq!(ask(&["test.ping"]), true);
    assert_eq!(
        ask(&["grains.items"]),
        json!({"size": 1, "net": {"ips": [1]}, "resource_id": "vm1"})
    );
    assert_eq!(ask(&["grains.ls"]), json!(["net", "resource_id", "size"]));
    assert_eq!(ask(&["grains.get", "net:ips:0"]), 1);
    assert_eq!(ask(&["grains.get", "os", "none at all"]), "none at all");
    assert_eq!(ask(&["grains.item", "size", "os"]), json!({"size": 1, "os": ""}));
    master.brine(&["vm1", "grains.get"]).fails(1, "`key` is missing");
    master.brine(&["vm1", "grains.setval", "a", "b"]).fails(1, "not available for resources");
    master.brine(&["vm*", "cmd.run", "true"]).fails(1, "2 resources that match do not have");
}

#[test]
fn the_example_driver_serves_many_resources_from_one_process() {
    let fleet = Fleet::new();
    let (master, _minion) = start(&fleet, 3000, json!({"driver": ["python3", EXAMPLE]}));
    assert_eq!(on_all(&master, "test.ping").ok().json().as_object().unwrap().len(), 3000);
    master.job(&["vm7", "note.set", "né\n1"]);
    assert_eq!(master.job(&["vm7", "note.get"]), json!({"vm7": "né\n1"}));
    assert_eq!(master.job(&["vm7", "grains.get", "size"]), json!({"vm7": 7}));
    master.brine(&["vm8", "note.get"]).fails(1, "ERROR: vm8 has no note");
    on_all(&master, "cmd.run").fails(1, "skipped 3000 resources of type vm");
}

#[test]
fn a_driver_that_misbehaves_fails_its_own_request_and_is_started_again() {
    let fleet = Fleet::new();
    let (master, mut minion) = start(&fleet, 1, json!({"driver": faulty_source(&fleet)}));
    for (function, cause) in [
        ("crash", r#"it exited with status 1; its standard error ends with "out of cheese""#),
        ("babble", r#"it wrote "hello", which is not an answer"#),
        ("flood", "it wrote a line of more than 64 MiB"),
        ("stray", "it answered number 999"),
    ] {
        let pids = master.job(&["vm0", "child"])["vm0"].take();
        master.brine(&["vm0", function]).fails(1, "the driver of vm, python3,").fails(1, cause);
        wait_for_exit(&pids);
        assert_eq!(seen(&minion).iter().filter(|line| line.starts_with(function)).count(), 1);
    }
    let pids = master.job(&["vm0", "child"])["vm0"].take();
    minion.kill();
    wait_for_exit(&pids);
}

#[test]
fn a_slow_driver_is_waited_for_and_a_hung_one_is_not() {
    let fleet = Fleet::new();
    let (master, _minion) =
        start(&fleet, 25, json!({"driver": faulty_source(&fleet), "driver_timeout": 2}));
    on_all(&master, "slow").ok();
    master.brine(&["vm3", "hang"]).fails(1, r#"stopped after 2 s with no answer for "vm3""#);
    on_all(&master, "test.ping").ok();
}

#[test]
fn answers_come_in_any_order_and_unsupported_applies_to_one_resource_only() {
    let fleet = Fleet::new();
    let (master, _minion) = start(&fleet, 2, json!({"driver": faulty_source(&fleet)}));
    assert_eq!(on_all(&master, "reverse").ok().json(), json!({"vm0": 0, "vm1": 1}));
    let returns = master
        .brine(&["--static", "--out=json", "-L", "vm0,vm1", "some"])
        .fails(1, "is not available")
        .json();
    assert_eq!(returns["vm1"], true);
    for flags in [&[][..], &["-b", "1"]] {
        assert_eq!(master.job(&[flags, &["vm*", "some"]].concat()), json!({"vm1": true}));
    }
}

#[test]
fn a_driver_that_keeps_failing_is_not_tried_for_every_resource_nor_for_unlisted_functions() {
    let fleet = Fleet::new();
    let source = json!({
        "driver": faulty_source(&fleet), "driver_concurrency": 1, "driver_functions": ["crash", "test.ping"],
    });
    let (master, minion) = start(&fleet, 100, source);
    on_all(&master, "babble").fails(1, "100 resources that match do not have");
    let returns = on_all(&master, "crash").fails(1, "not run, because").json();
    assert_eq!((returns.as_object().unwrap().len(), seen(&minion).len()), (100, 3));
    on_all(&master, "test.ping").ok();
}

#[test]
fn a_missing_driver_fails_every_resource() {
    let fleet = Fleet::new();
    let (master, _minion) = start(&fleet, 3000, json!({"driver": ["./absent"]}));
    let failed = on_all(&master, "test.ping").fails(1, "absent");
    assert_eq!(failed.stdout.matches("absent, cannot be started: No such file").count(), 3000);
}

#[test]
fn an_unsupported_function_is_skipped_or_fails_and_never_runs_on_the_managing_host() {
    for source in [json!({}), json!({"driver": ["python3", EXAMPLE]})] {
        let fleet = Fleet::new();
        let (master, minion) = start(&fleet, 2, source);
        let tally = fleet.dir().join("tally");
        let note = format!("echo ran >>{}", tally.display());
        let job =
            |target| master.brine(&["--static", "--out=json", "-C", target, "cmd.run", &note]);
        let local = |target| call(&minion, target, &["cmd.run", &note]);
        let refusal = "'cmd.run' is not available for resources of type vm.";
        for run in [&job as &dyn Fn(&'static str) -> Outcome, &local] {
            for named in ["vm1", "L@vm0,vm1", "T@vm", "T@vm:vm0"] {
                run(named).fails(1, refusal);
            }
            run("vm*").fails(1, "2 resources");
        }
        assert!(!tally.exists());
        assert_eq!(job("*").fails(0, "skipped 2 resources of type vm").json(), json!({"a": ""}));
        assert_eq!(local("*").fails(0, "skipped 2 resources of type vm").json()["local"], "");
        assert_eq!(std::fs::read_to_string(tally).unwrap(), "ran\nran\n");
    }
}

#[test]
fn a_hung_driver_blocks_neither_the_minion_nor_another_type_nor_its_own_grains() {
    let fleet = Fleet::new();
    let mut settings =
        vms(&fleet, 1, json!({"driver": faulty_source(&fleet), "driver_timeout": 600}));
    settings["resource_sources"]["disk"] =
        json!({"file": fleet.write("disks.csv", "id\nd0\n"), "driver": ["python3", EXAMPLE]});
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], settings);
    master.wait_for_count(json!({"vm": 1, "disk": 1}));
    master.brine(&["--async", "vm0", "hang"]).ok();
    wait_until("the driver to hang", || !seen(&minion).is_empty());
    assert_eq!(master.job(&["-L", "a,d0", "test.ping"]), json!({"a": true, "d0": true}));
    assert_eq!(master.job(&["vm0", "grains.get", "size"]), json!({"vm0": 0}));
}

fn call(minion: &Minion, target: &str, words: &[&str]) -> Outcome {
    minion.call(&[&["--out=json", "-r", "--tgt-type=compound", "--tgt", target], words].concat())
}

#[test]
fn brine_call_selects_and_answers_as_a_master_does_with_or_without_the_daemon() {
    let fleet = Fleet::new();
    let mut settings = vms(&fleet, 2500, json!({"driver": ["python3", EXAMPLE]}));
    settings["resource_sources"]["disk"] = json!({"file": fleet.write("d.csv", "id\na\nvm1\nd\n")});
    settings["nodegroups"] = json!({"few": "vm7"});
    let master = fleet.master("m1", json!({}));
    let mut minion = fleet.minion("a", &[&master], settings);
    master.wait_for_count(json!({"vm": 2500, "disk": 3}));
    let targets = ["*", "L@a,vm1", "T@disk", "G@size:1? or G@kernel:Linux", "not T@vm and not a"];
    let expected = targets.map(|target| master.job(&["-C", target, "test.ping"]));
    assert_eq!(expected[1], json!({"a": true, "disk:vm1": true, "vm:vm1": true}));
    for _ in ["with", "without"] {
        let local = |target| call(&minion, target, &["test.ping"]).ok().json()["local"].take();
        assert_eq!(targets.map(local), expected);
        minion.kill();
    }
    assert_eq!(minion.answer(&["-r", "test.ping"]), expected[0]);
    assert_eq!(minion.answer(&["-r", "--tgt=size:7", "--tgt-type=grain", "grains.get", "size"]), 7);
    assert_eq!(call(&minion, "N@few", &["grains.get", "size"]).ok().json()["local"], 7);
    call(&minion, "vm7", &["note.get"]).fails(1, "vm7 has no note");
    call(&minion, "absent", &["test.ping"]).fails(1, "matches nothing");
    call(&minion, "vm1 and", &["test.ping"]).fails(2, "and");
    minion.call(&["--tgt=vm1", "cmd.run", "true"]).fails(2, "--resources");
}

#[test]
fn brine_call_runs_nothing_unless_every_matching_source_is_complete() {
    let fleet = Fleet::new();
    let mut settings = vms(&fleet, 2, json!({"driver": faulty_source(&fleet)}));
    settings["resource_sources"]["zone"] = json!({"file": fleet.dir().join("zones.jsonl")});
    let minion = fleet.prepare_minion("a", &[], settings);
    for (text, why) in [("{\"id\": 1}\n{", "line 2"), ("{\"id\": 1}\n{\"id\": 1}", "\"1\" twice")] {
        fleet.write("zones.jsonl", text);
        call(&minion, "*", &["test.ping"]).fails(1, why);
        assert!(seen(&minion).is_empty());
    }
    call(&minion, "T@vm and G@size:*", &["test.ping"]).ok();
}

#[test]
fn brine_call_prints_under_local_in_every_format_and_can_pass_a_retcode_on() {
    let fleet = Fleet::new();
    let minion = fleet.prepare_minion("a", &[], vms(&fleet, 2, json!({})));
    assert_eq!(minion.call(&["--local", "test.ping"]).ok().stdout, "local:\n    True\n");
    let whole = json!({"vm0": {"size": 0}, "vm1": {"size": 1}});
    let twin = fleet.prepare_minion("b", &[], json!({"grains": {"whole": whole}}));
    for format in ["--out=nested", "--out=json", "--out=yaml", "--out=txt"] {
        for indent in ["--out-indent=3", "--out-indent=-1"] {
            let streamed = minion.call(&[format, indent, "-r", "--tgt=vm*", "grains.item", "size"]);
            let at_once = twin.call(&[format, indent, "--local", "grains.get", "whole"]);
            assert_eq!(streamed.ok().stdout, at_once.ok().stdout);
        }
    }
    let status = |words: &[&str]| minion.call(words).code;
    assert_eq!(status(&["cmd.run", "exit 7"]), 1);
    assert_eq!(status(&["--retcode-passthrough", "cmd.run", "exit 7"]), 7);
    assert_eq!(status(&["--retcode-passthrough", "cmd.run", "true"]), 0);
    assert_eq!(status(&["absent.function"]), 1);
    assert_eq!(status(&["--out=absent", "test.ping"]), 2);
}
