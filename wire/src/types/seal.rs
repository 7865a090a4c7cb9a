//! Encryption at rest: XChaCha20-Poly1305, with a random nonce per value.

use chacha20poly1305::{AeadInOut, KeyInit, Tag, XChaCha20Poly1305, XNonce};

use crate::random;

const NONCE_BYTES: usize = 24;
const TAG_BYTES: usize = 16;

#[derive(Clone)]
pub struct SealKey {
    cipher: XChaCha20Poly1305,
    id: [u8; 32],
}

impl SealKey {
    pub fn new(secret: &[u8; 32]) -> Self {
        let key = blake3::derive_key("brine stored values 1", secret);
        let id = blake3::derive_key("brine stored values, key id 1", secret);
        Self { cipher: XChaCha20Poly1305::new(&key.into()), id }
    }

    /// Identifies the key without revealing it.
    pub fn id(&self) -> [u8; 32] {
        self.id
    }

    /// Encrypts `value`, with `context` as associated data.
    pub fn seal(&self, context: &[u8], value: &[u8]) -> Vec<u8> {
        let (nonce, mut sealed) = (random::<NONCE_BYTES>(), value.to_vec());
        let buffer = sealed.as_mut_slice().into();
        let tag = self.cipher.encrypt_inout_detached(&XNonce::from(nonce), context, buffer);
        sealed.extend_from_slice(&tag.expect("a value is far below the cipher's limit"));
        sealed.extend_from_slice(&nonce);
        sealed
    }

    /// Decrypts a value. `None` if it was altered, or sealed with another key or context.
    pub fn open(&self, context: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (sealed, nonce) = sealed.split_last_chunk::<NONCE_BYTES>()?;
        let (sealed, tag) = sealed.split_last_chunk::<TAG_BYTES>()?;
        let (mut value, nonce, tag) = (sealed.to_vec(), XNonce::from(*nonce), Tag::from(*tag));
        let buffer = value.as_mut_slice().into();
        self.cipher.decrypt_inout_detached(&nonce, context, buffer, &tag).ok()?;
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_unchanged_with_its_own_key_and_context() {
        let (key, other) = (SealKey::new(&[1; 32]), SealKey::new(&[2; 32]));
        let mut sealed = key.seal(b"web", b"secret");
        assert_ne!(sealed, key.seal(b"web", b"secret"));
        assert_eq!(key.open(b"web", &sealed).unwrap(), b"secret");
        assert_eq!([key.open(b"db", &sealed), other.open(b"web", &sealed)], [None, None]);
        sealed[0] ^= 1;
        assert_eq!([key.open(b"web", &sealed), key.open(b"web", b"short")], [None, None]);
    }
}
