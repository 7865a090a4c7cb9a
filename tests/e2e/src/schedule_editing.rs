//! Changing the schedule with functions and states, with and without a daemon.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use brine_harness::{Fleet, Minion, Site, wait_until};
use serde_json::{Value, json};

fn names(minion: &Minion, keywords: &[&str]) -> Vec<String> {
    let list = minion.answer(&[&["schedule.list", "return_yaml=False"], keywords].concat());
    let mut names = Vec::from_iter(list.as_object().unwrap().keys().cloned());
    names.sort();
    names
}

#[test]
fn a_change_reaches_the_daemon_at_once_and_survives_a_restart() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let own = json!({"schedule": {"own": {"function": "test.ping", "days": 1}}});
    let mut minion = fleet.minion("web", &[&master], own);
    let ran = fleet.dir().join("ran");
    let touch = format!("job_args=[touch {}]", ran.display());
    let added =
        master.job(&["web", "schedule.add", "tick", "function=cmd.run", &touch, "seconds=0.05"]);
    assert_eq!(added["web"]["changes"], json!({"tick": "added"}));
    wait_until("the job to run", || ran.exists());
    minion.answer(&["schedule.add", "brief", "function=test.ping", "when=17:00", "persist=False"]);
    minion.answer(&["schedule.add", "never", "function=test.ping", "test=True"]);
    minion.answer(&["--local", "schedule.disable_job", "tick"]);
    assert_eq!(names(&minion, &[]), ["brief", "own", "tick"]);
    assert_eq!(names(&minion, &["offline=True"]), ["own", "tick"]);
    for (words, why) in [
        (&["schedule.add", "own", "function=test.ping"][..], "already exists"),
        (&["schedule.add", "enabled", "function=test.ping"], "cannot be the name"),
        (&["schedule.add", "j", "function=test.pign"], "'test.pign' is not available"),
        (&["schedule.add", "j", "function=test.ping", "returner=x"], "`returner`"),
        (&["schedule.modify", "own", "cron=never"], "own.cron"),
        (&["schedule.delete", "j"], "does not exist"),
    ] {
        minion.call(words).fails(1, why);
    }

    minion.answer(&["schedule.modify", "own", "cron=0 3 * * *"]);
    minion.answer(&["schedule.disable"]);
    minion.restart();
    assert_eq!(names(&minion, &[]), ["enabled", "own", "tick"]);
    assert_eq!(minion.answer(&["schedule.is_enabled"]), false);
    assert_eq!(minion.answer(&["schedule.is_enabled", "tick"])["enabled"], false);
    let own = minion.answer(&["schedule.is_enabled", "own"]);
    assert_eq!([&own["cron"], &own["days"]], [&json!("0 3 * * *"), &Value::Null]);

    let _ = fs::remove_file(&ran);
    minion.answer(&["schedule.enable_job", "tick"]);
    minion.answer(&["schedule.enable"]);
    wait_until("the job to run again", || ran.exists());
    minion.answer(&["schedule.delete", "tick", "persist=False"]);
    minion.answer(&["schedule.reload"]);
    assert_eq!(names(&minion, &[]), ["enabled", "own", "tick"]);
    minion.answer(&["schedule.purge", "persist=False"]);
    minion.answer(&["schedule.save"]);
    assert_eq!(names(&minion, &["offline=True"]), ["enabled"]);
}

#[test]
fn the_states_work_without_a_daemon_and_leave_other_sources_alone() {
    let site = Site::masterless();
    site.set_pillar(&json!({"schedule": {"theirs": {"function": "test.ping"}}}));
    let directory = site.minion.dir().join("minion.d");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("ops.conf"), "schedule: {ops: {function: test.ping, days: 1}}")
        .unwrap();
    let job = "job: {schedule.present: [function: state.sls, job_args: ['007', 'a: b'], splay: {start: 0, end: 9}, ";
    for sls in [
        format!("{job}minutes: 5]}}"),
        format!("{job}when: [Monday 5pm, '17:00']]}}"),
        "job: schedule.disabled".into(),
        "job: schedule.enabled".into(),
        "job: schedule.absent".into(),
    ] {
        site.apply(&sls, &["test=True"]).assert_summary("job:would");
        site.apply(&sls, &[]).assert_summary("job:changed");
        site.apply(&sls, &[]).assert_summary("job:ok");
    }
    let file = directory.join("_schedule.conf");
    let saved = fs::read_to_string(&file).unwrap();
    assert!(!saved.contains("ops") && file.metadata().unwrap().permissions().mode() & 0o77 == 0);

    let sls = "ops: {schedule.present: [function: test.ping, cron: '@daily']}
theirs: schedule.absent
old: {schedule.present: [function: test.ping, returner: mysql]}
brief: {schedule.present: [function: test.ping, persist: False]}";
    let applied =
        site.apply(sls, &[]).assert_summary("ops:failed theirs:failed old:failed brief:failed");
    for (id, why) in
        [("ops", "another settings file"), ("theirs", "in the pillar"), ("old", "`returner`")]
    {
        assert!(
            applied.result(id)["comment"].as_str().unwrap().contains(why),
            "{}",
            applied.result(id)
        );
    }
    assert_eq!(fs::read_to_string(&file).unwrap(), saved);
}
