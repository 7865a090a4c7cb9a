//! Parses a byte stream into records: detects the format, and passes it to its reader.

use std::io::{self, Read};
use std::path::Path;

use brine_convert::Request;
use encoding_rs::Encoding;
use serde::Deserialize;

use super::converter::Converter;
use super::error::{Location, ReadError};
use super::expression::Expression;
use super::id_field::IdField;
use super::text::TextBuffer;
use super::{json, json_path, sheet, table};

/// The first bytes of a zip archive, and of the container of an old or encrypted workbook.
const WORKBOOK_SIGNATURES: [&[u8]; 2] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0"];

/// The size limit of the results of [`ParseOptions::evaluate`].
const MAX_RESULT_BYTES: u64 = 1 << 20;

/// The hint in the error for a source that produced no text.
pub(crate) const EMPTY_HINT: &str =
    "for an inventory with no resources, write [] or a header alone";

/// Receives a record's id as it appears in the source, its packed grains and its location.
pub(crate) type Emit<'a> = dyn FnMut(&str, &[u8], Location) -> Result<(), ReadError> + 'a;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    Jsonl,
    Json,
    Csv,
    Tsv,
    Yaml,
    Xlsx,
    Ods,
}

/// How to parse the bytes of a file or a command.
#[derive(Debug, Clone, Default)]
pub(crate) struct ParseOptions {
    pub(crate) format: Option<Format>,
    pub(crate) id_field: IdField,
    pub(crate) select: Option<Expression>,
    pub(crate) sheet: Option<String>,
    /// The encoding of text that has no byte order mark. By default, UTF-8.
    pub(crate) encoding: Option<&'static Encoding>,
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
        let mut head = Vec::new();
        Read::take(&mut *input, 4).read_to_end(&mut head)?;
        let mut input = head.as_slice().chain(input);
        if WORKBOOK_SIGNATURES.contains(&head.as_slice()) {
            return self.read_workbook(&mut input, emit).map(|()| Content::Inventory);
        }
        let mut text = TextBuffer::open(&mut input, self.encoding)?;
        let start = text.peek_non_whitespace(3)?;
        if start.is_empty() {
            return Ok(Content::Blank);
        }
        let format =
            self.format.unwrap_or_else(|| Format::detect(name, &start, self.select.is_some()));
        self.read_text(&mut text, format, emit).map(|()| Content::Inventory)
    }

    /// Returns the results of `expression` for JSON or YAML input.
    pub(crate) fn evaluate(
        &self,
        expression: &Expression,
        input: &mut dyn Read,
    ) -> Result<Vec<serde_json::Value>, ReadError> {
        let mut text = TextBuffer::open(input, self.encoding)?;
        let start = text.peek_non_whitespace(3)?;
        let format = self.format.unwrap_or_else(|| Format::detect(None, &start, true));
        let request = Request::Evaluate {
            expression: expression.text.clone(),
            is_yaml: format == Format::Yaml,
        };
        let mut output = Vec::new();
        Converter::of_text(&request, &mut text)?.take(MAX_RESULT_BYTES).read_to_end(&mut output)?;
        if output.len() as u64 == MAX_RESULT_BYTES {
            return Err(ReadError::Message("the jq expression gives more than 1 MiB".into()));
        }
        let results = serde_json::Deserializer::from_slice(&output).into_iter();
        Ok(results.collect::<Result<_, _>>().map_err(io::Error::from)?)
    }

    fn read_workbook(&self, input: &mut dyn Read, emit: &mut Emit<'_>) -> Result<(), ReadError> {
        let has_text_format = !matches!(self.format, None | Some(Format::Xlsx | Format::Ods));
        if has_text_format || self.select.is_some() || self.encoding.is_some() {
            let why =
                "it is a spreadsheet or a zip archive; remove `format`, `select` and `encoding`";
            return Err(ReadError::Message(why.into()));
        }
        let request = Request::Workbook { sheet: self.sheet.clone() };
        sheet::read(Converter::of_bytes(&request, input)?, &self.id_field, emit)
    }

    fn read_text(
        &self,
        text: &mut TextBuffer<'_>,
        format: Format,
        emit: &mut Emit<'_>,
    ) -> Result<(), ReadError> {
        let (id_field, refuse) = (&self.id_field, |why: &str| Err(ReadError::Message(why.into())));
        let request = match (format, &self.select) {
            (Format::Xlsx | Format::Ods, _) => {
                return refuse("it is text, and not a workbook; remove `format`");
            }
            _ if self.sheet.is_some() => {
                return refuse("it is text, and not a workbook; remove `sheet`");
            }
            (Format::Csv | Format::Tsv, Some(_)) => {
                return refuse("it is a table, and `select` is for JSON and YAML");
            }
            (Format::Csv, None) => return table::read(text, b',', id_field, emit),
            (Format::Tsv, None) => return table::read(text, b'\t', id_field, emit),
            (Format::Json | Format::Jsonl, None) => return json::read(text, id_field, emit),
            (Format::Json | Format::Jsonl, Some(Expression { path: Some(steps), .. })) => {
                return json_path::read(text, steps, id_field, emit);
            }
            (_, Some(select)) => {
                Request::Select { expression: select.text.clone(), is_yaml: format == Format::Yaml }
            }
            (Format::Yaml, None) => {
                let names = id_field.parts().map(|part| part.name());
                let keys = names.flat_map(|name| [name, name.split(':').next().unwrap_or(name)]);
                Request::Yaml { id_keys: keys.map(str::to_owned).collect() }
            }
        };
        Converter::of_text(&request, text)?.read_records(id_field, emit)
    }
}

impl Format {
    /// Detects the format of text from the file extension and `start`, the first three bytes that
    /// are not white space. A source with a jq expression is no table.
    fn detect(name: Option<&Path>, start: &[u8], has_expression: bool) -> Self {
        let extension = name.and_then(Path::extension).unwrap_or_default().to_ascii_lowercase();
        match (extension.to_str(), start) {
            (Some("yaml" | "yml"), [b'[', b'{', next]) if *next != b'"' => Self::Yaml,
            (Some("json" | "jsonl" | "ndjson"), _)
            | (_, [b'{', b'"', ..] | [b'[', b'{' | b']', ..]) => Self::Json,
            (Some("yaml" | "yml"), _) => Self::Yaml,
            (Some("csv"), _) => Self::Csv,
            (Some("tsv" | "tab"), _) => Self::Tsv,
            (_, [b'{' | b'[', ..]) => Self::Json,
            _ if has_expression => Self::Yaml,
            _ => Self::Csv,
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
