//! Access rules, for other users of the master's host with their real user ids.

mod table;

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use brine_harness::{
    Fleet, Master, Minion, Outcome, program, require, spawn_tied, wait_until, write_tree,
};
use nix::unistd::{Group, Uid, User};
use serde_json::{Value, json};

/// A command of a user of the host. The build's directory may be closed to that user, so the
/// program is linked into the fleet's.
pub(crate) fn command_of(user: &str, fleet: &Fleet, master: &Master, words: &[&str]) -> Command {
    fs::set_permissions(fleet.dir(), Permissions::from_mode(0o755)).unwrap();
    let (built, path) = (program(words[0]).canonicalize().unwrap(), fleet.dir().join(words[0]));
    if !path.exists() && fs::hard_link(&built, &path).is_err() {
        // A process of its own, so that no other test's child inherits the open file.
        Outcome::of(Command::new("cp").arg(&built).arg(&path)).ok();
    }
    let User { uid, gid, .. } = User::from_name(user).unwrap().unwrap();
    let mut command = Command::new(path);
    command.uid(uid.as_raw()).gid(gid.as_raw()).current_dir("/").stdin(Stdio::null());
    command.env_remove("SUDO_USER").arg("-c").arg(master.dir()).args(&words[1..]);
    command
}

/// Each has the package `ID/bash`, and `db` manages the VM `vm1`.
fn hosts(fleet: &Fleet, master: &Master) -> [Minion; 3] {
    let (packages, vms) = (fleet.write("p.csv", "id\nbash\n"), fleet.write("vm.csv", "id\nvm1\n"));
    let minions = [("web1", "web"), ("web2", "web"), ("db", "db")].map(|(id, role)| {
        let mut sources = json!({"package": {"file": packages, "per_host": true}});
        if id == "db" {
            sources["vm"] = json!({"file": vms});
        }
        fleet.minion(id, &[master], json!({"grains": {"role": role}, "resource_sources": sources}))
    });
    master.wait_for_count(json!({"package": 3, "vm": 1}));
    minions
}

fn ids(outcome: Outcome) -> String {
    let returns = outcome.ok().json();
    let mut ids = Vec::from_iter(returns.as_object().unwrap().keys().cloned());
    ids.sort();
    ids.join(" ")
}

#[test]
fn a_job_runs_only_if_the_rules_admit_all_that_its_target_resolves_to() {
    require!(Uid::effective().is_root(), "root");
    let fleet = Fleet::new();
    let group = Group::from_gid(User::from_name("nobody").unwrap().unwrap().gid).unwrap().unwrap();
    let master = fleet.master(
        "m1",
        json!({
            "nodegroups": {"web": "G@role:web"},
            "publisher_acl": {
                "nobody": [
                    {"N@web": ["test.ping", "sys.*", {"cmd.run": {"args": ["echo [a-z]+"]}}]},
                    {"web1": ["cp.recv_piece"]},
                    {"I@role:db": ["test.version"]},
                    "@runner",
                ],
                format!("{}%", group.name): [{"db": ["test.echo"]}, {"web*": ["test.echo"]}],
                "daemon": [{"not db": ["test.ping"]}],
            },
        }),
    );
    let _hosts = hosts(&fleet, &master);
    let run = |user, words: &[&str]| Outcome::of(&mut command_of(user, &fleet, &master, words));
    let job = |user, words: &[&str]| run(user, &[&["brine", "-s", "--out=json"], words].concat());
    let denied = |outcome: Outcome| {
        let outcome = outcome.fails(1, "permission denied");
        assert!(!outcome.stderr.contains("db") && outcome.stdout.is_empty(), "{outcome:?}");
    };

    assert_eq!(ids(job("nobody", &["-E", "w.*", "test.ping"])), "web1 web2");
    assert_eq!(ids(job("nobody", &["-L", "db,web1", "test.echo", "x"])), "db web1");
    assert_eq!(ids(job("nobody", &["web1", "cmd.run", "echo hi"])), "web1");
    assert_eq!(ids(job("nobody", &["web1/bash", "test.ping"])), "web1/bash");
    assert_eq!(ids(job("daemon", &["vm1", "test.ping"])), "vm1");
    let marker = fleet.dir().join("marker");
    let touch = format!("touch {}", marker.display());
    for words in [
        &["*", "test.ping"][..],
        &["-C", "web1 or d*", "test.ping"],
        &["--subset=1", "*", "test.ping"],
        &["-b1", "*", "test.ping"],
        &["-C", "T@package", "test.ping"],
        &["*", "test.echo", "x"],
        &["web1", "system.get_computer_name"],
        &["web1", "test.version"],
        &["web1", "cmd.run", &touch],
        &["web1", "cmd.run", &format!("echo a; {touch}")],
        &["web1", "cmd.run", "echo a", "cwd=/"],
        &["web1", "test.ping,cmd.run", ",", &touch],
    ] {
        denied(job("nobody", words));
    }
    denied(job("daemon", &["d*/bash", "test.ping"]));
    denied(job("bin", &["web1", "test.ping"]));
    denied(run("nobody", &["brine-run", "salt.execute", "web1", "cmd.run", &touch]));
    denied(run("nobody", &["brine-run", "backup.create", marker.to_str().unwrap()]));
    denied(run("nobody", &["brine-key", "-L"]));
    let (source, copy) = (fleet.write("source", "text"), marker.to_str().unwrap());
    denied(run("nobody", &["brine-cp", "web*", source.to_str().unwrap(), copy]));
    assert!(!marker.exists());
    run("nobody", &["brine-cp", "web1", source.to_str().unwrap(), copy]).ok();
    assert_eq!(fs::read_to_string(&marker).unwrap(), "text");

    let mut forged = command_of("nobody", &fleet, &master, &["brine", "web1", "test.echo", "sudo"]);
    Outcome::of(forged.env("SUDO_USER", "root")).ok();
    let jobs = master.answer(&["jobs.list_jobs"]);
    let mut jobs = jobs.as_object().unwrap().values();
    assert_eq!(jobs.find(|job| job["Arguments"] == json!(["sudo"])).unwrap()["User"], "nobody");

    let log = master.answer(&["audit.list", "user=daemon"]);
    let refused =
        Vec::from_iter(log.as_array().unwrap().iter().filter(|it| it["allowed"] == false));
    assert_eq!(refused.len(), 1, "{log}");
    let shown = ["via", "fun", "tgt"].map(|key| refused[0][key].as_str().unwrap());
    assert_eq!(shown, ["socket", "test.ping", "d*/bash"]);
    assert_eq!(master.answer(&["audit.list", "user=bin"])[0]["allowed"], false);

    let check = |words: &[&str]| master.answer(&[&["auth.check", "nobody"], words].concat());
    let verdict = check(&["web*", "cmd.run", "echo a"]);
    assert_eq!((&verdict["allowed"], &verdict["rules"][0]["targets"]), (&json!(true), &json!(2)));
    assert!(verdict["rules"][0]["source"].as_str().unwrap().contains("master, line "));
    assert_eq!(check(&["*", "test.ping"])["reason"], "no rule admits this call on db, vm:vm1");
    assert_eq!(check(&["web1", "cmd.run", "echo a", "cwd=/"])["allowed"], false);
    assert_eq!(check(&["@runner", "jobs.active"])["rules"][0]["rule"], "@runner");
    assert_eq!(check(&["@runner", "cluster.add"])["allowed"], false);
}

#[test]
fn rules_on_pillar_and_grains_hold_on_a_sharded_inventory_and_in_custom_runners() {
    require!(Uid::effective().is_root(), "root");
    require!(fs::exists("/usr/bin/python3").unwrap(), "python3");
    let fleet = Fleet::new();
    let runner = "def run(tgt):\n    return __salt__['salt.execute'](tgt, 'test.ping')\n";
    let files = [
        ("pillar/top.sls", "base: {web1: [gold]}"),
        ("pillar/gold.sls", "tier: gold"),
        ("states/_runners/ping.py", runner),
    ];
    write_tree(fleet.dir(), files);
    let masters: [Master; 3] = fleet.cluster(json!({
        "cluster_cache_routing": {"resource_grains": "ring", "grains": "ring"},
        "cluster_ring_replicas": 1,
        "pillar_roots": {"base": [fleet.dir().join("pillar")]},
        "file_roots": {"base": [fleet.dir().join("states")]},
        "runner_python": true,
        "publisher_acl": {
            "nobody": [{"I@tier:gold": ["test.ping"]}, {"T@vm and G@resource_id:vm1": ["test.ping"]}, "@ping", {"@salt": ["execute"]}],
            "daemon": [{"G@role:web": ["test.ping"]}, "@runner"],
        },
    }));
    let master = &masters[0];
    let _hosts = hosts(&fleet, master);
    master.job(&["-C", "T@minion", "saltutil.refresh_pillar"]);
    wait_until("the pillar", || master.preview(&["-I", "tier:gold"]) == ["web1"]);
    let run = |user, words: &[&str]| Outcome::of(&mut command_of(user, &fleet, master, words));
    let ping = |user, target| run(user, &["brine", "-s", "--out=json", "-C", target, "test.ping"]);

    assert_eq!(ids(ping("nobody", "L@web1,vm1,web1/bash")), "vm1 web1 web1/bash");
    assert_eq!(ids(ping("daemon", "web* and T@package")), "web1/bash web2/bash");
    for (user, target) in [("nobody", "web*"), ("nobody", "web2/bash"), ("daemon", "T@vm")] {
        ping(user, target).fails(1, "permission denied");
    }
    assert_eq!(ids(run("nobody", &["brine-run", "--out=json", "ping.run", "web1"])), "web1");
    run("nobody", &["brine-run", "ping.run", "web2"]).fails(1, "permission denied");
    run("daemon", &["brine-run", "ping.run", "web1"]).fails(1, "a rule that names it");
}

#[test]
fn a_reload_changes_the_rules_at_once_unless_one_is_malformed() {
    require!(Uid::effective().is_root(), "root");
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let _minions = ["web1", "db"].map(|id| fleet.minion(id, &[&master], json!({})));
    let run = |master: &Master, words: &[&str]| {
        Outcome::of(&mut command_of("nobody", &fleet, master, words))
    };
    let reload = |master: &mut Master, settings: Value| {
        master.configure(settings);
        master.reload()
    };
    let ping = ["brine", "web1", "test.ping"];
    run(&master, &ping).fails(1, "only the user that runs brine-master");

    let rules = json!(["test.*", {"@key": [{"delete": {"kwargs": {"match": "db"}}}, "list_all"]}]);
    reload(&mut master, json!({"publisher_acl": {"nobody": rules}}));
    run(&master, &ping).ok();
    for dir in [master.data_dir(), master.pki_dir(), master.dir().join("run/brine/master")] {
        assert_eq!(dir.metadata().unwrap().permissions().mode() & 0o066, 0, "{dir:?}");
    }
    run(&master, &["brine-key", "-y", "-D"]).fails(1, "permission denied");
    run(&master, &["brine-key", "-y", "-d", "db"]).ok();
    assert_eq!(master.preview(&["*"]), ["web1"]);

    reload(&mut master, json!({"publisher_acl": {"nobody": ["test.("]}}));
    master.wait_for_log("publisher_acl: this regex cannot be used");
    master.client("brine-master", &["--check-config"]).fails(1, "master, line ");
    run(&master, &ping).ok();

    let blacklist = json!({"modules": ["test.echo"]});
    reload(
        &mut master,
        json!({"publisher_acl": {"nobody": ["test.*"]}, "sudo_acl": true, "publisher_acl_blacklist": blacklist}),
    );
    master.brine(&["web1", "test.echo", "a"]).fails(1, "publisher_acl_blacklist");
    let sudo = |function| {
        Outcome::of(master.command("brine").env("SUDO_USER", "nobody").args(["web1", function]))
    };
    sudo("test.ping").ok();
    sudo("grains.items").fails(1, "permission denied");

    reload(&mut master, json!({"publisher_acl": null}));
    run(&master, &ping).fails(1, "only the user that runs brine-master");
}

#[test]
fn one_users_connections_and_requests_are_bounded() {
    require!(Uid::effective().is_root(), "root");
    require!(fs::exists("/usr/bin/python3").unwrap(), "python3");
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"publisher_acl": {"*": ["test.ping", "@jobs"]}}));
    let list =
        |user| Outcome::of(&mut command_of(user, &fleet, &master, &["brine-run", "jobs.active"]));
    list("nobody").ok();
    let script = "import socket, sys
def connect():
    client = socket.socket(socket.AF_UNIX)
    client.connect(sys.argv[1])
    return client
large = connect()
large.sendall((5 << 20).to_bytes(4, 'little'))
assert b'the limit is 4 MiB' in large.makefile('rb').read()
idle = [connect() for _ in range(40)]
assert b'which is the limit' in idle[-1].recv(1000)
print(end='!', flush=True)
input()";
    let mut python = Command::new("/usr/bin/python3");
    python.uid(User::from_name("nobody").unwrap().unwrap().uid.as_raw()).current_dir("/");
    python.args(["-c", script]).arg(master.dir().join("run/brine/master/control.sock"));
    python.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut holder = spawn_tied(python);
    holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    list("nobody").fails(1, "32 commands running");
    list("daemon").ok();
    master.answer(&["jobs.active"]);
    holder.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    assert!(holder.wait().unwrap().success());
    wait_until("the connections to close", || list("nobody").code == 0);
}
