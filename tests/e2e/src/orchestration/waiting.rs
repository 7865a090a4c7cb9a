//! `salt.wait_for_event`, and rebooting a host.

use brine_harness::{Fleet, Outcome, Sandbox, StateRun, wait_until, write_tree};
use serde_json::json;

use super::{master, minions, orchestrate};

#[test]
fn a_wait_uses_each_event_of_its_run_once_and_only_from_the_minion_itself() {
    let fleet = Fleet::new();
    let master = master(&fleet, json!({}));
    let [w1, _w2] = minions(&fleet, &master);
    w1.call(&["event.send", "app/old"]).ok();
    let sls = "
early: {salt.function: [name: event.send, tgt: '*', arg: [app/up, {host: w1, build: 7}]]}
both: {salt.wait_for_event: [name: 'app/*', id_list: [w1, w2], timeout: 30]}
again: {salt.wait_for_event: [name: 'app/*', id_list: [w1], timeout: 0]}
forge: {salt.function: [name: event.send, tgt: w2, arg: [db/up, {host: w1, id: w1}]]}
forged: {salt.wait_for_event: [name: db/up, event_id: host, id_list: [w1], timeout: 0.2]}
data: {salt.wait_for_event: [name: app/up, event_id: build, id_list: [7], timeout: 30]}
";
    let run = orchestrate(&fleet, &master, sls, &[]).assert_summary(
        "early:changed both:changed again:failed forge:changed forged:failed data:changed",
    );
    assert_eq!(run.result("both")["changes"]["minions_seen"].as_array().map(Vec::len), Some(2));
    assert_eq!(run.result("again")["comment"], "Timeout value reached.");
    assert!(run.result("forged")["warnings"].to_string().contains("of w2 for another minion"));
}

#[test]
fn a_wait_says_that_the_log_has_lost_events() {
    let fleet = Fleet::new();
    let master = master(&fleet, json!({"event_log_max_bytes": 1 << 20}));
    let _minion = fleet.minion("w1", &[&master], json!({}));
    let sls = "
send: {salt.function: [name: event.send, tgt: w1, arg: [app/up]]}
{% for n in range(12) %}
flood{{ n }}: {salt.function: [name: event.send, tgt: w1, arg: [noise, {x: {{ 'x' * 150000 }}}], no_log: True]}
{% endfor %}
wait: {salt.wait_for_event: [name: app/up, id_list: [w1], timeout: 0]}
";
    let run = orchestrate(&fleet, &master, sls, &[]);
    assert_eq!(run.result("wait")["result"], false);
    assert!(run.result("wait")["warnings"].to_string().contains("has lost events"));
}

#[test]
fn another_member_goes_on_waiting_from_the_runs_start() {
    let fleet = Fleet::new();
    let send = "{salt.function: [name: event.send, tgt: w1, arg: [app/up]]}";
    let sls = format!(
        "
one: {send}
first: {{salt.wait_for_event: [name: app/up, id_list: [w1]]}}
two: {send}
gate: {{salt.wait_for_event: [name: app/go, id_list: [w1]]}}
second: {{salt.wait_for_event: [name: app/up, id_list: [w1], timeout: 5]}}
third: {{salt.wait_for_event: [name: app/up, id_list: [w1], timeout: 0]}}"
    );
    write_tree(&fleet.dir().join("states"), [("main.sls", sls)]);
    let [mut m1, m2, m3] =
        fleet.cluster(json!({"file_roots": {"base": [fleet.dir().join("states")]}}));
    let minion = fleet.minion("w1", &[&m1, &m2, &m3], json!({}));
    minion.call(&["event.send", "app/up"]).ok();
    let started = m1.answer(&["--async", "state.orchestrate", "main"]);
    wait_until("the run's events", || m2.events("app/up").len() == 3);
    m1.kill();
    minion.call(&["event.send", "app/go"]).ok();
    let outcome =
        m2.run(&["--out=json", "state.orchestrate_watch", started["jid"].as_str().unwrap()]);
    let data = outcome.json()["data"].take();
    StateRun::new(data.as_object().unwrap().values().next().unwrap(), outcome).assert_summary(
        "one:changed first:changed two:changed gate:changed second:changed third:failed",
    );
}

/// Kills the minion, as a power cut would. Its supervisor starts it again.
const SHUTDOWN: &str = "#!/bin/sh\necho \"$@\" >> /tmp/shutdowns\nkill -9 $(cat /tmp/minion.pid)\n";

#[test]
fn a_step_reboots_a_host_twice_and_waits_for_it_each_time() {
    let Some(sandbox) = Sandbox::new() else { return };
    sandbox.sh("rm -f /sbin/shutdown /usr/sbin/shutdown /bin/systemctl /usr/bin/systemctl");
    sandbox.write("/usr/local/sbin/shutdown", SHUTDOWN);
    sandbox.sh("chmod +x /usr/local/sbin/shutdown");
    let master = json!({
        "id": "m1", "root_dir": "/tmp/m", "interface": "127.0.0.1", "auto_accept": true,
        "file_roots": {"base": ["/tmp/states"]},
    });
    sandbox.write("/tmp/etc/master", &master.to_string());
    sandbox.write("/tmp/etc/minion", "{root_dir: /tmp/w, id: web1, master: 127.0.0.1}");
    let sls = "
{% for n in [1, 2] %}
reboot{{ n }}: {salt.function: [name: system.reboot, tgt: web1]}
wait{{ n }}: {salt.wait_for_event: [name: 'salt/minion/*/start', id_list: [web1], timeout: 40]}
count{{ n }}: {salt.function: [name: file.read, tgt: web1, arg: [/tmp/shutdowns]]}
{% endfor %}";
    sandbox.write("/tmp/states/main.sls", sls);
    let programs = Sandbox::PROGRAMS;
    let run = |arguments: &[&str]| {
        let mut command = sandbox.command(&format!("{programs}/brine-run"));
        Outcome::of(command.args(["-c", "/tmp/etc", "--out=json"]).args(arguments))
    };
    sandbox.sh(&format!("setsid {programs}/brine-master -c /tmp/etc >/tmp/master.log 2>&1 &"));
    wait_until("the master", || run(&["resource.status"]).code == 0);
    let supervise = format!(
        "while :; do {programs}/brine-minion -c /tmp/etc & echo $! >/tmp/minion.pid; wait; done"
    );
    sandbox.sh(&format!("setsid sh -c '{supervise}' >/tmp/minion.log 2>&1 &"));
    wait_until("the minion", || {
        run(&["state.event", "salt/minion/*", "follow=False"]).stdout.contains("web1/start")
            && run(&["manage.up"]).stdout.contains("web1")
    });

    let outcome = run(&["state.orchestrate", "main"]);
    let run = StateRun::new(&outcome.json()["data"]["m1"], outcome).assert_summary(
        "reboot1:changed wait1:changed count1:changed reboot2:changed wait2:changed count2:changed",
    );
    assert_eq!(run.result("count1")["changes"]["ret"]["web1"], "-r now\n");
    assert_eq!(run.result("count2")["changes"]["ret"]["web1"], "-r now\n-r now\n");
}
