//! A function and its arguments, as a user gave them.

use serde::{Deserialize, Serialize};

use crate::value::{Map, Value, text};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// Such as `test.ping`.
    pub function: String,
    pub args: Vec<Argument>,
    /// In the order given, with no name twice.
    pub kwargs: Vec<(String, Argument)>,
}

impl Call {
    /// The arguments as Salt lists them: keywords come last, in one marked map.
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
#[serde(from = "SentArgument", into = "SentArgument")]
pub struct Argument {
    pub value: Value,
    /// The word that was typed, if it was converted to something other than a string. A function
    /// that wants text takes this, so that `id=007` is never looked up as `7`.
    pub typed: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct SentArgument {
    value: Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    typed: Option<String>,
    /// The value again, [encoded](text::encode), if MessagePack cannot express it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    exact: Option<String>,
}

impl From<Argument> for SentArgument {
    fn from(Argument { value, typed }: Argument) -> Self {
        Self { exact: (!value.is_plain()).then(|| text::encode(&value)), value, typed }
    }
}

impl From<SentArgument> for Argument {
    fn from(SentArgument { value, typed, exact }: SentArgument) -> Self {
        Self { value: exact.and_then(|json| text::decode(json).ok()).unwrap_or(value), typed }
    }
}

impl From<Value> for Argument {
    fn from(value: Value) -> Self {
        Self { value, typed: None }
    }
}
