//! Reactions that run on a master.

use brine_harness::{Fleet, Master, wait_for, wait_until};
use serde_json::{Value, json};

use super::{Runs, logged, rules, send};
use crate::events::back_up;

pub(super) const RAN: &str = "salt/run/*/ret";

pub(super) const COUNT: &str = "count: {runner.manage.up: [tgt: '{{ data.id }}']}";

/// A runner that blocks until an event `go` is logged.
pub(super) const WAIT: &str =
    "wait: {runner.state.event: [args: [tagmatch: go, count: 1, since: 0]]}";

fn events_on_any<'a>(masters: impl IntoIterator<Item = &'a Master>, glob: &str) -> Vec<Value> {
    masters.into_iter().flat_map(|master| master.events(glob)).map(|(_, body)| body).collect()
}

#[test]
fn one_member_runs_each_runner_and_without_a_quorum_they_wait_while_jobs_go_on() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let job = runs.rule("data.data.n", "");
    let mut masters = fleet.cluster::<3>(rules(&fleet, &[("app/*", COUNT), ("app/*", &job)]));
    let minion = fleet.minion("a", &masters.each_ref(), json!({}));
    (1..=20).for_each(|n| send(&minion, "app/x", n));
    wait_until("the runners", || events_on_any(&masters, RAN).len() >= 20);

    masters[1..].iter_mut().for_each(|master| master.kill());
    send(&minion, "app/x", 21);
    masters[0].wait_for_log("the reactor's runners are waiting");
    send(&minion, "app/x", 22);
    runs.wait_for("22");
    // Pending runners survive a restart of their master.
    masters[0].stop();
    masters.iter_mut().for_each(|master| master.start());

    wait_until("the runners that waited", || events_on_any(&masters, RAN).len() >= 22);
    masters.iter().for_each(|master| drop(logged(master, "app/*", 22)));
    send(&minion, "app/x", 23);
    runs.wait_for("23");
    wait_until("the last runner", || events_on_any(&masters, RAN).len() >= 23);
    let ran = events_on_any(&masters, RAN);
    assert_eq!((ran.len(), &ran[0]["fun"]), (23, &json!("runner.manage.up")));
    assert!(ran.iter().any(|it| it["return"] == json!(["a"])), "{ran:?}");
}

#[test]
fn a_runner_interrupted_by_a_crash_is_reported_lost_and_not_rerun() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", rules(&fleet, &[("app/*", WAIT), ("app/*", COUNT)]));
    let minion = fleet.minion("a", &[&master], json!({}));
    send(&minion, "app/x", 1);
    // They start in order.
    logged(&master, RAN, 1);
    master.restart();

    let lost = &logged(&master, "brine/reactor/lost", 1)[0];
    assert_eq!(lost["fun"], "runner.state.event");
    assert_eq!(lost["event"], master.events("app/x")[0].1["event_id"]);
    send(&minion, "go", 0);
    send(&minion, "app/x", 2);
    let ran = logged(&master, RAN, 3);
    assert_eq!(ran.iter().filter(|it| it["fun"] == "runner.state.event").count(), 1);
}

#[test]
fn the_leader_reports_the_runner_of_a_member_that_stays_dead() {
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    masters[0].configure(rules(&fleet, &[("app/*", WAIT), ("app/*", COUNT)]));
    masters[0].restart();
    let minion = fleet.minion("a", &masters.each_ref(), json!({}));
    send(&minion, "app/x", 1);
    logged(&masters[0], RAN, 1);
    masters[0].kill();

    let lost = wait_for("the report", || events_on_any(&masters[1..], "brine/reactor/lost").pop());
    assert_eq!((&lost["master"], &lost["fun"]), (&json!("m1"), &json!("runner.state.event")));
}

#[test]
fn wheel_accepts_the_key_named_by_an_event_and_never_treats_an_id_as_a_pattern() {
    let fleet = Fleet::new();
    let rule = "{% if data.act == 'pend' and data.id != 'stranger' %}
accept: {wheel.key.accept: [match: {{ data.id }}]}
{% endif %}";
    let mut settings = rules(&fleet, &[("salt/auth", rule)]);
    settings["auto_accept"] = false.into();
    let master = fleet.master("m1", settings);
    let _minions = ["stranger", "*"].map(|id| {
        let mut minion = fleet.prepare_minion(id, &[&master], json!({}));
        minion.start();
        wait_until("its key", || master.events("salt/auth").iter().any(|(_, it)| it["id"] == id));
        minion
    });

    assert_eq!(logged(&master, "salt/wheel/*/ret", 1)[0]["return"], json!({"minions": ["*"]}));
    let keys = master.key(&["--out=json", "-L"]).ok().json();
    assert_eq!((&keys["minions"], &keys["minions_pre"]), (&json!(["*"]), &json!(["stranger"])));
}

#[test]
fn a_restored_master_reports_and_skips_runners_pending_in_the_backup() {
    let fleet = Fleet::new();
    let waits = format!("{{% for n in range(20) %}}\nn{{{{ n }}}}{WAIT}\n{{% endfor %}}");
    let mut master = fleet.master("m1", rules(&fleet, &[("app/*", &waits)]));
    let minion = fleet.prepare_minion("a", &[&master], json!({}));
    send(&minion, "app/x", 1);
    master.wait_for_answer(&["reactor.list"], |list| list[0]["reactions"] == 20);
    let restore = back_up(&fleet, &mut master);
    // A plain restart resumes the runners that had not started.
    master.wait_for_answer(&["reactor.list"], |list| list[0]["events"] == 1);
    assert!(master.events("brine/reactor/skipped").is_empty());
    restore(&mut master);
    // A backup has no lock file, which is how a master detects a restore.
    std::fs::remove_file(master.data_dir().join("lock")).unwrap();
    master.start();

    assert_eq!(logged(&master, "brine/reactor/skipped", 1)[0]["why"], "the data was restored");
    master.wait_for_answer(&["status"], |status| status["events"]["reactor_lag"] == 0);
    assert_eq!(master.answer(&["reactor.list"])[0]["events"], 0);
}

#[test]
fn a_reactor_that_lost_its_cursor_reports_it_and_replays_nothing() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", rules(&fleet, &[("app/*", COUNT)]));
    let minion = fleet.prepare_minion("a", &[&master], json!({}));
    send(&minion, "app/x", 1);
    logged(&master, RAN, 1);
    master.kill();
    std::fs::remove_file(master.data_dir().join("reactor")).unwrap();
    master.start();

    logged(&master, "brine/reactor/skipped", 1);
    send(&minion, "app/x", 2);
    logged(&master, RAN, 2);
    assert_eq!(master.answer(&["reactor.list"])[0]["events"], 1);
}
