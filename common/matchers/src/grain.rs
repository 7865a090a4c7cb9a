//! Grain tests, such as `os:Deb*` or `ports:name:eth0`.
//!
//! Nothing marks where the keys end and the pattern starts, so every split is tried. The functions
//! `search`, `inside` and `compare` implement the rules of those names in `docs/guide/targeting.md`.

use std::collections::{BTreeMap, HashSet};

use brine_runtime::python;
use brine_wire::value::{Map, Value};

use super::budget::Budget;
use super::error::SpanError;
use super::path::{KEY_DELIMITER, pair, pair_values, walk};
use super::regex::lower_case;
use super::{MatchError, Pattern};
use crate::error::RegexError;

/// The most split points in one test. Each compiles its own pattern.
const MAX_SPLITS: usize = 256;

type Grains = Map;

/// Keys and a pattern, in one expression.
#[derive(Debug, Clone)]
pub struct GrainTest {
    text: String,
    delimiter: String,
    /// The lower-cased pattern that starts at each offset, where that compiles.
    patterns: BTreeMap<usize, Pattern>,
}

impl GrainTest {
    pub(super) fn glob(
        text: &str,
        delimiter: &str,
        budget: &mut Budget,
    ) -> Result<Self, SpanError> {
        Self::new(text, delimiter, |tail| {
            Pattern::glob_within(&tail.to_lowercase(), budget).map_err(RegexError::Unsupported)
        })
    }

    pub(super) fn regex(
        text: &str,
        delimiter: &str,
        budget: &mut Budget,
    ) -> Result<Self, SpanError> {
        Self::new(text, delimiter, |tail| Pattern::regex(&lower_case(tail), budget))
    }

    pub fn delimiter(&self) -> &str {
        &self.delimiter
    }

    pub fn whole(&self) -> Tail<'_> {
        Tail { test: self, offset: 0 }
    }

    pub(super) fn matches(&self, grains: &Grains) -> Result<bool, MatchError> {
        Matcher::default().search(grains, self.whole(), &self.delimiter)
    }

    fn new(
        text: &str,
        delimiter: &str,
        mut compile: impl FnMut(&str) -> Result<Pattern, RegexError>,
    ) -> Result<Self, SpanError> {
        let refuse = |reason: String| Err(SpanError::new(0..text.len(), reason));
        if delimiter.is_empty() {
            return refuse("the delimiter is empty".into());
        }
        let after = |mark| text.match_indices::<&str>(mark).map(|(at, mark)| at + mark.len());
        let mut offsets: Vec<_> = after(delimiter).chain(after(KEY_DELIMITER)).collect();
        offsets.extend(text.starts_with('*').then_some(0));
        offsets.sort_unstable();
        offsets.dedup();
        if offsets.len() > MAX_SPLITS {
            return refuse(format!("a grain test has at most {MAX_SPLITS} delimiters"));
        }
        let (mut patterns, mut span_errors) = (BTreeMap::new(), BTreeMap::new());
        for offset in offsets {
            match compile(&text[offset..]) {
                Ok(pattern) => drop(patterns.insert(offset, pattern)),
                Err(RegexError::Invalid(span_error)) => {
                    drop(span_errors.insert(offset, span_error))
                }
                Err(RegexError::Unsupported(span_error)) => return Err(span_error.shifted(offset)),
            }
        }
        if after(delimiter).any(|offset| patterns.contains_key(&offset)) {
            return Ok(Self { text: text.to_owned(), delimiter: delimiter.to_owned(), patterns });
        }
        match after(delimiter).find_map(|offset| Some(span_errors.remove(&offset)?.shifted(offset)))
        {
            Some(span_error) => Err(span_error),
            None => refuse(format!("a grain test is a key, then '{delimiter}', then a pattern")),
        }
    }
}

/// The rest of a test's expression after a split point.
#[derive(Debug, Clone, Copy)]
pub struct Tail<'a> {
    test: &'a GrainTest,
    offset: usize,
}

impl<'a> Tail<'a> {
    /// Identifies the tail within its test.
    pub fn offset(self) -> usize {
        self.offset
    }

    pub fn text(self) -> &'a str {
        &self.test.text[self.offset..]
    }

    /// The tail as a pattern for lower-cased text. A regex that does not compile has none.
    pub fn pattern(self) -> Option<&'a Pattern> {
        self.test.patterns.get(&self.offset)
    }

    /// Splits off the first segment.
    pub fn cut(self, delimiter: &str) -> Option<(&'a str, Self)> {
        let (segment, _) = self.text().split_once(delimiter)?;
        Some((segment, Self { offset: self.offset + segment.len() + delimiter.len(), ..self }))
    }

    /// What follows a pair's key that has colons, as AWS's own tags do. No one segment is such a key.
    pub fn after_key_with_colons(self, key: &str) -> Option<Self> {
        let rest = self.text().strip_prefix(key)?.strip_prefix(KEY_DELIMITER)?;
        let offset = self.test.text.len() - rest.len();
        key.contains(KEY_DELIMITER).then_some(Self { offset, ..self })
    }

    /// What follows a leading `*:`.
    pub fn after_wildcard(self) -> Option<Self> {
        self.text().starts_with("*:").then_some(Self { offset: self.offset + 2, ..self })
    }

    /// Whether the tail is `key`, or is a pattern that matches it.
    pub fn names_key(self, key: &str) -> Result<bool, MatchError> {
        Ok(self.text() == key || self.matches(key)?)
    }

    fn matches(self, text: &str) -> Result<bool, MatchError> {
        self.pattern().map_or(Ok(false), |pattern| pattern.matches(&text.to_lowercase()))
    }

    fn compare(self, value: &Value) -> Result<bool, MatchError> {
        self.matches(&python::text(value))
    }
}

#[derive(Default)]
struct Matcher {
    /// Memoizes the (map, tail) pairs already tried. The number of routes to one pair doubles with
    /// each level.
    tried: HashSet<(*const Grains, usize)>,
}

impl Matcher {
    fn search(
        &mut self,
        map: &Grains,
        whole: Tail<'_>,
        delimiter: &str,
    ) -> Result<bool, MatchError> {
        let Some((first, mut tail)) = whole.cut(delimiter) else { return Ok(false) };
        let mut found = Vec::from_iter(map.get(first));
        let mut matched = match first {
            "*" => self.inside(map, whole)?,
            _ => any(&found, |value| self.matches_value(value, tail))?,
        };
        while !matched && let Some((segment, rest)) = tail.cut(delimiter) {
            let mut seen = HashSet::new();
            let next = found.iter().flat_map(|value| {
                walk(value, segment).into_iter().chain(pair_values(value, segment))
            });
            // The pair with the key `Value` is reached both ways.
            (found, tail) =
                (next.filter(|it| seen.insert(std::ptr::from_ref(*it))).collect(), rest);
            matched = any(&found, |value| self.matches_value(value, tail))?;
        }
        Ok(matched)
    }

    /// Matches `tail` against the value that a key path led to.
    fn matches_value(&mut self, found: &Value, tail: Tail<'_>) -> Result<bool, MatchError> {
        match found {
            Value::Object(map) => Ok(!map.is_empty() && self.inside(map, tail)?),
            Value::Array(members) => any(members, |member| match member {
                Value::Object(map) if self.inside(map, tail)? => Ok(true),
                _ if self.matches_pair(member, tail)? => Ok(true),
                _ => tail.compare(member),
            }),
            scalar => tail.compare(scalar),
        }
    }

    fn matches_pair(&mut self, member: &Value, tail: Tail<'_>) -> Result<bool, MatchError> {
        let Some((key, value)) = pair(member) else { return Ok(false) };
        match tail.after_key_with_colons(key) {
            Some(rest) if self.matches_value(value, rest)? => Ok(true),
            _ => tail.names_key(key),
        }
    }

    fn inside(&mut self, map: &Grains, whole: Tail<'_>) -> Result<bool, MatchError> {
        if !self.tried.insert((map, whole.offset)) {
            return Ok(false);
        }
        let wild = whole.after_wildcard();
        let tail = wild.unwrap_or(whole);
        if tail.text() == "*"
            || any(map.keys(), |key| tail.names_key(key))?
            || self.search(map, tail, KEY_DELIMITER)?
        {
            return Ok(true);
        }
        if wild.is_none() {
            return Ok(false);
        }
        any(map.values(), |value| match value {
            Value::Object(map) => self.inside(map, tail),
            Value::Array(members) => any(members, |member| tail.compare(member)),
            scalar => tail.compare(scalar),
        })
    }
}

fn any<T>(
    items: impl IntoIterator<Item = T>,
    test: impl FnMut(T) -> Result<bool, MatchError>,
) -> Result<bool, MatchError> {
    items.into_iter().map(test).find(|answer| *answer != Ok(false)).unwrap_or(Ok(false))
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn the_deepest_grains_are_searched_without_trying_every_route() {
        let grains = (0..64).fold(json!("x"), |inner, _| json!({"a": inner}));
        let matches = |text: String| {
            GrainTest::glob(&text, ":", &mut Budget::default())
                .unwrap()
                .matches(grains.as_object().unwrap())
                .unwrap()
        };
        assert!(matches("a:".repeat(64) + "x"));
        assert!(!matches("a:".repeat(64) + "y"));
        assert!(!matches("*:".repeat(64) + "y"));
    }

    #[test]
    fn a_delimiter_may_be_long_but_not_empty() {
        let grains = json!({"a:b": {"c": 1}});
        let test = GrainTest::glob("a:b->c->1", "->", &mut Budget::default()).unwrap();
        assert_eq!(test.matches(grains.as_object().unwrap()), Ok(true));
        assert!(GrainTest::glob("a:b", "", &mut Budget::default()).is_err());
    }
}
