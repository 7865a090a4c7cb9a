//! Decodes users' files. A byte order mark decides the encoding, and without one it is UTF-8.

use encoding_rs::{Encoding, UTF_8};

/// Bytes that are not text in their encoding.
#[derive(Debug, thiserror::Error)]
#[error("line {line} is not {encoding}")]
pub struct InvalidText {
    pub line: usize,
    pub encoding: &'static str,
}

/// Decodes a whole file, without its byte order mark.
pub fn decode(bytes: &[u8]) -> Result<String, InvalidText> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    if !is_malformed {
        return Ok(text.into_owned());
    }
    let line = match encoding == UTF_8 {
        true => bytes[..Encoding::utf8_valid_up_to(bytes)].split(|&byte| byte == b'\n').count(),
        false => text.split('\u{fffd}').next().unwrap_or_default().split('\n').count(),
    };
    Err(InvalidText { line, encoding: encoding.name() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_byte_order_mark_decides_and_an_error_names_the_line() {
        let marked = "\u{feff}a\né";
        let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        for bytes in
            [marked.into(), "a\né".into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
        {
            let bytes: Vec<u8> = bytes;
            assert_eq!(decode(&bytes).unwrap(), "a\né");
            let error = decode(&bytes[..bytes.len() - 1]).unwrap_err();
            assert!(error.to_string().starts_with("line 2 is not UTF-"), "{error}");
        }
    }
}
