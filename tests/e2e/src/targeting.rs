//! Targeting and resource queries, through the real commands.

mod conflicts;
mod damage;
mod hints;
mod per_host;
mod tags;

use std::collections::BTreeMap;

use brine_harness::{Fleet, Master, Minion};
use serde_json::{Value, json};

fn lines(text: &str) -> impl Iterator<Item = Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap())
}

/// Starts a minion with a JSON Lines file for each type, and waits until the master has them all.
fn minion(fleet: &Fleet, master: &Master, id: &str, types: Value, mut settings: Value) -> Minion {
    for (rtype, records) in types.as_object().unwrap() {
        let text: String =
            records.as_array().unwrap().iter().map(|record| format!("{record}\n")).collect();
        settings["resource_sources"][rtype] =
            json!({"file": fleet.write(&format!("{id}-{rtype}.jsonl"), text)});
    }
    let minion = fleet.minion(id, &[master], settings);
    master.answer(&["resource.refresh", id]);
    minion
}

#[test]
fn every_recorded_case_gives_salts_answer_through_the_command() {
    let own: Value =
        serde_json::from_str(include_str!("../../conformance/targeting/minion.json")).unwrap();
    let mut types = BTreeMap::<String, Vec<Value>>::new();
    for mut resource in lines(include_str!("../../conformance/targeting/resources.jsonl")) {
        resource["grains"]["id"] = resource["id"].take();
        types
            .entry(resource["type"].as_str().unwrap().into())
            .or_default()
            .push(resource["grains"].take());
    }
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"nodegroups": own["nodegroups"]}));
    let id = own["id"].as_str().unwrap();
    let _minion = minion(&fleet, &master, id, json!(types), json!({"grains": own["grains"]}));

    for case in lines(include_str!("../../conformance/targeting/cases.jsonl")) {
        let kind = format!("--{}", case["tgt_type"].as_str().unwrap().replace('_', "-"));
        let delimiter = format!("--delimiter={}", case["delimiter"].as_str().unwrap_or(":"));
        let mut arguments = vec![kind.as_str(), &delimiter, "--", case["tgt"].as_str().unwrap()];
        arguments.retain(|argument| *argument != "--glob");
        if case.get("error").is_some() {
            assert_eq!(
                master
                    .brine(&[&["--preview-target"], &arguments[..]].concat())
                    .fails(2, "^")
                    .stdout,
                "",
                "{case}"
            );
            continue;
        }
        let mut selected = master.preview(&arguments);
        selected.retain(|selected| selected != id || case.get("ignore_minion").is_none());
        assert_eq!(json!(selected), case["expect"], "{case}");
    }
}

#[test]
fn a_malformed_target_runs_nothing_and_an_empty_one_can_be_explained() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let vms =
        json!([{"id": "a", "env": "prod", "role": "web"}, {"id": "b", "env": "dev", "role": "db"}]);
    let _minion = minion(&fleet, &master, "edge", json!({"vm": vms}), json!({}));

    let refused = master.brine(&["-C", "* or not G@env", "test.ping"]).fails(2, "^").stderr;
    let (expression, mark) =
        refused.lines().zip(refused.lines().skip(1)).find(|(_, mark)| mark.contains('^')).unwrap();
    assert!(mark.find('^') >= expression.find("G@env"), "{refused}");
    assert_eq!(master.answer(&["jobs.list_jobs", "search_function=test.*"]), json!({}));

    let explained = master
        .brine(&["--explain", "--out=json", "-C", "G@env:prod and G@role:d* and G@role:*b*"])
        .ok()
        .json();
    let rows: Vec<_> = explained
        .as_array()
        .unwrap()
        .iter()
        .map(|row| (row["count"].as_u64().unwrap(), row["how"].as_str().unwrap()))
        .collect();
    assert_eq!(
        rows,
        [(1, "probe"), (1, "range"), (2, "scan of 2 values"), (0, "the whole target")]
    );
    assert!(master.brine(&["--explain", "-G", "env:prod"]).ok().stdout.contains("probe"));
}

#[test]
fn a_minion_with_unknown_grains_matches_no_grain_target_and_the_user_is_warned() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"auto_accept": false}));
    let mut minion = fleet.prepare_minion("new", &[&master], json!({}));
    minion.start();
    minion.wait_for_log("not yet accepted");
    minion.kill();
    master.key(&["-y", "-a", "new"]).ok();

    assert_eq!(master.preview(&["*"]), ["new"]);
    for target in ["G@os:x", "not G@os:x"] {
        let preview = master.brine(&["--preview-target", "--out=json", "-C", target]).ok();
        assert_eq!(preview.json(), json!([]));
        assert!(preview.stderr.contains("grains are not yet known: new"), "{preview:?}");
    }
}

#[test]
fn resources_are_listed_and_counted_as_text_without_their_minion() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let vms = json!([
        {"id": "b", "env": "Prod", "owner": {"team": "=HYPERLINK(1)"}, "tags": ["x", "y"]},
        {"id": "a", "env": "Prod", "owner": {"team": "ops\u{1b}[2J\u{9b}"}, "tags": ["x"]},
        {"id": "c", "env": "dev"},
    ]);
    minion(&fleet, &master, "edge", json!({"vm": vms}), json!({"grains": {"env": "prod"}})).kill();

    let list = |format| {
        master
            .run(&["resource.list", "tgt=G@env:prod", "fields=env,owner:team", format])
            .ok()
            .stdout
    };
    assert_eq!(
        list("format=csv"),
        "id,type,minion,env,owner:team\na,vm,edge,Prod,ops?[2J?\nb,vm,edge,Prod,'=HYPERLINK(1)\n"
    );
    assert_eq!(list("format=table").lines().nth(1), Some("a   vm    edge    Prod  ops?[2J?"));
    let jsonl = list("--out=json");
    assert!(jsonl.is_ascii() && !jsonl.contains('\u{1b}'));
    let first = json!({"id": "a", "type": "vm", "minion": "edge", "grains": {"env": "Prod", "owner:team": "ops\u{1b}[2J\u{9b}"}});
    assert_eq!(lines(&jsonl).next(), Some(first));

    assert_eq!(master.answer(&["resource.count", "tgt=G@env:prod"]), json!({"vm": 2}));
    assert_eq!(master.answer(&["resource.count", "by=env"]), json!({"Prod": 2, "dev": 1}));
    assert_eq!(
        master.answer(&["resource.count", "tgt=a,b", "tgt_type=list", "by=tags"]),
        json!({"x": 2, "y": 1})
    );
    assert_eq!(master.answer(&["resource.count", "tgt=T@minion", "by=env"]), json!({"prod": 1}));
    master.run(&["resource.count", "tgt=G@env"]).fails(2, "^");
}

#[test]
fn a_path_through_a_list_of_maps_counts_and_lists_every_member() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let users = json!([
        {"id": "a", "groups": [{"name": "adm"}, {"name": "ssh", "acl": [{"to": ["x", "y"]}, {"to": "z"}]}]},
        {"id": "b", "groups": [{"gid": 1}, {"name": "ssh"}, {"name": "ssh"}, "loose"]},
        {"id": "c", "groups": [{"gid": 1}]},
    ]);
    let _minion = minion(&fleet, &master, "edge", json!({"user": users}), json!({}));

    for (path, counts) in [
        ("groups:name", json!({"adm": 1, "ssh": 2})),
        ("groups:acl:to", json!({"x": 1, "y": 1, "z": 1})),
        ("groups:0:name", json!({"adm": 1})),
    ] {
        assert_eq!(master.answer(&["resource.count", &format!("by={path}")]), counts);
        for (value, count) in counts.as_object().unwrap() {
            assert_eq!(master.preview(&["-G", &format!("{path}:{value}")]).len(), *count);
        }
    }
    let list = |format| master.run(&["resource.list", "fields=groups:name", format]).ok().stdout;
    let names = lines(&list("format=jsonl"))
        .map(|row| row["grains"]["groups:name"].clone())
        .collect::<Value>();
    assert_eq!(names, json!([["adm", "ssh"], ["ssh", "ssh"], null]));
    assert_eq!(list("format=csv").lines().nth(1), Some("a,user,edge,\"['adm', 'ssh']\""));
}

#[test]
fn csv_output_keeps_the_line_ends_and_tabs_of_a_cell() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let vms = json!([{"id": "a", "note": "1\n2\r\n3\r4\t5"}, {"id": "b", "note": "\n=1+1\u{1b}"}]);
    let _minion = minion(&fleet, &master, "edge", json!({"vm": vms}), json!({}));
    let list = |format| master.run(&["resource.list", "fields=note", format]).ok().stdout;
    assert_eq!(
        list("format=csv"),
        "id,type,minion,note\na,vm,edge,\"1\n2\r\n3\r4\t5\"\nb,vm,edge,\"'\n=1+1?\"\n"
    );
    assert_eq!(list("format=table").lines().count(), 3);
}

#[test]
fn a_shared_id_is_two_targets_and_a_twice_claimed_resource_belongs_to_neither() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let types = json!({"vm": [{"id": "a", "kind": "vm"}, {"id": "x", "kind": "a's"}], "disk": [{"id": "a", "kind": "disk"}]});
    let _a = minion(&fleet, &master, "a", types, json!({"grains": {"kind": "host"}}));
    let mut b =
        minion(&fleet, &master, "b", json!({"vm": [{"id": "x", "kind": "b's"}]}), json!({}));

    assert_eq!(master.job(&["a", "grains.get", "kind"]), json!({"a": "host"}));
    assert_eq!(
        master.job(&["[a]", "grains.get", "kind"]),
        json!({"a": "host", "disk:a": "disk", "vm:a": "vm"})
    );
    assert_eq!(master.job(&["-C", "T@vm:a", "grains.get", "kind"]), json!({"a": "vm"}));

    assert_eq!(master.answer(&["resource.conflicts"]), json!({"vm:x": ["a", "b"]}));
    master.brine(&["-G", "kind:a's", "test.ping"]).fails(1, "claimed by the minions a and b");
    assert_eq!(master.job(&["-C", "x and M@b", "grains.get", "kind"]), json!({"x": "b's"}));
    master.run(&["resource.list"]).fails(0, "unless M@ picks one: vm:x");
    master.run(&["resource.show_grains", "vm", "x"]).fails(1, "choose with minion=ID");

    b.configure(json!({"resource_types": []}));
    b.restart();
    master.wait_for_answer(&["resource.conflicts"], |conflicts| *conflicts == json!({}));
    assert_eq!(master.job(&["x", "grains.get", "kind"]), json!({"x": "a's"}));
}

#[test]
fn the_index_is_never_stale_is_reopened_as_it_is_and_is_rebuilt_when_damaged() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({}));
    let mut minion =
        minion(&fleet, &master, "edge", json!({"vm": [{"id": "a", "build": 0}]}), json!({}));
    for build in 1..10 {
        fleet.write("edge-vm.jsonl", format!("{}\n", json!({"id": "a", "build": build})));
        master.answer(&["resource.refresh", "edge"]);
        assert_eq!(
            master.preview(&["-C", &format!("G@build:{build} and not G@build:{}", build - 1)]),
            ["a"]
        );
    }
    minion.kill();

    let dir = master.data_dir().join("registry/index");
    let files = || {
        BTreeMap::from_iter(
            dir.read_dir()
                .unwrap()
                .map(|file| file.unwrap().path())
                .filter_map(|path| Some((path.clone(), std::fs::read(path).ok()?))),
        )
    };
    master.kill();
    let before = files();
    master.start();
    assert_eq!(master.preview(&["-G", "build:9"]), ["a"]);
    assert!(files().keys().any(|file| before.contains_key(file)), "nothing of the index was kept");

    let damages: [fn(&mut Vec<u8>); 2] = [
        |bytes| bytes.iter_mut().filter(|byte| **byte == b'9').for_each(|byte| *byte = b'8'),
        Vec::clear,
    ];
    for damage in damages {
        master.kill();
        for (path, mut bytes) in files() {
            damage(&mut bytes);
            std::fs::write(path, bytes).unwrap();
        }
        master.start();
        assert_eq!(
            (master.preview(&["-G", "build:9"]), master.preview(&["-G", "build:8"])),
            (vec!["a".into()], vec![])
        );
    }
}
