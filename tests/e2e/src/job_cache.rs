//! Runners and `brine-call` in the job cache, and the runners that search it.

use brine_harness::{Fleet, Master, Outcome, wait_for};
use serde_json::{Value, json};

/// The functions of the listed jobs, oldest first, without the runners that the harness calls.
fn functions(master: &Master, filters: &[&str]) -> String {
    let jobs = master.answer(&[&["jobs.list_jobs"], filters].concat());
    let jobs = jobs.as_object().unwrap().values();
    let functions = jobs.map(|job| job["Function"].as_str().unwrap());
    Vec::from_iter(functions.filter(|name| !name.starts_with("runner."))).join(" ")
}

fn last_run(master: &Master, function: &str) -> (String, Value) {
    let filter = format!("function={function}");
    let found = master.wait_for_answer(&["jobs.last_run", &filter], Value::is_object);
    found.as_object().unwrap().clone().into_iter().next().unwrap()
}

#[test]
fn runners_are_jobs_with_events_and_can_run_asynchronously() {
    let fleet = Fleet::new();
    std::fs::create_dir(fleet.dir().join("pillar")).unwrap();
    fleet.write("pillar/top.sls", "base: {'*': [db]}");
    fleet.write("pillar/db.sls", "word: s3cret");
    let roots = json!({"base": [fleet.dir().join("pillar")]});
    let mut master = fleet.master("m1", json!({"pillar_roots": roots}));
    let _minion = fleet.minion("web", &[&master], json!({}));
    assert_eq!(master.answer(&["manage.up"]), json!(["web"]));
    let (jid, job) = last_run(&master, "runner.manage.up");
    let stored = &job["Result"]["m1_master"]["return"];
    assert_eq!(json!([stored["return"], stored["success"]]), json!([["web"], true]));
    let (tags, bodies): (Vec<_>, Vec<_>) = wait_for("both events", || {
        Some(master.events("salt/run/*")).filter(|events| events.len() == 2)
    })
    .into_iter()
    .unzip();
    assert_eq!(tags, ["new", "ret"].map(|name| format!("salt/run/{jid}/{name}")));
    assert_eq!(
        json!([bodies[1]["fun"], bodies[1]["return"]]),
        json!(["runner.manage.up", ["web"]])
    );

    assert!(master.answer(&["pillar.show_pillar", "web"]).to_string().contains("s3cret"));
    master.run(&["--async", "pillar.show_pillar", "web"]).fails(2, "never stored");
    master.run(&["--async", "manage.nope"]).fails(2, "not available");
    master.run(&["manage.up", "password=s3cret"]).fails(2, "unknown argument");
    let (failed, job) = last_run(&master, "runner.manage.up");
    assert_eq!(master.answer(&["jobs.exit_success", &failed]), json!({"m1_master": false}));
    let shown = json!([job, last_run(&master, "runner.pillar.*").1, master.events("salt/run/*")]);
    assert!(!shown.to_string().contains("s3cret"), "{shown}");

    let started = master.answer(&["--async", "manage.up"]);
    let ret = format!("{}/ret", started["tag"].as_str().unwrap());
    wait_for("the return", || master.events(&ret).pop());
    let returns = master.answer(&["jobs.lookup_jid", started["jid"].as_str().unwrap()]);
    assert_eq!(returns["m1_master"]["return"], json!(["web"]));

    let slow = master.answer(&["--async", "salt.execute", "web", "test.sleep", "arg=[60]"]);
    let show = ["jobs.list_job", slow["jid"].as_str().unwrap()];
    assert_eq!(master.answer(&show)["Counts"], json!({"running": 1}));
    master.kill();
    master.start();
    master.wait_for_answer(&show, |job| job["Counts"] == json!({"lost": 1}));
}

#[test]
fn runs_of_brine_call_are_jobs_even_if_no_master_was_reachable() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let mut minion = fleet.minion("web", &[&master], json!({}));
    minion.answer(&["--local", "test.version"]);
    minion.answer(&["--no-return-event", "test.version"]);
    minion.answer(&["test.echo", "hello"]);
    let (jid, job) = last_run(&master, "test.echo");
    assert_eq!(json!([job["Target"], job["Result"]["web"]["return"]]), json!(["web", "hello"]));
    wait_for("its event", || master.events(&format!("salt/job/{jid}/ret/web")).pop());

    master.stop();
    assert_eq!(minion.call(&["cmd.run", "exit 3", "stdin=s3cret"]).code, 1);
    master.start();
    let (_, job) = last_run(&master, "cmd.run");
    assert!(job["Result"]["web"]["success"] == false && !job.to_string().contains("s3cret"));

    // Without a daemon, a call that has reached the master reports itself.
    minion.stop();
    minion.answer(&["pillar.items"]);
    assert_eq!(last_run(&master, "pillar.items").1["Result"]["web"]["return"], "VALUE_TRIMMED");
    assert_eq!(functions(&master, &[]), "test.echo cmd.run pillar.items");
}

#[test]
fn jobs_are_found_by_user_time_function_target_and_metadata() {
    let fleet = Fleet::new();
    // A page of the bank then holds few jobs.
    let master = fleet.master("m1", json!({"cluster_cache_replicate_batch_size": 3}));
    let _minions = ["web", "db"].map(|id| fleet.minion(id, &[&master], json!({})));
    master.job(&["-L", "web,db", "test.ping"]);
    let mut as_alice = master.command("brine");
    as_alice.args(["db", "test.arg", "metadata={ticket: 7}"]);
    Outcome::of(as_alice.env("SUDO_USER", "alice")).ok();
    master.brine(&["web", "cmd.run", "exit 1"]);
    (0..8).for_each(|number| drop(master.job(&["web", "test.echo", &number.to_string()])));

    let (jid, job) = last_run(&master, "test.arg");
    assert_eq!(master.answer(&["jobs.print_job", &jid])[&jid], job);
    let time = job["StartTime"].as_str().unwrap();
    let (start, end) = (format!("start_time={time}"), format!("end_time={time}"));
    for (filters, expected) in [
        (vec!["user=*alice"], "test.arg"),
        (vec!["search_metadata={ticket: 7}"], "test.arg"),
        (vec!["search_metadata={ticket: 8}"], ""),
        (vec!["search_target=db"], "test.ping test.arg"),
        (vec!["search_function=[cmd.*, '*.ping']", "since=1h"], "test.ping cmd.run"),
        (vec![end.as_str()], "test.ping test.arg"),
        (vec![start.as_str(), "search_function=*.ping,*.arg"], "test.arg"),
        (vec!["start_time=2999, Mar 16 19:00"], ""),
    ] {
        assert_eq!(functions(&master, &filters), expected, "{filters:?}");
    }
    let latest = master.answer(&["jobs.list_jobs_filter", "10"]);
    let jids = Vec::from_iter(latest.as_array().unwrap().iter().map(|job| job["JID"].clone()));
    let all = master.answer(&["jobs.list_jobs"]);
    let all = Vec::from_iter(all.as_object().unwrap().keys());
    assert_eq!(json!(jids), json!(all[all.len() - 10..]));
    let failed = last_run(&master, "cmd.run").0;
    assert_eq!(master.answer(&["jobs.exit_success", &failed]), json!({"web": false}));
    assert_eq!(master.answer(&["jobs.exit_success", &jid]), json!({"db": true}));
    assert_eq!(master.answer(&["jobs.last_run", "function=none"]), false);
}
