//! Parses number and string literals. Each parser returns the value and its length in the source.

use num_bigint::BigInt;

use crate::error::Result;
use crate::{Error, fail, limits, text};

/// The length of the digits at the start, which single underscores may separate.
fn digits(source: &[u8], radix: u32) -> usize {
    let is_digit = |at: usize| source.get(at).is_some_and(|&c| char::from(c).is_digit(radix));
    let mut end = 0;
    while is_digit(end) || source.get(end) == Some(&b'_') && is_digit(end + 1) {
        end += 1;
    }
    end
}

pub(super) fn float(source: &str) -> Option<(f64, usize)> {
    let bytes = source.as_bytes();
    let after_digits = |at: usize| {
        bytes.get(at).is_some_and(u8::is_ascii_digit).then(|| at + digits(&bytes[at..], 10))
    };
    let whole = after_digits(0)?;
    let mut end = whole;
    if bytes.get(end) == Some(&b'.') {
        end = after_digits(end + 1).unwrap_or(end);
    }
    if matches!(bytes.get(end), Some(b'e' | b'E')) {
        let sign = usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-')));
        end = after_digits(end + 1 + sign).unwrap_or(end);
    }
    Some((source[..end].replace('_', "").parse().ok().filter(|_| end > whole)?, end))
}

/// `source` begins with a digit.
pub(super) fn integer(source: &str) -> Result<(BigInt, usize)> {
    let bytes = source.as_bytes();
    let prefixed = |radix| Some((2, radix, 2 + digits(&bytes[2..], radix))).filter(|it| it.2 > 2);
    let found = match bytes {
        [b'0', b'b' | b'B', ..] => prefixed(2),
        [b'0', b'o' | b'O', ..] => prefixed(8),
        [b'0', b'x' | b'X', ..] => prefixed(16),
        _ => None,
    };
    let (start, radix, end) = found.unwrap_or((0, 10, digits(bytes, 10)));
    let written = source[start..end].replace('_', "");
    if start == 0 && written.starts_with('0') && written.contains(|c| c != '0') {
        fail!("a number cannot begin with 0; write `0o` for octal, or quote it");
    }
    let fits = written.len() as u64 <= limits::INTEGER_BITS;
    let number = fits.then(|| BigInt::parse_bytes(written.as_bytes(), radix)).flatten();
    Ok((number.ok_or_else(|| Error::new("this number has too many digits"))?, end))
}

/// `source` begins with a quote. A line break in it becomes `newline`.
pub(super) fn string(source: &str, newline: &str) -> Result<(String, usize)> {
    let (quote, mut rest) = (char::from(source.as_bytes()[0]), &source[1..]);
    let mut out = String::new();
    loop {
        let Some(end) = rest.find([quote, '\\']) else { fail!("this text has no closing quote") };
        out.push_str(&rest[..end].replace('\n', newline));
        if rest[end..].starts_with(quote) {
            return Ok((out, source.len() - rest.len() + end + 1));
        }
        rest = escape(&rest[end + 1..], &mut out)?;
    }
}

/// Parses the escape after a backslash, and returns the remaining source.
fn escape<'a>(source: &'a str, out: &mut String) -> Result<&'a str> {
    let Some(first) = source.chars().next() else { return Ok(source) };
    let rest = &source[first.len_utf8()..];
    let code = |digits: Option<&str>, radix| {
        let digits = digits.filter(|digits| digits.chars().all(|c| c.is_digit(radix)));
        let code = digits.and_then(|digits| u32::from_str_radix(digits, radix).ok());
        code.and_then(char::from_u32).ok_or_else(|| {
            Error::new(format!("`\\{first}` is not followed by the code of a character"))
        })
    };
    match first {
        '\n' => {}
        '\\' | '\'' | '"' => out.push(first),
        _ if let Some(place) = "abtnvfr".find(first) => out.push(char::from(7 + place as u8)),
        '0'..='7' => {
            let length = source.bytes().take(3).take_while(|c| matches!(c, b'0'..=b'7')).count();
            out.push(code(source.get(..length), 8)?);
            return Ok(&source[length..]);
        }
        _ if let Some(place) = "xuU".find(first) => {
            out.push(code(rest.get(..2 << place), 16)?);
            return Ok(&rest[2 << place..]);
        }
        'N' => {
            let named = rest.strip_prefix('{').and_then(|name| name.split_once('}'));
            let found =
                named.and_then(|(name, rest)| Some((unicode_names2::character(name)?, rest)));
            let Some((c, rest)) = found else {
                fail!("`\\N` is not followed by the {{NAME}} of a character")
            };
            out.push(c);
            return Ok(rest);
        }
        _ if first.is_ascii() => out.extend(['\\', first]),
        // Jinja first encodes a non-ASCII character as an escape, and this backslash then escapes
        // that one's backslash.
        _ => out.extend(["\\", &text::code_escape(first)]),
    }
    Ok(rest)
}
