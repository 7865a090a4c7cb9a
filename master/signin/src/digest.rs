//! Keyed digests, which stand for names and passwords in memory.

use std::sync::LazyLock;

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

pub(crate) type Digest = [u8; 32];

pub(crate) fn random() -> [u8; 32] {
    let mut bytes = [0; 32];
    SystemRandom::new().fill(&mut bytes).expect("the kernel has random numbers");
    bytes
}

/// The key is this process's own, so nobody can predict a digest, and comparing two need not take
/// constant time.
pub(crate) fn digest(parts: &[&str]) -> Digest {
    static KEY: LazyLock<hmac::Key> =
        LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &random()));
    let mut context = hmac::Context::with_key(&KEY);
    for part in parts {
        context.update(&part.len().to_le_bytes());
        context.update(part.as_bytes());
    }
    context.sign().as_ref().try_into().expect("SHA-256 has 32 bytes")
}
