use serde::{Deserialize, Serialize};

use super::*;
use crate::types::packed;
use crate::{Argument, codec};

const WIDE: &str = "-123456789012345678901234567890123456789012345678901234567890";

fn number(text: &str) -> Value {
    Value::Number(text.parse().unwrap())
}

/// Every kind of value that JSON cannot represent, beside strings that look the same.
fn sample() -> Value {
    let key = |value: Value| Key::of(value).unwrap();
    let keys = [key(true.into()), key(Value::Null), key(1.5.into()), key(number(WIDE)), "7".into()];
    let map = Value::from_iter(keys.map(|key| (key, "x\" ")));
    json!({100: [number(WIDE), WIDE, f64::INFINITY, ".inf", u64::MAX, i64::MIN, 2.0], "map": map})
}

#[test]
fn brines_own_json_loses_nothing_and_other_parsers_read_text() {
    let json = text::encode(&sample());
    assert_eq!(text::encode(&text::decode(&json).unwrap()), json);
    assert_eq!(text::decode(&json).unwrap()["100"], sample()["100"]);
    let foreign: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!((&foreign["100"][0], &foreign["map"]["true"]), (&WIDE.into(), &"x\" ".into()));
}

#[test]
fn users_json_has_integers_of_any_size_and_only_text_for_keys() {
    let value = text::parse(format!(r#"{{"5" : [{WIDE}, "6" , 1e2, -0]}}"#)).unwrap();
    assert_eq!(text::encode(&value), format!(r#"{{"5":["{WIDE}" ,"6",100.0,0]}}"#));
    assert_eq!(value.to_string(), format!(r#"{{"5":[{WIDE},"6",100.0,0]}}"#));
}

#[test]
fn a_json_error_has_its_position() {
    let error = text::parse("{\n \"a\": [1,]}").unwrap_err();
    assert_eq!((error.line, error.problem.as_str()), (2, "trailing comma"));
    assert!(text::parse("[".repeat(100_000)).unwrap_err().problem.contains("deeper"));
    assert!(text::parse("1 2").is_err());
}

#[test]
fn a_value_inside_a_type_loses_nothing() {
    #[derive(Serialize, Deserialize)]
    struct Holder {
        inner: Option<Value>,
    }
    let holder: Holder = from_value(json!(Holder { inner: Some(sample()) })).unwrap();
    assert_eq!(text::encode(&holder.inner.unwrap()), text::encode(&sample()));
}

#[test]
fn packed_values_and_arguments_lose_nothing_and_other_parsers_read_text() {
    let expected = text::encode(&sample());
    let foreign: serde_json::Value = serde_json::from_str(&expected).unwrap();

    let bytes = packed::pack_value(&sample());
    assert_eq!(text::encode(&packed::Reader::new(&bytes).value().unwrap()), expected);
    assert_eq!(codec::decode::<serde_json::Value>(&bytes).unwrap(), foreign);

    let bytes = codec::encode(&Argument::from(sample()));
    assert_eq!(text::encode(&codec::decode::<Argument>(&bytes).unwrap().value), expected);
    assert_eq!(codec::decode::<serde_json::Value>(&bytes).unwrap()["value"], foreign);
}

#[test]
fn number_keys_sort_by_size_and_before_text() {
    let wide = |digits: &str| Key::of(number(digits)).unwrap();
    let (large, larger) = (wide("99999999999999999999"), wide("100000000000000000000"));
    let mut value = json!({"10": 0, 100: 0, larger: 0, 5: 0, large: 0, 20: 0, (wide(WIDE)): 0});
    value.sort_all_objects();
    let keys = Vec::from_iter(value.as_object().unwrap().keys().map(Key::as_str));
    assert_eq!(
        keys,
        [WIDE, "5", "20", "100", "99999999999999999999", "100000000000000000000", "10"]
    );
}
