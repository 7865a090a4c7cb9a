//! The encoding of messages and stored records: MessagePack with named fields and variants, so that
//! a later release can add optional fields and an earlier one ignores them.

use serde::{Deserialize, Serialize};

use crate::limits;

/// Extra nesting allowed for the message that wraps a user's value.
const WRAPPING_LEVELS: usize = 16;

/// The bytes do not decode as the expected type.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct DecodeError(rmp_serde::decode::Error);

impl DecodeError {
    /// Whether the bytes name a variant that this release does not have.
    pub fn is_unknown_variant(&self) -> bool {
        matches!(&self.0, rmp_serde::decode::Error::Syntax(text) if text.starts_with("unknown variant"))
    }
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_into(&mut bytes, value);
    bytes
}

pub fn encode_into<T: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &T) {
    rmp_serde::encode::write_named(bytes, value).expect("Brine's own types always encode");
}

/// Decodes with a depth limit, so that no input can overflow the stack.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(limits::DEPTH + WRAPPING_LEVELS);
    T::deserialize(&mut reader).map_err(DecodeError)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize)]
    enum Later {
        Ping { id: u8, added: bool },
        Added(u8),
    }

    #[derive(Debug, PartialEq, Deserialize)]
    enum Earlier {
        Ping { id: u8 },
    }

    #[test]
    fn an_earlier_release_skips_a_new_field_and_knows_a_new_variant_as_such() {
        let ping = encode(&Later::Ping { id: 7, added: true });
        assert_eq!(decode::<Earlier>(&ping).unwrap(), Earlier::Ping { id: 7 });
        assert!(decode::<Earlier>(&encode(&Later::Added(1))).unwrap_err().is_unknown_variant());
        assert!(!decode::<Earlier>(&ping[..5]).unwrap_err().is_unknown_variant());
    }

    #[test]
    fn endless_nesting_is_an_error() {
        assert!(decode::<crate::value::Value>(&[0x91; 100_000]).is_err());
    }
}
