//! The behaviour of a state run as a whole.

use std::process::Stdio;

use brine_harness::{Site, StateRun, spawn_tied, wait_until, write_tree};
use serde_json::json;

const TOUCH: &str = "touch @ROOT@/ran: cmd.run";

/// A state whose command waits for the file `go`.
const WAITS: &str = "wait: {cmd.run: [name: 'touch began; until [ -e go ] || [ ! -e began ]; do sleep 0.02; done', cwd: @ROOT@]}";

#[test]
fn nothing_is_changed_without_a_pillar_or_a_tree_that_compiles_in_test_mode_too() {
    let site = Site::with_master();
    site.set_files(&[
        ("top.sls", "base: {'*': [ok, bad]}"),
        ("ok.sls", TOUCH),
        ("bad.sls", "a: {{ 1 | nope }}"),
    ]);
    let refused = |call: &[&str], code, why| {
        for keywords in [&[][..], &["test=True"]] {
            site.call(&[&["--retcode-passthrough"], call, keywords].concat()).fails(code, why);
        }
        assert_eq!(site.read("ran"), None);
    };
    refused(&["state.apply"], 1, "base: bad.sls, line 1");
    refused(&["state.apply", "ok", "saltenv=gone"], 1, "no environment");
    refused(&["state.apply", "ok", "cache=True"], 1, "`cache` is not supported");
    site.set_files(&[("top.sls", "base: {'db*': [ok]}"), ("ok.sls", TOUCH)]);
    refused(&["state.highstate"], 2, "No top file gives this minion any state");
    site.fleet.write("pillar/data.sls", "a: {{ undefined }}");
    refused(&["state.apply", "ok", "pillar={a: 1}"], 5, "there is no pillar");
    refused(&["state.single", "cmd.run", "true"], 5, "there is no pillar");
}

#[test]
fn one_run_at_a_time_and_a_crash_leaves_no_lock() {
    let mut site = Site::with_master();
    site.set_files(&[("waits.sls", WAITS), ("ok.sls", TOUCH)]);
    site.minion.start();
    let master = site.master.as_ref().unwrap();
    master.wait_for_answer(&["manage.up"], |up| up[0] == Site::ID);
    let spawn = |arguments: &[&str]| {
        let mut call = site.minion.command("brine-call");
        call.arg("--timeout=30").args(arguments).stdout(Stdio::null());
        spawn_tied(call)
    };
    let mut first = spawn(&["state.apply", "waits"]);
    wait_until("the first run", || site.read("began").is_some());
    master
        .brine(&["*", "state.apply", "ok"])
        .fails(1, &format!("a call in process {}", first.id()));
    assert!(site.call(&["state.show_sls", "ok"]).ok().stdout.contains("__sls__"));
    let mut queued = spawn(&["state.apply", "ok", "queue=True"]);
    site.call(&["state.apply", "ok"]).fails(1, "queue=True");
    assert_eq!(site.read("ran"), None);

    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(queued.wait().unwrap().success() && site.read("ran").is_some());

    // A killed job stops its command, runs no later state, and releases the state lock.
    write_tree(&site.root, [("other", "")]);
    let started = master.brine(&["--async", "*", "state.apply", "waits,ok"]).ok().stdout;
    wait_until("the job", || site.read("began").is_some());
    master.job(&["*", "saltutil.kill_job", started.split_whitespace().last().unwrap()]);
    master.job(&["*", "state.single", "test.nop", "a", "queue=True"]);
    assert_eq!(site.read("ran"), None);
}

#[test]
fn an_unsupported_feature_fails_only_its_own_state_and_is_named() {
    let site = Site::masterless();
    let cases = [
        (
            "grains.present: [value: 1, forse: True]",
            "`forse` is not supported; did you mean `force`?",
        ),
        ("cmd.wait: [python_shell: True]", "`python_shell`"),
        ("cmd.script: [source: 'salt://s', template: mako]", "`template`"),
        ("test.nop: [parallel: often]", "`parallel`"),
        ("test.nop: [order: soon]", "`order`"),
        ("test.nop: [retry: {tries: 3}]", "`retry`"),
        ("test.nop: [unless: [fun: no.such]]", "'no.such' is not available"),
        ("test.nop: [check_cmd: '__slot__:salt:test.echo(x)']", "cannot have a slot"),
        ("zpool.present: [check_cmd: 'true']", "State 'zpool.present' is not available"),
        ("module.run: [name: state.apply]", "within a state run"),
    ];
    let sls = String::from_iter(
        cases.iter().enumerate().map(|(n, (state, _))| format!("s{n}: {{{state}}}\n")),
    );
    let applied = site.apply(&format!("{sls}fine: test.nop"), &[]);
    for (n, (_, why)) in cases.iter().enumerate() {
        let result = applied.result(&format!("s{n}"));
        assert!(
            result["result"] == false && result["comment"].as_str().unwrap().contains(why),
            "{result}"
        );
    }
    assert!(
        applied.result("fine")["result"] == true
            && applied.outcome.code == 1
            && site.read("ran").is_none()
    );
}

#[test]
fn retry_check_cmd_failhard_test_and_no_log_work_on_any_state() {
    let site = Site::masterless();
    let sls = "
third: {cmd.run: [name: 'echo >> tries; test $(wc -l < tries) = 3', cwd: @ROOT@, retry: {attempts: 9, interval: 0}]}
never: {cmd.run: [name: 'echo >> fails; false', cwd: @ROOT@, retry: {attempts: 2, interval: 0}]}
vetoed: {test.succeed_with_changes: [check_cmd: ['true', 'false']]}
saved: {test.fail_without_changes: [check_cmd: 'true']}
dry: {cmd.run: [name: touch @ROOT@/ran, test: True]}
secret: {cmd.run: [name: echo $WORD, env: {WORD: hunter2}, no_log: True]}
lost: {cmd.run: [name: touch @ROOT@/ran, cwd: /no/such, unless: 'false']}
guarded: {test.fail_without_changes: [cwd: @ROOT@, unless: test -e tries]}";
    let applied = site.apply(sls, &[]);
    assert!(!applied.outcome.stdout.contains("hunter2"));
    assert!(applied.result("lost")["comment"].as_str().unwrap().contains("/no/such"));
    applied.assert_summary("third:changed never:failed vetoed:failed saved:ok dry:would secret:changed lost:failed guarded:ok");
    assert_eq!(
        ["tries", "fails", "ran"].map(|it| site.read(it)),
        [Some("\n\n\n".into()), Some("\n\n".into()), None]
    );

    let sls = "a: {test.fail_without_changes: [failhard: False]}\nb: test.fail_without_changes\nc: {cmd.run: [name: touch @ROOT@/ran, test: False]}";
    site.apply(sls, &["failhard=True"]).assert_summary("a:failed b:failed");
    site.apply(sls, &["failhard=True", "test=True"]).assert_summary("a:failed b:failed c:would");
    site.apply(sls, &["exclude=[{id: a}, {id: c}]"]).assert_summary("b:failed");
    site.run(&["state.sls_id", "a", "main"]).assert_summary("a:failed");
    assert_eq!(site.read("ran"), None);
}

#[test]
fn a_state_whose_prereq_fails_is_not_applied() {
    let site = Site::masterless();
    let sls = "change: {cmd.run: [name: touch @ROOT@/ran]}
drain: {test.fail_without_changes: [prereq: [cmd: change]]}
after: {test.nop: [require: [change]]}";
    site.apply(sls, &[]).assert_summary("drain:failed change:would after:failed");
    assert_eq!(site.read("ran"), None);
}

#[test]
fn top_files_of_several_environments_are_merged_and_use_the_masters_nodegroups() {
    let mut site = Site::with_master();
    let [base, dev, qa] = ["states", "dev", "qa"].map(|name| site.fleet.dir().join(name));
    let top =
        "base: {webs: [match: nodegroup, a, dev: c], 'I@role:front': ['b*']}\ndev: {'*': [d]}";
    write_tree(
        &base,
        [("top.sls", top), ("a.sls", "include: [qa: e]\na: test.nop"), ("b1.sls", "b1: test.nop")],
    );
    let named = "{{ sls }}: {test.nop: [name: {{ saltenv }}]}";
    write_tree(&dev, [("top.sls", "dev: {'*': [c]}"), ("c.sls", named), ("d.sls", named)]);
    write_tree(
        &qa,
        [("top.sls", "base: {'*': [x]}\nqa: {'*': [f]}"), ("e.sls", named), ("f.sls", named)],
    );
    site.set_pillar(&json!({"role": "front"}));
    let master = site.master.as_mut().unwrap();
    master.configure(json!({"file_roots": {"qa": [qa], "base": [base], "dev": [dev]}, "nodegroups": {"webs": "web*"}}));
    master.restart();

    let shown = site.call(&["--out=json", "state.show_top"]).ok().json();
    assert_eq!(shown["local"], json!({"base": ["a", "b*"], "dev": ["c", "d"], "qa": ["f"]}));
    let all = site.run(&["state.highstate"]).assert_summary("e:ok a:ok b1:ok c:ok d:ok f:ok");
    assert_eq!([&all.result("e")["name"], &all.result("c")["name"]], ["qa", "dev"]);
    site.run(&["state.apply", "saltenv=dev"]).assert_summary("c:ok");
    let shown = site.call(&["--out=json", "state.show_highstate"]).ok().json();
    assert_eq!(
        shown["local"]["a"],
        json!({"test": ["nop", {"order": 10001}], "__sls__": "a", "__env__": "base"})
    );
}

#[test]
fn a_job_prints_the_highstate_form_and_each_of_its_events_comes_once() {
    let mut site = Site::with_master();
    site.set_files(&[("app.sls", "a: {test.succeed_with_changes: [fire_event: done]}\nb: test.nop\napp/up: {event.send: [data: {n: 1}]}")]);
    site.minion.start();
    let master = site.master.as_mut().unwrap();
    master.wait_for_answer(&["manage.up"], |up| up[0] == Site::ID);
    master.brine(&["*", "state.apply", "app", "test=True"]).ok();
    let shown = master
        .brine(&["--show-jid", "--state-output=changes", "*", "state.apply", "app"])
        .ok()
        .stdout;
    assert!(
        shown.contains("          ID: a\n")
            && shown.contains("Name: b - Function: test.nop - Result: Clean"),
        "{shown}"
    );
    assert!(shown.contains("Succeeded: 3 (changed=2)"), "{shown}");
    let jid = shown.lines().next().unwrap().trim_start_matches("jid: ");
    let [(tag, body)] = &master.events("salt/state_result/*")[..] else { panic!("not one event") };
    assert_eq!(
        (tag, &body["data"]["ret"]["__id__"]),
        (&format!("salt/state_result/{jid}/{}/done", Site::ID), &json!("a"))
    );
    assert_eq!(master.events("app/up").len(), 1);

    // With the master down the event is queued. That is not a failure, so `retry` does not repeat
    // it.
    let sls = "stop: {cmd.run: [name: 'kill -9 PID']}\napp/late: {event.send: [retry: {attempts: 3, interval: 0}]}";
    site.fleet.write("states/app.sls", sls.replace("PID", &master.pid().to_string()));
    let outcome = site.minion.call(&["--timeout=5", "--out=json", "state.apply", "app"]).ok();
    StateRun::new(&outcome.json()["local"], outcome)
        .assert_summary("stop:changed app/late:changed");
    master.restart();
    wait_until("the event", || !master.events("app/late").is_empty());
    site.minion.answer(&["event.send", "app/last"]);
    assert_eq!(master.events("app/late").len(), 1);
}

#[test]
fn templates_see_the_runs_pillar_and_files_and_none_of_it_is_logged() {
    let site = Site::with_master();
    site.set_pillar(&json!({"word": "hunter2"}));
    site.set_files(&[("a/b/note.txt", "noted"), ("a/map.yaml", "")]);
    let sls = r#"{% do salt['log.warning']('from the template') %}
{% set ran = salt['cmd.run']('echo ' ~ pillar.word ~ '; no shell') %}
{% set seen = [
  ran, salt['pillar.items']().extra, salt['config.get']('extra'), salt['cp.get_file_str']('salt://a/b/note.txt'),
  salt['slsutil.findup']('a/b', ['map.yaml']), salt['slsutil.dir_exists']('a/b'), salt['slsutil.boolstr'](0),
  salt['cp.list_states'](), opts.test, 'zpool.list' in salt, salt['slsutil.banner'](width=12, title='A', text='b')
] %}
seen: {test.show_notification: [text: {{ seen | json | json }}]}
run: {cmd.run: [name: 'true {{ pillar.word }}', unless: 'false {{ pillar.word }}']}"#;
    let applied = site.apply(sls, &["pillar={extra: 7}", "-l", "trace"]);
    let banner =
        "############\n#          #\n#    A     #\n#          #\n# b        #\n############";
    let expected = json!([
        "hunter2; no shell",
        7,
        7,
        "noted",
        "a/map.yaml",
        true,
        "false",
        ["main"],
        false,
        false,
        banner
    ]);
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(
            applied.result("seen")["comment"].as_str().unwrap()
        )
        .unwrap(),
        expected
    );
    let log = &applied.outcome.stderr;
    assert!(log.contains("from the template") && !log.contains("hunter2"), "{log}");
}

#[test]
fn a_state_in_test_mode_triggers_nothing() {
    let site = Site::masterless();
    let sls = "a: {cmd.run: [name: touch @ROOT@/a, test: true]}
b: {test.succeed_with_changes: [onchanges: [a]]}
c: {test.succeed_with_changes: [onfail: [a]]}";
    site.apply(sls, &[]).assert_summary("a:would b:ok c:ok");
    site.run(&["state.test", "main"]).assert_summary("a:would b:would c:would");
    site.call(&["state.apply", "[]"]).fails(1, "is empty");
}

#[test]
fn an_interrupted_call_kills_its_command() {
    let site = Site::masterless();
    site.set_files(&[("main.sls", "a: {cmd.run: [name: 'echo $$ > @ROOT@/pid; exec sleep 600']}")]);
    let mut call = site.minion.command("brine-call");
    call.args(["--local", "state.apply", "main"]);
    let mut call = brine_harness::spawn_tied(call);
    let pid =
        brine_harness::wait_for("the command", || site.read("pid").filter(|it| it.ends_with('\n')));
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(call.id() as i32), nix::sys::signal::SIGINT)
        .unwrap();
    assert_eq!(call.wait().unwrap().code(), Some(130));
    wait_until("the command to end", || crate::functions::has_exited(pid.trim()));
}

#[test]
fn a_template_that_calls_a_state_function_does_not_render() {
    let site = Site::masterless();
    site.set_files(&[("a.sls", "{% set top = salt['state.show_top']() %}\na: test.nop")]);
    site.call(&["state.apply", "a"]).fails(1, "within a state run");
}

#[test]
fn a_guard_that_gives_no_answer_fails_its_state() {
    let site = Site::masterless();
    let sls = "cwd: {test.succeed_with_changes: [onlyif: 'true', cwd: @ROOT@/later]}
user: {test.succeed_with_changes: [unless: 'false', runas: no-such-user]}
killed: {test.succeed_with_changes: [onlyif: kill -9 $$]}
absent: {test.succeed_with_changes: [onlyif: no-such-program]}";
    site.apply(sls, &[]).assert_summary("cwd:failed user:failed killed:failed absent:ok");
    site.apply(sls, &["test=True"]).assert_summary("cwd:would user:would killed:failed absent:ok");

    let sls = "empty: {test.succeed_with_changes: [onlyif: {}, unless: [{}]]}
no_fun: {test.succeed_with_changes: [onlyif: {args: [a]}]}";
    site.apply(sls, &[]).assert_summary("empty:changed no_fun:failed");

    site.apply("a: {test.succeed_with_changes: [onlyif: 'true']}", &[]).assert_summary("a:changed");
    let mut failures = 0;
    for descriptors in 8..40 {
        let mut limited = std::process::Command::new("sh");
        limited.args(["-c", &format!(r#"ulimit -n {descriptors}; exec "$@""#), "sh"]);
        limited.arg(brine_harness::program("brine-call")).arg("-c").arg(site.minion.dir());
        limited.args(["--local", "state.apply", "main"]);
        let outcome = brine_harness::Outcome::of(&mut limited);
        assert!(outcome.code != 0 || outcome.stdout.contains("changed=1"), "{outcome:#?}");
        failures += usize::from(outcome.stdout.contains("`onlyif` could not be run"));
    }
    assert!(failures > 0);
}

#[test]
fn a_guard_that_times_out_or_is_killed_fails_its_state() {
    let site = Site::masterless();
    site.fleet.write("states/dies", "#!/bin/sh\nkill -9 $$\n");
    let sls = "slow: {test.nop: [onlyif: sleep 600, timeout: 0.1]}
slow_function: {test.nop: [unless: [{fun: cmd.retcode, args: [sleep 600], timeout: 0.1}]]}
killed: {test.nop: [onlyif: [{fun: cmd.run_all, args: ['kill -9 $$'], python_shell: true}]]}
ignored: {test.nop: [onlyif: [{fun: cmd.shell, args: ['kill -9 $$'], ignore_retcode: true}]]}
script: {test.nop: [onlyif: [{fun: cmd.script, args: ['salt://dies']}]]}
holds: {test.succeed_with_changes: [onlyif: [{fun: cmd.run_all, args: [echo a], get_return: stdout}]]}
fails: {test.succeed_with_changes: [unless: [{fun: cmd.run, args: ['false']}]]}";
    let applied = site.apply(sls, &[]).assert_summary(
        "slow:failed slow_function:failed killed:failed ignored:failed script:failed holds:changed fails:changed",
    );
    for (result, message) in
        applied.results.iter().zip(["timed out", "timed out", "signal 9", "signal 9", "signal 9"])
    {
        assert!(result["comment"].as_str().unwrap().contains(message), "{result:#}");
    }
}

#[test]
fn a_watched_change_does_not_hide_a_failure() {
    let sls = "cause: test.succeed_with_changes
broken: {test.fail_without_changes: [watch: [cause]]}
sound: {test.succeed_without_changes: [watch: [cause]]}";
    Site::masterless().apply(sls, &[]).assert_summary("cause:changed broken:failed sound:changed");
}
