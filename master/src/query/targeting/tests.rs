use brine_index::fixture::{compound, scope};
use brine_wire::value::{Value, json};

use super::fixture::Fixture;
use super::*;

/// Registers each `minion type id` with its grains.
fn fleet(entities: &[(&str, Value)]) -> Fixture {
    let mut scopes = BTreeMap::<_, Vec<_>>::new();
    for (name, grains) in entities {
        let words: Vec<_> = name.split(' ').collect();
        scopes
            .entry(scope(words[0], words[1]))
            .or_default()
            .push((words[2].into(), grains.clone()));
    }
    let mut fixture = Fixture::new();
    for (scope, records) in scopes {
        fixture.accepted.insert(scope.minion.clone());
        fixture.register(&scope, records);
    }
    fixture
}

fn fleet_without_grains(names: &[&str]) -> Fixture {
    fleet(&Vec::from_iter(names.iter().map(|&name| (name, json!({})))))
}

fn format_conflicts<'a>(conflicts: impl Iterator<Item = QueryResult<Conflict<'a>>>) -> Vec<String> {
    conflicts
        .map(Result::unwrap)
        .map(|Conflict { rtype, id, claimants }| format!("{rtype}:{id} {claimants:?}"))
        .collect()
}

#[test]
fn a_minion_without_grains_is_selected_by_id_and_reported_where_grains_would_decide() {
    let mut fixture = fleet(&[("a minion a", json!({"os": "x"})), ("c minion c", json!({}))]);
    fixture.accepted.insert("b".parse().unwrap());
    assert_eq!(fixture.labels("*"), ["a", "b", "c"]);
    assert_eq!(fixture.labels("not G@os:x"), ["c"]);
    assert_eq!(fixture.resolve("not G@os:x").undecided(), ["b".parse().unwrap()]);
    assert_eq!(fixture.resolve("G@os:x and not b").undecided(), []);
    assert!(fixture.resolve("b").scopes().contains(&scope("b", "minion")));
}

#[test]
fn a_minions_literal_id_never_selects_a_resource() {
    let mut fixture = fleet_without_grains(&["a minion a", "a vm a", "a vm b", "a vm c"]);
    fixture.accepted = ["b".parse().unwrap()].into();
    let types = |text| {
        Vec::from_iter(fixture.resolve(text).entities().iter().map(|m| m.scope.rtype.to_string()))
    };
    assert_eq!(types("L@a,b,c"), ["minion", "minion", "vm"]);
    assert_eq!(types("T@vm:a"), ["vm"]);
    assert_eq!(fixture.labels("not a"), ["a", "b", "vm:b", "c"]);
}

#[test]
fn a_label_has_the_type_only_where_the_answer_would_be_ambiguous() {
    let fixture = fleet_without_grains(&[
        "m minion m",
        "m vm m",
        "m vm x",
        "m disk x",
        "m disk vm:x",
        "m vm y",
    ]);
    assert_eq!(fixture.labels("*"), ["m", "vm:m", "disk:vm:x", "disk:x", "vm:x", "y"]);
    assert_eq!(fixture.labels("T@vm or L@vm:x"), ["m", "vm:x", "x", "y"]);
    let resolved = fixture.resolve("T@disk or y or m*");
    let unnamed =
        resolved.entities().into_iter().filter(|it| !it.named).map(|it| it.label().into_owned());
    assert_eq!(Vec::from_iter(unnamed), ["m", "vm:m"]);
}

#[test]
fn a_name_that_two_minions_claim_is_a_conflict_until_a_manager_is_picked() {
    let (on, off) = (json!({"on": true}), json!({"on": false}));
    let fixture =
        fleet(&[("a vm x", on.clone()), ("b vm x", off), ("b vm y", on.clone()), ("c disk y", on)]);
    let both = [r#"vm:x ["a", "b"]"#];
    assert_eq!(format_conflicts(fixture.resolve("*").conflicts()), both);
    for text in ["x", "T@vm:x and G@on:false", "x and ( M@a or G@on:true )"] {
        let resolved = fixture.resolve(text);
        assert_eq!(format_conflicts(resolved.conflicts()), both, "{text}");
        let members = resolved.entities();
        assert_eq!(Vec::from_iter(members.iter().map(|m| (&*m.id, m.in_conflict))), [("x", true)]);
        assert_eq!((resolved.len(), resolved.scopes().len()), (1, 0));
    }
    for text in ["x and M@b", "x not M@a", "y"] {
        let resolved = fixture.resolve(text);
        assert_eq!(resolved.conflicts().count(), 0, "{text}");
        assert!(resolved.scopes().contains(&scope("b", "vm")));
    }
    let found = fixture.snapshot().find(&"vm".parse().unwrap(), "x").unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|(_, grains)| grains["on"].clone())), [true, false]);
}

#[test]
fn counts_keep_letter_case_and_take_each_member_of_a_list() {
    let fixture = fleet(&[
        ("a vm x", json!({"own": {"team": "Ops"}, "resource_id": "forged"})),
        ("a vm y", json!({"own": {"team": ["Ops", "ops", "Ops", 7]}})),
        ("a disk z", json!({"own": 1})),
    ]);
    let resolved = fixture.resolve("*");
    assert_eq!(json!(resolved.count_by_type()), json!({"disk": 1, "minion": 1, "vm": 2}));
    let counts = |path| resolved.count_by_grain(path).map(|c| (json!(c.values), c.missing));
    assert_eq!(counts("own:team").unwrap(), (json!({"7": 1, "Ops": 2, "ops": 1}), 2));
    assert_eq!(counts("resource_id").unwrap(), (json!({"x": 1, "y": 1, "z": 1}), 1));
}

#[test]
fn explain_shows_that_only_edge_cases_read_chunks() {
    let grains =
        json!({"os": "Debian", "tags": ["a", "b"], "ports": [{"name": "eth0"}, {"name": "eth1"}]});
    let fixture = fleet(&[("a vm x", grains), ("a vm y", json!({"os": "Arch", "tags": ["b"]}))]);
    let expected = [
        ("G@os:debian", 1, "probe"),
        ("G@os:Deb*", 1, "range"),
        ("G@os:*r*", 1, "scan of 2 values"),
        ("G@ports:name:eth1", 1, "probe"),
        ("G@*:b", 2, "probe"),
        ("G@tags:0:b", 1, "checked 2 candidates"),
        ("T@minion", 1, "probe"),
    ];
    let target = compound(&expected.map(|(text, ..)| text).join(" and "));
    let reports = explain(&fixture.snapshot(), fixture.context(), &target).unwrap();
    let found = reports.into_iter().map(|term| (term.text, term.count, term.cost.to_string()));
    assert_eq!(Vec::from_iter(found), expected.map(|(text, n, how)| (text.into(), n, how.into())));
}

#[test]
fn a_regex_that_gives_up_fails_the_target_only_where_the_answer_needs_it() {
    let fixture =
        fleet(&[("a vm x", json!({"note": "a".repeat(60)})), ("a vm y", json!({"note": "b"}))]);
    let hard = r"not P@note:(a|aa)+\1b";
    let error = fixture.try_resolve(hard).err().unwrap();
    assert!(error.to_string().contains("backtracks"));
    assert_eq!(fixture.labels(&format!("y and {hard}")), ["y"]);
}

#[test]
fn a_job_excludes_the_same_per_host_resources_as_the_per_record_matcher() {
    let names = ["a pkg a/x", "a pkg a/y", "b pkg b/x", "c vm c/x", "c vm z", "d vm e/x"];
    let fixture = fleet_without_grains(&names);
    // Minions b and d are too old to report the flag.
    let per_host_flag = |scope: &Scope| {
        [("a", true), ("c", false)].iter().find(|it| it.0 == scope.minion.as_str()).map(|it| it.1)
    };
    let context = ResolveContext { per_host: Some(&per_host_flag), ..fixture.context() };
    for text in ["*", "T@pkg", "*/x", "a* or b/x", "not T@vm", "T@pkg:a/y or *", "M@b", "* not a/*"]
    {
        let target = compound(&format!("( {text} ) and not T@minion"));
        let expected = names.iter().filter_map(|name| {
            let words: Vec<_> = name.split(' ').collect();
            let scope = scope(words[0], words[1]);
            let entity = Entity::new(words[2], &scope.rtype, &scope.minion, None);
            target.matches_for_job(&entity, words[1] == "pkg").unwrap().unwrap().then_some(words[2])
        });
        let resolved = resolve(fixture.snapshot(), context, &target).unwrap();
        let found = Vec::from_iter(resolved.entities().into_iter().map(|member| member.id));
        assert_eq!(found, Vec::from_iter(BTreeSet::from_iter(expected)), "{text}");
    }
}

#[test]
fn of_the_collectors_in_one_group_the_first_that_is_connected_serves_with_its_own_grains() {
    let (old, new) = (json!({"env": "old"}), json!({"env": "new"}));
    let mut fixture = fleet(&[
        ("a vm x", old.clone()),
        ("b vm x", new),
        ("a vm y", old.clone()),
        ("c vm y", old),
    ]);
    let groups = json!({"vm": [["a", "b"], ["c", "d"]]});
    let collectors = Arc::new(brine_wire::value::from_value::<Collectors>(groups).unwrap());
    fixture.collector_status = CollectorStatus::new(collectors, |minion| minion.as_str() == "b");
    for (text, expected) in [
        ("x", &["b"][..]),
        ("x and G@env:new", &["b"]),
        ("x and G@env:old", &[]),
        ("x and M@a", &["a"]),
        ("x and ( M@a or G@env:old )", &["a"]),
        ("x and ( M@a or G@env:new )", &["b"]),
    ] {
        let resolved = fixture.resolve(text);
        let minions = Vec::from_iter(resolved.entities().iter().map(|it| it.scope.minion.as_str()));
        assert_eq!(minions, expected, "{text}");
    }
    assert_eq!(format_conflicts(fixture.resolve("*").conflicts()), [r#"vm:y ["a", "c"]"#]);
}
