//! Splits a compound target into words.
//!
//! Words end at white space, except between quotes in a term on grains or pillar:
//! `G@"Cost Center":42`, `G@city:'São Paulo'` or `"G@Cost Center:42"`. Quotes that enclose no white
//! space are ordinary characters, as in Salt.

use std::borrow::Cow;
use std::ops::Range;

use super::KEY_DELIMITER;

pub const QUOTES: [char; 2] = ['"', '\''];

/// The span of each word, including its quotes.
pub(super) fn spans(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + text[end..].find(|c: char| !c.is_whitespace())?;
        end = start + scan(&text[start..]).0;
        Some(start..end)
    })
}

/// The words of a compound target, including their quotes.
pub fn compound_words(text: &str) -> impl Iterator<Item = &str> {
    spans(text).map(|span| &text[span])
}

pub(super) fn unquoted(word: &str) -> Cow<'_, str> {
    let (_, quotes) = scan(word);
    if quotes.is_empty() {
        return word.into();
    }
    let kept = word.char_indices().filter(|(at, _)| quotes.binary_search(at).is_err());
    kept.map(|(_, c)| c).collect()
}

/// Splits `G@rest` or `G;@rest` into the letter, the delimiter and the rest.
pub(super) fn prefixed(word: &str) -> Option<(char, &str, &str)> {
    let letter = word.chars().next().filter(char::is_ascii_uppercase)?;
    let (delimiter, rest) = word[1..].split_at(word[1..].chars().next()?.len_utf8());
    match rest.strip_prefix('@') {
        Some(rest) if "GPIJ".contains(letter) => Some((letter, delimiter, rest)),
        _ => (delimiter == "@").then_some((letter, KEY_DELIMITER, rest)),
    }
}

/// Returns the length of the word at the start of `text`, and the offsets of its quotes.
fn scan(text: &str) -> (usize, Vec<usize>) {
    let term = prefixed(text.strip_prefix(QUOTES).unwrap_or(text));
    let term = term.filter(|(letter, ..)| "GPIJ".contains(*letter));
    let (mut at, mut quotes) = (0, Vec::new());
    while let Some(c) = text[at..].chars().next().filter(|c| !c.is_whitespace()) {
        if QUOTES.contains(&c)
            && let Some((_, delimiter, rest)) = term
            && (at == 0 || at == text.len() - rest.len() || text[..at].ends_with(delimiter))
            && let Some((inside, after)) = text[at + 1..].split_once(c)
            && inside.contains(char::is_whitespace)
            && !after.starts_with(char::is_alphanumeric)
        {
            quotes.extend([at, at + 1 + inside.len()]);
            at += 1 + inside.len();
        }
        at += c.len_utf8();
    }
    (at, quotes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_count_only_around_white_space_in_a_term_on_grains_or_pillar() {
        for (text, words) in [
            (r#" G@"Cost Center":42  or x"#, &["G@Cost Center:42", "or", "x"][..]),
            (r#"not G@'a b':"R and D"*"#, &["not", "G@a b:R and D*"]),
            (r#"'I@a b:c' P;@a;"São Paulo""#, &["I@a b:c", "P;@a;São Paulo"]),
            (r#"G@a:"x" or G@b:"y""#, &[r#"G@a:"x""#, "or", r#"G@b:"y""#]),
            ("G@a:'s or G@b:o'hare", &["G@a:'s", "or", "G@b:o'hare"]),
            ("G@a:it's or G@b:x'", &["G@a:it's", "or", "G@b:x'"]),
            ("E@'a or b' G@a:'open", &["E@'a", "or", "b'", "G@a:'open"]),
        ] {
            assert_eq!(Vec::from_iter(compound_words(text).map(unquoted)), words);
        }
    }
}
