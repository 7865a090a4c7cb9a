//! States on a driver's resources, and the pillar of resources.

use std::fs;

use brine_harness::{Fleet, Master, Minion, previous_release, write_tree};
use serde_json::{Value, json};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/examples/driver.py");

/// Appends each request to the file `seen`. A state changes something if its name starts with `new`.
const DRIVER: &str = r#"
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    with open("seen", "a") as seen:
        seen.write(line)
    name = request["kwargs"].get("name", "")
    if "state" in request:
        changes = {"set": name} if name.startswith("new") or request["watch"] else {}
        answer = {"return": {"result": name != "bad", "changes": changes, "comment": "done"}}
    elif request["function"] == "sw.version":
        answer = {"return": "9.1"}
    else:
        answer = {"unsupported": True}
    print(json.dumps({"number": request["number"], **answer}), flush=True)
"#;

const NTP: &str = "
new-ntp:
  ntp.managed:
    - source: salt://ntp.conf
    - template: jinja
    - context: {extra: {{ salt['sw.version']() }}}
reload:
  sw.reloaded:
    - watch: [new-ntp]
    - fire_event: True
bad:
  ntp.managed: []
after:
  ntp.managed:
    - require: [bad]
only-changed:
  test.succeed_without_changes:
    - onchanges: [new-ntp]
";

pub(crate) fn roots(fleet: &Fleet, states: &[(&str, &str)], pillar: &[(&str, &str)]) -> Value {
    let [files, values] = ["states", "pillar"].map(|name| fleet.dir().join(name));
    write_tree(&files, states.iter().copied());
    write_tree(&values, pillar.iter().copied());
    json!({"file_roots": {"base": [files]}, "pillar_roots": {"base": [values]}})
}

/// Each state's result, changes and comment, by its id.
pub(crate) fn by_id(results: &Value) -> Value {
    let results = results.as_object().unwrap_or_else(|| panic!("no state ran: {results}"));
    results.values().map(|it| (it["__id__"].as_str().unwrap().to_owned(), it.clone())).collect()
}

fn switches(fleet: &Fleet, name: &str, records: Value, mut source: Value) -> Value {
    source["file"] = json!(fleet.write(&format!("{name}.json"), records.to_string()));
    source["driver"] = json!(["python3", fleet.write("driver.py", DRIVER)]);
    source["driver_states"] =
        json!({"ntp.managed": {"pillar": ["ntp:key"]}, "sw.reloaded": {"watch": true}});
    json!({"resource_sources": {"switch": source}})
}

fn seen(minion: &Minion) -> Vec<Value> {
    let path = minion.dir().join("seen");
    let seen = fs::read_to_string(&path).unwrap_or_default();
    let _ = fs::remove_file(path);
    seen.lines().map(|line| line.parse().unwrap()).collect()
}

fn apply(master: &Master, id: &str, words: &[&str]) -> Value {
    master.brine(&[&["--static", "--out=json", id], words].concat()).json()[id].take()
}

#[test]
fn a_driver_gets_its_states_with_their_files_and_pillar_and_nothing_runs_on_the_minion() {
    let fleet = Fleet::new();
    let mark = fleet.dir().join("touched");
    let touch = format!("touch {}", mark.display());
    let guards = format!(
        "a: {{test.nop: [onlyif: {touch}]}}\nb: {{test.nop: [check_cmd: [{touch}]]}}\n\
         c: {{test.nop: [creates: /etc]}}\nd: {{module.run: [cmd.run: [{touch}]]}}\n\
         e: {{test.nop: [name: '__slot__:salt:cmd.run({touch})']}}\nf: {{cmd.run: [name: {touch}]}}\n\
         g: {{test.nop: [unless: [{{fun: cmd.run, args: [{touch}]}}]]}}\nh: own.state"
    );
    let python = format!("open({mark:?}, 'w')\ndef run(): return {{}}\ndef state(name): pass");
    let states = [
        ("ntp.sls", NTP),
        ("ntp.conf", "{{ grains.id }} {{ grains.site }} {{ pillar.ntp.server }} {{ extra }}"),
        ("guards.sls", &guards),
        ("jinja.sls", &format!("{{{{ salt['cmd.run']('{touch}') }}}}")),
        ("reads.sls", "{{ salt['cp.get_file_str']('/etc/passwd') }}"),
        (
            "nested.sls",
            &format!(
                r#"{{{{ salt['slsutil.renderer'](string="{{{{ salt.cmd.run('{touch}') }}}}") }}}}"#
            ),
        ),
        ("py.sls", &format!("#!py\n{python}")),
        ("_states/own.py", &python),
        (
            "match.sls",
            "x: {test.nop: [name: '{{ salt['match.compound']('T@switch and I@ntp:key:k1') }} \
             {{ salt['match.compound']('M@a and I@other:secret') }}']}",
        ),
        ("opts.sls", "x: {test.nop: [name: {{ salt['config.get']('private', 'hidden') }}]}"),
    ];
    let pillar = [
        ("top.sls", "base: {'T@switch': [ntp]}"),
        ("ntp.sls", "{ntp: {server: 'time.{{ grains.site }}', key: k1}, other: secret}"),
    ];
    let master = fleet.master("m1", roots(&fleet, &states, &pillar));
    let mut settings = switches(&fleet, "a", json!([{"id": "sw1", "site": "oslo"}]), json!({}));
    settings["private"] = json!("the minion's");
    let minion = fleet.minion("a", &[&master], settings);
    master.wait_for_count(json!({"switch": 1}));

    let results = by_id(&apply(&master, "sw1", &["state.apply", "ntp"]));
    let outcomes =
        ["new-ntp", "reload", "bad", "after", "only-changed"].map(|id| &results[id]["result"]);
    assert_eq!(outcomes, [true, true, false, false, true], "{results}");
    assert_eq!(results["reload"]["changes"], json!({"set": "reload"}));
    let requests = seen(&minion);
    assert_eq!(requests.len(), 5, "{requests:?}");
    assert_eq!(requests[1]["kwargs"], json!({"source": "salt://ntp.conf", "name": "new-ntp"}));
    assert_eq!(
        requests[1]["files"],
        json!({"salt://ntp.conf": {"text": "sw1 oslo time.oslo 9.1"}})
    );
    assert_eq!(
        [&requests[1]["pillar"], &requests[2]["pillar"]],
        [&json!({"ntp:key": "k1"}), &json!({})]
    );
    assert_eq!(master.events("salt/state_result/*/a/switch:sw1/reload").len(), 1);

    let words = ["state.sls_id", "new-ntp", "ntp", "test=True", "pillar={ntp: {key: k2}}"];
    assert_eq!(by_id(&apply(&master, "sw1", &words))["new-ntp"]["result"], Value::Null);
    let request = seen(&minion).pop().unwrap();
    assert_eq!((&request["test"], &request["pillar"]), (&json!(true), &json!({"ntp:key": "k2"})));
    let local = minion.answer(&["-r", "--tgt", "sw1", "state.single", "ntp.managed", "new"]);
    assert_eq!(by_id(&local)["new"]["changes"], json!({"set": "new"}));

    let guarded = by_id(&apply(&master, "sw1", &["state.apply", "guards"]));
    assert_eq!(guarded.as_object().unwrap().len(), 8);
    for (id, result) in guarded.as_object().unwrap() {
        assert_eq!(result["result"], false, "{id}: {result}");
    }
    for (sls, why) in [
        ("jinja", "cmd.run"),
        ("reads", "cp.get_file_str"),
        ("nested", "cmd.run"),
        ("py", "Python"),
    ] {
        master.brine(&["sw1", "state.apply", sls]).fails(1, why);
    }
    let refusal = master.brine(&["sw1", "state.template", "/etc/passwd"]).fails(1, "not available");
    assert!(!refusal.stdout.contains("release"), "{}", refusal.stdout);
    assert!(!mark.exists());
    assert_eq!(by_id(&apply(&master, "sw1", &["state.apply", "opts"]))["x"]["name"], "hidden");
    assert_eq!(by_id(&apply(&master, "sw1", &["state.apply", "match"]))["x"]["name"], "True True");
}

#[test]
fn only_a_target_or_a_top_file_that_names_a_resource_reaches_it() {
    let fleet = Fleet::new();
    let top = "base:\n  '*': [app]\n  'not T@vm': [app]\n  'sw*': [app]\n\
               {% if grains.get('site') != 'rome' %}\n  'T@switch and G@site:oslo': [ntp]\n\
               \x20 'T@switch:sw3': [ntp]\n{% endif %}\n  'T@vm and G@site:oslo': [app]";
    let states = [("top.sls", top), ("app.sls", "app: test.nop"), ("ntp.sls", "ntp: ntp.managed")];
    let master = fleet.master("m1", roots(&fleet, &states, &[]));
    let records = json!([
        {"id": "sw1", "site": "oslo"}, {"id": "sw2", "site": "bern"}, {"id": "sw3", "site": "rome"},
    ]);
    let minion = fleet.minion("a", &[&master], switches(&fleet, "a", records, json!({})));
    let source = json!({"file": fleet.write("vms.json", r#"[{"id": "vm1"}]"#)});
    let mut absent = fleet.minion("b", &[&master], json!({"resource_sources": {"vm": source}}));
    master.wait_for_count(json!({"switch": 3, "vm": 1}));
    assert_eq!(by_id(&apply(&master, "vm1", &["state.apply", "app"]))["app"]["result"], true);
    absent.stop();

    let ran = |words: &[&str]| {
        let all = master.job(&[&["-C", "not b"], words].concat());
        let ids = |(id, results): (&String, &Value)| {
            (id.clone(), json!(Vec::from_iter(by_id(results).as_object().unwrap().keys())))
        };
        Value::from_iter(all.as_object().unwrap().iter().map(ids))
    };
    assert_eq!(ran(&["state.apply"]), json!({"a": ["app"], "sw1": ["ntp"]}));
    assert_eq!(Vec::from_iter(seen(&minion).iter().map(|it| it["id"].clone())), ["sw1"]);
    assert_eq!(ran(&["state.apply", "app"]), json!({"a": ["app"]}));
    master.brine(&["v*", "state.apply", "app"]).fails(1, "by id or with T@");
    master.brine(&["sw2", "state.apply"]).fails(1, "no top file gives switch:sw2 any state");
    assert_eq!(master.job(&["sw1", "state.show_top"]), json!({"sw1": {"base": ["ntp"]}}));
    assert_eq!(seen(&minion), [] as [Value; 0]);
}

#[test]
fn a_minion_gains_no_pillar_by_listing_a_resource_under_another_id() {
    let fleet = Fleet::new();
    let pillar = [
        (
            "top.sls",
            "base: {'*': [all], db1: [db], 'not T@x': [db], 'T@switch:sw1': [sw], \
             'db* or T@switch': [id], '{{ grains.id }}': [all]}",
        ),
        ("all.sls", "all: 1"),
        ("db.sls", "db: secret"),
        ("sw.sls", "sw: secret"),
        (
            "id.sls",
            "{% if grains.id == 'db1' or salt['match.glob']('db1') %}by_id: secret{% endif %}",
        ),
    ];
    let mut settings = roots(&fleet, &[], &pillar);
    settings["resource_collectors"] = json!({"switch": ["a", "b"]});
    let master = fleet.master("m1", settings);
    let list = |id: &str, ids: &[&str]| {
        let records = Value::from_iter(ids.iter().map(|id| json!({"id": id})));
        fleet.minion(id, &[&master], switches(&fleet, id, records, json!({})))
    };
    let _collectors = [list("a", &["sw1"]), list("b", &["sw1"])];
    let quoted = "x': [], 'T@switch': [db], 'y";
    let thief = list("thief", &["db1", quoted]);
    let status = ["resource.show_grains", "switch", "db1"];
    master.wait_for_answer(&status, |grains| !grains.is_null());
    master.run(&["resource.refresh", "minion=a"]).ok();
    master.run(&["resource.refresh", "minion=b"]).ok();
    assert_eq!(
        master.job(&["sw1", "pillar.items", "unmask=True"]),
        json!({"sw1": {"sw": "secret"}})
    );
    let items = |id| thief.call(&["--out=json", "-r", "--tgt", id, "pillar.items", "unmask=True"]);
    assert_eq!(items("db1").ok().json()["local"], json!({}));
    let listed = master.job(&["-C", "T@switch and M@thief", "pillar.items", "unmask=True"]);
    assert_eq!(listed, json!({"db1": {}, quoted: {}}));

    // `brine-call` reads the source itself, so it asks before and after the daemon has registered.
    fleet.write("thief.json", r#"[{"id": "sw1"}]"#);
    assert!(!items("sw1").stdout.contains("secret"));
    master.run(&["resource.refresh", "minion=thief"]).ok();
    items("sw1").fails(1, "another minion also lists switch:sw1");
}

#[test]
fn the_example_driver_has_a_state() {
    let fleet = Fleet::new();
    let source = json!({
        "file": fleet.write("vms.json", r#"[{"id": "vm1"}]"#),
        "driver": ["python3", EXAMPLE], "driver_states": ["note.present"],
    });
    let sls = "a: {note.present: [source: salt://note]}\nb: {note.present: [source: salt://note]}";
    let mut settings = roots(&fleet, &[("note.sls", sls), ("note", "hello")], &[]);
    settings["resource_sources"] = json!({"vm": source});
    let minion = fleet.prepare_minion("a", &[], settings);
    let results = by_id(&minion.answer(&["--local", "-r", "--tgt", "vm1", "state.apply", "note"]));
    assert_eq!(results["a"]["changes"], json!({"old": null, "new": "hello"}));
    assert_eq!(results["b"]["changes"], json!({}));
}

#[test]
fn an_older_master_or_minion_applies_nothing_and_says_why() {
    let Some(_) = previous_release() else { return };
    for is_master_old in [true, false] {
        let fleet = Fleet::new();
        let states = [("top.sls", "base: {'T@vm or *': [app]}"), ("app.sls", "app: test.nop")];
        let mut master = fleet.prepare_master("m1", roots(&fleet, &states, &[]));
        let source = json!({"file": fleet.write("vms.json", r#"[{"id": "vm1"}]"#)});
        let mut minion =
            fleet.prepare_minion("a", &[&master], json!({"resource_sources": {"vm": source}}));
        master.use_previous_release(is_master_old);
        minion.use_previous_release(!is_master_old);
        master.start();
        minion.start();
        master.wait_for_count(json!({"vm": 1}));
        assert_eq!(master.job(&["*", "state.apply"]).as_object().unwrap().len(), 1);
        let refusal = master.brine(&["vm1", "state.apply"]).fails(1, "not available for resources");
        match is_master_old {
            true => minion.call(&["-r", "--tgt", "vm1", "state.apply"]).fails(1, "older release"),
            false => refusal.fails(1, "later than release 0.1.0"),
        };
    }
}
