//! Python's character classes, and its formatting of strings and floats.

use std::fmt::Write;

use unicode_general_category::{GeneralCategory as Category, get_general_category};

pub type Text = std::sync::Arc<str>;

pub fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

pub(crate) fn is_letter(c: char) -> bool {
    get_general_category(c).abbreviation().starts_with('L')
}

pub(crate) fn is_titlecase(c: char) -> bool {
    get_general_category(c) == Category::TitlecaseLetter
}

pub(crate) fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase() || is_titlecase(c)
}

/// The value of a decimal digit in any script. Unicode encodes each script's digits consecutively.
pub(crate) fn decimal(c: char) -> Option<u32> {
    let is_decimal = |c: &char| get_general_category(*c) == Category::DecimalNumber;
    let run = ('\0'..=c).rev().take_while(is_decimal).count() as u32;
    run.checked_sub(1).map(|place| place % 10)
}

pub(crate) fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~') || !get_general_category(c).abbreviation().starts_with(['C', 'Z'])
}

pub(crate) fn push_titlecase(out: &mut String, c: char) {
    match c {
        'Ǆ'..='ǆ' => out.push('ǅ'),
        'Ǉ'..='ǉ' => out.push('ǈ'),
        'Ǌ'..='ǌ' => out.push('ǋ'),
        'Ǳ'..='ǳ' => out.push('ǲ'),
        'ა'..='ჿ' => out.push(c),
        _ => {
            let mut upper = c.to_uppercase();
            out.extend(upper.next().into_iter().chain(upper.flat_map(char::to_lowercase)));
        }
    }
}

/// `str.splitlines`, each line with its end.
pub fn lines(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    let is_break =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let (line, rest) = text.split_at(text.find(is_break).unwrap_or(text.len()));
        let first = rest.chars().next().map_or(0, char::len_utf8);
        let end;
        (end, text) = rest.split_at(if rest.starts_with("\r\n") { 2 } else { first });
        (line.len() + end.len() > 0).then_some((line, end))
    })
}

/// `repr(text)`
pub fn push_quoted(out: &mut String, text: &str) {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for c in text.chars() {
        match c {
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            _ if c == '\\' || c == quote => out.extend(['\\', c]),
            _ if is_printable(c) => out.push(c),
            _ => out.extend(['\\'].into_iter().chain(code_escape(c).chars())),
        }
    }
    out.push(quote);
}

/// Such as `xe9`, `u20ac` or `U0001f600`.
pub(crate) fn code_escape(c: char) -> String {
    match u32::from(c) {
        code @ ..=0xff => format!("x{code:02x}"),
        code @ ..=0xffff => format!("u{code:04x}"),
        code => format!("U{code:08x}"),
    }
}

/// Text in YAML's double quotes, on one line.
pub fn yaml_double_quoted(text: &str, is_ascii: bool) -> String {
    const SHORT: &str = "\0\x07\x08\t\n\x0b\x0c\r\x1b\"\\\u{85}\u{2028}\u{2029}\u{a0}";
    let mut out = String::from('"');
    for c in text.chars() {
        let is_wide = matches!(c, '\u{a0}'..='\u{fffd}')
            && !matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}');
        match SHORT.chars().zip("0abtnvfre\"\\NLP_".chars()).find(|(long, _)| *long == c) {
            _ if is_wide && !is_ascii => out.push(c),
            Some((_, letter)) => out.extend(['\\', letter]),
            None if matches!(c, ' '..='~') => out.push(c),
            None => {
                let escape = code_escape(c);
                _ = write!(out, "\\{}{}", &escape[..1], escape[1..].to_uppercase());
            }
        }
    }
    out + "\""
}

/// Lower-case hexadecimal.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn html_escaped(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '&' => out.push_str("&amp;"),
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '\'' => out.push_str("&#39;"),
            '"' => out.push_str("&#34;"),
            _ => out.push(c),
        }
    }
    out
}

/// `repr(number)`: the shortest text that reads back as the same float, with `.0` if it is whole,
/// and with an exponent below 0.0001 and from 1e16 up.
pub fn float(number: f64) -> String {
    let size = number.abs();
    if size == 0.0 || (1e-4..1e16).contains(&size) {
        return format!("{number:?}");
    }
    with_signed_exponent(&format!("{number:e}"))
}

/// Turns Rust's `1e5` into `1e+05`, and its `NaN` into `nan`.
pub(crate) fn with_signed_exponent(scientific: &str) -> String {
    match scientific.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => scientific.to_lowercase(),
    }
}
