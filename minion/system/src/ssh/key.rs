//! Public keys, as OpenSSH's files hold them: a type, and a blob in base64.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::GeneralPurpose;
use base64::engine::general_purpose::NO_PAD;
use brine_sls::tree::Content;
use serde::Deserialize;

use crate::filesystem::Algorithm;

const BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));

/// The full name of a type of key. It may be given by a short one, such as `rsa`.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct KeyType(pub(super) String);

impl TryFrom<String> for KeyType {
    type Error = anyhow::Error;

    fn try_from(name: String) -> Result<Self> {
        let name = match name.as_str() {
            "r" | "rsa" => "ssh-rsa",
            "d" | "dsa" | "dss" => "ssh-dss",
            "e" | "ecdsa" => "ecdsa-sha2-nistp256",
            "ed25519" => "ssh-ed25519",
            other => other,
        };
        ensure!(is_key_type(name), "{name:?} is not a type of key, such as ssh-ed25519");
        Ok(Self(name.into()))
    }
}

pub(super) fn is_key_type(word: &str) -> bool {
    ["ssh-", "ecdsa-", "sk-", "rsa-sha2-", "webauthn-"].iter().any(|it| word.starts_with(it))
        && word.chars().all(|it| it.is_ascii_alphanumeric() || "-@.".contains(it))
}

#[derive(Clone, PartialEq)]
pub struct PublicKey {
    pub(super) kind: String,
    pub blob: String,
}

impl PublicKey {
    /// `kind` counts only if the blob does not name its type, because OpenSSH skips a line in which
    /// the two differ.
    pub fn new(blob: &str, kind: Option<&KeyType>) -> Result<Self> {
        let bytes = decode(blob).context("the public key is not valid base64")?;
        let named_in_blob = || {
            let (length, rest) = bytes.split_first_chunk::<4>()?;
            let name = str::from_utf8(rest.get(..u32::from_be_bytes(*length) as usize)?).ok()?;
            is_key_type(name).then_some(name)
        };
        let kind = named_in_blob().or(kind.map(|kind| kind.0.as_str())).unwrap_or("ssh-rsa");
        Ok(Self { kind: kind.into(), blob: blob.into() })
    }

    /// Parses a type and a blob, and returns the text after them too.
    pub(super) fn parse(text: &str) -> Option<(Self, &str)> {
        let (kind, rest) = first_word(text);
        let (blob, rest) = first_word(rest);
        let is_key = is_key_type(kind) && !blob.is_empty();
        is_key.then(|| (Self { kind: kind.into(), blob: blob.into() }, rest))
    }

    pub(super) fn is_valid(&self) -> bool {
        decode(&self.blob).is_some()
    }

    /// Pairs of hexadecimal digits, separated by colons. The default hash is SHA-256.
    pub(super) fn fingerprint(&self, hash: Option<Algorithm>) -> Option<String> {
        let content = Content::Bytes(decode(&self.blob)?.into());
        let digits = hash.unwrap_or(Algorithm::Sha256).digest(&content).ok()?;
        let pairs = digits.as_bytes().chunks(2).map(String::from_utf8_lossy);
        Some(Vec::from_iter(pairs).join(":"))
    }
}

fn decode(blob: &str) -> Option<Vec<u8>> {
    let is_whole = blob.len().is_multiple_of(4) || blob.ends_with('=');
    BASE64.decode(blob.trim_end_matches('=')).ok().filter(|bytes| is_whole && !bytes.is_empty())
}

/// The first word, and the trimmed text after it.
pub(super) fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim().split_once([' ', '\t']).unwrap_or((text.trim(), ""));
    (word, rest.trim_start())
}
