//! A template's values from and to JSON, from YAML, and as Python prints them.

use std::panic;

use brine_wire::value::Value as Json;
use minijinja::value::ValueKind;
use minijinja::{Output, State, Value};

use super::Result;
use super::arguments::entries;
use super::containers::{Dict, List};
use super::error::{fault, undefined};
use crate::python;
use crate::tree::LARGEST_BYTES;
use crate::yaml::{Content, Node};

/// Ends a render from inside `Display`, which has no way to fail. Lists that share their members
/// can print as far more than they hold.
pub(super) struct TooLarge;

pub(super) fn from_json(value: &Json) -> Value {
    json_at(0, value)
}

fn json_at(level: usize, value: &Json) -> Value {
    let inner = |value| json_at(level + 1, value);
    match value {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => {
            let whole = number.as_i64().map(Value::from).or(number.as_u64().map(Value::from));
            whole.unwrap_or_else(|| number.as_f64().into())
        }
        Json::String(text) => text.as_str().into(),
        Json::Array(members) => {
            Value::from_object(List::at(level, members.iter().map(inner).collect()))
        }
        Json::Object(entries) => map_at(level, entries),
    }
}

pub(super) fn map_at(level: usize, entries: &brine_wire::value::Map) -> Value {
    let entries =
        entries.iter().map(|(key, value)| (key.as_str().into(), json_at(level + 1, value)));
    Value::from_object(Dict::at(level, entries.collect()))
}

/// Unlike the way through JSON, this keeps keys that are numbers.
pub(super) fn from_yaml(level: usize, node: &Node) -> Value {
    let inner = |node| from_yaml(level + 1, node);
    match &node.content {
        Content::Scalar(value) => from_json(value),
        Content::List(members) => {
            Value::from_object(List::at(level, members.iter().map(inner).collect()))
        }
        Content::Map(entries) => {
            let entries = entries.iter().map(|entry| (inner(&entry.key), inner(&entry.value)));
            Value::from_object(Dict::at(level, entries.collect()))
        }
    }
}

/// Pays in steps for a walk over the whole of `value`.
pub(super) fn weigh(state: &State<'_, '_>, value: &Value) -> Result<()> {
    state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
    let mut members =
        value.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten();
    members.try_for_each(|(key, member)| weigh(state, &key).and_then(|()| weigh(state, &member)))
}

pub(super) fn to_json(state: &State<'_, '_>, value: &Value) -> Result<Json> {
    weigh(state, value).and_then(|()| json_of(value))
}

fn json_of(value: &Value) -> Result<Json> {
    Ok(match value.kind() {
        ValueKind::Undefined => return Err(undefined(value)),
        ValueKind::None => Json::Null,
        ValueKind::Bool => value.is_true().into(),
        ValueKind::Number if value.is_integer() => {
            Json::Number(value.to_string().parse().map_err(|_| fault("not a number"))?)
        }
        ValueKind::Number => f64::try_from(value.clone())?.into(),
        ValueKind::String | ValueKind::Bytes => value.to_string().into(),
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter()?.checked().map(|member| json_of(&member?)).collect::<Result<_>>()?
        }
        ValueKind::Map => {
            let entry = |(key, value): (Value, Value)| {
                let key = match json_of(&key)? {
                    Json::String(key) => key,
                    other => other.to_string(),
                };
                Ok((key, json_of(&value)?))
            };
            entries(value).unwrap_or_default().into_iter().map(entry).collect::<Result<_>>()?
        }
        kind => return Err(fault(format!("a value of the kind {kind} is not data"))),
    })
}

/// What `{{ value }}` writes.
pub(super) fn print(out: &mut Output<'_>, state: &mut State<'_, '_>, value: &Value) -> Result<()> {
    match value.kind() {
        ValueKind::Number => Ok(out.write_str(&repr(value))?),
        ValueKind::Seq | ValueKind::Iterable => {
            // A lazy filter reports its faults as members.
            value.try_iter()?.checked().try_for_each(|member| weigh(state, &member?))?;
            Ok(out.write_str(&written(value, Reader::Yaml))?)
        }
        ValueKind::Map if value.downcast_object_ref::<Dict>().is_some() => {
            Ok(out.write_str(&written(value, Reader::Yaml))?)
        }
        _ => minijinja::escape_formatter(out, state, value),
    }
}

/// Python's `str(value)`.
pub(super) fn text(value: &Value) -> String {
    if value.is_number() { repr(value) } else { value.to_string() }
}

/// Python's `repr(value)`.
pub(super) fn repr(value: &Value) -> String {
    written(value, Reader::Python)
}

#[derive(Clone, Copy, PartialEq)]
enum Reader {
    Python,
    /// It would take the `\n` in Python's quotes for two characters, so Salt gives a map's text double ones.
    Yaml,
}

fn written(value: &Value, reader: Reader) -> String {
    let mut out = String::new();
    write_repr(&mut out, value, reader);
    out
}

fn write_repr(out: &mut String, value: &Value, reader: Reader) {
    if out.len() > LARGEST_BYTES {
        panic::resume_unwind(Box::new(TooLarge));
    }
    let brackets = match value.kind() {
        ValueKind::Map => ["{", "}"],
        ValueKind::Seq if value.is_tuple() => {
            ["(", if value.len() == Some(1) { ",)" } else { ")" }]
        }
        ValueKind::Seq | ValueKind::Iterable => ["[", "]"],
        ValueKind::Undefined => return out.push_str("Undefined"),
        ValueKind::String => return python::write_quoted(out, value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => {
            return out.push_str(&python::float(value.clone().try_into().unwrap_or(f64::NAN)));
        }
        _ => return out.push_str(&value.to_string()),
    };
    out.push_str(brackets[0]);
    let members = value.as_object().and_then(|object| object.try_iter_pairs());
    for (index, (key, member)) in members.into_iter().flatten().enumerate() {
        out.push_str(if index == 0 { "" } else { ", " });
        if value.kind() == ValueKind::Map {
            write_repr(out, &key, reader);
            out.push_str(": ");
            let text = member.as_str().filter(|text| text.contains(['\n', '\r', '\t']));
            if let (Some(text), Reader::Yaml, true) = (text, reader, out.len() <= LARGEST_BYTES) {
                out.push_str(&Json::from(text).to_string());
                continue;
            }
        }
        write_repr(out, &member, reader);
    }
    out.push_str(brackets[1]);
}
