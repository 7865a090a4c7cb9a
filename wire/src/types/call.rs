//! A function and its arguments, as a user gave them.

use serde::{Deserialize, Serialize};

use crate::value::{Map, Value, text};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// Such as `test.ping`.
    pub function: String,
    pub args: Vec<Argument>,
    /// In the order given. Names are unique.
    pub kwargs: Vec<(String, Argument)>,
}

impl Call {
    /// The arguments in Salt's list form: keyword arguments come last, in one map marked
    /// `__kwarg__`.
    pub fn as_list(&self) -> Vec<Value> {
        let keywords =
            self.kwargs.iter().map(|(name, argument)| (name.clone(), argument.value.clone()));
        let keywords =
            Map::from_iter([("__kwarg__".to_owned(), true.into())].into_iter().chain(keywords));
        let keywords = (!self.kwargs.is_empty()).then_some(keywords.into());
        self.args.iter().map(|argument| argument.value.clone()).chain(keywords).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "WireArgument", into = "WireArgument")]
pub struct Argument {
    pub value: Value,
    /// The original text, if it was parsed as something other than a string. String parameters use
    /// this, so that `id=007` is never looked up as `7`.
    pub typed: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct WireArgument {
    value: Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    typed: Option<String>,
    /// A lossless [encoding](text::encode) of `value`, present if MessagePack cannot represent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    exact: Option<String>,
}

impl From<Argument> for WireArgument {
    fn from(Argument { value, typed }: Argument) -> Self {
        Self { exact: (!value.is_plain()).then(|| text::encode(&value)), value, typed }
    }
}

impl From<WireArgument> for Argument {
    fn from(WireArgument { value, typed, exact }: WireArgument) -> Self {
        Self { value: exact.and_then(|json| text::decode(json).ok()).unwrap_or(value), typed }
    }
}

impl From<Value> for Argument {
    fn from(value: Value) -> Self {
        Self { value, typed: None }
    }
}
