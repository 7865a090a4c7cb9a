//! `state.orchestrate`: compiling on the master, and Salt's steps.

mod master_host;
mod waiting;

use brine_harness::{Fleet, Master, Minion, StateRun, write_tree};
use serde_json::{Value, json};

/// A master `m1` that serves the fleet's directories `states` and `pillar`.
fn master(fleet: &Fleet, mut settings: Value) -> Master {
    let pillar = [("top.sls", "base: {m1: [own]}"), ("own.sls", "team: {name: ops, size: 3}")];
    write_tree(&fleet.dir().join("pillar"), pillar);
    let states = [("top.sls", "base: {'*': [same]}"), ("same.sls", "same: test.nop")];
    write_tree(&fleet.dir().join("states"), states);
    settings["file_roots"] = json!({"base": [fleet.dir().join("states")]});
    settings["pillar_roots"] = json!({"base": [fleet.dir().join("pillar")]});
    fleet.master("m1", settings)
}

fn minions(fleet: &Fleet, master: &Master) -> [Minion; 2] {
    ["w1", "w2"].map(|id| fleet.minion(id, &[master], json!({})))
}

/// Writes `main.sls`, in which `@DIR@` is the fleet's directory.
fn write_main(fleet: &Fleet, sls: &str) {
    fleet.write("states/main.sls", sls.replace("@DIR@", &fleet.dir().to_string_lossy()));
}

fn orchestrate(fleet: &Fleet, master: &Master, sls: &str, keywords: &[&str]) -> StateRun {
    write_main(fleet, sls);
    let outcome = master.run(&[&["--out=json", "state.orchestrate", "main"], keywords].concat());
    StateRun::new(&outcome.json()["data"]["m1"], outcome)
}

#[track_caller]
fn assert_refused(run: StateRun, why: &str) {
    let errors = run.outcome.json()["data"]["m1"].take();
    assert!(errors.is_array() && errors.to_string().contains(why), "{errors}");
    assert_eq!(run.outcome.code, 1);
}

fn read(fleet: &Fleet, name: &str) -> String {
    std::fs::read_to_string(fleet.dir().join(name)).unwrap_or_default()
}

#[test]
fn the_steps_have_salts_arguments_results_and_events() {
    let fleet = Fleet::new();
    let master = master(&fleet, json!({}));
    let [_w1, mut w2] = minions(&fleet, &master);
    fleet.write("states/change.sls", "{{ pillar.word }}: test.succeed_with_changes");
    let half = "x: test.{{ 'fail' if grains.id == 'w2' else 'succeed' }}_without_changes";
    fleet.write("states/half.sls", half);
    fleet.write("states/inner.sls", "t{{ pillar.n }}: test.fail_without_changes");
    let sls = r#"
same: {salt.state: [tgt: '*', highstate: True, batch: 1, queue: True, timeout: 30]}
change: {salt.state: [tgt: [w1], tgt_type: list, sls: [same, change], pillar: {word: hi}]}
half: {salt.state: [tgt: '*', sls: half]}
allowed: {salt.state: [tgt: '*', sls: half, allow_fail: 1]}
named: {salt.state: [tgt: '*', sls: half, fail_minions: 'w0, w2']}
missing: {salt.state: [tgt: w1, sls: missing]}
nobody: {salt.state: [tgt: nobody, sls: same, expect_minions: False]}
arguments:
  salt.function:
    - name: test.arg
    - tgt: w1
    - arg: [1, k=3, "{{ salt.saltutil.runner('manage.up') | join }}"]
    - kwarg: {team: {{ salt['pillar.get']('team') | json }}}
    - fire_event: done
one: {salt.function: [name: test.ping, tgt: '*', subset: 1, onfail: [half], parallel: True]}
exit: {salt.function: [name: cmd.run, tgt: w1, arg: [exit 3]]}
after: {test.nop: [require: [exit]]}
runner: {salt.runner: [name: fileserver.envs]}
wheel: {salt.wheel: [name: key.name_match, match: w1]}
both: {salt.parallel_runners: [runners: {a: [name: test.sleep, arg: [0.1]], test.arg: [kwarg: {k: 1}]}]}
nested: {salt.runner: [name: state.orchestrate, mods: inner, pillar: {n: 1}]}
"#;
    let run = orchestrate(&fleet, &master, sls, &["pillar={team: {size: 4}}"]).assert_summary(
        "same:ok change:changed half:failed allowed:changed named:changed missing:failed \
         nobody:failed arguments:changed one:changed exit:failed after:failed runner:changed \
         wheel:changed both:changed nested:failed",
    );
    assert_eq!((run.outcome.code, &run.outcome.json()["retcode"]), (1, &json!(1)));
    for (id, comment) in [
        ("same", "States ran successfully. No changes made to w1, w2."),
        ("half", "Run failed on minions: w2"),
        ("allowed", "States ran successfully. Updating w2. No changes made to w1."),
        ("nobody", "No minions returned"),
        ("exit", "Running function cmd.run failed on minions: w1 Function cmd.run ran on w1."),
        ("runner", "Runner function 'fileserver.envs' executed."),
        ("nested", "Runner function 'state.orchestrate' failed."),
    ] {
        assert_eq!(run.result(id)["comment"], comment);
    }
    let changes = |id: &str| run.result(id)["changes"].clone();
    assert!(changes("change")["ret"]["w1"]["test_|-hi_|-hi_|-succeed_with_changes"].is_object());
    let given = changes("arguments")["ret"]["w1"].take();
    assert_eq!((&given["args"], &given["kwargs"]["k"]), (&json!([1, "w1w2"]), &json!(3)));
    assert_eq!(given["kwargs"]["team"], json!({"name": "ops", "size": 4}));
    assert_eq!(changes("one")["ret"].as_object().map(|returns| returns.len()), Some(1));
    assert_eq!(changes("wheel"), json!({"return": {"minions": ["w1"]}}));
    assert_eq!(
        changes("both"),
        json!({"ret": {"a": true, "test.arg": {"args": [], "kwargs": {"k": 1}}}})
    );
    let jid = run.result("exit")["__jid__"].as_str().unwrap();
    assert_eq!(master.run(&["--out=json", "jobs.lookup_jid", jid]).json(), json!({"w1": ""}));
    assert_eq!(master.events("salt/run/*/args")[0].1["type"], "state");
    assert_eq!(master.events("salt/state_result/*/m1/done")[0].1["ret"]["__id__"], "arguments");

    w2.stop();
    let sls = "
state: {salt.state: [tgt: '*', sls: same, timeout: 1, parallel: True]}
lenient: {salt.function: [name: test.ping, tgt: '*', timeout: 1, parallel: True]}
strict: {salt.function: [name: test.ping, tgt: '*', timeout: 1, expect_minions: True]}
";
    let run = orchestrate(&fleet, &master, sls, &[])
        .assert_summary("state:failed lenient:changed strict:failed");
    assert!(run.result("lenient")["warnings"].to_string().contains("did not run on w2"));
}

#[test]
fn a_later_step_gets_an_earlier_return_as_one_value() {
    let fleet = Fleet::new();
    let master = master(&fleet, json!({}));
    let _minions = minions(&fleet, &master);
    let sls = "
build: {salt.function: [name: test.echo, tgt: w1, kwarg: {text: 'runas=root v2'}, no_log: True]}
ids: {salt.runner: [name: manage.up]}
use:
  salt.function:
    - name: test.arg
    - tgt: __slot__:salt:orchestrate.returned(ids).1
    - arg: ['__slot__:salt:orchestrate.returned(build)']
    - onlyif: [{fun: orchestrate.result, args: [build], get_return: result}]
early: {salt.function: [name: test.echo, tgt: w1, arg: ['__slot__:salt:orchestrate.returned(last)']]}
last: {salt.function: [name: cmd.run, tgt: w1, arg: ['echo >> @DIR@/tries; [ $(wc -l < @DIR@/tries) = 2 ]'], kwarg: {python_shell: True}, retry: {attempts: 3, interval: 0}]}
";
    let run = orchestrate(&fleet, &master, sls, &[])
        .assert_summary("build:changed ids:changed use:changed early:failed last:changed");
    assert_eq!(run.result("use")["changes"]["ret"]["w2"]["args"], json!(["runas=root v2"]));
    assert!(!run.result("build").to_string().contains("v2"));
    assert!(run.result("early")["comment"].to_string().contains("no step `last` has ended"));
    assert_eq!(read(&fleet, "tries"), "\n\n");
}

#[test]
fn nothing_changes_in_test_mode_or_if_any_step_is_wrong() {
    let fleet = Fleet::new();
    let master = master(&fleet, json!({}));
    let _minion = fleet.minion("w1", &[&master], json!({}));
    let touch = format!("touch {}/touched", fleet.dir().display());
    fleet.write("states/touch.sls", format!("{touch}: cmd.run"));
    let first = "first: {salt.state: [tgt: w1, sls: touch, test: False]}\n";
    let sls = format!(
        "{first}
function: {{salt.function: [name: cmd.run, tgt: w1, arg: ['{touch}']]}}
runners: {{salt.parallel_runners: [runners: {{salt.execute: [arg: [w1, cmd.run, '{touch}']]}}]}}
wheel: {{salt.wheel: [name: key.delete, match: w1]}}
wait: {{salt.wait_for_event: [name: never, id_list: [w1]]}}"
    );
    orchestrate(&fleet, &master, &sls, &["test=True"])
        .assert_summary("first:would function:would runners:would wheel:would wait:would")
        .outcome
        .ok();
    let shown = master.answer(&["state.orchestrate_show_sls", "main"]);
    assert_eq!(shown["m1"]["wheel"]["__sls__"], "main");
    let call = format!("{{% do salt.saltutil.cmd('w1', 'cmd.run', ['{touch}']) %}}");
    assert_refused(orchestrate(&fleet, &master, &call, &["test=True"]), "may change something");
    assert_eq!(master.run(&["state.orchestrate_show_sls", "main"]).code, 1);

    for (step, why) in [
        ("{salt.state: [sls: same]}", "tgt"),
        ("{salt.state: [tgt: w1]}", "needs `highstate: True`"),
        ("{salt.state: [tgt: w1, sls: same, bacth: 1]}", "did you mean `batch`"),
        ("{salt.function: [name: test.ping, tgt: w1, batch: half]}", "`batch` must be"),
        ("{salt.function: [name: test.ping, tgt: w1, require: [absent]]}", "not in this run"),
        ("salt.stat", "salt.state"),
        ("{{ undefined }}", "undefined"),
    ] {
        assert_refused(orchestrate(&fleet, &master, &format!("{first}second: {step}"), &[]), why);
    }
    assert!(!fleet.dir().join("touched").exists());

    let single = ["state.orchestrate_single", "salt.function", "test.ping", "tgt=w1"];
    assert!(master.answer(&single)["m1"].to_string().contains("test.ping ran on w1"));
    fleet.write("states/word.sls", "{{ pillar.word }}: test.succeed_with_changes");
    let single = ["state.orchestrate_single", "salt.state", "x", "tgt=w1", "sls=word"];
    master.run(&[&single[..], &["pillar={word: hi}"]].concat()).ok();
    let nested = "{name: state.orchestrate_high}, {data: {a: test.fail_without_changes}}";
    let nested = format!("data={{outer: {{salt.runner: [{nested}]}}}}");
    let failed = master.run(&["--out=json", "state.orchestrate_high", &nested]);
    let outer = failed.json()["m1"].as_object().unwrap().values().next().unwrap().clone();
    assert!(failed.code == 1 && outer["changes"]["return"]["m1"].is_object(), "{failed:?}");
    let high = ["state.orchestrate_high", "data={a: {salt.state: [tgt: w1, sls: touch]}}"];
    let shown = master.run(&high).ok().stdout;
    assert!(shown.contains("\n              Summary for w1\n"), "{shown}");
    assert!(fleet.dir().join("touched").exists());
}
