//! An integer of any size, or a float.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone)]
pub struct Number(Kind);

#[derive(Debug, Clone, PartialEq)]
enum Kind {
    Unsigned(u64),
    /// Always below zero.
    Negative(i64),
    /// The decimal digits of an integer beyond 64 bits, after any `-`.
    Wide(Box<str>),
    Float(f64),
}

/// The text is not a number in JSON's syntax, nor `.inf`, `-.inf` or `.nan`.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not a number")]
pub struct NotANumber;

impl Number {
    pub fn is_f64(&self) -> bool {
        matches!(self.0, Kind::Float(_))
    }

    /// Whether it is a finite float or an integer of up to 64 bits.
    pub fn is_plain(&self) -> bool {
        match self.0 {
            Kind::Wide(_) => false,
            Kind::Float(number) => number.is_finite(),
            _ => true,
        }
    }

    pub fn as_u64(&self) -> Option<u64> {
        if let Kind::Unsigned(number) = self.0 { Some(number) } else { None }
    }

    pub fn as_i64(&self) -> Option<i64> {
        match self.0 {
            Kind::Unsigned(number) => number.try_into().ok(),
            Kind::Negative(number) => Some(number),
            _ => None,
        }
    }

    /// The nearest float.
    pub fn as_f64(&self) -> f64 {
        match &self.0 {
            Kind::Unsigned(number) => *number as f64,
            Kind::Negative(number) => *number as f64,
            Kind::Wide(digits) => digits.parse().expect("digits are a float"),
            Kind::Float(number) => *number,
        }
    }

    /// Orders numerically. Integers that round to the same float are compared by their digits.
    pub(super) fn compare(&self, other: &Self) -> Ordering {
        self.as_f64().total_cmp(&other.as_f64()).then_with(|| {
            let [own, other] = [self, other].map(Self::to_string);
            let order = (own.len(), &own).cmp(&(other.len(), &other));
            if own.starts_with('-') { order.reverse() } else { order }
        })
    }
}

/// NaN equals itself, so that data containing it does not appear to have changed.
impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        let is_nan = |number: &Self| matches!(number.0, Kind::Float(float) if float.is_nan());
        self.0 == other.0 || is_nan(self) && is_nan(other)
    }
}

impl From<u64> for Number {
    fn from(number: u64) -> Self {
        Self(Kind::Unsigned(number))
    }
}

impl From<i64> for Number {
    fn from(number: i64) -> Self {
        Self(number.try_into().map_or(Kind::Negative(number), Kind::Unsigned))
    }
}

impl From<f64> for Number {
    fn from(number: f64) -> Self {
        Self(Kind::Float(number))
    }
}

macro_rules! widen {
    ($($from:ty as $to:ty),*) => {$(
        impl From<$from> for Number {
            fn from(number: $from) -> Self {
                (number as $to).into()
            }
        }
    )*};
}
widen!(u8 as u64, u16 as u64, u32 as u64, usize as u64, i8 as i64, i16 as i64, i32 as i64);

impl FromStr for Number {
    type Err = NotANumber;

    fn from_str(text: &str) -> Result<Self, NotANumber> {
        let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
        Ok(match (text, digits) {
            (".inf", _) => f64::INFINITY.into(),
            ("-.inf", _) => f64::NEG_INFINITY.into(),
            (".nan", _) => f64::NAN.into(),
            (_, [b'0'] | [b'1'..=b'9', ..]) if digits.iter().all(u8::is_ascii_digit) => {
                let narrow = text.parse::<u64>().map(Self::from);
                let narrow = narrow.or_else(|_| text.parse::<i64>().map(Self::from));
                narrow.unwrap_or_else(|_| Self(Kind::Wide(text.into())))
            }
            _ => serde_json::from_str::<f64>(text).or(Err(NotANumber))?.into(),
        })
    }
}

/// The inverse of [`FromStr`].
impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Unsigned(number) => number.fmt(f),
            Kind::Negative(number) => number.fmt(f),
            Kind::Wide(digits) => f.pad(digits),
            Kind::Float(number) => match serde_json::Number::from_f64(*number) {
                Some(finite) => finite.fmt(f),
                None if number.is_nan() => f.pad(".nan"),
                None => f.pad(if *number < 0.0 { "-.inf" } else { ".inf" }),
            },
        }
    }
}
