//! Fuzz tests for the YAML parser and writer.

use brine_fuzz::Mutator;
use brine_wire::limits::DEPTH;
use brine_wire::value::{Value, json, text};

use super::{load, scalar};
use crate::arguments;
use crate::output::{json_text, yaml_text};

const PILLARS: &str = include_str!("../../../../tests/conformance/pillar/cases.jsonl");
const OUTPUTS: &str = include_str!("../../../../tests/conformance/output/cases.jsonl");

const SYNTAX: &str = "[ ] { } , : - ? ! & * | > # % @ ` = << <<: &a *a --- ... |+ |- >2 !!str !!int \
    !!float !!null !!bool !!omap !<a> %YAML %TAG \\x \\u00e9 \\ud800 \\U0010ffff \\UFFFFFFFF \n- \n?";

const SCALARS: &str = "~ null yes Off 0644 -010 0x1F 0b1_0 1_000 12:30 1:2:3.5 1.5e+3 -.5 .inf .NaN \
    1e3 2025-03-14 18446744073709551615 -9223372036854775808 + - _ . : e";

#[track_caller]
fn assert_loads_back(value: &Value) {
    for indent in [-1, 2, 4] {
        let text = yaml_text(value, indent);
        assert_eq!(load(&text).as_ref(), Ok(value), "{text}");
    }
    let text = json_text(value, -1);
    assert_eq!(text::parse(&text).unwrap().to_string(), value.to_string(), "{text}");
    assert_eq!(text::decode(text::encode(value)).as_ref(), Ok(value));
}

#[test]
fn a_document_gives_an_error_inside_it_or_a_value_that_loads_back() {
    let cases = PILLARS.lines().chain(OUTPUTS.lines());
    let corpus = cases.flat_map(|case| match serde_json::from_str::<Value>(case).unwrap() {
        case if case["out"] == "yaml" => vec![case["text"].clone()],
        case => case["files"].as_object().into_iter().flat_map(|it| it.values().cloned()).collect(),
    });
    let own = ["- &a {x: 1, y: [a]}\n- {<<: [*a], ? z : !!str 3}", "a: |+\n  x\n\nb: >-\n y\n  z"];
    let corpus = corpus.map(|text| text.as_str().unwrap().to_owned()).chain(own.map(String::from));
    Mutator::new(corpus, format!("{SYNTAX} {SCALARS}")).run_on_text(3000, |text, _| {
        match load(text) {
            Ok(value) => {
                assert!(value.depth() <= DEPTH);
                assert_loads_back(&value);
            }
            Err(error) => {
                let breaks = text.matches(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']).count();
                assert!((1..=breaks + 2).contains(&error.line), "{error}");
            }
        }
    });
}

#[test]
fn any_text_is_written_so_that_it_stays_that_text() {
    let prose =
        "a few words that go on for so long that their line must be folded, and then some more";
    let corpus = SCALARS.split(' ').chain([prose; 9]);
    Mutator::new(corpus, format!("{SYNTAX} {SCALARS}")).run_on_text(3000, |text, _| {
        assert_loads_back(&json!(text));
        assert_loads_back(&json!({text: [text, {text: text}]}));
        if let Some(value) = scalar::resolve(text) {
            assert_eq!(load(&format!("a: {text}")), Ok(json!({"a": value})));
            assert_loads_back(&value);
        }
        _ = arguments::parse("f", &[text.to_owned(), format!("a={text}")]);
    });
}
