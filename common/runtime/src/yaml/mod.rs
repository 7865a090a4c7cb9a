//! YAML as Salt reads it: version 1.1, but dates stay strings, `0644` is decimal, and a duplicate
//! key is an error.
//!
//! The text is parsed into `events`, which `compose` builds into a tree of nodes with source
//! positions. A node is then converted to a dynamic value, or deserialized by `typed`. No error
//! quotes a value from the text, which may be a secret.

pub mod binary;
mod compose;
mod events;
#[cfg(test)]
mod fuzz;
pub mod scalar;
#[cfg(test)]
mod tests;
mod typed;

use std::sync::Arc;

use brine_wire::value::{Key, Value};

use crate::python;

pub use compose::compose;
pub use typed::Mismatch;
pub use typed::OneOrMany;

/// Reads one document. An empty one is null.
pub fn load(text: &str) -> Result<Value, YamlError> {
    compose(text, 0).map(|node| node.to_value())
}

/// Fails on a number with a leading zero, which [`load`] reads as decimal and other programs as octal.
pub fn ensure_no_octal(text: &str) -> Result<(), YamlError> {
    fn check(node: &Node) -> Result<(), YamlError> {
        match &node.content {
            Content::List(members) => members.iter().try_for_each(check),
            Content::Map(entries) => {
                entries.iter().flat_map(|entry| [&entry.key, &entry.value]).try_for_each(check)
            }
            Content::Scalar(value) => {
                let is_octal = |it: &String| it.starts_with('0') && it.parse::<u64>().is_ok();
                match node.written.as_ref().is_some_and(is_octal) && value.as_u64() > Some(7) {
                    true => Err(node.at.error("this number would be written back as another")),
                    false => Ok(()),
                }
            }
        }
    }
    compose(text, 0).map_or(Ok(()), |node| check(&node))
}

/// Deserializes a value by the rules for settings, so that, for example, a number is accepted as a
/// string.
pub fn convert<T: serde::de::DeserializeOwned>(value: &Value) -> anyhow::Result<T> {
    T::deserialize(&Node::from(value)).map_err(|why| anyhow::anyhow!("{why}"))
}

/// Like [`convert`], but the error has the path of the offending key.
pub fn convert_with_path<T: serde::de::DeserializeOwned>(value: &Value) -> Result<T, TypeError> {
    T::deserialize(&Node::from(value))
        .map_err(|why| TypeError { problem: why.to_string(), path: why.path })
}

/// Why a value does not fit a type.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TypeError {
    /// The path to the error, such as `.vm.command[1]`. It contains keys, never values.
    pub path: String,
    pub problem: String,
}

impl TypeError {
    /// An error about the whole value.
    pub fn new(problem: impl ToString) -> Self {
        Self { path: String::new(), problem: problem.to_string() }
    }

    /// Prefixes the path with `key`.
    pub fn under(self, key: &str) -> Self {
        Self { path: format!(".{key}{}", self.path), ..self }
    }
}

/// Parses a document that is a map, for a caller that handles its entries one by one.
pub fn load_items(text: &str) -> Result<Vec<Item>, YamlError> {
    let node = compose(text, 0)?;
    node.items().ok_or_else(|| node.at.error("expected lines of `NAME: ...`"))
}

/// An entry of a map.
pub struct Item(MapEntry);

impl Item {
    /// The key as written, so that `007` and `no` are not converted.
    pub fn name(&self) -> &str {
        self.0.key.text().unwrap_or_default()
    }

    pub fn line(&self) -> usize {
        self.0.key.at.line
    }

    /// The entries of the value, if that is a map.
    pub fn items(&self) -> Option<Vec<Item>> {
        self.0.value.items()
    }

    /// Deserializes the value by the rules for settings.
    pub fn read<T: serde::de::DeserializeOwned>(&self) -> Result<T, YamlError> {
        T::deserialize(&self.0.value).map_err(|why| {
            why.at.unwrap_or(self.0.key.at).error(format!("{}{}: {why}", self.name(), why.path))
        })
    }
}

/// A YAML error and its position. Lines and columns count from 1.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {problem}")]
pub struct YamlError {
    pub line: usize,
    pub column: usize,
    pub problem: String,
}

impl YamlError {
    pub fn is_too_deep(&self) -> bool {
        self.problem.starts_with(compose::TOO_DEEP)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Position {
    /// The index passed to [`compose`], which distinguishes the nodes of merged files.
    pub file: usize,
    pub line: usize,
    pub column: usize,
}

impl Position {
    fn error(self, problem: impl Into<String>) -> YamlError {
        YamlError { line: self.line, column: self.column, problem: problem.into() }
    }
}

/// A value and its source position. Aliases share the members of lists and maps.
#[derive(Clone)]
pub struct Node {
    pub at: Position,
    pub content: Content,
    /// The source text of a scalar that is not a string.
    pub written: Option<String>,
}

#[derive(Clone)]
pub enum Content {
    Scalar(Value),
    List(Arc<Vec<Node>>),
    Map(Arc<Vec<MapEntry>>),
}

#[derive(Clone)]
pub struct MapEntry {
    /// Unique within its map.
    pub name: Key,
    pub key: Node,
    pub value: Node,
}

impl Node {
    pub fn to_value(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(members) => members.iter().map(Node::to_value).collect(),
            Content::Map(entries) => {
                entries.iter().map(|entry| (entry.name.clone(), entry.value.to_value())).collect()
            }
        }
    }

    fn items(&self) -> Option<Vec<Item>> {
        let Content::Map(entries) = &self.content else { return None };
        Some(entries.iter().cloned().map(Item).collect())
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Scalar(Value::Null))
    }

    /// A scalar's source text, whatever type it was parsed as.
    fn text(&self) -> Option<&str> {
        match &self.content {
            Content::Scalar(Value::String(text)) => Some(text),
            _ => self.written.as_deref().filter(|text| !text.is_empty()),
        }
    }
}

/// A node with no position. The source text of a number or boolean is its Python `repr`.
impl From<&Value> for Node {
    fn from(value: &Value) -> Self {
        let content = match value {
            Value::Array(members) => {
                Content::List(Arc::new(members.iter().map(Self::from).collect()))
            }
            Value::Object(entries) => {
                let entries = entries.iter().map(|(name, value)| MapEntry {
                    name: name.clone(),
                    key: Self {
                        written: (!name.is_text()).then(|| name.to_string()),
                        ..Self::from(&name.to_value())
                    },
                    value: value.into(),
                });
                Content::Map(Arc::new(entries.collect()))
            }
            scalar => Content::Scalar(scalar.clone()),
        };
        let written = (value.is_number() || value.is_boolean()).then(|| python::repr(value));
        Self { at: Position::default(), content, written }
    }
}
