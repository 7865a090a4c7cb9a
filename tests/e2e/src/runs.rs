//! A run is stored: it outlives its client and its master, and no step runs twice on a target.

mod access;
mod cluster;

use std::fs;
use std::process::{Child, Stdio};

use brine_harness::{Fleet, Master, Minion, Outcome, spawn_tied, wait_for, wait_until};
use serde_json::{Value, json};

/// The files of the tests' steps. A step notes that it runs, waits until it is not held, and fails
/// while it is broken.
struct Steps<'a>(&'a Fleet);

impl<'a> Steps<'a> {
    fn new(fleet: &'a Fleet) -> Self {
        fs::create_dir(fleet.dir().join("states")).unwrap();
        let script = "cd \"$(dirname \"$0\")\"; echo $1-$MINION >> notes\n\
            while [ -e hold-$1 ]; do sleep 0.02; done; [ ! -e broken-$1-$MINION ]\n";
        fleet.write("step.sh", script);
        Self(fleet)
    }

    fn settings(&self) -> Value {
        json!({"file_roots": {"base": [self.0.dir().join("states")]}})
    }

    fn minion(&self, id: &str, masters: &[&Master]) -> Minion {
        let mut minion = self.0.prepare_minion(id, masters, json!({}));
        minion.set_env("MINION", id);
        minion.start();
        wait_until("the minion", || masters[0].brine(&[id, "test.ping"]).code == 0);
        minion
    }

    /// A step on all minions, with more arguments.
    fn step(&self, name: &str, more: Value) -> Value {
        let command = format!("sh {}/step.sh {name}", self.0.dir().display());
        let mut all = json!({"name": "cmd.run", "tgt": "*", "arg": [command]});
        let all = all.as_object_mut().unwrap();
        all.extend(more.as_object().unwrap().clone());
        let arguments = Vec::from_iter(all.iter().map(|(name, it)| json!({name: it})));
        json!({"salt.function": arguments})
    }

    /// Writes a file in which each step requires the one before it.
    fn write(&self, file: &str, steps: &[(&str, Value)]) {
        let mut text = String::new();
        for (index, (id, step)) in steps.iter().enumerate() {
            let mut step = step.clone();
            let arguments = step.as_object_mut().unwrap().values_mut().next().unwrap();
            let arguments = arguments.as_array_mut().unwrap();
            if index > 0 && !arguments.iter().any(|it| it.get("onfail").is_some()) {
                let before = steps[..index].iter().rfind(|it| !it.0.starts_with("undo")).unwrap();
                arguments.push(json!({"require": [before.0]}));
            }
            text += &format!("{id}: {step}\n");
        }
        self.0.write(&format!("states/{file}.sls"), format!("#!yaml\n{text}"));
    }

    fn write_plain(&self, file: &str, names: &[&str]) {
        self.write(
            file,
            &Vec::from_iter(names.iter().map(|name| (*name, self.step(name, json!({}))))),
        );
    }

    fn set(&self, flag: &str) {
        self.0.write(flag, "");
    }

    fn clear(&self, flag: &str) {
        fs::remove_file(self.0.dir().join(flag)).unwrap();
    }

    /// What has run, sorted.
    fn notes(&self) -> String {
        let text = fs::read_to_string(self.0.dir().join("notes")).unwrap_or_default();
        let mut notes = Vec::from_iter(text.lines());
        notes.sort_unstable();
        notes.join(" ")
    }

    #[track_caller]
    fn wait_for(&self, note: &str) {
        wait_until(note, || self.notes().contains(note));
    }
}

#[track_caller]
fn start(master: &Master, file: &str) -> String {
    let started = master.answer(&["--async", "state.orchestrate", file]);
    let jid = started["jid"].as_str().unwrap();
    assert_eq!(started["tag"], format!("salt/run/{jid}"));
    jid.into()
}

#[track_caller]
fn wait_for_status(master: &Master, jid: &str, status: &str) -> Value {
    master.wait_for_answer(&["state.orchestrate_status", jid], |run| run["status"] == status)
}

fn statuses(run: &Value) -> String {
    let steps = run["steps"].as_array().unwrap().iter();
    Vec::from_iter(steps.map(|step| step["status"].as_str().unwrap())).join(" ")
}

fn spawn_client(master: &Master, arguments: &[&str]) -> Child {
    let mut command = master.command("brine-run");
    command.args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped());
    spawn_tied(command)
}

fn finish(client: Child) -> Outcome {
    let output = client.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Outcome { code: output.status.code().unwrap(), stdout, stderr }
}

fn latest_jid(master: &Master) -> String {
    wait_for("a run", || {
        Some(master.answer(&["state.orchestrate_list"])[0]["jid"].as_str()?.to_owned())
    })
}

#[test]
fn a_run_outlives_its_client_and_its_master_and_is_a_job() {
    let fleet = Fleet::new();
    let steps = Steps::new(&fleet);
    let mut master = fleet.master("m1", steps.settings());
    let _minion = steps.minion("a", &[&master]);
    steps.write_plain("inner", &["s2", "s3"]);
    let nested = json!({"salt.runner": [{"name": "state.orchestrate"}, {"mods": "inner"}]});
    steps.write(
        "deploy",
        &[
            ("s1", steps.step("s1", json!({}))),
            ("nested", nested),
            ("s4", steps.step("s4", json!({}))),
        ],
    );
    ["hold-s1", "hold-s2"].iter().for_each(|flag| steps.set(flag));

    let client =
        spawn_client(&master, &["state.orchestrate", "deploy", "pillar={password: hunter2}"]);
    steps.wait_for("s1-a");
    let jid = &latest_jid(&master);
    Outcome::of(std::process::Command::new("kill").args(["-INT", &client.id().to_string()])).ok();
    finish(client).fails(130, &format!("brine-run state.orchestrate_cancel {jid}"));

    // The files were compiled once, and a watcher waits for its master.
    fleet.write("states/deploy.sls", "{% broken");
    let watcher = spawn_client(&master, &["--out=json", "state.orchestrate_watch", jid]);
    steps.clear("hold-s1");
    steps.wait_for("s2-a");
    master.wait_for_answer(&["audit.list", "fun=state.orchestrate_watch"], |entries| {
        entries[0].is_object()
    });
    assert_eq!(statuses(&wait_for_status(&master, jid, "running")), "succeeded running pending");
    master.kill();
    master.start();
    assert_eq!(master.answer(&["jobs.list_job", jid])["States"]["m1_master"], "running");
    steps.clear("hold-s2");
    let answer = finish(watcher).ok().json();
    assert_eq!(steps.notes(), "s1-a s2-a s3-a s4-a");
    assert_eq!(
        (&answer["retcode"], answer["data"]["m1"].as_object().unwrap().len()),
        (&json!(0), 3)
    );

    assert_eq!(master.answer(&["jobs.lookup_jid", jid])["m1_master"]["return"], answer);
    for end in ["new", "ret"] {
        wait_until(end, || master.events(&format!("salt/run/{jid}/{end}")).len() == 1);
    }
    for runner in [&["jobs.list_job", jid][..], &["state.orchestrate_status", jid], &["audit.list"]]
    {
        assert!(!master.answer(runner).to_string().contains("hunter2"), "{runner:?}");
    }
    let rows = master.run(&["state.orchestrate_list", "format=csv", "name=dep*"]).ok().stdout;
    assert!(
        rows.lines().count() == 2 && rows.contains(&format!("{jid},succeeded,deploy,")),
        "{rows}"
    );
    assert_eq!(master.answer(&["status"])["runs"]["succeeded"], 2);

    let failed = master.run(&["state.orchestrate", "deploy"]);
    assert!(failed.code == 1 && failed.stdout.contains("failed to compile"), "{failed:?}");
    master.run(&["--async", "state.orchestrate", "deploy"]).fails(2, "nothing has started");
    master.run(&["state.orchestrate_resume", jid]).fails(2, "has ended");
    master.run(&["state.orchestrate_status", "20200101000000000000"]).fails(1, "there is no run");
    assert_eq!(master.answer(&["state.orchestrate_list"]).as_array().unwrap().len(), 2);
}

#[test]
fn a_run_is_paused_cancelled_and_resumed_only_where_it_did_not_succeed() {
    let fleet = Fleet::new();
    let steps = Steps::new(&fleet);
    let mut master = fleet.master("m1", steps.settings());
    let _minions = ["a", "b"].map(|id| steps.minion(id, &[&master]));
    steps.write(
        "deploy",
        &[
            ("s1", steps.step("s1", json!({}))),
            ("s2", steps.step("s2", json!({"batch": 1, "allow_fail": 2}))),
            ("s3", steps.step("s3", json!({}))),
            ("undo", steps.step("undo", json!({"tgt": "b", "onfail": ["s3"]}))),
            ("s4", steps.step("s4", json!({}))),
        ],
    );
    ["hold-s1", "hold-s2", "broken-s3-b"].iter().for_each(|flag| steps.set(flag));
    let jid = &start(&master, "deploy");
    steps.wait_for("s1-a s1-b");
    assert_eq!(master.answer(&["state.orchestrate_pause", jid])["status"], "paused");
    steps.clear("hold-s1");
    master.wait_for_answer(&["state.orchestrate_status", jid], |run| run["steps_ended"] == 1);
    master.restart();
    wait_until("the minions", || master.brine(&["*", "test.ping"]).code == 0);
    master.wait_for_answer(&["state.orchestrate_status", jid], |run| {
        run["status"] == "paused" && statuses(run) == "succeeded pending pending pending pending"
    });

    master.answer(&["state.orchestrate_resume", jid]);
    steps.wait_for("s2-a");
    let run = master.answer(&["state.orchestrate_cancel", jid]);
    assert_eq!(statuses(&run), "succeeded cancelled pending pending pending");
    assert_eq!(run["status"], "cancelled");
    steps.clear("hold-s2");
    assert_eq!(steps.notes(), "s1-a s1-b s2-a");

    for _ in 0..2 {
        master.answer(&["state.orchestrate_resume", jid]);
        let run = wait_for_status(&master, jid, "failed");
        assert_eq!(statuses(&run), "succeeded succeeded failed succeeded skipped");
        assert_eq!(run["steps"][2]["failed"], json!(["b"]));
    }
    assert_eq!(master.run(&["state.orchestrate_watch", jid]).code, 1);
    steps.clear("broken-s3-b");
    master.answer(&["state.orchestrate_resume", jid]);
    master.run(&["state.orchestrate_watch", jid]).ok();
    assert_eq!(steps.notes(), "s1-a s1-b s2-a s2-b s3-a s3-b s3-b s3-b s4-a s4-b undo-b undo-b");
    assert_eq!(master.answer(&["jobs.lookup_jid", jid])["m1_master"]["success"], true);

    let retried = json!({"subset": 1, "retry": {"attempts": 3, "interval": 0}});
    steps.write("some", &[("some", steps.step("some", retried))]);
    ["broken-some-a", "broken-some-b"].iter().for_each(|flag| steps.set(flag));
    let jid = &start(&master, "some");
    let drawn = wait_for_status(&master, jid, "failed")["steps"][0]["failed"].clone();
    for _ in 0..6 {
        master.answer(&["state.orchestrate_resume", jid]);
        assert_eq!(wait_for_status(&master, jid, "failed")["steps"][0]["failed"], drawn);
    }
    assert_ne!(steps.notes().contains("some-a"), steps.notes().contains("some-b"));

    let command = format!("sh {}/step.sh roll-$MINION", fleet.dir().display());
    let rollout =
        json!([{"tgt": "*"}, {"fun": "cmd.run"}, {"arg": [command]}, {"max_failures": 1}]);
    steps.write("roll", &[("roll", json!({"salt.rollout": rollout}))]);
    steps.set("hold-roll-b");
    let jid = &start(&master, "roll");
    steps.wait_for("roll-b-b");
    assert_eq!(master.answer(&["state.orchestrate_cancel", jid])["status"], "cancelled");
    steps.clear("hold-roll-b");
}

#[test]
fn an_interrupted_runner_is_unknown_and_a_restored_master_repeats_nothing() {
    let fleet = Fleet::new();
    let steps = Steps::new(&fleet);
    let mut master = fleet.master("m1", steps.settings());
    let _minion = steps.minion("a", &[&master]);
    let command = format!("sh {}/step.sh r1", fleet.dir().display());
    let runner =
        json!({"salt.runner": [{"name": "salt.execute"}, {"arg": ["a", "cmd.run", [command]]}]});
    steps.write("runner", &[("r1", runner), ("r2", steps.step("r2", json!({})))]);
    steps.write_plain("deploy", &["s1", "s2"]);
    ["hold-r1", "hold-s1"].iter().for_each(|flag| steps.set(flag));
    let [of_runner, deploy] = &["runner", "deploy"].map(|file| start(&master, file));
    steps.wait_for("r1-a s1-a");
    let backup = master.answer(&["backup.create"])["path"].as_str().unwrap().to_owned();

    master.kill();
    master.start();
    let run = wait_for_status(&master, of_runner, "failed");
    assert_eq!(
        (statuses(&run), &run["steps"][0]["unknown"]),
        ("unknown skipped".into(), &json!(["salt.execute"]))
    );
    ["hold-r1", "hold-s1"].iter().for_each(|flag| steps.clear(flag));
    wait_for_status(&master, deploy, "succeeded");

    master.kill();
    master.client("brine-master", &["--restore", &backup]).ok();
    master.start();
    let run = wait_for_status(&master, deploy, "failed");
    assert!(run["reason"].as_str().unwrap().contains("restored from a backup"), "{run}");
    assert_eq!(statuses(&run), "unknown pending");
    wait_until("the minion", || master.brine(&["a", "test.ping"]).code == 0);
    assert_eq!(steps.notes(), "r1-a s1-a s2-a");
}

#[test]
fn only_a_run_that_has_ended_expires() {
    let fleet = Fleet::new();
    let steps = Steps::new(&fleet);
    let mut settings = steps.settings();
    settings["keep_jobs_seconds"] = 2.into();
    let master = fleet.master("m1", settings);
    let wait = json!({"salt.wait_for_event": [{"name": "never"}, {"id_list": ["a"]}]});
    steps.write("wait", &[("wait", wait)]);
    let [open, ended] = &["wait", "wait"].map(|file| start(&master, file));
    master.answer(&["state.orchestrate_cancel", ended]);
    wait_until("its expiry", || master.run(&["state.orchestrate_status", ended]).code == 1);
    master.wait_for_answer(&["state.orchestrate_list"], |runs| {
        runs[1].is_null() && runs[0]["jid"] == *open
    });
    assert_eq!(master.answer(&["jobs.list_job", open])["States"]["m1_master"], "running");
}
