//! SQL's values, and the forms in which a cell is compared.

use std::borrow::Cow;
use std::cmp::Ordering;

use brine_index::Cell;
use brine_wire::types::packed::Token;
use brine_wire::value::Value;
use rusqlite::types::{Assign, ToSql, ValueRef};

/// The first byte of a sort key, for the class of values that comes first and second.
const FIRST: u8 = 1;
const SECOND: u8 = 2;
const BLOB: u8 = 3;

/// A sort key has its class, a float, an integer that orders what floats cannot, and then the text.
const KEY_HEADER: usize = 17;

/// A value as SQLite sees it. A boolean is 0 or 1, and a list or a map is JSON.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Datum<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
}

/// A conversion that makes SQLite's comparison of two values the one that a query means.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    Raw,
    /// For equality with text: a number as its shortest text.
    Text,
    /// For arithmetic, `<` and `>`: the number, or NULL.
    Number,
    /// For equality with a number: the number, or else the value, which equals no number.
    NumberOrRaw,
    /// Like `NumberOrRaw`, with the texts `true` and `false` as 1 and 0.
    Boolean,
    /// A sort key that has numbers before other text. Equal keys have equal `Text`.
    Ascending,
    /// A sort key that has numbers after other text, so that they lead in descending order.
    Descending,
}

impl Form {
    pub(crate) const CONVERSIONS: [Self; 6] = [
        Self::Text,
        Self::Number,
        Self::NumberOrRaw,
        Self::Boolean,
        Self::Ascending,
        Self::Descending,
    ];

    /// The SQL function that converts to this form.
    pub(crate) fn function(self) -> &'static str {
        match self {
            Self::Raw => "brine_raw",
            Self::Text => "brine_text",
            Self::Number => "brine_number",
            Self::NumberOrRaw => "brine_number_or_raw",
            Self::Boolean => "brine_boolean",
            Self::Ascending => "brine_ascending",
            Self::Descending => "brine_descending",
        }
    }

    #[inline]
    pub(crate) fn of(self, datum: Datum<'_>) -> Datum<'_> {
        match (self, datum) {
            (Self::Raw, datum) | (_, datum @ Datum::Null) => datum,
            (Self::Text, datum @ (Datum::Text(_) | Datum::Blob(_))) => datum,
            (Self::Text, number) => Datum::Text(number.text().into_owned().into()),
            (Self::Number, datum) => datum.number().unwrap_or(Datum::Null),
            (Self::Boolean, Datum::Text(text)) if boolean(&text).is_some() => {
                Datum::Integer((boolean(&text) == Some(true)).into())
            }
            (Self::NumberOrRaw | Self::Boolean, datum) => datum.number().unwrap_or(datum),
            (Self::Ascending, datum) => datum.sort_key(FIRST, SECOND),
            (Self::Descending, datum) => datum.sort_key(SECOND, FIRST),
        }
    }
}

pub(crate) fn boolean(text: &str) -> Option<bool> {
    let is_true = text.eq_ignore_ascii_case("true");
    (is_true || text.eq_ignore_ascii_case("false")).then_some(is_true)
}

/// Reads a decimal number, with nothing but spaces around it.
#[inline]
pub(crate) fn parse_number(text: &str) -> Option<Datum<'static>> {
    let text = text.trim_ascii();
    match text.parse() {
        Ok(integer) => Some(Datum::Integer(integer)),
        Err(_) => text.parse().ok().filter(|real: &f64| real.is_finite()).map(Datum::Real),
    }
}

/// Whether text such as `3.0.9`, `v1.2` or `1:9.2p1` has dotted numbers, which text order ranks
/// wrongly. A number has not, nor has a date such as `2024.06.01` or a prefix such as `10.0.`.
pub(crate) fn is_version(text: &str) -> bool {
    let Some((first, rest)) = text.split_once('.') else { return false };
    let major = first.split_once(':').map_or(first, |(_, after_epoch)| after_epoch);
    let major = major.strip_prefix('v').unwrap_or(major);
    (1..4).contains(&major.len())
        && major.bytes().all(|it| it.is_ascii_digit())
        && rest.starts_with(|it: char| it.is_ascii_digit())
        && !rest.ends_with('.')
        && !text.contains(' ')
        && parse_number(text).is_none()
}

impl<'a> Datum<'a> {
    #[inline]
    pub(crate) fn of_cell(cell: Option<Cell<'a>>) -> Self {
        let Some(cell) = cell else { return Self::Null };
        match cell.token() {
            Token::Null => Self::Null,
            Token::Bool(flag) => Self::Integer(flag.into()),
            Token::Unsigned(n) => {
                n.try_into().map_or_else(|_| Self::Text(n.to_string().into()), Self::Integer)
            }
            Token::Signed(n) => Self::Integer(n),
            Token::Float(n) => Self::Real(n),
            Token::Text(text) => Self::Text(text.into()),
            Token::List(_) | Token::Map(_) => Self::Text(cell.value().to_string().into()),
        }
    }

    /// Returns the value that a sort key was made from. Text becomes a number if that loses nothing.
    pub(crate) fn of_sort_key(key: &'a [u8]) -> Self {
        let bytes = key.get(KEY_HEADER..).unwrap_or_default();
        if key.first() == Some(&BLOB) {
            return Self::Blob(bytes.into());
        }
        let text = String::from_utf8_lossy(bytes);
        parse_number(&text).filter(|number| number.text() == text).unwrap_or(Self::Text(text))
    }

    #[inline]
    pub(crate) fn number(&self) -> Option<Datum<'static>> {
        match self {
            Self::Integer(n) => Some(Datum::Integer(*n)),
            Self::Real(n) => Some(Datum::Real(*n)),
            Self::Text(text) => parse_number(text),
            Self::Null | Self::Blob(_) => None,
        }
    }

    /// Equal numbers have the same text.
    pub(crate) fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Null => "".into(),
            Self::Integer(n) => n.to_string().into(),
            Self::Real(n) if n.fract() == 0.0 && n.abs() < 1e30 => (*n as i128).to_string().into(),
            Self::Real(n) => n.to_string().into(),
            Self::Text(text) => Cow::Borrowed(text),
            Self::Blob(bytes) => String::from_utf8_lossy(bytes),
        }
    }

    /// An empty cell is a missing value, and not a malformed number.
    pub(crate) fn is_missing(&self) -> bool {
        matches!(self, Self::Null) || matches!(self, Self::Text(text) if text.trim().is_empty())
    }

    /// Compares two numbers or two texts, as SQLite does.
    pub(crate) fn compare(&self, other: &Datum<'_>) -> Option<Ordering> {
        match (self, other) {
            (Self::Text(one), Datum::Text(other)) => Some(str::cmp(one, other)),
            _ => self.magnitude()?.partial_cmp(&other.magnitude()?),
        }
    }

    pub(crate) fn into_owned(self) -> Datum<'static> {
        match self {
            Self::Null => Datum::Null,
            Self::Integer(n) => Datum::Integer(n),
            Self::Real(n) => Datum::Real(n),
            Self::Text(text) => Datum::Text(text.into_owned().into()),
            Self::Blob(bytes) => Datum::Blob(bytes.into_owned().into()),
        }
    }

    /// A blob becomes hexadecimal text.
    pub(crate) fn into_value(self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Integer(n) => n.into(),
            Self::Real(n) => n.into(),
            Self::Text(text) => Value::String(text.into_owned()),
            Self::Blob(bytes) => {
                Value::String(bytes.iter().map(|it| format!("{it:02X}")).collect())
            }
        }
    }

    fn magnitude(&self) -> Option<(f64, i64)> {
        match *self {
            Self::Integer(n) => Some((n as f64, n)),
            // Adding zero turns -0 into 0.
            Self::Real(n) => Some((n + 0.0, n as i64)),
            _ => None,
        }
    }

    fn sort_key(&self, number_class: u8, text_class: u8) -> Datum<'static> {
        const SIGN: u64 = 1 << 63;
        let text = self.text();
        let (class, bytes) = match self {
            Self::Blob(bytes) => (BLOB, &**bytes),
            _ => (text_class, text.as_bytes()),
        };
        let mut key = Vec::with_capacity(KEY_HEADER + bytes.len());
        if let Some((real, integer)) = self.number().and_then(|number| number.magnitude()) {
            let bits = if real < 0.0 { !real.to_bits() } else { real.to_bits() | SIGN };
            key.push(number_class);
            key.extend(bits.to_be_bytes());
            key.extend((integer as u64 ^ SIGN).to_be_bytes());
        } else {
            key.push(class);
            key.resize(KEY_HEADER, 0);
        }
        key.extend(bytes);
        Datum::Blob(key.into())
    }
}

impl<'a> From<ValueRef<'a>> for Datum<'a> {
    #[inline]
    fn from(value: ValueRef<'a>) -> Self {
        match value {
            ValueRef::Null => Self::Null,
            ValueRef::Integer(n) => Self::Integer(n),
            ValueRef::Real(n) => Self::Real(n),
            ValueRef::Text(bytes) => Self::Text(String::from_utf8_lossy(bytes)),
            ValueRef::Blob(bytes) => Self::Blob(bytes.into()),
        }
    }
}

impl ToSql for Datum<'_> {
    #[inline]
    fn to_sql(&self, target: Assign) -> rusqlite::Result<()> {
        let value = match self {
            Self::Null => ValueRef::Null,
            Self::Integer(n) => ValueRef::Integer(*n),
            Self::Real(n) => ValueRef::Real(*n),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
            Self::Blob(bytes) => ValueRef::Blob(bytes),
        };
        value.to_sql(target)
    }
}
