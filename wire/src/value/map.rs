//! An insertion-ordered map, and its key type.

use std::borrow::{Borrow, Cow};
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, Index};

use indexmap::IndexMap;
use indexmap::map::{Entry, IntoIter, IntoValues, Iter, IterMut, Keys, Values, ValuesMut};

use super::Value;

/// A string, number, boolean or null. Keys hash and compare by their text, so `80` and `"80"` are
/// the same key.
#[derive(Clone)]
pub struct Key {
    text: String,
    is_text: bool,
}

impl Key {
    /// Converts a scalar to a key. `None` for a list or a map.
    pub fn of(value: Value) -> Option<Self> {
        match value {
            Value::String(text) => Some(text.into()),
            Value::Array(_) | Value::Object(_) => None,
            Value::Number(number) => Some(Self { text: number.to_string(), is_text: false }),
            other => Some(Self { text: other.to_string(), is_text: false }),
        }
    }

    /// Parses the text of a number, boolean or null. Any other text becomes a string key.
    pub(crate) fn from_scalar_text(text: String) -> Self {
        Self { is_text: scalar(&text).is_none(), text }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn is_text(&self) -> bool {
        self.is_text
    }

    pub fn to_value(&self) -> Value {
        let scalar = if self.is_text { None } else { scalar(&self.text) };
        scalar.unwrap_or_else(|| self.as_str().into())
    }

    /// Orders numbers first, numerically, and then the other keys by text.
    pub fn natural_order(&self, other: &Self) -> Ordering {
        let number =
            |key: &Self| if key.is_text { None } else { key.parse::<super::Number>().ok() };
        match (number(self), number(other)) {
            (Some(own), Some(other)) => own.compare(&other),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (None, None) => self.text.cmp(&other.text),
        }
    }
}

fn scalar(text: &str) -> Option<Value> {
    match text {
        "null" => Some(Value::Null),
        "true" | "false" => Some((text == "true").into()),
        _ => text.parse().ok().map(Value::Number),
    }
}

macro_rules! from_text {
    ($($from:ty),*) => {$(
        impl From<$from> for Key {
            fn from(text: $from) -> Self {
                Self { text: text.into(), is_text: true }
            }
        }

        impl PartialEq<$from> for Key {
            fn eq(&self, text: &$from) -> bool {
                self.text[..] == text[..]
            }
        }
    )*};
}
from_text!(String, &String, &str, Cow<'_, str>);

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

impl From<u64> for Key {
    fn from(number: u64) -> Self {
        Self { text: number.to_string(), is_text: false }
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.text
    }
}

impl From<Key> for Value {
    fn from(key: Key) -> Self {
        key.to_value()
    }
}

impl Deref for Key {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.text
    }
}

impl PartialEq<str> for Key {
    fn eq(&self, text: &str) -> bool {
        self.text == text
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_text { fmt::Debug::fmt(&self.text, f) } else { f.pad(&self.text) }
    }
}

/// An insertion-ordered map. Equality ignores the order.
#[derive(Clone, Default, PartialEq)]
pub struct Map(IndexMap<Key, Value>);

impl Map {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    pub fn get_key_value(&self, key: &str) -> Option<(&Key, &Value)> {
        self.0.get_key_value(key)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Value> {
        self.0.get_mut(key)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// An existing key keeps its position.
    pub fn insert(&mut self, key: impl Into<Key>, value: Value) -> Option<Value> {
        self.0.insert(key.into(), value)
    }

    pub fn entry(&mut self, key: impl Into<Key>) -> Entry<'_, Key, Value> {
        self.0.entry(key.into())
    }

    /// The other entries keep their order.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    pub fn retain(&mut self, keep: impl FnMut(&Key, &mut Value) -> bool) {
        self.0.retain(keep);
    }

    /// By [`Key::natural_order`].
    pub fn sort_keys(&mut self) {
        self.0.sort_unstable_by(|a, _, b, _| a.natural_order(b));
    }

    pub fn iter(&self) -> Iter<'_, Key, Value> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> IterMut<'_, Key, Value> {
        self.0.iter_mut()
    }

    pub fn keys(&self) -> Keys<'_, Key, Value> {
        self.0.keys()
    }

    pub fn values(&self) -> Values<'_, Key, Value> {
        self.0.values()
    }

    pub fn values_mut(&mut self) -> ValuesMut<'_, Key, Value> {
        self.0.values_mut()
    }

    pub fn into_values(self) -> IntoValues<Key, Value> {
        self.0.into_values()
    }
}

/// A missing key reads as null.
impl Index<&str> for Map {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        self.get(key).unwrap_or(&Value::Null)
    }
}

impl fmt::Debug for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<K: Into<Key>> Extend<(K, Value)> for Map {
    fn extend<I: IntoIterator<Item = (K, Value)>>(&mut self, entries: I) {
        self.0.extend(entries.into_iter().map(|(key, value)| (key.into(), value)));
    }
}

impl<K: Into<Key>> FromIterator<(K, Value)> for Map {
    fn from_iter<I: IntoIterator<Item = (K, Value)>>(entries: I) -> Self {
        Self(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }
}

impl IntoIterator for Map {
    type Item = (Key, Value);
    type IntoIter = IntoIter<Key, Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Map {
    type Item = (&'a Key, &'a Value);
    type IntoIter = Iter<'a, Key, Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a> IntoIterator for &'a mut Map {
    type Item = (&'a Key, &'a mut Value);
    type IntoIter = IterMut<'a, Key, Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}
