//! Python that misbehaves fails only its own call, and workers end when they should.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};

use brine_harness::{Master, Site, wait_for, wait_until};
use serde_json::{Value, json};

const BAD: &str = r#"import ctypes, os, subprocess, sys, threading, time
def raises(): return _inner()
def _inner(): raise ValueError("bad value")
def exits(): sys.exit(4)
def ends(): os._exit(5)
def crashes(): ctypes.string_at(0)
def recurses(): return recurses()
def opaque(): return {"a": [object()]}
def huge(): return "x" * (65 << 20)
def reads(): return input()
def missing(): return __salt__["no.such"]()
def circles(): return __salt__["slsutil.renderer"](string="{{ salt['bad.circles']() }}")
def hangs(name):
    child = subprocess.Popen(["sleep", "600"])
    with open("@ROOT@/" + name, "w") as file:
        file.write(f"{os.getpid()} {child.pid}\n")
    sum(range(10**15))

def noisy():
    print('{"value": "forged"}\n' * 20000)
    os.system("echo from a child; cat")
    return "quiet"

def forks():
    if not os.fork():
        return "child"
    os.wait()
    return "parent"

_calls = []
def dirty():
    _calls.append(1)
    state = [len(_calls), __context__.get("k"), os.getcwd(), os.environ.get("K"), os.umask(0o777)]
    __context__["k"] = os.environ["K"] = "set"
    os.chdir("/usr")
    return state

def pid(): return os.getpid()
def leaks(what):
    if what == "memory":
        sys.kept = b"x" * (260 << 20)
    elif what == "descriptor":
        os.open(os.devnull, os.O_RDONLY)
    else:
        threading.Thread(target=time.sleep, args=(600,)).start()
    return os.getpid()
"#;

fn started(settings: Value) -> Site {
    let mut site = Site::with_master();
    site.set_files(&[
        ("_modules/bad.py", BAD),
        ("_modules/syntax.py", "__virtualname__ = 'named'\ndef f(:\n"),
        ("_modules/library.py", "import os\nimport no_such_library\ndef f(): pass"),
        ("_modules/part.py", "import salt.utils.no_such_part\ndef f(): pass"),
        ("_modules/stuck.py", "while True: pass\ndef f(): pass"),
    ]);
    site.minion.configure(settings);
    site.minion.start();
    wait_until("the minion", || master(&site).brine(&[Site::ID, "test.ping"]).code == 0);
    job(&site, &["saltutil.sync_all"]);
    site
}

fn master(site: &Site) -> &Master {
    site.master.as_ref().unwrap()
}

#[track_caller]
fn job(site: &Site, call: &[&str]) -> Value {
    master(site).job(&[&["-t", "60", Site::ID], call].concat())[Site::ID].take()
}

/// Starts a job that never ends, and returns its id and those of its two processes.
fn hang(site: &Site, name: &str) -> (String, Vec<String>) {
    let started = master(site).brine(&["--async", Site::ID, "bad.hangs", name]).ok().stdout;
    let pids = wait_for("the job", || site.read(name).filter(|text| text.ends_with('\n')));
    let jid = started.split_whitespace().last().unwrap().to_owned();
    (jid, pids.split_whitespace().map(String::from).collect())
}

fn is_running(pid: impl std::fmt::Display) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn each_failure_names_its_place_and_harms_no_other_call() {
    let site = started(json!({"log_level": "info"}));
    assert_eq!(job(&site, &["bad.noisy"]), "quiet");
    site.minion.wait_for_log(r#"Python printed: {"value": "forged"}"#);
    let failures: [(&str, &[&str]); 13] = [
        ("bad.raises", &["_modules/bad.py, line 3: ValueError: bad value", "line 2, in raises"]),
        ("bad.exits", &["_modules/bad.py, line 4", "exit(4)"]),
        ("bad.ends", &["_modules/bad.py, line 5", "status 5", "Traceback"]),
        ("bad.crashes", &["_modules/bad.py, line 6", "SIGSEGV", "in string_at"]),
        ("bad.recurses", &["_modules/bad.py, line 7: RecursionError"]),
        ("bad.opaque", &["_modules/bad.py, line 8", "at ['a'][0] is of the type object"]),
        ("bad.huge", &["_modules/bad.py, line 9", "64 MiB"]),
        ("bad.reads", &["_modules/bad.py, line 10: EOFError"]),
        ("bad.missing", &["_modules/bad.py, line 11", "'no.such' is not available"]),
        ("bad.circles", &["_modules/bad.py, line 12", "deep"]),
        ("named.f", &["_modules/syntax.py, line 2: SyntaxError"]),
        ("library.f", &["_modules/library.py, line 2", "no_such_library", "-m pip install"]),
        ("part.f", &["_modules/part.py, line 1", "salt.utils.no_such_part", "pip install salt"]),
    ];
    for (function, texts) in failures {
        let outcome = master(&site).brine(&["-t", "60", Site::ID, function]);
        assert!(!outcome.stdout.contains("extmods"), "{outcome:?}");
        texts.iter().fold(outcome, |outcome, text| outcome.fails(1, text));
        assert_eq!(job(&site, &["bad.forks"]), "parent");
    }
}

#[test]
fn a_job_leaves_nothing_to_the_next() {
    let site = started(json!({}));
    let first = job(&site, &["bad.dirty"]);
    assert_eq!([&first[0], &first[1], &first[3]], [&json!(1), &Value::Null, &Value::Null]);
    // On a busy host, a worker that is slow to clean up is replaced.
    wait_until("one worker to run several jobs", || {
        let pid = job(&site, &["bad.pid"]);
        (0..2).for_each(|_| assert_eq!(job(&site, &["bad.dirty"]), first));
        job(&site, &["bad.pid"]) == pid
    });
    for what in ["memory", "descriptor", "thread"] {
        let pid = job(&site, &["bad.leaks", what]);
        wait_until("the worker that leaked to end", || !is_running(&pid));
    }
}

#[test]
fn a_hung_job_delays_no_other_and_ends_when_it_or_the_minion_is_killed() {
    let mut site = started(json!({"python_idle_timeout": 0.5}));
    let [(jid, first), (_, second)] = ["first", "second"].map(|name| hang(&site, name));
    let idle = job(&site, &["bad.pid"]);
    wait_until("the idle worker to end", || !is_running(&idle));

    job(&site, &["saltutil.kill_job", &jid]);
    wait_until("the job's processes to end", || !first.iter().any(is_running));
    site.minion.wait_for_log("_modules/bad.py, line 17: Python was stopped");
    assert!(second.iter().all(is_running));
    site.minion.kill();
    wait_until("the minion's processes to end", || !second.iter().any(is_running));
}

#[test]
fn python_starts_only_for_a_function_that_it_may_have() {
    let mut site = Site::masterless();
    let script = format!("#!/bin/sh\necho >>{}/starts\nexec python3 \"$@\"", site.root.display());
    let python = site.fleet.write("python", script);
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
    site.minion.configure(json!({"python": python}));
    let use_builtins = || {
        site.call(&["saltutil.sync_all"]).ok();
        site.call(&["test.ping"]).ok();
        let sls = "@ROOT@/f: {file.managed: [contents: {{ salt['test.echo']('x') }}]}";
        site.apply(sls, &[]).outcome.ok();
    };
    use_builtins();
    assert_eq!(site.read("starts"), None);
    assert!(!site.minion.data_dir().join("extmods").exists());

    // The one start makes the index.
    site.set_files(&[("_modules/test.py", "def extra(): pass")]);
    use_builtins();
    use_builtins();
    assert_eq!(site.read("starts").unwrap(), "\n");
}

#[test]
fn a_worker_caches_bytecode_and_loads_nothing_from_another_users_home() {
    brine_harness::require!(nix::unistd::Uid::effective().is_root(), "root");
    let mut site = Site::masterless();
    let module = "import os, site\n\
        def facts(): return [site.ENABLE_USER_SITE, os.path.exists(__spec__.cached)]";
    site.set_files(&[("_modules/own.py", module)]);
    site.minion.configure(json!({"python": "/usr/bin/python3"}));
    let facts = || {
        let mut command = site.minion.command("brine-call");
        command.env("HOME", &site.root).env("PYTHONDONTWRITEBYTECODE", "1");
        command.env("PYTHONSAFEPATH", "1").args(["--local", "--out=json", "own.facts"]);
        brine_harness::Outcome::of(&mut command).json()["local"].take()
    };
    site.call(&["saltutil.sync_all"]).ok();
    assert_eq!(facts(), json!([true, true]));
    chown(&site.root, Some(65534), None).unwrap();
    assert_eq!(facts(), json!([false, true]));
}
