//! A value as JSON text.
//!
//! [`parse`] and `Display` are for the JSON of users and other programs, in which an integer may
//! have any number of digits and every key is text.
//!
//! [`encode`] and [`decode`] are for the JSON that Brine sends and stores, and they lose nothing. A key
//! that is not text, and a number that is not [plain](super::Number::is_plain), is written as its
//! text in quotes with one space after it: `{"80" :"18446744073709551616" }`. There is no other
//! space between tokens. Any JSON parser, such as that of release 0.1.0, reads them as text.

use std::borrow::Cow;
use std::fmt;

use jiter::{Jiter, JiterError, Peek};

use super::{Key, Map, Value};
use crate::limits;

/// Allows for the return or event that wraps a user's value.
const DEPTH: usize = 2 * limits::DEPTH;

const MARK: u8 = b' ';

/// A JSON syntax error. It quotes no value. Lines and columns count from 1.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{problem} at line {line} column {column}")]
pub struct JsonError {
    pub problem: String,
    pub line: usize,
    pub column: usize,
}

pub fn parse(json: impl AsRef<[u8]>) -> Result<Value, JsonError> {
    Reader::read(json.as_ref(), Form::Standard)
}

pub fn decode(json: impl AsRef<[u8]>) -> Result<Value, JsonError> {
    Reader::read(json.as_ref(), Form::Marked)
}

/// Like [`decode`], but `None` unless the JSON is a valid map.
pub fn decode_map(json: impl AsRef<[u8]>) -> Option<Map> {
    if let Value::Object(entries) = decode(json).ok()? { Some(entries) } else { None }
}

pub fn encode(value: &Value) -> String {
    collect_json(|json| write(json, value, Form::Marked))
}

pub fn encode_map<'a>(entries: impl IntoIterator<Item = (&'a Key, &'a Value)>) -> String {
    collect_json(|json| write_map(json, entries, Form::Marked))
}

/// Converts Brine's lossless JSON to standard JSON, for display.
pub fn standard(json: &str) -> Cow<'_, str> {
    let value = json.contains("\" ").then(|| decode(json).ok()).flatten();
    value.map_or(json.into(), |value| value.to_string().into())
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&collect_json(|json| write(json, self, Form::Standard)))
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&encode(self))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Standard,
    Marked,
}

fn collect_json(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut json = Vec::with_capacity(64);
    write(&mut json);
    String::from_utf8(json).expect("JSON is written as UTF-8")
}

fn write(json: &mut Vec<u8>, value: &Value, form: Form) {
    match value {
        Value::Object(entries) => write_map(json, entries, form),
        Value::Array(members) => {
            json.push(b'[');
            for (index, member) in members.iter().enumerate() {
                json.extend((index > 0).then_some(b','));
                write(json, member, form);
            }
            json.push(b']');
        }
        Value::Number(wide) if form == Form::Standard && !wide.is_plain() && !wide.is_f64() => {
            json.extend(wide.to_string().bytes());
        }
        scalar => write_scalar(json, scalar, form == Form::Marked && !scalar.is_plain()),
    }
}

fn write_map<'a>(
    json: &mut Vec<u8>,
    entries: impl IntoIterator<Item = (&'a Key, &'a Value)>,
    form: Form,
) {
    json.push(b'{');
    for (index, (key, value)) in entries.into_iter().enumerate() {
        json.extend((index > 0).then_some(b','));
        write_scalar(json, key, form == Form::Marked && !key.is_text());
        json.push(b':');
        write(json, value, form);
    }
    json.push(b'}');
}

pub(crate) fn write_scalar(json: &mut Vec<u8>, scalar: impl serde::Serialize, is_marked: bool) {
    serde_json::to_writer(&mut *json, &scalar).expect("a scalar is JSON");
    json.extend(is_marked.then_some(MARK));
}

struct Reader<'a> {
    json: &'a [u8],
    tokens: Jiter<'a>,
    form: Form,
}

/// A message and its byte offset.
struct ParseError(String, usize);

impl From<JiterError> for ParseError {
    fn from(error: JiterError) -> Self {
        Self(error.error_type.to_string(), error.index)
    }
}

impl Reader<'_> {
    fn read(json: &[u8], form: Form) -> Result<Value, JsonError> {
        let mut reader = Reader { json, tokens: Jiter::new(json), form };
        reader.document().map_err(|ParseError(problem, offset)| {
            let place = reader.tokens.error_position(offset);
            JsonError { problem, line: place.line, column: place.column }
        })
    }

    fn document(&mut self) -> Result<Value, ParseError> {
        let first = self.tokens.peek()?;
        let value = self.value(first, DEPTH)?;
        self.tokens.finish()?;
        Ok(value)
    }

    fn value(&mut self, kind: Peek, levels: usize) -> Result<Value, ParseError> {
        let start = self.tokens.current_index();
        Ok(match kind {
            Peek::Null => self.tokens.known_null()?.into(),
            Peek::True | Peek::False => self.tokens.known_bool(kind)?.into(),
            Peek::String => {
                let text = self.tokens.known_str()?.to_owned();
                match self.is_marked(self.tokens.current_index()) {
                    true => Key::from_scalar_text(text).to_value(),
                    false => text.into(),
                }
            }
            Peek::Array | Peek::Object if levels == 0 => {
                return Err(ParseError(format!("nested deeper than {DEPTH} levels"), start));
            }
            Peek::Array => {
                let (mut members, mut next) = (Vec::new(), self.tokens.known_array()?);
                while let Some(kind) = next {
                    members.push(self.value(kind, levels - 1)?);
                    next = self.tokens.array_step()?;
                }
                Value::Array(members)
            }
            Peek::Object => self.map(levels - 1)?.into(),
            _ => {
                let digits = String::from_utf8_lossy(self.tokens.known_number_bytes(kind)?);
                Value::Number(
                    digits.parse().or(Err(ParseError("number out of range".into(), start)))?,
                )
            }
        })
    }

    fn map(&mut self, levels: usize) -> Result<Map, ParseError> {
        let (mut entries, mut next) = (Map::new(), self.tokens.known_object()?.map(String::from));
        while let Some(text) = next {
            let before_colon = self.tokens.current_index() - 2;
            let key = if self.is_marked(before_colon) {
                Key::from_scalar_text(text)
            } else {
                text.into()
            };
            let kind = self.tokens.peek()?;
            entries.insert(key, self.value(kind, levels)?);
            next = self.tokens.next_key()?.map(String::from);
        }
        Ok(entries)
    }

    fn is_marked(&self, offset: usize) -> bool {
        self.form == Form::Marked && self.json.get(offset) == Some(&MARK)
    }
}
