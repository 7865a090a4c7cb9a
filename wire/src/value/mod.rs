//! The value type for user data: grains, pillar, arguments and returns.
//!
//! It is JSON's data model with two additions from YAML and Python: a key may be a number, a
//! boolean or null, and a number may be of any size. [`text`] describes their encoding.

mod de;
mod macros;
mod map;
mod number;
mod ser;
#[cfg(test)]
mod tests;
pub mod text;

use std::borrow::Cow;
use std::ops::{Index, IndexMut};

pub use de::{KEY_TYPE, from_value, visit_scalar};
pub use map::{Key, Map};
pub use number::Number;
pub use ser::to_value;

pub use crate::json;

/// An error in converting between a value and a type.
pub type Error = serde::de::value::Error;

#[derive(Clone, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Number(Number),
    String(String),
    Array(Vec<Value>),
    Object(Map),
}

macro_rules! accessors {
    ($($variant:ident: $is:ident, $get:ident -> $kind:ty $(, $get_mut:ident)?;)*) => {$(
        pub fn $is(&self) -> bool {
            matches!(self, Self::$variant(_))
        }

        pub fn $get(&self) -> Option<&$kind> {
            if let Self::$variant(inner) = self { Some(inner) } else { None }
        }

        $(pub fn $get_mut(&mut self) -> Option<&mut $kind> {
            if let Self::$variant(inner) = self { Some(inner) } else { None }
        })?
    )*};
}

impl Value {
    /// The nesting depth of lists and maps.
    pub fn depth(&self) -> usize {
        match self {
            Self::Array(members) => 1 + members.iter().map(Self::depth).max().unwrap_or(0),
            Self::Object(entries) => 1 + entries.values().map(Self::depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    accessors! {
        Number: is_number, as_number -> Number;
        String: is_string, as_str -> str;
        Array: is_array, as_array -> Vec<Value>, as_array_mut;
        Object: is_object, as_object -> Map, as_object_mut;
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn is_boolean(&self) -> bool {
        matches!(self, Self::Bool(_))
    }

    pub fn is_integer(&self) -> bool {
        self.as_number().is_some_and(|number| !number.is_f64())
    }

    pub fn is_f64(&self) -> bool {
        self.as_number().is_some_and(Number::is_f64)
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(flag) = self { Some(*flag) } else { None }
    }

    pub fn as_i64(&self) -> Option<i64> {
        self.as_number()?.as_i64()
    }

    pub fn as_u64(&self) -> Option<u64> {
        self.as_number()?.as_u64()
    }

    pub fn as_f64(&self) -> Option<f64> {
        self.as_number().map(Number::as_f64)
    }

    /// Looks up `key`, if this is a map.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.as_object()?.get(key)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        self.as_object_mut()?.get_mut(key)
    }

    /// Leaves null in its place.
    pub fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    /// Sorts every map, at any depth, by [`Key::natural_order`].
    pub fn sort_all_objects(&mut self) {
        match self {
            Self::Array(members) => members.iter_mut().for_each(Self::sort_all_objects),
            Self::Object(entries) => {
                entries.sort_keys();
                entries.values_mut().for_each(Self::sort_all_objects);
            }
            _ => {}
        }
    }

    /// Whether JSON and MessagePack can represent the whole value.
    pub fn is_plain(&self) -> bool {
        match self {
            Self::Number(number) => number.is_plain(),
            Self::Array(members) => members.iter().all(Self::is_plain),
            Self::Object(entries) => {
                entries.iter().all(|(key, value)| key.is_text() && value.is_plain())
            }
            _ => true,
        }
    }
}

/// A missing key reads as null.
impl Index<&str> for Value {
    type Output = Self;

    fn index(&self, key: &str) -> &Self {
        self.get(key).unwrap_or(&Self::Null)
    }
}

impl Index<usize> for Value {
    type Output = Self;

    fn index(&self, place: usize) -> &Self {
        self.as_array().and_then(|members| members.get(place)).unwrap_or(&Self::Null)
    }
}

/// Null becomes a map, and a key that is absent is added.
///
/// # Panics
/// If the value is neither a map nor null.
impl IndexMut<&str> for Value {
    fn index_mut(&mut self, key: &str) -> &mut Self {
        if self.is_null() {
            *self = Map::new().into();
        }
        self.as_object_mut().expect("only a map has keys").entry(key).or_default()
    }
}

macro_rules! conversions {
    ($($variant:ident: $($from:ty),*;)*) => {$($(
        impl From<$from> for Value {
            fn from(from: $from) -> Self {
                Self::$variant(from.into())
            }
        }
    )*)*};
}

conversions! {
    Bool: bool;
    Number: Number, u8, u16, u32, u64, usize, i32, i64, f64;
    String: String, &str, Cow<'_, str>;
    Object: Map;
}

impl From<()> for Value {
    fn from((): ()) -> Self {
        Self::Null
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(from: Option<T>) -> Self {
        from.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(members: Vec<T>) -> Self {
        members.into_iter().collect()
    }
}

impl<T: Clone + Into<Value>> From<&[T]> for Value {
    fn from(members: &[T]) -> Self {
        members.iter().cloned().collect()
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(members: I) -> Self {
        Self::Array(members.into_iter().map(Into::into).collect())
    }
}

impl<K: Into<Key>, V: Into<Value>> FromIterator<(K, V)> for Value {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self::Object(entries.into_iter().map(|(key, value)| (key, value.into())).collect())
    }
}

macro_rules! comparisons {
    ($($other:ty => $equals:expr;)*) => {$(
        impl PartialEq<$other> for Value {
            fn eq(&self, other: &$other) -> bool {
                let equals: fn(&Self, &$other) -> bool = $equals;
                equals(self, other)
            }
        }
    )*};
}

comparisons! {
    str => |value, text| value.as_str() == Some(text);
    &str => |value, text| value.as_str() == Some(text);
    String => |value, text| value.as_str() == Some(text);
    bool => |value, flag| value.as_bool() == Some(*flag);
    i32 => |value, number| value.as_i64() == Some((*number).into());
    u64 => |value, number| value.as_u64() == Some(*number);
}
