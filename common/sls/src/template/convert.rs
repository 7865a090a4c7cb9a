//! Converts between template values and Brine's values.

use brine_jinja::{Dict, Error, Result, Value, fail, nested, spend};
use brine_runtime::yaml::binary;
use brine_wire::limits::DEPTH;
use brine_wire::value::{Key, Map, Number, Value as Data};

/// The estimated size of a value in memory, without its text.
const VALUE_BYTES: usize = 64;

/// How the `yaml` filter orders a map's keys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Insertion,
    Sorted,
}

pub(super) fn from_data(data: &Data, order: Order) -> Value {
    match data {
        Data::Null => Value::None,
        Data::Bool(flag) => (*flag).into(),
        Data::Number(number) if number.is_f64() => number.as_f64().into(),
        Data::Number(number) => number.as_i64().map(Value::Int).unwrap_or_else(|| {
            let big = number.to_string().parse().ok().and_then(|big| Value::big(big).ok());
            big.unwrap_or_else(|| Value::Undefined("a number of more than 4300 digits".into()))
        }),
        Data::String(text) => {
            binary::bytes_of(text).map_or_else(|| text.as_str().into(), Value::bytes)
        }
        Data::Array(members) => {
            Value::list(members.iter().map(|it| from_data(it, order)).collect())
        }
        Data::Object(entries) => from_map(entries, order),
    }
}

pub(super) fn from_map(entries: &Map, order: Order) -> Value {
    let key = |key: &Key| {
        if key.is_text() { key.as_str().into() } else { from_data(&key.to_value(), order) }
    };
    let entries = entries.iter().map(|(name, value)| (key(name), from_data(value, order)));
    let dict = Dict::new(entries, order == Order::Insertion);
    dict.map_or_else(
        |_| Value::Undefined("a map with a key of more than 4300 digits".into()),
        Value::from,
    )
}

/// Like [`from_data`], but charges the data to the render's budget.
pub(super) fn from_data_metered(data: &Data, order: Order) -> Result {
    spend(brine_runtime::output::LargeMap::entry_bytes("", data)).map(|()| from_data(data, order))
}

pub(super) fn to_data(value: &Value) -> Result<Data> {
    to_data_within(value, DEPTH)
}

fn to_data_within(value: &Value, levels: usize) -> Result<Data> {
    spend(VALUE_BYTES + value.as_str().map_or(0, str::len))?;
    let inner = |value: &Value| to_data_within(value, levels - 1);
    Ok(match value.defined()? {
        Value::None => Data::Null,
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) => (*number).into(),
        Value::Big(number) => {
            number.to_string().parse::<Number>().map_err(|why| Error::new(why.to_string()))?.into()
        }
        Value::Float(number) => (*number).into(),
        Value::Str(text) | Value::Markup(text) => (**text).into(),
        _ if let Some(bytes) = value.as_bytes() => {
            spend(bytes.len()).map(|()| binary::to_text(bytes.to_vec()).into())?
        }
        _ if !value.is_iterable() => fail!("{} is not data", value.kind()),
        _ if levels == 0 => fail!("a value is nested deeper than the limit of {DEPTH} levels"),
        Value::Dict(dict) => {
            let mut entries = Map::new();
            for (key, value) in dict.iter() {
                let Some(key) = Key::of(inner(&key)?) else {
                    fail!("a key must be a single value here")
                };
                if entries.insert(key, inner(&value)?).is_some() {
                    fail!("a map has one key both as text and as a number");
                }
            }
            entries.into()
        }
        _ => value.peek()?.iter().map(inner).collect::<Result<_>>()?,
    })
}

pub(super) fn deep_copy(value: &Value) -> Result {
    let members = || value.items()?.map(|member| deep_copy(&member?)).collect::<Result<Vec<_>>>();
    match value {
        Value::List(_) => nested(members).map(Value::list),
        Value::Tuple(_) => nested(members).map(Value::tuple),
        Value::Dict(dict) => nested(|| {
            spend(VALUE_BYTES * (1 + dict.len()))?;
            let entries = dict.iter().map(|(key, value)| Ok((key, deep_copy(&value)?)));
            Dict::new(entries.collect::<Result<Vec<_>>>()?, dict.is_ordered).map(Value::from)
        }),
        _ => Ok(value.clone()),
    }
}
