//! `salt.rollout` and `brine --waves`.

mod example;

use std::fs;
use std::process::{Command, Stdio};

use brine_harness::{Api, Fleet, Master, Minion, Outcome, program, wait_until, write_tree};
use serde_json::{Value, json};

/// The lines of a file in the fleet's directory.
fn lines(fleet: &Fleet, name: &str) -> Vec<String> {
    let text = fs::read_to_string(fleet.dir().join(name)).unwrap_or_default();
    text.lines().map(String::from).collect()
}

/// The command with which a failed run's output ends.
#[track_caller]
fn resume_command(outcome: &Outcome) -> Vec<&str> {
    let last = outcome.stderr.lines().last().unwrap_or_default();
    last.strip_prefix("Resume it with: brine-run ").expect(&outcome.stderr).split(' ').collect()
}

#[test]
fn a_user_who_may_only_run_the_job_rolls_it_out_from_another_host_and_resumes_it() {
    let fleet = Fleet::new();
    let dir = fleet.dir().display();
    let sls = format!(
        "'echo {{{{ grains.id }}}} >> {dir}/log; ! cat {dir}/bad-{{{{ grains.id }}}}': cmd.run"
    );
    write_tree(&fleet.dir().join("states"), [("app.sls", sls)]);
    let settings = json!({"file_roots": {"base": [fleet.dir().join("states")]}});
    let master = fleet.api_master("m1", json!({"admin": [".*"]}), settings);
    let minion = |(id, rack)| fleet.minion(id, &[&master], json!({"grains": {"rack": rack}}));
    let _minions = [("w1", 1), ("w2", 1), ("w3", 2), ("w4", 2), ("db", 1)].map(minion);
    let created = master.answer(&["token.create", "deploy", "perms=[{'w*': [state.apply]}]"]);
    let token = created.as_str().or(created["token"].as_str()).unwrap();
    let remote = |name: &str, arguments: &[&str]| {
        let mut command = Command::new(program(name));
        command.arg("-c").arg(fleet.dir()).args(["--url", &Api::of(&master).url()]).args(arguments);
        Outcome::of(command.env("BRINE_TOKEN", token).stdin(Stdio::null()))
    };
    let roll = |target: &str, more: &[&str]| {
        remote("brine", &[&[target, "state.apply", "app", "--waves", "1,50%"], more].concat())
    };

    let preview = roll("w*", &["test=True", "--spread-by", "rack"]).ok().stdout;
    assert!(preview.contains("Wave 1: w1\nWave 2: w2, w3\nWave 3: w4"), "{preview}");
    roll("*", &[]).fails(1, "no rule admits");
    roll("x*", &[]).fails(1, "matches nothing");
    roll("w*", &["--before", "{tgt: db, fun: state.apply, arg: [app]}"]).fails(1, "no rule admits");
    roll("w*", &["--check", "{fun: cmd.run, arg: [id]}"]).fails(1, "no rule admits");
    roll("w*", &["--max-failures", "few"]).fails(2, "\"few\" is neither a number");
    roll("w*", &["-b", "2"]).fails(2, "cannot be used with");
    assert_eq!(lines(&fleet, "log"), [""; 0]);

    let bad = fleet.write("bad-w2", "\u{1b}[2J");
    let failed = roll("w*", &["--max-failures", "0", "--out=json", "pillar={password: hunter2}"]);
    let failed = failed.fails(1, "[1/1] rollout:   wave 2 failed on 1 of 2");
    assert!(failed.stderr.contains("    w2: state.apply failed: the state echo w2"), "{failed:#?}");
    assert!(failed.stderr.contains("Not reached: w4") && !failed.stderr.contains('\u{1b}'));
    assert_eq!(Vec::from_iter(failed.json().as_object().unwrap().keys()), ["w1", "w2", "w3"]);
    fs::remove_file(bad).unwrap();
    let resume = resume_command(&failed);
    remote("brine-run", &resume).ok();
    remote("brine-run", &["state.orchestrate_watch", resume[1]]).ok();
    let mut log = lines(&fleet, "log");
    log.sort();
    assert_eq!(log, ["w1", "w2", "w2", "w3", "w4"]);
    let audit = master.answer(&["audit.list", "fun=salt.rollout"]).to_string();
    assert!(audit.contains("state.apply") && !audit.contains("hunter2"), "{audit}");
}

#[test]
fn a_rollout_is_paused_cancelled_and_restarted_within_its_waves() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _minions = ["lb", "w1", "w2", "w3; id"].map(|id| fleet.minion(id, &[&master], json!({})));
    let dir = fleet.dir().display();
    let log = |word: &str| format!("echo {word} \"$target\" >> {dir}/log");
    let hook = |word| json!({"tgt": "lb", "fun": "cmd.run", "arg": [log(word)]}).to_string();
    let wait = format!("until [ -e {dir}/\"$target\".go ]; do sleep 0.05; done");
    let check = json!({"fun": "cmd.run", "arg": [format!("{}; {wait}", log("check"))]}).to_string();
    let hooks = ["--before", &hook("out"), "--check", &check, "--after", &hook("in")];
    let job = ["w*", "cmd.run", &log("apply"), "--waves=1", "--async"];
    let started = master.brine(&[&job[..], &hooks].concat()).ok().stdout;
    let jid = started.split_whitespace().last().unwrap();
    let wait_for_line =
        |line: &str| wait_until(line, || lines(&fleet, "log").iter().any(|it| it == line));
    let progress = |status: &Value| status["steps"][0]["progress"].clone();

    // A pause lets the wave end, so that no target stays out of service.
    wait_for_line("check w1");
    let status = master.answer(&["state.orchestrate_pause", jid]);
    assert_eq!(
        progress(&status)["waves"][0]["targets"],
        json!([{"id": "w1", "phase": "checking"}])
    );
    fleet.write("w1.go", "");
    master.wait_for_answer(&["state.orchestrate_status", jid], |it| progress(it)["done"] == 1);
    assert_eq!(lines(&fleet, "log").last().unwrap(), "in w1");
    master.answer(&["state.orchestrate_resume", jid]);

    wait_for_line("check w2");
    master.kill();
    master.start();
    fleet.write("w2.go", "");

    wait_for_line("check w3; id");
    master.answer(&["state.orchestrate_cancel", jid]);
    let cancelled =
        master.run(&["state.orchestrate_watch", jid]).fails(1, "May be out of service: w3; id");
    fleet.write("w3; id.go", "");
    master.answer(&resume_command(&cancelled));
    master.run(&["state.orchestrate_watch", jid]).ok();
    let each = |id: &str| ["out", "apply", "check", "in"].map(|word| format!("{word} {id}"));
    let mut expected = ["w1", "w2", "w3; id"].map(each).concat();
    expected.insert(10, "check w3; id".into());
    assert_eq!(lines(&fleet, "log"), expected);
}

#[test]
fn rollouts_on_two_members_keep_a_plans_quorum_and_count_a_unit_that_is_down() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    let mut units: [Minion; 3] =
        ["e1", "e2", "e3"].map(|id| fleet.minion(id, &masters.each_ref(), json!({})));
    masters[0].answer(&["plan.set", "etcd", "units=3", "tgt=e*"]);
    let dir = fleet.dir().display();
    let restart = format!(
        "echo down >> {dir}/log; until [ -e {dir}/go ]; do sleep 0.05; done; echo up >> {dir}/log"
    );
    let roll = |master: &Master, target: &str, more: &[&str]| {
        master.brine(&[&[target, "cmd.run", &restart, "--waves=100%"], more].concat())
    };
    let start = |master: &Master, target: &str| {
        let started = roll(master, target, &["--async"]).ok().stdout;
        started.split_whitespace().last().unwrap().to_owned()
    };

    // The first rollout keeps its unit while another member takes it over.
    let first = start(&masters[0], "e[12]");
    wait_until("the first unit to go down", || !lines(&fleet, "log").is_empty());
    masters[0].kill();
    masters[1].wait_for_answer(&["state.orchestrate_status", &first], |it| it["master"] != "m1");
    let second = start(&masters[1], "e3");
    let status = masters[1].wait_for_answer(&["state.orchestrate_status", &second], |status| {
        let progress = &status["steps"][0]["progress"];
        progress["waiting"].is_string() || progress["waves"][0].is_object()
    });
    let waiting = &status["steps"][0]["progress"]["waiting"];
    assert_eq!(waiting, "another rollout has units of the same plan out of service");
    fleet.write("go", "");
    for jid in [first, second] {
        masters[2].run(&["state.orchestrate_watch", &jid]).ok();
    }
    assert_eq!(lines(&fleet, "log"), ["down", "up"].repeat(3));

    units[2].kill();
    let refused = roll(&masters[1], "e*", &["-t", "0.5", "--max-failures=1"]);
    refused
        .fails(1, "e1: taking it down would cost the plan etcd")
        .fails(1, "e3: it is not connected");
    assert_eq!(lines(&fleet, "log").len(), 6);
    let forced = roll(&masters[1], "e*", &["-t", "0.5", "--max-failures=34%", "--ignore-quorum"]);
    assert!(forced.ok().stderr.contains("Rolled out to 2 of 3 targets, in 1 wave."));
}

#[test]
fn resources_are_rolled_out_with_hooks_on_a_minion() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("lb", &[&master], json!({"dummy_resource_count": 3}));
    master.wait_for_answer(&["resource.count"], |counts| counts["dummy"] == 3);
    let after =
        json!({"tgt": "lb", "fun": "file.append", "arg": [fleet.dir().join("log"), "in $target"]});
    let flags = ["--waves=1,2", "--spread-by=dummy_grain_1", "--check={fun: test.ping}", "--after"];
    fleet.write("log", "");
    let returns =
        master.job(&[&["-C", "T@dummy", "test.ping"], &flags[..], &[&after.to_string()]].concat());
    assert_eq!(
        returns,
        json!({"dummy-0000001": true, "dummy-0000002": true, "dummy-0000003": true})
    );
    assert_eq!(lines(&fleet, "log"), [1, 2, 3].map(|n| format!("in dummy-000000{n}")));
}

#[test]
fn a_missing_rollback_starts_nothing_and_a_failure_is_shown_plainly() {
    let fleet = Fleet::new();
    let step = |name: &str, arguments: &str| format!("a: {{{name}: [tgt: 'w*', {arguments}]}}");
    let files = [
        ("app/init.sls", "new: test.fail_with_changes".to_owned()),
        ("app/old.sls", "old: test.succeed_with_changes".to_owned()),
        ("roll.sls", step("salt.rollout", "sls: app, rollback: app.old")),
        ("typo.sls", step("salt.rollout", "sls: app, rollback: app.olf")),
        ("hard.sls", step("salt.state", "sls: app, batch: 1, failhard: true")),
    ];
    write_tree(&fleet.dir().join("states"), files);
    let master = fleet.master("m1", json!({"file_roots": {"base": [fleet.dir().join("states")]}}));
    let _minions = ["w1", "w2"].map(|id| fleet.minion(id, &[&master], json!({})));

    let missing = "`rollback` names the SLS `app.olf`, which the file server does not have";
    master.run(&["state.orchestrate", "typo"]).fails(1, missing);
    let waves = ["w*", "state.apply", "app", "--waves=1", "--rollback=app.olf"];
    master.brine(&waves).fails(2, missing);
    let jobs = master.answer(&["jobs.list_jobs", "search_function=state.apply"]);
    assert_eq!(jobs, json!({}));

    let shown = master.run(&["state.orchestrate", "roll"]).fails(1, "Not reached: w2").stdout;
    let (change, rollback) = shown.split_once("              rollback:\n").expect(&shown);
    assert!(change.contains("ID: new\n") && rollback.contains("ID: old\n"), "{shown}");

    master.run(&["state.orchestrate", "hard"]).fails(1, "It did not run on w2: another target");
}
