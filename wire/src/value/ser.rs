//! Serializes a [`Value`] to any serde format, and any type to a [`Value`].
//!
//! A key or a number that JSON cannot represent is serialized as its text inside a newtype. Other
//! formats ignore the newtype, and [`to_value`] recognises it by name.

use serde::ser::{self, Error as _, Serialize, Serializer};

use super::{Error, Key, Map, Number, Value};

const SCALAR_AS_TEXT: &str = "$brine::ScalarAsText";

pub fn to_value(from: impl Serialize) -> Result<Value, Error> {
    from.serialize(ToValue)
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => to.serialize_unit(),
            Self::Bool(flag) => to.serialize_bool(*flag),
            Self::Number(number) => number.serialize(to),
            Self::String(text) => to.serialize_str(text),
            Self::Array(members) => to.collect_seq(members),
            Self::Object(entries) => to.collect_map(entries),
        }
    }
}

impl Serialize for Map {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self)
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.is_text() {
            true => to.serialize_str(self),
            false => to.serialize_newtype_struct(SCALAR_AS_TEXT, self.as_str()),
        }
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match (self.as_u64(), self.as_i64()) {
            (Some(number), _) => to.serialize_u64(number),
            (_, Some(number)) => to.serialize_i64(number),
            _ if self.is_plain() => to.serialize_f64(self.as_f64()),
            _ => to.serialize_newtype_struct(SCALAR_AS_TEXT, &self.to_string()),
        }
    }
}

struct ToValue;

/// A list or map under construction. For an enum variant, it is wrapped in a map under the
/// variant's name.
#[derive(Default)]
struct Partial<T> {
    variant: Option<&'static str>,
    items: T,
    key: Option<Key>,
}

type PartialList = Partial<Vec<Value>>;

impl<T: Default + Into<Value>> Partial<T> {
    fn new(variant: Option<&'static str>) -> Result<Self, Error> {
        Ok(Self { variant, ..Self::default() })
    }

    fn finish(self) -> Result<Value, Error> {
        Ok(match self.variant {
            Some(variant) => Value::from_iter([(variant, self.items)]),
            None => self.items.into(),
        })
    }
}

macro_rules! scalars {
    ($($method:ident($from:ty) as $via:ty,)*) => {$(
        fn $method(self, from: $from) -> Result<Value, Error> {
            Ok(<$via>::from(from).into())
        }
    )*};
}

impl Serializer for ToValue {
    type Ok = Value;
    type Error = Error;
    type SerializeSeq = PartialList;
    type SerializeTuple = PartialList;
    type SerializeTupleStruct = PartialList;
    type SerializeTupleVariant = PartialList;
    type SerializeMap = Partial<Map>;
    type SerializeStruct = Partial<Map>;
    type SerializeStructVariant = Partial<Map>;

    scalars! {
        serialize_bool(bool) as bool, serialize_char(char) as String, serialize_str(&str) as String,
        serialize_i8(i8) as i64, serialize_i16(i16) as i64, serialize_i32(i32) as i64,
        serialize_i64(i64) as i64, serialize_u8(u8) as u64, serialize_u16(u16) as u64,
        serialize_u32(u32) as u64, serialize_u64(u64) as u64, serialize_f32(f32) as f64,
        serialize_f64(f64) as f64, serialize_bytes(&[u8]) as Vec<u8>,
    }

    fn serialize_u128(self, from: u128) -> Result<Value, Error> {
        from.to_string().parse().map(Value::Number).map_err(Error::custom)
    }

    fn serialize_none(self) -> Result<Value, Error> {
        Ok(Value::Null)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, inner: &T) -> Result<Value, Error> {
        to_value(inner)
    }

    fn serialize_unit(self) -> Result<Value, Error> {
        Ok(Value::Null)
    }

    fn serialize_unit_struct(self, _: &str) -> Result<Value, Error> {
        Ok(Value::Null)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result<Value, Error> {
        Ok(variant.into())
    }

    fn serialize_newtype_struct<T>(self, name: &str, inner: &T) -> Result<Value, Error>
    where
        T: Serialize + ?Sized,
    {
        Ok(match to_value(inner)? {
            Value::String(text) if name == SCALAR_AS_TEXT => Key::from_scalar_text(text).to_value(),
            other => other,
        })
    }

    fn serialize_newtype_variant<T>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        inner: &T,
    ) -> Result<Value, Error>
    where
        T: Serialize + ?Sized,
    {
        Ok(Value::from_iter([(variant, to_value(inner)?)]))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<PartialList, Error> {
        Partial::new(None)
    }

    fn serialize_tuple(self, _: usize) -> Result<PartialList, Error> {
        Partial::new(None)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<PartialList, Error> {
        Partial::new(None)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<PartialList, Error> {
        Partial::new(Some(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Partial<Map>, Error> {
        Partial::new(None)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Partial<Map>, Error> {
        Partial::new(None)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Partial<Map>, Error> {
        Partial::new(Some(variant))
    }
}

macro_rules! compound {
    ($($kind:ident for $items:ty: $method:ident $add:ident($($name:ident)?);)*) => {$(
        impl ser::$kind for Partial<$items> {
            type Ok = Value;
            type Error = Error;

            fn $method<T>(&mut self, $($name: &'static str,)? item: &T) -> Result<(), Error>
            where
                T: Serialize + ?Sized,
            {
                self.items.$add($($name,)? to_value(item)?);
                Ok(())
            }

            fn end(self) -> Result<Value, Error> {
                self.finish()
            }
        }
    )*};
}

compound! {
    SerializeSeq for Vec<Value>: serialize_element push();
    SerializeTuple for Vec<Value>: serialize_element push();
    SerializeTupleStruct for Vec<Value>: serialize_field push();
    SerializeTupleVariant for Vec<Value>: serialize_field push();
    SerializeStruct for Map: serialize_field insert(name);
    SerializeStructVariant for Map: serialize_field insert(name);
}

impl ser::SerializeMap for Partial<Map> {
    type Ok = Value;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.key = Key::of(to_value(key)?);
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        let key =
            self.key.take().ok_or_else(|| Error::custom("a list or a map cannot be a key"))?;
        self.items.insert(key, to_value(value)?);
        Ok(())
    }

    fn end(self) -> Result<Value, Error> {
        self.finish()
    }
}
