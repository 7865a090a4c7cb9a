//! Filters that make numbers and truth values.

use minijinja::value::ValueKind;
use minijinja::{State, Value};

use super::Filters;
use crate::template::Result;
use crate::template::arguments::bind;
use crate::template::error::fault;

pub(super) const FILTERS: Filters = &[
    ("float", |_, args| {
        let [value, default] = bind(args, ["value", "default"])?;
        Ok(float(value.value()?).map_or_else(|| default.or(0.0), Value::from))
    }),
    ("int", integer),
    ("round", round),
    ("to_bool", |_, args| {
        let [value] = bind(args, ["value"])?;
        let value = value.value()?;
        Ok(Value::from(match value.as_str() {
            Some(text) => ["yes", "1", "true"].contains(&text.to_lowercase().as_str()),
            None if value.is_number() => value.is_integer() && *value > Value::from(0),
            None => value.is_true(),
        }))
    }),
];

fn float(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::String => value.as_str()?.trim().replace('_', "").parse().ok(),
        ValueKind::Bool => Some(u8::from(value.is_true()).into()),
        _ => value.clone().try_into().ok(),
    }
}

fn integer(_: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [value, default, base] = bind(args, ["value", "default", "base"])?;
    let (value, base) = (value.value()?, base.integer_or(10)?);
    if value.is_integer() {
        return Ok(value.clone());
    }
    let prefix = match base {
        2 => "0b",
        8 => "0o",
        16 => "0x",
        3..=36 => "",
        _ => return Err(fault("the base must be from 2 to 36")),
    };
    let exact = value.as_str().and_then(|text| {
        let digits = text.trim().to_lowercase().replace('_', "");
        i128::from_str_radix(digits.strip_prefix(prefix).unwrap_or(&digits), base as u32).ok()
    });
    let cut = || float(value).filter(|number| number.is_finite()).map(|number| number as i128);
    Ok(exact.or_else(cut).map_or_else(|| default.or(0), Value::from))
}

fn round(_: &mut State<'_, '_>, args: &[Value]) -> Result {
    let [value, precision, method] = bind(args, ["value", "precision", "method"])?;
    let digits = precision.integer_or(0)?.clamp(-300, 300);
    let (number, scale) = (f64::try_from(value.value()?.clone())?, 10f64.powi(digits as i32));
    Ok(Value::from(match method.text_or("common")? {
        "common" if digits >= 0 && value.value()?.is_integer() => return Ok(value.or(())),
        // Formatting rounds the exact value, and a tie to the even digit, as Python does.
        "common" if digits >= 0 => {
            format!("{number:.0$}", digits as usize).parse().unwrap_or(number)
        }
        "common" => (number * scale).round_ties_even() / scale,
        "ceil" => (number * scale).ceil() / scale,
        "floor" => (number * scale).floor() / scale,
        _ => return Err(fault("the method must be common, ceil or floor")),
    }))
}
