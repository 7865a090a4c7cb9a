//! Finds and masks secrets in strings and values, in the forms in which programs and templates
//! print them.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::AhoCorasick;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use brine_wire::value::{Key, Map, Value};

use super::MASK;
use super::escaped::EscapedPattern;

/// A shorter secret is masked only as a whole word, and a shorter line of a multi-line secret is
/// not masked.
const SHORT_BYTES: usize = 4;

/// The keys of a state result. They are never masked, even if one contains a secret.
const RESULT_KEYS: [&str; 9] = [
    "name",
    "result",
    "comment",
    "changes",
    "start_time",
    "duration",
    "__id__",
    "__sls__",
    "__run_num__",
];

/// Separators within paths, addresses and names. A short secret next to one does not count as a
/// whole word.
const JOINERS: [char; 5] = ['.', '/', '-', '_', ':'];

pub(super) struct Masker {
    /// Its patterns are the anchor of each entry in `escaped`, followed by the literal forms of the
    /// secrets.
    finder: AhoCorasick,
    escaped: Vec<EscapedPattern>,
}

impl Masker {
    pub(super) fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let (mut patterns, mut escaped) = (BTreeSet::new(), Vec::new());
        for secret in secrets {
            let whole = secret.trim();
            // Match line by line, since a diff or an indented block prefixes each line.
            let lines = whole.lines().map(str::trim).filter(|line| line.len() >= SHORT_BYTES);
            escaped.extend(lines.clone().filter_map(EscapedPattern::new));
            patterns.extend(lines.chain([whole]).flat_map(quoted_forms));
            if whole.len() >= SHORT_BYTES {
                patterns.extend([secret, whole].map(|text| STANDARD.encode(text)));
            }
        }
        patterns.remove("");
        let all =
            escaped.iter().map(EscapedPattern::anchor).chain(patterns.iter().map(String::as_str));
        let finder = AhoCorasick::new(all).expect("a pillar is far below the automaton's limits");
        Self { finder, escaped }
    }

    /// Returns whether anything was masked.
    pub(super) fn mask_value(&self, value: &mut Value) -> bool {
        match value {
            Value::String(text) => self.mask_text(text),
            Value::Array(members) => {
                members.iter_mut().map(|member| usize::from(self.mask_value(member))).sum::<usize>()
                    > 0
            }
            Value::Object(entries) => {
                let masked: usize =
                    entries.values_mut().map(|it| usize::from(self.mask_value(it))).sum();
                self.mask_keys(entries) || masked > 0
            }
            // YAML parses an all-digit secret as a number once a template has printed it.
            Value::Number(number) => {
                let text = number.to_string();
                let is_secret =
                    text.len() >= SHORT_BYTES && self.find(&text).first() == Some(&(0..text.len()));
                if is_secret {
                    *value = MASK.into();
                }
                is_secret
            }
            Value::Null | Value::Bool(_) => false,
        }
    }

    /// Returns whether anything was masked.
    pub(super) fn mask_text(&self, text: &mut String) -> bool {
        replace(self.find(text), text)
    }

    /// Masks only the secrets that are not within a longer word, and returns whether there were any.
    pub(super) fn mask_words(&self, text: &mut String) -> bool {
        let mut found = self.find(text);
        found.retain(|range| is_bounded(text, range, char::is_alphanumeric));
        replace(found, text)
    }

    /// For each added line that contains a secret, masks the rest of any removed line in the same
    /// hunk that has the same prefix.
    pub(super) fn mask_replaced_lines(&self, diff: &str) -> String {
        let lines = Vec::from_iter(diff.split_inclusive('\n'));
        let mut masked = String::new();
        for hunk in lines.chunk_by(|_, next| !next.starts_with("@@")) {
            let added = hunk.iter().filter_map(|line| line.strip_prefix('+'));
            let starts: BTreeSet<_> =
                added.filter_map(|line| Some(&line[..self.find(line).first()?.start])).collect();
            for line in hunk {
                let removed = line.strip_prefix('-').filter(|_| hunk[0].starts_with("@@"));
                match removed.and_then(|old| starts.iter().find(|start| old.starts_with(**start))) {
                    Some(start) => masked.extend(["-", start, MASK, "\n"]),
                    None => masked.push_str(line),
                }
            }
        }
        masked
    }

    /// Masks secrets in map keys. Keys that would collide are kept distinct by lengthening the
    /// mask.
    fn mask_keys(&self, entries: &mut Map) -> bool {
        let has_secret = |key: &Key| !RESULT_KEYS.contains(&&**key) && !self.find(key).is_empty();
        if !entries.keys().any(has_secret) {
            return false;
        }
        for (mut key, value) in std::mem::take(entries) {
            if has_secret(&key) || entries.contains_key(&key) {
                let mut text = key.to_string();
                if has_secret(&key) {
                    self.mask_text(&mut text);
                }
                while entries.contains_key(&text) {
                    text.insert(text.find(MASK).unwrap_or(0), '*');
                }
                key = text.into();
            }
            entries.insert(key, value);
        }
        true
    }

    /// Returns the ranges of secrets in order, with overlapping ranges merged.
    fn find(&self, text: &str) -> Vec<Range<usize>> {
        let joins = |c: char| c.is_alphanumeric() || JOINERS.contains(&c);
        let found = self.finder.find_overlapping_iter(text).filter_map(|found| {
            match self.escaped.get(found.pattern().as_usize()) {
                Some(escaped) => escaped.extend_match(text, found.range()),
                None => Some(found.range())
                    .filter(|range| range.len() >= SHORT_BYTES || is_bounded(text, range, joins)),
            }
        });
        let mut found = Vec::from_iter(found);
        found.sort_by_key(|range| range.start);
        let mut ranges = Vec::<Range<usize>>::new();
        for range in found {
            match ranges.last_mut().filter(|earlier| earlier.end > range.start) {
                Some(earlier) => earlier.end = earlier.end.max(range.end),
                None => ranges.push(range),
            }
        }
        ranges
    }
}

/// Whether neither character next to the range satisfies `joins`.
fn is_bounded(text: &str, range: &Range<usize>, joins: impl Fn(char) -> bool + Copy) -> bool {
    !text[..range.start].ends_with(joins) && !text[range.end..].starts_with(joins)
}

/// Replaces each range with the mask. Returns whether there were any.
fn replace(ranges: Vec<Range<usize>>, text: &mut String) -> bool {
    if ranges.is_empty() {
        return false;
    }
    let (mut masked, mut end) = (String::new(), 0);
    for range in ranges {
        masked.extend([&text[end..range.start], MASK]);
        end = range.end;
    }
    *text = masked + &text[end..];
    true
}

/// Returns the text as is, as quoted by JSON, Python, YAML and a shell, and URL-encoded.
fn quoted_forms(text: &str) -> [String; 9] {
    let inside = |quoted: String| quoted[1..quoted.len() - 1].to_owned();
    let json = inside(Value::from(text).to_string());
    let ascii_json = json.encode_utf16().map(|unit| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    });
    let url =
        text.bytes().map(|byte| match byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        });
    let (ascii_json, python) = (ascii_json.collect(), text.replace('\\', r"\\"));
    [
        text.to_owned(),
        json,
        ascii_json,
        python.replace('\'', r"\'"),
        python,
        text.replace('\'', "''"),
        text.replace('\'', r#"'"'"'"#),
        text.replace('\'', r"'\''"),
        url.collect(),
    ]
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    fn masked(secrets: &[&str], mut value: Value) -> String {
        Masker::new(secrets.iter().copied()).mask_value(&mut value);
        value.to_string().replace(MASK, "#")
    }

    #[test]
    fn a_secret_is_found_overlapping_quoted_encoded_and_line_by_line() {
        assert_eq!(masked(&["abcd", "cdef"], json!("_abcdef_")), r#""_#_""#);
        let forms = json!([
            r#"it's \"å\""#,
            r#"it's \"\u00e5\""#,
            r#"it'"'"'s "å""#,
            "it%27s%20%22%C3%A5%22"
        ]);
        assert_eq!(masked(&["it's \"å\"\n"], forms), r##"["#","#","#","#"]"##);
        assert_eq!(masked(&["hunter2"], json!("aHVudGVyMg==")), r##""#""##);
        assert_eq!(masked(&["line one\n  line two\n}"], json!("+line two\n+}")), r#""+#\n+}""#);
    }

    #[test]
    fn a_secret_is_found_under_any_escaping_and_across_folded_lines() {
        let forms = json!([
            r"Beta\u003cQ9\u0026zz/k+ w\u003eTail",
            "Beta&lt;Q9&amp;zz&#x2f;k+ w&gt;Tail",
            "Beta%3CQ9%26zz%2Fk%2B+w%3ETail",
            "Beta<Q9&zz/k+\n+    w>Tail",
        ]);
        assert_eq!(masked(&["Beta<Q9&zz/k+ w>Tail"], forms), r##"["#","#","#","#"]"##);
        assert_eq!(masked(&["Passw0rd&"], json!("Passw0rd&amp;")), r##""#amp;""##);
        let others = json!(["my new password", "my-password", "password"]);
        assert_eq!(masked(&["my password"], others.clone()), others.to_string());
    }

    #[test]
    fn a_short_secret_is_not_masked_in_an_address_nor_a_secret_in_a_longer_word() {
        assert_eq!(masked(&["1", "app"], json!("127.0.0.1 app/x")), r#""127.0.0.1 app/x""#);
        let (masker, mut tag) = (Masker::new(["deploy"].into_iter()), "deployed/deploy".to_owned());
        assert!(masker.mask_words(&mut tag));
        assert_eq!(tag, format!("deployed/{MASK}"));
    }

    #[test]
    fn a_short_or_empty_secret_leaves_other_text_intact_and_no_result_is_lost() {
        assert_eq!(masked(&["", "\n", "a"], json!("a cat, pin=a")), r##""# cat, pin=#""##);
        assert_eq!(masked(&["1234", "1"], json!([1234, 12345, 1])), r##"["#",12345,1]"##);
        let results = json!({"x aaaa": {"result": true}, "x result": {"result": false}});
        let expected = r#"{"x #":{"result":true},"x #*":{"result":false}}"#;
        assert_eq!(masked(&["aaaa", "result"], results), expected);
    }

    #[test]
    fn the_value_that_a_secret_replaces_is_hidden_and_other_removed_lines_are_not() {
        let diff = "--- \n+++ \n@@ -1,2 +1,2 @@\n-port 1\n-key old\n+port 2\n+key new!\n@@ -9 +9 @@\n-key 9\n";
        let shown = Masker::new(["new!"].into_iter()).mask_replaced_lines(diff);
        assert_eq!(shown, diff.replace("old", MASK));
    }
}
