//! Fuzz tests for the target parser and matcher.

use brine_fuzz::Mutator;
use brine_wire::ResourceType;
use brine_wire::value::{Value, from_value};

use super::{Entity, Pattern, Target, TargetKind, TargetSpec};

const MINION: &str = include_str!("../../../tests/conformance/targeting/minion.json");
const RESOURCES: &str = include_str!("../../../tests/conformance/targeting/resources.jsonl");
const CASES: &str = include_str!("../../../tests/conformance/targeting/cases.jsonl");

const COMPOUND: &str =
    "\tand\t \tor\t \tnot\t (\t \t) G@ P@ I@ J@ E@ L@ S@ T@ M@ N@ G|@ : *: , / ::1 -1";
const PATTERNS: &str = r"* ? [ ] [! [^ - . + | ^ $ ( ) (?: (?= (?! (?<= (?<! (?> (?i) (?x) (?a) (?m) (?s:
    (?-i: (?P<n> (?P=n) (?(1) (?# # {2} {0} {,3} {2,} *? ++ \1 \b \B \A \Z \d \W \x41 \0 \u00e9 a b";

fn read(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

#[test]
fn a_target_is_refused_legibly_or_is_the_opposite_of_its_negation() {
    let (cases, own) = (Vec::from_iter(CASES.lines().map(read)), read(MINION));
    let nodegroups = from_value(own["nodegroups"].clone()).unwrap();
    let (minion, rtype) = ("edge-01".parse().unwrap(), ResourceType::minion());
    let entities = Vec::from_iter(RESOURCES.lines().step_by(40).map(read).chain([own]));
    let evaluate = |target: &Target| {
        Vec::from_iter(entities.iter().map(|entity| {
            let (id, grains) = (entity["id"].as_str().unwrap(), entity["grains"].as_object());
            target.matches(&Entity { pillar: grains, ..Entity::new(id, &rtype, &minion, grains) })
        }))
    };
    let corpus = cases.iter().filter_map(|case| case["tgt"].as_str());
    Mutator::new(corpus, format!("{COMPOUND} {PATTERNS}")).run_on_text(2000, |text, random| {
        let case = &cases[random.usize(..cases.len())];
        let kind = from_value(case["tgt_type"].clone()).unwrap();
        let delimiter = from_value(case["delimiter"].clone()).unwrap();
        let results =
            match Target::parse(&TargetSpec { text: text.into(), kind, delimiter }, &nodegroups) {
                Ok(target) => evaluate(&target),
                Err(error) => {
                    return assert!(
                        !error
                            .to_string()
                            .contains(|c: char| c.is_control() && !"\n\t".contains(c))
                    );
                }
            };
        if kind == TargetKind::Compound {
            match Target::parse(&TargetSpec::new(kind, format!("not ( {text} )")), &nodegroups) {
                Ok(negation) => {
                    let opposite = results.into_iter().map(|it| it.map(|it| it.map(|it| !it)));
                    assert_eq!(evaluate(&negation), Vec::from_iter(opposite));
                }
                Err(error) => assert!(error.to_string().contains("levels deep"), "{error}"),
            }
        }
    });
}

/// The index skips whatever these properties rule out.
#[test]
fn what_a_pattern_promises_of_its_matches_holds() {
    let corpus = [
        "ab",
        "ab*",
        "a?b*ba",
        "[a-c]b[!a]",
        "^ab+c?$",
        "a(b|c)\\1",
        "(?i)ab",
        "ab|ba",
        "a\\.b{2}",
    ];
    Mutator::new(corpus, PATTERNS).run_on_text(2000, |source, random| {
        for pattern in Pattern::python_regex(source).into_iter().chain([Pattern::glob(source)]) {
            for _ in 0..12 {
                let kept = source
                    .chars()
                    .filter(|c| random.u8(..8) < if c.is_alphabetic() { 6 } else { 1 });
                let text = String::from_iter(kept.take(40));
                let Ok(matches) = pattern.matches(&text) else { continue };
                let rest = text.strip_prefix(pattern.prefix());
                assert!(pattern.literal().is_none_or(|only| matches == (only == text)), "{text:?}");
                assert!(!pattern.is_prefix() || matches == rest.is_some(), "{text:?}");
                if matches {
                    assert!(rest.is_some_and(|rest| rest.contains(pattern.needle())), "{text:?}");
                    let ends = text.chars().next().zip(text.chars().next_back());
                    assert!(
                        ends.is_none_or(|(open, close)| pattern.may_match_between(open, close))
                    );
                }
            }
        }
    });
}
