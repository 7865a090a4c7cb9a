//! A value that crosses the control socket with its number keys and wide integers.

use brine_wire::value::{Value, json, text};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The only key of the map that stands for a value which MessagePack cannot express.
const ENCODED: &str = "$brine::encoded";

#[derive(Debug)]
pub(crate) struct Lossless(pub(crate) Value);

impl Serialize for Lossless {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.0.is_plain() && self.0.get(ENCODED).is_none() {
            true => self.0.serialize(to),
            false => json!({ENCODED: text::encode(&self.0)}).serialize(to),
        }
    }
}

impl<'de> Deserialize<'de> for Lossless {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(from)?;
        match value[ENCODED].as_str() {
            Some(json) => text::decode(json).map(Self).map_err(de::Error::custom),
            None => Ok(Self(value)),
        }
    }
}
