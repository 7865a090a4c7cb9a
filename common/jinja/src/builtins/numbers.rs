//! Numeric filters.

use num_bigint::BigInt;
use num_integer::Integer;
use num_traits::Signed;

use super::Table;
use crate::syntax::tree::Operator;
use crate::text::{decimal, is_space};
use crate::value::Number;
use crate::{Argument, Arguments, Result, Value, fail, limits};

pub(super) const FILTERS: Table = &[
    ("abs", |arguments| {
        let [value] = arguments.bind(["x"])?;
        value.value()?.signed(match number(&value)? {
            Number::Float(float) => float.is_sign_negative(),
            whole => whole.truncated()?.is_negative(),
        })
    }),
    ("float", |arguments| {
        let [value, default] = arguments.bind(["value", "default"])?;
        Ok(parse_float(value.value()?)?.map_or_else(|| default.or(0.0), Value::from))
    }),
    ("int", integer),
    ("round", round),
    ("filesizeformat", file_size),
];

fn number(argument: &Argument) -> Result<Number<'_>> {
    Number::of(argument.value()?).ok_or_else(|| argument.expected("a number"))
}

/// Normalizes a number's text: trims white space, removes underscores between digits, and converts
/// digits of other scripts to ASCII.
fn normalize_digits(text: &str, is_digit: fn(&u8) -> bool) -> Option<String> {
    let ascii = |c: char| if c.is_ascii() { Some(c) } else { char::from_digit(decimal(c)?, 10) };
    let text: String = text
        .trim_matches(|c| is_space(c) && !matches!(c, '\x1c'..='\x1f'))
        .chars()
        .map(ascii)
        .collect::<Option<_>>()?;
    let is_digit_at =
        |at: Option<usize>| at.and_then(|at| text.as_bytes().get(at)).is_some_and(is_digit);
    let mut underscores = text.match_indices('_').map(|(at, _)| at);
    underscores
        .all(|at| is_digit_at(at.checked_sub(1)) && is_digit_at(Some(at + 1)))
        .then(|| text.replace('_', ""))
}

/// `float(value)`, or `None` where Python refuses the type or the text.
pub fn parse_float(value: &Value) -> Result<Option<f64>> {
    match value.defined()?.as_str() {
        Some(text) => {
            Ok(normalize_digits(text, u8::is_ascii_digit).and_then(|text| text.parse().ok()))
        }
        None => Number::of(value).map(Number::to_f64).transpose(),
    }
}

/// `int(text, base)`, or `None` where Python refuses the text.
pub fn parse_whole(text: &str, base: i64) -> Option<Value> {
    Value::big(parse_integer(text, base)?).ok()
}

fn parse_integer(text: &str, base: i64) -> Option<BigInt> {
    let text = normalize_digits(text, u8::is_ascii_alphanumeric)?.to_lowercase();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let prefixed =
        [("0b", 2), ("0o", 8), ("0x", 16)].into_iter().filter(|it| base == 0 || base == it.1);
    let (digits, radix) = match prefixed
        .filter_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, radix)))
        .next()
    {
        Some(found) => found,
        None if base == 0 && !unsigned.starts_with('0') => (unsigned, 10),
        None => (unsigned, Some(base).filter(|base| (2..=36).contains(base))?),
    };
    let fits = digits.len() as u64 <= limits::INTEGER_BITS && !digits.starts_with(['+', '-']);
    let size = fits.then(|| BigInt::parse_bytes(digits.as_bytes(), radix as u32))??;
    Some(if text.starts_with('-') { -size } else { size })
}

fn integer(arguments: Arguments) -> Result {
    let [value, default, base] = arguments.bind(["value", "default", "base"])?;
    let value = value.value()?;
    let exact = match (value.as_str(), Number::of(value)) {
        (Some(text), _) => base.or(10_i64).as_i64().and_then(|base| parse_integer(text, base)),
        (_, Some(Number::Float(float))) if float.is_nan() => None,
        (_, number) => number.map(Number::truncated).transpose()?,
    };
    let whole = match exact {
        None => parse_float(value)?.and_then(|float| Number::Float(float).truncated().ok()),
        exact => exact,
    };
    whole.map_or_else(|| Ok(default.or(0_i64)), Value::big)
}

fn round(arguments: Arguments) -> Result {
    let [value, precision, method] = arguments.bind(["value", "precision", "method"])?;
    let to_whole = match method.text_or("common")? {
        "common" => return round_to_even(number(&value)?, &precision),
        "ceil" => f64::ceil,
        "floor" => f64::floor,
        _ => fail!("the method must be common, ceil or floor"),
    };
    let scale = Value::Int(10).apply(Operator::Power, &precision.or(0_i64))?;
    let scaled = match number(&value).and(value.value()?.apply(Operator::Multiply, &scale))? {
        Value::Float(float) => Value::big(Number::Float(to_whole(float)).truncated()?)?,
        whole => whole,
    };
    scaled.apply(Operator::Divide, &scale)
}

/// Python's `round`: uses the float's exact value, and rounds ties to even.
fn round_to_even(number: Number<'_>, precision: &Argument) -> Result {
    let is_none = precision.is_given() && precision.non_none().is_none();
    let digits = if is_none { 0 } else { precision.integer_or(0)?.clamp(-5000, 400) };
    let float = match number {
        Number::Float(float) if is_none => {
            return Value::big(Number::Float(float.round_ties_even()).truncated()?);
        }
        Number::Float(float) if digits >= 0 || !float.is_finite() => {
            return Ok(format!("{float:.0$}", digits.max(0) as usize)
                .parse()
                .unwrap_or(float)
                .into());
        }
        Number::Float(float) => Some(float),
        _ => None,
    };
    let (whole, unit) = (number.truncated()?, BigInt::from(10).pow((-digits).max(0) as u32));
    let (units, rest) = whole.abs().div_rem(&unit);
    let has_fraction = float.is_some_and(|float| float.fract() != 0.0);
    let rounds_up = (rest * 2, has_fraction || units.is_odd()) > (unit.clone(), false);
    let size = (units + u8::from(rounds_up)) * unit;
    match float {
        Some(float) => Ok(Number::Big(&size).to_f64()?.copysign(float).into()),
        None => Value::big(size * whole.signum()),
    }
}

fn file_size(arguments: Arguments) -> Result {
    let [value, binary] = arguments.bind(["value", "binary"])?;
    let bytes = parse_float(value.value()?)?.ok_or_else(|| value.expected("a number"))?;
    let (base, prefixes, suffix) =
        if binary.flag(false)? { (1024_f64, "KMGTPEZY", "iB") } else { (1000.0, "kMGTPEZY", "B") };
    if bytes < base {
        let unit = if bytes == 1.0 { "Byte" } else { "Bytes" };
        return Ok(format!("{} {unit}", Number::Float(bytes).truncated()?).into());
    }
    let place = (0..7).find(|place| bytes < base.powi(place + 2)).unwrap_or(7);
    let size = format!("{:.1}", base * bytes / base.powi(place + 2)).to_lowercase();
    Ok(format!("{size} {}{suffix}", &prefixes[place as usize..][..1]).into())
}
