//! Python's two ways to format text, `%` and `str.format`. Each reads a field into a `spec`.

mod braces;
mod percent;
mod spec;

pub(crate) use braces::braces;
pub(crate) use percent::percent;

use crate::{Result, Value, text};

/// `str`, `repr` or `ascii`, by the first letter.
fn converted(value: &Value, conversion: char) -> Result<String> {
    let ascii =
        |c: char| if c.is_ascii() { c.into() } else { format!("\\{}", text::code_escape(c)) };
    Ok(match conversion {
        's' => value.text()?.to_string(),
        'r' => value.repr()?,
        _ => value.repr()?.chars().map(ascii).collect(),
    })
}

/// Takes the first character if it is one of these.
fn take(rest: &mut &str, choices: &str) -> Option<char> {
    let first = rest.chars().next().filter(|&c| choices.contains(c))?;
    *rest = &rest[first.len_utf8()..];
    Some(first)
}

/// Takes the digits at the start.
fn take_number(rest: &mut &str) -> Option<usize> {
    let digits;
    (digits, *rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    (!digits.is_empty()).then(|| digits.parse().unwrap_or(usize::MAX))
}
