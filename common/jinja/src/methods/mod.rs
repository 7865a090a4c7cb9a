//! The methods and attributes of values.

mod attributes;
mod bytes;
mod collections;
pub(crate) mod strings;

use crate::value::{Method, Object};
use crate::{Arguments, Result, Value, fail};

pub(crate) use collections::update;

/// Python's methods that are not supported, by the kind of value. Calling one is an error.
const UNSUPPORTED: [(&str, &str); 4] = [
    ("text", "maketrans translate"),
    ("a whole number", "as_integer_ratio conjugate from_bytes to_bytes"),
    ("a decimal number", "as_integer_ratio conjugate fromhex hex"),
    ("a set", "difference_update intersection_update symmetric_difference_update"),
];

pub fn is_unsupported_method(name: &str) -> bool {
    UNSUPPORTED.iter().any(|(_, names)| names.split(' ').any(|it| it == name))
}

fn find(value: &Value, name: &str) -> Option<Method> {
    let method = match (value, value.as_object()) {
        (Value::Dict(dict), _) => return collections::of_dict(name, dict.is_ordered),
        (Value::Str(_) | Value::Markup(_), _) if name == "encode" => Some(bytes::encode as Method),
        (_, Some(Object::Bytes(_))) => bytes::find(name),
        (Value::Str(_) | Value::Markup(_), _) => strings::find(name),
        (Value::List(_), _) => {
            collections::of_list(name).or_else(|| collections::of_sequence(name))
        }
        (Value::Tuple(_), _) | (_, Some(Object::Group(_) | Object::Range(_))) => {
            collections::of_sequence(name)
        }
        (Value::Float(_), _) if name == "is_integer" => Some(is_integer as Method),
        (Value::Int(_) | Value::Big(_), _) if name == "bit_length" => Some(bit_length as Method),
        (Value::Int(_) | Value::Big(_), _) if name == "bit_count" => Some(bit_count as Method),
        (_, Some(Object::Set(_))) => collections::of_set(name),
        (_, Some(Object::Render(object))) => object.method(name),
        (_, Some(Object::Cycler(..))) => of_cycler(name),
        _ => None,
    };
    method.or_else(|| {
        let (_, names) = UNSUPPORTED.iter().find(|(kind, _)| *kind == value.kind())?;
        names.split(' ').any(|it| it == name).then_some(unsupported as Method)
    })
}

fn unsupported(value: &Value, _: Arguments) -> Result {
    fail!("this method of {} is not supported", value.kind())
}

fn is_integer(number: &Value, arguments: Arguments) -> Result {
    arguments.bind([]).map(|[]| matches!(number, Value::Float(it) if it.fract() == 0.0).into())
}

fn bit_length(number: &Value, arguments: Arguments) -> Result {
    let [] = arguments.bind([])?;
    Ok(Value::Int(match number {
        Value::Int(small) => i64::from(u64::BITS - small.unsigned_abs().leading_zeros()),
        Value::Big(big) => big.bits() as i64,
        _ => 0,
    }))
}

fn bit_count(number: &Value, arguments: Arguments) -> Result {
    let [] = arguments.bind([])?;
    Ok(Value::Int(match number {
        Value::Int(small) => i64::from(small.unsigned_abs().count_ones()),
        Value::Big(big) => big.magnitude().count_ones() as i64,
        _ => 0,
    }))
}

fn of_cycler(name: &str) -> Option<Method> {
    fn step(cycler: &Value, arguments: Arguments, is_reset: bool) -> Result {
        let ([], Some(Object::Cycler(items, place))) = (arguments.bind([])?, cycler.as_object())
        else {
            return Ok(Value::None);
        };
        let current = place.replace(if is_reset { 0 } else { (place.get() + 1) % items.len() });
        Ok(items.get(current).filter(|_| !is_reset).unwrap_or_default())
    }
    match name {
        "next" => Some(|cycler, arguments| step(cycler, arguments, false)),
        "reset" => Some(|cycler, arguments| step(cycler, arguments, true)),
        _ => None,
    }
}
