//! Deserializes a node into any type that implements `Deserialize`.
//!
//! The target type guides the conversion. A string gets a scalar's source text, so `0123` does not
//! become `123`. A number may be quoted. Enum variants are case-insensitive. A null struct field
//! counts as absent.

use std::fmt::{self, Display};
use std::marker::PhantomData;

use brine_wire::value::{KEY_TYPE, Key, Number, Value, visit_scalar};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{
    self, DeserializeSeed, Deserializer, Error as _, Expected, IntoDeserializer, Unexpected,
    Visitor,
};
use serde::{Deserialize, forward_to_deserialize_any};

use super::{Content, MapEntry, Node, Position};
use crate::spelling;

/// Why a node does not fit a type.
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub struct Mismatch {
    /// The position of the innermost offending key or member.
    pub at: Option<Position>,
    /// Its path, such as `.vm.command[1]`.
    pub path: String,
    problem: String,
}

impl Mismatch {
    pub fn inside(mut self, step: impl Display, at: Option<Position>) -> Self {
        self.at = self.at.or(at);
        self.path.insert_str(0, &step.to_string());
        self
    }
}

impl de::Error for Mismatch {
    fn custom<T: Display>(problem: T) -> Self {
        Self { at: None, path: String::new(), problem: problem.to_string() }
    }

    /// Names only the type of the value, which may be a misplaced secret.
    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(_) => "a boolean",
            Unexpected::Unsigned(_) | Unexpected::Signed(_) => "a whole number",
            Unexpected::NewtypeStruct => "a number of more than 64 bits",
            Unexpected::Float(_) => "a decimal number",
            Unexpected::Seq => "a list",
            Unexpected::Map => "a map",
            Unexpected::Unit => "nothing",
            _ => "text",
        };
        Self::custom(format_args!("expected {}, found {found}", in_plain_words(expected)))
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::custom(format_args!("expected {}", in_plain_words(expected)))
    }

    fn unknown_variant(word: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format_args!(
            "`{word}` is not a choice; {}",
            spelling::suggestion(word, known)
        ))
    }

    fn unknown_field(word: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format_args!("unknown key; {}", spelling::suggestion(word, known)))
    }

    fn missing_field(name: &'static str) -> Self {
        Self::custom(format_args!("`{name}` is missing"))
    }
}

/// Rewords serde's expectations, which use the names of Rust types.
fn in_plain_words(expected: &dyn Expected) -> String {
    let expected = expected.to_string();
    let plain = match expected.as_str() {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number, 0 or more",
        "a nonzero u16" => "a whole number from 1 to 65535",
        "a nonzero u32" => "a whole number from 1 to 4294967295",
        "a nonzero u64" | "a nonzero usize" => "a whole number, 1 or more",
        "i32" | "i64" => "a whole number",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a string" => "text",
        "path string" => "a path",
        "a sequence" => "a list",
        other if other.starts_with("struct ") => "a map",
        other => other,
    };
    plain.to_owned()
}

impl Node {
    fn wrong_kind(&self, expected: &dyn Expected) -> Mismatch {
        let found = match &self.content {
            Content::List(_) => Unexpected::Seq,
            Content::Map(_) => Unexpected::Map,
            Content::Scalar(Value::Null) => Unexpected::Unit,
            Content::Scalar(_) => Unexpected::Other("text"),
        };
        Mismatch::invalid_type(found, expected)
    }

    fn visit_number<'de, V: Visitor<'de>>(&self, visitor: V) -> Result<V::Value, Mismatch> {
        if let Content::Scalar(Value::String(text)) = &self.content
            && let Ok(number) = text.parse::<Number>()
            && number.is_plain()
        {
            return Node::from(&Value::Number(number)).deserialize_any(visitor);
        }
        self.deserialize_any(visitor)
    }
}

macro_rules! numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
            self.visit_number(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &Node {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match &self.content {
            Content::Scalar(value) => visit_scalar(value, visitor),
            Content::List(members) => visit_members(members, visitor),
            Content::Map(entries) => visitor.visit_map(Entries::new(entries, &[])),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.text() {
            Some(text) => visitor.visit_str(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        match (name, &self.content) {
            (ONE_OR_MANY, Content::List(members)) => visit_members(members, visitor),
            (ONE_OR_MANY, _) => {
                visitor.visit_seq(de::value::SeqDeserializer::new([self].into_iter()))
            }
            // A key such as `007` or `no` stays as it was written.
            (KEY_TYPE, Content::Scalar(key))
                if let Some(text) = self.text()
                    && Key::of(key.clone()).is_some_and(|key| key != text) =>
            {
                visitor.visit_str(text)
            }
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        match &self.content {
            Content::Map(entries) => visitor.visit_map(Entries::new(entries, fields)),
            _ if self.is_null() => visitor.visit_map(Entries::new(&[], fields)),
            _ => Err(self.wrong_kind(&visitor)),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        choices: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        match (&self.content, self.text()) {
            (Content::Map(entries), _) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries::new(entries, &[])))
            }
            (_, Some(text)) => {
                let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
                visitor.visit_enum(choice.copied().unwrap_or(text).into_deserializer())
            }
            _ => Err(self.wrong_kind(&format!("one of `{}`", choices.join("`, `")).as_str())),
        }
    }

    numbers! {
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_u8
        deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f32 deserialize_f64
    }

    forward_to_deserialize_any! {
        bool i128 u128 char bytes byte_buf unit unit_struct seq tuple tuple_struct map ignored_any
    }
}

impl IntoDeserializer<'_, Mismatch> for &Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn visit_members<'de, V: Visitor<'de>>(all: &[Node], visitor: V) -> Result<V::Value, Mismatch> {
    let mut members = Members { all, taken: 0 };
    let value = visitor.visit_seq(&mut members)?;
    if members.taken < all.len() {
        let (expected, found) = (members.taken, all.len());
        return Err(Mismatch::custom(format_args!("expected {expected} members, found {found}")));
    }
    Ok(value)
}

struct Members<'a> {
    all: &'a [Node],
    taken: usize,
}

impl<'de> de::SeqAccess<'de> for Members<'_> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Mismatch> {
        let index = self.taken;
        let Some(member) = self.all.get(index) else { return Ok(None) };
        self.taken += 1;
        let read = seed.deserialize(member).map(Some);
        read.map_err(|why| why.inside(format_args!("[{index}]"), Some(member.at)))
    }
}

struct Entries<'a> {
    rest: std::slice::Iter<'a, MapEntry>,
    current: Option<&'a MapEntry>,
    /// The keys that are skipped if their value is null.
    fields: &'a [&'a str],
}

impl<'a> Entries<'a> {
    fn new(entries: &'a [MapEntry], fields: &'a [&'a str]) -> Self {
        Self { rest: entries.iter(), current: None, fields }
    }
}

impl MapEntry {
    /// Adds this entry to the path of an error in its key or value.
    fn add_to_path(&self, why: Mismatch) -> Mismatch {
        why.inside(format_args!(".{}", self.name), Some(self.key.at))
    }
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Mismatch> {
        let absent =
            |entry: &MapEntry| entry.value.is_null() && self.fields.contains(&&*entry.name);
        self.current = self.rest.find(|entry| !absent(entry));
        let read =
            |entry: &MapEntry| seed.deserialize(&entry.key).map_err(|why| entry.add_to_path(why));
        self.current.map(read).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Mismatch> {
        let entry = self.current.ok_or_else(|| Mismatch::custom("a value has no key"))?;
        seed.deserialize(&entry.value).map_err(|why| entry.add_to_path(why))
    }
}

/// A list, for which a single member may be written without the brackets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OneOrMany<T>(pub Vec<T>);

/// The newtype name that makes a node present itself as a list. Trying one form and then the other
/// would lose the source text and the error position.
const ONE_OR_MANY: &str = "OneOrMany";

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_newtype_struct(ONE_OR_MANY, OneOrManyVisitor(PhantomData)).map(Self)
    }
}

struct OneOrManyVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrManyVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value or a list of values")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, members: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(members))
    }

    /// Used when the deserializer is not a YAML node.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<Vec<T>, D::Error> {
        match Value::deserialize(from)? {
            many @ Value::Array(_) => Vec::deserialize(many),
            one => T::deserialize(one).map(|one| vec![one]),
        }
        .map_err(de::Error::custom)
    }
}
