//! JSON Lines and JSON arrays, packed straight from their bytes with no tree in between.
//!
//! One reader serves both: the input is any run of objects and of arrays of objects, which is also
//! what `jq` and paginating clients print.

use std::ops::Range;

use brine_wire::limits;
use brine_wire::packed::{PackedError, Reader, Token};
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use rmp::encode;

use super::error::{Fault, listed, quoted};
use super::records::{Emit, IdField, in_memory, pack_text};
use super::text::{BYTE_ORDER_MARK, Text};

/// No token that looks wrong when it is cut short is longer than an escaped surrogate pair.
const LONGEST_TOKEN: usize = r"\ud83d\ude00".len();

pub(super) fn read(
    text: &mut Text<'_>,
    id_field: &IdField,
    emit: &mut Emit<'_>,
) -> Result<(), Fault> {
    let mut packer = Packer { id_field, id: String::new(), packed: Vec::new(), named: Vec::new() };
    while let Some(byte) = text.next_visible()? {
        match byte {
            b'[' => read_array(text, &mut packer, emit)?,
            // Files that were joined keep the mark that each began with.
            0xef if text.peek_visible(3)? == BYTE_ORDER_MARK.as_bytes() => text.consume(3),
            _ => read_record(text, &mut packer, emit)?,
        }
    }
    Ok(())
}

fn read_array(
    text: &mut Text<'_>,
    packer: &mut Packer<'_>,
    emit: &mut Emit<'_>,
) -> Result<(), Fault> {
    text.consume(1);
    let mut next = text.next_visible()?;
    while next.is_some_and(|byte| byte != b']') {
        read_record(text, packer, emit)?;
        next = text.next_visible()?;
        match next {
            Some(b',') => text.consume(1),
            Some(b']') | None => break,
            Some(_) => return Err(unexpected(text, "a comma or ] after the record")),
        }
        next = text.next_visible()?;
    }
    if next.is_none() {
        return Err(Fault::At(text.place(), "the array is cut short: it has no closing ]".into()));
    }
    text.consume(1);
    Ok(())
}

fn read_record(
    text: &mut Text<'_>,
    packer: &mut Packer<'_>,
    emit: &mut Emit<'_>,
) -> Result<(), Fault> {
    if text.rest().first() != Some(&b'{') {
        return Err(unexpected(text, "a record, which is a JSON object"));
    }
    let len = loop {
        match packer.record(text.rest()) {
            Ok(len) => break len,
            Err(Flaw::Syntax(error)) if !text.ended() && may_be_cut(&error, text.rest()) => {
                text.more()?;
            }
            Err(Flaw::Syntax(error)) => return Err(syntax_fault(text, &error)),
            Err(Flaw::Record(why)) => return Err(Fault::At(text.place(), why)),
        }
    };
    emit(&packer.id, &packer.packed, text.place())?;
    text.consume(len);
    Ok(())
}

enum Flaw {
    Syntax(JiterError),
    Record(String),
}

impl From<JiterError> for Flaw {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

/// Holds the latest record, in buffers that the next one reuses.
struct Packer<'a> {
    id_field: &'a IdField,
    id: String,
    packed: Vec<u8>,
    named: Vec<Named>,
}

/// A field whose name is the id field's in some letter case.
struct Named {
    /// Where its key and value are in the packed record.
    entry: Range<usize>,
    /// Where its value starts in the JSON text.
    value: usize,
}

impl Packer<'_> {
    /// Packs the object at the start of `json`, and returns the length of its text.
    fn record(&mut self, json: &[u8]) -> Result<usize, Flaw> {
        let (mut jiter, packed) = (Jiter::new(json), &mut self.packed);
        packed.clear();
        packed.push(0);
        self.named.clear();
        let (mut next, mut len) = (jiter.known_object()?, 0);
        while let Some(key) = next {
            let (start, is_named) = (packed.len(), self.id_field.matches(key));
            pack_text(packed, key);
            let value = jiter.current_index();
            let peek = jiter.peek()?;
            pack_value(&mut jiter, peek, packed, limits::DEPTH - 1)?;
            if is_named {
                self.named.push(Named { entry: start..packed.len(), value });
            }
            (next, len) = (jiter.next_key()?, len + 1);
        }
        let key = |named: &Named| Reader::new(&packed[named.entry.clone()]).key().unwrap_or("");
        let Some(named) = self.id_field.choose(&self.named, key).map_err(Flaw::Record)? else {
            close(packed, 0, len, Container::Map);
            return Err(Flaw::Record(format!(
                "the record has no field {}; set id_field to the one that names it (it has {})",
                quoted(self.id_field.name()),
                listed(keys(packed)),
            )));
        };
        self.id.clear();
        read_id(&json[named.value..], &mut self.id)?;
        if !self.id_field.is_kept {
            packed.drain(named.entry.clone());
            len -= 1;
        }
        close(packed, 0, len, Container::Map);
        Ok(jiter.current_index())
    }
}

fn read_id(json: &[u8], id: &mut String) -> Result<(), Flaw> {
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
    Err(Flaw::Record(format!("the id is {found}, and must be text or a number")))
}

/// `levels` is how many containers may still be opened.
fn pack_value(
    jiter: &mut Jiter<'_>,
    peek: Peek,
    packed: &mut Vec<u8>,
    levels: usize,
) -> Result<(), Flaw> {
    let (start, mut len) = (packed.len(), 0);
    match peek {
        Peek::String => pack_text(packed, jiter.known_str()?),
        Peek::Null => jiter.known_null().map(|()| in_memory(encode::write_nil(packed)))?,
        Peek::True | Peek::False => in_memory(encode::write_bool(packed, jiter.known_bool(peek)?)),
        Peek::Array | Peek::Object if levels == 0 => {
            return Err(Flaw::Record(PackedError::TooDeep.to_string()));
        }
        Peek::Array => {
            packed.push(0);
            let mut next = jiter.known_array()?;
            while let Some(peek) = next {
                pack_value(jiter, peek, packed, levels - 1)?;
                (next, len) = (jiter.array_step()?, len + 1);
            }
            close(packed, start, len, Container::List);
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
            close(packed, start, len, Container::Map);
        }
        _ => pack_number(jiter, peek, packed)?,
    }
    Ok(())
}

fn pack_number(jiter: &mut Jiter<'_>, peek: Peek, packed: &mut Vec<u8>) -> Result<(), Flaw> {
    let number = number_text(jiter, peek)?;
    if let Ok(whole) = number.parse() {
        in_memory(encode::write_sint(packed, whole));
    } else if let Ok(whole) = number.parse() {
        in_memory(encode::write_uint(packed, whole));
    } else if !number.contains(['.', 'e', 'E']) {
        // As a float it would lose digits, and such a number is usually a serial.
        pack_text(packed, number);
    } else if let Some(float) = number.parse().ok().filter(|float: &f64| float.is_finite()) {
        in_memory(encode::write_f64(packed, float));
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

/// Writes a container's length in the one byte that was left for it, or makes room for more.
fn close(packed: &mut Vec<u8>, start: usize, len: u32, container: Container) {
    let mut header = Vec::new();
    match container {
        Container::Map if len < 16 => return packed[start] = rmp::Marker::FixMap(len as u8).into(),
        Container::List if len < 16 => {
            return packed[start] = rmp::Marker::FixArray(len as u8).into();
        }
        Container::Map => in_memory(encode::write_map_len(&mut header, len)),
        Container::List => in_memory(encode::write_array_len(&mut header, len)),
    }
    packed.splice(start..=start, header);
}

fn keys(packed: &[u8]) -> impl Iterator<Item = &str> {
    let mut reader = Reader::new(packed);
    let len = if let Ok(Token::Map(len)) = reader.token() { len } else { 0 };
    (0..len).map_while(move |_| reader.key().and_then(|key| reader.skip().map(|()| key)).ok())
}

fn may_be_cut(error: &JiterError, json: &[u8]) -> bool {
    is_early_end(error) || error.index + LONGEST_TOKEN >= json.len()
}

fn is_early_end(error: &JiterError) -> bool {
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

/// The fault is put on the record's first line: a line that was cut shows only on the next one.
fn syntax_fault(text: &Text<'_>, error: &JiterError) -> Fault {
    let (line, before) = text.position(error.index);
    let at = format!("{line}, column {}", before + 1);
    let unread = text.rest().get(error.index..).unwrap_or_default();
    let why = if is_early_end(error) {
        "the record is cut short: it has no closing }".to_owned()
    } else if error.error_type == JiterErrorType::JsonError(JsonErrorType::InvalidUnicodeCodePoint)
    {
        format!("the text at {at} is not valid UTF-8; save it as UTF-8")
    } else if unread.starts_with(b"NaN") || unread.starts_with(b"Infinity") {
        format!("JSON has no NaN or Infinity, as at {at}; write null, or put it in quotes")
    } else {
        format!("the record is not valid JSON: {} at {at}", error.error_type)
    };
    Fault::At(text.place(), why)
}

fn unexpected(text: &Text<'_>, expected: &str) -> Fault {
    let line = text.rest().split(|&byte| byte == b'\n').next().unwrap_or_default();
    let found = quoted(&String::from_utf8_lossy(&line[..line.len().min(256)]));
    Fault::At(text.place(), format!("expected {expected}, and found {found}"))
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use crate::sources::tests::{assert_refused, read};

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
