//! Searching and replacing as Python's `re` does.

use anyhow::{Error, Result};

use crate::{WordBoundary, compile_anywhere};

/// The backtracking limit of a search. Look-around backtracks at every position that does not
/// match, so this is far above the length of any file that is edited by pattern.
const BACKTRACK_LIMIT: usize = 100_000_000;

pub const BACKTRACK_ERROR: &str = "the regex backtracks too much; make it simpler";

/// No error quotes the regex or the text, since either may come from pillar.
pub struct Regex {
    pub compiled: fancy_regex::Regex,
    /// The name of each group from 1, or "".
    names: Vec<String>,
}

enum Piece {
    Text(String),
    Group(usize),
}

impl Regex {
    pub fn new(source: &str) -> Result<Self> {
        Self::limited(source, WordBoundary::Engine, BACKTRACK_LIMIT).map_err(Error::msg)
    }

    pub fn limited(
        source: &str,
        words: WordBoundary,
        backtrack_limit: usize,
    ) -> Result<Self, String> {
        compile_anywhere(source, words, backtrack_limit)
            .map(|(compiled, names)| Self { compiled, names })
    }

    /// `re.search`
    pub fn is_match(&self, text: &str) -> Result<bool> {
        self.compiled.is_match(text).map_err(|_| Error::msg(BACKTRACK_ERROR))
    }

    /// `re.match`
    pub fn matches_at_start(&self, text: &str) -> Result<bool> {
        let first = self.compiled.find(text).map_err(|_| Error::msg(BACKTRACK_ERROR))?;
        Ok(first.is_some_and(|found| found.start() == 0))
    }

    /// `re.sub`, where a `count` of 0 is all.
    pub fn replace(&self, text: &str, replacement: &str, count: usize) -> Result<String> {
        self.replace_metered(text, replacement, count, Error::msg, |_| Ok(()))
    }

    /// Like [`replace`](Self::replace), but calls `spend` with the length of each inserted piece.
    pub fn replace_metered<E>(
        &self,
        text: &str,
        replacement: &str,
        count: usize,
        make_error: fn(&'static str) -> E,
        mut spend: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<String, E> {
        let pieces = self.pieces(replacement).map_err(make_error)?;
        let (mut replaced, mut done, mut from) = (String::new(), 0, 0);
        // Unlike the engine's iterator, Python allows an empty match directly after another match.
        for _ in 0..if count == 0 { usize::MAX } else { count } {
            if from > text.len() {
                break;
            }
            let found = self
                .compiled
                .captures_from_pos(text, from)
                .map_err(|_| make_error(BACKTRACK_ERROR))?;
            let Some((whole, found)) = found.and_then(|it| Some((it.get(0)?, it))) else { break };
            replaced.push_str(&text[done..whole.start()]);
            for piece in &pieces {
                let piece = match piece {
                    Piece::Text(text) => text,
                    Piece::Group(number) => found.get(*number).map_or("", |group| group.as_str()),
                };
                spend(piece.len())?;
                replaced.push_str(piece);
            }
            done = whole.end();
            let next = text[done..].chars().next().map_or(1, char::len_utf8);
            from = if whole.range().is_empty() { done + next } else { done };
        }
        Ok(replaced + &text[done..])
    }

    /// Parses a replacement, in which `\1`, `\g<1>` and `\g<name>` refer to a group.
    fn pieces(&self, mut rest: &str) -> Result<Vec<Piece>, &'static str> {
        let mut pieces = Vec::new();
        while let Some((plain, escape)) = rest.split_once('\\') {
            pieces.push(Piece::Text(plain.into()));
            let octal = escape.bytes().take(3).take_while(|c| matches!(c, b'0'..=b'7')).count();
            if octal == 3 || escape.starts_with('0') {
                // Python would insert a NUL for `\0`, which in other tools means the whole match.
                let code = u8::from_str_radix(&escape[..octal], 8).ok().filter(|_| octal > 1);
                let code = code
                    .ok_or("the replacement has a bad octal escape; the whole match is `\\g<0>`")?;
                pieces.push(Piece::Text(char::from(code).into()));
                rest = &escape[octal..];
                continue;
            }
            let digits = escape.bytes().take(2).take_while(u8::is_ascii_digit).count();
            let numbered = (digits > 0).then(|| escape.split_at(digits));
            let bracketed = escape.strip_prefix("g<").and_then(|name| name.split_once('>'));
            if let Some((group, after)) = bracketed.or(numbered) {
                let named = self.names.iter().position(|name| !name.is_empty() && name == group);
                let number = named.map(|index| index + 1).or(group.parse().ok());
                let number = number.filter(|&number| number <= self.names.len());
                pieces.push(Piece::Group(
                    number.ok_or("the replacement names no group that exists")?,
                ));
                rest = after;
                continue;
            }
            let mut after = escape.chars();
            pieces.push(Piece::Text(match after.next() {
                Some('\\') => '\\'.into(),
                Some(c) if let Some(place) = "abtnvfr".find(c) => {
                    char::from(7 + place as u8).into()
                }
                Some(c) if !c.is_ascii_alphabetic() => format!("\\{c}"),
                _ => return Err("the replacement has a bad escape"),
            }));
            rest = after.as_str();
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(pieces)
    }
}

/// `re.escape`
pub fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        escaped.extend("()[]{}?*+-|^$\\.&~# \t\n\r\x0b\x0c".contains(c).then_some('\\'));
        escaped.push(c);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replacing_gives_what_python_gives() {
        for (source, replacement, count, expected) in [
            ("^a", "x", 0, "xa ba\nab"),
            ("(?m)^a", "x", 0, "xa ba\nxb"),
            ("a*", "-", 0, "-- -b--\n--b-"),
            ("a", r"\\\t", 1, "\\\ta ba\nab"),
            ("(?P<n>b)(a)", r"\2\g<n>\g<0>", 0, "aa abba\nab"),
        ] {
            let replaced = Regex::new(source).unwrap().replace("aa ba\nab", replacement, count);
            assert_eq!(replaced.unwrap(), expected, "{source}");
        }
        assert!(Regex::new("a").unwrap().replace("a", r"\1", 0).is_err());
    }
}
