//! Salt's filters that hash and encode.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use brine_jinja::text::hex;
use brine_jinja::{Arguments, Error, Result, Table, Value, fail, note_difference, spend};
use brine_runtime::yaml::binary;
use hmac::{EagerHash, Hmac, KeyInit, Mac};
use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

pub(super) const FILTERS: Table = &[
    ("base64_decode", base64_decode),
    ("base64_encode", base64_encode),
    ("md5", |arguments| hash_with("md5", arguments)),
    ("sha1", |arguments| hash_with("sha1", arguments)),
    ("sha256", |arguments| hash_with("sha256", arguments)),
    ("sha512", |arguments| hash_with("sha512", arguments)),
    ("hmac", hmac_signature),
    ("hmac_compute", hmac_compute),
    ("to_bytes", to_bytes),
    ("uuid", uuid),
];

/// The namespace of the UUIDs that Salt derives from names.
const UUID_NAMESPACE: u128 = 0x91633ebf_1c86_5e33_935a_28061f4b480e;

/// Bytes as they are, and anything else as Python prints it.
pub(in crate::template) fn bytes_of(value: &Value) -> Result<Vec<u8>> {
    let bytes = match value.defined()?.as_bytes() {
        Some(bytes) => bytes.to_vec(),
        None => value.text()?.as_bytes().to_vec(),
    };
    if value.as_str().is_none() && value.as_bytes().is_none() {
        note_difference("hashing or encoding something other than text, which fails in Salt");
    }
    spend(bytes.len()).map(|()| bytes)
}

fn input(arguments: Arguments) -> Result<Vec<u8>> {
    bytes_of(arguments.bind(["instr"])?[0].value()?)
}

pub(in crate::template) fn digest(algorithm: &str, bytes: &[u8]) -> Result<Vec<u8>> {
    Ok(match algorithm {
        "md5" => Md5::digest(bytes).to_vec(),
        "sha1" => Sha1::digest(bytes).to_vec(),
        "sha224" => Sha224::digest(bytes).to_vec(),
        "sha256" => Sha256::digest(bytes).to_vec(),
        "sha384" => Sha384::digest(bytes).to_vec(),
        "sha512" => Sha512::digest(bytes).to_vec(),
        _ => fail!("the hash must be md5, sha1, sha224, sha256, sha384 or sha512"),
    })
}

pub(in crate::template) fn hash_with(algorithm: &str, arguments: Arguments) -> Result {
    Ok(hex(&digest(algorithm, &input(arguments)?)?).into())
}

pub(in crate::template) fn base64_encode(arguments: Arguments) -> Result {
    Ok(BASE64_STANDARD.encode(input(arguments)?).into())
}

/// Returns text if the result is UTF-8, and otherwise bytes.
pub(in crate::template) fn base64_decode(arguments: Arguments) -> Result {
    let bytes = binary::decode_base64(&String::from_utf8_lossy(&input(arguments)?));
    let text = String::from_utf8(bytes.ok_or_else(|| Error::new("this is not Base64"))?);
    Ok(text.map_or_else(|error| Value::bytes(error.into_bytes()), Value::from))
}

pub(in crate::template) fn sign(algorithm: &str, text: &Value, key: &Value) -> Result<Vec<u8>> {
    fn with<D: EagerHash>(text: &[u8], key: &[u8]) -> Vec<u8> {
        let mac = Hmac::<D>::new_from_slice(key).expect("HMAC takes a key of any length");
        mac.chain_update(text).finalize().into_bytes().to_vec()
    }
    let (text, key) = (bytes_of(text)?, bytes_of(key)?);
    Ok(match algorithm {
        "sha1" => with::<Sha1>(&text, &key),
        "sha256" => with::<Sha256>(&text, &key),
        "sha512" => with::<Sha512>(&text, &key),
        _ => fail!("the signature's hash must be sha1, sha256 or sha512"),
    })
}

/// Compares in constant time, since a reactor may check a signature from an event.
pub(in crate::template) fn is_same_signature(own: &str, given: &[u8]) -> Value {
    (blake3::hash(own.as_bytes()) == blake3::hash(given)).into()
}

pub(in crate::template) fn hmac_signature(arguments: Arguments) -> Result {
    let [text, key, given] = arguments.bind(["string", "shared_secret", "challenge_hmac"])?;
    let own = BASE64_STANDARD.encode(sign("sha256", text.value()?, key.value()?)?);
    Ok(is_same_signature(&own, &bytes_of(given.value()?)?))
}

pub(in crate::template) fn hmac_compute(arguments: Arguments) -> Result {
    let [text, key] = arguments.bind(["string", "shared_secret"])?;
    Ok(hex(&sign("sha256", text.value()?, key.value()?)?).into())
}

fn to_bytes(arguments: Arguments) -> Result {
    let caller = arguments.caller();
    let [input, encoding, errors] = arguments.bind(["s", "encoding", "errors"])?;
    if input.value()?.as_bytes().is_some() {
        return input.take();
    }
    let encode = input.value()?.attribute("encode")?.ok_or_else(|| input.expected("text"))?;
    let encoding = encoding.non_none().map_or("utf-8".into(), |it| it.or(()));
    encode.call(caller.arguments(&[encoding, errors.or("strict")]))
}

/// A version 5 UUID.
fn uuid(arguments: Arguments) -> Result {
    let name = bytes_of(arguments.bind(["val"])?[0].value()?)?;
    let mut bytes = digest("sha1", &[&UUID_NAMESPACE.to_be_bytes()[..], &name].concat())?;
    bytes[6] = bytes[6] & 0x0f | 0x50;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    Ok([0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex(&bytes[part])).join("-").into())
}
