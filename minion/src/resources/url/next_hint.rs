//! Finds a page's link to a next page, so that an API's first page is not taken for all of it.

use std::fmt;
use std::io::{BufReader, Read};

use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

/// The usual names of a link or a cursor, in lowercase and without punctuation.
const NEXT_KEYS: &str = "next nextcursor nextlink nextpage nextpagetoken nextpageurl nexttoken \
    nexturl odatanextlink";

/// The keys of objects that may have one of those.
const PARENT_KEYS: [&str; 4] = ["links", "meta", "pagination", "paging"];

/// No API's page is this large, so the rest of an export is not parsed twice.
const MAX_SEARCHED_BYTES: u64 = 16 << 20;

/// Returns an error message if a JSON page names a next one, under a key that none of the source's
/// jq `expressions` mentions.
pub(super) fn find(page: &mut dyn Read, expressions: &str) -> Option<String> {
    let (mut hint, page) = (None, BufReader::new(page.take(MAX_SEARCHED_BYTES)));
    // A page that is not a JSON object has no such key.
    let _ = serde_json::Deserializer::from_reader(page)
        .deserialize_map(Search { expressions, hint: &mut hint });
    hint
}

struct Search<'a> {
    expressions: &'a str,
    hint: &'a mut Option<String>,
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while self.hint.is_none()
            && let Some(key) = entries.next_key::<String>()?
        {
            let is_candidate = is_next_key(&key) || PARENT_KEYS.contains(&&*key);
            if !is_candidate || self.expressions.contains(&key) {
                entries.next_value::<IgnoredAny>()?;
                continue;
            }
            *self.hint = match entries.next_value()? {
                Value::Object(inner) => {
                    inner.iter().find_map(|(name, value)| describe(&step(&key), name, value))
                }
                value => describe("", &key, &value),
            };
        }
        Ok(())
    }
}

fn is_next_key(key: &str) -> bool {
    let letters = key.replace(|c: char| !c.is_ascii_alphabetic(), "").to_ascii_lowercase();
    NEXT_KEYS.split_whitespace().any(|it| it == letters)
}

fn describe(parent: &str, key: &str, value: &Value) -> Option<String> {
    let text = value.as_str().filter(|it| is_next_key(key) && !it.is_empty())?;
    let path = format!("{parent}{}", step(key));
    let advice = match text.starts_with(['/', '?']) || text.contains("://") {
        true => format!("set next: '{path}'"),
        false => format!("set `next` to an expression that makes a link of {path}"),
    };
    Some(format!("it has a next page; {advice}, or next: empty to read only this one"))
}

/// A key as a step of a jq path.
fn step(key: &str) -> String {
    match key.chars().all(|c| c.is_ascii_alphabetic() || c == '_') {
        true => format!(".{key}"),
        false => format!(".{key:?}"),
    }
}
