//! Resolves unquoted scalars to null, booleans and numbers.

use std::sync::LazyLock;

use brine_wire::value::{Number, Value};
use num_bigint::BigInt;
use regex::Regex;

/// The most digits of an integer, as in Python.
const DIGITS: usize = 4300;

/// The null, boolean or number that `text` spells, or `None` if it is a string.
pub fn resolve(text: &str) -> Option<Value> {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Some(Value::Null),
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Some(true.into()),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
            Some(false.into())
        }
        ".nan" | ".NaN" | ".NAN" => Some(f64::NAN.into()),
        _ => number(text).map(Value::Number),
    }
}

/// Whether every reader of YAML 1.1 takes an unquoted scalar for text.
pub fn is_read_as_text(text: &str) -> bool {
    resolve(text).is_none() && !matches!(text, "=" | "<<") && !is_timestamp(text)
}

/// Salt reads timestamps as strings, but other parsers do not.
fn is_timestamp(text: &str) -> bool {
    static TIMESTAMP: LazyLock<Regex> = LazyLock::new(|| {
        let time = r"([Tt]|\ +) \d\d?:\d\d:\d\d (\.\d*)? (\ *(Z|[-+]\d\d?(:\d\d)?))?";
        Regex::new(&format!(r"(?x-u) ^\d{{4}}-(\d\d-\d\d | \d\d?-\d\d? {time})$"))
            .expect("the pattern is fixed")
    });
    text.as_bytes().get(4) == Some(&b'-')
        && text.starts_with(|c: char| c.is_ascii_digit())
        && TIMESTAMP.is_match(text)
}

/// Formats a float for YAML 1.1, which would read `1e-05` as a string.
pub fn float_text(number: f64) -> String {
    match brine_jinja::text::float(number) {
        _ if !number.is_finite() => Number::from(number).to_string(),
        text if text.contains('.') => text,
        text => text.replace('e', ".0e"),
    }
}

fn number(text: &str) -> Option<Number> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (signed, negative) = (unsigned.len() < text.len(), text.starts_with('-'));
    let with_sign = |size: f64| Number::from(if negative { -size } else { size });
    if matches!(unsigned, ".inf" | ".Inf" | ".INF") {
        return Some(with_sign(f64::INFINITY));
    }
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.' && !signed) {
        return None;
    }
    if unsigned.contains('.') {
        return float(unsigned).map(with_sign);
    }
    if let Ok(small) = text.parse::<u64>()
        && !signed
        && !text.starts_with('0')
    {
        return Some(small.into());
    }
    let size = (unsigned.len() <= DIGITS).then(|| integer(unsigned, signed))??;
    if negative { -size } else { size }.to_string().parse().ok()
}

fn integer(text: &str, signed: bool) -> Option<BigInt> {
    let (head, sixtieths) = split_base_60(text)?;
    let (digits, allowed, radix) = match head.as_bytes() {
        [b'0', ..] if !sixtieths.is_empty() => return None,
        [b'0', b'x', ..] => (&head[2..], 16, 16),
        [b'0', b'b', ..] => (&head[2..], 2, 2),
        // Salt drops leading zeros so that file modes survive, but overlooks those after a sign.
        [b'0', ..] => (head, 8, if signed { 8 } else { 10 }),
        _ => (head, 10, 10),
    };
    if !is_digits(digits, allowed) || digits.is_empty() {
        return None;
    }
    let head = BigInt::parse_bytes(digits.replace('_', "").as_bytes(), radix)?;
    Some(sixtieths.iter().fold(head, |sum, &part| sum * 60 + part))
}

fn float(text: &str) -> Option<f64> {
    let (whole, rest) = text.split_once('.')?;
    let (head, sixtieths) = split_base_60(whole)?;
    let (fraction, exponent) = rest.split_at(rest.find(['e', 'E']).unwrap_or(rest.len()));
    let exponent_fits = match exponent.as_bytes() {
        [] => true,
        [_, b'+' | b'-', digits @ ..] => {
            sixtieths.is_empty() && digits.iter().all(u8::is_ascii_digit)
        }
        _ => false,
    };
    let starts_well = !whole.is_empty() || !fraction.starts_with('_');
    if !(is_digits(head, 10) && is_digits(fraction, 10) && exponent_fits && starts_well) {
        return None;
    }
    let parse = |text: &str| text.replace('_', "").parse::<f64>().ok();
    if sixtieths.is_empty() {
        return parse(text);
    }
    let whole = sixtieths.iter().fold(parse(head)?, |sum, &part| sum * 60.0 + f64::from(part));
    Some(whole + parse(&format!("0.{fraction}"))?)
}

/// Splits `1:02:03` into `1` and `[2, 3]`.
fn split_base_60(text: &str) -> Option<(&str, Vec<u8>)> {
    let mut parts = text.split(':');
    let head = parts.next()?;
    let sixtieths = parts.map(|part| match part.as_bytes() {
        [b'0'..=b'9'] | [b'0'..=b'5', b'0'..=b'9'] => part.parse().ok(),
        _ => None,
    });
    Some((head, sixtieths.collect::<Option<_>>()?))
}

fn is_digits(text: &str, radix: u32) -> bool {
    text.chars().all(|c| c == '_' || c.is_digit(radix))
}
