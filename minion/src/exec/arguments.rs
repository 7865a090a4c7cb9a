//! Types of arguments that several functions and states have.

use brine_runtime::python;
use brine_wire::value::Value;
use serde::Deserialize;

/// A boolean that may also be a number or quoted, as templates often leave it.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Flag(pub(crate) bool);

impl TryFrom<Value> for Flag {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match python::text(&value).to_lowercase().as_str() {
            "true" | "1" => Ok(Self(true)),
            "false" | "0" | "none" | "" => Ok(Self(false)),
            _ => Err("expected true or false"),
        }
    }
}
