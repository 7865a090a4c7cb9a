//! Pillar targets, and the masters' pillar cache that resolves them.

use std::os::unix::fs::PermissionsExt;

use brine_harness::wait_for_equal_digests;

use super::*;

/// Each minion's role is its id without the number. The pillar of `bad` fails to render.
const ROLES: &str = "role: {{ typo if grains.id == 'bad' else grains.id[:-1] }}\ndb: {port: 5432}";

/// What a compound target selects, and the warnings.
#[track_caller]
fn selected(master: &Master, target: &str) -> (Value, String) {
    let outcome = master.brine(&["--preview-target", "--out=json", "-C", target]).ok();
    (outcome.json(), outcome.stderr)
}

fn bank(master: &Master) -> Value {
    master.answer(&["cluster.status"])["banks"]["pillar"].take()
}

#[test]
fn a_target_sees_the_pillar_of_the_last_refresh_also_after_a_restart() {
    let fleet = Fleet::new();
    let (mut master, root) = master_of(&fleet, &[TOP, ("app.sls", ROLES)]);
    let with_resource = json!({"resource_types": ["dummy"], "dummy_resource_count": 1});
    let minions =
        (fleet.minion("db1", &[&master], with_resource), unmasked(&fleet, "web1", &master));
    master.wait_for_count(json!({"dummy": 1}));
    let refresh = |master: &Master| master.job(&["-C", "T@minion", "saltutil.refresh_pillar"]);
    refresh(&master);
    assert_eq!(master.job(&["-I", "role:db", "test.ping"]), json!({"db1": true}));
    assert_eq!(master.preview(&["-J", "role:(db|web)$"]), ["db1", "web1"]);
    assert_eq!(master.preview(&["--delimiter=/", "-I", "db/port/54*"]), ["db1", "web1"]);
    assert_eq!(master.preview(&["-C", "not I@role:db"]), ["dummy-0000001", "web1"]);
    assert_eq!(master.answer(&["manage.up", "tgt=role:web", "tgt_type=pillar"]), json!(["web1"]));
    let rows =
        master.brine(&["--explain", "--out=json", "-C", "I@role:db or J@role:x"]).ok().json();
    assert_eq!([0, 1, 2].map(|row| rows[row]["count"].clone()), [1, 0, 1]);

    let before = bank(&master);
    refresh(&master);
    assert_eq!(bank(&master), before, "an unchanged pillar was written again");
    fs::write(root.join("app.sls"), "role: cache").unwrap();
    master.job(&["web1", "saltutil.refresh_pillar"]);
    assert_eq!(master.preview(&["-I", "role:cache"]), ["web1"]);
    drop(minions);
    master.restart();
    assert_eq!(master.preview(&["-J", "role:(db|cache)"]), ["db1", "web1"]);
    let file = fs::metadata(master.data_dir().join("banks/pillar.redb")).unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);

    master.configure(json!({"minion_data_cache": false}));
    master.restart();
    master.brine(&["-I", "role:db", "test.ping"]).fails(1, "minion_data_cache is false");
    assert_eq!(bank(&master)["rows"], 0);
}

#[test]
fn a_minion_with_unknown_pillar_is_reported_and_never_treated_as_having_an_empty_one() {
    let fleet = Fleet::new();
    let (master, root) = master_of(&fleet, &[TOP, ("app.sls", ROLES)]);
    let _bad = unmasked(&fleet, "bad", &master);
    let [web, new] = ["web1", "new1"].map(|id| fleet.prepare_minion(id, &[&master], json!({})));
    web.answer(&["pillar.items"]);
    new.answer(&["mine.get", "*", "x"]);
    let (ids, warning) = selected(&master, "not I@role:db");
    assert_eq!(ids, json!(["web1"]));
    assert!(warning.contains("pillar is not known: bad, new1;") && !warning.contains("grains"));
    assert_eq!(selected(&master, "I@role:web and web*"), (json!(["web1"]), String::new()));
    assert_eq!(selected(&master, "b* and ( I@a:b or G@id:bad )"), (json!(["bad"]), String::new()));

    let large = format!("role: web\nblob: {}", "x".repeat(4 << 20));
    for (sls, code) in [("role: {{ typo }}", 1), (&large, 0)] {
        fs::write(root.join("app.sls"), ROLES).unwrap();
        web.answer(&["pillar.ls"]);
        assert_eq!(master.preview(&["-I", "role:web"]), ["web1"]);
        fs::write(root.join("app.sls"), sls).unwrap();
        assert_eq!(web.call(&["pillar.ls"]).code, code);
        let (ids, warning) = selected(&master, "web1 and ( I@role:web or not I@role:web )");
        assert!(ids == json!([]) && warning.contains("not known: web1;"), "{ids} {warning}");
    }
    master.wait_for_log("for minion web1, the pillar is over 4 MiB");
}

#[test]
fn only_the_pillar_of_the_minions_own_environment_and_key_is_matched() {
    let fleet = Fleet::new();
    let [base, qa] = ["base", "qa"].map(|name| {
        let (top, root) = (format!("{name}: {{'*': [app]}}"), fleet.dir().join(name));
        write_tree(&root, [("top.sls", &*top), ("app.sls", "env: {{ saltenv }}")]);
        root
    });
    let master = fleet.master("m1", json!({"pillar_roots": {"base": [base], "qa": [qa]}}));
    let minion = fleet.prepare_minion("a", &[&master], json!({"pillarenv": "base"}));
    minion.answer(&["pillar.items"]);
    assert_eq!(minion.answer(&["pillar.get", "env", "pillarenv=qa", "unmask=True"]), "qa");
    assert_eq!(master.preview(&["-I", "env:base"]), ["a"]);

    master.key(&["-y", "-d", "a"]).ok();
    fleet.prepare_minion("a", &[&master], json!({})).answer(&["mine.get", "*", "x"]);
    let (ids, warning) = selected(&master, "I@env:base");
    assert!(ids == json!([]) && warning.contains("not known: a;"), "{ids} {warning}");
    wait_until("the old key's pillar to be purged", || bank(&master)["rows"] == 0);
}

#[test]
fn a_minion_matches_its_own_pillar_and_cannot_query_anothers() {
    let fleet = Fleet::new();
    let (mut master, _) = master_of(&fleet, &[TOP, ("app.sls", ROLES)]);
    master.configure(json!({"nodegroups": {"db": "I@role:db"}}));
    master.restart();
    let [web, bad] = ["web1", "bad"].map(|id| unmasked(&fleet, id, &master));
    for (call, expected) in [
        (&["match.pillar", "tgt=role:w*"][..], true),
        (&["match.pillar", "db/port/1", "delimiter=/"], false),
        (&["match.pillar_pcre", r"db:port:\d+"], true),
        (&["match.compound", "web* and not I@role:db"], true),
    ] {
        assert_eq!(web.answer(call), expected, "{call:?}");
    }
    web.call(&["-r", "--tgt=role:web", "--tgt-type=pillar", "test.echo", "hi"]).fails(0, "hi");
    bad.call(&["match.compound", "not I@role:db"]).fails(1, "there is no pillar");
    assert_eq!(bad.answer(&["match.compound", "b*"]), true);

    for (target, kind) in [("role:db", "pillar"), ("J@role:db", "compound"), ("db", "nodegroup")] {
        web.call(&["mine.get", target, "x", kind]).fails(1, "mine.get cannot match pillar");
    }
    master.run(&["plan.set", "db", "units=1", "tgt=N@db"]).fails(2, "plan cannot match pillar");
}

#[test]
fn every_member_matches_a_pillar_that_another_has_compiled() {
    let on_a_ring = json!({"pillar": "ring", "grains": "ring", "resource_grains": "ring"});
    for routing in [json!({}), on_a_ring] {
        let fleet = Fleet::new();
        let root = fleet.dir().join("pillar");
        write_tree(&root, [TOP, ("app.sls", ROLES)]);
        let masters: [_; 3] = fleet.cluster(json!({
            "pillar_roots": {"base": [root]},
            "cluster_cache_routing": routing, "cluster_ring_replicas": 1,
        }));
        let _minions = ["bad", "db1", "db2", "web1"].map(|id| unmasked(&fleet, id, &masters[0]));
        masters[0].job(&["*[12]", "saltutil.refresh_pillar"]);
        wait_for_equal_digests(&masters.each_ref());
        fs::write(root.join("app.sls"), "role: web").unwrap();
        masters[1].job(&["db2", "saltutil.refresh_pillar"]);
        for master in &masters {
            let (ids, warning) = selected(master, "G@id:* and not I@role:db");
            assert_eq!(ids, json!(["db2", "web1"]), "{routing}");
            assert!(warning.contains("not known: bad;"), "{warning}");
        }
    }
}
