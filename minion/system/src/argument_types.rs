//! Types of arguments that several functions and states have.

use brine_runtime::config::OneOrMany;
use brine_runtime::python;
use brine_wire::value::Value;
use serde::Deserialize;

/// An argument of Salt's that can be given only as false or empty, which is its default.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Unsupported;

impl TryFrom<Value> for Unsupported {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        if python::is_true(&value) { Err("it is not supported") } else { Ok(Self) }
    }
}

/// An encoding that can only be UTF-8.
#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Utf8Only;

impl TryFrom<String> for Utf8Only {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        match &*name.to_lowercase().replace(['-', '_'], "") {
            "utf8" | "utf8sig" => Ok(Self),
            _ => Err("only utf-8 is supported"),
        }
    }
}

/// A list, which may also be written as one string with commas.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct CommaList(pub Vec<String>);

impl TryFrom<Value> for CommaList {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> anyhow::Result<Self> {
        Ok(Self(match &value {
            Value::Null | Value::Bool(false) => Vec::new(),
            Value::String(text) => {
                text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(Into::into).collect()
            }
            _ => brine_runtime::yaml::convert::<OneOrMany<String>>(&value)?.0,
        }))
    }
}
