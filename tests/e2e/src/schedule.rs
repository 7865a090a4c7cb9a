//! The schedule: what runs with and without a master, and where the returns go.

use std::fs;
use std::path::Path;

use brine_harness::{Fleet, Master, Minion, wait_for, wait_until};
use serde_json::{Value, json};

/// The return events of a scheduled job.
fn returns(master: &Master, name: &str) -> Vec<Value> {
    let events = master.events("salt/job/*/ret/web").into_iter();
    events.map(|(_, body)| body).filter(|body| body["schedule"] == name).collect()
}

fn first_return(master: &Master, name: &str) -> Value {
    wait_for(&format!("a return of {name}"), || returns(master, name).into_iter().next())
}

fn lines(file: &Path) -> usize {
    fs::read_to_string(file).unwrap_or_default().lines().count()
}

/// A job that appends a line to a file and returns its line count.
fn counting(file: &Path) -> Value {
    let command = format!("echo >> {0}; wc -l < {0}", file.display());
    json!({"function": "cmd.run", "args": [command]})
}

fn with(mut job: Value, more: Value) -> Value {
    job.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    job
}

fn run_job(minion: &Minion, name: &str) {
    wait_until("room for a run", || minion.call(&["schedule.run_job", name]).code == 0);
}

#[test]
fn returns_reach_the_job_cache_and_the_event_log() {
    let fleet = Fleet::new();
    let (master, silent) = (fleet.master("m1", json!({})), fleet.dir().join("silent"));
    let schedule = json!({
        "args": {
            "function": "test.arg", "job_args": [1], "job_kwargs": {"a": "b"}, "days": 1,
            "name": "shown", "metadata": {"team": "ops"},
        },
        "cron": {"function": "test.ping", "cron": "* * * * * *", "splay": 0.1},
        "large": {"function": "cmd.run", "args": ["yes | head -c 2000000"], "run_on_start": true},
        "huge": {"function": "cmd.run", "args": ["yes | head -c 7000000"], "run_on_start": true},
        "silent": with(counting(&silent), json!({"seconds": 0.05, "return_job": false})),
        "later": {"function": "test.ping", "hours": 1, "run_on_start": false},
        "off": {"function": "test.ping", "seconds": 0.05, "enabled": false},
    });
    let minion = fleet.minion("web", &[&master], json!({"schedule": schedule}));
    let event = first_return(&master, "shown");
    let value = json!({"args": [1], "kwargs": {"a": "b"}});
    assert_eq!([&event["return"], &event["metadata"]], [&value, &json!({"team": "ops"})]);
    let look_up = |event: &Value| master.answer(&["jobs.list_job", event["jid"].as_str().unwrap()]);
    let job = look_up(&event);
    assert_eq!([&job["Function"], &job["Target"]], ["test.arg", "web"]);
    assert_eq!(job["Result"]["web"], json!({"return": value, "retcode": 0, "success": true}));

    let large = first_return(&master, "large");
    assert_eq!(large["return"], "VALUE_TRIMMED");
    assert_eq!(look_up(&large)["Result"]["web"]["return"].as_str().unwrap().len(), 1_999_999);
    assert!(first_return(&master, "huge")["return"].as_str().unwrap().ends_with("is 6 MiB"));

    wait_until("jobs to repeat", || returns(&master, "cron").len() > 1 && lines(&silent) > 1);
    assert_eq!(
        ["shown", "silent", "later", "off"].map(|it| returns(&master, it).len()),
        [1, 0, 0, 0]
    );
    assert_eq!(minion.answer(&["schedule.run_job", "off"])["comment"], "Job off is disabled.");
    minion.call(&["schedule.run_job", "none"]).fails(1, "Job none does not exist.");
    master.job(&["web", "schedule.run_job", "off", "force=True"]);
    assert_eq!(first_return(&master, "off")["return"], true);
}

#[test]
fn jobs_run_with_no_master_and_each_master_receives_each_run_once() {
    let fleet = Fleet::new();
    let (mut masters, file) =
        (["m1", "m2"].map(|id| fleet.master(id, json!({}))), fleet.dir().join("runs"));
    let schedule = json!({"count": with(counting(&file), json!({"hours": 1}))});
    let mut minion =
        fleet.minion("web", &[&masters[0], &masters[1]], json!({"schedule": schedule}));
    masters.iter().for_each(|master| drop(first_return(master, "count")));
    masters.iter_mut().for_each(|master| master.kill());
    for runs in [2, 3] {
        minion.stop();
        minion.start();
        wait_until("a run with no master", || {
            lines(&file) == runs && minion.answer(&["saltutil.running"]) == json!([])
        });
    }
    for master in &mut masters {
        master.start();
        wait_until("the returns that waited", || returns(master, "count").len() >= 3);
        let values = returns(master, "count").into_iter().map(|mut event| event["return"].take());
        assert_eq!(Vec::from_iter(values), ["1", "2", "3"]);
    }
    let keys = masters.each_ref().map(|it| first_return(it, "count")["reaction_key"].take());
    assert!(keys[0].is_string() && keys[0] == keys[1], "{keys:?}");
}

#[test]
fn a_cluster_has_each_run_once() {
    let fleet = Fleet::new();
    let mut members = fleet.cluster::<3>(json!({}));
    let schedule = json!({"count": counting(&fleet.dir().join("runs"))});
    let minion = fleet.minion("web", &members.each_ref(), json!({"schedule": schedule}));
    let count = |jobs: &Value| jobs.as_object().unwrap().len();
    (0..3).for_each(|_| run_job(&minion, "count"));
    members[2]
        .wait_for_answer(&["jobs.list_jobs", "search_function=cmd.*"], |jobs| count(jobs) >= 3);
    for member in &members {
        wait_until("the events", || returns(member, "count").len() >= 3);
        assert_eq!(returns(member, "count").len(), 3);
    }
    members[0].kill();
    run_job(&minion, "count");
    wait_until("a member that is left to have it", || {
        members[1..]
            .iter()
            .flat_map(|member| returns(member, "count"))
            .any(|it| it["return"] == "4")
    });
}

#[test]
fn runs_are_shown_bounded_and_killed_as_jobs_are() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let sleep = json!({"function": "test.sleep", "args": [600], "seconds": 0.02});
    let schedule = json!({
        "two": with(sleep.clone(), json!({"maxrunning": 2})),
        "hidden": with(sleep, json!({"jid_include": false})),
    });
    let minion = fleet.minion("web", &[&master], json!({"schedule": schedule}));
    wait_until("runs to be skipped", || minion.log().matches("`two` is skipped").count() > 0);
    let running = minion.answer(&["saltutil.running"]);
    let names = running.as_array().unwrap().iter().map(|job| job["schedule"].as_str().unwrap());
    assert_eq!(Vec::from_iter(names), ["two", "two"]);
    minion.call(&["schedule.run_job", "two"]).fails(1, "maxrunning");
    minion.call(&["saltutil.kill_job", running[0]["jid"].as_str().unwrap()]).ok();
    assert_eq!(first_return(&master, "two")["return"], "ERROR: the job was killed");
}

#[test]
fn the_schedule_follows_the_pillar_which_stays_masked_and_out_of_the_log() {
    let fleet = Fleet::new();
    let daily = |text: &str| json!({"function": "test.echo", "args": [text], "days": 1});
    let often = json!({"function": "test.ping", "seconds": 0.05});
    let publish = |jobs: Value| {
        fleet.write("app.sls", json!({"key": "s3cret", "schedule": jobs}).to_string())
    };
    fleet.write("top.sls", "base: {'*': [app]}");
    publish(json!({
        "kept": daily("a"), "changed": daily("a"), "removed": often, "own": daily("pillar"),
        "wrong": {"function": "test.ping", "cron": "s3cret"},
        "items": {"function": "pillar.items", "days": 1},
        "fails": {"function": "cmd.run", "args": ["echo s3cret; false"], "days": 1},
    }));
    let master = fleet.master("m1", json!({"pillar_roots": {"base": [fleet.dir()]}}));
    let mut minion = fleet.prepare_minion("web", &[&master], json!({"log_level": "debug"}));
    minion.configure(json!({"schedule": {"own": daily("settings")}}));
    minion.start();
    assert_eq!(first_return(&master, "items")["return"]["key"], "**********");
    assert_eq!(first_return(&master, "fails")["retcode"], 1);
    minion.wait_for_log("`schedule.wrong.cron` in pillar is invalid");
    let list = |place: &str| minion.answer(&["schedule.list", "return_yaml=False", place]);
    assert!(list("where=pillar")["wrong"]["_error"].as_str().unwrap().starts_with("wrong.cron: "));
    assert_eq!(
        list("where=opts"),
        json!({"own": with(daily("settings"), json!({"name": "own", "enabled": true}))})
    );

    let count = |name| returns(&master, name).len();
    fleet.write("app.sls", "{{ broken");
    minion.call(&["saltutil.refresh_pillar"]).fails(1, "there is no pillar");
    let before = count("removed");
    wait_until("a job to outlast a broken pillar", || count("removed") > before + 2);

    publish(json!({"kept": daily("a"), "changed": daily("b"), "added": often}));
    minion.call(&["saltutil.refresh_pillar"]).ok();
    wait_until("the new jobs", || count("changed") == 2 && count("added") > 1);
    let (removed, added) = (count("removed"), count("added"));
    wait_until("more of the new job", || count("added") > added + 2);
    assert_eq!(["kept", "own", "removed"].map(count), [1, 1, removed]);
    assert!(!minion.log().contains("s3cret"), "{}", minion.log());
}

#[test]
fn startup_states_run_once_when_a_master_is_there() {
    let fleet = Fleet::new();
    let file = fleet.dir().join("runs");
    for name in ["a", "b"] {
        let state =
            json!({name: {"cmd.run": [{"name": format!("echo {name} >> {}", file.display())}]}});
        fleet.write(&format!("{name}.sls"), state.to_string());
    }
    fleet.write("top.sls", "base: {'*': [b]}");
    let mut master = fleet.prepare_master("m1", json!({"file_roots": {"base": [fleet.dir()]}}));
    let settings = json!({"startup_states": "sls", "sls_list": ["a", "b"]});
    let mut minion = fleet.prepare_minion("web", &[&master], settings);
    minion.start();
    master.start();
    let applied = |master: &Master| {
        let events = master.events("salt/job/*/ret/web").into_iter();
        events.filter(|(_, body)| body["fun"] == "state.apply" && body["success"] == true).count()
    };
    wait_until("the first run's return", || applied(&master) == 1);
    minion.configure(json!({"startup_states": "highstate"}));
    minion.restart();
    wait_until("the second run's return", || applied(&master) == 2);
    assert_eq!(fs::read_to_string(file).unwrap(), "a\nb\nb\n");
}

#[test]
fn an_invalid_job_in_the_settings_fails_startup() {
    let fleet = Fleet::new();
    let minion = fleet.prepare_minion("web", &[], json!({}));
    fs::create_dir(minion.dir().join("minion.d")).unwrap();
    let job = |line: &str| format!("schedule:\n  j:\n    function: test.ping\n    {line}\n");
    for (text, message) in [
        (job("returner: mysql"), "line 4: schedule.j.returner: unknown key"),
        (job("seconds: -1"), "line 4: schedule.j.seconds: expected 0 or more"),
        (job("seconds: 0"), "line 2: schedule.j: expected an interval"),
        (job("cron: '0 0 30 2 *'"), "line 4: schedule.j.cron: the expression matches no date"),
        (job("when: teatime"), "line 4: schedule.j.when: `teatime` is none of"),
        (job("splay: {start: 2, end: 1}"), "line 4: schedule.j.splay: `end` is less"),
        (job("days: 1\n    cron: '@daily'"), "line 2: schedule.j: give only one of"),
        (
            job("").replace("ping", "pign"),
            "line 3: schedule.j.function: 'test.pign' is not available",
        ),
        (
            "schedule:\n  skip_function: x".into(),
            "line 2: schedule.skip_function: it is not supported",
        ),
        ("startup_states: top".into(), "line 1: startup_states: `top` is not supported"),
    ] {
        fs::write(minion.dir().join("minion.d/s.conf"), text).unwrap();
        minion.client("brine-minion", &[]).fails(1, &format!("s.conf, {message}"));
    }
}
