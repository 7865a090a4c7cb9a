//! `str.encode`, and the methods of bytes.

use super::Method;
use crate::{Arguments, Result, Value, fail, spend};

/// The encodings in which a byte is a code point, by their highest one.
const ASCII: u8 = 0x7f;
const LATIN_1: u8 = 0xff;

pub(super) fn find(name: &str) -> Option<Method> {
    match name {
        "decode" => Some(decode),
        "hex" => Some(|bytes, arguments| {
            let ([], bytes) = (arguments.bind([])?, bytes.as_bytes().unwrap_or_default());
            Ok(crate::text::hex(bytes).into())
        }),
        _ => None,
    }
}

/// Returns the encoding's highest code point, or `None` for UTF-8, and the error handler.
fn options(arguments: Arguments) -> Result<(Option<u8>, String)> {
    let [encoding, errors] = arguments.bind(["encoding", "errors"])?;
    let highest = match encoding.text_or("utf-8")?.to_lowercase().replace(['-', '_'], "").as_str() {
        "utf8" => None,
        "ascii" | "usascii" => Some(ASCII),
        "latin1" | "iso88591" => Some(LATIN_1),
        _ => fail!("the only encodings are UTF-8, ASCII and Latin-1"),
    };
    Ok((highest, errors.text_or("strict")?.to_owned()))
}

/// What takes the place of input that the encoding does not have.
fn substitute<T>(errors: &str, replacement: T) -> Result<Option<T>> {
    match errors {
        "ignore" => Ok(None),
        "replace" => Ok(Some(replacement)),
        "strict" => fail!("the encoding does not fit the text"),
        _ => fail!("`errors` must be strict, ignore or replace"),
    }
}

pub(super) fn encode(text: &Value, arguments: Arguments) -> Result {
    let (text, (highest, errors)) = (text.as_str().unwrap_or_default(), options(arguments)?);
    let Some(highest) = highest else { return Ok(Value::bytes(text.as_bytes())) };
    let mut bytes = Vec::new();
    for c in text.chars() {
        match u8::try_from(c) {
            Ok(byte) if byte <= highest => bytes.push(byte),
            _ => bytes.extend(substitute(&errors, b'?')?),
        }
    }
    Ok(Value::bytes(bytes))
}

fn decode(bytes: &Value, arguments: Arguments) -> Result {
    let (bytes, (highest, errors)) = (bytes.as_bytes().unwrap_or_default(), options(arguments)?);
    spend(bytes.len())?;
    let (mut text, invalid) = (String::new(), || substitute(&errors, char::REPLACEMENT_CHARACTER));
    if let Some(highest) = highest {
        for &byte in bytes {
            text.extend(if byte <= highest { Some(char::from(byte)) } else { invalid()? });
        }
    } else {
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(if chunk.invalid().is_empty() { None } else { invalid()? });
        }
    }
    Ok(text.into())
}
