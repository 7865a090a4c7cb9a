//! Checks the reference matcher against results recorded from Salt.

use brine_wire::ResourceType;
use brine_wire::value::{Value, from_value, json};

use super::{Entity, Target, TargetSpec};

const MINION: &str = include_str!("../../../tests/conformance/targeting/minion.json");
const RESOURCES: &str = include_str!("../../../tests/conformance/targeting/resources.jsonl");
const CASES: &str = include_str!("../../../tests/conformance/targeting/cases.jsonl");

#[test]
fn every_recorded_case_gets_salts_answer() {
    let read = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let mut own = read(MINION);
    own["type"] = "minion".into();
    let minion = from_value(own["id"].clone()).unwrap();
    let nodegroups = from_value(own["nodegroups"].clone()).unwrap();
    let entities = RESOURCES.lines().map(read).chain([own]).map(|mut entity| {
        let rtype: ResourceType = from_value(entity["type"].take()).unwrap();
        entity["grains"][rtype.id_grain()] = entity["id"].clone();
        (rtype, entity)
    });
    let entities: Vec<_> = entities.collect();
    assert_eq!(CASES.lines().count(), 453);
    for case in CASES.lines().map(read) {
        let spec =
            json!({"text": case["tgt"], "kind": case["tgt_type"], "delimiter": case["delimiter"]});
        let parsed = Target::parse(&from_value::<TargetSpec>(spec).unwrap(), &nodegroups);
        assert_eq!(parsed.is_err(), case["error"] == true, "{case}: {parsed:?}");
        let Ok(target) = parsed else { continue };
        let mut selected = Vec::new();
        for (rtype, entity) in &entities {
            let (id, grains) = (entity["id"].as_str().unwrap(), entity["grains"].as_object());
            let matched = target.matches(&Entity::new(id, rtype, &minion, grains)).unwrap();
            if matched.unwrap() && !(rtype.is_minion() && case["ignore_minion"] == true) {
                selected.push(id);
            }
        }
        selected.sort_unstable();
        assert_eq!(json!(selected), case["expect"], "{case}");
    }
}
