//! A function and its arguments, as a user gave them.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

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
pub struct Argument {
    pub value: Value,
    /// The word that was typed, if it was converted to something other than a string. A function
    /// that wants text takes this, so that `id=007` is never looked up as `7`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub typed: Option<String>,
}

impl From<Value> for Argument {
    fn from(value: Value) -> Self {
        Self { value, typed: None }
    }
}
