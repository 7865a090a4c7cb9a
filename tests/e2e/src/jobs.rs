//! Jobs: every target is accounted for, and none runs twice.

mod cancel;
mod pinned;
mod shares;
mod takeover;

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use brine_harness::{Fleet, Master, Minion, Outcome, Relay, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

/// A shell command that records each start and end, and blocks until the gate is opened.
struct Gate {
    notes: PathBuf,
    opening: PathBuf,
}

impl Gate {
    fn new(fleet: &Fleet, name: &str) -> Self {
        Self { notes: fleet.write(name, ""), opening: fleet.dir().join(format!("{name}.open")) }
    }

    /// The command also exits when the fleet's directory is removed, in case its minion was killed.
    fn command(&self) -> String {
        let (notes, opening) = (self.notes.display(), self.opening.display());
        format!(
            "echo + >>{notes}; while [ -e {notes} ] && [ ! -e {opening} ]; do sleep 0.02; done; echo - >>{notes}; echo through"
        )
    }

    fn notes(&self) -> String {
        std::fs::read_to_string(&self.notes).unwrap().replace('\n', "")
    }

    fn wait_for(&self, notes: &str) {
        wait_until(&format!("the notes {notes}"), || self.notes() == notes);
    }

    fn open(&self) {
        std::fs::write(&self.opening, "").unwrap();
    }
}

fn spawn(master: &Master, arguments: &[&str]) -> Child {
    master
        .command("brine")
        .args(arguments)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn finish(client: Child) -> Outcome {
    client.wait_with_output().unwrap().into()
}

fn start(master: &Master, arguments: &[&str]) -> String {
    let said = master.brine(&[&["--async"], arguments].concat()).ok().stdout;
    said.strip_prefix("Executed command with job ID: ").unwrap().trim().to_owned()
}

fn wait_for_states(master: &Master, jid: &str, states: Value) {
    master.wait_for_answer(&["jobs.list_job", jid], |job| job["States"] == states);
}

fn stop(minion: &mut Minion, master: &Master) {
    minion.kill();
    master.wait_for_answer(&["manage.down", "timeout=1"], |down| {
        down.as_array().unwrap().contains(&minion.id().into())
    });
}

#[test]
fn a_job_reaches_only_its_targets_and_is_kept_with_its_events() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _a = fleet.minion("a", &[&master], json!({"dummy_resource_count": 2}));
    let _b = fleet.minion("b", &[&master], json!({"grains": {"role": "db"}}));
    master.wait_for_count(json!({"dummy": 2}));

    let returns = json!({"a": true, "dummy-0000001": true, "dummy-0000002": true});
    let ran =
        master.brine(&["--static", "--out=json", "--show-jid", "-C", "M@a", "test.ping"]).ok();
    assert_eq!(ran.json(), returns);
    let jid = ran.stderr.trim().strip_prefix("jid: ").unwrap();
    assert_eq!(master.brine(&["-G", "role:db", "test.echo", "007"]).ok().stdout, "b:\n    7\n");
    assert_eq!(master.job(&["b", "grains.item", "007"]), json!({"b": {"007": ""}}));
    master.brine(&["nobody", "test.ping"]).fails(1, "No minions matched");
    master.brine(&["b", "test.pong"]).fails(1, "Did you mean test.ping?");
    master.brine(&["b", "cmd.run", "exit 3"]).fails(1, "b:");
    let summary = master
        .brine(&["--summary", "-v", "T@minion", "-C", "cmd.run", "false"])
        .fails(1, "Executing job with jid");
    assert!(summary.stdout.contains("# of minions with errors: 2\n"), "{summary:?}");
    assert!(
        summary.stdout.contains("# of minions targeted: 2\n# of minions returned: 2\n"),
        "{summary:?}"
    );

    wait_until("the job's events", || master.events(&format!("*/job/{jid}/*")).len() == 3);
    let new = &master.events(&format!("salt/job/{jid}/new"))[0].1;
    assert_eq!(
        (&new["minions"], &new["resources"], &new["tgt_type"]),
        (&json!(["a"]), &json!(2), &json!("compound"))
    );
    let returned = &master.events(&format!("salt/job/{jid}/ret/a"))[0].1;
    assert_eq!(
        (&returned["return"], &returned["success"], &returned["fun"]),
        (&json!(true), &json!(true), &json!("test.ping"))
    );
    let batch = &master.events(&format!("brine/job/{jid}/resources/a"))[0].1;
    assert_eq!(batch["returns"], json!({"dummy-0000001": true, "dummy-0000002": true}));

    master.restart();
    assert_eq!(master.answer(&["jobs.lookup_jid", jid]), returns);
    let job = master.answer(&["jobs.list_job", jid]);
    assert_eq!(
        (&job["Target"], &job["Result"]["a"]),
        (&json!("M@a"), &json!({"return": true, "retcode": 0, "success": true}))
    );
    let listed = master.answer(&["jobs.list_jobs", "search_function=*.ping"]);
    assert_eq!(Vec::from_iter(listed.as_object().unwrap().keys()), [jid]);
    assert_eq!(master.answer(&["cache.grains", "b"])["b"]["role"], "db");

    master.configure(json!({"keep_jobs_seconds": 1}));
    master.restart();
    master.wait_for_answer(&["jobs.list_jobs"], |jobs| *jobs == json!({}));
    master.run(&["jobs.lookup_jid", jid]).fails(1, "keep_jobs_seconds");
}

#[test]
fn dead_minions_are_reported_at_once_frozen_ones_never_run_the_job_and_busy_ones_are_awaited() {
    let fleet = Fleet::new();
    let (master, gate) = (fleet.master("m1", json!({})), Gate::new(&fleet, "gate"));
    let [_busy, mut dead, frozen] =
        ["busy", "dead", "frozen"].map(|id| fleet.minion(id, &[&master], json!({})));
    stop(&mut dead, &master);
    frozen.pause();
    assert_eq!(
        master.answer(&["manage.status", "timeout=1"]),
        json!({"up": ["busy"], "down": ["dead", "frozen"]})
    );

    let mut client = spawn(&master, &["-t", "2", "--out=txt", "*", "cmd.run", &gate.command()]);
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "dead: Minion did not return. [Not connected]");
    assert!(lines.next().unwrap().starts_with("frozen: Minion did not return. [Expired]"));
    let active = master.answer(&["jobs.active"]);
    let (jid, job) = active.as_object().unwrap().iter().next().unwrap();
    assert_eq!(job["Running"], json!([{"busy": null}]));
    wait_for_states(
        &master,
        jid,
        json!({"busy": "running", "dead": "not connected", "frozen": "expired"}),
    );

    frozen.resume();
    dead.start();
    master.wait_for_answer(&["manage.up"], |up| *up == json!(["busy", "dead", "frozen"]));
    gate.open();
    assert_eq!(Vec::from_iter(lines), ["busy: through"]);
    finish(client).fails(1, "1 expired, 1 not connected");
    master.job(&["*", "test.ping"]);
    assert_eq!(gate.notes(), "+-");
    assert_eq!(master.answer(&["manage.versions"])["Up to date"]["dead"], brine_runtime::RELEASE);
}

#[test]
fn a_job_interrupted_by_a_restart_is_lost_and_not_rerun() {
    let fleet = Fleet::new();
    let (master, gate) = (fleet.master("m1", json!({})), Gate::new(&fleet, "gate"));
    let mut minion = fleet.minion("a", &[&master], json!({}));
    let client = spawn(&master, &["-t", "600", "--queue=600", "a", "cmd.run", &gate.command()]);
    gate.wait_for("+");
    minion.restart();
    finish(client).fails(1, "[Lost] The job was started, but the minion was restarted");
    master.job(&["a", "test.ping"]);
    assert_eq!(gate.notes(), "+");
}

#[test]
fn a_return_survives_an_outage_of_the_master_and_a_restart_of_the_minion() {
    let fleet = Fleet::new();
    let (mut master, gate) = (fleet.master("m1", json!({})), Gate::new(&fleet, "gate"));
    let mut minion = fleet.minion("a", &[&master], json!({}));
    let client = spawn(&master, &["a", "cmd.run", &gate.command()]);
    gate.wait_for("+");
    master.kill();
    let said = finish(client).fails(1, "brine-run jobs.lookup_jid").stderr;
    let jid = said.split(' ').find(|word| word.len() == 20).unwrap();
    gate.open();
    let returns = minion.data_dir().join("returns");
    let saved = || {
        returns
            .read_dir()
            .unwrap()
            .filter(|file| file.as_ref().unwrap().path().extension().is_none())
            .count()
    };
    wait_until("the return to be saved", || saved() == 1);
    minion.restart();
    master.start();
    master
        .wait_for_answer(&["jobs.lookup_jid", jid], |returns| *returns == json!({"a": "through"}));
    wait_until("the return to leave the minion", || saved() == 0);
    assert_eq!(gate.notes(), "+-");
}

#[test]
fn a_job_runs_once_when_its_dispatch_or_its_return_is_lost_in_transit() {
    let fleet = Fleet::new();
    let (master, gate) = (fleet.master("m1", json!({})), Gate::new(&fleet, "gate"));
    let relay = Relay::new(fleet.free_address(), master.address());
    let _minion =
        fleet.minion("a", &[&master], json!({"master": relay.address(), "heartbeat_interval": 60}));
    master.job(&["a", "test.ping"]);

    // Enough bytes for the notification, but not for the job itself.
    relay.hold_down_after(200);
    let jid = start(&master, &["-t", "600", "a", "cmd.run", &gate.command()]);
    wait_for_states(&master, &jid, json!({"a": "running"}));
    assert_eq!(gate.notes(), "");
    relay.cut();
    relay.heal();
    gate.wait_for("+");

    relay.hold_down_after(0);
    gate.open();
    wait_for_states(&master, &jid, json!({"a": "returned"}));
    relay.cut();
    relay.heal();
    master.wait_for_answer(&["manage.up", "timeout=1"], |up| *up == json!(["a"]));
    master.job(&["a", "test.ping"]);
    assert_eq!(
        (gate.notes().as_str(), master.events(&format!("salt/job/{jid}/ret/*")).len()),
        ("+-", 1)
    );
}

#[test]
fn a_target_whose_link_stays_broken_is_lost_until_its_return_comes() {
    let fleet = Fleet::new();
    let (master, gate) = (fleet.master("m1", json!({})), Gate::new(&fleet, "gate"));
    let relay = Relay::new(fleet.free_address(), master.address());
    let _minion = fleet.minion("a", &[&master], json!({"master": relay.address()}));
    let client = spawn(&master, &["-t", "1", "--show-jid", "a", "cmd.run", &gate.command()]);
    gate.wait_for("+");
    relay.cut();
    let said = finish(client)
        .fails(1, "[Lost] The job was started, but the link to the minion broke")
        .stdout;
    gate.open();
    relay.heal();
    wait_for_states(&master, &said["jid: ".len()..][..20], json!({"a": "returned"}));
}

#[test]
fn a_queued_job_runs_once_for_a_minion_that_returns_in_time_and_never_after() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let [patient, brief, voided] =
        ["patient", "brief", "voided"].map(|name| Gate::new(&fleet, name));
    [&patient, &brief, &voided].into_iter().for_each(Gate::open);
    let [mut a, mut b] = ["a", "b"].map(|id| fleet.minion(id, &[&master], json!({})));
    stop(&mut a, &master);
    stop(&mut b, &master);

    master
        .brine(&["--queue=600", "a", "cmd.run", &patient.command()])
        .fails(1, "[Not connected] The job is queued");
    let jid = start(&master, &["--queue=1", "a", "cmd.run", &brief.command()]);
    wait_for_states(&master, &jid, json!({"a": "expired"}));
    let jid = start(&master, &["--queue=600", "b", "cmd.run", &voided.command()]);
    master.key(&["-y", "-d", "b"]).ok();
    wait_for_states(&master, &jid, json!({"b": "expired"}));

    master.restart();
    a.start();
    b.start();
    patient.wait_for("+-");
    master.wait_for_answer(&["jobs.active"], |jobs| *jobs == json!({}));
    a.restart();
    master.wait_for_answer(&["manage.up"], |up| *up == json!(["a", "b"]));
    master.job(&["*", "test.ping"]);
    assert_eq!([&patient, &brief, &voided].map(Gate::notes), ["+-", "", ""]);
}

#[test]
fn the_master_drives_a_batch_within_its_size_also_after_the_client_has_gone_and_its_own_restart() {
    let fleet = Fleet::new();
    let (mut master, gate) = (fleet.master("m1", json!({})), Gate::new(&fleet, "gate"));
    let _minions = ["a", "b", "c", "d", "e"].map(|id| fleet.minion(id, &[&master], json!({})));

    let mut client = spawn(&master, &["-b", "40%", "--show-jid", "*", "cmd.run", &gate.command()]);
    let mut line = [0; "jid: \n".len() + 20];
    client.stdout.as_mut().unwrap().read_exact(&mut line).unwrap();
    let jid = str::from_utf8(&line[5..25]).unwrap();
    gate.wait_for("++");
    client.kill().unwrap();
    finish(client);
    master.restart();
    master.wait_for_answer(&["manage.down"], |down| *down == json!([]));
    wait_for_states(
        &master,
        jid,
        json!({"a": "running", "b": "running", "c": "waiting", "d": "waiting", "e": "waiting"}),
    );
    gate.open();
    master.wait_for_answer(&["jobs.list_job", jid], |job| job["Counts"] == json!({"returned": 5}));
    let at_once = gate
        .notes()
        .chars()
        .scan(0, |running, note| {
            *running += if note == '+' { 1 } else { -1 };
            Some(*running)
        })
        .max();
    assert_eq!((at_once, gate.notes().len()), (Some(2), 10));

    let stopped = master
        .brine(&["-b", "1", "--failhard", "--static", "--out=json", "*", "cmd.run", "exit 1"])
        .fails(1, "4 expired")
        .json();
    assert!(
        stopped["e"].as_str().unwrap().contains("--failhard") && stopped["a"] == "",
        "{stopped}"
    );
    assert_eq!(
        master
            .job(&["-b", "2", "--batch-wait", "0.1", "*", "test.ping"])
            .as_object()
            .unwrap()
            .len(),
        5
    );
    let chosen: std::collections::BTreeSet<_> = (0..20)
        .map(|_| master.job(&["--subset=2", "*", "test.ping"]))
        .map(|returns| {
            assert_eq!(returns.as_object().unwrap().len(), 2);
            returns.to_string()
        })
        .collect();
    assert!(chosen.len() > 1);
    master.brine(&["-b", "0", "*", "test.ping"]).fails(2, "such as 25%");
}

#[test]
fn a_running_job_can_be_found_and_killed() {
    let fleet = Fleet::new();
    let (master, gate) = (fleet.master("m1", json!({})), Gate::new(&fleet, "gate"));
    let minion = fleet.minion("a", &[&master], json!({}));
    let jid = start(&master, &["a", "cmd.run", &gate.command()]);
    gate.wait_for("+");
    assert_eq!(
        master.job(&["a", "saltutil.running"])["a"],
        json!([minion.answer(&["saltutil.find_job", &jid])])
    );
    assert_eq!(master.job(&["a", "saltutil.find_job", &jid])["a"]["arg"], json!([gate.command()]));
    master.job(&["a", "saltutil.kill_job", &jid]);
    master.wait_for_answer(&["jobs.lookup_jid", &jid], |returns| {
        *returns == json!({"a": "ERROR: the job was killed"})
    });
    assert_eq!(master.job(&["a", "saltutil.find_job", &jid]), json!({"a": {}}));
}

#[test]
fn many_answers_stream_in_every_format_and_a_closed_pipe_ends_them_quietly() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion(
        "a",
        &[&master],
        json!({"dummy_resource_count": 12_000, "resource_register_chunk_size": 1000}),
    );
    master.wait_for_count(json!({"dummy": 12_000}));
    let returns = master.job(&["-b", "25%", "dummy-*", "grains.get", "resource_id"]);
    assert!(
        returns.as_object().unwrap().iter().filter(|(id, value)| value == id).count() == 12_000
    );

    let skipped = master.brine(&["*", "cmd.run", r"printf 'a\033[2Jb'"]).ok();
    assert_eq!(skipped.stdout, "a:\n    a?[2Jb\n");
    assert!(skipped.stderr.contains("skipped 12000 resources of type dummy"), "{skipped:?}");
    master.brine(&["dummy-*", "cmd.run", "true"]).fails(1, "nothing was run");
    master
        .brine(&["dummy-0000001", "cmd.run", "true"])
        .fails(1, "'cmd.run' is not available for resources of type dummy");

    let file = fleet.dir().join("answers");
    master.brine(&["--out=yaml", "--out-file", file.to_str().unwrap(), "a", "test.ping"]).ok();
    assert_eq!(std::fs::read_to_string(file).unwrap(), "a: true\n");

    let mut client = spawn(&master, &["*", "grains.items"]);
    client.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    let ended = finish(client);
    assert_eq!((ended.code, ended.stderr.as_str()), (141, ""));
}

#[test]
fn a_rollout_reports_missed_targets_and_can_stop_at_the_first_failure() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _up = fleet.minion("up", &[&master], json!({"dummy_resource_count": 1}));
    fleet.minion("down", &[&master], json!({})).kill();
    master.wait_for_count(json!({"dummy": 1}));
    master.wait_for_answer(&["manage.down"], |down| *down == json!(["down"]));

    let listed = master.brine(&["-L", "up,typo, up", "test.ping"]).fails(1, "up:\n    True");
    assert!(listed.stderr.contains(r#"nor a resource: " up", "typo""#), "{listed:?}");
    assert!(listed.stdout.contains("typo:\n    Minion did not return."), "{listed:?}");
    master.brine(&["-C", "L@up,typo and T@minion", "test.ping"]).fails(1, r#": "typo""#);
    master.job(&["-C", "L@up,down and not L@down,typo", "test.ping"]);
    let failed = master.brine(&["up", "cmd.run", "exit 3"]);
    assert_eq!(failed.stderr, "ERROR: Minions returned with non-zero exit code\n");
    for _ in 0..8 {
        assert_eq!(master.job(&["--subset=1", "-C", "T@minion", "test.ping"]), json!({"up": true}));
    }
    master.brine(&["--subset=2", "-C", "T@minion", "test.ping"]).fails(1, "[Not connected]");
    let stopped =
        master.brine(&["-b", "1", "--failhard", "-C", "T@dummy or up", "cmd.run", "echo ran"]);
    stopped.fails(1, "another target failed");
}

#[test]
fn returns_queued_for_a_dead_master_do_not_displace_those_for_another() {
    let fleet = Fleet::new();
    let (m1, mut m2) = (fleet.master("m1", json!({})), fleet.master("m2", json!({})));
    let minion = fleet.minion("web", &[&m1, &m2], json!({"return_queue_max_bytes": 100_000}));
    let gate = Gate::new(&fleet, "gate");
    m2.brine(&["--async", "web", "cmd.run", &format!("{}; printf %099000d 0", gate.command())])
        .ok();
    wait_until("the job to start", || std::fs::metadata(&gate.notes).unwrap().len() > 0);
    m2.kill();
    std::fs::write(&gate.opening, "").unwrap();
    wait_until("its return to wait", || {
        minion.data_dir().join("returns").read_dir().unwrap().count() > 0
    });
    let text = "x".repeat(5000);
    assert_eq!(m1.job(&["web", "test.echo", &text]), json!({"web": text}));
}
