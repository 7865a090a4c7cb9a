//! A wrapper that preserves a value's numeric keys and big integers across the control socket.

use brine_wire::value::{Value, json, text};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A value that MessagePack cannot represent is sent as a map with this single key.
const ENCODED: &str = "$brine::encoded";

#[derive(Debug)]
pub(crate) struct Lossless(pub(crate) Value);

impl Serialize for Lossless {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        // Only the socket's encoding is not human-readable.
        match to.is_human_readable() || (self.0.is_plain() && self.0.get(ENCODED).is_none()) {
            true => self.0.serialize(to),
            false => json!({ENCODED: text::encode(&self.0)}).serialize(to),
        }
    }
}

impl<'de> Deserialize<'de> for Lossless {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (is_encoded, value) = (!from.is_human_readable(), Value::deserialize(from)?);
        match value[ENCODED].as_str().filter(|_| is_encoded) {
            Some(json) => text::decode(json).map(Self).map_err(de::Error::custom),
            None => Ok(Self(value)),
        }
    }
}
