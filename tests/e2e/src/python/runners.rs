//! A state tree's own runners.

use std::path::Path;

use brine_harness::{Fleet, program, require, spawn_tied, wait_for, wait_until, write_tree};
use serde_json::{Value, json};

const SITE: &str = r#"
import os, time
import salt.client
import salt.runner

def jobs(target):
    """Pings the target."""
    client = salt.client.LocalClient()
    with salt.client.get_local_client(__opts__["conf_file"]) as other:
        full = other.cmd(target, "test.arg", ["x", "k=1"], kwarg={"n": 2}, full_return=True)[target]
    return [
        client.cmd([target, "absent"], "test.ping", tgt_type="list"),
        client.cmd("nobody*", "test.ping"),
        [full["ret"]["args"], full["ret"]["kwargs"]["k"], full["ret"]["kwargs"]["n"], full["retcode"]],
        [list(entry) for entry in client.cmd_iter("role:db", "test.ping", tgt_type="grain")],
        __salt__["salt.execute"](target, "test.echo", arg=["hello"]),
        salt.runner.RunnerClient(__opts__).cmd("manage.up"),
    ]

def local(number):
    __context__["number"] = number
    __jid_event__.fire_event({"number": number}, "progress")
    return [
        __salt__["salt.cmd"]("tools.double"), __salt__["extra.name"](), __utils__["text.shout"]("a"),
        __opts__["site"], "gitfs_password" in __opts__,
    ]

def fail():
    raise ValueError("no such site")

def refuse():
    __context__["retcode"] = 3
    return "refused"

def hang(path):
    with open(path, "w") as file:
        file.write(str(os.getpid()))
    time.sleep(600)

def later(target):
    client = salt.client.LocalClient()
    job = client.run_job(target, "tools.sender")
    return [
        job["minions"], list(client.get_cli_returns(job["jid"], job["minions"])),
        client.run_job("nobody*", "test.ping"), client.cmd_async("nobody*", "test.ping"),
        list(client.cmd_batch("*", "test.ping", batch="1")),
        client.cmd_subset("*", "test.ping", subset=1),
    ]
"#;

const TOOLS: &str = r#"
import time

def double():
    return 2 * __context__.get("number", 0)

def sender(**kwargs):
    time.sleep(0.3)
    return [kwargs["__pub_tgt"], kwargs["__pub_tgt_type"], bool(kwargs["__pub_user"])]
"#;

fn settings(fleet: &Fleet) -> Value {
    let root = fleet.dir().join("srv");
    let rule = "ping:\n  runner.site.jobs:\n    - target: {{ data['id'] }}";
    let files = [
        ("salt/_runners/site.py", SITE),
        ("salt/_runners/manage.py", "def down():\n    return 'overridden'"),
        ("salt/_modules/tools.py", TOOLS),
        ("salt/_utils/text.py", "def shout(text):\n    return text.upper()"),
        ("salt/rule.sls", rule),
        ("runners/extra.py", "def name():\n    return 'extra'"),
    ];
    write_tree(&root, files);
    json!({
        "runner_python": true, "file_roots": {"base": [root.join("salt")]}, "site": "oslo",
        "runner_dirs": [root.join("runners")], "gitfs_password": "hunter2",
        "reactor": [{"site/check": ["salt://rule.sls"]}],
    })
}

fn results_of_jobs() -> Value {
    json!([{"a": true, "absent": false}, {}, [["x"], 1, 2, 0], [["a"]], {"a": "hello"}, ["a"]])
}

#[test]
fn custom_runners_run_jobs_runners_and_modules_as_their_caller() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", settings(&fleet));
    let minion = fleet.minion("a", &[&master], json!({"grains": {"role": "db"}}));
    assert_eq!(master.answer(&["site.jobs", "a"]), results_of_jobs());
    assert_eq!(master.answer(&["site.local", "21"]), json!([42, "extra", "A", "oslo", false]));
    assert_eq!(master.answer(&["salt.cmd", "tools.double"]), 0);
    assert_eq!(master.answer(&["manage.down"]), "overridden");
    master.run(&["site.fail"]).fails(1, "_runners/site.py, line 29: ValueError: no such site");
    master.run(&["site.refuse"]).fails(1, "retcode is 3");
    master.run(&["site.nothing"]).fails(2, "'site.nothing' is not available");
    let help = master.answer(&["-d", "site.j"]);
    assert_eq!(help, json!({"site.jobs": "Pings the target.\nArguments: target"}));

    master.job(&["a", "saltutil.sync_modules"]);
    let returns = json!([{"a": {"ret": ["a*", "glob", true], "retcode": 0}}]);
    let later = json!([["a"], returns, {}, 0, [{"a": true}], {"a": true}]);
    assert_eq!(master.answer(&["site.later", "a*"]), later);

    let runners = ["runners.extra", "runners.manage", "runners.site"];
    let all = json!({"modules": ["modules.tools"], "pillar": [], "runners": runners, "utils": ["utils.text"]});
    assert_eq!(master.answer(&["saltutil.sync_all"]), all);
    fleet.write("srv/runners/extra.py", "def name():\n    return 'new'");
    assert_eq!(master.answer(&["extra.name"]), "new");
    assert_eq!(master.answer(&["saltutil.sync_runners"]), json!(["runners.extra"]));

    minion.call(&["event.send", "site/check"]).ok();
    let (_, reaction) = wait_for("the reaction", || {
        master.events("salt/run/*/ret").into_iter().find(|(_, body)| body["user"] == "Reactor")
    });
    assert_eq!(reaction["return"], results_of_jobs());
    assert_eq!(master.events("salt/run/*/progress")[0].1["number"], 21);
    let jobs = master.answer(&["jobs.list_jobs", "search_function=test.echo"]);
    let users = Vec::from_iter(jobs.as_object().unwrap().values().map(|job| &job["User"]));
    assert!(users.len() == 2 && users[0] != "Reactor" && users[1] == "Reactor", "{jobs}");
}

#[test]
fn a_runner_needs_the_setting_and_ends_with_its_client() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", settings(&fleet));
    let file = fleet.write("pid", "");
    let mut command = master.command("brine-run");
    command.arg("site.hang").arg(&file);
    let mut client = spawn_tied(command);
    let pid =
        wait_for("the runner", || std::fs::read_to_string(&file).ok().filter(|it| !it.is_empty()));
    assert_eq!(master.answer(&["extra.name"]), "extra");
    client.kill().and_then(|()| client.wait()).unwrap();
    wait_until("the worker to end", || !Path::new("/proc").join(&pid).exists());

    master.configure(json!({"runner_python": false}));
    master.restart();
    master.run(&["site.fail"]).fails(2, "runner_python: true");
    master.run(&["salt.cmd", "tools.double"]).fails(1, "runner_python: true");
    master.run(&["saltutil.sync_runners"]).fails(1, "runner_python: true");
    assert_eq!(master.answer(&["manage.down"]), json!([]));
}

#[test]
fn the_real_salts_clients_run_brines_jobs() {
    let python = program("brine").parent().unwrap().with_file_name("salt").join("bin/python");
    require!(python.exists(), "Salt, from tests/install-salt");
    let fleet = Fleet::new();
    let mut settings = settings(&fleet);
    settings["python"] = json!(python);
    let master = fleet.master("m1", settings);
    let _minion = fleet.minion("a", &[&master], json!({"grains": {"role": "db"}}));
    assert_eq!(master.answer(&["site.jobs", "a"]), results_of_jobs());
    assert_eq!(master.answer(&["salt.cmd", "cmd.run", "echo hello"]), "hello");
}
