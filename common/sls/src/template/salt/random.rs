//! `random.*`

use brine_jinja::text::hex;
use brine_jinja::{Argument, Arguments, Result, Value, fail, parse_whole, spend};
use sha_crypt::{Params, sha256_crypt, sha512_crypt};

use super::portable::{PortableFunction, function};
use crate::template::filters::digests::{base64_encode, bytes_of, digest};
use crate::template::filters::random::{DIGITS, LOWERCASE, Random, UPPERCASE, sample, shuffle};

const PUNCTUATION: &str = r##"!"#$%&'()*+,-./:;<=>?@[\]^_`{|}~"##;
const WHITESPACE: &str = " \t\n\r\x0b\x0c";

/// The digits of the Base64 that crypt(3) writes.
const CRYPT_DIGITS: &str = "./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
const SALT_CHARS: usize = 16;

pub(super) const FUNCTIONS: &[PortableFunction] = &[
    function(
        "random.get_str",
        "length chars! lowercase uppercase digits punctuation whitespace printable",
        "Returns a random text that is fit for a password, of `chars` or of the chosen classes.",
        password,
    ),
    function(
        "random.hash",
        "value! algorithm",
        "Returns the digest of a text, by SHA-512 unless `algorithm` names another hash.",
        |arguments| {
            let [input, algorithm] = arguments.bind(["value", "algorithm"])?;
            Ok(hex(&digest(algorithm.text_or("sha512")?, &bytes_of(input.value()?)?)?).into())
        },
    ),
    function("random.str_encode", "value! encoder", "Encodes text as Base64.", |arguments| {
        let (caller, [input, encoder]) =
            (arguments.caller(), arguments.bind(["value", "encoder"])?);
        if encoder.text_or("base64")? != "base64" {
            fail!("the only encoder is base64");
        }
        base64_encode(caller.arguments(&[input.take()?]))
    }),
    function(
        "random.rand_int",
        "start end seed",
        "Returns a whole number from `start` to `end`, by default 1 to 10. With a seed it is the \
         one that Salt returns.",
        |arguments| {
            let caller = arguments.caller();
            let [start, end, seed] = arguments.bind(["start", "end", "seed"])?;
            let mut random = match seed.or(()) {
                Value::None => Random::system(&caller)?,
                seed => Random::seeded(&seed)?,
            };
            random.between(start.integer_or(1)?, end.integer_or(10)?).map(Value::from)
        },
    ),
    function(
        "random.seed",
        "range hash",
        "Returns a whole number below `range` that depends only on `hash`, by default the minion's \
         id. It is the one that Salt returns.",
        |arguments| {
            let (caller, [range, seed]) = (arguments.caller(), arguments.bind(["range", "hash"])?);
            let seed = match seed.or(()) {
                Value::None => caller.call("grains.get", &["id".into()])?,
                seed => seed,
            };
            let last = range.integer_or(10)?.saturating_sub(1);
            Random::seeded(&seed)?.between(0, last).map(Value::from)
        },
    ),
    function("random.sample", "value size seed!", "Returns `size` members of a list.", sample),
    function("random.shuffle", "value seed!", "Returns a list in random order.", shuffle),
    function(
        "random.shadow_hash",
        "crypt_salt! password! algorithm",
        "Returns a password's hash for /etc/shadow. `algorithm` is sha512 or sha256.",
        shadow_hash,
    ),
];

fn password(arguments: Arguments) -> Result {
    let mut random = Random::system(&arguments.caller())?;
    let [length, chars, lowercase, uppercase, digits, punctuation, whitespace, printable] =
        arguments.bind([
            "length",
            "chars",
            "lowercase",
            "uppercase",
            "digits",
            "punctuation",
            "whitespace",
            "printable",
        ])?;
    let is_printable = printable.flag(false)?;
    let classes = [
        (LOWERCASE, lowercase.flag(true)?),
        (UPPERCASE, uppercase.flag(true)?),
        (DIGITS, digits.flag(true)?),
        (PUNCTUATION, punctuation.flag(true)?),
        (WHITESPACE, whitespace.flag(false)?),
    ];
    let alphabet = match chars.flag(false)? && !is_printable {
        true => chars.text()?.to_owned(),
        false => classes.iter().filter(|it| it.1 || is_printable).map(|it| it.0).collect(),
    };
    if alphabet.is_empty() {
        fail!("no class of characters is chosen");
    }
    let length = match length.or(()).as_str() {
        Some(text) => {
            parse_whole(text, 10).and_then(|it| it.as_i64()).map_or_else(|| length.integer(), Ok)?
        }
        None => length.integer_or(20)?,
    };
    random.text(&alphabet, length).map(Value::from)
}

fn shadow_hash(arguments: Arguments) -> Result {
    let caller = arguments.caller();
    let [salt, password, algorithm] = arguments.bind(["crypt_salt", "password", "algorithm"])?;
    let given_or_random = |argument: &Argument| match argument.non_none() {
        Some(given) => given.text().map(str::to_owned),
        None => Random::system(&caller)?.text(CRYPT_DIGITS, SALT_CHARS as i64),
    };
    let (mut salt, password) = (given_or_random(&salt)?, given_or_random(&password)?);
    if !salt.chars().all(|c| c.is_ascii_graphic() && !"$:;*!\\".contains(c)) {
        fail!("`crypt_salt` has a character that /etc/shadow cannot hold");
    }
    salt.truncate(SALT_CHARS);
    spend(password.len().saturating_add(64).saturating_mul(1 << 14))?;
    let (password, params) = (password.as_bytes(), Params::RECOMMENDED);
    let (id, hash) = match algorithm.text_or("sha512")? {
        "sha512" => (6, crypt_text(&sha512_crypt(password, salt.as_bytes(), params), 1)),
        "sha256" => (5, crypt_text(&sha256_crypt(password, salt.as_bytes(), params), 2)),
        _ => fail!("`algorithm` must be sha512 or sha256"),
    };
    Ok(format!("${id}${salt}${hash}").into())
}

/// Encodes a hash as SHA-crypt specifies. Each group of three bytes has one from each third of the
/// hash, and is rotated by `turn` places more than the group before it.
fn crypt_text(hash: &[u8], turn: usize) -> String {
    let third = hash.len() / 3;
    let mut groups = Vec::from_iter((0..third).map(|at| {
        let mut group = vec![hash[at], hash[at + third], hash[at + 2 * third]];
        group.rotate_left(at * turn % 3);
        group
    }));
    groups.push(hash[3 * third..].iter().rev().copied().collect());
    let digits = groups.iter().flat_map(|group| {
        let bits = group.iter().fold(0, |bits, byte| bits << 8 | usize::from(*byte));
        (0..=group.len()).map(move |at| char::from(CRYPT_DIGITS.as_bytes()[bits >> (6 * at) & 63]))
    });
    digits.collect()
}
