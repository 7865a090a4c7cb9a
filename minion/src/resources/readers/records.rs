//! Parses a byte stream into records: detects the format and finds each record's id field.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use super::error::{LineNumber, ReadError, quoted};
use super::text::TextBuffer;
use super::{json, table};

/// The hint in the error for a source that produced no text.
pub(crate) const EMPTY_HINT: &str =
    "for an inventory with no resources, write [] or a header alone";

/// Receives a record's id as it appears in the source, its packed grains and its line number.
pub(crate) type Emit<'a> = dyn FnMut(&str, &[u8], LineNumber) -> Result<(), ReadError> + 'a;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    Jsonl,
    Json,
    Csv,
    Tsv,
}

/// How to parse the bytes of a file or a command.
#[derive(Debug, Clone)]
pub(crate) struct ParseOptions {
    pub(crate) format: Option<Format>,
    pub(crate) id_field: IdField,
}

/// What an input contained.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Content {
    /// Nothing but white space.
    Blank,
    /// Zero or more records.
    Inventory,
}

impl ParseOptions {
    /// Emits each record as soon as it is parsed. `name` is the file's path, if there is one.
    pub(crate) fn read(
        &self,
        input: &mut dyn Read,
        name: Option<&Path>,
        emit: &mut Emit<'_>,
    ) -> Result<Content, ReadError> {
        let mut text = TextBuffer::open(input)?;
        let start = text.peek_non_whitespace(2)?;
        if start.is_empty() {
            return Ok(Content::Blank);
        }
        match self.format.unwrap_or_else(|| Format::detect(name, &start)) {
            Format::Jsonl | Format::Json => json::read(&mut text, &self.id_field, emit)?,
            Format::Csv => table::read(&mut text, b',', &self.id_field, emit)?,
            Format::Tsv => table::read(&mut text, b'\t', &self.id_field, emit)?,
        }
        Ok(Content::Inventory)
    }
}

impl Format {
    /// Detects the format from the file extension and `start`, the first two bytes that are not
    /// white space.
    fn detect(name: Option<&Path>, start: &[u8]) -> Self {
        let extension = name.and_then(Path::extension).unwrap_or_default().to_ascii_lowercase();
        match (extension.to_str(), start) {
            (Some("json" | "jsonl" | "ndjson"), _) | (_, b"{\"" | b"[{" | b"[]") => Self::Json,
            (Some("csv"), _) => Self::Csv,
            (Some("tsv" | "tab"), _) => Self::Tsv,
            (_, [b'{' | b'[', ..]) => Self::Json,
            _ => Self::Csv,
        }
    }
}

/// The name of the field that holds a record's id.
#[derive(Debug, Clone)]
pub(crate) struct IdField {
    name: String,
    /// The lowercased name. `None` for an ASCII name, which is compared directly.
    folded: Option<String>,
    /// Whether the field is also kept as a grain.
    pub(crate) is_kept: bool,
}

impl IdField {
    pub(crate) fn new(name: &str) -> Self {
        let folded = (!name.is_ascii()).then(|| name.to_lowercase());
        Self { name: name.to_owned(), folded, is_kept: false }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Whether `field` is this name in any letter case.
    pub(crate) fn matches(&self, field: &str) -> bool {
        match &self.folded {
            None => field.eq_ignore_ascii_case(&self.name),
            Some(folded) => field.to_lowercase() == *folded,
        }
    }

    /// Chooses among the matching fields: the one with the exact case, or else the only one.
    pub(crate) fn choose<'a, T>(
        &self,
        matching: &'a [T],
        name: impl Fn(&'a T) -> &'a str,
    ) -> Result<Option<&'a T>, String> {
        let mut exact = matching.iter().filter(|&field| name(field) == self.name);
        match (exact.next(), exact.next(), matching) {
            (Some(_), Some(_), _) => Err(format!("the key {} is given twice", quoted(&self.name))),
            (Some(field), None, _) => Ok(Some(field)),
            (None, _, [one, other, ..]) => Err(format!(
                "both {} and {} could be the id; set id_field to one of them exactly",
                quoted(name(one)),
                quoted(name(other))
            )),
            (None, _, _) => Ok(matching.first()),
        }
    }
}

pub(crate) fn pack_text(packed: &mut Vec<u8>, text: &str) {
    expect_written(rmp::encode::write_str(packed, text));
}

/// Unwraps the result of an `rmp` write to a `Vec`, which cannot fail.
pub(crate) fn expect_written<T, E: std::fmt::Debug>(written: Result<T, E>) {
    written.expect("a Vec takes every write");
}
