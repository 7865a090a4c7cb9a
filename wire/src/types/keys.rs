//! The long-lived X25519 keys that identify masters and minions.

use std::fmt;

use snow::params::DHChoice;
use snow::resolvers::{CryptoResolver, DefaultResolver};

use super::ids::{byte_id, random};

byte_id!(
    /// The public half of a [`KeyPair`].
    PublicKey,
    32
);

impl PublicKey {
    /// The key's BLAKE3 hash as pairs of hexadecimal digits between colons, for people to compare.
    pub fn fingerprint(&self) -> String {
        let pairs = blake3::hash(&self.0).as_bytes().map(|byte| format!("{byte:02x}"));
        pairs.join(":")
    }
}

/// A secret key with its public half. Printing it shows only the public half.
#[derive(Clone)]
pub struct KeyPair {
    secret: [u8; 32],
    public: PublicKey,
}

impl KeyPair {
    pub fn generate() -> Self {
        Self::from_secret(random())
    }

    pub fn from_secret(secret: [u8; 32]) -> Self {
        let mut curve = DefaultResolver.resolve_dh(&DHChoice::Curve25519).expect("compiled in");
        curve.set(&secret);
        let public = PublicKey(curve.pubkey().try_into().expect("X25519 keys have 32 bytes"));
        Self { secret, public }
    }

    pub fn expose_secret(&self) -> &[u8; 32] {
        &self.secret
    }

    pub fn public(&self) -> PublicKey {
        self.public
    }
}

impl fmt::Debug for KeyPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyPair({})", self.public)
    }
}
