//! The bytes of a `!!binary` scalar, as a string value.
//!
//! Values have no type for bytes, because every release must be able to read them. Bytes that are
//! UTF-8 are that text, as in Salt. Others are a marker followed by their Base64.

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::BASE64_STANDARD;

/// A noncharacter, which Unicode reserves for a program's internal use.
const MARKER: char = '\u{fdd0}';

/// The string that stands for these bytes.
pub fn to_text(bytes: Vec<u8>) -> String {
    let marked = |bytes: &[u8]| format!("{MARKER}{}", BASE64_STANDARD.encode(bytes));
    match String::from_utf8(bytes) {
        Ok(text) if text.starts_with(MARKER) => marked(text.as_bytes()),
        Ok(text) => text,
        Err(error) => marked(error.as_bytes()),
    }
}

/// The bytes that a string stands for, or `None` if it is ordinary text.
pub fn bytes_of(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.strip_prefix(MARKER)?).ok()
}

/// Decodes Base64 that may be broken into lines.
pub fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let config = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
    let engine = GeneralPurpose::new(&base64::alphabet::STANDARD, config);
    engine.decode(String::from_iter(text.split_whitespace())).ok()
}
