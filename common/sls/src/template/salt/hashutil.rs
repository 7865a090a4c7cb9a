//! The `hashutil.*` functions that need no file.

use brine_jinja::text::hex;
use brine_jinja::{Arguments, Result, fail};

use super::portable::{PortableFunction, function};
use crate::template::filters::digests::{
    base64_decode, base64_encode, bytes_of, digest, hash_with, hmac_compute, hmac_signature,
    is_same_signature, sign,
};
use crate::template::filters::yaml::base64_lines;

const DECODES: &str = "Decodes Base64.";

pub(super) const FUNCTIONS: &[PortableFunction] = &[
    function("hashutil.base64_b64encode", "instr!", "Encodes text as Base64.", base64_encode),
    function("hashutil.base64_b64decode", "instr!", DECODES, base64_decode),
    function("hashutil.base64_decodestring", "instr!", DECODES, base64_decode),
    function(
        "hashutil.base64_encodestring",
        "instr!",
        "Encodes text as Base64, in lines of 76 characters.",
        |arguments| Ok(base64_lines(&bytes_of(arguments.bind(["instr"])?[0].value()?)?).into()),
    ),
    function(
        "hashutil.digest",
        "instr! checksum",
        "Returns the digest of a text, by MD5 unless `checksum` names another hash.",
        |arguments| {
            let [input, algorithm] = arguments.bind(["instr", "checksum"])?;
            Ok(hex(&digest(algorithm.text_or("md5")?, &bytes_of(input.value()?)?)?).into())
        },
    ),
    function(
        "hashutil.digest_file",
        "infile! checksum",
        "Returns the digest of a file, by MD5 unless `checksum` names another hash.",
        |arguments| {
            let caller = arguments.caller();
            let [path, algorithm] = arguments.bind(["infile", "checksum"])?;
            caller.call("file.get_hash", &[path.take()?, algorithm.or("md5")])
        },
    ),
    function("hashutil.md5_digest", "instr!", "Returns the MD5 digest of a text.", |arguments| {
        hash_with("md5", arguments)
    }),
    function(
        "hashutil.sha256_digest",
        "instr!",
        "Returns the SHA-256 digest of a text.",
        |arguments| hash_with("sha256", arguments),
    ),
    function(
        "hashutil.sha512_digest",
        "instr!",
        "Returns the SHA-512 digest of a text.",
        |arguments| hash_with("sha512", arguments),
    ),
    function(
        "hashutil.hmac_compute",
        "string! shared_secret!",
        "Returns the HMAC-SHA256 of a text, in hexadecimal.",
        hmac_compute,
    ),
    function(
        "hashutil.hmac_signature",
        "string! shared_secret! challenge_hmac!",
        "Returns whether `challenge_hmac` is the HMAC-SHA256 of a text, in Base64.",
        hmac_signature,
    ),
    function(
        "hashutil.github_signature",
        "string! shared_secret! challenge_hmac!",
        "Returns whether a webhook's signature, such as `sha256=1f...`, is that of a text.",
        github_signature,
    ),
];

fn github_signature(arguments: Arguments) -> Result {
    let [text, key, given] = arguments.bind(["string", "shared_secret", "challenge_hmac"])?;
    let Some((algorithm, given)) = given.text()?.split_once('=') else {
        fail!("the signature must be a hash's name, `=` and hexadecimal digits");
    };
    let own = hex(&sign(algorithm, text.value()?, key.value()?)?);
    Ok(is_same_signature(&own, given.as_bytes()))
}
