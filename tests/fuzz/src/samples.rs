//! Builds sample values of any serde type, from what its `Deserialize` asks for.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Expected, IntoDeserializer,
    VariantAccess, Visitor,
};

/// Values of `T` that together hold every variant of every enum inside it. The first series has all
/// options and collections filled, and the second has them empty.
pub fn samples<T: DeserializeOwned>() -> Vec<T> {
    let mut samples = Vec::new();
    for is_filled in [true, false] {
        // The variant to take at each enum, in the order in which they are met. It counts through
        // the whole tree of choices, depth first.
        let mut path = Vec::new();
        loop {
            let state = RefCell::new(Choices { path, met: 0, seen: BTreeMap::new() });
            let sample = T::deserialize(Sampler { is_filled, choices: &state });
            let name = std::any::type_name::<T>();
            samples.push(sample.unwrap_or_else(|error| panic!("no sample of {name}: {error}")));
            path = state.into_inner().path;
            while path.pop_if(|choice| choice.taken + 1 == choice.variants).is_some() {}
            let Some(last) = path.last_mut() else { break };
            last.taken += 1;
        }
    }
    samples
}

struct Choice {
    taken: usize,
    variants: usize,
}

struct Choices {
    path: Vec<Choice>,
    /// How many of `path` this sample has used.
    met: usize,
    /// An enum that occurs twice in a sample has the same variant, which keeps the samples few.
    seen: BTreeMap<&'static [&'static str], usize>,
}

impl Choices {
    fn variant(&mut self, variants: &'static [&'static str]) -> &'static str {
        let index = *self.seen.entry(variants).or_insert_with(|| {
            if self.met == self.path.len() {
                self.path.push(Choice { taken: 0, variants: variants.len() });
            }
            self.met += 1;
            self.path[self.met - 1].taken
        });
        variants[index]
    }
}

#[derive(Clone, Copy)]
struct Sampler<'a> {
    is_filled: bool,
    choices: &'a RefCell<Choices>,
}

impl IntoDeserializer<'_> for Sampler<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

type Name = &'static str;
type Names = &'static [Name];

impl<'de> Deserializer<'de> for Sampler<'_> {
    type Error = Error;

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 ignored_any
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u64(1)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.is_filled)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str("a")
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    /// An array gives its length only in its description: "a byte array of length 16".
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let description = (&visitor as &dyn Expected).to_string();
        let length = description.split(' ').find_map(|word| word.parse().ok());
        visitor.visit_bytes(&vec![1; length.unwrap_or(1)])
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_filled { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: Name,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: Name,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(self.is_filled.into(), visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new(std::iter::repeat_n(self, length)))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: Name,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let entries = std::iter::repeat_n((self, self), self.is_filled.into());
        visitor.visit_map(MapDeserializer::new(entries))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: Name,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(MapDeserializer::new(fields.iter().map(|&field| (field, self))))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: Name,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let variant = self.choices.borrow_mut().variant(variants);
        visitor.visit_enum(Variant(variant, self))
    }
}

struct Variant<'a>(Name, Sampler<'a>);

impl<'de> EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((seed.deserialize(self.0.into_deserializer())?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.1)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.1.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Error> {
        self.1.deserialize_struct(self.0, fields, visitor)
    }
}
