//! Checks the index against targeting results recorded from Salt.

use super::fixture::Fixture;
use std::collections::BTreeMap;

use brine_index::fixture::{Records, scope};
use brine_matchers::{Target, TargetSpec};
use brine_wire::value::{Value, from_value, json};

use super::resolve;

fn lines(text: &str) -> impl Iterator<Item = Value> {
    serde_json::Deserializer::from_str(text).into_iter().map(Result::unwrap)
}

#[test]
fn every_recorded_case_gets_salts_answer_through_the_index() {
    let mut minion_entity =
        lines(include_str!("../../../../tests/conformance/targeting/minion.json")).next().unwrap();
    minion_entity["type"] = "minion".into();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let (minion, nodegroups) =
        (text(&minion_entity["id"]), from_value(minion_entity["nodegroups"].take()).unwrap());
    let mut scopes = BTreeMap::<_, Records>::new();
    for mut entity in lines(include_str!("../../../../tests/conformance/targeting/resources.jsonl"))
        .chain([minion_entity])
    {
        let records = scopes.entry(scope(&minion, &text(&entity["type"]))).or_default();
        records.push((text(&entity["id"]), entity["grains"].take()));
    }
    let mut fixture = Fixture::new();
    scopes.into_iter().for_each(|(scope, records)| fixture.register(&scope, records));

    let mut answered = 0;
    for case in lines(include_str!("../../../../tests/conformance/targeting/cases.jsonl")) {
        let (text, kind) = (text(&case["tgt"]), from_value(case["tgt_type"].clone()).unwrap());
        let spec = TargetSpec { text, kind, delimiter: case["delimiter"].as_str().map(Into::into) };
        let Ok(target) = Target::parse(&spec, &nodegroups) else {
            assert_eq!(case["error"], true, "{case}");
            continue;
        };
        let resolved = resolve(fixture.snapshot(), fixture.context(), &target).unwrap();
        let counted = resolved
            .entities()
            .into_iter()
            .filter(|member| member.id != minion || case["ignore_minion"] != true);
        assert_eq!(
            json!(Vec::from_iter(counted.map(|member| member.id))),
            case["expect"],
            "{case}"
        );
        answered += 1;
    }
    assert_eq!(answered, 421);
}
