//! Jobs and events.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use brine_harness::spawn_tied;

use super::*;

/// The jid of the latest job with this function.
fn jid_of(master: &Master, function: &str) -> String {
    let jobs = master.answer(&["jobs.list_jobs", &format!("search_function={function}")]);
    jobs.as_object().unwrap().keys().max().unwrap().clone()
}

fn parse_event(line: &str) -> (String, Value) {
    let (tag, body) = line.split_once('\t').unwrap();
    (tag.to_owned(), serde_json::from_str(body).unwrap())
}

#[test]
fn a_user_sees_anothers_job_and_its_events_only_where_they_could_run_it() {
    require!(Uid::effective().is_root(), "root");
    let fleet = Fleet::new();
    let masters: [Master; 2] = fleet.cluster(settings(&fleet));
    let [master, other] = masters.each_ref();
    let [web1, mut web2, db] = hosts(&fleet, &[master, other]);
    let web = User(WEB, &fleet, other);
    let follow = ["brine-run", "state.event", "since=0"];
    let mut command = command_of(WEB, &fleet, other, &follow);
    command.stdout(Stdio::piped());
    let mut follower = spawn_tied(command);

    master.job(&["-C", "web* or zzq* or T@vm", "grains.item", "id", "team"]);
    master.job(&["web1", "cmd.run", "echo zzq"]);
    master.job(&["zzq-db", "test.echo", "zzq"]);
    master.answer(&["cache.grains"]);
    web.run(&["brine", "web1", "test.version"]).ok();
    web.answer(&["manage.up"]);
    let [shared, command, on_db, own] = ["grains.item", "cmd.run", "test.echo", "test.version"]
        .map(|function| jid_of(master, function));
    db.call(&["event.send", "app/web1", "{id: web1, note: zzq}"]).ok();
    db.call(&["event.send", &format!("salt/state_result/{own}/zzq-db/x")]).ok();
    wait_until("the hidden events", || other.events("salt/state_result/*").len() == 1);
    web1.call(&["event.send", "app/last"]).ok();

    assert_eq!(keys(&web.answer(&["jobs.lookup_jid", &shared])), "vm1 vm2 web1 web2");
    let job = web.answer(&["jobs.list_job", &shared]);
    assert_eq!(
        (&job["Target"], &job["Counts"]),
        (&json!("vm1,vm2,web1,web2"), &json!({"returned": 4}))
    );
    let listed = web.answer(&["jobs.list_jobs"]);
    let functions = listed.as_object().unwrap().values().map(|job| &job["Function"]);
    let functions = Vec::from_iter(functions);
    assert_eq!(json!(functions), json!(["grains.item", "test.version", "runner.manage.up"]));
    assert_eq!(web.answer(&["jobs.list_jobs", "search_target=*z*"]), json!({}));
    for jid in [&command, &on_db, &jid_of(master, "runner.cache.grains")] {
        web.runner(&["jobs.lookup_jid", jid]).fails(1, "there is no job");
        web.runner(&["jobs.cancel", jid]).fails(1, "there is no job");
    }
    User(NOT_DB, &fleet, other).runner(&["jobs.list_job", &own]).fails(1, "there is no job");

    let mut events = Vec::new();
    for line in BufReader::new(follower.stdout.take().unwrap()).lines() {
        let line = line.unwrap();
        assert!(!line.contains(MARKER), "{line}");
        events.push(parse_event(&line));
        if line.starts_with("app/last") {
            break;
        }
    }
    follower.kill().unwrap();
    follower.wait().unwrap();
    let stored = web.run(&["brine-run", "state.event", "follow=False"]).ok().stdout;
    assert_eq!(Vec::from_iter(stored.lines().take(events.len()).map(parse_event)), events);
    let body = |tag: &str| events.iter().find(|(it, _)| it == tag).map(|(_, body)| body.clone());
    let new = body(&format!("salt/job/{shared}/new")).unwrap();
    assert_eq!((&new["minions"], &new["resources"]), (&json!(["web1", "web2"]), &json!(2)));
    assert_eq!(
        keys(&body(&format!("brine/job/{shared}/resources/web1")).unwrap()["returns"]),
        "vm1 vm2"
    );
    for (tag, is_shown) in [
        (format!("salt/job/{own}/ret/web1"), true),
        (format!("salt/run/{}/ret", jid_of(master, "runner.manage.up")), true),
        ("salt/minion/web2/start".into(), true),
        ("brine/resource/web1/package/registered".into(), true),
        ("brine/resource/web1/vm/registered".into(), false),
        (format!("salt/job/{command}/new"), false),
        ("salt/auth".into(), false),
    ] {
        assert_eq!(body(&tag).is_some(), is_shown, "{tag}");
        assert!(!other.events(&tag).is_empty(), "{tag}");
    }

    web2.stop();
    let queue = |target| {
        master.brine(&["--async", "--queue=60", "-L", target, "test.true"]).ok();
        jid_of(master, "test.true")
    };
    let (partly, wholly) = (queue("web2,zzq-db"), queue("web2"));
    assert_eq!(keys(&web.answer(&["jobs.active"])), format!("{partly} {wholly}"));
    web.runner(&["jobs.cancel", &partly]).fails(1, "permission denied");
    assert_eq!(web.answer(&["jobs.cancel", &wholly])["cancelled"], 1);
}
