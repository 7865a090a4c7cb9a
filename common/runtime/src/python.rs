//! Python's `str`, `repr` and truthiness for values. Salt's matchers and output formats depend on
//! them.

pub use brine_jinja::text::float;
use brine_jinja::text::push_quoted;
use brine_wire::value::Value;

/// Python's `str(value)`: a string is itself, and anything else is its [`repr`].
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => repr(other),
    }
}

/// Python's `bool(value)`.
pub fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != 0.0,
        Value::String(text) => !text.is_empty(),
        Value::Array(members) => !members.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

/// Python's `repr(value)`, such as `{'up': True, 'weight': 1e-05}`.
pub fn repr(value: &Value) -> String {
    let mut out = String::new();
    write_repr(&mut out, value);
    out
}

fn write_repr(out: &mut String, value: &Value) {
    match value {
        Value::Null => out.push_str("None"),
        Value::Bool(true) => out.push_str("True"),
        Value::Bool(false) => out.push_str("False"),
        Value::Number(number) if number.is_f64() => out.push_str(&float(number.as_f64())),
        Value::Number(number) => out.push_str(&number.to_string()),
        Value::String(text) => push_quoted(out, text),
        Value::Array(members) => {
            out.push('[');
            for (index, member) in members.iter().enumerate() {
                out.push_str(if index == 0 { "" } else { ", " });
                write_repr(out, member);
            }
            out.push(']');
        }
        Value::Object(entries) => {
            out.push('{');
            for (index, (key, value)) in entries.iter().enumerate() {
                out.push_str(if index == 0 { "" } else { ", " });
                write_repr(out, &key.to_value());
                out.push_str(": ");
                write_repr(out, value);
            }
            out.push('}');
        }
    }
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn floats_switch_to_an_exponent_where_python_does() {
        let floats = [1.0, -0.0, 0.0001, 0.00001, 1.5e-7, 9999999999999998.0, 1e16, -1.25e100];
        let expected = "1.0 -0.0 0.0001 1e-05 1.5e-07 9999999999999998.0 1e+16 -1.25e+100";
        assert_eq!(floats.map(float).join(" "), expected);
    }

    #[test]
    fn containers_quote_their_strings() {
        let value = json!({"b": [null, true, 2, 2.0], "a": ["it's", "'\"\\", "é\n\u{1b}\u{a0}"]});
        assert_eq!(
            text(&value),
            r#"{'b': [None, True, 2, 2.0], 'a': ["it's", '\'"\\', 'é\n\x1b\xa0']}"#
        );
        assert_eq!(text(&json!("it's")), "it's");
    }
}
