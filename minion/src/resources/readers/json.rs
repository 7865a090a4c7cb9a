//! Converts JSON Lines and JSON arrays directly to packed records, without building a tree.
//!
//! One parser handles both: the input is any sequence of objects and arrays of objects, which is
//! also what `jq` and paginating clients print.

use std::ops::Range;

use brine_wire::limits;
use brine_wire::types::packed::{PackedError, Reader, Token};
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use rmp::encode;

use super::error::{ReadError, quoted, quoted_list};
use super::id_field::IdField;
use super::records::{Emit, expect_written, pack_text};
use super::text::{BYTE_ORDER_MARK, ENCODING_HINT, TextBuffer};
use super::{json_lookup, select_hint};

/// The longest token that looks invalid when truncated: an escaped surrogate pair.
const LONGEST_TOKEN: usize = r"\ud83d\ude00".len();

pub(crate) fn read(
    text: &mut TextBuffer<'_>,
    id_field: &IdField,
    emit: &mut Emit<'_>,
) -> Result<(), ReadError> {
    let (mut packer, mut is_first) = (Packer::new(id_field), true);
    while let Some(byte) = next_document(text)? {
        match byte {
            b'[' => read_array(text, &mut packer, emit)?,
            _ => read_record(text, &mut packer, is_first, emit)?,
        }
        is_first = false;
    }
    Ok(())
}

/// Moves to the next top-level value, and returns its first byte.
pub(super) fn next_document(text: &mut TextBuffer<'_>) -> Result<Option<u8>, ReadError> {
    loop {
        match text.skip_whitespace()? {
            // Concatenated files may each start with a byte order mark.
            Some(0xef) if text.peek_non_whitespace(3)? == BYTE_ORDER_MARK.as_bytes() => {
                text.consume(3)
            }
            next => return Ok(next),
        }
    }
}

/// Reads the record, or the array of records, at the start of `text`.
pub(super) fn read_records(
    text: &mut TextBuffer<'_>,
    packer: &mut Packer<'_>,
    emit: &mut Emit<'_>,
) -> Result<(), ReadError> {
    match text.rest().first() {
        Some(b'[') => read_array(text, packer, emit),
        _ => read_record(text, packer, false, emit),
    }
}

fn read_array(
    text: &mut TextBuffer<'_>,
    packer: &mut Packer<'_>,
    emit: &mut Emit<'_>,
) -> Result<(), ReadError> {
    text.consume(1);
    let mut next = text.skip_whitespace()?;
    while next.is_some_and(|byte| byte != b']') {
        read_record(text, packer, false, emit)?;
        next = text.skip_whitespace()?;
        match next {
            Some(b',') => text.consume(1),
            Some(b']') | None => break,
            Some(_) => return Err(unexpected(text, "a comma or ] after the record")),
        }
        next = text.skip_whitespace()?;
    }
    if next.is_none() {
        return Err(ReadError::AtLine(
            text.line_number(),
            "the array is cut short: it has no closing ]".into(),
        ));
    }
    text.consume(1);
    Ok(())
}

fn read_record(
    text: &mut TextBuffer<'_>,
    packer: &mut Packer<'_>,
    may_hold_records: bool,
    emit: &mut Emit<'_>,
) -> Result<(), ReadError> {
    if text.rest().first() != Some(&b'{') {
        return Err(unexpected(text, "a record, which is a JSON object"));
    }
    let len = packer.read(text, None, may_hold_records)?;
    emit(&packer.id, &packer.packed, text.line_number().into())?;
    text.consume(len);
    Ok(())
}

enum ParseError {
    Syntax(JiterError),
    Record(String),
}

impl From<JiterError> for ParseError {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

/// Holds the latest record, in buffers that the next one reuses.
pub(super) struct Packer<'a> {
    id_field: &'a IdField,
    pub(super) id: String,
    pub(super) packed: Vec<u8>,
    id_candidates: Vec<IdCandidate>,
}

/// A field whose name matches the id field, ignoring case.
#[derive(Clone)]
struct IdCandidate {
    /// Where its key and value are in the packed record.
    entry: Range<usize>,
    /// Where its value starts in the JSON text.
    value: usize,
}

impl<'a> Packer<'a> {
    pub(super) fn new(id_field: &'a IdField) -> Self {
        Self { id_field, id: String::new(), packed: Vec::new(), id_candidates: Vec::new() }
    }

    /// Packs the object at the start of `text`, and returns its length without consuming it.
    /// `map_key` is its key in a map by id. If it `may_hold_records`, an error suggests a `select`.
    pub(super) fn read(
        &mut self,
        text: &mut TextBuffer<'_>,
        map_key: Option<&str>,
        may_hold_records: bool,
    ) -> Result<usize, ReadError> {
        let error = loop {
            match self.pack_record(text.rest(), map_key) {
                Ok(len) => return Ok(len),
                Err(ParseError::Syntax(error))
                    if !text.ended() && may_be_truncated(&error, text.rest()) =>
                {
                    match text.read_more() {
                        Err(error) if text.is_full() => break error,
                        outcome => outcome?,
                    }
                }
                Err(ParseError::Syntax(error)) => return Err(syntax_error(text, &error)),
                Err(ParseError::Record(why)) => break ReadError::AtLine(text.line_number(), why),
            }
        };
        let hint = may_hold_records.then(|| select_hint::suggest(text.rest(), self.id_field));
        Err(match (error, hint.flatten()) {
            (ReadError::AtLine(line, why), Some(hint)) => {
                ReadError::AtLine(line, format!("{why}; {hint}"))
            }
            (error, _) => error,
        })
    }

    /// Packs the object at the start of `json`, and returns the length of its text.
    fn pack_record(&mut self, json: &[u8], map_key: Option<&str>) -> Result<usize, ParseError> {
        let IdField { first, others, is_kept, is_default } = self.id_field;
        let is_one_field = others.is_empty() && !(*is_default && map_key.is_some());
        let (mut jiter, packed) = (Jiter::new(json), &mut self.packed);
        packed.clear();
        packed.push(0);
        self.id_candidates.clear();
        let (mut next, mut len) = (jiter.known_object()?, 0);
        while let Some(key) = next {
            let (start, is_id) = (packed.len(), is_one_field && first.matches(key));
            pack_text(packed, key);
            let value = jiter.current_index();
            let peek = jiter.peek()?;
            pack_value(&mut jiter, peek, packed, limits::DEPTH - 1)?;
            if is_id {
                self.id_candidates.push(IdCandidate { entry: start..packed.len(), value });
            }
            (next, len) = (jiter.next_key()?, len + 1);
        }
        let key = |candidate: &IdCandidate| {
            Reader::new(&packed[candidate.entry.clone()]).key().unwrap_or("")
        };
        self.id.clear();
        let candidate = first.choose(&self.id_candidates, key).map_err(ParseError::Record)?;
        let candidate = candidate.cloned();
        if let Some(candidate) = &candidate {
            read_id(&json[candidate.value..], &mut self.id)?;
            if !is_kept {
                packed.drain(candidate.entry.clone());
                len -= 1;
            }
        }
        patch_length(packed, 0, len, Container::Map);
        if candidate.is_none() {
            self.id = self.find_id(json, map_key)?;
        }
        Ok(jiter.current_index())
    }

    /// The id of a record that does not have it in one top-level field.
    fn find_id(&self, json: &[u8], map_key: Option<&str>) -> Result<String, ParseError> {
        let mut values = Vec::new();
        for part in self.id_field.parts() {
            let mut value = String::new();
            match (json_lookup::find(json, part.name()), map_key) {
                (_, Some(key)) if self.id_field.is_default => value.push_str(key),
                (Ok(Some(found)), _) => read_id(found, &mut value)?,
                (Ok(None), Some(key)) if self.id_field.others.is_empty() => value.push_str(key),
                (Ok(None), _) => {
                    let path = part.name().trim_start_matches('.').replace('.', ":");
                    if let Ok(Some(_)) = json_lookup::find(json, &path) {
                        return Err(ParseError::Record(format!(
                            "id_field is a path with colons, so write {} for {}",
                            quoted(&path),
                            quoted(part.name()),
                        )));
                    }
                    return Err(ParseError::Record(format!(
                        "the record has no field {}; set id_field to the one that names it (it has {})",
                        quoted(part.name()),
                        quoted_list(keys(&self.packed)),
                    )));
                }
                (Err(why), _) => return Err(ParseError::Record(why)),
            }
            values.push(value);
        }
        self.id_field.join(&values).map_err(ParseError::Record)
    }
}

/// Packs a number or a boolean that is written as JSON. Anything else is packed as text.
pub(super) fn pack_literal(packed: &mut Vec<u8>, text: &str) {
    let mut jiter = Jiter::new(text.as_bytes());
    if !jiter.peek().is_ok_and(|peek| pack_value(&mut jiter, peek, packed, 0).is_ok()) {
        pack_text(packed, text);
    }
}

fn read_id(json: &[u8], id: &mut String) -> Result<(), ParseError> {
    let mut jiter = Jiter::new(json);
    let found = match jiter.peek()? {
        Peek::String => {
            id.push_str(jiter.known_str()?);
            return Ok(());
        }
        Peek::Null => "null",
        Peek::True | Peek::False => "a boolean",
        Peek::Array => "a list",
        Peek::Object => "an object",
        peek => {
            id.push_str(number_text(&mut jiter, peek)?);
            return Ok(());
        }
    };
    Err(ParseError::Record(format!("the id is {found}, and must be text or a number")))
}

/// `levels` is the remaining nesting depth allowed.
fn pack_value(
    jiter: &mut Jiter<'_>,
    peek: Peek,
    packed: &mut Vec<u8>,
    levels: usize,
) -> Result<(), ParseError> {
    let (start, mut len) = (packed.len(), 0);
    match peek {
        Peek::String => pack_text(packed, jiter.known_str()?),
        Peek::Null => jiter.known_null().map(|()| expect_written(encode::write_nil(packed)))?,
        Peek::True | Peek::False => {
            expect_written(encode::write_bool(packed, jiter.known_bool(peek)?))
        }
        Peek::Array | Peek::Object if levels == 0 => {
            return Err(ParseError::Record(PackedError::TooDeep.to_string()));
        }
        Peek::Array => {
            packed.push(0);
            let mut next = jiter.known_array()?;
            while let Some(peek) = next {
                pack_value(jiter, peek, packed, levels - 1)?;
                (next, len) = (jiter.array_step()?, len + 1);
            }
            patch_length(packed, start, len, Container::List);
        }
        Peek::Object => {
            packed.push(0);
            let mut next = jiter.known_object()?;
            while let Some(key) = next {
                pack_text(packed, key);
                let peek = jiter.peek()?;
                pack_value(jiter, peek, packed, levels - 1)?;
                (next, len) = (jiter.next_key()?, len + 1);
            }
            patch_length(packed, start, len, Container::Map);
        }
        _ => pack_number(jiter, peek, packed)?,
    }
    Ok(())
}

fn pack_number(jiter: &mut Jiter<'_>, peek: Peek, packed: &mut Vec<u8>) -> Result<(), ParseError> {
    let number = number_text(jiter, peek)?;
    if let Ok(integer) = number.parse() {
        expect_written(encode::write_sint(packed, integer));
    } else if let Ok(integer) = number.parse() {
        expect_written(encode::write_uint(packed, integer));
    } else if !number.contains(['.', 'e', 'E']) {
        // Keep it as text: a float would lose digits, and such a number is usually a serial number.
        pack_text(packed, number);
    } else if let Some(float) = number.parse().ok().filter(|float: &f64| float.is_finite()) {
        expect_written(encode::write_f64(packed, float));
    } else {
        let error_type = JiterErrorType::JsonError(JsonErrorType::NumberOutOfRange);
        return Err(JiterError { error_type, index: jiter.current_index() }.into());
    }
    Ok(())
}

fn number_text<'a>(jiter: &'a mut Jiter<'_>, peek: Peek) -> Result<&'a str, JiterError> {
    Ok(str::from_utf8(jiter.known_number_bytes(peek)?).expect("a JSON number is ASCII"))
}

#[derive(Clone, Copy)]
enum Container {
    Map,
    List,
}

/// Writes a container's length into the byte reserved for it, growing the header if necessary.
fn patch_length(packed: &mut Vec<u8>, start: usize, len: u32, container: Container) {
    let mut header = Vec::new();
    match container {
        Container::Map if len < 16 => return packed[start] = rmp::Marker::FixMap(len as u8).into(),
        Container::List if len < 16 => {
            return packed[start] = rmp::Marker::FixArray(len as u8).into();
        }
        Container::Map => expect_written(encode::write_map_len(&mut header, len)),
        Container::List => expect_written(encode::write_array_len(&mut header, len)),
    }
    packed.splice(start..=start, header);
}

fn keys(packed: &[u8]) -> impl Iterator<Item = &str> {
    let mut reader = Reader::new(packed);
    let len = if let Ok(Token::Map(len)) = reader.token() { len } else { 0 };
    (0..len).map_while(move |_| reader.key().and_then(|key| reader.skip().map(|()| key)).ok())
}

pub(super) fn may_be_truncated(error: &JiterError, json: &[u8]) -> bool {
    is_eof(error) || error.index + LONGEST_TOKEN >= json.len()
}

fn is_eof(error: &JiterError) -> bool {
    use JsonErrorType::*;
    matches!(
        error.error_type,
        JiterErrorType::JsonError(
            EofWhileParsingList
                | EofWhileParsingObject
                | EofWhileParsingString
                | EofWhileParsingValue
        )
    )
}

/// Reports the error at the record's first line, because a truncated line is only detected on the
/// next one.
fn syntax_error(text: &TextBuffer<'_>, error: &JiterError) -> ReadError {
    let (line, before) = text.position(error.index);
    let at = format!("{line}, column {}", before + 1);
    let unread = text.rest().get(error.index..).unwrap_or_default();
    let why = if is_eof(error) {
        "the record is cut short: it has no closing }".to_owned()
    } else if error.error_type == JiterErrorType::JsonError(JsonErrorType::InvalidUnicodeCodePoint)
    {
        format!("the text at {at} is not valid UTF-8; {ENCODING_HINT}")
    } else if unread.starts_with(b"NaN") || unread.starts_with(b"Infinity") {
        format!("JSON has no NaN or Infinity, as at {at}; write null, or put it in quotes")
    } else {
        format!("the record is not valid JSON: {} at {at}", error.error_type)
    };
    ReadError::AtLine(text.line_number(), why)
}

pub(super) fn unexpected(text: &TextBuffer<'_>, expected: &str) -> ReadError {
    let line = text.rest().split(|&byte| byte == b'\n').next().unwrap_or_default();
    let found = quoted(&String::from_utf8_lossy(&line[..line.len().min(256)]));
    ReadError::AtLine(text.line_number(), format!("expected {expected}, and found {found}"))
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use crate::resources::sources::tests::{assert_refused, read};

    #[test]
    fn every_kind_of_value_keeps_its_meaning_in_every_layout() {
        let wide: brine_wire::value::Map = (0..17).map(|n| (format!("k{n}"), n.into())).collect();
        let grains = json!({
            "none": null, "flags": [true, false], "text": "a\"\n😀", "wide": wide,
            "numbers": [0, -1, 300, u64::MAX, i64::MIN, 0.1, 2.0, -1e300], "nested": {"id": {}},
        });
        let mut record = grains.clone();
        record["id"] = "a".into();
        let escaped = record.to_string().replace('😀', r"\ud83d\ude00");
        for text in
            [escaped, format!("{record:#}"), format!("[{record}]"), format!("[][\n{record},\n]")]
        {
            assert_eq!(read("vms.json", text), Ok(json!({"a": grains})));
        }
        let joined = "\u{feff}{\"id\":1}\n\u{feff}{\"id\":2}\n";
        assert_eq!(read("vms.csv", joined), Ok(json!({"1": {}, "2": {}})));
    }

    #[test]
    fn numbers_lose_no_digits() {
        let text =
            r#"[{"id": 1.10, "serial": 89014103211118510720}, {"id": 123456789012345678901}]"#;
        let expected =
            json!({"1.10": {"serial": "89014103211118510720"}, "123456789012345678901": {}});
        assert_eq!(read("vms", text), Ok(expected));
    }

    #[test]
    fn the_id_field_has_any_letter_case_and_an_exact_one_wins() {
        let text = r#"{"a": 1, "Id": "x"} {"ID": 1, "iD": 2, "id": "y"}"#;
        assert_eq!(read("vms", text), Ok(json!({"x": {"a": 1}, "y": {"ID": 1, "iD": 2}})));
    }

    #[test]
    fn nesting_stops_at_the_limit() {
        let nested = |n| format!(r#"{{"id":1,"a":{}{}}}"#, "[".repeat(n), "]".repeat(n));
        assert!(read("vms", nested(63)).is_ok());
        assert_refused(read("vms", nested(64)), "line 1: values are nested more than 64");
        assert_refused(read("vms", nested(100_000)), "line 1: values are nested more than 64");
    }

    #[test]
    fn a_bad_record_is_named_by_its_line() {
        for (record, why) in [
            (r#"{"ID": 1, "Id": 2}"#, r#"both "ID" and "Id" could be the id"#),
            (r#"{"id": 1, "id": 2}"#, r#"the key "id" is given twice"#),
            (r#"{"id": 1, "a": 1, "a": 2}"#, r#"id "1": the key "a" is given twice"#),
            (
                r#"{"name": [1], "b": 2}"#,
                r#"the record has no field "id"; set id_field to the one that names it (it has "name", "b")"#,
            ),
            (r#"{"id": null}"#, "the id is null"),
            (r#"{"id": "a\u001b"}"#, r#"id "a\u{1b}": the id is not valid"#),
            (r#"{"id": 1, "a": NaN}"#, "JSON has no NaN or Infinity, as at line 3, column 16"),
            (r#"{"id": 1, "a": -Infinity}"#, "JSON has no NaN"),
            (r#"{"id": 1, "a": 1e999}"#, "the record is not valid JSON: number out of range"),
            (
                "{\"id\": 1,\n{\"id\": 2}",
                "the record is not valid JSON: key must be a string at line 4, column 1",
            ),
            (r#"{"id": 1"#, "the record is cut short"),
            ("oops", r#"expected a record, which is a JSON object, and found "oops""#),
            (r#"[{"id": 1},"#, "the array is cut short"),
            (r#"[{"id": 1} {"id": 2}]"#, "expected a comma or ]"),
        ] {
            assert_refused(
                read("vms", format!("{{\"id\": 0}}\r\n\r\n{record}")),
                &format!("line 3: {why}"),
            );
        }
    }
}
