//! The encoding of grains in a chunk: the subset of MessagePack that JSON can also represent.
//!
//! [`Reader`] walks the bytes without building a tree, which makes validating and indexing a
//! million records cheap.
//!
//! A non-string key, or a number that is not [plain](crate::value::Number::is_plain), is packed as
//! text in MessagePack's `str 32` form, which short strings never use otherwise. [`Reader::token`]
//! returns that text, and [`Reader::value`] the original key or number.

use rmp::Marker;

use crate::value::{Key, Map, Value};
use crate::{codec, limits};

/// Why packed grains are invalid.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PackedError {
    #[error("the grains are not well-formed")]
    Malformed,
    #[error("values are nested more than {max} levels deep", max = limits::DEPTH)]
    TooDeep,
    #[error("the key {0:?} is given twice")]
    RepeatedKey(String),
}

/// One scalar, or the start of a container. A map is followed by a `Text` and a value for each of
/// its entries, and a list by its members.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Token<'a> {
    Null,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Text(&'a str),
    List(u32),
    Map(u32),
}

/// A position in packed grains. Copy it to read the same value twice.
#[derive(Debug, Clone, Copy)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn token(&mut self) -> Result<Token<'a>, PackedError> {
        Ok(match Marker::from_u8(u8::from_be_bytes(self.array()?)) {
            Marker::FixStr(len) => self.text(len.into())?,
            Marker::Str8 => self.length::<1>().and_then(|len| self.text(len))?,
            Marker::Str16 => self.length::<2>().and_then(|len| self.text(len))?,
            Marker::Str32 => self.length::<4>().and_then(|len| self.text(len))?,
            Marker::FixMap(len) => Token::Map(len.into()),
            Marker::Map16 => Token::Map(self.length::<2>()?),
            Marker::Map32 => Token::Map(self.length::<4>()?),
            Marker::FixArray(len) => Token::List(len.into()),
            Marker::Array16 => Token::List(self.length::<2>()?),
            Marker::Array32 => Token::List(self.length::<4>()?),
            Marker::Null => Token::Null,
            Marker::True => Token::Bool(true),
            Marker::False => Token::Bool(false),
            Marker::FixPos(n) => Token::Unsigned(n.into()),
            Marker::U8 => Token::Unsigned(self.length::<1>()?.into()),
            Marker::U16 => Token::Unsigned(self.length::<2>()?.into()),
            Marker::U32 => Token::Unsigned(self.length::<4>()?.into()),
            Marker::U64 => Token::Unsigned(u64::from_be_bytes(self.array()?)),
            Marker::FixNeg(n) => Token::Signed(n.into()),
            Marker::I8 => Token::Signed(i8::from_be_bytes(self.array()?).into()),
            Marker::I16 => Token::Signed(i16::from_be_bytes(self.array()?).into()),
            Marker::I32 => Token::Signed(i32::from_be_bytes(self.array()?).into()),
            Marker::I64 => Token::Signed(i64::from_be_bytes(self.array()?)),
            Marker::F64 => match f64::from_be_bytes(self.array()?) {
                float if float.is_finite() => Token::Float(float),
                _ => return Err(PackedError::Malformed),
            },
            _ => return Err(PackedError::Malformed),
        })
    }

    /// Reads the key of a map's next entry.
    #[inline]
    pub fn key(&mut self) -> Result<&'a str, PackedError> {
        match self.token()? {
            Token::Text(key) => Ok(key),
            _ => Err(PackedError::Malformed),
        }
    }

    /// Skips one whole value.
    pub fn skip(&mut self) -> Result<(), PackedError> {
        let mut left = 1u64;
        while left > 0 {
            left -= 1;
            match self.token()? {
                Token::List(len) => left += u64::from(len),
                Token::Map(len) => left += 2 * u64::from(len),
                _ => {}
            }
        }
        Ok(())
    }

    /// Skips one whole value and returns its bytes. Unlike [`skip`](Self::skip), it does not check
    /// that short texts are UTF-8.
    #[inline]
    pub fn packed_value(&mut self) -> Result<&'a [u8], PackedError> {
        let (start, mut left) = (self.0, 1u64);
        while left > 0 {
            left -= 1;
            if let [marker @ 0xa0..=0xbf, rest @ ..] = self.0 {
                self.0 = rest.get(usize::from(marker & 0x1f)..).ok_or(PackedError::Malformed)?;
                continue;
            }
            match self.token()? {
                Token::List(len) => left += u64::from(len),
                Token::Map(len) => left += 2 * u64::from(len),
                _ => {}
            }
        }
        Ok(&start[..start.len() - self.0.len()])
    }

    /// Reads one whole value into a tree.
    pub fn value(&mut self) -> Result<Value, PackedError> {
        self.value_within(limits::DEPTH)
    }

    /// Whether the next token is a non-string key or a number that was packed as text.
    pub fn is_at_scalar_text(&self) -> bool {
        matches!(self.0, [marker, 0, 0, ..] if *marker == Marker::Str32.to_u8())
    }

    fn typed_key(&mut self) -> Result<Key, PackedError> {
        let (is_scalar, text) = (self.is_at_scalar_text(), self.key()?.to_owned());
        Ok(if is_scalar { Key::from_scalar_text(text) } else { text.into() })
    }

    fn value_within(&mut self, levels: usize) -> Result<Value, PackedError> {
        if self.is_at_scalar_text() {
            return Ok(self.typed_key()?.to_value());
        }
        Ok(match self.token()? {
            Token::Null => Value::Null,
            Token::Bool(flag) => flag.into(),
            Token::Unsigned(n) => n.into(),
            Token::Signed(n) => n.into(),
            Token::Float(n) => n.into(),
            Token::Text(text) => text.into(),
            Token::List(_) | Token::Map(_) if levels == 0 => return Err(PackedError::TooDeep),
            Token::List(len) => {
                (0..len).map(|_| self.value_within(levels - 1)).collect::<Result<_, _>>()?
            }
            Token::Map(len) => Value::Object(
                (0..len)
                    .map(|_| Ok((self.typed_key()?, self.value_within(levels - 1)?)))
                    .collect::<Result<_, _>>()?,
            ),
        })
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], PackedError> {
        let (head, rest) = self.0.split_first_chunk().ok_or(PackedError::Malformed)?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    fn length<const N: usize>(&mut self) -> Result<u32, PackedError> {
        Ok(self.array::<N>()?.iter().fold(0, |sum, &byte| sum << 8 | u32::from(byte)))
    }

    #[inline]
    fn text(&mut self, len: u32) -> Result<Token<'a>, PackedError> {
        let (head, rest) = self.0.split_at_checked(len as usize).ok_or(PackedError::Malformed)?;
        self.0 = rest;
        str::from_utf8(head).map(Token::Text).map_err(|_| PackedError::Malformed)
    }
}

/// Packs a tree of grains.
pub fn pack(grains: &Map) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    write_map(&mut bytes, grains);
    bytes
}

pub fn pack_value(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_value(&mut bytes, value);
    bytes
}

const INFALLIBLE: &str = "a vector takes any bytes";

fn write_value(bytes: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Object(entries) => write_map(bytes, entries),
        Value::Array(members) => {
            rmp::encode::write_array_len(bytes, members.len() as u32).expect(INFALLIBLE);
            members.iter().for_each(|member| write_value(bytes, member));
        }
        Value::Number(number) if !number.is_plain() => {
            write_scalar_text(bytes, &number.to_string())
        }
        scalar => codec::encode_into(bytes, scalar),
    }
}

fn write_map(bytes: &mut Vec<u8>, entries: &Map) {
    rmp::encode::write_map_len(bytes, entries.len() as u32).expect(INFALLIBLE);
    for (key, value) in entries {
        match key.is_text() {
            true => codec::encode_into(bytes, key),
            false => write_scalar_text(bytes, key),
        }
        write_value(bytes, value);
    }
}

fn write_scalar_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.push(Marker::Str32.to_u8());
    bytes.extend((text.len() as u32).to_be_bytes());
    bytes.extend(text.bytes());
}

/// Checks that `bytes` are exactly one map, within the depth limit, with no duplicate keys at any
/// level.
pub fn check(bytes: &[u8]) -> Result<(), PackedError> {
    check_with(bytes, &mut Vec::with_capacity(16))
}

/// Like [`check`], with scratch space that the caller reuses between records.
pub(crate) fn check_with<'a>(bytes: &'a [u8], keys: &mut Vec<&'a str>) -> Result<(), PackedError> {
    let mut reader = Reader(bytes);
    let Token::Map(len) = reader.token()? else { return Err(PackedError::Malformed) };
    check_map(&mut reader, len, limits::DEPTH - 1, keys)?;
    if reader.0.is_empty() { Ok(()) } else { Err(PackedError::Malformed) }
}

fn check_value<'a>(
    reader: &mut Reader<'a>,
    levels: usize,
    keys: &mut Vec<&'a str>,
) -> Result<(), PackedError> {
    match reader.token()? {
        Token::List(_) | Token::Map(_) if levels == 0 => Err(PackedError::TooDeep),
        Token::List(len) => (0..len).try_for_each(|_| check_value(reader, levels - 1, keys)),
        Token::Map(len) => check_map(reader, len, levels - 1, keys),
        _ => Ok(()),
    }
}

fn check_map<'a>(
    reader: &mut Reader<'a>,
    len: u32,
    levels: usize,
    keys: &mut Vec<&'a str>,
) -> Result<(), PackedError> {
    let outer = keys.len();
    for _ in 0..len {
        keys.push(reader.key()?);
        check_value(reader, levels, keys)?;
    }
    let own = &mut keys[outer..];
    own.sort_unstable_by(|a, b| a.len().cmp(&b.len()).then_with(|| a.cmp(b)));
    if let Some(pair) = own.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(PackedError::RepeatedKey(pair[0].to_owned()));
    }
    keys.truncate(outer);
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::value::json;

    use super::*;

    fn packed(value: &Value) -> Vec<u8> {
        pack(value.as_object().unwrap())
    }

    #[test]
    fn every_kind_of_value_reads_back_in_order() {
        let grains = json!({
            "z": null, "flag": true, "whole": 2.0, "long": "x".repeat(70_000),
            "numbers": [0, 200, 70_000, u64::MAX, -1, -200, -70_000, i64::MIN],
            "a": {"wide": (0..20).collect::<Vec<_>>(), "empty": {}},
        });
        let bytes = packed(&grains);
        assert_eq!(check(&bytes), Ok(()));
        assert_eq!(Reader::new(&bytes).value().unwrap().to_string(), grains.to_string());
        let mut reader = Reader::new(&bytes);
        reader.skip().unwrap();
        assert!(reader.token().is_err());
    }

    #[test]
    fn nesting_stops_at_64_levels() {
        let nested = |levels| (0..levels).fold(json!(1), |inner, _| json!({"a": inner}));
        assert_eq!(check(&packed(&nested(64))), Ok(()));
        assert_eq!(check(&packed(&nested(65))), Err(PackedError::TooDeep));
    }

    #[test]
    fn a_repeated_key_is_named() {
        let twice = b"\x83\xa1a\x01\xa1b\x81\xa1a\x01\xa1b\x02";
        assert_eq!(check(twice), Err(PackedError::RepeatedKey("b".into())));
    }

    #[test]
    fn cut_or_padded_bytes_are_refused() {
        let bytes = packed(&json!({"a": ["bc", 1.5], "d": {"e": 300}}));
        for end in 0..bytes.len() {
            assert_eq!(check(&bytes[..end]), Err(PackedError::Malformed));
        }
        assert_eq!(check(&[&bytes[..], &[0]].concat()), Err(PackedError::Malformed));
    }
}
