//! Python's `%` formatting and `str.format`. Both parse each field into a `spec`.

mod braces;
mod percent;
mod spec;

pub(crate) use braces::braces;
pub(crate) use percent::percent;

use crate::syntax::tree::Operator;
use crate::{Result, Value, text};

/// `left % right`: formats if `left` is text, and otherwise takes the remainder.
pub(crate) fn modulo(left: &Value, right: &Value) -> Result {
    match left {
        Value::Str(_) | Value::Markup(_) => percent(left, right)?.charged(),
        _ => left.apply(Operator::Modulo, right),
    }
}

/// Applies the conversion `s` (`str`), `r` (`repr`) or `a` (`ascii`).
fn converted(value: &Value, conversion: char) -> Result<String> {
    let ascii =
        |c: char| if c.is_ascii() { c.into() } else { format!("\\{}", text::code_escape(c)) };
    Ok(match conversion {
        's' => value.text()?.to_string(),
        'r' => value.repr()?,
        _ => value.repr()?.chars().map(ascii).collect(),
    })
}

/// Consumes the first character if it is in `choices`.
fn take(rest: &mut &str, choices: &str) -> Option<char> {
    let first = rest.chars().next().filter(|&c| choices.contains(c))?;
    *rest = &rest[first.len_utf8()..];
    Some(first)
}

/// Consumes the leading digits.
fn take_number(rest: &mut &str) -> Option<usize> {
    let digits;
    (digits, *rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    (!digits.is_empty()).then(|| digits.parse().unwrap_or(usize::MAX))
}
