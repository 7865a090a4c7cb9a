//! Values written as Python writes them, which is what Salt's matchers and outputs work on.

use std::fmt::Write;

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

/// The shortest text that reads back as the same float, with `.0` if it is whole, and with an
/// exponent below 0.0001 and from 1e16 up.
pub fn float(number: f64) -> String {
    let size = number.abs();
    if size == 0.0 || (1e-4..1e16).contains(&size) {
        return format!("{number:?}");
    }
    let scientific = format!("{number:e}");
    match scientific.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => scientific.to_lowercase(),
    }
}

fn write_repr(out: &mut String, value: &Value) {
    match value {
        Value::Null => out.push_str("None"),
        Value::Bool(true) => out.push_str("True"),
        Value::Bool(false) => out.push_str("False"),
        Value::Number(number) if number.is_f64() => out.push_str(&float(number.as_f64())),
        Value::Number(number) => out.push_str(&number.to_string()),
        Value::String(text) => write_quoted(out, text),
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

pub(crate) fn write_quoted(out: &mut String, text: &str) {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for c in text.chars() {
        let _ = match c {
            '\n' => out.write_str("\\n"),
            '\r' => out.write_str("\\r"),
            '\t' => out.write_str("\\t"),
            _ if c == '\\' || c == quote => write!(out, "\\{c}"),
            _ if is_printable(c) => out.write_char(c),
            '\0'..='\u{ff}' => write!(out, "\\x{:02x}", u32::from(c)),
            _ => write!(out, "\\u{:04x}", u32::from(c)),
        };
    }
    out.push(quote);
}

/// Python escapes controls, every space but the plain one, and invisible formatting characters.
fn is_printable(c: char) -> bool {
    let invisible = matches!(
        c,
        '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}'
    );
    c == ' ' || !(c.is_control() || c.is_whitespace() || invisible)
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
