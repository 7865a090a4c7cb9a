//! What an orchestration can reach of the master: its host, its pillar, and the rights of a rule.

use brine_harness::{Api, Fleet, wait_until, write_tree};
use serde_json::{Value, json};

use super::{assert_refused, master, orchestrate, read, write_main};

const LOCAL: [&str; 4] = [
    "a: {file.managed: [name: @DIR@/made]}",
    "a: {salt.runner: [name: manage.up, onlyif: touch @DIR@/made]}",
    "a: {salt.runner: [name: manage.up, arg: ['__slot__:salt:file.touch(@DIR@/made)']]}",
    "{% do salt['file.touch']('@DIR@/made') %}",
];

#[test]
fn only_a_setting_and_full_rights_reach_the_masters_host() {
    let fleet = Fleet::new();
    let users = json!({"junior": [{"w*": ["test.*"]}, "@runner"]});
    let mut master = master(&fleet, Api::settings(&fleet, users));
    let _minion = fleet.minion("w1", &[&master], json!({}));
    for sls in LOCAL {
        assert_refused(orchestrate(&fleet, &master, sls, &[]), "orchestrate_local_states");
    }
    master.configure(json!({"orchestrate_local_states": true}));
    master.restart();

    let junior = Api::of(&master).login("junior");
    let as_junior = |sls: &str| {
        write_main(&fleet, sls);
        junior.call(json!({"client": "runner", "fun": "state.orchestrate", "mods": "main"}))
    };
    for sls in LOCAL {
        let answer = as_junior(sls).body;
        assert!(answer.contains("needs full rights"), "{answer}");
    }
    let echo =
        "a: {salt.function: [name: test.echo, tgt: w1, arg: [{{ pillar.get('team', 'none') }}]]}";
    let returned = |answer: Value| {
        answer["data"]["m1"]["salt_|-a_|-test.echo_|-function"]["changes"]["ret"]["w1"].clone()
    };
    master.wait_for_answer(&["manage.up"], |up| *up == json!(["w1"]));
    assert_eq!(returned(as_junior(echo).returned()), "none");
    let jobs = master.events("salt/job/*/new").len();
    let refused =
        as_junior(&format!("{echo}\nb: {{salt.function: [name: cmd.run, tgt: w1, arg: [id]]}}"));
    assert_eq!(refused.status, 401, "{}", refused.body);
    assert_eq!(master.events("salt/job/*/new").len(), jobs);
    assert!(!fleet.dir().join("made").exists());

    fleet.write("states/motd.jinja", "{{ pillar.team.name }} {{ word }}");
    let sls = "
file:
  file.managed:
    - name: @DIR@/motd
    - source: salt://motd.jinja
    - template: jinja
    - context: {word: {{ salt['cmd.run']('echo hello') }}}
react: {cmd.wait: [name: echo >> @DIR@/reacted, watch: [file]]}
skipped: {test.fail_without_changes: [unless: test -e @DIR@/motd]}
";
    orchestrate(&fleet, &master, sls, &[]).assert_summary("file:changed react:changed skipped:ok");
    orchestrate(&fleet, &master, sls, &[]).assert_summary("file:ok react:ok skipped:ok");
    assert_eq!((read(&fleet, "motd").trim(), &*read(&fleet, "reacted")), ("ops hello", "\n"));
}

#[test]
fn a_rule_starts_a_run_once_in_a_cluster_and_an_event_cannot_add_a_step() {
    let fleet = Fleet::new();
    let rule = "
deploy:
  runner.state.orchestrate:
    - args: [mods: main, pillar: {word: {{ data.data.word }}}]
";
    write_tree(&fleet.dir().join("states"), [("rule.sls", rule)]);
    fleet.write("notes", "");
    write_main(
        &fleet,
        "
wait: {salt.wait_for_event: [name: app/go, id_list: [w1], timeout: 60]}
note:
  salt.function:
    - name: file.append
    - tgt: w1
    - arg:
      - @DIR@/notes
      - {{ pillar.word }}
",
    );
    let masters = fleet.cluster::<3>(json!({
        "file_roots": {"base": [fleet.dir().join("states")]},
        "reactor": [{"app/deploy": ["salt://rule.sls"]}],
    }));
    let minion = fleet.minion("w1", &masters.each_ref(), json!({}));
    let added = "x\nadded:\n  salt.function: [name: test.ping, tgt: '*']";
    let escaped = r#""\x5f_slot__:salt:saltutil.runner(manage.up)""#;
    for word in [added, "__slot__:salt:saltutil.runner(manage.up)", escaped, "plain"] {
        minion.call(&["event.send", "app/deploy", &json!({"word": word}).to_string()]).ok();
    }
    let errors = || Vec::from_iter(masters.iter().flat_map(|it| it.events("brine/reactor/error")));
    wait_until("the run and three refusals", || {
        masters[0].events("brine/run/*/start").len() == 1 && errors().len() == 3
    });
    let errors = format!("{:?}", errors());
    assert!(errors.contains("line break") && errors.contains("__slot__"), "{errors}");
    minion.call(&["event.send", "app/go"]).ok();
    let ends = || Vec::from_iter(masters.iter().flat_map(|it| it.events("salt/run/*/ret")));
    wait_until("the run's end", || {
        ends()
            .iter()
            .any(|(_, it)| it["fun"] == "runner.state.orchestrate" && it["success"] == true)
    });
    assert_eq!(read(&fleet, "notes"), "plain\n");
    assert_eq!(masters[0].events("brine/run/*/start").len(), 1);
}

#[test]
fn a_rule_that_reacts_to_its_own_runs_stops_at_the_greatest_depth() {
    let fleet = Fleet::new();
    let loops = [
        ("salt/run/*/ret", "'by_run' in data.fun_args | json", "by_run", "test.true"),
        ("salt/job/*/ret/*", "data.fun == 'test.version'", "by_job", "test.version"),
        ("app/again", "true", "by_event", "event.send, arg: [app/again]"),
    ];
    let rules = loops.map(|(tag, _, name, _)| json!({tag: [format!("salt://rule_{name}.sls")]}));
    let master = master(&fleet, json!({"reactor": rules, "reactor_max_depth": 2}));
    for (_, condition, name, call) in loops {
        let start = format!("r: {{runner.state.orchestrate: [args: [mods: {name}]]}}");
        let rule = format!("{{% if {condition} %}}\n{start}\n{{% endif %}}");
        let step = format!("s: {{salt.function: [tgt: w1, name: {call}]}}");
        fleet.write(&format!("states/rule_{name}.sls"), rule);
        fleet.write(&format!("states/{name}.sls"), step);
    }
    let _minion = fleet.minion("w1", &[&master], json!({}));
    for (.., name, _) in loops {
        master.run(&["state.orchestrate", &format!("mods={name}")]).ok();
    }
    wait_until("three loops", || master.events("brine/reactor/loop").len() == 3);
    assert_eq!(master.answer(&["state.orchestrate_list"]).as_array().unwrap().len(), 9);
}
