//! Execution functions on a minion's own host, as jobs and through `brine-call`.

use std::fs;
use std::path::Path;

use brine_harness::{Fleet, Master, Minion, Outcome, require, wait_for, wait_until};
use nix::unistd::{Uid, User};
use serde_json::{Value, json};

/// A minion with no daemon and no master.
struct LocalMinion(Minion);

impl LocalMinion {
    fn new(fleet: &Fleet, settings: Value) -> Self {
        Self(fleet.prepare_minion("web1", &[], settings))
    }

    fn call(&self, arguments: &[&str]) -> Outcome {
        self.0.call(&[&["--local"], arguments].concat())
    }

    #[track_caller]
    fn answer(&self, arguments: &[&str]) -> Value {
        self.0.answer(&[&["--local"], arguments].concat())
    }

    #[track_caller]
    fn assert_answers(&self, cases: &[(&[&str], Value)]) {
        for (arguments, expected) in cases {
            assert_eq!(&self.answer(arguments), expected, "{arguments:?}");
        }
    }
}

/// Whether the process has exited, even if it has not been reaped.
pub(crate) fn has_exited(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok().is_none_or(|stat| stat.contains(") Z "))
}

/// A command whose child writes its pid to a file and then outlives any test.
fn with_a_child(pid_file: &Path) -> String {
    format!("sleep 600 & echo $! >{}; echo begun; wait", pid_file.display())
}

fn read_pid(pid_file: &Path) -> String {
    wait_for("the child's pid", || {
        Some(fs::read_to_string(pid_file).ok()?.strip_suffix('\n')?.into())
    })
}

fn with_role(master: &Master, role: &str) -> Vec<String> {
    master.preview(&["-G", &format!("role:{role}")])
}

#[test]
fn environ_get_sees_the_environment_of_the_daemon() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut minion = fleet.minion("web1", &[&master], json!({}));
    minion.set_env("COLOUR", "teal");
    minion.restart();
    wait_until("the variable", || {
        master.brine(&["web1", "environ.get", "COLOUR"]).stdout.contains("teal")
    });
    assert_eq!(master.job(&["web1", "environ.get", "NO_SUCH", "5"]), json!({"web1": 5}));
}

#[test]
fn the_test_functions_answer_and_a_typo_suggests_the_nearest_name() {
    let fleet = Fleet::new();
    let minion = LocalMinion::new(&fleet, json!({}));
    minion.assert_answers(&[
        (&["test.ping"], json!(true)),
        (&["test.true"], json!(true)),
        (&["test.false"], json!(false)),
        (&["test.sleep", "0.01"], json!(true)),
        (&["test.echo", "a b"], json!("a b")),
        (&["test.version"], json!(brine_runtime::RELEASE)),
        (&["test.arg", "1", "x", "k=[no]"], json!({"args": [1, "x"], "kwargs": {"k": [false]}})),
    ]);
    minion.call(&["test.sleep", "-1"]).fails(1, "0 or more");
    minion.call(&["netwrok.ip_addrs"]).fails(1, "Did you mean network.ip_addrs?");
    minion.call(&["cmd.run", "true", "timout=1"]).fails(1, "did you mean `timeout`?");
    minion.call(&["match.glob"]).fails(1, "`tgt` is missing");
}

#[test]
fn a_command_gets_its_directory_environment_and_input() {
    let fleet = Fleet::new();
    let minion = LocalMinion::new(&fleet, json!({}));
    let (cwd, both) = (format!("cwd={}", fleet.dir().display()), "echo out; echo err >&2");
    minion.assert_answers(&[
        (&["cmd.run", "pwd", &cwd], json!(fleet.dir().canonicalize().unwrap())),
        (&["cmd.run", "echo \"$A|$B\"", "env={A: 'x;  $y', B: 7}"], json!("x;  $y|7")),
        (&["cmd.run", "echo $A$B", "env=[{A: a}, {B: b}]"], json!("ab")),
        (&["cmd.run", "echo ${HOME-none}", "clean_env=True", "shell=/bin/sh"], json!("none")),
        (&["cmd.run", "sort", r"stdin=b\na"], json!("a\nb")),
        (&["cmd.run", "cat"], json!("")),
        (&["cmd.run", "umask", "umask=027"], json!("0027")),
        (&["cmd.run", both], json!("out\nerr")),
        (&["cmd.run_stdout", both], json!("out")),
        (&["cmd.retcode", "exit 3", "ignore_retcode=True"], json!(3)),
        (&["cmd.retcode", "exit 3", "success_retcodes=[3]"], json!(0)),
        (&["cmd.which", "no-such-program"], json!(null)),
    ]);
    assert!(minion.answer(&["cmd.which", "sh"]).as_str().unwrap().ends_with("/bin/sh"));
    let all = minion.call(&["--out=json", "cmd.run_all", &format!("{both}; echo $$; exit 1")]);
    let all = all.fails(1, "retcode").json()["local"].take();
    let stdout = format!("out\n{}", all["pid"]);
    assert_eq!(all, json!({"pid": all["pid"], "retcode": 1, "stdout": stdout, "stderr": "err"}));
    minion.call(&["cmd.run", "pwd", "cwd=/no/such"]).fails(1, "/no/such is not");
    minion.call(&["cmd.run", "id", "runas=no-such-user"]).fails(1, "no user \"no-such-user\"");
}

#[test]
fn runas_drops_every_privilege_of_root() {
    require!(Uid::effective().is_root(), "root");
    let fleet = Fleet::new();
    let minion = LocalMinion::new(&fleet, json!({}));
    let User { uid, gid, .. } = User::from_name("nobody").unwrap().unwrap();
    let said = minion.answer(&["cmd.run", "id -ru; id -u; id -G; echo $USER", "runas=nobody"]);
    assert_eq!(said, format!("{uid}\n{uid}\n{gid}\nnobody"));
    let private = fleet.dir().join("private");
    minion.answer(&["cmd.run", &format!("touch {}", private.display()), "umask=077"]);
    let read = format!("cat {}", private.display());
    minion.call(&["cmd.run", &read, "runas=nobody"]).fails(1, "Permission denied");
}

#[test]
fn a_timeout_and_kill_job_end_the_whole_process_group() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("a", &[&master], json!({}));
    let [timed, killed] = ["timed", "killed"].map(|name| fleet.dir().join(name));

    let ended = master.brine(&["a", "cmd.run", &with_a_child(&timed), "timeout=3"]);
    assert!(ended.fails(1, "Timed out after 3 seconds").stdout.ends_with("\n    begun\n"));
    let child = read_pid(&timed);
    wait_until("the timeout to end the child", || has_exited(&child));

    master.brine(&["--async", "a", "cmd.run", &with_a_child(&killed)]).ok();
    let child = read_pid(&killed);
    assert!(!has_exited(&child));
    let running = master.job(&["a", "saltutil.running"]);
    master.job(&["a", "saltutil.kill_job", running["a"][0]["jid"].as_str().unwrap()]);
    wait_until("kill_job to end the child", || has_exited(&child));
}

#[test]
fn a_command_gets_a_shell_by_default_only_when_called_directly() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("a", &[&master], json!({}));
    let (piped, shell, words) = ("echo a | tr a b", "b", "a | tr a b");
    assert_eq!(master.job(&["a", "cmd.run", piped])["a"], shell);
    assert_eq!(minion.answer(&["cmd.run", piped]), shell);
    assert_eq!(master.job(&["a", "cmd.run", piped, "python_shell=False"])["a"], words);
    for (function, expected) in [("cmd.run", words), ("cmd.shell", shell)] {
        master.job(&["a", "mine.send", function, piped]);
        assert_eq!(minion.answer(&["mine.get", "a", function])["a"], expected);
    }
}

#[test]
fn grains_are_read_set_and_removed() {
    let fleet = Fleet::new();
    let minion = LocalMinion::new(&fleet, json!({"grains": {"site": {"racks": [4, 5]}}}));
    let removed = json!({"comment": "", "changes": {"disk": {"b": 2}}, "result": true});
    minion.assert_answers(&[
        (&["grains.get", "site:racks:1"], json!(5)),
        (&["grains.get", "site/racks", "delimiter=/"], json!([4, 5])),
        (&["grains.get", "absent"], json!("")),
        (&["grains.get", "absent", "None"], json!(null)),
        (&["grains.item", "id", "absent"], json!({"id": "web1", "absent": ""})),
        (&["grains.filter_by", "{'web*': 1, default: 2}", "grain=id"], json!(1)),
        (&["grains.setval", "disk", "{a: 1, b: 2}"], json!({"disk": {"a": 1, "b": 2}})),
        (&["grains.delkey", "disk:a"], removed),
    ]);
    let items = minion.answer(&["grains.items"]);
    assert_eq!((&items["kernel"], &items["disk"]), (&json!("Linux"), &json!({"b": 2})));
    let mut names = Vec::from_iter(items.as_object().unwrap().keys());
    names.sort();
    assert_eq!(minion.answer(&["grains.ls"]), json!(names));
    minion.call(&["grains.delkey", "disk"]).fails(1, "force=True");
    minion.call(&["grains.setval", "site", "x"]).fails(1, "change it there");
    minion.answer(&["grains.delkey", "disk", "force=True"]);
    assert_eq!(minion.answer(&["grains.get", "disk", "gone"]), "gone");
}

#[test]
fn changed_grains_reach_every_master_before_the_function_returns() {
    let fleet = Fleet::new();
    let [mut m1, mut m2] = ["m1", "m2"].map(|id| fleet.master(id, json!({})));
    let mut minion = fleet.minion("a", &[&m1, &m2], json!({}));
    let has_role = |role| assert_eq!([&m1, &m2].map(|m| with_role(m, role)), [["a"], ["a"]]);

    m1.job(&["a", "grains.setval", "role", "job"]);
    has_role("job");
    minion.answer(&["grains.setval", "role", "call"]);
    has_role("call");
    fs::write(minion.dir().join("grains"), "role: edited\n").unwrap();
    m2.job(&["a", "saltutil.refresh_grains"]);
    has_role("edited");
    assert_eq!(m1.job(&["a", "grains.get", "role"])["a"], "edited");
    m1.job(&["a", "grains.delkey", "role"]);
    assert!(with_role(&m1, "*").is_empty() && with_role(&m2, "*").is_empty());

    minion.kill();
    minion.answer(&["grains.setval", "role", "alone"]);
    has_role("alone");

    m2.kill();
    minion.answer(&["grains.setval", "role", "one"]);
    assert_eq!(with_role(&m1, "one"), ["a"]);
    m1.kill();
    minion.call(&["grains.setval", "role", "late"]).fails(1, "a master does not have the change");
    m2.start();
    minion.start();
    wait_until("the change to arrive", || with_role(&m2, "late") == ["a"]);
}

#[test]
fn refresh_resources_returns_once_the_master_has_them_and_fails_with_the_source() {
    let fleet = Fleet::new();
    let (master, file) = (fleet.master("m1", json!({})), fleet.write("vms.csv", "id\nx\n"));
    let minion = fleet.minion("a", &[&master], json!({"resource_sources": {"vm": {"file": file}}}));
    fleet.write("vms.csv", "id\nx\ny\n");
    master.job(&["a", "saltutil.refresh_resources"]);
    assert_eq!(master.answer(&["resource.count"]), json!({"vm": 2}));
    fs::remove_file(file).unwrap();
    minion.call(&["saltutil.refresh_resources"]).fails(1, "vms.csv");
}

#[test]
fn config_get_prefers_a_setting_to_a_grain() {
    let fleet = Fleet::new();
    let settings = json!({"app": {"port": 1}, "grains": {"app": {"port": 2, "user": "g"}}});
    let minion = LocalMinion::new(&fleet, settings);
    minion.assert_answers(&[
        (&["config.get", "app"], json!({"port": 1})),
        (&["config.get", "app:user"], json!("g")),
        (&["config.get", "app/port", "delimiter=/", "omit_opts=True"], json!(2)),
        (&["config.get", "app", "merge=recurse"], json!({"port": 1, "user": "g"})),
        (&["config.get", "app:user", "none", "merge=overwrite"], json!("none")),
        (&["config.get", "kernel", "omit_grains=True"], json!("")),
        (&["config.get", "cachedir"], json!(minion.0.data_dir())),
    ]);
}

#[test]
fn match_agrees_with_the_master() {
    let fleet = Fleet::new();
    let groups = json!({"dbs": "G@roles:db"});
    let master = fleet.master("m1", json!({"nodegroups": groups}));
    let settings = json!({"grains": {"roles": ["db", "web"]}, "nodegroups": groups});
    let minion = fleet.minion("web1", &[&master], settings);
    for (kind, flag, selecting, other) in [
        ("glob", "--", "web[0-9]", "web"),
        ("pcre", "-E", r"w.b\d", "eb1"),
        ("list", "-L", "db1,web1", "web,web11"),
        ("grain", "-G", "roles:D*", "roles:mail"),
        ("grain_pcre", "-P", "roles:(x|web)", "roles:eb"),
        ("ipcidr", "-S", "127.0.0.0/8", "240.0.0.0/8"),
        ("compound", "-C", "N@dbs and not E@db.*", "web* and not G@roles:db"),
    ] {
        for (target, expected) in [(selecting, true), (other, false)] {
            assert_eq!(minion.answer(&[&format!("match.{kind}"), target]), expected, "{target}");
            assert_eq!(master.preview(&[flag, target]) == ["web1"], expected, "{target}");
        }
    }
    assert_eq!(minion.answer(&["match.list", "[db1, web1]"]), true);
    assert_eq!(minion.answer(&["match.glob", "db*", "minion_id=db7"]), true);
    assert_eq!(minion.answer(&["match.grain", "roles|db", "delimiter=|"]), true);
    minion.call(&["match.compound", "web* and"]).fails(1, "web* and");
}

#[test]
fn the_host_is_described_as_the_kernel_describes_it() {
    let fleet = Fleet::new();
    let minion = LocalMinion::new(&fleet, json!({}));
    let uptime = || {
        let text = fs::read_to_string("/proc/uptime").unwrap();
        text.split('.').next().unwrap().parse::<u64>().unwrap()
    };
    let (before, said) = (uptime(), minion.answer(&["status.uptime"]));
    assert!((before..=uptime()).contains(&said["seconds"].as_u64().unwrap()), "{said}");
    let load = minion.answer(&["status.loadavg"]);
    assert!(["1-min", "5-min", "15-min"].iter().all(|key| load[key].is_f64()), "{load}");
    let total = &minion.answer(&["status.meminfo"])["MemTotal"];
    let line = format!(" {} kB\n", total["value"].as_str().unwrap());
    assert!(total["unit"] == "kB" && fs::read_to_string("/proc/meminfo").unwrap().contains(&line));

    let root = nix::sys::statvfs::statvfs("/").unwrap();
    let kib = (root.blocks() * root.fragment_size()).div_ceil(1024);
    assert_eq!(minion.answer(&["disk.usage"])["/"]["1K-blocks"], kib.to_string());
    assert!(minion.answer(&["disk.usage", "args=i"])["/"]["inodes"].is_string());
    minion.call(&["disk.usage", "l; id"]).fails(1, "the flags must be among");

    let lo =
        json!({"address": "127.0.0.1", "netmask": "255.0.0.0", "broadcast": null, "label": "lo"});
    assert_eq!(minion.answer(&["network.interfaces"])["lo"]["inet"][0], lo);
    minion.assert_answers(&[
        (&["network.ip_addrs", "cidr=127.0.0.0/8"], json!([])),
        (&["network.ip_addrs", "l?", "True", "127.0.0.1"], json!(["127.0.0.1"])),
    ]);
    minion.call(&["network.ip_addrs", "cidr=lan"]).fails(1, "must be a subnet");
}

#[test]
fn sys_lists_and_describes_the_functions() {
    let fleet = Fleet::new();
    let minion = LocalMinion::new(&fleet, json!({}));
    minion.assert_answers(&[
        (
            &["sys.list_functions", "log"],
            json!([
                "log.critical",
                "log.debug",
                "log.error",
                "log.exception",
                "log.info",
                "log.warning"
            ]),
        ),
        (&["sys.list_functions", "t*.ping", "cmd.run", "te"], json!(["cmd.run", "test.ping"])),
    ]);
    let (names, docs) = (minion.answer(&["sys.list_functions"]), minion.answer(&["sys.doc"]));
    assert_eq!(names, json!(Vec::from_iter(docs.as_object().unwrap().keys())));
    assert!(docs["cmd.run"].as_str().unwrap().contains("Arguments: cmd, cwd, stdin, runas"));
    assert_eq!(minion.answer(&["sys.doc", "cmd.run"]), json!({"cmd.run": docs["cmd.run"]}));
}
